//! Extra Hessian weight for attention sinks.
//!
//! An attention head that has nothing to retrieve attends to a sink token, whose value vector is nearly zero. An error
//! in that value reaches every later token, so it does not average out. The first token of a chunk is often a sink, and
//! other sinks are identified by the outlier norm of their hidden states (massive activations). In SmolLM2-1.7B, one
//! neuron of layer 1 scales some occurrences of "the" to 50 times the usual norm, and two neurons of layer 7 cancel
//! that again. The quantization error left by the cancellation can be as large as the token's normal hidden state.
//!
//! In NF3, weighting first tokens lowers the KL divergence by 10% on six layers of SmolLM2-1.7B. Weighting and fully
//! correcting the outlier tokens changes it by -4% on SmolLM2-1.7B and by +3% on SmolLM2-135M.

use crate::statistics::compute_median;

/// The maximum multiplier on an outlier token's inputs, so that a single token cannot dominate the Hessian.
const MAX_OUTLIER_MULTIPLIER: f32 = 30.0;

/// The weighting of attention sinks in the Hessian of one group of matrices.
pub struct SinkTokenWeighting {
    /// The multiplier on the inputs of each chunk's first token.
    first_token_multiplier: f32,
    /// A token is an outlier if the RMS of its hidden state exceeds this multiple of the median.
    outlier_threshold: f32,
    /// The total Hessian weight of the outliers, excluding first tokens, as a multiple of the token count.
    outlier_total_weight: f32,
}

impl SinkTokenWeighting {
    /// For the projections that compute queries, keys and values.
    pub const ATTENTION_INPUTS: Self =
        Self { first_token_multiplier: 8.0, outlier_threshold: 2.0, outlier_total_weight: 3.0 };
    /// For the attention output projection and the MLP, which create and cancel massive activations.
    pub const RESIDUAL_UPDATES: Self =
        Self { first_token_multiplier: 3.0, outlier_threshold: 4.0, outlier_total_weight: 2.0 };
    /// Weights all tokens equally.
    pub const UNIFORM: Self =
        Self { first_token_multiplier: 1.0, outlier_threshold: f32::INFINITY, outlier_total_weight: 0.0 };

    /// Returns whether each token is an outlier, given the RMS of its hidden state before and after the sublayer.
    pub fn detect_outliers(&self, input_rms: &[f32], output_rms: &[f32]) -> Vec<bool> {
        let input_limit = self.outlier_threshold * compute_median(input_rms.iter().copied());
        let output_limit = self.outlier_threshold * compute_median(output_rms.iter().copied());
        input_rms.iter().zip(output_rms).map(|(&input, &output)| input > input_limit || output > output_limit).collect()
    }

    /// Returns the multiplier on each token's inputs, given the tokens' `positions` within their chunks.
    pub fn compute_multipliers(
        &self,
        positions: impl Iterator<Item = usize> + Clone,
        outlier_mask: &[bool],
    ) -> Vec<f32> {
        let tokens = positions.zip(outlier_mask.iter().copied());
        let outlier_count = tokens.clone().filter(|&(position, is_outlier)| position > 0 && is_outlier).count().max(1);
        // A token's Hessian weight is the square of its multiplier.
        let outlier_weight = self.outlier_total_weight * outlier_mask.len() as f32 / outlier_count as f32;
        let outlier_multiplier = outlier_weight.sqrt().clamp(1.0, MAX_OUTLIER_MULTIPLIER);

        let multipliers = tokens.map(|(position, is_outlier)| match position {
            0 => self.first_token_multiplier,
            _ if is_outlier => outlier_multiplier,
            _ => 1.0,
        });
        multipliers.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEIGHTING: SinkTokenWeighting =
        SinkTokenWeighting { first_token_multiplier: 8.0, outlier_threshold: 2.0, outlier_total_weight: 4.0 };

    #[test]
    fn outliers_split_the_total_weight_and_first_tokens_use_a_fixed_multiplier() {
        let input_rms = [50.0, 1.0, 9.0, 1.9, 1.0, 1.0, 1.0, 0.5];
        let output_rms = [50.0, 3.0, 3.0, 5.0, 3.0, 7.0, 3.0, 3.0];
        let outlier_mask = WEIGHTING.detect_outliers(&input_rms, &output_rms);
        let multipliers = WEIGHTING.compute_multipliers((0..4).cycle(), &outlier_mask);
        assert_eq!(multipliers, [8.0, 1.0, 4.0, 1.0, 8.0, 4.0, 1.0, 1.0]);
    }

    #[test]
    fn single_outlier_multiplier_is_clamped() {
        let outlier_mask = Vec::from_iter((0..999).map(|position| position == 7));
        assert_eq!(WEIGHTING.compute_multipliers(0..999, &outlier_mask)[7], MAX_OUTLIER_MULTIPLIER);
    }
}
