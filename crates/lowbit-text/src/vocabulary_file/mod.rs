//! Builds a `tokenizer.json` for a model directory that has only its tokenizer's native vocabulary file.
//!
//! Each file is converted to the equivalent GGUF metadata, so that one code path builds the pipeline.

mod protobuf;
mod sentencepiece;
mod tekken;
mod tiktoken;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use lowbit_formats::files::VOCABULARY_FILES;
use lowbit_formats::gguf::Gguf;
use lowbit_formats::{InFile, Result};
use serde_json::{Value, json};

use crate::byte_symbols::encode_bytes;
use crate::config::{TOKENIZER_FILE, TokenizerConfig};
use crate::gguf::read::convert_tokenizer;
use crate::gguf::{MetadataEntries, token_type};

/// The contents of a vocabulary file.
struct NativeVocabulary {
    /// The tokens in order of ID.
    tokens: Vec<NativeToken>,
    /// The settings, as GGUF metadata.
    entries: MetadataEntries,
    /// The value of `add_bos_token` if `tokenizer_config.json` does not set it.
    adds_bos_by_default: bool,
    /// Whether a pre-token that is in the vocabulary is emitted without merging.
    ignore_merges: bool,
}

struct NativeToken {
    text: String,
    /// Of two possible merges, the one whose result has the higher score comes first.
    score: f64,
    /// A value of [`token_type`].
    type_id: i64,
}

impl NativeToken {
    fn from_special(text: String) -> Self {
        Self { text, score: 0.0, type_id: token_type::CONTROL }
    }

    /// Creates a byte-level token from its bytes in Base64. The token with the lowest `rank` is merged first.
    fn from_base64(encoded_bytes: &str, rank: usize) -> Result<Self, String> {
        let bytes = BASE64_STANDARD.decode(encoded_bytes).map_err(|error| format!("token {rank}: {error}"))?;
        Ok(Self { text: encode_bytes(&bytes), score: -(rank as f64), type_id: token_type::NORMAL })
    }
}

/// Returns the path of the file that defines the tokenizer of `model_directory`, if there is one.
pub fn find_tokenizer_file(model_directory: &Path) -> Option<PathBuf> {
    let mut paths = [TOKENIZER_FILE].into_iter().chain(VOCABULARY_FILES).map(|name| model_directory.join(name));
    // A dangling symlink counts, so that reading it reports the error.
    paths.find(|path| path.symlink_metadata().is_ok())
}

/// Converts the file at `path`, which is one of [`VOCABULARY_FILES`], to the contents of a `tokenizer.json`.
pub fn convert_vocabulary_file(path: &Path, config: &TokenizerConfig) -> Result<String> {
    let [tekken_file, tiktoken_file, _] = VOCABULARY_FILES;
    let NativeVocabulary { mut tokens, mut entries, adds_bos_by_default, ignore_merges } = match path {
        _ if path.ends_with(tekken_file) => tekken::read_vocabulary(path)?,
        _ if path.ends_with(tiktoken_file) => tiktoken::read_vocabulary(path, config)?,
        _ => sentencepiece::read_vocabulary(path)?,
    };
    rename_placeholders(&mut tokens, config.read_declared_token_texts()?);

    let reader = config.get_reader();
    entries.extend([
        ("add_bos_token", json!(reader.get::<bool>("add_bos_token")?.unwrap_or(adds_bos_by_default))),
        ("add_eos_token", json!(reader.get_flag("add_eos_token")?)),
        ("tokens", tokens.iter().map(|token| token.text.as_str()).collect::<Value>()),
        ("scores", tokens.iter().map(|token| token.score).collect::<Value>()),
        ("token_type", tokens.iter().map(|token| token.type_id).collect::<Value>()),
    ]);
    let special_tokens = config.get_special_tokens();
    for (name, key) in [("bos_token", "bos_token_id"), ("eos_token", "eos_token_id")] {
        let id = special_tokens.get(name).and_then(|&text| tokens.iter().position(|token| token.text == text));
        entries.extend(id.map(|id| (key, json!(id))));
    }

    let metadata = entries.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect();
    let mut json = convert_tokenizer(&Gguf { path: path.into(), metadata, ..Gguf::default() })?.json;
    json["model"]["ignore_merges"] = ignore_merges.into();
    serde_json::to_string(&json).in_file(path)
}

/// Gives each reserved token the text that `tokenizer_config.json` declares for its ID.
fn rename_placeholders(tokens: &mut [NativeToken], mut declared_texts: BTreeMap<u32, String>) {
    let existing_texts: HashSet<&str> = tokens.iter().map(|token| token.text.as_str()).collect();
    declared_texts.retain(|_, text| !existing_texts.contains(text.as_str()));
    for (id, text) in declared_texts {
        if let Some(token) = tokens.get_mut(id as usize) {
            *token = NativeToken::from_special(text);
        }
    }
}
