//! Retries transient failures with exponential backoff.

use std::thread;
use std::time::Duration;

use super::error::{DownloadError, DownloadResult};

pub(super) const MAX_RETRIES: u32 = 4;
/// The upper bound on a delay that a `Retry-After` header requests.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Counts the consecutive failures of one operation.
pub(super) struct Backoff {
    initial_delay: Duration,
    retry_count: u32,
}

impl Backoff {
    pub fn new(initial_delay: Duration) -> Self {
        Self { initial_delay, retry_count: 0 }
    }

    pub fn reset(&mut self) {
        self.retry_count = 0;
    }

    /// Sleeps until the next attempt is due. Returns `error` if it is permanent or the retries are exhausted.
    pub fn wait_for_retry(&mut self, error: DownloadError) -> DownloadResult<()> {
        if !error.is_transient() || self.retry_count == MAX_RETRIES {
            return Err(error);
        }
        let delay = match error {
            DownloadError::Status { retry_after: Some(delay), .. } => delay.min(MAX_RETRY_AFTER),
            _ => self.initial_delay * (1 << self.retry_count),
        };
        tracing::info!(%error, ?delay, "retrying a Hub request");
        thread::sleep(delay);
        self.retry_count += 1;
        Ok(())
    }

    /// Calls `operation` until it succeeds or [`Self::wait_for_retry`] returns its error.
    pub fn run_with_retries<T>(mut self, mut operation: impl FnMut() -> DownloadResult<T>) -> DownloadResult<T> {
        loop {
            match operation() {
                Ok(value) => return Ok(value),
                Err(error) => self.wait_for_retry(error)?,
            }
        }
    }
}
