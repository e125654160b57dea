//! The handling of a checkpoint file that does not depend on its layout.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use lowbit_formats::{Error, InFile, Result, SourceError};

use crate::write_atomically;

/// The interval between saves as a multiple of the last save's duration, which limits saving to 5% of the run time.
const SAVE_INTERVAL_MULTIPLIER: u32 = 20;
const MAX_SAVE_INTERVAL: Duration = Duration::from_mins(10);

/// A checkpoint file, and the time at which the next save is due.
pub struct ResumeCheckpoint {
    path: PathBuf,
    restart_hint: &'static str,
    next_save_time: Instant,
}

impl ResumeCheckpoint {
    /// Refers to the checkpoint at `path`, which need not exist. The first save is due immediately.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), restart_hint: "delete it to restart", next_save_time: Instant::now() }
    }

    /// Sets the end of the error message for an unusable checkpoint. By default it advises deleting the file.
    pub fn with_restart_hint(self, restart_hint: &'static str) -> Self {
        Self { restart_hint, ..self }
    }

    /// The path of the checkpoint file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether enough time has passed since the last save to amortize the cost of another.
    pub fn is_save_due(&self) -> bool {
        Instant::now() >= self.next_save_time
    }

    /// Deletes the checkpoint file, if it exists.
    pub fn remove_file(&self) -> Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.in_file(&self.path),
        }
    }

    /// Creates the error for a checkpoint of another job. `reason` is a phrase that follows "this checkpoint".
    pub fn make_mismatch_error(&self, reason: &str) -> Error {
        Error::file(&self.path, format!("this checkpoint {reason}; {}", self.restart_hint))
    }

    pub(super) fn make_corruption_error(&self, source: impl Into<SourceError>) -> Error {
        let source = source.into();
        let message = format!("this file is corrupt or is not a resume checkpoint ({source}); {}", self.restart_hint);
        Error::File { path: self.path.clone(), message, source: Some(source) }
    }

    /// Atomically replaces the file. The time elapsed since `start_time` determines when the next save is due.
    pub(super) fn write_file(
        &mut self,
        start_time: Instant,
        write_contents: impl Fn(&File) -> io::Result<()>,
    ) -> Result<()> {
        write_atomically(&self.path, write_contents)?;

        let duration = start_time.elapsed();
        tracing::debug!(path = %self.path.display(), ?duration, "saved a resume checkpoint");
        self.next_save_time = Instant::now() + (duration * SAVE_INTERVAL_MULTIPLIER).min(MAX_SAVE_INTERVAL);
        Ok(())
    }

    /// Returns the result of `parse_file`, or `None` if there is no file.
    ///
    /// A file that fails to parse is an error, so that the caller does not overwrite a file that lowbit did not write.
    pub(super) fn read_file<T, E: Into<SourceError>>(
        &self,
        parse_file: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Result<Option<T>> {
        if !self.path.try_exists().in_file(&self.path)? {
            return Ok(None);
        }
        tracing::info!(path = %self.path.display(), "loading a resume checkpoint");
        parse_file(&self.path).map(Some).map_err(|error| self.make_corruption_error(error))
    }
}
