//! Synchronization primitives and spin limits. The thread pool imports them from here so that its model check can
//! substitute those of `loom`.

pub use std::hint::spin_loop;
pub use std::sync::atomic::{AtomicBool, AtomicU64};
pub use std::sync::{Arc, Mutex};
use std::sync::{MutexGuard, PoisonError};
pub use std::thread;
use std::time::Duration;

/// How long an idle worker spins before it parks. It exceeds the gap between two decode steps of one request.
pub const SPIN_TIMEOUT: Duration = Duration::from_millis(2);
/// Number of polls after which a spinning thread yields to the scheduler.
pub const SPINS_PER_YIELD: u32 = 1024;

/// [`std::cell::UnsafeCell`] with the closure-based interface of `loom::cell::UnsafeCell`.
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Locks `mutex` and ignores poisoning. The CPU backend only guards scratch memory and allocators, which remain valid
/// after a panic.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
