//! A fast KL divergence estimate, for comparing many sets of logits with one reference.
//!
//! It sums only over the tokens that hold nearly all of the reference's probability mass.

use rayon::prelude::*;

/// A token is kept if its reference logit is within this distance of the maximum.
const LOGIT_RANGE: f32 = 9.0;
/// Clamps the argument of the exponential, so that the sum stays finite.
const MAX_EXPONENT: f32 = 30.0;

/// The reference model's next-token distribution at each position, truncated to the likely tokens.
pub struct ReferenceDistributions(Vec<Vec<LikelyToken>>);

struct LikelyToken {
    token_id: usize,
    logit: f32,
    probability: f32,
}

impl ReferenceDistributions {
    /// `logits` has the shape `[positions, vocab_size]`.
    pub fn new(logits: &[f32], vocab_size: usize) -> Self {
        Self(logits.par_chunks(vocab_size).map(select_likely_tokens).collect())
    }

    /// Returns the mean over positions of KL(reference ‖ softmax(`logits`)).
    pub fn estimate_mean_kl(&self, logits: &[f32]) -> f32 {
        let positions = self.0.par_iter().zip(logits.par_chunks(logits.len() / self.0.len()));
        let divergences: Vec<f32> = positions.map(|(tokens, logits)| estimate_kl(tokens, logits)).collect();
        // The sum is sequential, so that the result is bit-identical for any thread count.
        divergences.iter().sum::<f32>() / divergences.len() as f32
    }
}

fn select_likely_tokens(logits: &[f32]) -> Vec<LikelyToken> {
    let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
    let likely_logits = logits.iter().copied().enumerate().filter(|&(_, logit)| logit > max_logit - LOGIT_RANGE);
    let mut tokens = Vec::from_iter(likely_logits.map(|(token_id, logit)| LikelyToken {
        token_id,
        logit,
        probability: (logit - max_logit).exp(),
    }));

    let normalizer: f32 = tokens.iter().map(|token| token.probability).sum();
    tokens.iter_mut().for_each(|token| token.probability /= normalizer);
    tokens
}

/// Returns `ln E[exp(δ - E[δ])]` under the reference distribution, where `δ` is the change in a token's logit.
fn estimate_kl(tokens: &[LikelyToken], logits: &[f32]) -> f32 {
    let compute_delta = |token: &LikelyToken| logits[token.token_id] - token.logit;
    let mean_delta: f32 = tokens.iter().map(|token| compute_delta(token) * token.probability).sum();
    let terms =
        tokens.iter().map(|token| token.probability * (compute_delta(token) - mean_delta).min(MAX_EXPONENT).exp());
    terms.sum::<f32>().ln().max(0.0)
}
