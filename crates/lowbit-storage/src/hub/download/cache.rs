//! The cache layout of `huggingface_hub`:
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG              file contents
//! models--OWNER--NAME/snapshots/COMMIT/FILE   a relative symlink to a blob
//! models--OWNER--NAME/refs/REVISION           the commit hash of a branch or tag
//! .locks/models--OWNER--NAME/ETAG.lock        locked while the blob is downloaded
//! ```

use std::fs;
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use lowbit_formats::InFile;

use super::error::{DownloadResult, InCache};

/// The cache entries of one repository.
pub(super) struct RepositoryCache {
    root: PathBuf,
    lock_directory: PathBuf,
}

impl RepositoryCache {
    pub fn new(cache_directory: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { root: cache_directory.join(&name), lock_directory: cache_directory.join(".locks").join(name) }
    }

    pub fn get_snapshot_directory(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn get_blob_path(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    /// Returns the cached commit hash of `revision`. A revision without a ref is assumed to be a commit hash.
    pub fn resolve_revision(&self, revision: &str) -> String {
        match fs::read_to_string(self.get_ref_path(revision)) {
            Ok(commit) => commit.trim().into(),
            Err(error) => {
                tracing::debug!(revision, %error, "no cached ref");
                revision.into()
            }
        }
    }

    /// Records `commit` as the target of `revision`. An up-to-date cache is not written to, so it may be read-only.
    pub fn update_ref(&self, revision: &str, commit: &str) -> lowbit_formats::Result<()> {
        if self.resolve_revision(revision) == commit {
            return Ok(());
        }
        let path = self.get_ref_path(revision);
        create_parent_directory(&path).in_file(&path)?;
        crate::write_atomically(&path, |mut file| file.write_all(commit.as_bytes()))
    }

    pub fn get_lock_path(&self, etag: &str) -> PathBuf {
        self.lock_directory.join(format!("{etag}.lock"))
    }

    /// Adds the blob `etag` to the snapshot of `commit`, under the relative path `file_name`.
    pub fn link_blob(&self, etag: &str, commit: &str, file_name: &str) -> DownloadResult<()> {
        let link_path = self.get_snapshot_directory(commit).join(file_name);
        create_parent_directory(&link_path).in_cache(&link_path)?;
        if link_path.exists() {
            return Ok(());
        }
        // A dangling symlink remains if the user deleted its blob.
        remove_if_exists(&link_path).in_cache(&link_path)?;

        let depth = Path::new("snapshots").join(commit).join(file_name).components().count() - 1;
        let target: PathBuf = std::iter::repeat_n("..", depth).chain(["blobs", etag]).collect();
        match symlink(target, &link_path) {
            Err(error) if !link_path.exists() => {
                // Windows allows symlinks only in developer mode. `huggingface_hub` also moves the blob in that case.
                tracing::debug!(%error, "cannot create a symlink; moving the blob into the snapshot");
                fs::rename(self.get_blob_path(etag), &link_path).in_cache(&link_path)
            }
            _ => Ok(()),
        }
    }

    fn get_ref_path(&self, revision: &str) -> PathBuf {
        self.root.join("refs").join(revision)
    }
}

pub(super) fn create_parent_directory(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub(super) fn remove_if_exists(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
