//! The online softmax: attention is computed per KV split, and the partial results are merged.

use bytemuck::{Zeroable, cast_slice, must_cast};

use super::quantize;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel, math};

/// The softmax statistics of one query over some keys.
#[derive(Clone, Copy, Zeroable)]
pub struct SoftmaxStatistics {
    /// Maximum score.
    max: f32,
    /// Sum of the numerators `exp(score - max)`.
    sum: f32,
}

impl SoftmaxStatistics {
    /// The statistics over no keys. The maximum is finite, so that a masked key's numerator is 0 and not NaN.
    const EMPTY: Self = Self { max: f32::MIN, sum: 0.0 };
}

/// Replaces `scores`, of shape `[rows, stride]`, with `exp(score - max)`, and sets each row's `statistics`. Masked
/// keys, whose score is `-inf`, do not change any bit of the result.
pub fn compute_softmax_numerators<S: Simd>(
    simd: S,
    scores: &mut [F32x16],
    stride: usize,
    statistics: &mut [SoftmaxStatistics],
) {
    kernel!(simd, {
        find_max_scores(simd, scores, stride, statistics);
        for (scores, statistics) in scores.chunks_exact_mut(stride).zip(statistics) {
            let max = simd.splat(statistics.max);
            let mut sum = simd.splat(0.0);
            for score in scores {
                let numerator = math::exp(simd, simd.sub(simd.load(score), max));
                *score = must_cast(numerator);
                sum = simd.add(sum, numerator);
            }
            statistics.sum = math::sum_lanes(simd, sum);
        }
    });
}

/// Like [`compute_softmax_numerators`], but multiplies each numerator by its token's value scale and quantizes the
/// products to packed i16. `row_scales` receives each row's quantization scale.
pub fn compute_quantized_numerators<S: Simd>(
    simd: S,
    scores: &mut [F32x16],
    value_scales: &[F32x16],
    statistics: &mut [SoftmaxStatistics],
    row_scales: &mut [f32],
) {
    let stride = value_scales.len();
    kernel!(simd, {
        find_max_scores(simd, scores, stride, statistics);
        for ((scores, statistics), l1_norm) in scores.chunks_exact_mut(stride).zip(statistics).zip(&mut *row_scales) {
            let max = simd.splat(statistics.max);
            let mut sum = simd.splat(0.0);
            let mut scaled_sum = simd.splat(quantize::MIN_NORM);
            for (score, value_scale) in scores.iter_mut().zip(value_scales) {
                let numerator = math::exp_approx(simd, simd.sub(simd.load(score), max));
                *score = must_cast(simd.mul(numerator, simd.load(value_scale)));
                sum = simd.add(sum, numerator);
                scaled_sum = simd.add(scaled_sum, simd.load(score));
            }
            statistics.sum = math::sum_lanes(simd, sum);
            *l1_norm = math::sum_lanes(simd, scaled_sum);
        }

        // This is a separate loop so that quantization does not stall on the latency of each row's horizontal sum.
        for (scores, scale) in scores.chunks_exact_mut(stride).zip(row_scales) {
            *scale = quantize::quantize_and_pack_i16(simd, scores, *scale);
        }
    });
}

#[inline(always)]
fn find_max_scores<S: Simd>(simd: S, scores: &[F32x16], stride: usize, statistics: &mut [SoftmaxStatistics]) {
    for (scores, statistics) in scores.chunks_exact(stride).zip(statistics) {
        let mut max = simd.splat(SoftmaxStatistics::EMPTY.max);
        for score in scores {
            max = simd.max(max, simd.load(score));
        }
        statistics.max = math::get_first_lane(simd, math::reduce_max(simd, max));
    }
}

/// The unnormalized attention of some queries over some keys.
#[derive(Default)]
pub struct OnlineSoftmaxState {
    /// Shape `[rows]`.
    pub statistics: Vec<SoftmaxStatistics>,
    /// The sums of `numerator * value`, with shape `[rows, vectors per row]`.
    pub accumulators: Vec<F32x16>,
}

impl OnlineSoftmaxState {
    /// Resets to the state of `row_count` queries over no keys.
    pub fn reset(&mut self, row_count: usize, vectors_per_row: usize) {
        self.statistics.clear();
        self.statistics.resize(row_count, SoftmaxStatistics::EMPTY);
        self.accumulators.clear();
        self.accumulators.resize(row_count * vectors_per_row, F32x16::default());
    }

    fn vectors_per_row(&self) -> usize {
        self.accumulators.len() / self.statistics.len()
    }

    /// Merges `other`, which covers later keys, into the rows from `first_row`. Merging into a reset state is an exact
    /// copy, so the result is bitwise the same whether one thread processes all KV splits or each has its own thread.
    pub fn merge<S: Simd>(&mut self, simd: S, first_row: usize, other: &Self) {
        let stride = self.vectors_per_row();
        let accumulators = self.accumulators[first_row * stride..].chunks_exact_mut(stride);
        let rows = self.statistics[first_row..].iter_mut().zip(accumulators);
        let other_rows = other.statistics.iter().zip(other.accumulators.chunks_exact(stride));
        kernel!(simd, {
            for ((statistics, accumulators), (other_statistics, other_accumulators)) in rows.zip(other_rows) {
                let max = statistics.max.max(other_statistics.max);
                let rescale = math::exp(simd, simd.splat(statistics.max - max));
                let other_rescale = math::exp(simd, simd.splat(other_statistics.max - max));
                let sum = statistics.sum * math::get_first_lane(simd, rescale)
                    + other_statistics.sum * math::get_first_lane(simd, other_rescale);
                *statistics = SoftmaxStatistics { max, sum };

                for (accumulator, other_accumulator) in accumulators.iter_mut().zip(other_accumulators) {
                    let addend = simd.mul(simd.load(other_accumulator), other_rescale);
                    *accumulator = must_cast(simd.mul_add(simd.load(accumulator), rescale, addend));
                }
            }
        });
    }

    /// Adds a key with the score `logit` and a zero value to `row`. If its numerator overflows, the output is zero.
    pub fn add_sink(&mut self, row: usize, logit: f32) {
        let statistics = &mut self.statistics[row];
        statistics.sum += (logit - statistics.max).exp();
    }

    /// Multiplies `row` by the sigmoid of `gates`, which has one element for each channel, or one for all channels.
    pub fn apply_gates<S: Simd>(&mut self, simd: S, row: usize, gates: &[f32]) {
        let stride = self.vectors_per_row();
        let accumulators = &mut self.accumulators[row * stride..][..stride];
        kernel!(simd, {
            // `last_chunk` is padded with the first gate, so a single gate fills it and applies to every vector.
            let (chunks, remainder) = gates.as_chunks::<LANES>();
            let mut last_chunk = [gates[0]; LANES];
            last_chunk[..remainder.len()].copy_from_slice(remainder);
            for (index, accumulator) in accumulators.iter_mut().enumerate() {
                let gates = simd.load(chunks.get(index).unwrap_or(&last_chunk));
                *accumulator = must_cast(math::mul_sigmoid(simd, simd.load(accumulator), gates));
            }
        });
    }

    /// Sets `output` to the attention output of `row`: its accumulators divided by the softmax denominator.
    pub fn write_normalized<S: Simd>(&self, simd: S, row: usize, output: &mut [f32]) {
        let accumulators: &[f32] = cast_slice(&self.accumulators[row * self.vectors_per_row()..]);
        let inverse_sum = self.statistics[row].sum.recip();
        kernel!(simd, {
            for (output, accumulator) in output.iter_mut().zip(accumulators) {
                *output = accumulator * inverse_sum;
            }
        });
    }
}
