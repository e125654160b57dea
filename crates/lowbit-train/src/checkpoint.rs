//! Training checkpoints: safetensors files whose metadata holds the job description and the progress as JSON.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use lowbit_formats::{Error, Result};
use lowbit_storage::resume::{Fingerprint, LoadOutcome, ResumeCheckpoint};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::schedule::{TrainingBudget, TrainingProgress};

/// One tensor of the training state, borrowed from the network for saving or restoring.
#[derive(PartialEq)]
pub struct StateTensor<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: &'a mut Vec<f32>,
}

/// Identifies the model and the data of a training run. A checkpoint resumes only a matching job.
pub trait JobDescription: Clone + Serialize + DeserializeOwned {
    /// The metadata key of the JSON. It includes the version of the checkpoint layout.
    const METADATA_KEY: &str;

    /// Describes how this stored job differs from `requested`, as a phrase that follows "this checkpoint".
    fn describe_mismatch(&self, requested: &Self) -> Option<String>;

    /// Returns additional metadata, for other readers of the file.
    fn get_extra_metadata(&self) -> HashMap<String, String> {
        HashMap::new()
    }
}

#[derive(Serialize, Deserialize)]
struct Header<J> {
    #[serde(flatten)]
    job: J,
    /// Checkpoints of the first release do not record their seed, and resume with any.
    seed: Option<u64>,
    #[serde(flatten)]
    progress: TrainingProgress,
}

impl<J: JobDescription> Fingerprint for Header<J> {
    const METADATA_KEY: &str = J::METADATA_KEY;

    fn to_metadata(&self) -> serde_json::Result<String> {
        serde_json::to_string(self)
    }

    fn describe_mismatch(&self, stored_text: &str) -> serde_json::Result<Option<String>> {
        let stored: Self = serde_json::from_str(stored_text)?;
        let seed_mismatch = match (stored.seed, self.seed) {
            (Some(stored_seed), Some(seed)) if stored_seed != seed => {
                Some(format!("was trained with seed {stored_seed}, not {seed}"))
            }
            _ => None,
        };
        Ok(stored.job.describe_mismatch(&self.job).or(seed_mismatch))
    }
}

/// The checkpoint file of one training run.
pub struct TrainingCheckpoint<J> {
    pub path: PathBuf,
    pub job: J,
    pub seed: u64,
}

impl<J: JobDescription> TrainingCheckpoint<J> {
    pub fn save_state(&self, progress: TrainingProgress, tensors: Vec<StateTensor>) -> Result<()> {
        let header = self.build_header(progress);
        let tensors = tensors.iter().map(|tensor| (&tensor.name[..], tensor.shape.clone(), &tensor.values[..]));
        ResumeCheckpoint::new(&self.path).save_tensors(&header, self.job.get_extra_metadata(), tensors)
    }

    /// Restores `tensors` from the checkpoint, or writes an initial checkpoint if there is none.
    ///
    /// It fails if the checkpoint has another job or seed, or more steps than `budget`. It also fails if `model_path`
    /// exists without a checkpoint, so that training never overwrites a file that it did not write.
    pub fn restore_or_create(
        &self,
        model_path: &Path,
        budget: TrainingBudget,
        tensors: Vec<StateTensor>,
    ) -> Result<TrainingProgress> {
        let file = ResumeCheckpoint::new(&self.path).with_restart_hint("to start a new run, choose another output");
        let initial_progress = TrainingProgress::default();
        let (saved, mismatch) = match file.load_tensors(&self.build_header(initial_progress))? {
            LoadOutcome::NotFound if model_path.exists() => {
                let message =
                    format!("it exists, and there is no {} to resume from; choose another output", self.path.display());
                return Err(Error::file(model_path, message));
            }
            LoadOutcome::NotFound => {
                self.save_state(initial_progress, tensors)?;
                return Ok(initial_progress);
            }
            LoadOutcome::Mismatch { reason, saved } => (saved, Some(reason)),
            LoadOutcome::Match(saved) => (saved, None),
        };
        let Header::<J> { progress, .. } = saved.parse_metadata(J::METADATA_KEY)?;

        // A run that stopped before its first step has no state to preserve, so any job may replace it.
        if progress.step_count == 0 && !model_path.exists() {
            self.save_state(progress, tensors)?;
            return Ok(progress);
        }
        if let Some(reason) = mismatch {
            return Err(file.make_mismatch_error(&reason));
        }
        if let TrainingBudget::Steps(requested_count) = budget
            && requested_count < progress.step_count
        {
            let reason = format!(
                "has been trained for {} steps, more than the requested {requested_count}",
                progress.step_count
            );
            return Err(file.make_mismatch_error(&reason));
        }

        for StateTensor { name, shape, values } in tensors {
            *values = saved.read_tensor(&name, &shape)?;
        }
        Ok(progress)
    }

    fn build_header(&self, progress: TrainingProgress) -> Header<J> {
        Header { job: self.job.clone(), seed: Some(self.seed), progress }
    }
}
