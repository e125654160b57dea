//! gpt-oss: attention sinks, alternating sliding-window layers, and experts with biases and a clamped SwiGLU.

use lowbit_compute::{ClampedSwiglu, MlpActivation, RopeStyle};
use lowbit_formats::{ConfigReader, Result};
use serde_json::json;

use super::{llama, qwen3_moe};
use crate::config::GgufFeature::{Biases, SlidingWindows};
use crate::config::{
    DecoderConfig, Defaults, FULL_ATTENTION, Family, GgufArchitecture, GgufExport, SLIDING_ATTENTION, read_moe,
    read_rope_parameters, replace_rope_parameters,
};
use crate::gguf::MetadataTranslator;
use crate::spec::Alias::{InputMajor, InputMajorGateUp};
use crate::spec::{FeedForward, GqaSpec, ModelSpec, MoeSpec, TensorName, TensorRole as Role, TensorTable};

const FULL_ATTENTION_INTERVAL: usize = 2;
const DEFAULT_SLIDING_WINDOW: usize = 128;
const DEFAULT_SWIGLU_ALPHA: f64 = 1.702;
const DEFAULT_SWIGLU_LIMIT: f64 = 7.0;

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    class_name: "GptOssForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(8),
        head_dim: Some(64),
        max_position_embeddings: 131_072,
        rope_theta: 1.5e5,
        norm_epsilon: 1e-5,
        ..llama::DEFAULTS
    },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "gpt-oss",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[Biases, SlidingWindows])),
    }],
    supports_nvfp4_export: false,
};

const TENSORS: TensorTable = TensorTable {
    base: Some(&llama::TENSORS),
    rows: &[
        TensorName::new(Role::AttentionSinks, "self_attn.sinks").with_gguf("attn_sinks.weight"),
        TensorName::new(Role::FeedForwardPreNorm, "post_attention_layernorm.weight")
            .with_gguf("post_attention_norm.weight"),
        TensorName::new(Role::Router, "mlp.router").with_gguf("ffn_gate_inp"),
        qwen3_moe::EXPERT_GATE.with_aliases(&[InputMajorGateUp("mlp.experts.gate_up_proj")]),
        qwen3_moe::EXPERT_UP.with_aliases(&[InputMajorGateUp("mlp.experts.gate_up_proj")]),
        qwen3_moe::EXPERT_DOWN.with_aliases(&[InputMajor("mlp.experts.down_proj")]),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let default_rope =
        json!({"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": false});
    let rope_parameters = read_rope_parameters(&config.reader)?.map_or(default_rope, Into::into);
    let mut values = replace_rope_parameters(&config.reader, rope_parameters);
    values.entry("attention_bias").or_insert(true.into());
    values.entry("sliding_window").or_insert(DEFAULT_SLIDING_WINDOW.into());
    let reader = ConfigReader { values: &values, ..config.reader };
    let config = DecoderConfig { reader, ..*config };

    let is_sliding = |layer_index: usize| !(layer_index + 1).is_multiple_of(FULL_ATTENTION_INTERVAL);
    let windows = config.read_layer_windows(reader.get_size("sliding_window")?, is_sliding)?;
    let attention_layers = config.read_gqa_layers_with_bias(&windows)?.into_iter();

    let swiglu = ClampedSwiglu {
        alpha: reader.get_positive_float("swiglu_alpha")?.unwrap_or(DEFAULT_SWIGLU_ALPHA) as f32,
        limit: reader.get_positive_float("swiglu_limit")?.unwrap_or(DEFAULT_SWIGLU_LIMIT) as f32,
    };
    let moe = MoeSpec {
        activation: MlpActivation::ClampedSwiglu(swiglu),
        has_expert_bias: true,
        has_router_bias: true,
        ..read_moe(&config, "intermediate_size")?
    };
    config.build_gqa_model(attention_layers.map(|gqa| GqaSpec { has_sinks: true, ..gqa }), FeedForward::Moe(moe))
}

/// GGUF has no keys for the SwiGLU's constants, and llama.cpp uses the defaults.
fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.copy_key::<usize>("attention.sliding_window", "sliding_window")?;
    let is_sliding = translator.read_sliding_layers(FULL_ATTENTION_INTERVAL)?;
    translator.set_layer_types("layer_types", [FULL_ATTENTION, SLIDING_ATTENTION], &is_sliding);
    translator.copy_key::<usize>("expert_feed_forward_length", "intermediate_size")?;
    translator.translate_moe("gpt_oss", "num_local_experts")
}
