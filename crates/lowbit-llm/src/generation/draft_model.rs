//! Proposes draft tokens by greedy decoding with a small model.

use std::time::Instant;

use lowbit_compute::Device;
use lowbit_formats::Result;

use super::latency::{MAX_VERIFY_ROWS, SpeculationCosts, StepLatencyModel};
use super::output::Logprobs;
use crate::decoder::{Decoder, Phase};
use crate::state::Sequence;

/// The expected gain of the next draft token, as a fraction of the gain if it were certain to be accepted.
const EXPECTED_GAIN_FRACTION: f32 = 0.5;
/// The maximum number of uncached tokens that the draft model prefills in one step.
const MAX_PREFILL_CHUNK_TOKENS: usize = 512;
/// The target model accepts a token more often than the draft model's probability suggests, so that probability is
/// raised to this power.
const ACCEPTANCE_EXPONENT: f32 = 0.5;

pub struct DraftModelProposer<'a, D: Device> {
    pub model: &'a Decoder<D>,
    /// The target model's vocabulary size. The draft model's may be larger because of padding.
    pub target_vocab_size: usize,
    pub costs: SpeculationCosts,
    pub latency_model: &'a mut StepLatencyModel,
}

impl<D: Device> DraftModelProposer<'_, D> {
    /// Proposes up to `max_count` tokens to follow `token_ids`, while their expected gain exceeds their cost.
    ///
    /// `sequence` is the draft model's state for this request.
    pub fn propose_tokens(
        &mut self,
        sequence: &mut Sequence<D>,
        token_ids: &[u32],
        max_count: usize,
    ) -> Result<Vec<u32>> {
        // The draft model's context may be shorter than the target's.
        let max_count = max_count.min(self.model.spec().max_context_length.saturating_sub(token_ids.len() - 1));
        let mut draft_ids = Vec::new();
        if max_count == 0 {
            return Ok(draft_ids);
        }

        // Discard rejected draft tokens. The last token is always recomputed, for its logits.
        let common_count = sequence.count_common_prefix(&token_ids[..token_ids.len() - 1]);
        if common_count < sequence.token_ids().len() {
            sequence.restore(common_count);
        }
        let uncached_ids = &token_ids[sequence.token_ids().len()..];
        if uncached_ids.len() > MAX_PREFILL_CHUNK_TOKENS {
            self.model.run_sequence(sequence, &uncached_ids[..MAX_PREFILL_CHUNK_TOKENS], Phase::Prefill, 0)?;
            return Ok(draft_ids);
        }

        sequence.begin_speculation(token_ids.len());
        let mut input_ids = uncached_ids.to_vec();
        // The estimated probability that all tokens so far are accepted.
        let mut acceptance_probability = 1.0;
        while draft_ids.len() < max_count {
            let start_time = Instant::now();
            let phase = if input_ids.len() > MAX_VERIFY_ROWS { Phase::Prefill } else { Phase::Decode };
            self.model.run_sequence(sequence, &input_ids, phase, 1)?;
            let token = select_draft_token(sequence, self.target_vocab_size);
            if input_ids.len() == 1 {
                self.latency_model.record_draft_step(start_time.elapsed().as_secs_f32());
            }

            acceptance_probability *= token.acceptance_probability;
            if acceptance_probability < self.costs.verify_row {
                break;
            }
            draft_ids.push(token.id);
            if EXPECTED_GAIN_FRACTION * (acceptance_probability - self.costs.verify_row) < self.costs.draft_step {
                break;
            }
            input_ids = vec![token.id];
        }
        Ok(draft_ids)
    }
}

/// The most probable token of a draft model or an MTP head.
pub struct DraftToken {
    pub id: u32,
    /// The estimated probability that the target model accepts the token.
    pub acceptance_probability: f32,
}

/// Selects a token from the one row of logits in `sequence`. All logits beyond `vocab_size` are ignored. A row of
/// top-k logits must have none.
pub fn select_draft_token<D: Device>(sequence: &Sequence<D>, vocab_size: usize) -> DraftToken {
    let candidates = sequence.top_k_logits.first();
    let logits = candidates.map_or(sequence.logits(), |candidates| &candidates.logits);
    let (index, logprob) = Logprobs::from_logits(&logits[..vocab_size.min(logits.len())], 0, 1).top[0];
    DraftToken {
        id: candidates.map_or(index, |candidates| candidates.ids[index as usize]),
        acceptance_probability: (logprob * ACCEPTANCE_EXPONENT).exp(),
    }
}
