//! Chooses the source of each request's draft tokens: n-grams, a draft model or the target model's MTP head.

use lowbit_compute::Device;
use lowbit_formats::Error;

use super::draft_model::DraftModelProposer;
use super::latency::{MAX_VERIFY_ROWS, StepLatencyModel};
use super::mtp::MtpProposer;
use super::mtp_cache::MtpCache;
use super::request::RequestState;
use super::speculative::{ScheduledRequest, SpeculativeDecoder};
use super::step_plan::StepPlan;

/// With more requests than this in a step, running a draft model or an MTP head for each costs more than it saves.
const MAX_DRAFT_MODEL_REQUESTS: usize = 2;
/// An n-gram proposal of this length is used without running a draft model or an MTP head.
const SUFFICIENT_NGRAM_TOKENS: usize = 4;

impl<D: Device> SpeculativeDecoder<D> {
    /// Returns whether the target model's MTP head drafts for `request`.
    pub(super) fn uses_mtp_head(&self, request: &RequestState) -> bool {
        self.draft.is_none() && self.target.has_mtp_head() && request.can_use_draft_model()
    }

    pub(super) fn add_draft_tokens(
        &self,
        requests: &mut [ScheduledRequest<D>],
        plan: &mut StepPlan,
        latency_model: &mut StepLatencyModel,
    ) {
        let request_count = requests.len();
        for (request, request_plan) in requests.iter_mut().zip(&mut plan.requests) {
            let draft_ids = self.propose_tokens(request, request_count, latency_model);
            request_plan.draft_token_count = draft_ids.len();
            request_plan.token_ids.extend(draft_ids);
        }
    }

    /// Passes the hidden states of the tokens that the latest step cached, from `start_position`, to the MTP head.
    pub(super) fn update_mtp_cache(&self, request: &mut ScheduledRequest<D>, start_position: usize) {
        let ScheduledRequest { state, cache, .. } = request;
        let hidden_states = std::mem::take(&mut cache.target.hidden_states);
        let accepted_count = cache.count_cached_tokens().saturating_sub(start_position);
        let accepted_states = &hidden_states[..accepted_count * self.target.spec().hidden_size];
        let result = cache.mtp.append_hidden_states(&self.target, &state.token_ids, start_position, accepted_states);
        if let Err(error) = result {
            disable_draft_model(request, &error);
        }
    }

    /// Returns the draft tokens for one of `request_count` requests.
    fn propose_tokens(
        &self,
        request: &mut ScheduledRequest<D>,
        request_count: usize,
        latency_model: &mut StepLatencyModel,
    ) -> Vec<u32> {
        let ScheduledRequest { state, cache, .. } = request;
        let max_count = (MAX_VERIFY_ROWS / request_count).min(state.count_remaining_tokens()).saturating_sub(1);
        if !state.is_speculation_enabled || max_count == 0 {
            return Vec::new();
        }

        let costs = latency_model.estimate_costs(request_count);
        let ngram_ids = state.ngram_proposer.propose_tokens(&state.token_ids, max_count, costs);
        if request_count > MAX_DRAFT_MODEL_REQUESTS
            || ngram_ids.len() >= max_count.min(SUFFICIENT_NGRAM_TOKENS)
            || !state.can_use_draft_model()
        {
            return ngram_ids;
        }

        let result = match &self.draft {
            Some(model) => {
                let target_vocab_size = self.target.spec().vocab_size;
                let mut proposer = DraftModelProposer { model, target_vocab_size, costs, latency_model };
                proposer.propose_tokens(&mut cache.draft, &state.token_ids, max_count).map(Some)
            }
            None if self.target.has_mtp_head() => {
                let acceptance = &mut state.mtp_acceptance;
                let mut proposer = MtpProposer { model: &self.target, costs, latency_model, acceptance };
                proposer.propose_tokens(&mut cache.mtp, &state.token_ids, max_count)
            }
            None => Ok(None),
        };
        match result {
            Ok(draft_ids) => draft_ids.unwrap_or(ngram_ids),
            Err(error) => {
                disable_draft_model(request, &error);
                ngram_ids
            }
        }
    }
}

/// Makes `request` continue with n-gram proposals only.
fn disable_draft_model<D: Device>(request: &mut ScheduledRequest<D>, error: &Error) {
    tracing::warn!(%error, "the draft model or MTP head failed; the request continues without it");
    request.state.has_draft_model_failed = true;
    request.cache.mtp = MtpCache::default();
}
