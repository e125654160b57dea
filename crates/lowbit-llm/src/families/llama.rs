//! Llama, which includes SmolLM2. Other families extend its defaults and tensor names.

use lowbit_compute::{Activation, RopeStyle};
use lowbit_formats::Result;

use crate::config::GgufFeature::{Biases, RopeDivisors};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport};
use crate::gguf::MetadataTranslator;
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::{Alias, FeedForward, Fusion, MlpSpec, ModelSpec, TensorName, TensorRole as Role, TensorTable};

pub const FAMILY: Family = Family {
    model_type: "llama",
    class_name: "LlamaForCausalLM",
    defaults: DEFAULTS,
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "llama",
        rope_style: RopeStyle::Interleaved,
        translate_metadata,
        export: Some(GgufExport::new(&[Biases, RopeDivisors])),
    }],
    supports_nvfp4_export: true,
};

pub const DEFAULTS: Defaults = Defaults {
    kv_head_count: None,
    head_dim: None,
    max_position_embeddings: 2048,
    rope_theta: 1e4,
    partial_rotary_factor: 1.0,
    norm_epsilon: 1e-6,
    activation_key: "hidden_act",
    activation: Activation::Silu,
    has_tied_embeddings: false,
};

/// The layout that llama.cpp's converter writes with `--fuse-qkv`.
pub const GGUF_QKV: &[Alias] = &[Alias::Fused("attn_qkv", Fusion::Qkv)];

pub const TENSORS: TensorTable = TensorTable {
    base: None,
    rows: &[
        TensorName::new(Role::Embedding, "model.embed_tokens").with_gguf("token_embd"),
        TensorName::new(Role::FinalNorm, "model.norm.weight").with_gguf("output_norm.weight"),
        TensorName::new(Role::LmHead, "lm_head").with_gguf("output"),
        TensorName::new(Role::MixerPreNorm, "input_layernorm.weight").with_gguf("attn_norm.weight"),
        TensorName::new(Role::Query, "self_attn.q_proj").with_gguf("attn_q").with_gguf_aliases(GGUF_QKV),
        TensorName::new(Role::Key, "self_attn.k_proj").with_gguf("attn_k").with_gguf_aliases(GGUF_QKV),
        TensorName::new(Role::Value, "self_attn.v_proj").with_gguf("attn_v").with_gguf_aliases(GGUF_QKV),
        TensorName::new(Role::AttentionOutput, "self_attn.o_proj").with_gguf("attn_output"),
        TensorName::new(Role::FeedForwardPreNorm, "post_attention_layernorm.weight").with_gguf("ffn_norm.weight"),
        TensorName::new(Role::Mlp(Gate), "mlp.gate_proj").with_gguf("ffn_gate"),
        TensorName::new(Role::Mlp(Up), "mlp.up_proj").with_gguf("ffn_up"),
        TensorName::new(Role::Mlp(Down), "mlp.down_proj").with_gguf("ffn_down"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let attention_layers = config.read_gqa_layers_with_bias(&config.read_full_attention_windows()?)?;
    config.build_gqa_model(attention_layers, read_feed_forward(config)?)
}

/// Reads a dense MLP that has biases if `mlp_bias` is set.
pub fn read_feed_forward(config: &DecoderConfig) -> Result<FeedForward> {
    Ok(FeedForward::Dense(MlpSpec { has_bias: config.reader.get_flag("mlp_bias")?, ..config.read_mlp()? }))
}

/// GGUF's `llama` architecture also stores Mistral and Mixtral.
fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    let sliding_window = translator.read_key::<usize>("attention.sliding_window")?.filter(|&window| window != 0);
    translator.set_config_value("sliding_window", sliding_window);
    if translator.has_experts()? {
        return translator.translate_moe("mixtral", "num_local_experts");
    }
    if sliding_window.is_some() {
        translator.set_config_value("model_type", "mistral");
    }
    Ok(())
}
