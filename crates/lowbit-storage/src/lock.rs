//! Locks between processes, on top of the operating system's advisory file locks.
//!
//! The operating system releases a lock when its process dies, so a kill leaves a file behind but never a lock.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::thread;
use std::time::Duration;

use lowbit_formats::{Error, InFile, Result};
use same_file::Handle;

use crate::atomic_file::resolve_symlinks;
use crate::output::OutputPolicy;

/// Appended to the name of the output that an [`OutputLock`] guards.
const LOCK_EXTENSION: &str = "lowbit-lock";
/// A lock is polled instead of awaited, so that the wait can be cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The exclusive right to write an output, until it is dropped.
#[must_use = "dropping the lock releases it"]
pub struct OutputLock {
    _file: ExclusiveFile,
}

impl OutputLock {
    /// Locks the file or directory `output_path`, which need not exist. Fails if another process or thread has locked
    /// it, under any spelling of the path, or if it is in the Hugging Face cache.
    pub fn acquire(output_path: &Path) -> Result<Self> {
        OutputPolicy::default().check_outside_inputs(output_path)?;
        let lock_path = resolve_symlinks(output_path).in_file(output_path)?.with_added_extension(LOCK_EXTENSION);
        let fail = || Err(Error::file(output_path, "another process is writing this output"));
        Ok(Self { _file: ExclusiveFile::create(&lock_path, File::options(), fail)? })
    }
}

/// A new, empty, locked file with a fixed name. Dropping it deletes the file, unless it has been renamed.
///
/// Only the holder of a file's lock deletes or renames it. So a file that exists and is not locked was abandoned by a
/// killed process, and can be replaced.
pub(crate) struct ExclusiveFile {
    file: File,
    path: PathBuf,
    is_renamed: bool,
}

impl ExclusiveFile {
    /// Creates `path` with `options`. While another holder has it, this polls `on_contention`, whose error ends the wait.
    pub fn create(path: &Path, mut options: OpenOptions, on_contention: impl Fn() -> Result<()>) -> Result<Self> {
        options.write(true).create_new(true);
        loop {
            let (file, is_new) = match options.open(path) {
                Ok(file) => (file, true),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => match open_existing_file(path) {
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    result => (result.in_file(path)?, false),
                },
                Err(error) => return Err(error).in_file(path),
            };

            while !try_lock_file(&file, path) {
                on_contention()?;
                thread::sleep(POLL_INTERVAL);
            }
            // The previous holder may have deleted or renamed the file since it was opened.
            if !is_file_at_path(&file, path).in_file(path)? {
                continue;
            }
            if is_new {
                return Ok(Self { file, path: path.into(), is_renamed: false });
            }
            fs::remove_file(path).in_file(path)?;
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Renames the file to `target`, replacing any file there, and releases the lock.
    pub fn rename_to(mut self, target: &Path) -> io::Result<()> {
        fs::rename(&self.path, target)?;
        self.is_renamed = true;
        Ok(())
    }
}

impl Drop for ExclusiveFile {
    fn drop(&mut self) {
        if !self.is_renamed
            && let Err(error) = fs::remove_file(&self.path)
        {
            tracing::warn!(path = %self.path.display(), %error, "failed to remove a temporary file");
        }
    }
}

/// Opens a regular file for writing, which an exclusive lock on NFS requires.
fn open_existing_file(path: &Path) -> io::Result<File> {
    if !path.symlink_metadata()?.is_file() {
        return Err(io::Error::other("lowbit needs this name for a temporary file, but it is not a regular file"));
    }
    File::options().write(true).open(path)
}

/// Returns `false` if another holder has the lock. Some network file systems have no locks, and must still be writable.
fn try_lock_file(file: &File, path: &Path) -> bool {
    static WARNING: Once = Once::new();
    match file.try_lock() {
        Ok(()) => true,
        Err(TryLockError::WouldBlock) => false,
        Err(TryLockError::Error(error)) => {
            WARNING.call_once(|| tracing::warn!(path = %path.display(), %error, "continuing without file locks"));
            true
        }
    }
}

fn is_file_at_path(file: &File, path: &Path) -> io::Result<bool> {
    match Handle::from_path(path) {
        Ok(handle) => Ok(handle == Handle::from_file(file.try_clone()?)?),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}
