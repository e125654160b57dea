//! One generation step for a batch of requests: plan, draft, run and verify.
//!
//! A decode step is memory-bound, so verifying a few draft tokens costs little more than decoding one token.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use lowbit_compute::Device;
use lowbit_formats::Result;

use super::kv_cache::RequestKvCache;
use super::latency::{MAX_VERIFY_ROWS, SpeculationCosts, StepLatencyModel};
use super::request::RequestState;
use super::step_plan::{RequestPlan, StepPlan, plan_step};
use crate::decoder::{BatchEntry, Decoder};
use crate::state::CachePlan;

/// How long a step waits for its grammar masks. A slower mask overlaps the next steps of the other requests.
const MASK_TIMEOUT: Duration = Duration::from_millis(1);

/// A target model, with an optional smaller draft model that has the same tokenizer. Without one, the target
/// model's MTP head drafts, if it has one.
pub struct SpeculativeDecoder<D: Device> {
    /// The model that determines the output.
    pub target: Decoder<D>,
    /// The model that proposes draft tokens. It affects the speed but never the output.
    pub draft: Option<Decoder<D>>,
    latency_model: Mutex<StepLatencyModel>,
}

/// An unfinished request in a step. Its cache holds a prefix of its tokens.
pub struct ScheduledRequest<'a, D: Device> {
    pub state: &'a mut RequestState,
    pub cache: &'a mut RequestKvCache<D>,
    /// Requests with the same ID get one share of the prefill budget between them.
    pub submission_id: u64,
}

impl<D: Device> SpeculativeDecoder<D> {
    /// Creates a decoder that measures step latency to decide how many tokens to draft. The caller must ensure that
    /// both models have the same tokenizer.
    pub fn new(target: Decoder<D>, draft: Option<Decoder<D>>) -> Self {
        let latency_model = Mutex::new(StepLatencyModel::new(target.spec().find_moe().is_some()));
        Self { target, draft, latency_model }
    }

    /// Uses `costs` instead of measured latencies, which makes the number of draft tokens deterministic.
    pub fn with_fixed_costs(self, costs: SpeculationCosts) -> Self {
        Self { latency_model: Mutex::new(StepLatencyModel::with_fixed_costs(costs)), ..self }
    }

    /// Iterates over the cache plans of the target model, and of its draft model or MTP head.
    pub(crate) fn iter_cache_plans(&self) -> impl Iterator<Item = &CachePlan> {
        let mtp_plan = self.target.mtp_head.as_ref().map(|head| &head.cache_plan);
        let draft_plan = self.draft.as_ref().map(|model| &model.cache_plan);
        std::iter::once(&self.target.cache_plan).chain(draft_plan.or(mtp_plan))
    }

    /// Advances `requests`, which are in arrival order, and prefills at most `prefill_budget` tokens. After an error,
    /// the tokens of every request are unchanged.
    pub(crate) fn run_step(&self, requests: &mut [ScheduledRequest<D>], prefill_budget: usize) -> Result<()> {
        let runnable_requests = requests.iter_mut().filter(|request| !request.state.is_waiting_for_grammar());
        let mut batch = Vec::from_iter(runnable_requests.map(|ScheduledRequest { state, cache, submission_id }| {
            ScheduledRequest { state, cache, submission_id: *submission_id }
        }));

        let mut idle_timeout = MASK_TIMEOUT;
        if !batch.is_empty() {
            self.run_batch(&mut batch, prefill_budget)?;
            resume_sampling(&mut batch, MASK_TIMEOUT);
            idle_timeout = Duration::ZERO;
        }
        resume_sampling(requests, idle_timeout);
        Ok(())
    }

    fn run_batch(&self, requests: &mut [ScheduledRequest<D>], prefill_budget: usize) -> Result<()> {
        let mut latency_model = self.latency_model.lock().unwrap_or_else(PoisonError::into_inner);
        let mut plan = plan_step(self, requests, prefill_budget);
        if plan.is_decode_only {
            self.add_draft_tokens(requests, &mut plan, &mut latency_model);
        }
        self.run_target_model(requests, &plan, &mut latency_model)?;
        drop(latency_model);

        for (request, request_plan) in requests.iter_mut().zip(&plan.requests) {
            request.state.has_started = true;
            if request_plan.scored_row_count > 0 {
                self.score_prompt_tokens(request, request_plan.scored_row_count);
            }
            if request_plan.samples_token && !request.state.is_finished() {
                self.sample_and_verify(request, request_plan);
            }
            if request_plan.needs_hidden_states {
                self.update_mtp_cache(request, request_plan.start_position);
            }
        }
        Ok(())
    }

    fn run_target_model(
        &self,
        requests: &mut [ScheduledRequest<D>],
        plan: &StepPlan,
        latency_model: &mut StepLatencyModel,
    ) -> Result<()> {
        let mut batch = Vec::with_capacity(requests.len());
        for (request, request_plan) in requests.iter_mut().zip(&plan.requests) {
            let sequence = &mut request.cache.target;
            sequence.logits_top_k =
                request.state.logits_top_k.filter(|_| request_plan.samples_token && request_plan.scored_row_count == 0);
            sequence.needs_hidden_states = request_plan.needs_hidden_states;
            if request_plan.draft_token_count > 0 {
                sequence.begin_speculation(request_plan.start_position + 1);
            }
            batch.push(BatchEntry {
                sequence,
                token_ids: &request_plan.token_ids,
                phase: request_plan.phase,
                logit_row_count: request_plan.scored_row_count
                    + usize::from(request_plan.samples_token)
                    + request_plan.draft_token_count,
            });
        }

        let start_time = Instant::now();
        self.target.step(&mut batch)?;
        if plan.is_decode_only && batch.len() < MAX_VERIFY_ROWS {
            let row_count = batch.iter().map(|entry| entry.token_ids.len()).sum();
            latency_model.record_step(row_count, start_time.elapsed().as_secs_f32());
        }
        Ok(())
    }

    /// Computes prompt log-probabilities from the first `row_count` rows of logits, and frees those rows.
    fn score_prompt_tokens(&self, request: &mut ScheduledRequest<D>, row_count: usize) {
        let vocab_size = self.target.spec().vocab_size;
        let logits = &mut request.cache.target.logits;
        request.state.score_prompt_tokens(logits.chunks_exact(vocab_size).take(row_count));
        *logits = logits.split_off(row_count * vocab_size);
    }

    /// Samples from each row of logits until a sampled token differs from the draft token at its position.
    ///
    /// Every token is sampled exactly as it would be without speculation. A matching draft token only makes the next
    /// row of logits valid.
    fn sample_and_verify(&self, request: &mut ScheduledRequest<D>, plan: &RequestPlan) {
        let state = &mut *request.state;
        let sequence = &mut request.cache.target;
        let mut draft_ids = plan.token_ids[plan.token_ids.len() - plan.draft_token_count..].iter();
        state.usage.draft_token_count += plan.draft_token_count;

        // The step filled either `logits` or `top_k_logits`, and left the other empty.
        let full_rows = sequence.logits.chunks_exact_mut(self.target.spec().vocab_size).map(|logits| (logits, None));
        let top_k_rows = sequence.top_k_logits.iter_mut().map(|row| (&mut row.logits[..], Some(&row.ids[..])));
        for (logits, candidate_ids) in full_rows.chain(top_k_rows) {
            state.sample_next_token(logits, candidate_ids);
            if state.is_finished() || state.is_waiting_for_grammar() || draft_ids.next() != state.token_ids.last() {
                break;
            }
            state.usage.accepted_token_count += 1;
        }

        // Discard the rejected draft tokens. The cache ends before the newest token, which may still be waiting.
        let token_count = state.token_ids.len() + usize::from(state.is_waiting_for_grammar()) - 1;
        request.cache.discard_rejected_tokens(&state.token_ids, token_count);
    }
}

/// Completes the tokens of `requests` that are waiting for a grammar, blocking for at most `timeout` in total.
fn resume_sampling<D: Device>(requests: &mut [ScheduledRequest<D>], timeout: Duration) {
    let deadline = Instant::now() + timeout;
    requests.iter_mut().for_each(|request| request.state.resume_sampling(deadline));
}
