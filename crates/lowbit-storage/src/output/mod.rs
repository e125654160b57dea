//! Decides which existing files an output may replace, and writes it.
//!
//! An operation lists its inputs in an [`OutputPolicy`], and plans each [`OutputFile`] before its long computation.
//! The same checks run again when the file is written, because the directory may have changed in between.

mod inputs;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lowbit_formats::files::read_prefix;
use lowbit_formats::{Error, InFile, Result};

use crate::atomic_file::{check_writable, find_metadata, write_atomically_if};
use inputs::Inputs;

/// The end of the error message for a file that only [`OutputPolicy::with_force`] replaces. The CLI appends its flag.
pub const FORCE_HINT: &str = "choose another output, or force its replacement";

/// A kind of output file, and how to recognize one.
#[derive(Clone, Copy, Debug)]
pub struct FileKind {
    /// A noun phrase for error messages, such as "a NumPy array".
    pub description: &'static str,
    /// Returns whether a file is of this kind, given its first [`Self::PREFIX_BYTES`] or all of a shorter file.
    pub matches_prefix: fn(&[u8]) -> bool,
}

impl FileKind {
    /// The number of leading bytes from which a file is recognized.
    pub const PREFIX_BYTES: u64 = 4096;

    /// Returns whether `path` is a regular file of this kind.
    pub fn matches_file(&self, path: &Path) -> Result<bool> {
        // Opening a pipe would block, and reading it would consume its contents.
        if !path.is_file() {
            return Ok(false);
        }
        Ok((self.matches_prefix)(&read_prefix(path, Self::PREFIX_BYTES)?))
    }
}

/// The inputs of an operation, which its outputs never replace, and whether they may replace unrelated files.
#[derive(Clone, Debug, Default)]
pub struct OutputPolicy {
    inputs: Arc<Inputs>,
    is_forced: bool,
}

impl OutputPolicy {
    /// Protects files that the operation reads, or directories whose every file it reads. No output may be written
    /// into such a directory, since the next run would read it.
    pub fn with_inputs(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let inputs = Arc::make_mut(&mut self.inputs);
        paths.into_iter().for_each(|path| inputs.add_path(path.as_ref()));
        self
    }

    /// Protects the files of `model`: a model directory, a file in one, or any part of a GGUF model. The name of a Hub
    /// model adds nothing, because the Hugging Face cache is always protected.
    pub fn with_model(mut self, model: impl AsRef<Path>) -> Self {
        Arc::make_mut(&mut self.inputs).add_model(model.as_ref());
        self
    }

    /// Sets whether an output that the user named may replace a file of another kind. Inputs stay protected.
    pub fn with_force(self, is_forced: bool) -> Self {
        Self { is_forced, ..self }
    }

    /// Plans an output that the user named. Unless forced, it replaces only a file of `kind` or an empty file.
    pub fn plan_file(&self, path: impl Into<PathBuf>, kind: FileKind) -> Result<OutputFile> {
        OutputFile { path: path.into(), kind, is_side_file: false, policy: self.clone() }.validate()
    }

    /// Plans an output that replaces only a file of `kind`, even if forced: one that the user did not name, such as a
    /// preview, or one that belongs to a training checkpoint.
    pub fn plan_side_file(&self, path: impl Into<PathBuf>, kind: FileKind) -> Result<OutputFile> {
        OutputFile { path: path.into(), kind, is_side_file: true, policy: self.clone() }.validate()
    }

    /// Returns an error if the file or directory `path`, which need not exist, is an input, or is inside an input or
    /// the Hugging Face cache.
    pub fn check_outside_inputs(&self, path: &Path) -> Result<()> {
        self.inputs.check_outside(path)
    }
}

/// An output file that was writable, and replaced nothing protected, when it was planned.
#[derive(Clone, Debug)]
pub struct OutputFile {
    path: PathBuf,
    kind: FileKind,
    is_side_file: bool,
    policy: OutputPolicy,
}

impl OutputFile {
    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Atomically writes the file with `write_contents`. A file that it replaces keeps its permissions, and a symlink
    /// is followed. On any error, an existing file is unchanged.
    pub fn write(&self, write_contents: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        write_atomically_if(&self.path, write_contents, || self.check_replaceable())
    }

    fn validate(self) -> Result<Self> {
        // Testing for writability creates a file, so an input directory is rejected first.
        self.check_replaceable()?;
        check_writable(&self.path)?;
        Ok(self)
    }

    fn check_replaceable(&self) -> Result<()> {
        let Self { path, kind, is_side_file, policy } = self;
        policy.inputs.check_outside(path)?;
        let Some(metadata) = find_metadata(path).in_file(path)? else { return Ok(()) };
        // A model has no file of an output's kind, so one in a model directory is an earlier output.
        if kind.matches_file(path)? {
            return Ok(());
        }
        policy.inputs.check_outside_models(path)?;

        // A device, a pipe and an empty file, such as one from `mktemp`, have no contents to lose.
        let has_contents = metadata.is_file() && metadata.len() > 0;
        let hint = match (is_side_file, has_contents && !policy.is_forced) {
            (true, _) => "move it, or choose another output",
            (false, true) => FORCE_HINT,
            (false, false) => return Ok(()),
        };
        Err(Error::file(path, format!("this file exists and is not {}; {hint}", kind.description)))
    }
}

#[cfg(test)]
mod tests;
