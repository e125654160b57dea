//! Lists the files of a model directory.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use lowbit_formats::Result;
use lowbit_formats::checkpoint::{INDEX_FILE, ShardIndex, WEIGHTS_FILE};
use lowbit_formats::files::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE};

/// Returns the sorted relative paths of the files in `directory` and in up to `max_depth` levels of subdirectories.
///
/// Paths use `/` as the separator. Unreadable entries and names that are not UTF-8 are skipped.
pub(super) fn list_files(directory: &Path, max_depth: usize) -> Vec<String> {
    let entries = fs::read_dir(directory)
        .inspect_err(|error| tracing::debug!(directory = %directory.display(), %error, "cannot list directory"));

    let mut files = Vec::new();
    for entry in entries.into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        let path = entry.path();
        if path.is_file() {
            files.push(name);
        } else if max_depth > 0 {
            files.extend(list_files(&path, max_depth - 1).iter().map(|file| format!("{name}/{file}")));
        }
    }
    files.sort();
    files
}

pub(super) fn has_safetensors_model(files: &[String]) -> bool {
    files.iter().any(|file| file == INDEX_FILE || file == WEIGHTS_FILE)
}

/// Returns whether `files` include a PEFT adapter but no whole model. A merged model often keeps its adapter too.
pub(super) fn has_only_adapter(files: &[String]) -> bool {
    let is_listed = |name: &str| files.iter().any(|file| file == name);
    is_listed(ADAPTER_CONFIG_FILE) && is_listed(ADAPTER_WEIGHTS_FILE) && !has_safetensors_model(files)
}

/// Returns the names of the checkpoint's weight files: the shard index and its shards, or else [`WEIGHTS_FILE`].
pub(super) fn list_weight_files(model_directory: &Path) -> Result<BTreeSet<String>> {
    Ok(match ShardIndex::read(model_directory)? {
        Some(index) => index.weight_map.into_values().chain([INDEX_FILE.into()]).collect(),
        None => [WEIGHTS_FILE.into()].into(),
    })
}
