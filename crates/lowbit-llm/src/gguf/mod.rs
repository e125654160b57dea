//! Translates GGUF metadata to the keys of a `config.json`, so that one code path reads both.
//!
//! A key that could change the results and is not implemented is rejected by name. If a key that all architectures
//! share has an unusual value, such as one for each layer, it is rejected unless the architecture reads it itself.

mod common;
mod mla;
mod moe;
mod recurrent;

use std::fmt::Display;

use lowbit_formats::gguf::Gguf;
use lowbit_formats::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::spec::{ModelSpec, TensorTable};
pub use common::{LAYER_NORM_EPSILON_KEY, RMS_EPSILON_KEY};
pub use mla::YARN_LOG_MULTIPLIER_SCALE;
pub use moe::SIGMOID_GATING;

/// Reads the float tensor with a name. It returns `None` if there is none, or if only the header is available.
pub type TensorReader<'a> = &'a dyn Fn(&str) -> Result<Option<Vec<f32>>>;

/// Changes a spec in a way that has no key in `config.json`.
pub type SpecAdjustment = fn(&mut ModelSpec);

/// The names of one setting in GGUF metadata and in `config.json`.
pub struct KeyNames {
    pub gguf_key: &'static str,
    pub config_key: &'static str,
}

/// The multipliers on embeddings, residual updates, attention scores and logits.
pub const MULTIPLIER_KEYS: [KeyNames; 4] = [
    KeyNames { gguf_key: "embedding_scale", config_key: "embedding_multiplier" },
    KeyNames { gguf_key: "residual_scale", config_key: "residual_multiplier" },
    KeyNames { gguf_key: "attention.scale", config_key: "attention_multiplier" },
    KeyNames { gguf_key: "logit_scale", config_key: "logits_scaling" },
];

/// Builds a config from GGUF metadata. Its methods take GGUF keys without the architecture prefix.
pub struct MetadataTranslator<'a> {
    gguf: &'a Gguf,
    read_tensor: TensorReader<'a>,
    architecture: &'a str,
    /// Every key that has been read, with its prefix.
    consumed_keys: Vec<String>,
    /// The keys that are an error unless the architecture reads them, each with a description of its usual value.
    unusual_keys: Vec<UnusualKey>,
    config: Map<String, Value>,
    /// The number of decoder layers, which excludes the blocks for multi-token prediction.
    layer_count: usize,
    head_dim: usize,
    /// The function that is applied to the spec that the config describes.
    pub adjust_spec: Option<SpecAdjustment>,
}

struct UnusualKey {
    key: &'static str,
    expected: String,
}

impl<'a> MetadataTranslator<'a> {
    /// Translates the keys that all architectures share. `tensors` names the tensors that imply further settings.
    pub fn new(
        gguf: &'a Gguf,
        read_tensor: TensorReader<'a>,
        architecture: &'a str,
        model_type: &str,
        tensors: &TensorTable,
    ) -> Result<Self> {
        let mut translator = Self {
            gguf,
            read_tensor,
            architecture,
            consumed_keys: Vec::new(),
            unusual_keys: Vec::new(),
            config: Map::new(),
            layer_count: 0,
            head_dim: 0,
            adjust_spec: None,
        };
        translator.set_config_value("model_type", model_type);
        translator.translate_common_keys(tensors)?;
        Ok(translator)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// Returns the number of decoder layers, which excludes the blocks for multi-token prediction.
    pub fn layer_count(&self) -> usize {
        self.layer_count
    }

    /// Returns whether any block has the tensor `name`, such as `attn_q.bias`.
    pub fn has_layer_tensor(&self, name: &str) -> bool {
        let suffix = format!(".{name}");
        self.gguf.tensors.iter().any(|tensor| tensor.name.ends_with(&suffix))
    }

    /// Returns the header, for settings that only the tensors' names and shapes show.
    pub fn gguf(&self) -> &'a Gguf {
        self.gguf
    }

    /// Reads a float tensor that holds settings. Returns `None` if there is no such tensor, or if only the header has
    /// been downloaded.
    pub fn read_tensor(&self, name: &str) -> Result<Option<Vec<f32>>> {
        (self.read_tensor)(name)
    }

    /// Sets `partial_rotary_factor` from `rope.dimension_count`. `default_factor` applies if that key is absent.
    pub fn translate_partial_rope(&mut self, default_factor: f64) -> Result<()> {
        // The config's factor is multiplied by `head_dim` and rounded down, so half a channel absorbs rounding errors.
        let head_dim = self.head_dim as f64;
        let factor = match self.read_key::<usize>("rope.dimension_count")? {
            Some(rotary_dim) if rotary_dim == self.head_dim => 1.0,
            Some(rotary_dim) => (rotary_dim as f64 + 0.5) / head_dim,
            None => default_factor,
        };
        self.set_config_value("partial_rotary_factor", factor);
        Ok(())
    }

    /// Returns the keys of the architecture that [`Self::into_config`] would reject, with their prefix.
    pub fn list_rejected_keys(&self) -> Vec<String> {
        let prefix = self.add_prefix("");
        let keys =
            self.gguf.metadata.keys().filter(|key| key.starts_with(&prefix) && !self.consumed_keys.contains(key));
        keys.cloned().chain(self.unusual_keys.iter().map(|unusual| self.add_prefix(unusual.key))).collect()
    }

    /// Returns the config. Any key of the architecture that has not been read is an error.
    pub fn into_config(self) -> Result<Map<String, Value>> {
        if let Some(UnusualKey { key, expected }) = self.unusual_keys.first() {
            return Err(self.make_unsupported_error(key, expected));
        }

        match self.list_rejected_keys().first() {
            Some(key) => {
                Err(self.gguf.make_error(format!("the key {key} is not supported, and could change the results")))
            }
            None => Ok(self.config),
        }
    }

    /// Reads an optional GGUF key.
    pub fn read_key<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let key = self.consume_key(key);
        self.gguf.get(&key)
    }

    /// Reads a required GGUF key.
    pub fn require_key<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        let key = self.consume_key(key);
        self.gguf.require(&key)
    }

    /// Reads an optional key that has one value for all layers, or an array with a value for each. The result has
    /// [`Self::layer_count`] elements.
    pub fn read_layer_values<T: DeserializeOwned + Clone>(&mut self, key: &str) -> Result<Option<Vec<T>>> {
        let layer_count = self.layer_count;
        if !self.is_array(key) {
            return Ok(self.read_key(key)?.map(|value| vec![value; layer_count]));
        }
        let mut values: Vec<T> = self.require_key(key)?;
        if values.len() < layer_count {
            return Err(self.make_unsupported_error(key, format!("a value for each of {layer_count} layers")));
        }
        values.truncate(layer_count);
        Ok(Some(values))
    }

    /// Returns whether each layer has sliding-window attention. `attention.sliding_window_pattern` is either those
    /// flags, or the period in which the last layer has full attention. `default_period` applies if it is absent.
    pub fn read_sliding_layers(&mut self, default_period: usize) -> Result<Vec<bool>> {
        const KEY: &str = "attention.sliding_window_pattern";
        if self.is_array(KEY) {
            return Ok(self.read_layer_values(KEY)?.unwrap_or_default());
        }
        let period = self.read_key(KEY)?.unwrap_or(default_period);
        Ok((1..=self.layer_count).map(|layer_number| !layer_number.is_multiple_of(period)).collect())
    }

    /// Sets `config_key` to a list with one of `type_names` for each layer: the second if the layer's flag is set.
    pub fn set_layer_types(&mut self, config_key: &str, type_names: [&str; 2], flags: &[bool]) {
        self.set_config_value(config_key, Value::from_iter(flags.iter().map(|&flag| type_names[usize::from(flag)])));
    }

    /// Returns the config's `rope_parameters`, which have been translated from the keys that all architectures share.
    pub fn get_rope_parameters_mut(&mut self) -> &mut Value {
        &mut self.config["rope_parameters"]
    }

    /// Reads an optional number, for keys where GGUF writers use 0 to mean unset.
    pub fn read_nonzero_key(&mut self, key: &str) -> Result<Option<f64>> {
        Ok(self.read_key(key)?.filter(|&number| number != 0.0))
    }

    pub fn set_config_value(&mut self, config_key: &str, value: impl Into<Value>) {
        self.config.insert(config_key.into(), value.into());
    }

    /// Copies the required GGUF `key` to `config_key`, and returns its value.
    pub fn copy_key<T: DeserializeOwned + Into<Value> + Copy>(&mut self, key: &str, config_key: &str) -> Result<T> {
        let value: T = self.require_key(key)?;
        self.set_config_value(config_key, value);
        Ok(value)
    }

    /// Copies the GGUF `key` to `config_key`, or sets that to `default` if `key` is absent.
    pub fn copy_optional_key<T: DeserializeOwned + Into<Value>>(
        &mut self,
        key: &str,
        config_key: &str,
        default: T,
    ) -> Result<()> {
        let value = self.read_key(key)?.unwrap_or(default);
        self.set_config_value(config_key, value);
        Ok(())
    }

    /// Rejects `key` unless it is absent or equal to `default`.
    pub fn require_default<T: DeserializeOwned + PartialEq + Display>(&mut self, key: &str, default: T) -> Result<()> {
        match self.read_key::<T>(key)? {
            Some(value) if value != default => Err(self.make_unsupported_error(key, default)),
            _ => Ok(()),
        }
    }

    /// Like [`Self::require_default`], but another value is accepted if the architecture reads `key` itself.
    fn expect_default<T: DeserializeOwned + PartialEq + Display>(
        &mut self,
        key: &'static str,
        default: T,
    ) -> Result<()> {
        if self.is_array(key) || self.read_key::<T>(key)?.is_some_and(|value| value != default) {
            self.unusual_keys.push(UnusualKey { key, expected: default.to_string() });
        }
        Ok(())
    }

    /// Records that `key` has been read, and returns it with its prefix.
    fn consume_key(&mut self, key: &str) -> String {
        self.unusual_keys.retain(|unusual| unusual.key != key);
        self.consumed_keys.push(self.add_prefix(key));
        self.add_prefix(key)
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.gguf.metadata.contains_key(&self.add_prefix(key))
    }

    fn is_array(&self, key: &str) -> bool {
        self.gguf.metadata.get(&self.add_prefix(key)).is_some_and(Value::is_array)
    }

    fn add_prefix(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// Creates an error that reports the value of `key`, and describes the `expected` one.
    pub fn make_unsupported_error(&self, key: &str, expected: impl Display) -> Error {
        let key = self.add_prefix(key);
        let value = self.gguf.metadata.get(&key).unwrap_or(&Value::Null);
        self.gguf.make_error(format!("{key} {value} is not supported; expected {expected}"))
    }
}
