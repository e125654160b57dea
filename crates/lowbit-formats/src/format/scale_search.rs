//! Selects a block's E4M3 scale by evaluating 16 consecutive scale values at once, one per SIMD lane.

use fearless_simd::{f32x16, prelude::*};

use super::block::compute_absmax;
use super::e4m3;

const CANDIDATE_COUNT: usize = 16;
/// The number of finite, non-negative E4M3 values.
const SCALE_COUNT: usize = e4m3::MAX_BYTE as usize + 1;

/// The non-negative levels of a symmetric quantization codebook.
pub trait Codebook {
    /// The largest level.
    const MAX_LEVEL: f32;
    /// The number of search candidates below the absmax scale, which maps a block's absmax to [`Self::MAX_LEVEL`].
    const CANDIDATES_BELOW: usize;

    /// Rounds each of the non-negative `magnitudes` to the nearest level.
    fn round_to_nearest<S: Simd>(magnitudes: f32x16<S>) -> f32x16<S>;
}

/// A selected block scale.
pub(super) struct BlockScale {
    /// The E4M3 encoding.
    pub byte: u8,
    /// `1 / (block scale * tensor scale)`, which maps weights to levels. It is 0 if that product is not normal.
    pub reciprocal: f32,
}

/// Lookup tables of every E4M3 scale multiplied by one tensor scale, and of the reciprocals.
pub(super) struct ScaleSearch {
    tensor_scale: f32,
    scales: [f32; SCALE_COUNT],
    reciprocals: [f32; SCALE_COUNT],
}

impl ScaleSearch {
    pub fn new(tensor_scale: f32) -> Self {
        let scales = std::array::from_fn(|byte| e4m3::decode(byte as u8) * tensor_scale);
        let reciprocals = scales.map(|scale| if scale.is_normal() { scale.recip() } else { 0.0 });
        Self { tensor_scale, scales, reciprocals }
    }

    /// Returns the candidate scale that minimizes the squared quantization error of `block`.
    #[inline(always)]
    pub fn find_best_scale<C: Codebook, S: Simd>(&self, simd: S, block: &[f32]) -> BlockScale {
        let absmax = compute_absmax(block);
        // Far outside the representable range, all candidates' errors round to the same value, so the scale saturates.
        if absmax > 2.0 * C::MAX_LEVEL * self.scales[SCALE_COUNT - 1] {
            return BlockScale { byte: e4m3::MAX_BYTE, reciprocal: self.reciprocals[SCALE_COUNT - 1] };
        }

        let absmax_index = usize::from(e4m3::encode(absmax / (C::MAX_LEVEL * self.tensor_scale)));
        let first_index = absmax_index.saturating_sub(C::CANDIDATES_BELOW).min(SCALE_COUNT - CANDIDATE_COUNT);
        let scales = f32x16::from_slice(simd, &self.scales[first_index..first_index + CANDIDATE_COUNT]);
        let reciprocals = f32x16::from_slice(simd, &self.reciprocals[first_index..first_index + CANDIDATE_COUNT]);

        // Errors are normalized by the absmax, so that their squares neither overflow nor underflow.
        let normalizer = absmax.max(f32::MIN_POSITIVE).recip();
        let mut squared_errors = f32x16::splat(simd, 0.0);
        for weight in block {
            let error = (C::round_to_nearest(reciprocals * weight.abs()) * scales - weight.abs()) * normalizer;
            squared_errors += error * error;
        }

        let best_lane = squared_errors.simd_eq(squared_errors.reduce_min()).to_bitmask().trailing_zeros() as usize;
        let best_index = first_index + best_lane % CANDIDATE_COUNT;
        BlockScale { byte: best_index as u8, reciprocal: self.reciprocals[best_index] }
    }
}
