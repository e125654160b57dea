//! Qwen3.5, 3.6 and 3.8: gated delta layers between gated attention layers with partial RoPE, and `1 + weight` norms.

use lowbit_compute::{OutputGate, RopeStyle};
use lowbit_formats::Result;

use super::{qwen2, qwen3};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, Wrapper};
use crate::spec::Alias::{self, Fused};
use crate::spec::{
    FeedForward, Fusion, GgufTransform, GqaSpec, ModelSpec, MtpPrefixes, MtpSpec, MtpTensor, NormSpec, RecurrentSpec,
    RecurrentTensor as Delta, TensorName, TensorRole as Role, TensorTable, TokenMixer,
};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    class_name: "Qwen3_5ForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(4),
        head_dim: Some(256),
        partial_rotary_factor: 0.25,
        ..qwen2::FAMILY.defaults
    },
    extra_keys: &["partial_rotary_factor", "mrope_section"],
    build_spec: |config| build_spec(config, vec![FeedForward::Dense(config.read_mlp()?); config.layer_count]),
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "qwen35",
        rope_style: RopeStyle::Neox,
        translate_metadata: |translator| translator.translate_tiled_gated_delta(),
        export: Some(GgufExport::new(&[])),
    }],
    supports_nvfp4_export: true,
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "qwen3_5",
    class_names: &["Qwen3_5ForConditionalGeneration"],
    text_families: &[&FAMILY],
    default_sizes: &[],
    has_tied_embeddings: false,
};

const GGUF_QKV_GATE: &[Alias] = &[Fused("attn_qkv_gate", Fusion::DeltaInputGate)];
const GGUF_BETA_ALPHA: &[Alias] = &[Fused("ssm_beta_alpha", Fusion::DeltaBetaTimeStep)];

const fn build_name(tensor: Delta, name: &'static str, gguf_name: &'static str) -> TensorName {
    TensorName::new(Role::Recurrent(tensor), name).with_gguf(gguf_name)
}

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&qwen3::TENSORS),
    rows: &[
        build_name(Delta::Input, "linear_attn.in_proj_qkv", "attn_qkv").with_gguf_aliases(GGUF_QKV_GATE),
        build_name(Delta::Gate, "linear_attn.in_proj_z", "attn_gate").with_gguf_aliases(GGUF_QKV_GATE),
        build_name(Delta::Beta, "linear_attn.in_proj_b", "ssm_beta").with_gguf_aliases(GGUF_BETA_ALPHA),
        build_name(Delta::TimeStep, "linear_attn.in_proj_a", "ssm_alpha").with_gguf_aliases(GGUF_BETA_ALPHA),
        build_name(Delta::Convolution, "linear_attn.conv1d.weight", "ssm_conv1d.weight"),
        build_name(Delta::LogDecayRates, "linear_attn.A_log", "ssm_a").with_gguf_transform(GgufTransform::NegatedExp),
        build_name(Delta::TimeStepBias, "linear_attn.dt_bias", "ssm_dt.bias"),
        build_name(Delta::Norm, "linear_attn.norm.weight", "ssm_norm.weight"),
        build_name(Delta::Output, "linear_attn.out_proj", "ssm_out"),
        TensorName::new(Role::FeedForwardPreNorm, "post_attention_layernorm.weight")
            .with_gguf("post_attention_norm.weight"),
    ],
};

const MTP: MtpSpec = MtpSpec {
    tensors: &TensorTable {
        base: None,
        rows: &[
            MtpTensor::EmbeddingNorm.with_name("pre_fc_norm_embedding.weight"),
            MtpTensor::HiddenNorm.with_name("pre_fc_norm_hidden.weight"),
            MtpTensor::Projection.with_name("fc"),
            MtpTensor::FinalNorm.with_name("norm.weight"),
        ],
    },
    prefixes: Some(MtpPrefixes {
        input: "mtp.",
        token_mixer: "mtp.layers.0.",
        feed_forward: "mtp.layers.0.",
        final_norm: "mtp.",
    }),
};

/// Builds a model with one layer for each element of `feed_forwards`.
pub fn build_spec(config: &DecoderConfig, feed_forwards: Vec<FeedForward>) -> Result<ModelSpec> {
    let reader = &config.reader;
    if reader.get::<String>("output_gate_type")?.is_some_and(|name| name != "silu" && name != "swish") {
        return Err(reader.make_unsupported_error("output_gate_type"));
    }
    let config = DecoderConfig { norm: NormSpec { has_unit_offset: true, ..config.norm }, ..*config };
    let attention = TokenMixer::Gqa(read_attention(&config)?);
    let delta = TokenMixer::Recurrent(RecurrentSpec::GatedDelta(config.read_gated_delta()?));

    let mixers = config.read_gated_delta_layers()?.into_iter();
    let mixers = mixers.map(|is_delta| if is_delta { delta.clone() } else { attention.clone() });
    let layers = mixers.zip(feed_forwards).map(|(mixer, body)| config.build_layer(mixer, body));
    Ok(config.build_model(layers.collect())?.with_mtp(MTP))
}

/// Reads a full-attention layer, whose query projection also yields the output gates.
pub fn read_attention(config: &DecoderConfig) -> Result<GqaSpec> {
    config.reader.require_default("attn_output_gate", true)?;
    config.reader.require_default("use_sliding_window", false)?;
    let gqa = qwen3::read_attention_layers(config, &[None])?.remove(0);
    Ok(GqaSpec { output_gate: Some(OutputGate::Interleaved), ..gqa })
}
