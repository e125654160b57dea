//! The safetensors checkpoint layout: named `f32` tensors, with the job's fingerprint and counters in the metadata.

use std::collections::HashMap;
use std::io::Write;
use std::time::Instant;

use lowbit_formats::checkpoint::SafetensorsFile;
use lowbit_formats::{InFile, Result};
use serde::de::DeserializeOwned;

use super::file::ResumeCheckpoint;

/// Identifies the inputs of a job, so that a checkpoint resumes only the job that saved it.
pub trait Fingerprint {
    /// The metadata key under which the fingerprint is stored.
    const METADATA_KEY: &str;

    /// Returns the text to store.
    fn to_metadata(&self) -> serde_json::Result<String>;

    /// Describes how the job that stored `stored_text` differs from this one, as a phrase that follows "this
    /// checkpoint". Returns `None` if the jobs match, which by default requires identical text.
    fn describe_mismatch(&self, stored_text: &str) -> serde_json::Result<Option<String>> {
        Ok((self.to_metadata()? != stored_text).then(|| "was saved for other inputs".into()))
    }
}

/// The result of [`ResumeCheckpoint::load_tensors`].
pub enum LoadOutcome<'a> {
    /// There is no checkpoint file.
    NotFound,
    /// The checkpoint belongs to another job. The caller decides whether to replace it or to fail.
    Mismatch {
        /// The result of [`Fingerprint::describe_mismatch`].
        reason: String,
        /// The other job's checkpoint.
        saved: SavedTensors<'a>,
    },
    /// The checkpoint belongs to this job.
    Match(SavedTensors<'a>),
}

/// An open checkpoint in the safetensors layout. Its errors report the checkpoint as corrupt.
pub struct SavedTensors<'a> {
    checkpoint: &'a ResumeCheckpoint,
    file: SafetensorsFile,
}

impl ResumeCheckpoint {
    /// Atomically replaces the checkpoint. Each of `tensors` is given as its name, shape and values.
    pub fn save_tensors<'a, F: Fingerprint>(
        &mut self,
        fingerprint: &F,
        mut metadata: HashMap<String, String>,
        tensors: impl IntoIterator<Item = (&'a str, Vec<usize>, &'a [f32])>,
    ) -> Result<()> {
        let start_time = Instant::now();
        metadata.insert(F::METADATA_KEY.into(), fingerprint.to_metadata().in_file(self.path())?);
        let bytes = SafetensorsFile::serialize(self.path(), tensors, metadata)?;
        self.write_file(start_time, |mut file| file.write_all(&bytes))
    }

    /// Opens the checkpoint, and compares its stored fingerprint with `fingerprint`.
    pub fn load_tensors<F: Fingerprint>(&self, fingerprint: &F) -> Result<LoadOutcome<'_>> {
        let Some(file) = self.read_file(SafetensorsFile::open)? else { return Ok(LoadOutcome::NotFound) };
        let saved = SavedTensors { checkpoint: self, file };

        let mismatch = fingerprint.describe_mismatch(saved.get_metadata(F::METADATA_KEY)?);
        match mismatch.map_err(|error| self.make_corruption_error(error))? {
            Some(reason) => {
                tracing::info!(path = %self.path().display(), "the resume checkpoint {reason}");
                Ok(LoadOutcome::Mismatch { reason, saved })
            }
            None => Ok(LoadOutcome::Match(saved)),
        }
    }
}

impl SavedTensors<'_> {
    fn get_metadata(&self, key: &str) -> Result<&str> {
        let value = self.file.get_metadata(key);
        value.ok_or_else(|| self.checkpoint.make_corruption_error(format!("metadata key {key} is missing")))
    }

    /// Parses the metadata value of `key` as JSON.
    pub fn parse_metadata<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        serde_json::from_str(self.get_metadata(key)?).map_err(|error| self.checkpoint.make_corruption_error(error))
    }

    /// Reads the tensor `name`, and checks that it has `expected_shape` and only finite values.
    pub fn read_tensor(&self, name: &str, expected_shape: &[usize]) -> Result<Vec<f32>> {
        let result = self.file.get_tensor(name).and_then(|tensor| tensor.require_shape(expected_shape)?.read_floats());
        let values = result.map_err(|error| self.checkpoint.make_corruption_error(error))?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(self.checkpoint.make_corruption_error(format!("tensor {name} has a NaN or infinite value")));
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error;

    use super::*;

    struct TestFingerprint(&'static str);

    impl Fingerprint for TestFingerprint {
        const METADATA_KEY: &str = "job";

        fn to_metadata(&self) -> serde_json::Result<String> {
            Ok(self.0.into())
        }
    }

    #[test]
    fn only_the_same_fingerprint_matches() {
        let directory = tempfile::tempdir().unwrap();
        let mut checkpoint = ResumeCheckpoint::new(directory.path().join("state"));
        let fingerprint = TestFingerprint("first");
        let metadata = HashMap::from([("steps".into(), "3".into())]);
        let tensors = [("finite", vec![2], &[1.0, 2.0][..]), ("infinite", vec![1], &[f32::INFINITY][..])];
        checkpoint.save_tensors(&fingerprint, metadata, tensors).unwrap();

        let Ok(LoadOutcome::Match(saved)) = checkpoint.load_tensors(&fingerprint) else { panic!("expected a match") };
        assert_eq!(saved.parse_metadata::<u32>("steps").unwrap(), 3);
        assert_eq!(saved.read_tensor("finite", &[2]).unwrap(), [1.0, 2.0]);
        assert!(saved.read_tensor("finite", &[3]).unwrap_err().to_string().contains("is corrupt"));
        assert!(saved.read_tensor("infinite", &[1]).unwrap_err().to_string().contains("NaN or infinite"));
        assert!(matches!(checkpoint.load_tensors(&TestFingerprint("second")), Ok(LoadOutcome::Mismatch { .. })));

        checkpoint.remove_file().unwrap();
        assert!(matches!(checkpoint.load_tensors(&fingerprint), Ok(LoadOutcome::NotFound)));
    }

    #[test]
    fn unrelated_file_is_an_error_with_a_source() {
        let directory = tempfile::tempdir().unwrap();
        let checkpoint = ResumeCheckpoint::new(directory.path().join("state"));
        std::fs::write(checkpoint.path(), "notes").unwrap();

        let Err(error) = checkpoint.load_tensors(&TestFingerprint("first")) else { panic!("expected an error") };
        assert!(error.to_string().contains("not a resume checkpoint") && error.source().is_some(), "{error}");
    }
}
