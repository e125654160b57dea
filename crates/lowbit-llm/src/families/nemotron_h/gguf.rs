//! Translates the GGUF metadata of Nemotron.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;
use serde_json::Value;

use super::MAMBA_KEYS;
use crate::config::GgufFeature::{AnyMambaExpansion, Biases};
use crate::config::{FULL_ATTENTION, GgufArchitecture, GgufExport, LINEAR_ATTENTION, MLP_LAYER, MOE_LAYER};
use crate::gguf::{LAYER_NORM_EPSILON_KEY, MetadataTranslator, RMS_EPSILON_KEY};

pub const DENSE_ARCHITECTURE: GgufArchitecture = GgufArchitecture {
    name: "nemotron_h",
    rope_style: RopeStyle::Interleaved,
    translate_metadata,
    export: Some(GgufExport::new(&[AnyMambaExpansion, Biases]).with_limit(|spec| spec.find_moe().map(|_| "experts"))),
};

pub const MOE_ARCHITECTURE: GgufArchitecture = GgufArchitecture {
    name: "nemotron_h_moe",
    export: Some(GgufExport::new(&[AnyMambaExpansion])),
    ..DENSE_ARCHITECTURE
};

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.translate_mamba2(&MAMBA_KEYS)?;
    let epsilon = translator.read_key::<f64>(RMS_EPSILON_KEY)?.or(translator.read_key(LAYER_NORM_EPSILON_KEY)?);
    translator.set_config_value("layer_norm_epsilon", epsilon);
    // The converter writes this key although no layer has RoPE.
    translator.read_key::<usize>("rope.dimension_count")?;

    let has_experts = translator.has_experts()?;
    if has_experts {
        translator.translate_sigmoid_moe()?;
        translator.copy_key::<usize>("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size")?;
        let latent_size = translator.read_key::<usize>("moe_latent_size")?.filter(|&size| size != 0);
        translator.set_config_value("moe_latent_size", latent_size);
    }

    let is_attention = translator.read_layer_presence("attention.head_count_kv")?;
    let is_feed_forward = translator.read_layer_presence("feed_forward_length")?;
    let layer_types = is_attention.into_iter().zip(is_feed_forward).map(|flags| match flags {
        (false, false) => LINEAR_ATTENTION,
        (true, false) => FULL_ATTENTION,
        (_, true) if has_experts => MOE_LAYER,
        (_, true) => MLP_LAYER,
    });
    translator.set_config_value("layers_block_type", Value::from_iter(layer_types));
    Ok(())
}
