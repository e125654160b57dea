//! The parts of Hugging Face's `tokenizer.json` that GGUF conversion reads and writes.

use serde::Deserialize;
use serde_json::Value;

/// GGUF metadata entries, whose keys omit the prefix `tokenizer.ggml.`.
pub type MetadataEntries = Vec<(&'static str, Value)>;

/// A `tokenizer.json` built from GGUF metadata, before its vocabulary and post-processor are added.
pub struct TokenizerPipeline {
    pub json: Value,
    /// The value of `add_bos_token` when the metadata does not set it.
    pub adds_bos_by_default: bool,
}

/// The fields of a `tokenizer.json` that determine token IDs.
#[derive(Deserialize)]
pub struct TokenizerJson {
    #[serde(default)]
    pub added_tokens: Vec<AddedTokenJson>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    pub model: Value,
}

#[derive(Deserialize)]
pub struct AddedTokenJson {
    pub id: usize,
    pub content: String,
    #[serde(default)]
    pub special: bool,
}

impl TokenizerJson {
    /// Returns the BPE merges in rank order. Each is stored as two strings, or as one string with a space between.
    pub fn get_merges(&self) -> impl Iterator<Item = (&str, &str)> {
        self.model["merges"].as_array().into_iter().flatten().filter_map(|merge| match merge.as_str() {
            Some(joined) => joined.split_once(' '),
            None => merge[0].as_str().zip(merge[1].as_str()),
        })
    }

    pub fn has_byte_fallback(&self) -> bool {
        self.model["byte_fallback"] == true
    }

    pub fn get_normalizer_steps(&self) -> Vec<&Value> {
        flatten_steps(&self.normalizer, "normalizers")
    }

    pub fn get_pre_tokenizer_steps(&self) -> Vec<&Value> {
        flatten_steps(&self.pre_tokenizer, "pretokenizers")
    }
}

/// Lists the steps of `component` in order, expanding each `Sequence`, whose children are under `sequence_key`.
fn flatten_steps<'a>(component: &'a Value, sequence_key: &str) -> Vec<&'a Value> {
    match component[sequence_key].as_array() {
        Some(steps) => steps.iter().flat_map(|step| flatten_steps(step, sequence_key)).collect(),
        None if component.is_null() => Vec::new(),
        None => vec![component],
    }
}
