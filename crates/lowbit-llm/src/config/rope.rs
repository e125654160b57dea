//! Reads RoPE parameters from `rope_parameters` or the older `rope_scaling`, and computes the scaled frequencies.

use std::f64::consts::TAU;
use std::sync::Arc;

use lowbit_formats::{ConfigReader, Error, Result};
use serde_json::{Map, Value};

use super::decoder_config::Defaults;
use super::rope_keys::read_rope_parameters;
use crate::spec::{Rope, RopeSource};

pub const ORIGINAL_CONTEXT_KEY: &str = "original_max_position_embeddings";
pub const PARTIAL_ROTARY_KEY: &str = "partial_rotary_factor";
pub const MROPE_KEY: &str = "mrope_section";
pub const LONGROPE_TYPE: &str = "longrope";
pub const PROPORTIONAL_TYPE: &str = "proportional";

/// Multimodal RoPE equals ordinary RoPE for text, whose three position axes are equal. transformers ignores a nested
/// `max_position_embeddings`.
const COMMON_KEYS: [&str; 8] = [
    "rope_type",
    "type",
    "rope_theta",
    PARTIAL_ROTARY_KEY,
    ORIGINAL_CONTEXT_KEY,
    "max_position_embeddings",
    MROPE_KEY,
    "mrope_interleaved",
];
const LONGROPE_KEYS: [&str; 4] = ["factor", "attention_factor", "short_factor", "long_factor"];
const LINEAR_KEYS: [&str; 1] = ["factor"];
const LLAMA3_KEYS: [&str; 3] = ["factor", "low_freq_factor", "high_freq_factor"];
/// transformers, vLLM and llama.cpp all accept and ignore `finetuned` and `attn_factor`.
const YARN_KEYS: [&str; 9] = [
    "factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "finetuned",
    "attn_factor",
];

const DEFAULT_BETA_FAST: f64 = 32.0;
const DEFAULT_BETA_SLOW: f64 = 1.0;

/// The RoPE parameters of one layer type.
#[derive(Clone)]
pub struct RopeConfig<'a> {
    /// The whole config.
    model_reader: ConfigReader<'a>,
    /// The contents of `rope_parameters` or `rope_scaling` for this layer type.
    pub parameters: Map<String, Value>,
    pub rope_type: String,
    pub theta: f64,
    /// The context length before scaling.
    pub original_context_length: usize,
    /// The fraction of a head's channels that are rotated.
    rotary_fraction: f64,
    max_position_embeddings: usize,
}

impl<'a> RopeConfig<'a> {
    pub fn read(
        model_reader: ConfigReader<'a>,
        layer_type: &str,
        defaults: &Defaults,
        max_position_embeddings: usize,
    ) -> Result<Self> {
        let mut parameters = read_rope_parameters(&model_reader)?.unwrap_or_default();
        let is_per_layer_type = parameters.values().any(Value::is_object);
        if is_per_layer_type {
            parameters = ConfigReader { values: &parameters, ..model_reader }.require(layer_type, ConfigReader::get)?;
        }
        let reader = ConfigReader { values: &parameters, ..model_reader };

        let rope_type = read_rope_type(&reader)?;
        let type_keys: &[&str] = match rope_type.as_str() {
            "default" => &[],
            "linear" | PROPORTIONAL_TYPE => &LINEAR_KEYS,
            LONGROPE_TYPE => &LONGROPE_KEYS,
            "llama3" => &LLAMA3_KEYS,
            "yarn" => &YARN_KEYS,
            _ => {
                return Err(make_rope_type_error(&reader, &rope_type));
            }
        };
        let is_known = |key: &str| COMMON_KEYS.contains(&key) || type_keys.contains(&key);
        if let Some(key) = parameters.keys().find(|key| !is_known(key)) {
            return Err(reader.make_error(format!("{key} is not supported with rope_type {rope_type:?}")));
        }

        let get_inherited =
            |key| -> Result<_> { Ok(reader.get_positive_float(key)?.or(model_reader.get_positive_float(key)?)) };
        let theta = get_inherited("rope_theta")?;
        let rotary_fraction = get_inherited(PARTIAL_ROTARY_KEY)?.unwrap_or(defaults.partial_rotary_factor);
        if rotary_fraction > 1.0 {
            return Err(reader.make_error(format!("{PARTIAL_ROTARY_KEY} must be at most 1, not {rotary_fraction}")));
        }
        let original_length = model_reader.get_size(ORIGINAL_CONTEXT_KEY)?.or(reader.get_size(ORIGINAL_CONTEXT_KEY)?);
        Ok(Self {
            model_reader,
            parameters,
            rope_type,
            theta: theta.unwrap_or(defaults.rope_theta),
            original_context_length: original_length.unwrap_or(max_position_embeddings),
            rotary_fraction,
            max_position_embeddings,
        })
    }

    /// Reads a positive number that `parameters` must have.
    pub fn require_factor(&self, key: &str) -> Result<f64> {
        self.get_reader().require(key, ConfigReader::get_positive_float)
    }

    /// Computes the RoPE for heads with `head_dim` channels.
    pub fn build_rope(&self, head_dim: usize) -> Result<Rope> {
        // Proportional RoPE pairs the channels of the whole head, and gives the unrotated pairs a frequency of zero.
        let rotated_channel_count = (head_dim as f64 * self.rotary_fraction) as usize;
        let rotary_dim = if self.rope_type == PROPORTIONAL_TYPE { head_dim } else { rotated_channel_count };
        if rotary_dim == 0 || !rotary_dim.is_multiple_of(2) {
            return Err(self.model_reader.make_error(format!(
                "{PARTIAL_ROTARY_KEY} {} rotates {rotary_dim} of {head_dim} channels; expected a positive even count",
                self.rotary_fraction
            )));
        }

        let compute_frequency = |pair_index| self.theta.powf(-2.0 * pair_index as f64 / rotary_dim as f64);
        let mut rope = Rope {
            frequencies: (0..rotary_dim / 2).map(compute_frequency).collect(),
            attention_factor: 1.0,
            mla_softmax_scale: 1.0,
            max_context_length: self.max_position_embeddings,
            block_size: 1,
            source: Arc::new(RopeSource {
                rope_type: self.rope_type.clone(),
                theta: self.theta,
                original_context_length: self.original_context_length,
                parameters: self.parameters.clone(),
            }),
        };
        match self.rope_type.as_str() {
            "linear" => interpolate_frequencies(&mut rope, self.require_factor("factor")?, |_, _| 1.0),
            "llama3" => self.apply_llama3_scaling(&mut rope)?,
            "yarn" => self.apply_yarn_scaling(&mut rope)?,
            LONGROPE_TYPE => self.apply_longrope_scaling(&mut rope)?,
            PROPORTIONAL_TYPE => {
                Arc::make_mut(&mut rope.frequencies)[rotated_channel_count / 2..].fill(0.0);
                let factor = self.get_reader().get_positive_float("factor")?.unwrap_or(1.0);
                interpolate_frequencies(&mut rope, factor, |_, _| 1.0);
            }
            _ => {}
        }
        Ok(rope)
    }

    fn get_reader(&self) -> ConfigReader<'_> {
        ConfigReader { values: &self.parameters, ..self.model_reader }
    }

    fn apply_llama3_scaling(&self, rope: &mut Rope) -> Result<()> {
        let low_factor = self.require_factor("low_freq_factor")?;
        let high_factor = self.require_factor("high_freq_factor")?;
        let original_length = self.original_context_length as f64;
        interpolate_frequencies(rope, self.require_factor("factor")?, |_, frequency| {
            1.0 - compute_linear_ramp(original_length * frequency / TAU, low_factor, high_factor)
        });
        Ok(())
    }

    /// LongRoPE divides the frequencies of a whole sequence by `short_factor` while it fits in the original context,
    /// and by `long_factor` once it does not. Cached keys cannot follow that switch, so the context ends before it.
    fn apply_longrope_scaling(&self, rope: &mut Rope) -> Result<()> {
        let reader = self.get_reader();
        let pair_count = rope.frequencies.len();
        let read_divisors = |key: &str| -> Result<Vec<f32>> {
            let divisors: Vec<f32> = reader.require(key, ConfigReader::get)?;
            if divisors.len() != pair_count || divisors.iter().any(|&divisor| divisor <= 0.0) {
                return Err(reader.make_error(format!("{key} must be a list of {pair_count} positive numbers")));
            }
            Ok(divisors)
        };
        let short_divisors = read_divisors("short_factor")?;
        rope.divide_frequencies(&short_divisors);

        let original_length = self.original_context_length;
        if read_divisors("long_factor")? != short_divisors && original_length < rope.max_context_length {
            tracing::warn!("{LONGROPE_TYPE} limits the context to {ORIGINAL_CONTEXT_KEY}, {original_length} tokens");
            rope.max_context_length = original_length;
        }

        let default_factor = self.max_position_embeddings as f64 / original_length as f64;
        let factor = reader.get_positive_float("factor")?.unwrap_or(default_factor);
        let default_attention_factor = (1.0 + factor.max(1.0).log(original_length.max(2) as f64)).sqrt();
        rope.attention_factor = reader.get_positive_float("attention_factor")?.unwrap_or(default_attention_factor);
        Ok(())
    }

    fn apply_yarn_scaling(&self, rope: &mut Rope) -> Result<()> {
        let reader = self.get_reader();
        let get_nonzero = |key| reader.get::<f64>(key).map(|value| value.filter(|&value| value != 0.0));
        let original_length = self.original_context_length as f64;
        let default_factor = self.max_position_embeddings as f64 / original_length;
        let factor = reader.get_positive_float("factor")?.unwrap_or(default_factor);

        // The correction range is bounded by the pairs that complete `beta_fast` and `beta_slow` full rotations over
        // the original context.
        let pair_count = rope.frequencies.len() as f64;
        let compute_pair_index =
            |rotation_count: f64| pair_count * (original_length / (rotation_count * TAU)).ln() / self.theta.ln();
        let mut low_index = compute_pair_index(get_nonzero("beta_fast")?.unwrap_or(DEFAULT_BETA_FAST));
        let mut high_index = compute_pair_index(get_nonzero("beta_slow")?.unwrap_or(DEFAULT_BETA_SLOW));
        if reader.get("truncate")?.unwrap_or(true) {
            low_index = low_index.floor();
            high_index = high_index.ceil();
        }
        interpolate_frequencies(rope, factor, |pair_index, _| {
            compute_linear_ramp(pair_index as f64, low_index.max(0.0), high_index.min(2.0 * pair_count - 1.0))
        });

        let compute_mscale = |coefficient: f64| 1.0 + 0.1 * coefficient * factor.max(1.0).ln();
        let mscale_all_dim = get_nonzero("mscale_all_dim")?;
        let default_attention_factor = match get_nonzero("mscale")?.zip(mscale_all_dim) {
            Some((mscale, mscale_all_dim)) => compute_mscale(mscale) / compute_mscale(mscale_all_dim),
            None => compute_mscale(1.0),
        };
        rope.attention_factor = reader.get_positive_float("attention_factor")?.unwrap_or(default_attention_factor);
        rope.mla_softmax_scale = mscale_all_dim.map_or(1.0, |coefficient| compute_mscale(coefficient).powi(2));
        // Model cards tell users to add YaRN without raising `max_position_embeddings`.
        rope.max_context_length = rope.max_context_length.max((original_length * factor) as usize);
        Ok(())
    }
}

/// Reads the type of one set of RoPE parameters.
pub fn read_rope_type(reader: &ConfigReader) -> Result<String> {
    Ok(reader.get::<String>("rope_type")?.or(reader.get("type")?).unwrap_or("default".into()))
}

pub fn make_rope_type_error(reader: &ConfigReader, rope_type: &str) -> Error {
    reader.make_error(format!(
        "rope_type {rope_type:?} is not supported; default, linear, llama3, yarn and {PROPORTIONAL_TYPE} are"
    ))
}

/// Interpolates each frequency between itself (weight 0) and itself divided by `factor` (weight 1).
/// `compute_weight` takes the pair index and the frequency.
fn interpolate_frequencies(rope: &mut Rope, factor: f64, compute_weight: impl Fn(usize, f64) -> f64) {
    for (pair_index, frequency) in Arc::make_mut(&mut rope.frequencies).iter_mut().enumerate() {
        let weight = compute_weight(pair_index, *frequency);
        *frequency *= 1.0 - weight + weight / factor;
    }
}

/// Returns 0 up to `low` and 1 from `high`, and is linear in between.
fn compute_linear_ramp(value: f64, low: f64, high: f64) -> f64 {
    // transformers substitutes this for an empty range.
    const MIN_RANGE: f64 = 0.001;
    let range = if high == low { MIN_RANGE } else { high - low };
    ((value - low) / range).clamp(0.0, 1.0)
}
