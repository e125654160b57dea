//! A cache group: the attention layers that share a KV cache layout, a page table and attention metadata.

use std::ops::Range;

use lowbit_compute::{AttentionGroup, KvCacheLayout, PAGE_TOKENS};

/// How many tokens a sliding-window cache can be rolled back from its end or from a snapshot.
///
/// This covers rejected draft tokens, and chat templates that render the end of a prompt differently in the next turn.
pub const ROLLBACK_TOKENS: usize = PAGE_TOKENS;

/// Layers with the same cache shape, query head count, sliding window and sparsity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheGroup {
    pub layout: KvCacheLayout,
    pub sliding_window: Option<usize>,
    /// The number of query heads per layer.
    pub head_count: usize,
    /// The number of positions that sparse attention selects.
    pub index_top_k: Option<usize>,
    /// The size of one page, which holds all layers of the group.
    pub page_bytes: usize,
    /// The maximum number of pages that one forward pass adds.
    pub max_pass_page_count: usize,
}

impl CacheGroup {
    /// Returns the properties that the device needs to build the group's attention metadata.
    pub fn to_attention_group(self) -> AttentionGroup {
        AttentionGroup { layout: self.layout, head_count: self.head_count, index_top_k: self.index_top_k }
    }

    /// Returns the indices of the pages that are needed to continue a sequence of `token_count` tokens.
    pub fn get_required_pages(&self, token_count: usize) -> Range<usize> {
        let first_visible = self.sliding_window.map_or(0, |window| (token_count + 1).saturating_sub(window));
        first_visible / PAGE_TOKENS..token_count.div_ceil(PAGE_TOKENS)
    }

    /// Returns the indices of the pages that are needed to resume from `token_count`, or from up to
    /// [`ROLLBACK_TOKENS`] earlier.
    pub fn get_retained_pages(&self, token_count: usize) -> Range<usize> {
        self.get_required_pages(token_count.saturating_sub(ROLLBACK_TOKENS)).start..token_count.div_ceil(PAGE_TOKENS)
    }

    /// Returns the maximum number of pages that a sequence of any length holds during a step that adds
    /// `new_token_count` tokens. Full attention has no limit.
    pub fn compute_page_limit(&self, new_token_count: usize, snapshot_count: usize) -> usize {
        let Some(window) = self.sliding_window else { return usize::MAX };
        // A range of tokens that is not aligned to pages touches one more page.
        let retained_count = (window - 1 + ROLLBACK_TOKENS).div_ceil(PAGE_TOKENS) + 1;
        // Each snapshot retains pages, and so does the start of the step, in case the step fails. A step with several
        // passes frees the pages that it added as they leave the window.
        let added_count = new_token_count.div_ceil(PAGE_TOKENS).min(retained_count + self.max_pass_page_count);
        (snapshot_count + 1) * retained_count + added_count
    }
}
