//! The staging directory in which a job builds its output, the lock on it, and the atomic publication of the result.
//!
//! The directory survives a killed process, so that the same job can resume from the checkpoints in it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use lowbit_formats::{Error, InFile, Result};

use crate::atomic_file::{TEMPORARY_FILE_PREFIX, find_metadata};
use crate::lock::OutputLock;
use crate::resume::ResumeCheckpoint;

/// Appended to the output directory's name. The directory is not hidden, because a killed process leaves it behind.
const STAGING_EXTENSION: &str = "lowbit-partial";
/// Holds the job's fingerprint. It is created first and deleted last.
const JOB_FILE: &str = "job";
/// Every fingerprint starts with this, which identifies a staging directory as lowbit's.
const FINGERPRINT_PREFIX: &str = "lowbit ";
/// The fingerprint of a job that saves no checkpoints.
const NON_RESUMABLE_FINGERPRINT: &str = "lowbit folder";
/// The subdirectory that holds resume checkpoints.
const CHECKPOINT_DIRECTORY: &str = "journals";
const BYTES_PER_MB: u64 = 1_000_000;

/// Returns an error unless `output_directory` is absent or is an empty directory.
pub fn check_output_directory(output_directory: &Path) -> Result<()> {
    if is_absent_or_empty(output_directory).in_file(output_directory)? {
        Ok(())
    } else {
        Err(Error::file(output_directory, "the output directory is not empty; choose a new or empty directory"))
    }
}

/// Whether an unfinished job has left a staging directory for `output_directory`.
pub fn has_staging_directory(output_directory: &Path) -> bool {
    get_staging_path(output_directory).exists()
}

fn get_staging_path(output_directory: &Path) -> PathBuf {
    output_directory.with_added_extension(STAGING_EXTENSION)
}

/// Calls `write_contents` with an empty staging directory, and atomically renames that to `output_directory`.
///
/// On an error, `output_directory` is left unchanged. The checkpoints of an interrupted job are never deleted.
pub fn write_directory_atomically<T>(
    output_directory: &Path,
    write_contents: impl FnOnce(&Path) -> Result<T>,
) -> Result<T> {
    let staging = StagingDirectory::open(output_directory)?;
    if staging.read_saved_job()?.is_some() {
        let message = "this directory holds an interrupted quantization job; resume that job, delete the directory, \
                       or choose another output directory";
        return Err(Error::file(&staging.root, message));
    }

    staging.start_job(NON_RESUMABLE_FINGERPRINT)?;
    let result = staging.create_empty_subdirectory("model").and_then(|path| Ok((write_contents(&path)?, path)));
    match result {
        Ok((value, path)) => staging.publish_subdirectory(&path).map(|()| value),
        Err(error) => {
            staging.remove_unless_resumable();
            Err(error)
        }
    }
}

/// A locked working directory. It is a sibling of the output directory, so the final rename stays on one file system.
pub struct StagingDirectory {
    root: PathBuf,
    output_directory: PathBuf,
    _lock: OutputLock,
}

impl StagingDirectory {
    /// Locks `output_directory`, which must be absent or empty, and opens its staging directory.
    ///
    /// The caller then either resumes the [saved job](Self::read_saved_job), or [starts one](Self::start_job).
    pub fn open(output_directory: &Path) -> Result<Self> {
        let absolute_path = fs::canonicalize(output_directory)
            .or_else(|_| std::path::absolute(output_directory))
            .in_file(output_directory)?;
        if absolute_path.file_name().is_none() {
            return Err(Error::file(output_directory, "the output path does not end in a directory name"));
        }
        if !is_replaceable(&absolute_path) {
            let message = "the output directory cannot be the current directory, a mount point or a dangling symlink";
            return Err(Error::file(output_directory, message));
        }

        let root = get_staging_path(&absolute_path);
        root.parent().map_or(Ok(()), fs::create_dir_all).in_file(output_directory)?;
        let lock = OutputLock::acquire(output_directory)?;
        // The previous holder of the lock may have published its result since the caller's own check.
        check_output_directory(output_directory)?;

        let staging = Self { root, output_directory: absolute_path, _lock: lock };
        if !staging.is_created_by_lowbit().in_file(&staging.root)? {
            let message = "the staging directory exists and was not created by lowbit; remove it or choose another \
                           output directory";
            return Err(Error::file(staging.root, message));
        }
        staging.remove_incomplete_checkpoints().in_file(&staging.root)?;
        Ok(staging)
    }

    /// The path of the staging directory.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the fingerprint of an earlier job, if that job left a checkpoint to resume from.
    pub fn read_saved_job(&self) -> Result<Option<String>> {
        if !self.has_checkpoint()? {
            return Ok(None);
        }
        let job_path = self.root.join(JOB_FILE);
        let fingerprint = fs::read_to_string(&job_path).in_file(&job_path)?;
        Ok(Some(fingerprint).filter(|fingerprint| !fingerprint.is_empty()))
    }

    /// Deletes the files of any earlier job, and records `fingerprint`.
    ///
    /// `fingerprint` starts with `"lowbit "` and identifies everything that determines the output.
    pub fn start_job(&self, fingerprint: &str) -> Result<()> {
        debug_assert!(fingerprint.starts_with(FINGERPRINT_PREFIX));
        let result = fs::create_dir_all(&self.root).and_then(|()| {
            let mut job_file = self.clear_contents()?;
            job_file.write_all(fingerprint.as_bytes())?;
            job_file.sync_all()
        });
        if result.is_err() {
            self.remove_root();
        }
        result.in_file(&self.root)
    }

    /// A kill or a full disk can truncate the fingerprint anywhere, so any part of its prefix is accepted too.
    fn is_created_by_lowbit(&self) -> io::Result<bool> {
        let prefix = FINGERPRINT_PREFIX.as_bytes();
        match fs::read(self.root.join(JOB_FILE)) {
            Ok(fingerprint) => Ok(fingerprint.starts_with(prefix) || prefix.starts_with(&fingerprint)),
            Err(error) if error.kind() == ErrorKind::NotFound => is_absent_or_empty(&self.root),
            Err(error) => Err(error),
        }
    }

    fn has_checkpoint(&self) -> Result<bool> {
        let directory = self.root.join(CHECKPOINT_DIRECTORY);
        Ok(!is_absent_or_empty(&directory).in_file(&directory)?)
    }

    /// Deletes all subdirectories, and returns the empty [`JOB_FILE`]. The fingerprint is erased first, so that a partly
    /// deleted job is never resumed.
    fn clear_contents(&self) -> io::Result<File> {
        let job_file = File::create(self.root.join(JOB_FILE))?;
        for entry in fs::read_dir(&self.root)? {
            let path = entry?.path();
            if path.is_dir() {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(job_file)
    }

    /// Deletes the temporary files, each as large as a checkpoint, of saves that a killed process did not finish.
    fn remove_incomplete_checkpoints(&self) -> io::Result<()> {
        let directory = self.root.join(CHECKPOINT_DIRECTORY);
        if !directory.try_exists()? {
            return Ok(());
        }
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(TEMPORARY_FILE_PREFIX.as_bytes()) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// Returns an error if `required_bytes` exceeds the free disk space plus what the staged files already occupy.
    pub fn check_disk_space(&self, required_bytes: u64) -> Result<()> {
        let free_bytes = fs4::available_space(&self.root).in_file(&self.root)?;
        let available_bytes = free_bytes + self.measure_staged_bytes().in_file(&self.root)?;
        if available_bytes >= required_bytes {
            return Ok(());
        }
        let required_mb = required_bytes.div_ceil(BYTES_PER_MB);
        let available_mb = available_bytes / BYTES_PER_MB;
        let message = format!("the job requires {required_mb} MB of disk space, but {available_mb} MB are available");
        Err(Error::file(&self.output_directory, message))
    }

    /// Returns the disk space allocated to the files in the subdirectories.
    fn measure_staged_bytes(&self) -> io::Result<u64> {
        let mut total_bytes = 0;
        for entry in fs::read_dir(&self.root)? {
            let subdirectory = entry?.path();
            if !subdirectory.is_dir() {
                continue;
            }
            for file in fs::read_dir(subdirectory)? {
                let path = file?.path();
                if path.is_file() {
                    total_bytes += fs4::FileExt::allocated_size(&File::open(path)?)?;
                }
            }
        }
        Ok(total_bytes)
    }

    /// Creates the subdirectory `name` if it is absent, and returns its path. Files from earlier runs are kept.
    pub fn ensure_subdirectory(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.join(name);
        fs::create_dir_all(&path).in_file(&path)?;
        Ok(path)
    }

    /// Creates the subdirectory `name`, deleting any files from earlier runs, and returns its path.
    pub fn create_empty_subdirectory(&self, name: &str) -> Result<PathBuf> {
        let path = self.ensure_subdirectory(name)?;
        fs::remove_dir_all(&path).in_file(&path)?;
        self.ensure_subdirectory(name)
    }

    /// Returns the resume checkpoint `name`, creating its parent directory.
    pub fn open_checkpoint(&self, name: &str) -> Result<ResumeCheckpoint> {
        let path = self.ensure_subdirectory(CHECKPOINT_DIRECTORY)?.join(name);
        Ok(ResumeCheckpoint::new(path).with_restart_hint("delete the staging directory to restart"))
    }

    /// Atomically renames `subdirectory` to the output directory, and removes the staging directory.
    pub fn publish_subdirectory(self, subdirectory: &Path) -> Result<()> {
        let output_directory = &self.output_directory;
        check_output_directory(output_directory)?;
        if let Some(metadata) = find_metadata(output_directory).in_file(output_directory)? {
            fs::set_permissions(subdirectory, metadata.permissions()).in_file(subdirectory)?;
            // Windows cannot rename onto an empty directory on every file system.
            fs::remove_dir(output_directory).in_file(output_directory)?;
        }
        fs::rename(subdirectory, output_directory).in_file(output_directory)?;
        self.remove_root();
        Ok(())
    }

    /// Removes the staging directory of a failed job, unless it holds a checkpoint to resume from.
    pub fn remove_unless_resumable(self) {
        match self.has_checkpoint() {
            Ok(true) => {}
            Ok(false) => self.remove_root(),
            Err(error) => tracing::warn!(%error, "failed to list resume checkpoints"),
        }
    }

    /// A failure is logged and not returned, since it must not replace the job's own result.
    fn remove_root(&self) {
        // On a full disk, `JOB_FILE` may never have been created, and then the directory is empty.
        let result = if self.root.join(JOB_FILE).exists() { self.clear_contents().map(drop) } else { Ok(()) };
        if let Err(error) = result.and_then(|()| fs::remove_dir_all(&self.root))
            && error.kind() != ErrorKind::NotFound
        {
            tracing::warn!(path = %self.root.display(), %error, "failed to remove the staging directory");
        }
    }
}

pub(crate) fn is_absent_or_empty(directory: &Path) -> io::Result<bool> {
    match fs::read_dir(directory) {
        Ok(mut entries) => Ok(entries.next().is_none()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        Err(error) => Err(error),
    }
}

/// Whether a rename may replace `path`. The path has been canonicalized if possible, so a symlink is a dangling one.
fn is_replaceable(path: &Path) -> bool {
    let is_current_directory = fs::canonicalize(".").is_ok_and(|current_directory| current_directory == path);
    !(is_current_directory || is_mount_point(path) || path.is_symlink())
}

#[cfg(unix)]
fn is_mount_point(path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;

    match (path.metadata(), path.join("..").metadata()) {
        (Ok(metadata), Ok(parent_metadata)) => metadata.dev() != parent_metadata.dev(),
        _ => false,
    }
}

#[cfg(not(unix))]
fn is_mount_point(_path: &Path) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_are_kept_until_another_job_is_started() {
        let parent = tempfile::tempdir().unwrap();
        let output_directory = parent.path().join("output");
        let staging = StagingDirectory::open(&output_directory).unwrap();
        staging.start_job("lowbit a").unwrap();
        let checkpoint_path = staging.open_checkpoint("state").unwrap().path().to_owned();
        assert!(checkpoint_path.ends_with("output.lowbit-partial/journals/state"));
        assert_eq!(staging.read_saved_job().unwrap(), None);
        fs::write(&checkpoint_path, "saved").unwrap();
        let temporary_path = checkpoint_path.with_file_name(format!("{TEMPORARY_FILE_PREFIX}123"));
        fs::write(&temporary_path, "incomplete").unwrap();
        staging.remove_unless_resumable();

        let error = write_directory_atomically(&output_directory, |_| Ok(())).unwrap_err();
        assert!(error.to_string().contains("holds an interrupted quantization job"), "{error}");

        let staging = StagingDirectory::open(&output_directory).unwrap();
        assert_eq!(staging.read_saved_job().unwrap().unwrap(), "lowbit a");
        assert!(checkpoint_path.exists() && !temporary_path.exists());
        staging.start_job("lowbit b").unwrap();
        assert!(!checkpoint_path.exists());
    }

    #[test]
    fn only_a_staging_directory_with_a_possibly_truncated_fingerprint_is_reused() {
        for (fingerprint, is_reused) in [("", true), ("low", true), ("lowbit a", true), ("my notes", false)] {
            let parent = tempfile::tempdir().unwrap();
            let root = parent.path().join("output.lowbit-partial");
            fs::create_dir_all(root.join("model")).unwrap();
            fs::write(root.join(JOB_FILE), fingerprint).unwrap();

            let result = write_directory_atomically(&parent.path().join("output"), |_| Ok(()));
            assert_eq!(result.is_ok(), is_reused, "{fingerprint}");
            assert_eq!(root.join("model").exists(), !is_reused, "{fingerprint}");
        }
    }

    #[test]
    fn file_that_appears_in_the_output_directory_is_kept() {
        let parent = tempfile::tempdir().unwrap();
        let output_directory = parent.path().join("output");
        fs::create_dir(&output_directory).unwrap();
        let notes_path = output_directory.join("notes");

        let result =
            write_directory_atomically(&output_directory, |_| fs::write(&notes_path, "notes").in_file("notes"));
        assert!(result.unwrap_err().to_string().contains("the output directory is not empty"));
        assert_eq!(fs::read(notes_path).unwrap(), b"notes");
    }

    #[test]
    fn concurrent_writer_is_rejected() {
        let parent = tempfile::tempdir().unwrap();
        let output_directory = parent.path().join("output");
        let _staging = StagingDirectory::open(&output_directory).unwrap();

        let error = write_directory_atomically(&output_directory, |_| Ok(())).unwrap_err();
        assert!(error.to_string().contains("another process is writing"), "{error}");
    }

    #[test]
    fn failed_write_leaves_no_files() {
        let parent = tempfile::tempdir().unwrap();
        let result = write_directory_atomically(&parent.path().join("output"), |directory| {
            fs::write(directory.join("file"), "contents").unwrap();
            Err::<(), _>(Error::Input("injected failure".into()))
        });
        assert!(result.is_err());
        assert!(is_absent_or_empty(parent.path()).unwrap());
    }
}
