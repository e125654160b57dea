//! Converts a model's RoPE to GGUF keys and tensors.

use serde_json::{Value, json};

use super::SettingTensor;
use super::metadata::MetadataEntries;
use crate::config::{GgufExport, GgufFeature, LONGROPE_TYPE, PROPORTIONAL_TYPE};
use crate::gguf::YARN_LOG_MULTIPLIER_SCALE;
use crate::spec::{ModelSpec, Rope, TokenMixer};
use crate::weights::gguf_import::{LONGROPE_TENSORS, ROPE_DIVISORS_TENSOR};

/// The divisor with which llama.cpp's converter represents a frequency of 0.
const UNROTATED_DIVISOR: f64 = 1e30;
/// The number of axes of multimodal RoPE, whose frequencies they take in turn.
const MROPE_AXIS_COUNT: usize = 3;

/// Returns the RoPE of a sliding-window layer if `is_sliding` is set, or else that of a full-attention layer.
fn find_rope(spec: &ModelSpec, is_sliding: bool) -> Option<&Rope> {
    let mut mixers = spec.iter_token_mixers().filter(|mixer| mixer.get_sliding_window().is_some() == is_sliding);
    mixers.find_map(TokenMixer::get_rope)
}

/// Returns the RoPE that the keys without a suffix describe.
fn find_main_rope(spec: &ModelSpec) -> Option<&Rope> {
    find_rope(spec, false).or(find_rope(spec, true))
}

pub fn list_entries(spec: &ModelSpec, export: GgufExport) -> MetadataEntries {
    let Some(rope) = find_main_rope(spec) else { return vec![("rope.scaling.finetuned", json!(false))] };
    let pair_count = rope.frequencies.len();
    let sections = (0..MROPE_AXIS_COUNT).map(|axis| (axis..pair_count).step_by(MROPE_AXIS_COUNT).len()).chain([0]);
    let mut entries = vec![
        ("rope.freq_base", json!(rope.source.theta)),
        ("rope.dimension_count", json!(rope.get_rotary_dim())),
        ("rope.dimension_sections", Value::from_iter(sections)),
    ];
    if let Some(sliding_rope) = find_rope(spec, true) {
        entries.push(("rope.freq_base_swa", json!(sliding_rope.source.theta)));
        entries.push(("rope.dimension_count_swa", json!(sliding_rope.get_rotary_dim())));
    }
    entries.extend(list_scaling_entries(spec, rope, export));
    entries
}

fn list_scaling_entries(spec: &ModelSpec, rope: &Rope, export: GgufExport) -> MetadataEntries {
    let source = &rope.source;
    let get_float = |key| source.parameters.get(key).and_then(Value::as_f64);
    let original_length = ("rope.scaling.original_context_length", json!(source.original_context_length));
    let mut entries = Vec::new();
    if let ("linear" | "yarn", Some(factor)) = (source.rope_type.as_str(), get_float("factor")) {
        entries.extend([("rope.scaling.type", json!(source.rope_type)), ("rope.scaling.factor", json!(factor))]);
    }

    if source.rope_type == LONGROPE_TYPE {
        entries.extend([original_length, ("rope.scaling.attn_factor", json!(rope.attention_factor))]);
    } else if source.rope_type == "yarn" {
        entries.push(original_length);
        let is_mla = spec.iter_token_mixers().any(|mixer| matches!(mixer, TokenMixer::Mla(_)));
        let log_multiplier_scale = if is_mla { YARN_LOG_MULTIPLIER_SCALE } else { 1.0 };
        let log_multiplier = get_float("mscale_all_dim").map(|mscale| log_multiplier_scale * mscale);
        let optional_entries = [
            (GgufFeature::YarnBetas, "rope.scaling.yarn_beta_fast", get_float("beta_fast")),
            (GgufFeature::YarnBetas, "rope.scaling.yarn_beta_slow", get_float("beta_slow")),
            (GgufFeature::YarnLogMultiplier, "rope.scaling.yarn_log_multiplier", log_multiplier),
        ];
        let implemented_entries = optional_entries.into_iter().filter(|(feature, ..)| export.has_feature(*feature));
        entries.extend(implemented_entries.filter_map(|(_, key, value)| Some((key, json!(value?)))));
    }
    entries
}

/// Returns the frequency divisors of the scaling types that have no keys.
pub fn list_tensors(spec: &ModelSpec, export: GgufExport) -> Vec<SettingTensor> {
    let Some(rope) = find_main_rope(spec) else { return Vec::new() };
    match rope.source.rope_type.as_str() {
        "llama3" | PROPORTIONAL_TYPE if export.has_feature(GgufFeature::RopeDivisors) => {
            vec![SettingTensor { name: ROPE_DIVISORS_TENSOR.into(), values: compute_divisors(rope) }]
        }
        LONGROPE_TYPE => Vec::from_iter(LONGROPE_TENSORS.map(|(name, key)| {
            let divisors = rope.source.parameters[key].as_array().into_iter().flatten().filter_map(Value::as_f64);
            SettingTensor { name: name.into(), values: divisors.map(|divisor| divisor as f32).collect() }
        })),
        _ => Vec::new(),
    }
}

fn compute_divisors(rope: &Rope) -> Vec<f32> {
    let pair_count = rope.frequencies.len() as f64;
    let compute_divisor = |(pair_index, frequency): (usize, &f64)| {
        let unscaled_frequency = rope.source.theta.powf(-(pair_index as f64) / pair_count);
        (unscaled_frequency / frequency).min(UNROTATED_DIVISOR) as f32
    };
    rope.frequencies.iter().enumerate().map(compute_divisor).collect()
}
