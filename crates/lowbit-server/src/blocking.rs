//! Runs CPU-bound work on other threads, so that it does not stall the connection thread.

use std::sync::Arc;

use axum::http::StatusCode;
use lowbit_formats::Error;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use crate::error::ApiError;

/// The maximum number of requests that are running or waiting in a [`SerialQueue`].
const MAX_QUEUE_LENGTH: usize = 256;

/// Runs `job`, such as tokenization or grammar compilation, on the blocking thread pool.
pub async fn run_blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(job).await.map_err(|_| make_incomplete_job_error())?
}

/// Starts `job` on a thread of its own, and returns a future of its result. This is for writing responses, which must
/// not wait behind the pool's jobs, nor occupy the pool while a client is slow to read.
pub fn spawn_response_job<T: Send + 'static, J: FnOnce() -> Result<T, ApiError> + Send + 'static>(
    job: J,
) -> Result<impl Future<Output = Result<T, ApiError>> + use<T, J>, ApiError> {
    let (sender, receiver) = oneshot::channel();
    let run_job = move || {
        if sender.send(job()).is_err() {
            tracing::debug!("the client disconnected before its response was complete");
        }
    };
    std::thread::Builder::new()
        .name("lowbit-response".into())
        .spawn(run_job)
        .map_err(|error| Error::Runtime(format!("cannot start a thread for the response: {error}")))?;
    Ok(async { receiver.await.map_err(|_| make_incomplete_job_error())? })
}

fn make_incomplete_job_error() -> ApiError {
    // The panic message is not logged here, because it may quote the request.
    tracing::error!("a request handler did not complete");
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request handler did not complete")
}

/// A bounded queue of requests whose blocking jobs run one at a time, in the order that they were queued.
///
/// A request queues each job after its previous one has finished, so requests with many jobs take turns.
pub struct SerialQueue {
    queue_permits: Semaphore,
    run_permit: Arc<Semaphore>,
}

/// One request's slot in a [`SerialQueue`].
pub struct QueueSlot<'a> {
    queue: &'a SerialQueue,
    _permit: SemaphorePermit<'a>,
}

impl SerialQueue {
    pub fn new() -> Self {
        Self { queue_permits: Semaphore::new(MAX_QUEUE_LENGTH), run_permit: Arc::new(Semaphore::new(1)) }
    }

    /// Reserves a slot for a request. Fails with status 429 if the queue is full.
    pub fn reserve_slot(&self) -> Result<QueueSlot<'_>, ApiError> {
        let permit = self.queue_permits.try_acquire().map_err(|_| Error::Busy { queue_length: MAX_QUEUE_LENGTH })?;
        Ok(QueueSlot { queue: self, _permit: permit })
    }
}

impl QueueSlot<'_> {
    /// Runs `job` after the jobs that were queued before it.
    pub async fn run_job<T: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let run_permit = self.queue.run_permit.clone().acquire_owned().await.expect("the semaphore is never closed");
        run_blocking(move || {
            // The job owns the permit, so the next job waits for it even after a disconnect.
            let _run_permit = run_permit;
            job()
        })
        .await
    }
}
