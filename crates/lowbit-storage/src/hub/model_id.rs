//! Parses Hub model IDs and distinguishes them from local paths.

use std::path::Path;

const DEFAULT_REVISION: &str = "main";
/// An argument with one of these extensions is a path, even if the file does not exist.
const MODEL_FILE_EXTENSIONS: [&str; 4] = [".safetensors", ".json", ".gguf", ".bin"];

/// A parsed `owner/name[:TYPE][@revision]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ModelId<'a> {
    /// `owner/name`.
    pub repository: &'a str,
    /// The requested GGUF quantization type, such as `Q4_K_M`.
    pub gguf_type: Option<&'a str>,
    /// A branch, a tag or a commit hash.
    pub revision: &'a str,
}

impl<'a> ModelId<'a> {
    /// Returns `None` if `model` is malformed or is more likely a local path.
    pub fn parse(model: &'a str) -> Option<Self> {
        let (prefix, revision) = model.split_once('@').unwrap_or((model, DEFAULT_REVISION));
        let model_id = match prefix.split_once(':') {
            Some((repository, gguf_type)) => Self { repository, gguf_type: Some(gguf_type), revision },
            None => Self { repository: prefix, gguf_type: None, revision },
        };
        let (owner, name) = model_id.repository.split_once('/')?;
        let is_well_formed = [owner, name].into_iter().chain(revision.split('/')).all(is_safe_path_component);

        // If a directory `models` exists, `models/x` is a path even when `x` is mistyped. A `:TYPE` or `@revision`
        // suffix overrides this heuristic.
        let has_suffix = model_id.repository != model;
        let has_file_extension = MODEL_FILE_EXTENSIONS.iter().any(|extension| name.to_lowercase().ends_with(extension));
        let is_path = Path::new(model).exists() || (!has_suffix && (has_file_extension || Path::new(owner).is_dir()));

        (is_well_formed && !is_path).then_some(model_id)
    }
}

/// Whether `name` is a single path component that cannot escape its parent directory on any platform.
pub(super) fn is_safe_path_component(name: &str) -> bool {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hub_ids_are_parsed() {
        for (model, repository, gguf_type, revision) in [
            ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B", None, "main"),
            ("a/b@refs/pr/1", "a/b", None, "refs/pr/1"),
            ("src/b.gguf:q4_0@v1", "src/b.gguf", Some("q4_0"), "v1"),
        ] {
            assert_eq!(ModelId::parse(model), Some(ModelId { repository, gguf_type, revision }));
        }
    }

    #[test]
    fn paths_are_not_parsed_as_hub_ids() {
        for path in ["", "a", "./a", "../a", "/a", "~/a", "a/", "a/b/c", "C:/a", "a/b.GGUF", "a/b@../c", "src/typo"] {
            assert_eq!(ModelId::parse(path), None, "{path}");
        }
    }
}
