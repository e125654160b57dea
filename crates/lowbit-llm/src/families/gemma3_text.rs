//! Gemma 3: interleaved sliding-window and full attention, QK-norm, post-norms and `1 + weight` norms.

use lowbit_compute::{Activation, RopeStyle};
use lowbit_formats::{ConfigReader, Result};
use serde_json::json;

use super::qwen3;
use crate::config::GgufFeature::SlidingWindows;
use crate::config::{
    DecoderConfig, Defaults, FULL_ATTENTION, Family, GgufArchitecture, GgufExport, SLIDING_ATTENTION, Wrapper,
    read_sliding_window, split_rope_by_layer_type,
};
use crate::gguf::MetadataTranslator;
use crate::spec::{FeedForward, GqaSpec, ModelSpec, NormSpec, TensorName, TensorRole as Role, TensorTable};

const DEFAULT_SLIDING_WINDOW_PATTERN: usize = 6;
const DEFAULT_QUERY_PRE_ATTN_SCALAR: f64 = 256.0;
const DEFAULT_LOCAL_ROPE_THETA: f64 = 1e4;
/// The layer count of the 27B model, whose `query_pre_attn_scalar` is not its `head_dim`. GGUF has no key for it.
const LAYER_COUNT_27B: usize = 62;

pub const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class_name: "Gemma3ForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(4),
        head_dim: Some(256),
        max_position_embeddings: 131_072,
        rope_theta: 1e6,
        partial_rotary_factor: 1.0,
        norm_epsilon: 1e-6,
        activation_key: "hidden_activation",
        activation: Activation::GeluTanh,
        has_tied_embeddings: true,
    },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "gemma3",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[SlidingWindows])),
    }],
    supports_nvfp4_export: true,
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "gemma3",
    class_names: &["Gemma3ForConditionalGeneration"],
    text_families: &[&FAMILY],
    default_sizes: &[("vocab_size", 262_208), ("num_attention_heads", 8)],
    has_tied_embeddings: true,
};

const TENSORS: TensorTable = TensorTable {
    base: Some(&qwen3::TENSORS),
    rows: &[
        TensorName::new(Role::MixerPostNorm, "post_attention_layernorm.weight").with_gguf("post_attention_norm.weight"),
        TensorName::new(Role::FeedForwardPreNorm, "pre_feedforward_layernorm.weight").with_gguf("ffn_norm.weight"),
        TensorName::new(Role::FeedForwardPostNorm, "post_feedforward_layernorm.weight")
            .with_gguf("post_ffw_norm.weight"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let local_theta = config.reader.get_positive_float("rope_local_base_freq")?.unwrap_or(DEFAULT_LOCAL_ROPE_THETA);
    let values = split_rope_by_layer_type(&config.reader, Some(local_theta))?;
    let reader = ConfigReader { values: &values, ..config.reader };
    let norm = NormSpec { has_unit_offset: true, ..config.norm };
    let config = DecoderConfig { reader, norm, has_post_norms: true, ..*config };

    let pattern = reader.get_size("sliding_window_pattern")?.unwrap_or(DEFAULT_SLIDING_WINDOW_PATTERN);
    let is_sliding = |layer_index: usize| !(layer_index + 1).is_multiple_of(pattern);
    let windows = config.read_layer_windows(read_sliding_window(&reader)?, is_sliding)?;
    let scalar = reader.get_positive_float("query_pre_attn_scalar")?.unwrap_or(DEFAULT_QUERY_PRE_ATTN_SCALAR);
    let softmax_scale = scalar.sqrt().recip() as f32;
    let attention_layers = qwen3::read_attention_layers(&config, &windows)?;
    let attention_layers = attention_layers.into_iter().map(|gqa| GqaSpec { softmax_scale, ..gqa });

    let mut spec = config.build_gqa_model(attention_layers, FeedForward::Dense(config.read_mlp()?))?;
    spec.embedding_multiplier = (config.hidden_size as f64).sqrt() as f32;
    Ok(spec)
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    let window = translator.read_key::<usize>("attention.sliding_window")?.filter(|&window| window != 0);
    translator.set_config_value("sliding_window", window);
    if window.is_some() {
        let is_sliding = translator.read_sliding_layers(DEFAULT_SLIDING_WINDOW_PATTERN)?;
        translator.set_layer_types("layer_types", [FULL_ATTENTION, SLIDING_ATTENTION], &is_sliding);
    }

    let local_theta = translator.read_key::<f64>("rope.freq_base_swa")?;
    translator.set_config_value("rope_local_base_freq", local_theta);
    let rope_parameters = translator.get_rope_parameters_mut();
    *rope_parameters = json!({ FULL_ATTENTION: rope_parameters });

    let scalar = match translator.layer_count() {
        LAYER_COUNT_27B => {
            let hidden_size: usize = translator.require_key("embedding_length")?;
            hidden_size / translator.require_key::<usize>("attention.head_count")?
        }
        _ => translator.head_dim(),
    };
    translator.set_config_value("query_pre_attn_scalar", scalar);
    Ok(())
}
