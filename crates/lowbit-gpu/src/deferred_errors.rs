//! The errors of asynchronous operations, which return no `Result`. A later download reports them.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};
use std::thread::{self, ThreadId};

use lowbit_formats::{Error, Result};

use crate::lock;

#[derive(Default)]
pub struct DeferredErrors {
    /// After any error other than a failed allocation, the state of the device is unknown.
    sticky_error: OnceLock<Error>,
    /// A failed allocation invalidates only the results that its own thread is computing.
    allocation_errors: Mutex<HashMap<ThreadId, Error>>,
}

impl DeferredErrors {
    pub fn record_error(&self, error: Error) {
        tracing::debug!(%error, "a GPU operation failed; the next download returns this error");
        if matches!(error, Error::OutOfMemory(_)) {
            lock(&self.allocation_errors).entry(thread::current().id()).or_insert(error);
        } else {
            self.sticky_error.get_or_init(|| error);
        }
    }

    /// Returns whether [`DeferredErrors::report_error`] would fail on this thread.
    pub fn has_error(&self) -> bool {
        self.sticky_error.get().is_some() || lock(&self.allocation_errors).contains_key(&thread::current().id())
    }

    /// Returns the sticky error, or else removes and returns this thread's allocation error.
    pub fn report_error(&self) -> Result<()> {
        match self.sticky_error.get() {
            None => lock(&self.allocation_errors).remove(&thread::current().id()).map_or(Ok(()), Err),
            Some(Error::DeviceLost(message)) => Err(Error::DeviceLost(message.clone())),
            Some(error) => Err(Error::Runtime(error.to_string())),
        }
    }
}
