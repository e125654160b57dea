//! The error type of the workspace.
//!
//! Each message is complete: it names the file or setting and what is wrong with it. Where another library's error is
//! the cause, [`source`](std::error::Error::source) returns it, so that callers can downcast it.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A result whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from another library, kept as the source of an [`Error`].
pub type SourceError = Box<dyn std::error::Error + Send + Sync>;

/// The reason that an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written, or its contents are invalid or unsupported.
    #[error("{}: {message}", path.display())]
    File {
        /// The file or directory.
        path: PathBuf,
        /// What is wrong with it, including the text of `source`.
        message: String,
        /// The underlying I/O or parse error, if there is one.
        source: Option<SourceError>,
    },
    /// A model could not be downloaded from the Hugging Face Hub.
    #[error("{name}: {message}")]
    Hub {
        /// The repository name.
        name: String,
        /// What failed, including the text of `source`.
        message: String,
        /// The underlying network or I/O error, if there is one.
        source: Option<SourceError>,
    },
    /// A sequence, plus one output token if it is a prompt, exceeds the model's context length.
    #[error(
        "the input has {token_count} tokens, but the model's context length is {max_context_length}, including the output"
    )]
    ContextExceeded {
        /// The length of the sequence.
        token_count: usize,
        /// The model's context length.
        max_context_length: usize,
    },
    /// An engine's request queue is full.
    #[error("{queue_length} requests are already waiting; try again later")]
    Busy {
        /// The number of queued requests.
        queue_length: usize,
    },
    /// The caller cancelled the operation. The message says whether it can be resumed.
    #[error("{0}")]
    Cancelled(String),
    /// An allocation failed or would exceed a memory budget. The message gives the sizes.
    #[error("{0}")]
    OutOfMemory(String),
    /// A GPU or its driver failed. The device must be opened again before further use.
    #[error("{0}")]
    DeviceLost(String),
    /// The caller's input or settings are invalid.
    #[error("{0}")]
    Input(String),
    /// The machine lacks a required capability, or the model's arithmetic overflowed.
    #[error("{0}")]
    Runtime(String),
}

impl Error {
    /// Creates an [`Error::File`] that has no source. [`InFile::in_file`] keeps one.
    pub fn file(path: impl AsRef<Path>, message: impl Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), message: message.to_string(), source: None }
    }
}

/// Attaches a file path to another library's error.
pub trait InFile<T> {
    /// Converts the error into an [`Error::File`] about `path`, and keeps it as the source.
    fn in_file(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<SourceError>> InFile<T> for Result<T, E> {
    fn in_file(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| {
            let source: SourceError = error.into();
            Error::File { path: path.as_ref().to_owned(), message: source.to_string(), source: Some(source) }
        })
    }
}

/// Like [`InFile`], with a prefix on the message.
pub(crate) trait WithContext<T> {
    /// Converts the error into an [`Error::File`] whose message is `context`, a colon and the source's text.
    fn with_context(self, path: &Path, context: &str) -> Result<T>;
}

impl<T, E: Into<SourceError>> WithContext<T> for Result<T, E> {
    fn with_context(self, path: &Path, context: &str) -> Result<T> {
        self.map_err(|error| {
            let source: SourceError = error.into();
            Error::File { path: path.to_owned(), message: format!("{context}: {source}"), source: Some(source) }
        })
    }
}
