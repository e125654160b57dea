//! The state that all request handlers share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::blocking::SerialQueue;
use crate::config::ServerConfig;
use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::models::{ServedEncoder, ServedLanguageModel, ServedModels};
use crate::routes::responses::ResponseStore;

/// The axum extractor for [`ServerState`].
pub type SharedState = axum::extract::State<Arc<ServerState>>;

pub struct ServerState {
    pub models: ServedModels,
    pub config: ServerConfig,
    pub metrics: Metrics,
    /// Embedding and search jobs run one at a time, because each uses every core.
    pub vector_queue: SerialQueue,
    /// Whether the latest embedding job found that the encoder's device has failed.
    pub has_encoder_failed: AtomicBool,
    pub response_store: ResponseStore,
    /// The server's start time as a Unix timestamp.
    pub start_timestamp: u64,
}

impl ServerState {
    pub fn new(models: ServedModels, config: ServerConfig) -> Self {
        Self {
            models,
            config,
            metrics: Metrics::new(),
            vector_queue: SerialQueue::new(),
            has_encoder_failed: AtomicBool::new(false),
            response_store: ResponseStore::default(),
            start_timestamp: get_unix_timestamp(),
        }
    }

    /// Returns the server's start time in the format of RFC 3339.
    pub fn format_start_time(&self) -> String {
        (jiff::Timestamp::UNIX_EPOCH + Duration::from_secs(self.start_timestamp)).to_string()
    }

    pub fn get_language_model(&self) -> Result<&ServedLanguageModel, ApiError> {
        self.models.language_model.as_ref().ok_or_else(|| ApiError::from_missing_model("language model"))
    }

    pub fn get_encoder(&self) -> Result<&ServedEncoder, ApiError> {
        self.models.encoder.as_ref().ok_or_else(|| ApiError::from_missing_model("encoder model"))
    }
}

/// Returns the current time in seconds since the Unix epoch.
pub fn get_unix_timestamp() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
