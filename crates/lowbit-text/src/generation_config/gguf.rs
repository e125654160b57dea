//! Converts generation settings to and from GGUF metadata.

use std::path::Path;

use lowbit_formats::gguf::Gguf;
use lowbit_formats::{ConfigReader, Error, InFile, Result};
use serde_json::{Map, Value, json};

use super::keys::GGUF_SAMPLING_KEYS;
use super::rules::find_first_key;
use super::{GenerationConfig, GenerationRules, TRANSFORMERS_DEFAULT_TOP_K};
use crate::sampling::SamplingParams;

const SAMPLING_PREFIX: &str = "general.sampling.";
const SUPPRESS_TOKENS_KEY: &str = "tokenizer.ggml.suppress_tokens";

/// The defaults of `common_params_sampling` in llama.cpp.
const LLAMA_CPP_DEFAULTS: SamplingParams = SamplingParams {
    temperature: 0.8,
    top_k: 40,
    top_p: 0.95,
    min_p: 0.05,
    applies_temperature_last: true,
    ..SamplingParams::GREEDY
};
/// Converters copy the keys of `generation_config.json` except `do_sample`, so absent ones have transformers' defaults.
const TRANSFORMERS_DEFAULTS: SamplingParams =
    SamplingParams { temperature: 1.0, top_k: TRANSFORMERS_DEFAULT_TOP_K, ..SamplingParams::GREEDY };

impl GenerationConfig {
    /// Reads the settings of a GGUF file. One that sets no temperature or filter is sampled as llama.cpp samples it.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let entries = gguf.metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(SAMPLING_PREFIX)?, value)));
        let values = entries.map(|(name, value)| (name.into(), value.clone())).collect();
        let reader = ConfigReader { path: &gguf.path, values: &values };
        GGUF_SAMPLING_KEYS.log_unknown_keys(reader);
        GGUF_SAMPLING_KEYS.reject_unsupported_keys(reader)?;

        let has_publisher_values = ["temp", "top_k", "top_p", "min_p"].iter().any(|name| values.contains_key(*name));
        let defaults = if has_publisher_values { TRANSFORMERS_DEFAULTS } else { LLAMA_CPP_DEFAULTS };
        let sampling = SamplingParams {
            temperature: reader.get("temp")?.unwrap_or(defaults.temperature),
            top_k: reader.get("top_k")?.map_or(defaults.top_k, SamplingParams::convert_top_k),
            top_p: reader.get("top_p")?.unwrap_or(defaults.top_p),
            min_p: reader.get("min_p")?.unwrap_or(defaults.min_p),
            repetition_penalty: reader.get("penalty_repeat")?.unwrap_or(defaults.repetition_penalty),
            penalty_window: reader.get("penalty_last_n")?.and_then(SamplingParams::convert_penalty_window),
            ..defaults
        };
        sampling.validate().in_file(&gguf.path)?;

        // llama.cpp skips a negative ID.
        let suppressed_ids = gguf.get::<Vec<i64>>(SUPPRESS_TOKENS_KEY)?.unwrap_or_default();
        let suppress_tokens = suppressed_ids.into_iter().flat_map(u32::try_from).collect();
        Ok(Self { sampling, rules: GenerationRules { suppress_tokens, ..GenerationRules::default() } })
    }

    /// Builds the GGUF metadata for the settings of the model in `model_directory`.
    ///
    /// A setting that GGUF cannot store is an error, except for `max_length` and `max_new_tokens`.
    pub fn build_gguf_metadata(model_directory: &Path) -> Result<Map<String, Value>> {
        let Self { sampling, rules } = Self::from_model_directory(model_directory)?;
        let sampling_key = find_first_key([
            ("top_h", sampling.top_h.is_some()),
            ("typical_p", sampling.typical_p != 1.0),
            ("epsilon_cutoff", sampling.epsilon_cutoff != 0.0),
            ("eta_cutoff", sampling.eta_cutoff != 0.0),
            ("presence_penalty", sampling.presence_penalty != 0.0),
            ("frequency_penalty", sampling.frequency_penalty != 0.0),
        ]);
        if let Some(key) = sampling_key.or(rules.find_key_without_gguf_equivalent()) {
            let message = format!("GGUF cannot store the generation setting {key}; remove it to export the model");
            return Err(Error::file(model_directory, message));
        }

        // Greedy decoding is written explicitly, because a file without these keys is sampled.
        let mut entries = vec![
            ("temp", json!(sampling.temperature)),
            ("top_k", json!(sampling.top_k)),
            ("top_p", json!(sampling.top_p)),
            ("min_p", json!(sampling.min_p)),
        ];
        if sampling.repetition_penalty != 1.0 {
            entries.push(("penalty_repeat", json!(sampling.repetition_penalty)));
        }
        let mut metadata =
            Map::from_iter(entries.into_iter().map(|(name, value)| (format!("{SAMPLING_PREFIX}{name}"), value)));
        if !rules.suppress_tokens.is_empty() {
            metadata.insert(SUPPRESS_TOKENS_KEY.into(), json!(rules.suppress_tokens));
        }
        Ok(metadata)
    }
}
