//! Reads Gemma 4's attention, whose head sizes differ by layer and whose last layers may share a KV cache.

use std::collections::HashMap;

use lowbit_formats::{ConfigReader, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::{DecoderConfig, FULL_ATTENTION, SLIDING_ATTENTION};
use crate::spec::GqaSpec;

/// The last layer of each period has full attention.
pub const SLIDING_WINDOW_PERIOD: usize = 6;
pub const DEFAULT_SLIDING_ROPE_THETA: f64 = 1e4;
const DEFAULT_GLOBAL_HEAD_DIM: usize = 512;
const DEFAULT_GLOBAL_ROTARY_FRACTION: f64 = 0.25;

/// An element of `per_layer_config`: the settings in which a layer differs from the rest of the config.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerOverrides {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

/// Reads the attention of each layer. `default_window` applies if `sliding_window` is absent.
pub fn read_attention_layers(config: &DecoderConfig, default_window: usize) -> Result<Vec<GqaSpec>> {
    let reader = &config.reader;
    let window = reader.get_size("sliding_window")?.unwrap_or(default_window);
    let is_sliding = |layer_index: usize| !(layer_index + 1).is_multiple_of(SLIDING_WINDOW_PERIOD);
    let mut windows = config.read_layer_windows(Some(window), is_sliding)?;
    // transformers overrides the type of the last layer.
    windows[config.layer_count - 1] = None;

    let has_keys_as_values = reader.get_flag("attention_k_eq_v")?;
    let overrides = read_layer_overrides(reader, &windows, has_keys_as_values)?;
    let mut values = add_default_rope(config);
    let mut layers = Vec::with_capacity(windows.len());
    for (window, overrides) in windows.into_iter().zip(overrides) {
        let sizes = [("head_dim", overrides.head_dim), ("num_key_value_heads", overrides.num_key_value_heads)];
        for (key, size) in sizes {
            match size.map(Value::from).or_else(|| reader.values.get(key).cloned()) {
                Some(value) => values.insert(key.into(), value),
                None => values.remove(key),
            };
        }
        let layer_config = DecoderConfig { reader: ConfigReader { values: &values, ..*reader }, ..*config };
        layers.extend(layer_config.read_gqa_layers_with_bias(&[window])?.into_iter().map(|gqa| GqaSpec {
            softmax_scale: 1.0,
            qk_norm: Some(config.norm),
            value_norm: Some(config.norm.to_unweighted()),
            has_keys_as_values: has_keys_as_values && window.is_none(),
            ..gqa
        }));
    }
    assign_kv_sources(reader, &mut layers)?;
    Ok(layers)
}

/// Returns the overrides of each layer, from `per_layer_config` or else from the older keys for full attention.
fn read_layer_overrides(
    reader: &ConfigReader,
    windows: &[Option<usize>],
    has_keys_as_values: bool,
) -> Result<Vec<LayerOverrides>> {
    const KEY: &str = "per_layer_config";
    if !reader.values.contains_key(KEY) {
        let global = LayerOverrides {
            head_dim: Some(reader.get_size("global_head_dim")?.unwrap_or(DEFAULT_GLOBAL_HEAD_DIM)),
            num_key_value_heads: reader.get_size("num_global_key_value_heads")?.filter(|_| has_keys_as_values),
        };
        let select = |window: &Option<usize>| if window.is_none() { global.clone() } else { LayerOverrides::default() };
        return Ok(windows.iter().map(select).collect());
    }

    let mut layers = vec![LayerOverrides::default(); windows.len()];
    for (index, overrides) in reader.get::<HashMap<String, LayerOverrides>>(KEY)?.unwrap_or_default() {
        let Some(layer) = index.parse().ok().and_then(|index: usize| layers.get_mut(index)) else {
            return Err(reader.make_error(format!("{KEY} has the key {index:?}, which is not the index of a layer")));
        };
        *layer = overrides;
    }
    Ok(layers)
}

/// Returns the config, with transformers' default `rope_parameters` if it has none.
fn add_default_rope(config: &DecoderConfig) -> Map<String, Value> {
    let mut values = config.reader.values.clone();
    let parameters = values.entry("rope_parameters").or_insert(Value::Null);
    if parameters.is_null() {
        *parameters = json!({
            SLIDING_ATTENTION: {"rope_theta": DEFAULT_SLIDING_ROPE_THETA},
            FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": DEFAULT_GLOBAL_ROTARY_FRACTION},
        });
    }
    values
}

/// Makes each of the last `num_kv_shared_layers` layers read the KV cache of the last unshared layer of its type.
fn assign_kv_sources(reader: &ConfigReader, layers: &mut [GqaSpec]) -> Result<()> {
    const KEY: &str = "num_kv_shared_layers";
    let shared_count: usize = reader.get(KEY)?.unwrap_or(0);
    let (unshared_layers, shared_layers) = layers.split_at_mut(layers.len().saturating_sub(shared_count));
    for layer in shared_layers {
        let source_index = unshared_layers.iter().rposition(|source| source.sliding_window == layer.sliding_window);
        layer.kv_source_layer = source_index.filter(|&index| {
            let source = &unshared_layers[index];
            source.head_dim == layer.head_dim && source.kv_head_count == layer.kv_head_count
        });
        if layer.kv_source_layer.is_none() {
            let message = format!("{KEY} {shared_count} leaves a layer without an earlier one of its type and shape");
            return Err(reader.make_error(message));
        }
    }
    Ok(())
}
