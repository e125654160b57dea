//! Symmetric absmax quantization of activations to int8 blocks.

use bytemuck::{Zeroable, must_cast};

use super::hadamard;
use crate::cpu::layout::{ActivationStrip, STRIP_COLUMNS};
use crate::cpu::simd::math::{self, ROUNDING_MAGIC};
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};

/// Number of strips that share one scale in the packed GEMM, for both activations and weights.
pub const GEMM_BLOCK_STRIPS: usize = 8;
/// Lower bound on a block's absmax, which keeps its scale and the reciprocal of the scale normal floats.
pub const MIN_ABSMAX: f32 = 1e-30;

/// `16 * VECTORS` activations quantized to int8 with one scale, aligned like `Alignment`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct ActivationBlock<const VECTORS: usize, Alignment> {
    alignment: [Alignment; 0],
    /// Four int8 values per i32, as [`Simd::dot_i8`] takes them.
    pub quads: [[i32; 4]; VECTORS],
    pub scale: f32,
    /// Sum of the dequantized values, which multiplies the weights' offset.
    pub sum: f32,
    /// Added to the integer dot product to cancel the weights' zero point.
    pub zero_point_correction: i32,
}

pub type GemvActivationBlock = ActivationBlock<1, ()>;
/// Aligned to a cache line, which halves the cost of loading it into an AMX tile.
pub type GemmActivationBlock = ActivationBlock<{ GEMM_BLOCK_STRIPS * STRIP_COLUMNS / LANES }, F32x16>;

/// The activations that share a scale in the GEMV kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GemvBlockSize {
    /// One group of 16 columns.
    Group,
    /// Two groups. Each has its own [`GemvActivationBlock`], whose scale, sum and correction are those of the pair.
    Pair,
}

impl GemvBlockSize {
    pub const ALL: [Self; 2] = [Self::Group, Self::Pair];
}

/// Quantizes each vector of `values`, whose number is even, into one element of `output`.
pub fn quantize_for_gemv<S: Simd>(
    simd: S,
    block_size: GemvBlockSize,
    values: &[F32x16],
    output: &mut [GemvActivationBlock],
) {
    kernel!(simd, {
        match block_size {
            GemvBlockSize::Group => {
                for (vector, block) in values.iter().zip(output) {
                    quantize_block(simd, std::slice::from_ref(vector), S::SMALL_ZERO_POINT, block);
                }
            }
            GemvBlockSize::Pair => {
                for (vectors, blocks) in values.as_chunks::<2>().0.iter().zip(output.as_chunks_mut::<2>().0) {
                    let mut pair = ActivationBlock::<2, ()>::zeroed();
                    quantize_block(simd, vectors, S::SMALL_ZERO_POINT, &mut pair);
                    let ActivationBlock { alignment, scale, sum, zero_point_correction, .. } = pair;
                    for (block, quads) in blocks.iter_mut().zip(pair.quads) {
                        *block = ActivationBlock { alignment, quads: [quads], scale, sum, zero_point_correction };
                    }
                }
            }
        }
    });
}

/// Applies the Hadamard transform to up to [`GEMM_BLOCK_STRIPS`] `strips` in place, and quantizes them as one block.
pub fn quantize_for_gemm<S: Simd>(simd: S, strips: &mut [ActivationStrip], output: &mut GemmActivationBlock) {
    kernel!(simd, {
        for strip in strips.iter_mut() {
            *strip = hadamard::transform_activations(simd, strip);
        }
        quantize_block(simd, strips.as_flattened(), S::ZERO_POINT, output);
    });
}

/// Quantizes `values` so that their absmax maps to 127. A NaN or an infinity propagates through the scale.
#[inline(always)]
fn quantize_block<S: Simd, const VECTORS: usize, A>(
    simd: S,
    values: &[F32x16],
    weight_zero_point: u8,
    output: &mut ActivationBlock<VECTORS, A>,
) {
    let mut absmax = simd.splat(MIN_ABSMAX);
    for value in values {
        absmax = math::max_abs(simd, absmax, simd.load(value));
    }
    let absmax = math::reduce_max_abs(simd, absmax);
    let inverse_scale = simd.div(simd.splat(127.0), absmax);

    let mut integer_sums = simd.splat(0.0);
    for (value, quads) in values.iter().zip(&mut output.quads) {
        let rounded = simd.mul_add(simd.load(value), inverse_scale, simd.splat(ROUNDING_MAGIC));
        *quads = must_cast(simd.truncate_to_u8(must_cast(rounded)));
        integer_sums = simd.add(integer_sums, simd.sub(rounded, simd.splat(ROUNDING_MAGIC)));
    }

    let integer_sum = math::sum_lanes(simd, integer_sums);
    output.scale = math::get_first_lane(simd, absmax) * (1.0 / 127.0);
    output.sum = integer_sum * output.scale;
    output.zero_point_correction = (integer_sum * -f32::from(weight_zero_point)) as i32;
}
