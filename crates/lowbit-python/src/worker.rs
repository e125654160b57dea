//! Runs long operations on a worker thread, with the GIL released, so that Ctrl-C can interrupt the caller.

use std::ops::ControlFlow;
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use lowbit::ProgressCallback;
use pyo3::prelude::*;

use crate::error::{Error, to_python_error};

/// How often a blocked call checks for pending signals.
pub const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Tells an operation whether its Python caller has stopped waiting for the result.
pub struct CancellationToken(Weak<()>);

impl CancellationToken {
    pub fn is_cancelled(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Creates a callback that shows no progress, and that cancels its operation along with this token.
    pub fn into_progress_callback(self) -> ProgressCallback {
        ProgressCallback::new(
            move |_| if self.is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) },
        )
    }
}

/// Runs `operation` on a new thread and waits for its result.
///
/// Ctrl-C ends the wait immediately. The operation ends when it next checks its [`CancellationToken`].
pub fn run_interruptible<T: Send + 'static>(
    py: Python,
    operation: impl FnOnce(CancellationToken) -> lowbit::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    let cancel_on_drop = Arc::new(());
    let token = CancellationToken(Arc::downgrade(&cancel_on_drop));
    // Sending fails only after the caller was interrupted, when nothing needs the result.
    std::thread::Builder::new().spawn(move || drop(sender.send(operation(token))))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SIGNAL_POLL_INTERVAL)) {
            Ok(result) => return result.map_err(to_python_error),
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Error::new_err("the worker thread panicked")),
        }
    }
}
