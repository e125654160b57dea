//! The recurrent states that one sequence keeps.

use std::sync::Arc;

use lowbit_compute::{Device, RecurrentSegment, RecurrentSequence};
use lowbit_formats::Result;

use super::recurrent_pool::{ModelState, RecurrentPool};

/// The states of a sequence's recurrent layers at the positions from which it can resume.
///
/// A forward pass reads one state and writes new ones, and a written state never changes. Snapshots and clones
/// therefore copy nothing, and a failed pass leaves its initial state intact. Position 0 needs no state.
pub struct RecurrentHistory<D: Device> {
    pool: Arc<RecurrentPool<D>>,
    /// In ascending order of position.
    entries: Vec<Entry<D>>,
}

/// The state after the first `position` tokens.
struct Entry<D: Device> {
    position: usize,
    state: Arc<ModelState<D>>,
}

impl<D: Device> Clone for RecurrentHistory<D> {
    fn clone(&self) -> Self {
        let entries = self.entries.iter().map(|entry| Entry { position: entry.position, state: entry.state.clone() });
        Self { pool: self.pool.clone(), entries: entries.collect() }
    }
}

impl<D: Device> RecurrentHistory<D> {
    /// Creates an empty history. Its clones share `pool`.
    pub fn new(pool: RecurrentPool<D>) -> Self {
        Self { pool: Arc::new(pool), entries: Vec::new() }
    }

    pub fn pool(&self) -> &RecurrentPool<D> {
        &self.pool
    }

    pub fn iter_states(&self) -> impl Iterator<Item = &Arc<ModelState<D>>> {
        self.entries.iter().map(|entry| &entry.state)
    }

    /// Returns the last position up to `max_position` from which the layers can resume.
    pub fn find_restore_position(&self, max_position: usize) -> usize {
        self.entries.iter().map(|entry| entry.position).rfind(|&position| position <= max_position).unwrap_or(0)
    }

    /// Returns whether there is a state at `position` that no other sequence shares.
    pub fn has_unshared_state(&self, position: usize) -> bool {
        self.entries.iter().any(|entry| entry.position == position && Arc::strong_count(&entry.state) == 1)
    }

    /// Allocates the states that the next forward pass writes. `positions` ascend from after the last existing state.
    pub fn reserve_states(&mut self, device: &D, positions: impl Iterator<Item = usize>) -> Result<()> {
        for position in positions {
            self.entries.push(Entry { position, state: Arc::new(self.pool.acquire_state(device)?) });
        }
        Ok(())
    }

    /// Frees the states whose positions `is_retained` rejects.
    pub fn retain_states(&mut self, is_retained: impl Fn(usize) -> bool) {
        let removed_entries = self.entries.extract_if(.., |entry| !is_retained(entry.position));
        for state in removed_entries.filter_map(|entry| Arc::into_inner(entry.state)) {
            self.pool.release_state(state);
        }
    }

    /// Returns each recurrent group's view of a forward pass from `cached_token_count`, which writes the reserved states.
    pub fn build_pass_views(&mut self, cached_token_count: usize, is_prefill: bool) -> Vec<RecurrentSequence<'_, D>> {
        let written_count = self.entries.partition_point(|entry| entry.position <= cached_token_count);
        let (written_entries, reserved_entries) = self.entries.split_at_mut(written_count);
        let initial_entry = written_entries.last();
        assert_eq!(initial_entry.map_or(0, |entry| entry.position), cached_token_count, "the initial state was freed");

        let mut views = Vec::from_iter((0..self.pool.layouts().len()).map(|group_index| RecurrentSequence {
            initial_state: initial_entry.map(|entry| &entry.state[group_index]),
            cached_token_count,
            is_prefill,
            segments: Vec::with_capacity(reserved_entries.len()),
        }));
        let mut start_position = cached_token_count;
        for Entry { position, state } in reserved_entries {
            let group_states = Arc::get_mut(state).expect("a reserved state is not shared");
            for (view, state) in views.iter_mut().zip(group_states) {
                view.segments.push(RecurrentSegment { token_count: *position - start_position, state });
            }
            start_position = *position;
        }
        views
    }
}
