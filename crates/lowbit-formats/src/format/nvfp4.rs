//! NVFP4: `weight = LEVELS[code] * (block scale * tensor scale)`.
//!
//! Each weight is a 4-bit E2M1 code, and each block of 16 weights has an E4M3 scale. An even column is in the low
//! nibble of its byte.

use fearless_simd::{Level, dispatch, f32x16, prelude::*, u32x16};

use super::block::{BlockLayout, compute_absmax};
use super::e4m3;
use super::scale_search::{Codebook, ScaleSearch};

/// The sizes of one block.
pub const BLOCK: BlockLayout = BlockLayout { weight_count: 16, code_bytes: 8, scale_bytes: 1 };
/// The maximum weight that can be quantized. This bound keeps every level finite under every block scale.
pub const MAX: f32 = f32::MAX / 2.0;
/// The value of each code.
pub const LEVELS: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];
/// [`LEVELS`] multiplied by 2, which makes them integers.
pub const DOUBLED_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The largest absmax block scale in a matrix. It is below E4M3's maximum of 448, so that the scale search can also try
/// larger scales.
const MAX_ABSMAX_SCALE: f32 = 256.0;
const F32_EXPONENT_MASK: u32 = 0x7F80_0000;

/// Dequantizes whole blocks into `weights`, with the same floating-point rounding as ModelOpt.
pub fn dequantize(codes: &[u8], scales: &[u8], tensor_scale: f32, weights: &mut [f32]) {
    for (index, weight) in weights.iter_mut().enumerate() {
        let code = codes[index / 2] >> (4 * (index % 2)) & 15;
        *weight = LEVELS[usize::from(code)] * (e4m3::decode(scales[index / BLOCK.weight_count]) * tensor_scale);
    }
}

/// Returns the tensor scale for a matrix whose maximum absolute value is `absmax`.
pub fn compute_tensor_scale(absmax: f32) -> f32 {
    (absmax / (E2m1::MAX_LEVEL * MAX_ABSMAX_SCALE)).max(f32::MIN_POSITIVE)
}

/// Quantizes whole blocks, with a search for the scale that minimizes each block's squared error.
pub fn quantize(weights: &[f32], tensor_scale: f32, codes: &mut [u8], scales: &mut [u8]) {
    let search = ScaleSearch::new(tensor_scale);
    let blocks = weights.as_chunks::<16>().0.iter().zip(codes.as_chunks_mut().0).zip(scales);
    dispatch!(Level::new(), simd => {
        for ((block, codes), scale_byte) in blocks {
            let scale = search.find_best_scale::<E2m1, _>(simd, block);
            *scale_byte = scale.byte;
            *codes = encode_block(f32x16::from_slice(simd, block) * scale.reciprocal);
        }
    })
}

/// Quantizes whole blocks of activations to NVFP4 and dequantizes them in place, as ModelOpt does.
///
/// `tensor_scale` is the static input scale from calibration. Block scales are dynamic and use the absmax.
pub fn fake_quantize_activations(values: &mut [f32], tensor_scale: f32) {
    dispatch!(Level::new(), simd => {
        for block in values.as_chunks_mut::<16>().0 {
            let absmax = compute_absmax(block);
            let scale = e4m3::decode(e4m3::encode(absmax / (E2m1::MAX_LEVEL * tensor_scale)).max(1)) * tensor_scale;
            let scaled = f32x16::from_slice(simd, block) / scale;
            // A block with a non-finite value is left unchanged, so that the overflow is detected downstream.
            if absmax.is_finite() {
                *block = (E2m1::round_to_nearest(scaled.abs()).copysign(scaled) * scale).into();
            }
        }
    })
}

/// The FP4 E2M1 codebook, whose values are [`LEVELS`].
pub struct E2m1;

impl Codebook for E2m1 {
    const MAX_LEVEL: f32 = 6.0;
    const CANDIDATES_BELOW: usize = 4;

    #[inline(always)]
    fn round_to_nearest<S: Simd>(magnitudes: f32x16<S>) -> f32x16<S> {
        // Adding and then subtracting `2^(exponent + 22)` rounds to one mantissa bit, with ties to even.
        let clipped = magnitudes.min(Self::MAX_LEVEL);
        let rounding_bias = f32x16::from_bits((clipped.max(1.0).to_bits() & F32_EXPONENT_MASK) + (22 << 23));
        (clipped + rounding_bias) - rounding_bias
    }
}

/// Rounds `values` to the nearest levels and returns their packed codes.
#[inline(always)]
fn encode_block<S: Simd>(values: f32x16<S>) -> [u8; 8] {
    // For a level up to 1, the code is twice the level. Above 1, each further code adds one to `bits >> 22` (the
    // exponent and the first mantissa bit), which is 254 at level 1.
    let levels = E2m1::round_to_nearest(values.abs());
    let subnormal_codes: u32x16<S> = (levels.min(1.0) * 2.0).to_int();
    let sign_bits = values.to_bits() >> 28 & 8;
    let codes = (subnormal_codes + (levels.max(1.0).to_bits() >> 22) - 254) | sign_bits;
    std::array::from_fn(|byte_index| (codes[2 * byte_index] | codes[2 * byte_index + 1] << 4) as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_matches_modelopt() {
        let values = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.01, 99.0, -0.1, -0.26, -1.5, -3.0, -6.0, 0.0, 0.5];
        let expected = [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0, 6.0, -0.0, -0.5, -1.5, -3.0, -6.0, 0.0, 0.5f32];

        let codes = dispatch!(Level::new(), simd => encode_block(f32x16::from_slice(simd, &values)));
        let mut actual = [0.0; 16];
        dequantize(&codes, &[e4m3::encode(1.0)], 1.0, &mut actual);
        assert_eq!(actual.map(f32::to_bits), expected.map(f32::to_bits));
    }
}
