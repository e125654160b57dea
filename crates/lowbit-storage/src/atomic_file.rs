//! Atomic replacement of a file, which keeps its permissions.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use lowbit_formats::{Error, InFile, Result};

use crate::lock::ExclusiveFile;

/// Starts the name of the temporary file of [`write_atomically`]. A killed process leaves that file behind, until the
/// same path is written again.
pub(crate) const TEMPORARY_FILE_PREFIX: &str = ".tmp";
/// The limit on a chain of symlinks, as in Linux.
const MAX_SYMLINK_COUNT: usize = 40;

/// Calls `write_contents` on a temporary file and renames it to `path`, so that a failure leaves `path` unchanged.
///
/// It replaces any file, so it is for lowbit's own caches and checkpoints. A file that a user asked for is written
/// through an [`OutputPolicy`](crate::OutputPolicy).
pub fn write_atomically(path: &Path, write_contents: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    write_atomically_if(path, write_contents, || Ok(()))
}

/// Like [`write_atomically`], but calls `check_replaceable` just before the rename, and fails if that does.
pub(crate) fn write_atomically_if(
    path: &Path,
    write_contents: impl FnOnce(&File) -> io::Result<()>,
    check_replaceable: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if is_device_or_pipe(path) {
        // A rename would replace it with a regular file.
        check_replaceable()?;
        return File::create(path).and_then(|file| write_contents(&file)).in_file(path);
    }

    let target = resolve_symlinks(path).in_file(path)?;
    let temporary = create_temporary_file(&target).map_err(|error| replace_error_path(error, path))?;
    write_contents(temporary.file()).in_file(path)?;
    temporary.file().sync_all().in_file(path)?;

    check_replaceable()?;
    if let Some(metadata) = find_metadata(&target).in_file(path)? {
        copy_permissions(&metadata, temporary.file()).in_file(path)?;
    }
    temporary.rename_to(&target).in_file(path)
}

/// Returns an error if [`write_atomically`] could not write `path`.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Err(Error::file(path, "the output path is a directory, not a file"));
    }
    if is_device_or_pipe(path) {
        return Ok(());
    }
    let target = resolve_symlinks(path).in_file(path)?;
    create_temporary_file(&target).map(drop).map_err(|error| replace_error_path(error, path))
}

/// Returns the canonical path of the file that writing to `path` would replace or create. Its directory must exist.
pub(crate) fn resolve_symlinks(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINK_COUNT {
        if path.exists() {
            return fs::canonicalize(path);
        }
        let Some((directory, name)) = path.parent().filter(|parent| parent.is_dir()).zip(path.file_name()) else {
            return Err(io::Error::new(ErrorKind::NotFound, "no such directory for the output"));
        };
        if !path.is_symlink() {
            return Ok(fs::canonicalize(directory)?.join(name));
        }
        path = directory.join(fs::read_link(&path)?);
    }
    Err(io::Error::other(format!("the path has a chain of more than {MAX_SYMLINK_COUNT} symlinks")))
}

/// Returns the metadata of the file at `path`, following symlinks, or `None` if there is no file.
pub(crate) fn find_metadata(path: &Path) -> io::Result<Option<Metadata>> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn is_device_or_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// Creates the temporary file of `target`, after waiting for any concurrent writer of `target`.
fn create_temporary_file(target: &Path) -> Result<ExclusiveFile> {
    // The name is hashed, because adding to it could exceed the file system's limit on its length.
    let name_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(target.file_name());
    let path = target.with_file_name(format!("{TEMPORARY_FILE_PREFIX}-lowbit-{name_hash:016x}"));

    #[cfg_attr(not(unix), expect(unused_mut))]
    let mut options = File::options();
    // The replacement of a private file must not be readable by others while it is written.
    #[cfg(unix)]
    if target.exists() {
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    ExclusiveFile::create(&path, options, || Ok(()))
}

/// Makes an error name the caller's `path` instead of a temporary file.
fn replace_error_path(mut error: Error, path: &Path) -> Error {
    if let Error::File { path: error_path, .. } = &mut error {
        *error_path = path.into();
    }
    error
}

/// Gives `file` the mode in `metadata`, and its group and owner as far as this process may.
fn copy_permissions(metadata: &Metadata, file: &File) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};

        // Any member of a group may assign it, but only root may assign an owner.
        let result = fchown(file, None, Some(metadata.gid())).and_then(|()| fchown(file, Some(metadata.uid()), None));
        if let Err(error) = result {
            tracing::debug!(%error, "cannot keep the owner or the group of a replaced file");
        }
    }
    // A file system without modes, such as FAT, may reject any attempt to set one.
    if file.metadata()?.permissions() == metadata.permissions() {
        return Ok(());
    }
    file.set_permissions(metadata.permissions())
}
