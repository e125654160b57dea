//! Mistral: Llama with sliding-window attention and no biases.

use lowbit_formats::Result;

use super::{llama, ministral3};
use crate::config::{DecoderConfig, Defaults, Family, Wrapper, read_sliding_window};
use crate::spec::{FeedForward, ModelSpec};

pub const FAMILY: Family = Family {
    model_type: "mistral",
    class_name: "MistralForCausalLM",
    defaults: Defaults { kv_head_count: Some(8), max_position_embeddings: 131_072, ..llama::DEFAULTS },
    extra_keys: &[],
    build_spec,
    tensors: &llama::TENSORS,
    gguf_architectures: llama::FAMILY.gguf_architectures,
    supports_nvfp4_export: true,
};

/// Mistral Small 3.1 and later, and Ministral 3.
pub const WRAPPER: Wrapper = Wrapper {
    model_type: "mistral3",
    class_names: &["Mistral3ForConditionalGeneration"],
    text_families: &[&FAMILY, &ministral3::FAMILY],
    default_sizes: &[],
    has_tied_embeddings: true,
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let windows = config.read_layer_windows(read_sliding_window(&config.reader)?, |_| true)?;
    config.build_gqa_model(config.read_gqa_layers(&windows)?, FeedForward::Dense(config.read_mlp()?))
}
