//! The block scale search: quantizes one block of 16 rows with each candidate scale, using error feedback within the
//! block, and keeps the scale with the lowest Hessian-weighted loss.
//!
//! Weights are rounded to the nearest level, with no correction for the resulting shrinkage. Choosing levels 3% larger
//! has no consistent effect on the KL divergence in NF3: -2% on six layers of SmolLM2-1.7B and +4% on SmolLM2-135M.

use fearless_simd::{f32x16, prelude::*};

use super::codebook::Codebook;

/// Rows that are quantized together, one per SIMD lane.
pub const LANE_COUNT: usize = 16;
/// The largest [`Codebook::BLOCK_SIZE`].
pub const MAX_BLOCK_SIZE: usize = 32;
/// Candidate scales that are evaluated together. Each is one long dependency chain, so interleaving hides its latency.
const INTERLEAVED_CANDIDATES: usize = 4;

/// A diagonal block of the Hessian's `L D Lᵀ` factorization.
pub struct DiagonalBlock {
    /// `feedback[k][j]` is row `j` and column `k` of `L`, for `j > k`.
    pub feedback: [[f32; MAX_BLOCK_SIZE]; MAX_BLOCK_SIZE],
    /// The entries of `D`, divided by the block's first entry so that no loss overflows.
    pub pivots: [f32; MAX_BLOCK_SIZE],
}

/// Returns the best scale for each row. `block` holds each column's targets on entry, and its levels on return.
#[inline(always)]
pub fn search_block_scale<S: Simd, C: Codebook>(
    diagonal_block: &DiagonalBlock,
    super_scale: f32x16<S>,
    block: &mut [f32x16<S>; MAX_BLOCK_SIZE],
) -> f32x16<S> {
    let simd = super_scale.simd;
    let zero = f32x16::splat(simd, 0.0);

    // Back substitution gives the unquantized weights. The one of largest magnitude determines the candidate scales.
    let mut targets = [zero; MAX_BLOCK_SIZE];
    let mut unquantized = [zero; MAX_BLOCK_SIZE];
    let mut signed_absmax = zero;
    for k in (0..C::BLOCK_SIZE).rev() {
        targets[k] = block[k] / super_scale;
        let mut weight = targets[k];
        let terms = unquantized[..C::BLOCK_SIZE].iter().zip(&diagonal_block.feedback[k]);
        for (later_weight, &coefficient) in terms.skip(k + 1) {
            weight = later_weight.mul_add(-coefficient, weight);
        }
        unquantized[k] = weight;
        signed_absmax = weight.abs().simd_gt(signed_absmax.abs()).select(weight, signed_absmax);
    }

    let mut min_loss = f32x16::splat(simd, f32::INFINITY);
    let mut best_scale = C::compute_candidate_scale(signed_absmax, 0);
    block.fill(C::round_to_level(zero));
    let mut levels = [[zero; INTERLEAVED_CANDIDATES]; MAX_BLOCK_SIZE];
    for first_candidate in (0..C::CANDIDATE_COUNT).step_by(INTERLEAVED_CANDIDATES) {
        let mut scales = [zero; INTERLEAVED_CANDIDATES];
        let mut inverse_scales = [zero; INTERLEAVED_CANDIDATES];
        for index in 0..INTERLEAVED_CANDIDATES {
            scales[index] = C::compute_candidate_scale(signed_absmax, first_candidate + index);
            inverse_scales[index] = (zero + 1.0) / scales[index];
        }

        let mut losses = [zero; INTERLEAVED_CANDIDATES];
        for k in (0..C::BLOCK_SIZE).rev() {
            let mut scaled_targets = inverse_scales;
            scaled_targets.iter_mut().for_each(
                #[inline(always)]
                |scaled_target| *scaled_target *= targets[k],
            );
            for j in (k + 1..C::BLOCK_SIZE).rev() {
                let coefficient = f32x16::splat(simd, -diagonal_block.feedback[k][j]);
                for index in 0..INTERLEAVED_CANDIDATES {
                    scaled_targets[index] = levels[j][index].mul_add(coefficient, scaled_targets[index]);
                }
            }
            for index in 0..INTERLEAVED_CANDIDATES {
                levels[k][index] = C::round_to_level(scaled_targets[index]);
                let error = scaled_targets[index] - levels[k][index];
                losses[index] = (error * diagonal_block.pivots[k]).mul_add(error, losses[index]);
            }
        }

        for index in 0..INTERLEAVED_CANDIDATES {
            let loss = losses[index] * scales[index] * scales[index];
            let is_better = loss.simd_lt(min_loss);
            min_loss = is_better.select(loss, min_loss);
            best_scale = is_better.select(scales[index], best_scale);
            for (best_level, candidate_levels) in block[..C::BLOCK_SIZE].iter_mut().zip(&levels) {
                *best_level = is_better.select(candidate_levels[index], *best_level);
            }
        }
    }

    // Some formats have no zero level, so an all-zero block needs a zero scale.
    signed_absmax.simd_eq(zero).select(zero, best_scale)
}
