//! Reads special tokens and EOS token IDs from a model directory's configuration files.

mod added_tokens;
mod keys;
mod pipeline;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lowbit_formats::files::{TEXT_CONFIG_KEY, read_optional_json};
use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value};

pub use keys::TOKENIZER_KEYS;

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const GENERATION_CONFIG_FILE: &str = "generation_config.json";
pub const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_MAP_FILE: &str = "special_tokens_map.json";

/// The special tokens that every tokenizer class has a name for, in the order in which transformers adds them.
const STANDARD_TOKEN_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The keys that hold further special tokens, either in a list or by name.
const EXTRA_TOKEN_KEYS: [&str; 3] =
    ["model_specific_special_tokens", "extra_special_tokens", "additional_special_tokens"];

type JsonObject = Map<String, Value>;

/// The contents of `tokenizer_config.json` and the legacy `special_tokens_map.json`. Either file may be absent.
pub struct TokenizerConfig {
    model_directory: PathBuf,
    /// The path of `tokenizer_config.json`.
    path: PathBuf,
    settings: JsonObject,
    special_tokens_map: JsonObject,
}

impl TokenizerConfig {
    pub fn open(model_directory: &Path) -> Result<Self> {
        let path = model_directory.join(TOKENIZER_CONFIG_FILE);
        let config = Self {
            model_directory: model_directory.into(),
            special_tokens_map: read_optional_object(&model_directory.join(SPECIAL_TOKENS_MAP_FILE))?,
            settings: read_optional_object(&path)?,
            path,
        };
        TOKENIZER_KEYS.log_unknown_keys(config.get_reader());
        TOKENIZER_KEYS.reject_unsupported_keys(config.get_reader())?;
        Ok(config)
    }

    /// Returns a reader for the keys of `tokenizer_config.json`.
    pub fn get_reader(&self) -> ConfigReader<'_> {
        ConfigReader { path: &self.path, values: &self.settings }
    }

    /// Returns the `eos_token` of each file that defines one.
    pub fn get_eos_tokens(&self) -> impl Iterator<Item = &str> {
        [&self.settings, &self.special_tokens_map].into_iter().filter_map(|file| get_token_text(file.get("eos_token")?))
    }

    /// Returns the text of each special token by its name, such as `bos_token`.
    pub fn get_special_tokens(&self) -> BTreeMap<&str, &str> {
        self.get_named_token_values()
            .into_iter()
            .filter_map(|(name, token)| Some((name, get_token_text(token)?)))
            .collect()
    }

    /// Returns the JSON value of each special token that has a name.
    fn get_named_token_values(&self) -> BTreeMap<&str, &Value> {
        let top_level_tokens = self.iter_token_files().flatten().filter(|(name, _)| name.ends_with("_token"));
        let extra_tokens = self.iter_extra_token_values().filter_map(Value::as_object).flatten();
        top_level_tokens.chain(extra_tokens).map(|(name, token)| (name.as_str(), token)).collect()
    }

    /// Lists the JSON value of every special token, in the order in which transformers adds them to the vocabulary.
    fn list_special_token_values(&self) -> impl Iterator<Item = &Value> {
        let mut named_tokens = self.get_named_token_values();
        let standard_tokens = STANDARD_TOKEN_NAMES.map(|name| named_tokens.remove(name));
        let unnamed_tokens = self.iter_extra_token_values().filter_map(Value::as_array).flatten();
        standard_tokens.into_iter().flatten().chain(named_tokens.into_values()).chain(unnamed_tokens)
    }

    fn iter_extra_token_values(&self) -> impl Iterator<Item = &Value> {
        self.iter_token_files().flat_map(|file| EXTRA_TOKEN_KEYS.into_iter().filter_map(|key| file.get(key)))
    }

    /// Iterates over the files that define special tokens, in increasing order of precedence.
    fn iter_token_files(&self) -> impl Iterator<Item = &JsonObject> {
        std::iter::once(&self.settings).chain(self.is_legacy().then_some(&self.special_tokens_map))
    }

    /// Returns whether transformers reads `special_tokens_map.json` and `added_tokens.json`.
    fn is_legacy(&self) -> bool {
        !self.settings.contains_key("added_tokens_decoder")
    }

    pub fn model_directory(&self) -> &Path {
        &self.model_directory
    }

    /// Returns the value of `key` in `tokenizer_config.json`, unless it is absent or null.
    pub fn get_setting(&self, key: &str) -> Option<&Value> {
        self.settings.get(key).filter(|value| !value.is_null())
    }
}

/// Reads `eos_token_id`, which is one ID or a list, from the file at `path`. The values -1 and null mean no token.
pub fn read_eos_token_ids(path: &Path) -> Result<Vec<u32>> {
    let ids = match read_text_settings(path)?.remove("eos_token_id") {
        Some(Value::Array(ids)) => ids,
        id => Vec::from_iter(id),
    };
    Ok(ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect())
}

/// Reads the JSON object at `path`, if it exists. As in transformers, the `text_config` of a multimodal model supplies
/// the keys that are absent or null at the top level.
pub fn read_text_settings(path: &Path) -> Result<JsonObject> {
    let mut values = read_optional_object(path)?;
    if let Some(Value::Object(text_values)) = values.shift_remove(TEXT_CONFIG_KEY) {
        for (key, value) in text_values {
            if values.get(&key).is_none_or(Value::is_null) {
                values.insert(key, value);
            }
        }
    }
    Ok(values)
}

fn read_optional_object(path: &Path) -> Result<JsonObject> {
    Ok(read_optional_json(path)?.unwrap_or_default())
}

/// Returns the text of `token`, which is either a string or an object with a `content` field.
fn get_token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}
