//! Proposes draft tokens with a model's own multi-token prediction (MTP) head.
//!
//! The head predicts the token after the next from the target model's hidden state. Each further draft token comes from
//! the head's own hidden state, as in vLLM.

use std::time::Instant;

use lowbit_compute::Device;
use lowbit_formats::Result;

use super::draft_model::{DraftToken, select_draft_token};
use super::latency::{MAX_VERIFY_ROWS, SpeculationCosts, StepLatencyModel};
use super::mtp_cache::MtpCache;
use super::ngram::Prediction;
use crate::decoder::Decoder;

const INITIAL_ACCEPTANCE_RATE: f32 = 0.8;
/// The weight of the latest outcome in the moving average of the acceptance rate.
const ACCEPTANCE_SMOOTHING: f32 = 0.1;
/// The fraction of the rejection rate that remains after a step without drafts, so that the head is tried again.
const IDLE_REJECTION_DECAY: f32 = 0.99;
/// The number of largest logits from which a draft token's probability is estimated, on a device that selects them.
const DRAFT_TOP_K: usize = 16;

/// How well the head predicts one request.
pub struct MtpAcceptance {
    /// A moving estimate of the probability that the head's first prediction is accepted.
    rate: f32,
    last_prediction: Option<Prediction>,
}

impl Default for MtpAcceptance {
    fn default() -> Self {
        Self { rate: INITIAL_ACCEPTANCE_RATE, last_prediction: None }
    }
}

impl MtpAcceptance {
    fn update_rate(&mut self, token_ids: &[u32]) {
        if let Some(Prediction { position, token_id }) = self.last_prediction.take()
            && let Some(&actual_id) = token_ids.get(position)
        {
            self.rate += ACCEPTANCE_SMOOTHING * (f32::from(actual_id == token_id) - self.rate);
        }
    }
}

pub struct MtpProposer<'a, D: Device> {
    /// The target model, which has an MTP head.
    pub model: &'a Decoder<D>,
    pub costs: SpeculationCosts,
    pub latency_model: &'a mut StepLatencyModel,
    pub acceptance: &'a mut MtpAcceptance,
}

impl<D: Device> MtpProposer<'_, D> {
    /// Proposes up to `max_count` tokens to follow `token_ids`, while their expected gain exceeds their cost.
    /// Returns `None` if the head was not run.
    pub fn propose_tokens(
        &mut self,
        cache: &mut MtpCache<D>,
        token_ids: &[u32],
        max_count: usize,
    ) -> Result<Option<Vec<u32>>> {
        self.acceptance.update_rate(token_ids);
        if !cache.can_predict(token_ids) {
            return Ok(None);
        }
        if !self.has_expected_gain(1.0) {
            self.acceptance.rate = 1.0 - IDLE_REJECTION_DECAY * (1.0 - self.acceptance.rate);
            self.latency_model.record_skipped_draft_step();
            return Ok(None);
        }

        let mut start_time = Instant::now();
        let initial_row_count = cache.sequence.token_ids().len();
        cache.sequence.logits_top_k = Some(DRAFT_TOP_K);
        cache.predict_next_token(self.model, token_ids)?;
        let sequence = &mut cache.sequence;
        let verified_row_count = sequence.token_ids().len();

        let mut draft_ids = Vec::new();
        // The estimated probability that all tokens so far are accepted.
        let mut probability = 1.0;
        loop {
            let DraftToken { id, acceptance_probability } = select_draft_token(sequence, self.model.spec().vocab_size);
            // A longer backlog of rows is not part of a typical step's cost.
            if verified_row_count - initial_row_count <= MAX_VERIFY_ROWS {
                self.latency_model.record_draft_step(start_time.elapsed().as_secs_f32());
            }
            self.acceptance.last_prediction.get_or_insert(Prediction { position: token_ids.len(), token_id: id });

            probability *= acceptance_probability;
            if probability < self.costs.verify_row {
                break;
            }
            draft_ids.push(id);
            // Later tokens are accepted less often than the first, so the rate applies once more.
            if draft_ids.len() == max_count || !self.has_expected_gain(probability * self.acceptance.rate) {
                break;
            }
            start_time = Instant::now();
            let hidden_state = std::mem::take(&mut sequence.hidden_states);
            self.model.run_mtp_head(sequence, &[id], &hidden_state, 1)?;
        }

        // The target model's hidden states will replace the rows that were computed from the head's own.
        sequence.restore(verified_row_count);
        Ok(Some(draft_ids))
    }

    /// Returns whether the expected gain of another draft token covers its cost. `probability` is that of accepting
    /// all earlier ones.
    fn has_expected_gain(&self, probability: f32) -> bool {
        probability * self.acceptance.rate >= self.costs.draft_step + self.costs.verify_row
    }
}
