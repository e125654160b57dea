//! Progress reporting and cancellation for every long-running operation.
//!
//! A progress callback is an `FnMut(Progress) -> ControlFlow<()>`. If it returns [`ControlFlow::Break`], the operation
//! fails with [`Error::Cancelled`]. [`ProgressCallback`] wraps one so that options can store it and threads can share it.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::{Error, Result};

/// What an operation is currently doing. The stages of one operation are listed in execution order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Stage {
    /// Downloading one file from the Hugging Face Hub. The counts are bytes.
    Downloading,

    /// Hashing the source of a quantization job, to find its checkpoints or its cached result. The counts are bytes.
    Hashing,
    /// Another process is quantizing the same model into the cache. This stage is reported repeatedly, without counts.
    Waiting,
    /// A quantization job is resuming from an earlier run's checkpoints. This stage has one step.
    Resuming,
    /// A quantization job reads every weight once, so that a non-finite value is reported before the expensive stages.
    Validating,
    /// A quantization job generates calibration text with the model.
    Generating,
    /// A quantization job estimates how much quantizing each matrix increases the KL divergence.
    EstimatingSensitivity,
    /// A quantization job quantizes the weights.
    Quantizing,
    /// Measuring a language model's perplexity, or its KL divergence from a reference model.
    Evaluating,

    /// An encoder embeds texts. The counts are texts.
    Embedding,

    /// A splat run predicts the subject's alpha matte with BiRefNet. A photo with an alpha channel skips this stage.
    Matte,
    /// A splat run encodes the image with DINOv3.
    Dino,
    /// A splat run encodes the image with the VAE.
    Vae,
    /// A splat run samples the latent with the denoiser. A resumed run starts here.
    Sampler,
    /// A splat run samples the anchors with the octree decoder.
    Octree,
    /// A splat run predicts the Gaussians.
    Gaussians,
}

impl Stage {
    /// A stable identifier, for JSON keys.
    pub fn name(self) -> &'static str {
        match self {
            Self::Downloading => "downloading",
            Self::Hashing => "hashing",
            Self::Waiting => "waiting",
            Self::Resuming => "resuming",
            Self::Validating => "validating",
            Self::Generating => "generating",
            Self::EstimatingSensitivity => "estimating_sensitivity",
            Self::Quantizing => "quantizing",
            Self::Evaluating => "evaluating",
            Self::Embedding => "embedding",
            Self::Matte => "matte",
            Self::Dino => "dino",
            Self::Vae => "vae",
            Self::Sampler => "sampler",
            Self::Octree => "octree",
            Self::Gaussians => "gaussians",
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Downloading => "downloading",
            Self::Hashing => "hashing the source",
            Self::Waiting => "waiting for another process that is quantizing the same model",
            Self::Resuming => "resuming an earlier run",
            Self::Validating => "validating the weights",
            Self::Generating => "generating calibration text",
            Self::EstimatingSensitivity => "estimating sensitivity",
            Self::Quantizing => "quantizing",
            Self::Evaluating => "evaluating",
            Self::Embedding => "embedding",
            Self::Matte => "removing the background",
            Self::Dino => "encoding with DINOv3",
            Self::Vae => "encoding with the VAE",
            Self::Sampler => "sampling the latent",
            Self::Octree => "sampling anchors",
            Self::Gaussians => "decoding Gaussians",
        })
    }
}

/// One progress report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The current stage.
    pub stage: Stage,
    /// The completed fraction, from 0 to 1. A resumed operation starts above 0.
    ///
    /// It refers to the current stage, except in a splat run, where it refers to the estimated cost of all stages.
    pub done: f32,
    /// The number of completed bytes, tokens, layers or other units. It is 0 in a splat run.
    pub completed_count: u64,
    /// The number of units in the stage, or 0 if it is unknown.
    pub total_count: u64,
    /// The file that is being downloaded.
    pub file_name: Option<String>,
}

impl Progress {
    /// Creates a report that has no unit counts.
    pub fn from_fraction(stage: Stage, done: f32) -> Self {
        Self { stage, done: done.clamp(0.0, 1.0), completed_count: 0, total_count: 0, file_name: None }
    }

    /// Creates a report that `completed_count` of the stage's `total_count` units are complete.
    pub fn from_counts(stage: Stage, completed_count: u64, total_count: u64) -> Self {
        // Rounding must not report an incomplete stage as complete, since an f32 cannot represent large byte counts.
        let done = if total_count == 0 {
            0.0
        } else if completed_count < total_count {
            (completed_count as f32 / total_count as f32).min(1f32.next_down())
        } else {
            1.0
        };
        Self { stage, done, completed_count, total_count, file_name: None }
    }

    /// Sets the name of the file that is being downloaded.
    pub fn with_file_name(self, file_name: &str) -> Self {
        Self { file_name: Some(file_name.into()), ..self }
    }

    /// Passes this report to `on_progress`, and returns [`Error::Cancelled`] if that returns `Break`.
    pub fn report_to(self, on_progress: impl FnOnce(Self) -> ControlFlow<()>) -> Result<()> {
        let stage = self.stage;
        match on_progress(self) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::Cancelled(format!("cancelled while {stage}"))),
        }
    }
}

/// A progress callback that can be cloned and shared between threads. The default callback ignores every report.
#[derive(Clone)]
pub struct ProgressCallback(Arc<Mutex<ProgressFn>>);

type ProgressFn = dyn FnMut(Progress) -> ControlFlow<()> + Send;

impl ProgressCallback {
    /// Wraps `on_progress`. It may be called from any thread, but never concurrently.
    pub fn new(on_progress: impl FnMut(Progress) -> ControlFlow<()> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(on_progress)))
    }

    /// Returns the callback as a closure, for the methods that take one.
    pub fn as_fn(&self) -> impl Fn(Progress) -> ControlFlow<()> {
        |progress| self.0.lock().unwrap_or_else(PoisonError::into_inner)(progress)
    }

    /// Reports that `completed_count` of the `total_count` units of `stage` are complete, as [`Progress::report_to`] does.
    pub fn report_progress(&self, stage: Stage, completed_count: usize, total_count: usize) -> Result<()> {
        Progress::from_counts(stage, completed_count as u64, total_count as u64).report_to(self.as_fn())
    }
}

impl Default for ProgressCallback {
    fn default() -> Self {
        Self::new(|_| ControlFlow::Continue(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fraction_is_one_only_when_complete() {
        let compute_fraction =
            |completed_count, total_count| Progress::from_counts(Stage::Downloading, completed_count, total_count).done;
        assert_eq!(compute_fraction(1, 4), 0.25);
        assert_eq!(compute_fraction(7, 0), 0.0);
        assert!(compute_fraction((1 << 40) - 1, 1 << 40) < 1.0);
        assert_eq!(compute_fraction(1 << 40, 1 << 40), 1.0);
    }

    #[test]
    fn break_cancels_with_the_stage_in_the_message() {
        ProgressCallback::default().report_progress(Stage::Quantizing, 1, 2).unwrap();

        let result = ProgressCallback::new(|_| ControlFlow::Break(())).report_progress(Stage::Quantizing, 1, 2);
        assert!(matches!(result, Err(Error::Cancelled(message)) if message == "cancelled while quantizing"));
    }
}
