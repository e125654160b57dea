//! Reads a model's architecture from a GGUF file.

#[cfg(test)]
mod tests;

use lowbit_formats::checkpoint::HADAMARD_KEY_PREFIX;
use lowbit_formats::gguf::Gguf;
use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value};

use crate::config::GgufArchitecture;
use crate::families::FAMILIES;
use crate::gguf::{MetadataTranslator, SpecAdjustment, TensorReader};
use crate::spec::ModelSpec;

/// The tensor in which GGUF stores `llama3` RoPE scaling, as a divisor for each frequency.
pub const ROPE_DIVISORS_TENSOR: &str = "rope_freqs.weight";

/// The tensors of LongRoPE's divisors, each with its key in `rope_parameters`.
pub const LONGROPE_TENSORS: [(&str, &str); 2] =
    [("rope_factors_short.weight", "short_factor"), ("rope_factors_long.weight", "long_factor")];
/// The tensors that hold RoPE settings instead of weights.
pub const ROPE_TENSORS: [&str; 3] = [ROPE_DIVISORS_TENSOR, LONGROPE_TENSORS[0].0, LONGROPE_TENSORS[1].0];

/// Substrings of keys that declare rotated weights. They have no standard prefix.
const WEIGHT_ROTATION_MARKERS: [&str; 4] = ["hadamard", "rotat", "quarot", "spinquant"];

/// GGUF metadata in the form of a `config.json`.
struct TranslatedConfig {
    architecture: &'static GgufArchitecture,
    values: Map<String, Value>,
    adjust_spec: Option<SpecAdjustment>,
}

/// Reads the architecture from the metadata of `gguf`, and from its tensors that hold RoPE settings.
pub fn read_spec(gguf: &Gguf, read_tensor: TensorReader) -> Result<ModelSpec> {
    let config = translate_metadata(gguf, read_tensor)?;
    let mut spec = ModelSpec::from_config(ConfigReader { path: &gguf.path, values: &config.values })?;
    for gqa in spec.iter_gqa_layers_mut() {
        gqa.rope_style = config.architecture.rope_style;
    }
    if let Some(adjust_spec) = config.adjust_spec {
        adjust_spec(&mut spec);
    }
    if let Some(divisors) = read_tensor(ROPE_DIVISORS_TENSOR)? {
        apply_rope_divisors(&mut spec, &divisors)
            .map_err(|message| gguf.make_error(format!("tensor {ROPE_DIVISORS_TENSOR} {message}")))?;
    }
    Ok(spec)
}

/// Removes the keys that the architecture of `gguf` does not read.
pub fn remove_unread_keys(gguf: &mut Gguf) -> Result<()> {
    let unread_keys = run_translator(gguf, &|_| Ok(None))?.0.list_rejected_keys();
    gguf.metadata.retain(|key, _| !unread_keys.contains(key));
    Ok(())
}

/// In a model that has both sliding-window and full attention, the divisors apply only to the latter.
fn apply_rope_divisors(spec: &mut ModelSpec, divisors: &[f32]) -> Result<(), String> {
    if !divisors.iter().all(|&divisor| divisor > 0.0 && divisor.is_finite()) {
        return Err("contains a divisor that is not positive and finite".into());
    }
    let has_full_attention = spec.iter_gqa_layers_mut().any(|gqa| gqa.sliding_window.is_none());
    let layers = spec.iter_gqa_layers_mut().filter(|gqa| gqa.sliding_window.is_none() || !has_full_attention);
    for rope in layers.filter_map(|gqa| gqa.rope.as_mut()) {
        let pair_count = rope.get_rotary_dim() / 2;
        if divisors.len() != pair_count {
            return Err(format!("has {} elements, but the model has {pair_count} RoPE frequencies", divisors.len()));
        }
        rope.divide_frequencies(divisors);
    }
    Ok(())
}

fn translate_metadata(gguf: &Gguf, read_tensor: TensorReader) -> Result<TranslatedConfig> {
    let (translator, architecture) = run_translator(gguf, read_tensor)?;
    let adjust_spec = translator.adjust_spec;
    Ok(TranslatedConfig { architecture, values: translator.into_config()?, adjust_spec })
}

fn run_translator<'a>(
    gguf: &'a Gguf,
    read_tensor: TensorReader<'a>,
) -> Result<(MetadataTranslator<'a>, &'static GgufArchitecture)> {
    reject_unsupported_weights(gguf)?;
    let name: &str = gguf.require("general.architecture")?;
    for family in FAMILIES {
        if let Some(architecture) = family.gguf_architectures.iter().find(|architecture| architecture.name == name) {
            let mut translator = MetadataTranslator::new(gguf, read_tensor, name, family.model_type, family.tensors)?;
            (architecture.translate_metadata)(&mut translator)?;
            return Ok((translator, architecture));
        }
    }

    let architectures = FAMILIES.iter().flat_map(|family| family.gguf_architectures);
    let mut supported = Vec::from_iter(architectures.map(|architecture| architecture.name));
    supported.sort_unstable();
    supported.dedup();
    Err(gguf.make_error(format!(
        "general.architecture {name:?} is not supported; supported values: {}",
        supported.join(", ")
    )))
}

/// Rejects files that are not models, such as LoRA adapters, and models whose weights are in an unknown rotated basis.
fn reject_unsupported_weights(gguf: &Gguf) -> Result<()> {
    if let Some(file_type) = gguf.get::<&str>("general.type")?.filter(|&file_type| file_type != "model") {
        return Err(gguf.make_error(format!("this file is not a model: its general.type is {file_type:?}")));
    }
    let declares_rotation =
        |key: &&String| WEIGHT_ROTATION_MARKERS.iter().any(|marker| key.to_lowercase().contains(marker));
    match gguf.metadata.keys().filter(|key| !key.starts_with(HADAMARD_KEY_PREFIX)).find(declares_rotation) {
        Some(key) => Err(gguf.make_error(format!("{key} declares rotated weights, which are not supported"))),
        None => Ok(()),
    }
}
