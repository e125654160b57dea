//! Conversions between `f32` values and the little-endian bytes of F32, F16 and BF16.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// The exponent bits of an F16.
pub(crate) const F16_EXPONENT_MASK: u16 = 0x7C00;
/// The exponent bits of a BF16, and of the upper half of an F32.
pub(crate) const BF16_EXPONENT_MASK: u16 = 0x7F80;

/// Decodes F32 `bytes` into `values`.
pub fn decode_f32(bytes: &[u8], values: &mut [f32]) {
    values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, bytes)| *value = f32::from_le_bytes(*bytes));
}

/// Decodes F16 `bytes` into `values`.
pub fn decode_f16(bytes: &[u8], values: &mut [f32]) {
    let f16_values: Vec<f16> = bytes.as_chunks().0.iter().map(|bytes| f16::from_le_bytes(*bytes)).collect();
    f16_values.convert_to_f32_slice(values);
}

/// Decodes BF16 `bytes` into `values`.
pub fn decode_bf16(bytes: &[u8], values: &mut [f32]) {
    for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    }
}

/// Encodes `values` as F32 bytes.
pub fn encode_f32(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Encodes `values` as F16 bytes, rounding to nearest.
pub fn encode_f16(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect()
}

/// Encodes `values` as BF16 bytes, rounding to nearest.
pub fn encode_bf16(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect()
}

/// Whether every `N`-byte float in `bytes` is finite. `exponent_mask` applies to each float's upper 16 bits.
pub(crate) fn are_all_finite<const N: usize>(bytes: &[u8], exponent_mask: u16) -> bool {
    let is_finite = |value: &[u8; N]| u16::from_le_bytes([value[N - 2], value[N - 1]]) & exponent_mask != exponent_mask;
    // The loop has no early exit, so that it vectorizes.
    bytes.as_chunks().0.iter().fold(true, |all_finite, value| all_finite & is_finite(value))
}
