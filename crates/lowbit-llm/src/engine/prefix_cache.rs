//! The prefix cache: keeps the KV caches of finished requests for reuse, and enforces the KV cache memory budget.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use lowbit_compute::{Device, PAGE_TOKENS};
use lowbit_formats::{Error, Result};

use super::request::Request;
use super::submission::Submission;
use crate::decoder::to_megabytes;
use crate::generation::{RequestKvCache, SpeculativeDecoder};
use crate::state::{Allocation, CachePlan};

const MAX_ENTRY_COUNT: usize = 64;
/// A submission with more requests than this evicts its own entries instead of those of other submissions.
const MAX_SUBMISSION_ENTRY_COUNT: usize = MAX_ENTRY_COUNT / 4;

pub struct PrefixCache<D: Device> {
    decoder: Arc<SpeculativeDecoder<D>>,
    /// The budget for the entries and for the caches of running requests together.
    budget_bytes: usize,
    /// The caches of finished and preempted requests, least recently used first.
    entries: VecDeque<Entry<D>>,
}

struct Entry<D: Device> {
    cache: RequestKvCache<D>,
    submission: Submission,
}

/// A request that is running or is a candidate to run.
pub struct ActiveRequest<'a, D: Device> {
    pub request: &'a Request,
    pub cache: &'a RequestKvCache<D>,
}

impl<D: Device> PrefixCache<D> {
    /// Creates an empty cache. It fails if `budget_bytes` cannot hold one page of tokens.
    pub fn new(decoder: Arc<SpeculativeDecoder<D>>, budget_bytes: Option<usize>) -> Result<Self> {
        let budget_bytes = budget_bytes.unwrap_or_else(|| decoder.target.compute_default_kv_budget());
        let cache = Self { decoder, budget_bytes, entries: VecDeque::new() };
        let min_bytes = cache.compute_required_bytes(PAGE_TOKENS);
        if budget_bytes < min_bytes {
            return Err(Error::Input(format!(
                "the KV cache has {:.2} MB, but needs at least {:.2} MB",
                to_megabytes(budget_bytes),
                to_megabytes(min_bytes),
            )));
        }
        Ok(cache)
    }

    /// Returns the maximum length of a request that uses the entire budget, up to the model's context length.
    pub fn compute_max_context_length(&self) -> usize {
        let context_length = self.decoder.target.spec().max_context_length;
        // Binary search for the largest page count that fits. `new` has checked that one page does.
        let mut min_page_count = 1;
        let mut max_page_count = context_length.div_ceil(PAGE_TOKENS);
        while min_page_count < max_page_count {
            let page_count = (min_page_count + max_page_count).div_ceil(2);
            if self.compute_required_bytes(page_count.saturating_mul(PAGE_TOKENS)) <= self.budget_bytes {
                min_page_count = page_count;
            } else {
                max_page_count = page_count - 1;
            }
        }
        context_length.min(min_page_count.saturating_mul(PAGE_TOKENS))
    }

    /// Returns the budget that one request of `token_count` tokens needs. It includes one more page, for draft tokens
    /// and for copy-on-write.
    fn compute_required_bytes(&self, token_count: usize) -> usize {
        let token_count = token_count.saturating_add(PAGE_TOKENS);
        let compute_bytes =
            |plan: &CachePlan| plan.compute_peak_bytes(token_count, D::MAX_BATCH_TOKENS, plan.get_max_snapshot_count());
        let speculation_bytes = self.compute_scratch_bytes(0);
        self.decoder.iter_cache_plans().map(compute_bytes).fold(speculation_bytes, usize::saturating_add)
    }

    /// Returns the size of the recurrent states that a step with `request_count` requests holds only while it runs.
    fn compute_scratch_bytes(&self, request_count: usize) -> usize {
        self.decoder.iter_cache_plans().map(|plan| plan.compute_scratch_bytes(request_count)).sum()
    }

    /// Returns a cache that shares the longest prefix of `request` that an entry or one of `running_requests` in its
    /// cache scope can restore, and records the cache hit in the usage of `request`.
    pub fn restore_longest_prefix(
        &self,
        request: &mut Request,
        running_requests: &[ActiveRequest<D>],
    ) -> RequestKvCache<D> {
        let entry_caches = self.entries.iter().map(|entry| (entry.submission.cache_scope, &entry.cache));
        let running_caches =
            running_requests.iter().map(|running| (running.request.submission.cache_scope, running.cache));
        let candidates =
            entry_caches.chain(running_caches).filter(|&(scope, _)| scope == request.submission.cache_scope);

        let mut branch_position = 0;
        let mut max_reusable_count = 0;
        let mut best_cache = None;
        for (_, candidate) in candidates {
            let common_count = candidate.count_common_prefix(&request.state);
            branch_position = branch_position.max(common_count);
            // With sliding windows or recurrent layers, the reusable prefix can be shorter than the common one.
            let reusable_count = candidate.target.find_restore_position(common_count);
            if reusable_count >= max_reusable_count {
                max_reusable_count = reusable_count;
                best_cache = Some(candidate);
            }
        }

        let mut cache = best_cache.cloned().unwrap_or_default();
        cache.restore_for_request(&self.decoder, &mut request.state, branch_position);
        // Cloning drops the references to pages beyond the restored prefix.
        cache.clone()
    }

    /// Adds the cache of a finished or preempted request of `submission`. It replaces any entry in the same cache scope
    /// whose tokens are a prefix of its own.
    pub fn insert(&mut self, cache: &RequestKvCache<D>, submission: Submission) {
        let token_ids = cache.target.token_ids();
        if token_ids.is_empty() {
            return;
        }
        self.entries.retain(|entry| {
            entry.submission.cache_scope != submission.cache_scope
                || !token_ids.starts_with(entry.cache.target.token_ids())
        });

        let own_indices =
            Vec::from_iter((0..self.entries.len()).filter(|&index| self.entries[index].submission.id == submission.id));
        if own_indices.len() == MAX_SUBMISSION_ENTRY_COUNT {
            self.entries.remove(own_indices[0]);
        } else if self.entries.len() == MAX_ENTRY_COUNT {
            self.entries.pop_front();
        }
        self.entries.push_back(Entry { cache: cache.clone(), submission });
    }

    /// Returns whether the budget lets `requests` cache all of their tokens and run one more step. If it does, entries
    /// are evicted as necessary. A single request always fits, because its length is limited at submission.
    pub fn evict_to_fit(&mut self, requests: &[ActiveRequest<D>]) -> bool {
        // This is an upper bound: evicting entries unshares pages, so fewer need copy-on-write.
        let estimate_growth_bytes =
            |active: &ActiveRequest<D>| active.cache.estimate_growth_bytes(&self.decoder, &active.request.state);
        let growth_bytes: usize = requests.iter().map(estimate_growth_bytes).sum();
        if growth_bytes == 0 {
            return true;
        }
        let required_bytes = growth_bytes + self.compute_scratch_bytes(requests.len());
        let running_caches = requests.iter().map(|request| request.cache);
        if requests.len() > 1 && sum_distinct_bytes(running_caches) + required_bytes > self.budget_bytes {
            return false;
        }
        while !self.entries.is_empty() {
            let used_bytes = self.compute_used_bytes(requests.iter().map(|request| request.cache));
            if used_bytes + required_bytes <= self.budget_bytes {
                break;
            }
            self.entries.pop_front();
        }
        true
    }

    /// Returns the memory of the entries and `running_caches`.
    pub fn compute_used_bytes<'a>(&'a self, running_caches: impl Iterator<Item = &'a RequestKvCache<D>>) -> usize {
        sum_distinct_bytes(self.entries.iter().map(|entry| &entry.cache).chain(running_caches))
    }
}

/// Returns the memory of `caches`, counting each shared page and recurrent state once.
fn sum_distinct_bytes<'a, D: Device + 'a>(caches: impl Iterator<Item = &'a RequestKvCache<D>>) -> usize {
    let allocations = HashSet::<Allocation>::from_iter(caches.flat_map(RequestKvCache::iter_allocations));
    allocations.iter().map(|allocation| allocation.byte_count).sum()
}
