//! Parses the JSON configuration of a sentence-transformers model. An unsupported setting is an error.

use std::path::Path;

use lowbit_formats::files::{CONFIG_FILE, read_json, read_optional_json};
use lowbit_formats::{ConfigReader, Error, Result};
use serde_json::{Map, Value};

pub const MODULES_FILE: &str = "modules.json";
const TRANSFORMER_CONFIG_FILE: &str = "sentence_bert_config.json";
const PIPELINE_CONFIG_FILE: &str = "config_sentence_transformers.json";
const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const POOLING_DIRECTORY: &str = "1_Pooling";

/// The boolean keys `pooling_mode_{suffix}` of older files, as pairs of the suffix and the equivalent `pooling_mode`.
const LEGACY_POOLING_FLAGS: [(&str, &str); 6] = [
    ("cls_token", "cls"),
    ("max_tokens", "max"),
    ("mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("weightedmean_tokens", "weightedmean"),
    ("lasttoken", "lasttoken"),
];
/// The number of MPNet's relative position buckets. Half of them are for keys after the query.
pub const RELATIVE_BUCKET_COUNT: usize = 32;
/// The tokenizer adds one special token before a text and one after it.
pub const SPECIAL_TOKEN_COUNT: usize = 2;
const MIN_SEQUENCE_LENGTH: usize = SPECIAL_TOKEN_COUNT + 1;
const MAX_SEQUENCE_LENGTH: usize = 1 << 14;
const MAX_LAYER_COUNT: usize = 4096;
const DEFAULT_TYPE_VOCAB_SIZE: usize = 2;
const DEFAULT_LAYER_NORM_EPSILON: f64 = 1e-12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    Bert,
    /// MPNet adds a relative position bias to attention, and has no token type embeddings.
    Mpnet,
}

impl Architecture {
    /// The position ID of the first token. MPNet's positions start after its padding index.
    pub fn position_offset(self) -> usize {
        match self {
            Self::Bert => 0,
            Self::Mpnet => 2,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Pooling {
    Cls,
    Max,
    Mean,
}

#[derive(Clone)]
pub struct EncoderConfig {
    pub architecture: Architecture,
    pub hidden_size: usize,
    pub layer_count: usize,
    pub head_count: usize,
    pub intermediate_size: usize,
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub layer_norm_epsilon: f32,
    /// Longer texts are truncated to this many tokens, including the special tokens.
    pub max_sequence_length: usize,
    pub lowercases_input: bool,
    pub pooling: Pooling,
    pub normalizes_output: bool,
}

impl EncoderConfig {
    pub fn read(model_directory: &Path) -> Result<Self> {
        let normalizes_output = has_normalize_module(&model_directory.join(MODULES_FILE))?;
        let pooling = read_pooling(&model_directory.join(POOLING_DIRECTORY).join(CONFIG_FILE))?;

        let model_path = model_directory.join(CONFIG_FILE);
        let transformer_path = model_directory.join(TRANSFORMER_CONFIG_FILE);
        let tokenizer_path = model_directory.join(TOKENIZER_CONFIG_FILE);
        let pipeline_path = model_directory.join(PIPELINE_CONFIG_FILE);
        let model = ConfigReader { path: &model_path, values: &read_object_or_empty(&model_path)? };
        let transformer = ConfigReader { path: &transformer_path, values: &read_object_or_empty(&transformer_path)? };
        let tokenizer = ConfigReader { path: &tokenizer_path, values: &read_object_or_empty(&tokenizer_path)? };
        let pipeline = ConfigReader { path: &pipeline_path, values: &read_object_or_empty(&pipeline_path)? };

        let architecture = match &model.require("model_type", ConfigReader::get::<String>)?[..] {
            "bert" => Architecture::Bert,
            "mpnet" => Architecture::Mpnet,
            other => {
                let message = format!("model_type {other:?} is not supported; expected bert or mpnet");
                return Err(model.make_error(message));
            }
        };
        model.require_default("hidden_act", "gelu")?;
        model.require_default("position_embedding_type", "absolute")?;
        model.require_default("is_decoder", false)?;
        model.require_default("relative_attention_num_buckets", RELATIVE_BUCKET_COUNT)?;
        transformer.require_default("transformer_task", "feature-extraction")?;
        transformer.require_default("module_output_name", "token_embeddings")?;
        transformer.require_default("processing_kwargs", Map::new())?;
        tokenizer.require_default("truncation_side", "right")?;
        pipeline.require_default("default_prompt_name", Value::Null)?;
        pipeline.require_default("truncate_dim", Value::Null)?;

        let require_size = |key| model.require(key, ConfigReader::get_size);
        let hidden_size = require_size("hidden_size")?;
        let head_count = require_size("num_attention_heads")?;
        let max_position_embeddings = require_size("max_position_embeddings")?;
        let layer_count = require_size("num_hidden_layers")?;
        if layer_count > MAX_LAYER_COUNT {
            let message = format!("num_hidden_layers must be at most {MAX_LAYER_COUNT}, not {layer_count}");
            return Err(model.make_error(message));
        }
        if !hidden_size.is_multiple_of(head_count) {
            return Err(model.make_error(format!("{head_count} heads do not divide hidden_size {hidden_size}")));
        }

        // It is read as a float, because a tokenizer without a limit stores 1e30.
        let tokenizer_max_length =
            tokenizer.get_positive_float("model_max_length")?.map_or(usize::MAX, |length| length as usize);
        let max_sequence_length = transformer
            .get_size("max_seq_length")?
            .unwrap_or(tokenizer_max_length)
            .min(max_position_embeddings.saturating_sub(architecture.position_offset()));
        if !(MIN_SEQUENCE_LENGTH..=MAX_SEQUENCE_LENGTH).contains(&max_sequence_length) {
            return Err(model.make_error(format!(
                "the maximum sequence length must be from {MIN_SEQUENCE_LENGTH} to {MAX_SEQUENCE_LENGTH} tokens, not \
                 {max_sequence_length}"
            )));
        }

        Ok(Self {
            architecture,
            hidden_size,
            layer_count,
            head_count,
            intermediate_size: require_size("intermediate_size")?,
            vocab_size: require_size("vocab_size")?,
            max_position_embeddings,
            type_vocab_size: model.get_size("type_vocab_size")?.unwrap_or(DEFAULT_TYPE_VOCAB_SIZE),
            layer_norm_epsilon: model.get_positive_float("layer_norm_eps")?.unwrap_or(DEFAULT_LAYER_NORM_EPSILON)
                as f32,
            max_sequence_length,
            lowercases_input: transformer.get_flag("do_lower_case")?,
            pooling,
            normalizes_output,
        })
    }
}

/// Reads a JSON object. A missing file gives an empty one.
fn read_object_or_empty(path: &Path) -> Result<Map<String, Value>> {
    Ok(read_optional_json(path)?.unwrap_or_default())
}

/// Validates `modules.json`, and returns whether it ends with a `Normalize` module.
fn has_normalize_module(path: &Path) -> Result<bool> {
    let modules: Vec<Value> = read_optional_json(path)?
        .ok_or_else(|| Error::file(path, "no such file, so this is not a sentence-transformers model"))?;

    // A module's type is a qualified Python class name.
    let qualified_names = modules.iter().map(|module| module["type"].as_str().unwrap_or_default());
    let class_names = Vec::from_iter(qualified_names.filter_map(|name| name.rsplit('.').next()));
    let has_normalize = match class_names[..] {
        ["Transformer", "Pooling"] => false,
        ["Transformer", "Pooling", "Normalize"] => true,
        _ => {
            let names = class_names.join(", ");
            let message = format!("the modules are {names}; lowbit supports Transformer, Pooling and Normalize");
            return Err(Error::file(path, message));
        }
    };

    let get_module_path = |index: usize| modules[index]["path"].as_str().unwrap_or_default();
    if !get_module_path(0).is_empty() || get_module_path(1) != POOLING_DIRECTORY {
        let message =
            format!("the Transformer module must be in the model directory, and Pooling in {POOLING_DIRECTORY}");
        return Err(Error::file(path, message));
    }
    Ok(has_normalize)
}

fn read_pooling(path: &Path) -> Result<Pooling> {
    let config = ConfigReader { path, values: &read_json(path)? };
    let is_flag_set = |suffix: &str| config.values.get(&format!("pooling_mode_{suffix}")) == Some(&Value::Bool(true));
    let legacy_modes = LEGACY_POOLING_FLAGS.iter().filter(|(suffix, _)| is_flag_set(suffix)).map(|(_, mode)| *mode);
    let legacy_mode = Vec::from_iter(legacy_modes).join(" and ");

    match &config.get("pooling_mode")?.unwrap_or(legacy_mode)[..] {
        "cls" => Ok(Pooling::Cls),
        "max" => Ok(Pooling::Max),
        "mean" | "" => Ok(Pooling::Mean),
        other => Err(config.make_error(format!("pooling mode {other} is not supported"))),
    }
}
