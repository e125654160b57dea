//! The KV caches of one request, and their reuse by a later request with a common prefix.

use lowbit_compute::Device;

use super::latency::MAX_VERIFY_ROWS;
use super::mtp_cache::MtpCache;
use super::request::RequestState;
use super::snapshots::add_request_snapshots;
use super::speculative::SpeculativeDecoder;
use crate::state::{Allocation, Sequence};

/// The state of one token sequence in the target model, in its MTP head and in any draft model. A clone shares the
/// pages and the recurrent states.
pub struct RequestKvCache<D: Device> {
    pub(crate) target: Sequence<D>,
    pub(crate) draft: Sequence<D>,
    pub(crate) mtp: MtpCache<D>,
}

impl<D: Device> Default for RequestKvCache<D> {
    fn default() -> Self {
        Self { target: Sequence::default(), draft: Sequence::default(), mtp: MtpCache::default() }
    }
}

impl<D: Device> Clone for RequestKvCache<D> {
    fn clone(&self) -> Self {
        Self { target: self.target.clone(), draft: self.draft.clone(), mtp: self.mtp.clone() }
    }
}

impl<D: Device> RequestKvCache<D> {
    /// Returns the size of all pages and recurrent states, including shared ones.
    pub fn compute_kv_bytes(&self) -> usize {
        self.iter_allocations().map(|allocation| allocation.byte_count).sum()
    }

    /// Iterates over the pages and the recurrent states.
    pub(crate) fn iter_allocations(&self) -> impl Iterator<Item = Allocation> {
        [&self.target, &self.draft, &self.mtp.sequence].into_iter().flat_map(Sequence::iter_allocations)
    }

    /// Returns the number of tokens in the target model's cache.
    pub(crate) fn count_cached_tokens(&self) -> usize {
        self.target.token_ids().len()
    }

    /// Returns the length of the common prefix of the cached tokens and the cacheable tokens of `request`.
    pub(crate) fn count_common_prefix(&self, request: &RequestState) -> usize {
        self.target.count_common_prefix(request.get_cacheable_token_ids())
    }

    /// Restores the longest prefix that `request` can reuse, and adds snapshots for later requests. `branch_position`
    /// is the length of the longest prefix that `request` has in common with any cached sequence.
    pub(crate) fn restore_for_request(
        &mut self,
        decoder: &SpeculativeDecoder<D>,
        request: &mut RequestState,
        branch_position: usize,
    ) {
        self.target.bind_to_model(&decoder.target.empty_sequence);
        let cached_count = self.target.restore(self.count_common_prefix(request));
        add_request_snapshots(&mut self.target, request, branch_position);
        self.mtp.restore(cached_count, decoder.target.spec().hidden_size);
        if let Some(model) = &decoder.draft {
            self.draft.bind_to_model(&model.empty_sequence);
            self.draft.restore(self.draft.count_common_prefix(&request.token_ids));
            add_request_snapshots(&mut self.draft, request, branch_position);
        }

        // A preempted request keeps the count from its first admission.
        if !request.has_started {
            request.usage.cached_token_count = cached_count;
        }
    }

    /// Calls [`Sequence::add_snapshot`] for the target and draft models.
    pub(crate) fn add_snapshot(&mut self, position: usize) {
        self.target.add_snapshot(position);
        self.draft.add_snapshot(position);
    }

    /// Discards the draft tokens that follow the first `token_count` of `token_ids`, or that differ from them.
    pub(crate) fn discard_rejected_tokens(&mut self, token_ids: &[u32], token_count: usize) {
        self.target.restore(token_count);
        // While the draft model is still prefilling, it has snapshots ahead, which restoring would discard.
        if self.draft.is_speculating() {
            self.draft.restore(self.draft.count_common_prefix(&token_ids[..token_count]));
        }
    }

    /// Returns an upper bound on the bytes that the cache adds to memory while `request` caches all of its tokens and
    /// runs one more step.
    pub(crate) fn estimate_growth_bytes(&self, decoder: &SpeculativeDecoder<D>, request: &RequestState) -> usize {
        let max_draft_count = MAX_VERIFY_ROWS.min(request.count_remaining_tokens()).saturating_sub(1);
        let token_count = request.token_ids.len() + max_draft_count;
        let mut growth_bytes = self.target.estimate_growth_bytes(&decoder.target.empty_sequence, token_count);
        if let Some(model) = &decoder.draft {
            growth_bytes += self.draft.estimate_growth_bytes(&model.empty_sequence, token_count);
        }
        if let Some(head) = decoder.target.mtp_head.as_ref().filter(|_| decoder.uses_mtp_head(request)) {
            growth_bytes += self.mtp.estimate_growth_bytes(&head.empty_sequence, token_count);
        }
        growth_bytes
    }
}
