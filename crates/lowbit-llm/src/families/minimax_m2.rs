//! MiniMax M2: Mixtral with sigmoid routing and a selection bias, QK-norm across all heads, and partial RoPE.

use lowbit_compute::{QkNormScope, RopeStyle};
use lowbit_formats::{ConfigReader, Result};

use super::{llama, mixtral};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, read_moe};
use crate::gguf::MetadataTranslator;
use crate::spec::Alias::Published;
use crate::spec::{FeedForward, GqaSpec, ModelSpec, TensorName, TensorRole as Role, TensorTable};

const DEFAULT_HEAD_DIM: usize = 128;
/// The value of softmax attention in `attn_type_list`.
const SOFTMAX_ATTENTION_TYPE: u32 = 1;

pub const FAMILY: Family = Family {
    model_type: "minimax_m2",
    class_name: "MiniMaxM2ForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(8),
        head_dim: Some(DEFAULT_HEAD_DIM),
        max_position_embeddings: 196_608,
        rope_theta: 5e6,
        ..llama::DEFAULTS
    },
    extra_keys: &["partial_rotary_factor"],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "minimax-m2",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[])),
    }],
    supports_nvfp4_export: true,
};

const TENSORS: TensorTable = TensorTable {
    base: Some(&mixtral::TENSORS),
    rows: &[
        TensorName::new(Role::QueryNorm, "self_attn.q_norm.weight").with_gguf("attn_q_norm.weight"),
        TensorName::new(Role::KeyNorm, "self_attn.k_norm.weight").with_gguf("attn_k_norm.weight"),
        TensorName::new(Role::RouterBias, "mlp.e_score_correction_bias")
            .with_gguf("exp_probs_b.bias")
            .with_aliases(&[Published("block_sparse_moe.e_score_correction_bias")]),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    reject_other_variants(&config.reader)?;
    let mut values = config.reader.values.clone();
    if let Some(rotary_dim) = config.reader.get_size("rotary_dim")? {
        let head_dim = config.reader.get_size("head_dim")?.unwrap_or(DEFAULT_HEAD_DIM);
        values.entry("partial_rotary_factor").or_insert((rotary_dim as f64 / head_dim as f64).into());
    }
    let config = DecoderConfig { reader: ConfigReader { values: &values, ..config.reader }, ..*config };

    let add_qk_norm = |gqa| GqaSpec { qk_norm: Some(config.norm), qk_norm_scope: QkNormScope::AllHeads, ..gqa };
    let attention_layers = config.read_gqa_layers(&config.read_full_attention_windows()?)?;
    let mut moe = read_moe(&config, "intermediate_size")?;
    moe.routing.is_sigmoid = true;
    moe.has_selection_bias = true;
    config.build_gqa_model(attention_layers.into_iter().map(add_qk_norm), FeedForward::Moe(moe))
}

/// Rejects the settings that transformers ignores for this family, and that vLLM or llama.cpp would apply.
fn reject_other_variants(reader: &ConfigReader) -> Result<()> {
    let attention_types = reader.get::<Vec<u32>>("attn_type_list")?.unwrap_or_default();
    if attention_types.iter().any(|&attention_type| attention_type != SOFTMAX_ATTENTION_TYPE) {
        return Err(reader.make_unsupported_error("attn_type_list"));
    }
    reader.require_default("scoring_func", "sigmoid")?;
    reader.require_default("use_routing_bias", true)?;
    reader.require_default("routed_scaling_factor", 1.0)?;
    reader.require_default("n_group", 1.0)?;
    reader.require_default("shared_intermediate_size", 0.0)?;
    reader.require_default("use_qk_norm", true)?;
    reader.require_default("qk_norm_type", "per_layer")
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.translate_partial_rope(1.0)?;
    translator.translate_sigmoid_moe()
}
