//! Creates an entry of the model cache once, however many processes need it at the same time.

use std::fs::{self, File};
use std::path::Path;

use lowbit_formats::{InFile, ProgressCallback, Result, Stage};

use crate::lock::ExclusiveFile;
use crate::staging::is_absent_or_empty;

/// Appended to the entry's name. It differs from an output lock's, which the job that creates the entry acquires.
const LOCK_EXTENSION: &str = "lowbit-cache-lock";

/// Calls `create_entry`, which must create `directory` atomically, unless `directory` already has files.
///
/// If another process or thread is creating the entry, this waits for it and reports [`Stage::Waiting`] to `progress`,
/// which can cancel the wait. If that process fails or is killed, this one takes over.
pub fn ensure_cache_entry(
    directory: &Path,
    progress: &ProgressCallback,
    create_entry: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let is_missing = || is_absent_or_empty(directory).in_file(directory);
    // A hit takes no lock, so the cache may be read-only.
    if !is_missing()? {
        return Ok(());
    }

    directory.parent().map_or(Ok(()), fs::create_dir_all).in_file(directory)?;
    let report_waiting = || progress.report_progress(Stage::Waiting, 0, 0);
    let _lock =
        ExclusiveFile::create(&directory.with_added_extension(LOCK_EXTENSION), File::options(), report_waiting)?;
    if is_missing()? { create_entry() } else { Ok(()) }
}
