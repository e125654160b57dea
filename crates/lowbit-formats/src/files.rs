//! The standard file names of a model directory, and readers for its text and JSON files.

use std::cmp::Ordering;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::WithContext;
use crate::extended_float::tag_non_finite_floats;
use crate::text::TextReader;
use crate::{Error, InFile, Result};

/// The default size limit for a text file. It is many times the size of the largest tokenizers.
pub const MAX_TEXT_BYTES: u64 = 256 << 20;
/// The number of leading bytes that [`reject_placeholder`] needs.
pub(crate) const PLACEHOLDER_PREFIX_BYTES: u64 = 64;

/// The extensions of a file of JSON records.
pub const JSON_EXTENSIONS: [&str; 3] = ["json", "jsonl", "ndjson"];

/// The model's architecture and hyperparameters.
pub const CONFIG_FILE: &str = "config.json";
/// The key of [`CONFIG_FILE`] under which a multimodal model has the config of its text model.
pub const TEXT_CONFIG_KEY: &str = "text_config";

/// The tokenizer, chat template and generation settings. Each file is optional.
pub const TOKENIZER_FILES: [&str; 7] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// The files that a tokenizer is built from if there is no `tokenizer.json`, in order of preference.
pub const VOCABULARY_FILES: [&str; 3] = ["tekken.json", "tiktoken.model", "tokenizer.model"];
/// The subdirectory of a model's named chat templates, each of which is `NAME.jinja`.
pub const CHAT_TEMPLATE_DIRECTORY: &str = "additional_chat_templates";

/// The settings of a PEFT adapter.
pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
/// The tensors of a PEFT adapter.
pub const ADAPTER_WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// The module list and the configs of a sentence-transformers model.
pub const SENTENCE_TRANSFORMERS_FILES: [&str; 4] =
    ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json", "config_sentence_transformers.json"];

/// The model card, whose front matter names the license.
pub const MODEL_CARD_FILE: &str = "README.md";
/// The files that may contain the model's license. A quantized copy must include them too.
pub const LICENSE_FILES: [&str; 6] = ["LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "NOTICE", "USE_POLICY.md"];

/// Rejects an empty file or a Git LFS pointer, which an incomplete download leaves. `prefix` is the start of the file.
pub(crate) fn reject_placeholder(path: &Path, prefix: &[u8]) -> Result<()> {
    if prefix.is_empty() {
        Err(Error::file(path, "the file is empty"))
    } else if prefix.starts_with(b"version https://git-lfs") {
        Err(Error::file(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its directory"))
    } else {
        Ok(())
    }
}

/// Formats the error message for a file that has `file_bytes` bytes but whose header requires `required_bytes`.
pub fn format_truncation_message(file_bytes: u64, required_bytes: impl Display) -> String {
    format!("the file is truncated: it has {file_bytes} bytes of at least {required_bytes}")
}

/// Whether `path` is a readable file that starts with `magic`, or that is truncated within `magic`.
///
/// An empty file matches only if its extension is `.bin`.
pub fn has_magic(path: &Path, magic: &[u8]) -> bool {
    let matches_magic =
        |prefix: Vec<u8>| magic.starts_with(&prefix) && (!prefix.is_empty() || has_extension(path, &["bin"]));
    path.is_file() && read_prefix(path, magic.len() as u64).is_ok_and(matches_magic)
}

/// Reads the first `max_byte_count` bytes of a file, or all of a shorter one.
pub fn read_prefix(path: &Path, max_byte_count: u64) -> Result<Vec<u8>> {
    let mut prefix = Vec::new();
    File::open(path).and_then(|file| file.take(max_byte_count).read_to_end(&mut prefix)).in_file(path)?;
    Ok(prefix)
}

/// Returns an error unless `file_bytes` equals `expected_bytes`, the size that the file's header implies.
pub fn check_length(path: &Path, file_bytes: u64, expected_bytes: u128) -> Result<()> {
    let message = match expected_bytes.cmp(&file_bytes.into()) {
        Ordering::Equal => return Ok(()),
        Ordering::Greater => format_truncation_message(file_bytes, expected_bytes),
        Ordering::Less => {
            format!("the file has {file_bytes} bytes, but its header specifies {expected_bytes}")
        }
    };
    Err(Error::file(path, message))
}

/// Reads a text file with a [`TextReader`]. An empty file and a Git LFS pointer are errors.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_with_limit(path, MAX_TEXT_BYTES)
}

/// Like [`read_text`], with a size limit of `max_bytes`.
pub fn read_text_with_limit(path: &Path, max_bytes: u64) -> Result<String> {
    let text = TextReader::open(path, max_bytes)?.read_to_end()?;
    reject_placeholder(path, text.as_bytes())?;
    Ok(text)
}

/// Whether the extension of `path` is one of `extensions`, in any letter case.
pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|actual| extensions.iter().any(|expected| actual.eq_ignore_ascii_case(expected)))
}

/// Reads and deserializes a JSON file, which may contain [`ExtendedFloat`](crate::ExtendedFloat)s.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&tag_non_finite_floats(&read_text(path)?)).with_context(path, "invalid JSON")
}

/// Like [`read_json`], but returns `None` if the file does not exist. A dangling symlink is an error.
pub fn read_optional_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    path.symlink_metadata().is_ok().then(|| read_json(path)).transpose()
}
