//! File storage: model path resolution, Hugging Face Hub downloads, atomic outputs, locks and resume checkpoints.

#![forbid(unsafe_code)]

mod atomic_file;
mod cache_entry;
pub mod hub;
mod lock;
mod output;
pub mod resume;
mod staging;

pub use atomic_file::write_atomically;
pub use cache_entry::ensure_cache_entry;
pub use lock::OutputLock;
pub use output::{FORCE_HINT, FileKind, OutputFile, OutputPolicy};
pub use staging::{StagingDirectory, check_output_directory, has_staging_directory, write_directory_atomically};
