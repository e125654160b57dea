//! A submission: the requests of one call to the engine, which are scheduled as one client and share a cache scope.

use sha2::{Digest, Sha256};

/// A partition of the prefix cache. Requests reuse each other's KV caches only if their scopes are equal.
///
/// A cache hit shows in a request's token counts and latency, so a caller could otherwise recover another's prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheScope([u8; 32]);

impl CacheScope {
    /// Returns the scope that `label` identifies. It differs from the default scope.
    pub fn new(label: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(label).into())
    }
}

/// How [`Engine::submit_with_options`](crate::Engine::submit_with_options) runs its prompts.
#[derive(Clone, Copy, Debug)]
pub struct SubmissionOptions {
    /// The number of requests for each prompt. With a seed, sample `i` of each prompt uses that seed plus `i`.
    pub sample_count: usize,
    /// The partition of the prefix cache that the requests read and write.
    pub cache_scope: CacheScope,
    /// If set, each prompt token after the first reports its log-probability and those of this many most probable
    /// tokens, as an [`Event::PromptLogprobs`](crate::Event::PromptLogprobs).
    pub prompt_logprobs: Option<usize>,
    /// If set, a request with this many unread events leaves the batch until half of them have been read, and holds
    /// back the submission's queued requests. The caller must therefore read all of its receivers concurrently.
    pub max_unread_events: Option<usize>,
}

impl Default for SubmissionOptions {
    fn default() -> Self {
        Self { sample_count: 1, cache_scope: CacheScope::default(), prompt_logprobs: None, max_unread_events: None }
    }
}

/// What the scheduler needs to know about the submission that a request belongs to.
#[derive(Clone, Copy)]
pub struct Submission {
    pub id: u64,
    pub cache_scope: CacheScope,
    pub max_unread_events: usize,
}
