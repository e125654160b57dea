//! Decides which tokens each request runs in a step.

use lowbit_compute::Device;

use super::prefill_budget::{PrefillDemand, allocate_prefill_budget, estimate_token_cost};
use super::speculative::{ScheduledRequest, SpeculativeDecoder};
use crate::decoder::Phase;

/// The work of one request in a step.
pub struct RequestPlan {
    /// The number of tokens that are cached before the step.
    pub start_position: usize,
    /// The tokens to run, ending with any draft tokens.
    pub token_ids: Vec<u32>,
    pub phase: Phase,
    pub draft_token_count: usize,
    /// The number of rows of logits for prompt log-probabilities. They precede the row that is sampled from.
    pub scored_row_count: usize,
    /// Whether the step reaches the request's last token, so that the next one can be sampled.
    pub samples_token: bool,
    /// Whether the MTP head reads the hidden states of the step's tokens.
    pub needs_hidden_states: bool,
}

/// The work of all requests in a step.
pub struct StepPlan {
    pub requests: Vec<RequestPlan>,
    /// Whether every request has only its latest sampled token to run.
    pub is_decode_only: bool,
}

/// Decides which tokens each request runs, before any draft tokens.
pub fn plan_step<D: Device>(
    decoder: &SpeculativeDecoder<D>,
    requests: &[ScheduledRequest<D>],
    prefill_budget: usize,
) -> StepPlan {
    let hidden_size = decoder.target.spec().hidden_size;
    let demands = Vec::from_iter(requests.iter().map(|request| {
        let needs_logits = request.state.find_unscored_position().is_some();
        PrefillDemand {
            submission_id: request.submission_id,
            token_count: count_pending_tokens(request),
            token_cost: estimate_token_cost(request.cache.count_cached_tokens(), hidden_size, needs_logits),
        }
    }));
    let chunk_sizes = allocate_prefill_budget(&demands, prefill_budget);

    let plans = requests.iter().enumerate().map(|(index, ScheduledRequest { state, cache, .. })| {
        let cached_count = cache.count_cached_tokens();
        let needs_hidden_states = decoder.uses_mtp_head(state);
        // The MTP head reads a step's hidden states afterwards, so their number is bounded.
        let chunk_size = chunk_sizes[index].min(if needs_hidden_states { D::MAX_BATCH_TOKENS } else { usize::MAX });
        let end = cached_count + if demands[index].token_count == 0 { 1 } else { chunk_size };
        RequestPlan {
            start_position: cached_count,
            token_ids: state.token_ids[cached_count..end].to_vec(),
            // A preempted request recomputes each token in its original phase, which reproduces the same bits.
            phase: if cached_count < state.usage.prompt_token_count { Phase::Prefill } else { Phase::Decode },
            draft_token_count: 0,
            scored_row_count: state.count_unscored_positions(end),
            samples_token: end == state.token_ids.len(),
            needs_hidden_states,
        }
    });
    StepPlan { requests: plans.collect(), is_decode_only: demands.iter().all(|demand| demand.token_count == 0) }
}

/// Counts the uncached tokens of the request's current phase: the rest of the prompt, or generated tokens that must be
/// recomputed after preemption. It is 0 for an ordinary decode step.
fn count_pending_tokens<D: Device>(ScheduledRequest { state, cache, .. }: &ScheduledRequest<D>) -> usize {
    let cached_count = cache.count_cached_tokens();
    if cached_count < state.usage.prompt_token_count {
        state.usage.prompt_token_count - cached_count
    } else if cached_count + 1 == state.token_ids.len() {
        0
    } else {
        state.token_ids.len() - cached_count
    }
}
