//! Resolves a local path to a model directory or a GGUF file.

use std::path::{Path, PathBuf};

use lowbit_formats::checkpoint::{INDEX_FILE, WEIGHTS_FILE};
use lowbit_formats::files::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, CONFIG_FILE};
use lowbit_formats::{Error, InFile, Result};

use super::gguf_variants::GgufVariants;
use super::listing::{has_only_adapter, list_files, list_weight_files};

/// Resolves `path`, which is a model directory, a GGUF file, or a config or weight file in a model directory.
pub(super) fn resolve_local_model(path: &Path) -> Result<PathBuf> {
    if !path.try_exists().in_file(path)? {
        return Err(Error::file(path, "no such file or directory (a Hub model is owner/name or owner/name@main)"));
    }
    if path.is_dir() {
        return resolve_directory(path);
    }
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf")) {
        return Ok(path.to_owned());
    }

    let directory = get_parent_directory(path);
    let file_name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_lone_adapter = is_adapter_file(path) && has_only_adapter(&list_files(directory, 0));
    if file_name == CONFIG_FILE || is_lone_adapter || list_weight_files(directory)?.contains(file_name) {
        return Ok(directory.to_owned());
    }
    let message = format!(
        "this file would not be loaded: a model is a .gguf file, a file that starts with BIT1 or B1FO, or \
         {CONFIG_FILE} with {INDEX_FILE} and the shards that it lists, or else with {WEIGHTS_FILE}"
    );
    Err(Error::file(path, message))
}

/// Resolves `path`, which is an adapter's directory, its config or its weight file.
pub(super) fn resolve_local_adapter(path: &Path) -> Result<PathBuf> {
    if path.is_dir() {
        Ok(path.to_owned())
    } else if is_adapter_file(path) {
        Ok(get_parent_directory(path).to_owned())
    } else {
        let message =
            format!("an adapter is owner/name, or a directory with {ADAPTER_CONFIG_FILE} and {ADAPTER_WEIGHTS_FILE}");
        Err(Error::file(path, message))
    }
}

fn is_adapter_file(path: &Path) -> bool {
    path.ends_with(ADAPTER_CONFIG_FILE) || path.ends_with(ADAPTER_WEIGHTS_FILE)
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."))
}

/// Returns `directory`, or its only GGUF model if it has GGUF files and no config.
fn resolve_directory(directory: &Path) -> Result<PathBuf> {
    let files = list_files(directory, 0);
    let variants = GgufVariants::from_files(&files);
    if variants.is_empty() || has_only_adapter(&files) || directory.join(CONFIG_FILE).symlink_metadata().is_ok() {
        return Ok(directory.to_owned());
    }
    match variants.select_files(None) {
        Some(parts) => Ok(directory.join(&parts[0])),
        None => {
            let labels = variants.format_labels();
            Err(Error::file(directory, format!("the directory has several GGUF models ({labels}); specify one file")))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn file_resolves_to_its_directory_only_if_it_would_be_loaded() {
        let directory = tempfile::tempdir().unwrap();
        let resolve_name = |name| resolve_local_model(&directory.path().join(name));
        for name in [CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, "a.safetensors", "c.gguf"] {
            fs::write(directory.path().join(name), r#"{"weight_map": {"w": "a.safetensors"}}"#).unwrap();
        }

        for name in ["", CONFIG_FILE, INDEX_FILE, "a.safetensors"] {
            assert_eq!(resolve_name(name).unwrap(), directory.path());
        }
        for (name, expected) in [(WEIGHTS_FILE, "would not be loaded"), ("d", "no such file")] {
            assert!(resolve_name(name).unwrap_err().to_string().contains(expected), "{name}");
        }
    }

    #[test]
    fn gguf_model_resolves_by_file_name_or_as_the_only_model_in_a_directory() {
        let directory = tempfile::tempdir().unwrap();
        let get_path = |name| directory.path().join(name);
        let resolve_name = |name| resolve_local_model(&get_path(name));
        let create_file = |name| fs::write(get_path(name), "x").unwrap();

        for name in ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "mmproj-F16.gguf"] {
            create_file(name);
        }
        assert_eq!(resolve_name("").unwrap(), get_path("m-Q8_0-00001-of-00002.gguf"));

        create_file("m-Q4_0.GGUF");
        assert!(resolve_name("").unwrap_err().to_string().contains("several GGUF models (Q4_0, Q8_0)"));

        create_file(CONFIG_FILE);
        assert_eq!(resolve_name("").unwrap(), directory.path());
        assert_eq!(resolve_name("m-Q4_0.GGUF").unwrap(), get_path("m-Q4_0.GGUF"));
    }
}
