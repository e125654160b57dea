//! The inputs of an operation, and whether an output path refers to one under any name.

use std::fs;
use std::path::{Path, PathBuf};

use lowbit_formats::gguf::GgufFileName;
use lowbit_formats::{Error, InFile, Result};
use walkdir::WalkDir;

use crate::atomic_file::resolve_symlinks;

/// The Hugging Face cache has a directory `PREFIX + OWNER--NAME` for each repository, with this subdirectory.
const HUB_SNAPSHOTS_DIRECTORY: &str = "snapshots";
const HUB_REPOSITORY_PREFIXES: [&str; 2] = ["models--", "datasets--"];

/// Canonical paths, so that neither a spelling nor a later change of the current directory matters.
#[derive(Clone, Debug, Default)]
pub(super) struct Inputs {
    /// Files, and directories whose every file is read.
    paths: Vec<PathBuf>,
    /// Directories of which only some files are read, so that they may also hold outputs.
    model_directories: Vec<PathBuf>,
}

impl Inputs {
    pub fn add_path(&mut self, path: &Path) {
        self.paths.extend(canonicalize_input(path));
    }

    pub fn add_model(&mut self, model: &Path) {
        if model.is_dir() {
            self.model_directories.extend(canonicalize_input(model));
        } else if let Some(name) = model.file_name().and_then(|name| GgufFileName::parse(name.to_str()?)) {
            name.list_parts().for_each(|part| self.add_path(&model.with_file_name(part)));
        } else if model.is_file() {
            self.model_directories.extend(canonicalize_input(&model.with_file_name(".")));
        }
    }

    /// Rejects an `output_path` that is in the Hugging Face cache, or is at, inside or linked from one of the paths.
    pub fn check_outside(&self, output_path: &Path) -> Result<()> {
        let target = resolve_existing_prefix(output_path)?;
        if target.ancestors().any(is_hub_repository) {
            let message = "the output would be written into the Hugging Face cache; choose another output";
            return Err(Error::file(output_path, message));
        }
        check_unreachable(output_path, &target, &self.paths)
    }

    /// Rejects an existing `output_path` that is inside or linked from a model directory.
    pub fn check_outside_models(&self, output_path: &Path) -> Result<()> {
        check_unreachable(output_path, &resolve_existing_prefix(output_path)?, &self.model_directories)
    }
}

/// Returns `None` for a path that does not resolve. The operation cannot read it either, and reports that itself.
fn canonicalize_input(path: &Path) -> Option<PathBuf> {
    let result = fs::canonicalize(path);
    result.inspect_err(|error| tracing::debug!(path = %path.display(), %error, "an input is not a local path")).ok()
}

/// Resolves the symlinks of the longest prefix of `path` that is in an existing directory.
fn resolve_existing_prefix(path: &Path) -> Result<PathBuf> {
    let absolute_path = std::path::absolute(path).in_file(path)?;
    let resolved_prefix = absolute_path.ancestors().find_map(|prefix| resolve_symlinks(prefix).ok());
    Ok(resolved_prefix.unwrap_or(absolute_path))
}

fn is_hub_repository(directory: &Path) -> bool {
    let name = directory.file_name().unwrap_or_default().as_encoded_bytes();
    HUB_REPOSITORY_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
        && directory.join(HUB_SNAPSHOTS_DIRECTORY).is_dir()
}

/// `target` is the resolved form of `output_path`.
fn check_unreachable(output_path: &Path, target: &Path, inputs: &[PathBuf]) -> Result<()> {
    let is_existing_file = target.is_file();
    match inputs.iter().find(|input| target.starts_with(input) || (is_existing_file && has_link_to(input, target))) {
        Some(input) => Err(Error::file(
            output_path,
            format!("the output would be written over or into the input {}; choose another output", input.display()),
        )),
        None => Ok(()),
    }
}

/// Returns whether `input`, or any file below it, is a symlink or a hard link to the regular file `target`.
fn has_link_to(input: &Path, target: &Path) -> bool {
    WalkDir::new(input).follow_links(true).into_iter().any(|entry| {
        let is_link = entry
            .map_err(Into::into)
            .and_then(|entry| Ok(entry.file_type().is_file() && same_file::is_same_file(entry.path(), target)?));
        // A dangling symlink or an unreadable file is not something that the operation has read.
        is_link.unwrap_or_else(|error: std::io::Error| {
            tracing::debug!(input = %input.display(), %error, "skipping an unreadable entry of an input");
            false
        })
    })
}
