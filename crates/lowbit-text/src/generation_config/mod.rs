//! The generation settings that a model's publisher chose: sampling defaults, and rules for every request.

mod gguf;
mod keys;
mod rules;

use std::path::Path;

use lowbit_formats::files::{CONFIG_FILE, read_optional_json};
use lowbit_formats::{ConfigReader, InFile, Result};
use serde_json::{Map, Value};

use crate::config::{GENERATION_CONFIG_FILE, read_text_settings};
use crate::sampling::SamplingParams;
pub(crate) use keys::GENERATION_KEYS;
pub(crate) use rules::GenerationRules;

/// The `top_k` that transformers uses when `do_sample` is true and `top_k` is not set.
const TRANSFORMERS_DEFAULT_TOP_K: usize = 50;

/// A model's generation settings. Reading them fails if they enable a feature that lowbit does not implement.
#[derive(Clone, Debug, PartialEq)]
pub struct GenerationConfig {
    /// The values of the sampling parameters that a request does not set.
    pub sampling: SamplingParams,
    pub(crate) rules: GenerationRules,
}

impl GenerationConfig {
    /// Reads `generation_config.json` in `model_directory`. As in transformers, `config.json` is read instead if that
    /// file does not exist.
    pub fn from_model_directory(model_directory: &Path) -> Result<Self> {
        let path = model_directory.join(GENERATION_CONFIG_FILE);
        if let Some(values) = read_optional_json(&path)? {
            GENERATION_KEYS.log_unknown_keys(ConfigReader { path: &path, values: &values });
            return Self::from_values(&path, values);
        }

        let path = model_directory.join(CONFIG_FILE);
        Self::from_values(&path, read_text_settings(&path)?)
    }

    fn from_values(path: &Path, mut values: Map<String, Value>) -> Result<Self> {
        // transformers ignores `penalty_alpha` when it samples.
        if values.get("do_sample") == Some(&Value::Bool(true)) {
            values.shift_remove("penalty_alpha");
        }
        GENERATION_KEYS.reject_unsupported_keys(ConfigReader { path, values: &values })?;

        let reader = ConfigReader { path, values: &GENERATION_KEYS.select_applied_entries(&values) };
        Ok(Self { sampling: read_sampling_defaults(reader)?, rules: GenerationRules::read(reader)? })
    }
}

fn read_sampling_defaults(reader: ConfigReader) -> Result<SamplingParams> {
    let do_sample = reader.get::<bool>("do_sample")?;
    let temperature = reader.get("temperature")?;
    let default_top_k = if do_sample == Some(true) { TRANSFORMERS_DEFAULT_TOP_K } else { 0 };

    let neutral = SamplingParams::default();
    let mut params = SamplingParams {
        top_h: reader.get("top_h")?,
        top_k: reader.get("top_k")?.map_or(default_top_k, SamplingParams::convert_top_k),
        top_p: reader.get("top_p")?.unwrap_or(neutral.top_p),
        min_p: reader.get("min_p")?.unwrap_or(neutral.min_p),
        typical_p: reader.get("typical_p")?.unwrap_or(neutral.typical_p),
        epsilon_cutoff: reader.get("epsilon_cutoff")?.unwrap_or(neutral.epsilon_cutoff),
        eta_cutoff: reader.get("eta_cutoff")?.unwrap_or(neutral.eta_cutoff),
        repetition_penalty: reader.get("repetition_penalty")?.unwrap_or(neutral.repetition_penalty),
        presence_penalty: reader.get("presence_penalty")?.unwrap_or(neutral.presence_penalty),
        frequency_penalty: reader.get("frequency_penalty")?.unwrap_or(neutral.frequency_penalty),
        ..neutral
    };

    // vLLM does not read `do_sample`, so publishers who test with it set a temperature or a filter and omit that key.
    if do_sample.unwrap_or(temperature.is_some() || params.has_filter()) {
        params.temperature = temperature.unwrap_or(1.0);
    }
    params.validate().in_file(reader.path)?;
    Ok(params)
}
