//! The tokens, KV cache, recurrent states, snapshots and latest outputs of one sequence.

use lowbit_compute::{Device, PAGE_TOKENS, TopKLogits};
use lowbit_formats::Result;

use super::page_table::PageTable;
use super::plan::CachePlan;
use super::recurrent::RecurrentHistory;
use super::recurrent_pool::RecurrentPool;
use super::snapshots::{MAX_SPECULATIVE_STATES, Snapshots, get_max_snapshot_count};

/// The tokens that a [`Decoder`](crate::Decoder) has processed, with their KV cache and recurrent states.
///
/// A clone shares the pages of the cache, which are copied on write, and the states, which never change.
pub struct Sequence<D: Device> {
    pub(crate) token_ids: Vec<u32>,
    /// One table for each cache group of the model. It is empty until the sequence is bound to a model.
    pub(crate) page_tables: Vec<PageTable<D>>,
    /// `None` unless the sequence is bound to a model with recurrent layers.
    pub(crate) recurrent_history: Option<RecurrentHistory<D>>,
    /// A snapshot copies nothing: it only keeps its window's pages and its recurrent state from being freed.
    pub(super) snapshots: Snapshots,
    pub(crate) logits: Vec<f32>,
    /// If set, the next step needs only this many of the largest logits, and may fill `top_k_logits` instead of
    /// `logits`.
    pub(crate) logits_top_k: Option<usize>,
    pub(crate) top_k_logits: Vec<TopKLogits>,
    /// Whether the next step fills `hidden_states`.
    pub(crate) needs_hidden_states: bool,
    /// The output of the final norm for each token of the latest step: `[new_token_count, hidden_size]`.
    pub(crate) hidden_states: Vec<f32>,
}

impl<D: Device> Default for Sequence<D> {
    fn default() -> Self {
        Self {
            token_ids: Vec::new(),
            page_tables: Vec::new(),
            recurrent_history: None,
            snapshots: Snapshots::default(),
            logits: Vec::new(),
            logits_top_k: None,
            top_k_logits: Vec::new(),
            needs_hidden_states: false,
            hidden_states: Vec::new(),
        }
    }
}

impl<D: Device> Clone for Sequence<D> {
    fn clone(&self) -> Self {
        Self {
            token_ids: self.token_ids.clone(),
            page_tables: self.page_tables.iter().map(|table| table.clone_prefix(self.token_ids.len())).collect(),
            recurrent_history: self.recurrent_history.clone(),
            snapshots: self.snapshots.clone(),
            logits: self.logits.clone(),
            ..Self::default()
        }
    }
}

impl<D: Device> Sequence<D> {
    /// Returns the tokens in the cache.
    pub fn token_ids(&self) -> &[u32] {
        &self.token_ids
    }

    /// Returns the logits of the latest step: `[logit_row_count, vocab_size]`.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// Snapshots the state after the first `position` tokens, so that [`Sequence::restore`] can return to it.
    ///
    /// `position` is the current length, or a greater one that the sequence will reach. A sequence keeps at most three
    /// snapshots, or four once it has run in a recurrent model: the earliest, the new one and the latest others.
    pub fn add_snapshot(&mut self, position: usize) {
        // The empty state can always be restored.
        if position > 0 {
            self.snapshots.insert(position, get_max_snapshot_count(self.has_recurrent_state()));
        }
    }

    /// Declares that the tokens from `position` are drafts. Until the next [`Sequence::restore`], recurrent layers keep
    /// their state at that position and at every later one, for the last eight positions.
    ///
    /// `position` is the current length, or a greater one that the sequence will reach.
    pub fn begin_speculation(&mut self, position: usize) {
        self.snapshots.speculation_start = Some(position);
    }

    /// Returns the length of the longest prefix, of at most `max_token_count` tokens, from which every layer can resume.
    ///
    /// With full attention, that is any prefix. With sliding windows, it includes every prefix that ends up to 64
    /// tokens before a snapshot or before the end of the latest step. With recurrent layers, it ends at a snapshot, at a
    /// draft token or at the end of the latest step.
    pub fn find_restore_position(&self, max_token_count: usize) -> usize {
        let mut position = max_token_count.min(self.token_ids.len());
        loop {
            if let Some(history) = &self.recurrent_history {
                position = history.find_restore_position(position);
            }
            match self.page_tables.iter().find_map(|table| table.find_freed_required_page(position)) {
                Some(page_index) => position = page_index * PAGE_TOKENS,
                None => return position,
            }
        }
    }

    /// Restores the state at [`Sequence::find_restore_position`], and returns that position. Later tokens, later
    /// snapshots and the logits are discarded.
    pub fn restore(&mut self, max_token_count: usize) -> usize {
        let position = self.find_restore_position(max_token_count);
        self.snapshots.truncate(position);
        self.snapshots.speculation_start = None;
        self.roll_back(position);
        position
    }

    /// Discards the logits and the tokens from `position`, whose required pages and state must not have been freed.
    pub(crate) fn roll_back(&mut self, position: usize) {
        self.token_ids.truncate(position);
        self.page_tables.iter_mut().for_each(|table| table.roll_back(position));
        self.free_expired_states(None);
        self.logits.clear();
        self.top_k_logits.clear();
        self.logits_top_k = None;
    }

    pub(crate) fn has_recurrent_state(&self) -> bool {
        self.recurrent_history.is_some()
    }

    pub(crate) fn is_speculating(&self) -> bool {
        self.snapshots.speculation_start.is_some()
    }

    pub(crate) fn count_snapshots(&self) -> usize {
        self.snapshots.positions().len()
    }

    /// Returns the length of the common prefix of the cached tokens and `token_ids`.
    pub(crate) fn count_common_prefix(&self, token_ids: &[u32]) -> usize {
        self.token_ids.iter().zip(token_ids).take_while(|(cached, requested)| cached == requested).count()
    }

    /// Creates an empty sequence that is bound to the model of `plan`.
    pub(crate) fn from_plan(device: &D, plan: &CachePlan) -> Result<Self> {
        let page_tables = plan.groups.iter().map(|&group| PageTable::new(device, group)).collect::<Result<_>>()?;
        let create_pool = || RecurrentPool::new(plan.recurrent_layouts.clone(), plan.recurrent_state_bytes);
        let recurrent_history = plan.is_recurrent().then(create_pool).map(RecurrentHistory::new);
        Ok(Self { page_tables, recurrent_history, ..Self::default() })
    }

    /// Binds a new sequence to the model of `empty_sequence`, which is from [`Sequence::from_plan`].
    ///
    /// # Panics
    ///
    /// Panics if the sequence is already bound to a model with different cache groups.
    pub(crate) fn bind_to_model(&mut self, empty_sequence: &Self) {
        if !self.is_bound() {
            let Self { page_tables, recurrent_history, .. } = empty_sequence.clone();
            self.page_tables = page_tables;
            self.recurrent_history = recurrent_history;
        }
        let expected_groups = empty_sequence.page_tables.iter().map(PageTable::group);
        let is_same_model = self.page_tables.iter().map(PageTable::group).eq(expected_groups)
            && self.get_pool().map(RecurrentPool::layouts) == empty_sequence.get_pool().map(RecurrentPool::layouts);
        assert!(is_same_model, "a sequence cannot be used with two different models");
    }

    /// Allocates unshared pages for `new_token_count` more tokens, and the recurrent states that are kept of them.
    pub(crate) fn reserve_memory(&mut self, device: &D, new_token_count: usize) -> Result<()> {
        let cached_count = self.token_ids.len();
        let token_count = cached_count + new_token_count;
        self.page_tables.iter_mut().try_for_each(|table| table.reserve_pages(device, cached_count, token_count))?;

        let Some(history) = &mut self.recurrent_history else { return Ok(()) };
        let is_retained = |&position: &usize| self.snapshots.retains_state(position, token_count);
        history.reserve_states(device, (cached_count + 1..=token_count).filter(is_retained))
    }

    /// Frees the pages that have left their sliding window, and the recurrent states that are no longer needed.
    /// `rollback_position` acts as a temporary snapshot.
    pub(crate) fn free_expired_memory(&mut self, rollback_position: Option<usize>) {
        let positions = self.snapshots.positions().iter().copied().chain(rollback_position);
        for table in &mut self.page_tables {
            table.free_expired_pages(self.token_ids.len(), positions.clone());
        }
        self.free_expired_states(rollback_position);
    }

    /// Frees the model's unused recurrent states, except as many as a step with `sequence_count` sequences writes.
    pub(crate) fn shrink_recurrent_pool(&self, sequence_count: usize) {
        if let Some(pool) = self.get_pool() {
            pool.shrink_to(sequence_count + MAX_SPECULATIVE_STATES - 1);
        }
    }

    pub(super) fn is_bound(&self) -> bool {
        !self.page_tables.is_empty() || self.has_recurrent_state()
    }

    pub(super) fn get_pool(&self) -> Option<&RecurrentPool<D>> {
        self.recurrent_history.as_ref().map(RecurrentHistory::pool)
    }

    fn free_expired_states(&mut self, rollback_position: Option<usize>) {
        let Some(history) = &mut self.recurrent_history else { return };
        let token_count = self.token_ids.len();
        history.retain_states(|position| {
            position <= token_count
                && (self.snapshots.retains_state(position, token_count) || Some(position) == rollback_position)
        });
    }
}
