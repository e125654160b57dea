//! SmolLM3: Llama with no position embedding (NoPE) in some layers, which may also have a sliding window.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::llama;
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport};
use crate::gguf::MetadataTranslator;
use crate::spec::{GqaSpec, ModelSpec};

const DEFAULT_NOPE_INTERVAL: usize = 4;

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    class_name: "SmolLM3ForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(4),
        max_position_embeddings: 32_768,
        rope_theta: 2e6,
        has_tied_embeddings: true,
        ..llama::DEFAULTS
    },
    extra_keys: &["no_rope_layers"],
    build_spec,
    tensors: &llama::TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "smollm3",
        rope_style: RopeStyle::Interleaved,
        translate_metadata,
        export: Some(GgufExport::new(&[])),
    }],
    supports_nvfp4_export: true,
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let reader = &config.reader;
    let has_rope = read_rope_layers(config)?;
    let window = if reader.get_flag("use_sliding_window")? { reader.get_size("sliding_window")? } else { None };
    let windows = config.read_layer_windows(window, |layer_index| !has_rope[layer_index])?;

    let attention_layers = config.read_gqa_layers_with_bias(&windows)?.into_iter().zip(has_rope);
    let attention_layers =
        attention_layers.map(|(gqa, has_rope)| GqaSpec { rope: gqa.rope.filter(|_| has_rope), ..gqa });
    config.build_gqa_model(attention_layers, llama::read_feed_forward(config)?)
}

/// Returns whether each layer has RoPE. Despite its name, `no_rope_layers` has 1 for a layer with RoPE.
fn read_rope_layers(config: &DecoderConfig) -> Result<Vec<bool>> {
    let &DecoderConfig { reader, layer_count, .. } = config;
    match reader.get::<Vec<u8>>("no_rope_layers")? {
        Some(flags) if flags.len() < layer_count => {
            Err(reader.make_error(format!("no_rope_layers has {} entries for {layer_count} layers", flags.len())))
        }
        Some(flags) => Ok(flags[..layer_count].iter().map(|&flag| flag != 0).collect()),
        None => {
            let interval = reader.get_size("no_rope_layer_interval")?.unwrap_or(DEFAULT_NOPE_INTERVAL);
            Ok((0..layer_count).map(|layer_index| !(layer_index + 1).is_multiple_of(interval)).collect())
        }
    }
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    if let Some(has_rope) = translator.read_layer_values::<bool>("attention.rope_pattern")? {
        translator.set_config_value("no_rope_layers", Vec::from_iter(has_rope.into_iter().map(u8::from)));
    }
    Ok(())
}
