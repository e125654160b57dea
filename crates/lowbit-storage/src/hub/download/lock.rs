//! The lock that lets one process at a time download a blob, and stall detection for the processes that wait for it.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use super::cache::{create_parent_directory, remove_if_exists};
use super::error::{DownloadError, DownloadResult};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// An exclusive lock on a blob. Dropping it releases the lock.
pub(super) struct BlobLock {
    _file: File,
    heartbeat_path: PathBuf,
}

/// Changes whenever a file is written.
#[derive(PartialEq)]
struct FileVersion {
    byte_count: u64,
    modification_time: SystemTime,
}

impl BlobLock {
    /// Locks `lock_path`, which guards `blob_path`. Returns `None` if the file system cannot lock it.
    ///
    /// While another process holds the lock, this polls `check_cancelled`. It fails once that process has written
    /// to none of the blob's `.incomplete` files for `stall_timeout`.
    pub fn acquire(
        lock_path: &Path,
        blob_path: &Path,
        stall_timeout: Duration,
        check_cancelled: impl Fn() -> lowbit_formats::Result<()>,
    ) -> DownloadResult<Option<Self>> {
        let mut previous_versions = None;
        let mut last_progress_time = Instant::now();
        loop {
            match try_lock_file(lock_path) {
                Ok(file) => {
                    let heartbeat_path = blob_path.with_added_extension("lowbit-heartbeat.incomplete");
                    return Ok(Some(Self { _file: file, heartbeat_path }));
                }
                Err(TryLockError::Error(error)) => {
                    tracing::warn!("cannot lock {}, so the download is not resumable: {error}", lock_path.display());
                    return Ok(None);
                }
                Err(TryLockError::WouldBlock) if previous_versions.is_none() => {
                    tracing::warn!("waiting for another download to release {}", lock_path.display());
                }
                Err(TryLockError::WouldBlock) => {}
            }
            check_cancelled().map_err(DownloadError::Cancelled)?;

            // The directory may not exist yet, and the lock holder may rename a file while it is being listed.
            let versions = list_incomplete_files(blob_path)
                .inspect_err(|error| tracing::debug!(%error, "cannot list the incomplete files of a blob"))
                .unwrap_or_default();
            if previous_versions.as_ref() != Some(&versions) {
                previous_versions = Some(versions);
                last_progress_time = Instant::now();
            } else if last_progress_time.elapsed() >= stall_timeout {
                return Err(DownloadError::LockHolderStalled { path: lock_path.into(), timeout: stall_timeout });
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Signals progress to waiting processes during checksum verification, which writes no other file.
    pub fn write_heartbeat(&self) {
        if let Err(error) = File::create(&self.heartbeat_path).and_then(|file| file.set_modified(SystemTime::now())) {
            tracing::debug!(%error, "cannot write the heartbeat file");
        }
    }
}

impl Drop for BlobLock {
    fn drop(&mut self) {
        if let Err(error) = remove_if_exists(&self.heartbeat_path) {
            tracing::debug!(%error, "cannot remove the heartbeat file");
        }
    }
}

fn try_lock_file(path: &Path) -> Result<File, TryLockError> {
    create_parent_directory(path).map_err(TryLockError::Error)?;
    let file = File::options().write(true).create(true).truncate(false).open(path).map_err(TryLockError::Error)?;
    file.try_lock()?;
    Ok(file)
}

/// Returns the temporary files of `blob_path`. Both lowbit and `huggingface_hub` name them `ETAG*.incomplete`.
fn list_incomplete_files(blob_path: &Path) -> io::Result<BTreeMap<PathBuf, FileVersion>> {
    let etag = blob_path.file_name().expect("a blob path ends with an ETag").to_string_lossy();
    let mut versions = BTreeMap::new();
    for entry in fs::read_dir(blob_path.parent().expect("a blob is inside the cache directory"))? {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(&*etag) && name.ends_with(".incomplete")) {
            // On Windows, `DirEntry::metadata` is stale for a file that is open for writing.
            let metadata = fs::metadata(entry.path())?;
            let version = FileVersion { byte_count: metadata.len(), modification_time: metadata.modified()? };
            versions.insert(entry.path(), version);
        }
    }
    Ok(versions)
}
