//! Granite: Llama with multipliers on embeddings, attention scores, residual updates and logits.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::{granitemoehybrid, llama};
use crate::config::GgufFeature::{Biases, LogitDivisor, RopeDivisors};
use crate::config::{DecoderConfig, Family, GgufArchitecture, GgufExport};
use crate::gguf::{MULTIPLIER_KEYS, MetadataTranslator};
use crate::spec::{FeedForward, GqaSpec, ModelSpec};

pub const GGUF_EXPORT: GgufExport = GgufExport::new(&[Biases, RopeDivisors, LogitDivisor]);

pub const GGUF_ARCHITECTURE: GgufArchitecture = GgufArchitecture {
    name: "granite",
    rope_style: RopeStyle::Interleaved,
    translate_metadata,
    export: Some(GGUF_EXPORT),
};

pub const FAMILY: Family = Family {
    model_type: "granite",
    class_name: "GraniteForCausalLM",
    defaults: llama::DEFAULTS,
    extra_keys: &["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"],
    build_spec: |config| build_spec(config, llama::read_feed_forward(config)?),
    tensors: &llama::TENSORS,
    gguf_architectures: &[GGUF_ARCHITECTURE],
    supports_nvfp4_export: true,
};

/// Builds a Granite model with `feed_forward` in every layer.
pub fn build_spec(config: &DecoderConfig, feed_forward: FeedForward) -> Result<ModelSpec> {
    let read_multiplier = |key| config.reader.get_positive_float(key).map(|value| value.unwrap_or(1.0));
    let config = DecoderConfig { residual_multiplier: read_multiplier("residual_multiplier")? as f32, ..*config };

    let softmax_scale = read_multiplier("attention_multiplier")? as f32;
    let attention_layers = config.read_gqa_layers_with_bias(&config.read_full_attention_windows()?)?;
    let attention_layers = attention_layers.into_iter().map(|gqa| GqaSpec { softmax_scale, ..gqa });
    Ok(ModelSpec {
        embedding_multiplier: read_multiplier("embedding_multiplier")? as f32,
        logit_scale: read_multiplier("logits_scaling")?.recip() as f32,
        ..config.build_gqa_model(attention_layers, feed_forward)?
    })
}

/// GGUF's `granite` architecture may also store Granite MoE, and Granite 4 without Mamba-2 layers.
fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    if translator.has_key(granitemoehybrid::MARKER_KEY) {
        return granitemoehybrid::translate_metadata(translator);
    }
    translate_rope_model(translator)?;
    if translator.has_experts()? { translator.translate_moe("granitemoe", "num_local_experts") } else { Ok(()) }
}

/// Translates the metadata that dense and MoE Granite models share.
pub fn translate_rope_model(translator: &mut MetadataTranslator) -> Result<()> {
    // In Granite files, false disables RoPE.
    translator.require_default("rope.scaling.finetuned", true)?;
    translate_multipliers(translator)
}

pub fn translate_multipliers(translator: &mut MetadataTranslator) -> Result<()> {
    let default_softmax_scale = (translator.head_dim() as f64).sqrt().recip();
    for keys in MULTIPLIER_KEYS {
        let default = if keys.config_key == "attention_multiplier" { default_softmax_scale } else { 1.0 };
        let multiplier = translator.read_nonzero_key(keys.gguf_key)?.unwrap_or(default);
        translator.set_config_value(keys.config_key, multiplier);
    }
    Ok(())
}
