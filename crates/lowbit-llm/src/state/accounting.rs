//! The memory that a sequence holds, and the memory that it will add.

use std::sync::Arc;

use lowbit_compute::{Device, PAGE_TOKENS};

use super::page_table::PageTable;
use super::recurrent_pool::RecurrentPool;
use super::sequence::Sequence;
use super::snapshots::MAX_SPECULATIVE_STATES;

impl<D: Device> Sequence<D> {
    /// Returns the size of the KV cache pages and recurrent states that the sequence holds, including shared ones.
    pub fn compute_kv_bytes(&self) -> usize {
        self.iter_allocations().map(|allocation| allocation.byte_count).sum()
    }

    /// Returns an upper bound on the bytes that the sequence adds to memory while it grows to `token_count` tokens, in
    /// steps of at most one full forward pass. `empty_sequence` belongs to its model.
    ///
    /// This excludes [`compute_scratch_bytes`](super::CachePlan::compute_scratch_bytes).
    pub(crate) fn estimate_growth_bytes(&self, empty_sequence: &Self, token_count: usize) -> usize {
        let bound_sequence = if self.is_bound() { self } else { empty_sequence };
        let state_bytes = bound_sequence.get_pool().map_or(0, RecurrentPool::state_bytes);
        self.estimate_added_page_bytes(&bound_sequence.page_tables, token_count)
            + self.estimate_added_state_count(token_count) * state_bytes
    }

    /// Iterates over the pages and recurrent states that have not been freed.
    pub(crate) fn iter_allocations(&self) -> impl Iterator<Item = Allocation> {
        let pages = self
            .page_tables
            .iter()
            .flat_map(|table| table.iter_live_pages().map(|page| Allocation::new(page, table.group().page_bytes)));
        let states = self.recurrent_history.iter().flat_map(|history| {
            history.iter_states().map(|state| Allocation::new(state, history.pool().state_bytes()))
        });
        pages.chain(states)
    }

    fn estimate_added_page_bytes(&self, tables: &[PageTable<D>], token_count: usize) -> usize {
        let cached_count = self.token_ids.len();
        // Past snapshots retain only pages that are already allocated.
        let first_new_position = cached_count / PAGE_TOKENS * PAGE_TOKENS;
        let positions = self.snapshots.positions();
        let (past_positions, future_positions) =
            positions.split_at(positions.partition_point(|&position| position <= first_new_position));

        let group_bytes = tables.iter().map(|table| {
            let page_limit = table.group().compute_page_limit(D::MAX_BATCH_TOKENS, future_positions.len());
            // The limit includes the current window. Its shared pages stay allocated after they leave the window, so
            // only the unshared ones reduce the growth.
            let max_added_count = page_limit.saturating_sub(table.count_unshared_pages(past_positions));
            table.count_missing_pages(cached_count, token_count).min(max_added_count) * table.group().page_bytes
        });
        group_bytes.sum()
    }

    fn estimate_added_state_count(&self, token_count: usize) -> usize {
        let cached_count = self.token_ids.len();
        let positions = self.snapshots.positions();
        let future_snapshot_count = positions.iter().filter(|&&position| position > cached_count).count();
        // The next state replaces the current one, unless a snapshot or another sequence keeps that one.
        let frees_current_state = !positions.contains(&cached_count)
            && self.recurrent_history.as_ref().is_some_and(|history| history.has_unshared_state(cached_count));
        // A step with several forward passes also holds the state between two of them.
        let may_have_several_passes = token_count > cached_count + MAX_SPECULATIVE_STATES;
        future_snapshot_count + usize::from(!frees_current_state) + usize::from(may_have_several_passes)
    }
}

/// The identity and size of a page or a recurrent state, for counting shared ones once.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Allocation {
    address: usize,
    pub byte_count: usize,
}

impl Allocation {
    fn new<T>(value: &Arc<T>, byte_count: usize) -> Self {
        Self { address: Arc::as_ptr(value).addr(), byte_count }
    }
}
