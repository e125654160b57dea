//! Selects the next token from integer logits.

use lowbit_formats::{Error, Result};
use lowbit_text::{Sampler, SamplingParams};

/// The integer logit that sampling and scoring treat as one nat. The file format does not define a unit.
pub const LOGIT_UNITS_PER_NAT: i64 = 65_536;

/// The sampling state of one sequence.
pub enum TokenSampler {
    /// Takes the argmax in integers. The lowest token ID wins a tie.
    Greedy,
    /// Converts the logits to floats and runs the general sampler.
    Float {
        sampler: Box<Sampler>,
        /// The sorted, distinct token IDs of the sequence, for the repetition penalty.
        seen_ids: Vec<u32>,
        /// The logits in nats.
        float_logits: Vec<f32>,
        /// The repetition penalty depends on the sign of each logit. Without the penalty, the maximum logit is
        /// subtracted first, which preserves the most precision in `f32`.
        has_repetition_penalty: bool,
    },
}

impl TokenSampler {
    /// Creates the sampler of one sequence in a batch. `sequence_index` is added to the seed.
    pub fn new(sampling: &SamplingParams, sequence_index: usize) -> Result<Self> {
        sampling.validate()?;
        reject_set_options(&[
            ("presence_penalty", sampling.presence_penalty != 0.0),
            ("frequency_penalty", sampling.frequency_penalty != 0.0),
            ("a penalty window", sampling.penalty_window.is_some()),
        ])?;
        let has_repetition_penalty = sampling.repetition_penalty != 1.0;
        if sampling.temperature == 0.0 && !has_repetition_penalty {
            return Ok(Self::Greedy);
        }

        let seed = sampling.seed.map(|seed| seed.wrapping_add(sequence_index as u64));
        let sampler = Box::new(Sampler::new(&SamplingParams { seed, ..sampling.clone() })?);
        Ok(Self::Float { sampler, seen_ids: Vec::new(), float_logits: Vec::new(), has_repetition_penalty })
    }

    /// Records that the sequence contains `token_id`.
    pub fn record_token(&mut self, token_id: u32) {
        if let Self::Float { seen_ids, .. } = self
            && let Err(index) = seen_ids.binary_search(&token_id)
        {
            seen_ids.insert(index, token_id);
        }
    }

    /// Samples the next token from `logits`, and records it.
    pub fn sample_token(&mut self, logits: impl Iterator<Item = i64> + Clone) -> Result<u32> {
        let token_id = match self {
            Self::Greedy => find_argmax(logits),
            Self::Float { sampler, seen_ids, float_logits, has_repetition_penalty } => {
                let offset = if *has_repetition_penalty { 0 } else { logits.clone().fold(i64::MIN, i64::max) };
                float_logits.clear();
                float_logits
                    .extend(logits.map(|logit| logit.saturating_sub(offset) as f32 / LOGIT_UNITS_PER_NAT as f32));
                sampler.sample(float_logits, seen_ids)?
            }
        };
        self.record_token(token_id);
        Ok(token_id)
    }
}

/// Rejects options that BIT1 does not implement. Each entry of `options` is a name and whether the option is set.
pub fn reject_set_options(options: &[(&str, bool)]) -> Result<()> {
    match options.iter().find(|(_, is_set)| *is_set) {
        Some((name, _)) => Err(Error::Input(format!("a BIT1 model does not support {name}"))),
        None => Ok(()),
    }
}

/// Returns the index of the first maximum.
fn find_argmax(logits: impl Iterator<Item = i64>) -> u32 {
    let mut argmax = 0;
    let mut max_logit = i64::MIN;
    for (index, logit) in (0..).zip(logits) {
        if logit > max_logit {
            argmax = index;
            max_logit = logit;
        }
    }
    argmax
}
