//! A decoder step: validates a batch, splits it into forward passes, and allocates and frees KV cache pages and
//! recurrent states.

use std::sync::PoisonError;

use lowbit_compute::Device;
use lowbit_formats::{Error, Result};

use super::batch::{BatchEntry, Phase};
use super::model::Decoder;
use crate::state::Sequence;

impl<D: Device> Decoder<D> {
    /// Runs [`Decoder::step`] for one sequence.
    pub fn run_sequence(
        &self,
        sequence: &mut Sequence<D>,
        token_ids: &[u32],
        phase: Phase,
        logit_row_count: usize,
    ) -> Result<()> {
        self.step(&mut [BatchEntry { sequence, token_ids, phase, logit_row_count }])
    }

    /// Appends tokens to each sequence of `batch`, and stores the requested logits in [`Sequence::logits`].
    ///
    /// A sequence's logits are bit-identical regardless of the rest of the batch, the thread count, and how its tokens
    /// were split into steps. After an error, every sequence has the tokens that it had before the call.
    pub fn step(&self, batch: &mut [BatchEntry<D>]) -> Result<()> {
        batch.iter().try_for_each(|entry| entry.validate(&self.spec))?;
        let mut activations = self.activations.lock().unwrap_or_else(PoisonError::into_inner);
        let step_bytes = batch.iter().map(|entry| self.estimate_step_bytes(entry)).sum();
        self.expert_cache.set_capacity(self.budget.compute_expert_capacity(step_bytes)?);
        self.empty_sequence.shrink_recurrent_pool(batch.len());

        batch.iter_mut().for_each(|entry| entry.sequence.bind_to_model(&self.empty_sequence));
        let run_pass = |pass: &mut [BatchEntry<D>]| self.run_forward_pass(pass, &mut activations);
        run_step_in_passes(self.device(), batch, self.budget.max_pass_tokens, run_pass)
    }

    /// Returns an upper bound on the memory for an entry's state, and for its logits on the device and on the host.
    fn estimate_step_bytes(&self, entry: &BatchEntry<D>) -> usize {
        let new_token_count = entry.token_ids.len();
        let token_count = entry.sequence.token_ids.len() + new_token_count;
        let state_bytes =
            self.cache_plan.compute_peak_bytes(token_count, new_token_count, entry.sequence.count_snapshots());
        let mtp_bytes = self.mtp_head.as_ref().filter(|_| entry.sequence.needs_hidden_states).map_or(0, |head| {
            // The hidden states are in the sequence, and then in the head's cache and its input.
            let hidden_state_bytes = 3 * new_token_count * self.spec.hidden_size * size_of::<f32>();
            head.cache_plan.compute_peak_bytes(token_count, new_token_count, 0) + hidden_state_bytes
        });
        state_bytes + mtp_bytes + 2 * entry.logit_row_count * self.spec.vocab_size * size_of::<f32>()
    }
}

/// Appends the tokens of `batch` to its sequences, which are bound to a model, or rolls all of them back on an error.
/// `run_pass` computes at most `max_pass_tokens` tokens at a time.
pub fn run_step_in_passes<D: Device>(
    device: &D,
    batch: &mut [BatchEntry<D>],
    max_pass_tokens: usize,
    run_pass: impl FnMut(&mut [BatchEntry<D>]) -> Result<()>,
) -> Result<()> {
    for entry in &mut *batch {
        entry.sequence.logits.clear();
        entry.sequence.top_k_logits.clear();
        entry.sequence.hidden_states.clear();
    }
    let start_positions = Vec::from_iter(batch.iter().map(|entry| entry.sequence.token_ids.len()));
    let result =
        run_passes(device, batch, &start_positions, max_pass_tokens, run_pass).and_then(|()| check_logits(batch));

    for (entry, start_position) in batch.iter_mut().zip(start_positions) {
        if result.is_err() {
            entry.sequence.roll_back(start_position);
        }
        entry.sequence.free_expired_memory(None);
    }
    result
}

/// Runs forward passes until all tokens of `batch` are cached. `start_positions` has each sequence's initial length.
fn run_passes<D: Device>(
    device: &D,
    batch: &mut [BatchEntry<D>],
    start_positions: &[usize],
    max_pass_tokens: usize,
    mut run_pass: impl FnMut(&mut [BatchEntry<D>]) -> Result<()>,
) -> Result<()> {
    loop {
        let mut token_budget = max_pass_tokens;
        let mut pass = Vec::new();
        for (entry, &start_position) in batch.iter_mut().zip(start_positions) {
            let pending_ids = &entry.token_ids[entry.sequence.token_ids.len() - start_position..];
            let (token_ids, deferred_ids) = pending_ids.split_at(pending_ids.len().min(token_budget));
            if token_ids.is_empty() {
                continue;
            }
            token_budget -= token_ids.len();

            // Memory is allocated per pass, so that a long prompt never holds more than its sliding windows need.
            entry.sequence.free_expired_memory(Some(start_position));
            entry.sequence.reserve_memory(device, token_ids.len())?;
            let logit_row_count = entry.logit_row_count.saturating_sub(deferred_ids.len()).min(token_ids.len());
            pass.push(BatchEntry { sequence: entry.sequence, token_ids, phase: entry.phase, logit_row_count });
        }
        if pass.is_empty() {
            return Ok(());
        }

        pass.sort_by_key(|entry| entry.phase != Phase::Prefill);
        run_pass(&mut pass)?;
        pass.iter_mut().for_each(|entry| entry.sequence.token_ids.extend_from_slice(entry.token_ids));
    }
}

/// Returns an error if any logit of `batch` is infinite or NaN.
fn check_logits<D: Device>(batch: &[BatchEntry<D>]) -> Result<()> {
    // The fold has no early exit, so that it vectorizes.
    let are_finite = |logits: &[f32]| logits.iter().fold(true, |is_finite, logit| is_finite & logit.is_finite());
    let has_finite_logits = |BatchEntry { sequence, .. }: &BatchEntry<D>| {
        are_finite(&sequence.logits) && sequence.top_k_logits.iter().all(|row| are_finite(&row.logits))
    };
    if !batch.iter().all(has_finite_logits) {
        let message = "the model's activations overflowed, and its logits are not finite; precise mode has more range";
        return Err(Error::Runtime(message.into()));
    }
    Ok(())
}
