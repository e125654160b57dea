//! DeepSeek-V3: multi-head latent attention, and a mixture of experts with group-limited sigmoid routing.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::{llama, qwen3_moe};
use crate::config::GgufFeature::YarnLogMultiplier;
use crate::config::{
    DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, SigmoidRoutingDefaults, read_mla, read_sigmoid_moe,
};
use crate::gguf::MetadataTranslator;
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::{
    FeedForward, MlpSpec, ModelSpec, MtpSpec, MtpTensor, TensorName, TensorRole as Role, TensorTable, TokenMixer,
};

const DEFAULT_GROUP_COUNT: usize = 8;
const DEFAULT_TOP_K_GROUP_COUNT: usize = 4;
const DEFAULT_ROUTED_SCALING_FACTOR: f64 = 2.5;
const DEFAULT_DENSE_LAYER_COUNT: usize = 3;

pub const FAMILY: Family = Family {
    model_type: "deepseek_v3",
    class_name: "DeepseekV3ForCausalLM",
    defaults: Defaults { max_position_embeddings: 4096, ..llama::DEFAULTS },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "deepseek2",
        rope_style: RopeStyle::Interleaved,
        translate_metadata,
        export: Some(GgufExport::new(&[YarnLogMultiplier])),
    }],
    supports_nvfp4_export: true,
};

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&qwen3_moe::TENSORS),
    rows: &[
        TensorName::new(Role::QueryDown, "self_attn.q_a_proj").with_gguf("attn_q_a"),
        TensorName::new(Role::CompressedQueryNorm, "self_attn.q_a_layernorm.weight").with_gguf("attn_q_a_norm.weight"),
        TensorName::new(Role::QueryUp, "self_attn.q_b_proj").with_gguf("attn_q_b"),
        TensorName::new(Role::KvDown, "self_attn.kv_a_proj_with_mqa").with_gguf("attn_kv_a_mqa"),
        TensorName::new(Role::CompressedKvNorm, "self_attn.kv_a_layernorm.weight").with_gguf("attn_kv_a_norm.weight"),
        TensorName::new(Role::KvUp, "self_attn.kv_b_proj").with_gguf("attn_kv_b"),
        TensorName::new(Role::TransposedKeyUp, "self_attn.k_b_proj").with_gguf("attn_k_b"),
        TensorName::new(Role::ValueUp, "self_attn.v_b_proj").with_gguf("attn_v_b"),
        TensorName::new(Role::RouterBias, "mlp.gate.e_score_correction_bias").with_gguf("exp_probs_b.bias"),
        TensorName::new(Role::SharedExpert(Gate), "mlp.shared_experts.gate_proj").with_gguf("ffn_gate_shexp"),
        TensorName::new(Role::SharedExpert(Up), "mlp.shared_experts.up_proj").with_gguf("ffn_up_shexp"),
        TensorName::new(Role::SharedExpert(Down), "mlp.shared_experts.down_proj").with_gguf("ffn_down_shexp"),
    ],
};

/// The multi-token prediction head, which is stored like a layer after the last one.
pub const MTP: MtpSpec = MtpSpec {
    tensors: &TensorTable {
        base: None,
        rows: &[
            MtpTensor::EmbeddingNorm.with_name("enorm.weight"),
            MtpTensor::HiddenNorm.with_name("hnorm.weight"),
            MtpTensor::Projection.with_name("eh_proj"),
            MtpTensor::FinalNorm.with_name("shared_head.norm.weight"),
        ],
    },
    prefixes: None,
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    config.read_full_attention_windows()?;
    let mla = read_mla(config)?;
    let feed_forwards = read_feed_forwards(config, DEFAULT_GROUP_COUNT, DEFAULT_TOP_K_GROUP_COUNT)?;
    let build_layer = |feed_forward| config.build_layer(TokenMixer::Mla(mla.clone()), feed_forward);
    Ok(config.build_model(feed_forwards.into_iter().map(build_layer).collect())?.with_mtp(MTP))
}

/// Reads the feed-forward network of each layer, given the defaults of `n_group` and `topk_group`.
pub fn read_feed_forwards(
    config: &DecoderConfig,
    default_group_count: usize,
    default_top_k_group_count: usize,
) -> Result<Vec<FeedForward>> {
    let reader = &config.reader;
    reader.require_default("moe_layer_freq", 1.0)?;

    let mlp = config.read_mlp()?;
    let defaults = SigmoidRoutingDefaults {
        group_count: default_group_count,
        top_k_group_count: default_top_k_group_count,
        routed_scaling_factor: DEFAULT_ROUTED_SCALING_FACTOR,
    };
    let mut moe = read_sigmoid_moe(config, defaults)?;
    let shared_size = moe.intermediate_size * usize::from(reader.get::<u16>("n_shared_experts")?.unwrap_or(1));
    moe.shared_expert = (shared_size > 0).then_some(MlpSpec { intermediate_size: shared_size, ..mlp });

    let dense_layer_count = reader.get("first_k_dense_replace")?.unwrap_or(DEFAULT_DENSE_LAYER_COUNT);
    let is_moe = reader.get_layer_types("mlp_layer_types", ["dense", "sparse"], config.layer_count)?;
    let is_moe = is_moe.unwrap_or_else(|| (0..config.layer_count).map(|index| index >= dense_layer_count).collect());
    let select_feed_forward = |is_moe| if is_moe { FeedForward::Moe(moe.clone()) } else { FeedForward::Dense(mlp) };
    Ok(is_moe.into_iter().map(select_feed_forward).collect())
}

/// GGUF's `deepseek2` architecture also stores Kimi K2 and GLM-4.7-Flash.
pub fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.translate_mla()?;
    translator.translate_sigmoid_moe()
}
