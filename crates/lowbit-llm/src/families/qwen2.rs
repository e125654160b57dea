//! Qwen2: Llama with query, key and value biases, and optional sliding windows in the later layers.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::llama;
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, read_sliding_window};
use crate::spec::{FeedForward, GqaSpec, ModelSpec, TokenMixer};

const DEFAULT_MAX_WINDOW_LAYERS: usize = 28;

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    class_name: "Qwen2ForCausalLM",
    defaults: Defaults { kv_head_count: Some(32), max_position_embeddings: 32_768, ..llama::DEFAULTS },
    extra_keys: &[],
    build_spec,
    tensors: &llama::TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "qwen2",
        rope_style: RopeStyle::Neox,
        translate_metadata: |_| Ok(()),
        export: Some(GgufExport::new(&[]).with_limit(find_unusual_head_dim)),
    }],
    supports_nvfp4_export: true,
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let attention_layers = config.read_gqa_layers(&read_layer_windows(config)?)?;
    let attention_layers = attention_layers.into_iter().map(|gqa| GqaSpec { has_qkv_bias: true, ..gqa });
    config.build_gqa_model(attention_layers, FeedForward::Dense(config.read_mlp()?))
}

/// Reads `sliding_window`, which applies only if `use_sliding_window` is set.
pub fn read_enabled_window(config: &DecoderConfig) -> Result<Option<usize>> {
    if config.reader.get_flag("use_sliding_window")? { read_sliding_window(&config.reader) } else { Ok(None) }
}

/// Reads the window of each layer. By default, the first `max_window_layers` layers have full attention.
pub fn read_layer_windows(config: &DecoderConfig) -> Result<Vec<Option<usize>>> {
    let first_sliding_layer = config.reader.get("max_window_layers")?.unwrap_or(DEFAULT_MAX_WINDOW_LAYERS);
    config.read_layer_windows(read_enabled_window(config)?, |layer_index| layer_index >= first_sliding_layer)
}

/// For some architectures, llama.cpp assumes that the heads together have `hidden_size` channels.
pub fn find_unusual_head_dim(spec: &ModelSpec) -> Option<&'static str> {
    let is_unusual =
        |mixer: &TokenMixer| matches!(mixer, TokenMixer::Gqa(gqa) if gqa.head_count * gqa.head_dim != spec.hidden_size);
    spec.iter_token_mixers().any(is_unusual).then_some("a head_dim other than hidden_size / num_attention_heads")
}
