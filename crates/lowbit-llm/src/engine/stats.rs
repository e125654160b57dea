//! The engine's gauges and counters.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::generation::Usage;

/// The current load of an engine, and its totals since it started.
///
/// `cache_bytes` and the token totals are updated when a request leaves the batch.
#[derive(Debug, Default)]
pub struct EngineStats {
    /// The number of requests in the batch.
    pub running_count: AtomicUsize,
    /// The number of queued requests.
    pub waiting_count: AtomicUsize,
    /// The size of all KV caches, including the prefix cache.
    pub cache_bytes: AtomicUsize,
    /// The total number of steps.
    pub step_count: AtomicUsize,
    /// The total number of prompt tokens, cached or not.
    pub prompt_token_count: AtomicUsize,
    /// The total number of prompt tokens that came from a cache.
    pub cached_token_count: AtomicUsize,
    /// The total number of generated tokens.
    pub generated_token_count: AtomicUsize,
    /// The total number of verified draft tokens.
    pub draft_token_count: AtomicUsize,
    /// The total number of accepted draft tokens.
    pub accepted_token_count: AtomicUsize,
    /// The total number of requests whose receiver was dropped before they finished.
    pub cancelled_count: AtomicUsize,
    /// The total number of times that a request left the batch unfinished: to free KV cache memory, to free a slot for
    /// another submission, or because its events were not being read.
    pub preemption_count: AtomicUsize,
}

impl EngineStats {
    pub(super) fn add_usage(&self, usage: Usage) {
        self.prompt_token_count.fetch_add(usage.prompt_token_count, Relaxed);
        self.cached_token_count.fetch_add(usage.cached_token_count, Relaxed);
        self.generated_token_count.fetch_add(usage.generated_token_count, Relaxed);
        self.draft_token_count.fetch_add(usage.draft_token_count, Relaxed);
        self.accepted_token_count.fetch_add(usage.accepted_token_count, Relaxed);
    }
}
