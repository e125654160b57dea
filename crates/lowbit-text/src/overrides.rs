//! Generation parameters as a client sends them, and how they combine with a model's defaults.

use std::collections::BTreeMap;

use lowbit_formats::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::grammar::Grammar;
use crate::options::GenerateOptions;
use crate::sampling::SamplingParams;

/// The parameters that a user set, under their names in OpenAI's API, vLLM, llama.cpp or transformers. Unset
/// sampling parameters use the model's defaults.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "the other fields are documented in `SamplingParams` and `GenerateOptions`")]
pub struct GenerateOverrides {
    pub temperature: Option<f32>,
    /// A value below 1 disables the filter.
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub top_h: Option<f32>,
    pub epsilon_cutoff: Option<f32>,
    pub eta_cutoff: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// The number of latest tokens that the penalties count. A negative value means all of them.
    pub repeat_last_n: Option<i64>,
    /// A signed or unsigned 64-bit seed.
    pub seed: Option<i128>,
    pub max_tokens: Option<usize>,
    pub min_tokens: Option<usize>,
    pub stop: OneOrMany<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub logit_bias: BTreeMap<u32, f32>,
    pub bad_words: Vec<String>,
    pub allowed_token_ids: Option<Vec<u32>>,
    /// A JSON schema that the output must match.
    pub schema: Option<Value>,
}

impl GenerateOverrides {
    /// Parses the JSON object `fields`. A null value is treated as absent, and an unknown key is an error.
    pub fn from_json(mut fields: Map<String, Value>) -> Result<Self> {
        fields.retain(|_, value| !value.is_null());
        serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| Error::Input(error.to_string()))
    }

    /// Returns the options that result from applying these overrides to a model's `defaults`.
    pub fn apply_to_defaults(self, defaults: &SamplingParams) -> GenerateOptions {
        let mut sampling = self.apply_sampling_overrides(defaults);
        // A filter has no effect on greedy decoding, so setting one enables sampling at temperature 1.
        let sets_filter = self.apply_sampling_overrides(&SamplingParams::default()).has_filter();
        if sets_filter && self.temperature.is_none() && defaults.temperature == 0.0 {
            sampling.temperature = 1.0;
        }

        GenerateOptions {
            sampling,
            max_tokens: self.max_tokens,
            stop: self.stop.into(),
            ignore_eos: self.ignore_eos,
            min_tokens: self.min_tokens,
            stop_token_ids: self.stop_token_ids,
            bad_words: self.bad_words,
            allowed_token_ids: self.allowed_token_ids,
            logit_bias: self.logit_bias,
            grammar: self.schema.map(Grammar::Json),
            ..GenerateOptions::default()
        }
    }

    fn apply_sampling_overrides(&self, defaults: &SamplingParams) -> SamplingParams {
        SamplingParams {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_h: self.top_h.or(defaults.top_h),
            top_k: self.top_k.map_or(defaults.top_k, SamplingParams::convert_top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            typical_p: self.typical_p.unwrap_or(defaults.typical_p),
            epsilon_cutoff: self.epsilon_cutoff.unwrap_or(defaults.epsilon_cutoff),
            eta_cutoff: self.eta_cutoff.unwrap_or(defaults.eta_cutoff),
            applies_temperature_last: defaults.applies_temperature_last,
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            penalty_window: self.repeat_last_n.map_or(defaults.penalty_window, SamplingParams::convert_penalty_window),
            seed: self.seed.map(|seed| seed as u64),
        }
    }
}

/// A JSON field that accepts either a single value or an array of values.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a value of the field's type, or an array of such values")]
pub enum OneOrMany<T> {
    /// A single value.
    One(T),
    /// An array of values.
    Many(Vec<T>),
}

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl<T> From<OneOrMany<T>> for Vec<T> {
    fn from(items: OneOrMany<T>) -> Self {
        match items {
            OneOrMany::One(item) => vec![item],
            OneOrMany::Many(items) => items,
        }
    }
}
