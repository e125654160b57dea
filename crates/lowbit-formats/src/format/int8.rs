//! Int8, the default format of the embeddings and the LM head: `weight = code * scale`.
//!
//! Each weight is a signed byte, and each block of 32 weights has an F16 scale, as in ggml's Q8_0.

use fearless_simd::{Level, dispatch};
use half::f16;

use super::block::{BlockLayout, compute_absmax};

/// The sizes of one block.
pub const BLOCK: BlockLayout = BlockLayout { weight_count: 32, code_bytes: 32, scale_bytes: 2 };
/// The maximum representable weight.
pub const MAX: f32 = MAX_CODE * f16::MAX.to_f32_const();

const MAX_CODE: f32 = 127.0;

/// Dequantizes whole blocks into `weights`.
pub fn dequantize(codes: &[u8], scales: &[u8], weights: &mut [f32]) {
    for (index, weight) in weights.iter_mut().enumerate() {
        let scale = f16::from_le_bytes(scales.as_chunks().0[index / BLOCK.weight_count]);
        *weight = f32::from(codes[index].cast_signed()) * scale.to_f32();
    }
}

/// Quantizes whole blocks, with scales that map each block's absmax to 127.
pub fn quantize(weights: &[f32], codes: &mut [u8], scales: &mut [u8]) {
    // Adding this constant to a small float leaves its nearest integer in the low mantissa bits of the sum.
    const ROUNDING_BIAS: f32 = 1.5 * (1 << 23) as f32;

    let blocks = weights.as_chunks::<32>().0.iter().zip(codes.as_chunks_mut::<32>().0).zip(scales.as_chunks_mut().0);
    dispatch!(Level::new(), _ => {
        for ((weights, codes), scale_bytes) in blocks {
            let scale = f16::from_f32(compute_absmax(weights) / MAX_CODE);
            *scale_bytes = scale.to_le_bytes();
            let reciprocal = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
            for (code, weight) in codes.iter_mut().zip(weights) {
                *code = ((weight * reciprocal).clamp(-MAX_CODE, MAX_CODE) + ROUNDING_BIAS).to_bits() as u8;
            }
        }
    })
}
