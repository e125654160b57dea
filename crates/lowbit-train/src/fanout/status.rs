//! The events of fan-out training.

use std::time::Duration;

use super::evaluation::{MethodComparison, RetrievalMetrics};
use super::queries::QuerySource;

/// An event that [`train`](super::train) passes to its callback.
#[derive(Clone, Copy, Debug)]
pub enum TrainingEvent<'a> {
    /// Some texts exceeded the encoder's maximum sequence length.
    TextsTruncated {
        /// `documents` or `queries`.
        text_kind: &'static str,
        /// The number of texts that were truncated.
        truncated_count: usize,
        /// The number of tokens that they were truncated to.
        max_sequence_length: usize,
    },
    /// A checkpoint has been written. The output directory can be searched, and training can be stopped.
    CheckpointSaved(&'a TrainingStatus),
}

/// The state of training at a checkpoint.
#[derive(Clone, Debug)]
pub struct TrainingStatus {
    /// Optimizer steps taken, including those of resumed runs.
    pub step_count: u64,
    /// Training time, including that of resumed runs.
    pub elapsed: Duration,
    /// The fraction of the budget that is used, from 0 to 1.
    pub progress: f64,
    /// Moving average of the training loss. It is `None` if this run has taken no step.
    pub training_loss: Option<f64>,
    /// The validation metrics of the latest model.
    pub latest_metrics: RetrievalMetrics,
    /// The validation metrics of the saved model, which is the best so far, and of the baselines.
    pub comparison: MethodComparison,
    /// Where the training and validation queries came from.
    pub query_source: QuerySource,
    /// The number of validation queries.
    pub validation_query_count: usize,
}
