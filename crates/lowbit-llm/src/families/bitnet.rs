//! BitNet b1.58: Llama with squared ReLU, and norms before the attention output and MLP down projections.

use lowbit_compute::{Activation, RopeStyle};
use lowbit_formats::Result;

use super::llama;
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture};
use crate::gguf::MetadataTranslator;
use crate::spec::{FeedForward, GqaSpec, MlpSpec, ModelSpec, TensorName, TensorRole as Role, TensorTable};

pub const FAMILY: Family = Family {
    model_type: "bitnet",
    class_name: "BitNetForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(5),
        rope_theta: 5e5,
        norm_epsilon: 1e-5,
        activation: Activation::SquaredRelu,
        ..llama::DEFAULTS
    },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GGUF_ARCHITECTURE, GgufArchitecture { name: "bitnet-25", ..GGUF_ARCHITECTURE }],
    supports_nvfp4_export: false,
};

/// This architecture belongs to a fork of llama.cpp that has no NVFP4.
const GGUF_ARCHITECTURE: GgufArchitecture =
    GgufArchitecture { name: "bitnet-b1.58", rope_style: RopeStyle::Neox, translate_metadata, export: None };

const TENSORS: TensorTable = TensorTable {
    base: Some(&llama::TENSORS),
    rows: &[
        TensorName::new(Role::AttentionSubNorm, "self_attn.attn_sub_norm.weight").with_gguf("attn_sub_norm.weight"),
        TensorName::new(Role::MlpSubNorm, "mlp.ffn_sub_norm.weight").with_gguf("ffn_sub_norm.weight"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let sub_norm = Some(config.norm);
    let attention_layers = config.read_gqa_layers_with_bias(&config.read_full_attention_windows()?)?;
    let attention_layers = attention_layers.into_iter().map(|gqa| GqaSpec { sub_norm, ..gqa });
    config.build_gqa_model(attention_layers, FeedForward::Dense(MlpSpec { sub_norm, ..config.read_mlp()? }))
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    // The published file does not name its activation.
    translator.set_config_value("hidden_act", "relu2");
    Ok(())
}
