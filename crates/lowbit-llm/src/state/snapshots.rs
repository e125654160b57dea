//! The positions from which a sequence must be able to resume, apart from its end.

/// The maximum number of snapshots in a sequence without recurrent layers. In a chat, they cover a shared system prompt,
/// the start of the latest message and the end of the latest prompt. A fixed limit keeps memory independent of the
/// sequence length.
const MAX_WINDOW_SNAPSHOTS: usize = 3;
/// A recurrent state serves only its exact position, so the end of a prompt takes two snapshots.
const MAX_RECURRENT_SNAPSHOTS: usize = MAX_WINDOW_SNAPSHOTS + 1;
/// The maximum number of consecutive recurrent states that a sequence keeps while it runs draft tokens.
pub const MAX_SPECULATIVE_STATES: usize = 8;

pub fn get_max_snapshot_count(is_recurrent: bool) -> usize {
    if is_recurrent { MAX_RECURRENT_SNAPSHOTS } else { MAX_WINDOW_SNAPSHOTS }
}

/// A set of positions, which may be ahead of the sequence.
#[derive(Clone, Default)]
pub struct Snapshots {
    /// In ascending order.
    positions: Vec<usize>,
    /// The position of the first draft token, while there are draft tokens that may be rejected.
    pub speculation_start: Option<usize>,
}

impl Snapshots {
    pub fn positions(&self) -> &[usize] {
        &self.positions
    }

    /// Adds `position`. If there are then more than `max_count`, it removes the second earliest, or the third if
    /// `position` is the second.
    pub fn insert(&mut self, position: usize, max_count: usize) {
        let Err(index) = self.positions.binary_search(&position) else { return };
        self.positions.insert(index, position);
        if self.positions.len() > max_count {
            self.positions.remove(if index == 1 { 2 } else { 1 });
        }
    }

    /// Removes the snapshots after `position`.
    pub fn truncate(&mut self, position: usize) {
        self.positions.retain(|&snapshot_position| snapshot_position <= position);
    }

    /// Returns whether a sequence of `token_count` tokens keeps its recurrent state at `position`.
    pub fn retains_state(&self, position: usize, token_count: usize) -> bool {
        let is_speculative = self.speculation_start.is_some_and(|start| position >= start)
            && position + MAX_SPECULATIVE_STATES > token_count;
        position == token_count || is_speculative || self.positions.contains(&position)
    }
}
