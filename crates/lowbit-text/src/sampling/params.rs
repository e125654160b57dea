//! Sampling parameters.

use std::ops::RangeInclusive;

use lowbit_formats::Result;

use crate::range::validate_range;

/// The valid values of a penalty that multiplies or divides logits.
pub(crate) const PENALTY_RANGE: RangeInclusive<f32> = 0.01..=100.0;

/// Sampling parameters. The penalties apply first, and then the temperature and the filters in the order listed here.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    /// The divisor of the logits. 0 selects greedy decoding.
    pub temperature: f32,
    /// Keeps the most probable tokens while their entropy is at most this fraction of that of the top 100 tokens.
    pub top_h: Option<f32>,
    /// Keeps the `top_k` most probable tokens, and any that tie with the last of them. 0 disables the filter.
    pub top_k: usize,
    /// Keeps the smallest set of tokens whose cumulative probability reaches `top_p`. 1 disables the filter.
    pub top_p: f32,
    /// Keeps the tokens whose probability is at least `min_p` times the highest. 0 disables the filter.
    pub min_p: f32,
    /// Keeps the tokens whose surprisal is closest to the entropy, until their cumulative probability reaches
    /// `typical_p`. 1 disables the filter.
    pub typical_p: f32,
    /// Keeps the tokens with at least this probability. 0 disables the filter.
    pub epsilon_cutoff: f32,
    /// Keeps the tokens with a probability of at least `min(eta, sqrt(eta) * exp(-entropy))`. 0 disables the filter.
    pub eta_cutoff: f32,
    /// Whether the temperature applies after the filters instead of before them, as it does in llama.cpp.
    pub applies_temperature_last: bool,
    /// Values above 1 penalize tokens that occur in the prompt or the output. 1 disables the penalty.
    pub repetition_penalty: f32,
    /// Subtracted once from the logit of each token that has been generated. The range is -2 to 2.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time that it has been generated. The range is -2 to 2.
    pub frequency_penalty: f32,
    /// If set, the penalties count only this many of the latest tokens.
    pub penalty_window: Option<usize>,
    /// The seed of the random number generator. With `None`, the operating system supplies one.
    pub seed: Option<u64>,
}

impl Default for SamplingParams {
    /// Returns greedy decoding, with every filter and penalty disabled.
    fn default() -> Self {
        Self::GREEDY
    }
}

impl SamplingParams {
    pub(crate) const GREEDY: Self = Self {
        temperature: 0.0,
        top_h: None,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        typical_p: 1.0,
        epsilon_cutoff: 0.0,
        eta_cutoff: 0.0,
        applies_temperature_last: false,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        penalty_window: None,
        seed: None,
    };

    /// Returns an error that names the first parameter that is out of range.
    pub fn validate(&self) -> Result<()> {
        validate_range("temperature", self.temperature, 0.0..=f32::MAX)?;
        validate_range("top_h", self.top_h.unwrap_or(1.0), 0.0..=1.0)?;
        validate_range("top_p", self.top_p, 0.0..=1.0)?;
        validate_range("min_p", self.min_p, 0.0..=1.0)?;
        validate_range("typical_p", self.typical_p, 0.0..=1.0)?;
        validate_range("epsilon_cutoff", self.epsilon_cutoff, 0.0..=1.0)?;
        validate_range("eta_cutoff", self.eta_cutoff, 0.0..=1.0)?;
        validate_range("repetition_penalty", self.repetition_penalty, PENALTY_RANGE)?;
        validate_range("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        validate_range("frequency_penalty", self.frequency_penalty, -2.0..=2.0)
    }

    /// Returns whether any filter is enabled.
    pub(crate) fn has_filter(&self) -> bool {
        self.top_h.is_some()
            || self.top_k > 0
            || self.top_p < 1.0
            || self.min_p > 0.0
            || self.typical_p < 1.0
            || self.epsilon_cutoff > 0.0
            || self.eta_cutoff > 0.0
    }

    /// Converts a signed `top_k`, in which a negative value disables the filter.
    pub(crate) fn convert_top_k(top_k: i64) -> usize {
        top_k.try_into().unwrap_or(0)
    }

    /// Converts llama.cpp's `repeat_last_n`, in which a negative value means the whole sequence.
    pub(crate) fn convert_penalty_window(token_count: i64) -> Option<usize> {
        token_count.try_into().ok()
    }
}
