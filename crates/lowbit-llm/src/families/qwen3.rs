//! Qwen3: Qwen2 with QK-norm, and with biases only if `attention_bias` is set.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::{llama, qwen2};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport};
use crate::spec::{FeedForward, GqaSpec, ModelSpec, TensorName, TensorRole as Role, TensorTable};

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    class_name: "Qwen3ForCausalLM",
    defaults: Defaults { head_dim: Some(128), ..qwen2::FAMILY.defaults },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "qwen3",
        rope_style: RopeStyle::Neox,
        translate_metadata: |_| Ok(()),
        export: Some(GgufExport::new(&[])),
    }],
    supports_nvfp4_export: true,
};

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&llama::TENSORS),
    rows: &[
        TensorName::new(Role::QueryNorm, "self_attn.q_norm.weight").with_gguf("attn_q_norm.weight"),
        TensorName::new(Role::KeyNorm, "self_attn.k_norm.weight").with_gguf("attn_k_norm.weight"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let attention_layers = read_attention_layers(config, &qwen2::read_layer_windows(config)?)?;
    config.build_gqa_model(attention_layers, FeedForward::Dense(config.read_mlp()?))
}

/// Reads attention with QK-norm for each element of `windows`.
pub fn read_attention_layers(config: &DecoderConfig, windows: &[Option<usize>]) -> Result<Vec<GqaSpec>> {
    let layers = config.read_gqa_layers_with_bias(windows)?.into_iter();
    Ok(layers.map(|gqa| GqaSpec { qk_norm: Some(config.norm), ..gqa }).collect())
}
