//! Applies the options of `tokenizer_config.json` that override the pipeline of `tokenizer.json` in transformers.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use lowbit_formats::files::{CONFIG_FILE, read_text};
use lowbit_formats::{InFile, Result};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{JsonObject, TOKENIZER_FILE, TokenizerConfig, read_optional_object};
use crate::vocabulary_file::{convert_vocabulary_file, find_tokenizer_file};

/// The classes that use `tokenizer.json` as it is, without the suffix `Fast`.
const GENERIC_CLASSES: [&str; 2] = ["PreTrainedTokenizer", "TokenizersBackend"];
/// The families for which `AutoTokenizer` uses a generic class, whatever `tokenizer_class` is.
const GENERIC_MODEL_TYPES: [&str; 4] = ["granite", "granitemoe", "mistral", "mixtral"];

/// The keys of `tokenizer_config.json` that set a field of a `BertNormalizer`, each with that field.
const BERT_NORMALIZER_KEYS: [(&str, &str); 3] = [
    ("do_lower_case", "lowercase"),
    ("strip_accents", "strip_accents"),
    ("tokenize_chinese_chars", "handle_chinese_chars"),
];

/// transformers applies `fix_mistral_regex` only to a vocabulary that is larger than this.
const MISTRAL_REGEX_MIN_VOCAB_SIZE: usize = 100_000;
/// The split pattern of Mistral's Tekken tokenizer.
const MISTRAL_REGEX: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// The members of `tokenizer.json` that the configuration files can change.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
struct Pipeline {
    added_tokens: Vec<JsonObject>,
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
}

impl TokenizerConfig {
    /// Returns the path of the file that defines the tokenizer, or of `tokenizer.json` if there is none.
    pub fn get_tokenizer_path(&self) -> PathBuf {
        find_tokenizer_file(&self.model_directory).unwrap_or_else(|| self.model_directory.join(TOKENIZER_FILE))
    }

    /// Returns the contents of `tokenizer.json`, with the changes that the configuration files make to it.
    pub fn read_tokenizer_json(&self) -> Result<String> {
        let path = self.get_tokenizer_path();
        let text =
            if path.ends_with(TOKENIZER_FILE) { read_text(&path)? } else { convert_vocabulary_file(&path, self)? };
        let original: Pipeline = serde_json::from_str(&text).in_file(&path)?;
        let model_config = Value::Object(read_optional_object(&self.model_directory.join(CONFIG_FILE))?);

        let mut pipeline = original.clone();
        self.merge_added_tokens(&mut pipeline.added_tokens)?;
        self.apply_class_options(&mut pipeline, &model_config)?;
        if self.requests_mistral_regex(&model_config)?
            && count_tokens(&text).in_file(&path)? > MISTRAL_REGEX_MIN_VOCAB_SIZE
            && let Some(first_step) = pipeline.pre_tokenizer.pointer_mut("/pretokenizers/0")
        {
            *first_step =
                json!({"type": "Split", "pattern": {"Regex": MISTRAL_REGEX}, "behavior": "Isolated", "invert": false});
        }

        if pipeline == original { Ok(text) } else { replace_pipeline(&text, &pipeline).in_file(&path) }
    }

    fn apply_class_options(&self, pipeline: &mut Pipeline, model_config: &Value) -> Result<()> {
        let reader = self.get_reader();
        let Some(class_name) = reader.get::<String>("tokenizer_class")? else { return Ok(()) };
        let class_name = class_name.trim_end_matches("Fast");
        let is_generic_family = GENERIC_MODEL_TYPES.iter().any(|&model_type| model_config["model_type"] == model_type);
        if is_generic_family || GENERIC_CLASSES.contains(&class_name) {
            return Ok(());
        }

        let adds_prefix_space = reader.get::<bool>("add_prefix_space")?;
        if class_name == "LlamaTokenizer" {
            // DeepSeek's byte-level tokenizers name this class too, and `AutoTokenizer` uses a generic one for them.
            if list_steps(&mut pipeline.decoder, "decoders").iter().any(|step| step["type"] == "ByteFallback") {
                use_llama_pipeline(pipeline, adds_prefix_space.unwrap_or(true), reader.get_flag("legacy")?);
            }
        } else if let Some(adds_prefix_space) = adds_prefix_space {
            set_prefix_space(pipeline, adds_prefix_space);
        }

        if pipeline.normalizer["type"] == "BertNormalizer" {
            for (key, field) in BERT_NORMALIZER_KEYS {
                if let Some(is_enabled) = reader.get::<bool>(key)? {
                    pipeline.normalizer[field] = is_enabled.into();
                }
            }
        }
        Ok(())
    }

    /// transformers assumes that a model saved by version 5 or later already has the right pattern.
    fn requests_mistral_regex(&self, model_config: &Value) -> Result<bool> {
        let version = model_config["transformers_version"].as_str();
        let major_version = version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        let is_affected = model_config["model_type"] == "mistral" && major_version.is_none_or(|major| major < 5);
        Ok(is_affected && self.get_reader().get_flag("fix_mistral_regex")?)
    }
}

/// Replaces the pipeline with that of `LlamaTokenizer`. With `is_legacy`, the prefix also follows each special token.
fn use_llama_pipeline(pipeline: &mut Pipeline, adds_prefix_space: bool, is_legacy: bool) {
    let prepend_scheme = match (adds_prefix_space, is_legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if adds_prefix_space {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }

    pipeline.normalizer = Value::Null;
    pipeline.pre_tokenizer =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false});
    pipeline.decoder = json!({"type": "Sequence", "decoders": decoders});
}

fn set_prefix_space(pipeline: &mut Pipeline, adds_prefix_space: bool) {
    for step in list_steps(&mut pipeline.pre_tokenizer, "pretokenizers") {
        if step["type"] == "ByteLevel" {
            step["add_prefix_space"] = adds_prefix_space.into();
        } else if step["type"] == "Metaspace" && !adds_prefix_space {
            step["prepend_scheme"] = "never".into();
        }
    }
}

/// Returns the children of `component` under `sequence_key` if it is a `Sequence`, and otherwise `component` itself.
fn list_steps<'a>(component: &'a mut Value, sequence_key: &str) -> &'a mut [Value] {
    if component[sequence_key].is_array() {
        component[sequence_key].as_array_mut().expect("the member is an array")
    } else {
        std::slice::from_mut(component)
    }
}

/// Counts the tokens in the vocabulary of a BPE `tokenizer.json`.
fn count_tokens(text: &str) -> serde_json::Result<usize> {
    #[derive(Deserialize)]
    struct File {
        model: Model,
    }
    #[derive(Deserialize)]
    struct Model {
        vocab: HashMap<String, IgnoredAny>,
    }
    Ok(serde_json::from_str::<File>(text)?.model.vocab.len())
}

/// Writes `pipeline` into the `tokenizer.json` in `text`. The vocabulary, which is most of it, is copied unparsed.
fn replace_pipeline(text: &str, pipeline: &Pipeline) -> serde_json::Result<String> {
    let pipeline_text = serde_json::to_string(pipeline)?;
    let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
    members.append(&mut serde_json::from_str(&pipeline_text)?);
    serde_json::to_string(&members)
}
