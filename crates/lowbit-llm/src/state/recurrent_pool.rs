//! Allocates recurrent states, and reuses those that a sequence has left behind.
//!
//! Every forward pass writes a new state of up to tens of megabytes, which would take longer to map than to compute.

use std::sync::{Mutex, MutexGuard, PoisonError};

use lowbit_compute::{Device, RecurrentLayout};
use lowbit_formats::Result;

/// The state of all recurrent layers at one position, with one element for each recurrent group.
pub type ModelState<D> = Vec<<D as Device>::RecurrentState>;

/// The unused states of one model.
pub struct RecurrentPool<D: Device> {
    layouts: Vec<RecurrentLayout>,
    /// The size of one [`ModelState`].
    state_bytes: usize,
    free_states: Mutex<Vec<ModelState<D>>>,
}

impl<D: Device> RecurrentPool<D> {
    pub fn new(layouts: Vec<RecurrentLayout>, state_bytes: usize) -> Self {
        Self { layouts, state_bytes, free_states: Mutex::default() }
    }

    pub fn layouts(&self) -> &[RecurrentLayout] {
        &self.layouts
    }

    pub fn state_bytes(&self) -> usize {
        self.state_bytes
    }

    /// Returns a state with unspecified contents.
    pub fn acquire_state(&self, device: &D) -> Result<ModelState<D>> {
        match self.lock_free_states().pop() {
            Some(state) => Ok(state),
            None => self.layouts.iter().map(|&layout| device.allocate_recurrent_state(layout)).collect(),
        }
    }

    pub fn release_state(&self, state: ModelState<D>) {
        self.lock_free_states().push(state);
    }

    /// Frees all but `state_count` of the unused states.
    pub fn shrink_to(&self, state_count: usize) {
        self.lock_free_states().truncate(state_count);
    }

    fn lock_free_states(&self) -> MutexGuard<'_, Vec<ModelState<D>>> {
        self.free_states.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
