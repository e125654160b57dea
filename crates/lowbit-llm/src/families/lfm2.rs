//! LFM2 and LFM2.5: gated short convolutions in most layers, and attention with QK-norm in the others.

use lowbit_compute::{Activation, MlpActivation, RopeStyle};
use lowbit_formats::Result;

use super::llama;
use crate::config::{
    DecoderConfig, Defaults, FULL_ATTENTION, Family, GgufArchitecture, GgufExport, SHORT_CONV, Wrapper,
};
use crate::gguf::MetadataTranslator;
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::RecurrentTensor::{Convolution, ConvolutionBias, Input, Output};
use crate::spec::{FeedForward, MlpSpec, ModelSpec, TensorName, TensorRole as Role, TensorTable};

const DEFAULT_SIZE_MULTIPLE: usize = 256;

pub const FAMILY: Family = Family {
    model_type: "lfm2",
    class_name: "Lfm2ForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(8),
        max_position_embeddings: 128_000,
        rope_theta: 1e6,
        norm_epsilon: 1e-5,
        has_tied_embeddings: true,
        ..llama::DEFAULTS
    },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "lfm2",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[])),
    }],
    supports_nvfp4_export: true,
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "lfm2_vl",
    class_names: &["Lfm2VlForConditionalGeneration"],
    text_families: &[&FAMILY],
    default_sizes: &[],
    has_tied_embeddings: true,
};

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&llama::TENSORS),
    rows: &[
        TensorName::new(Role::FinalNorm, "model.embedding_norm.weight").with_gguf("token_embd_norm.weight"),
        TensorName::new(Role::MixerPreNorm, "operator_norm.weight").with_gguf("attn_norm.weight"),
        TensorName::new(Role::QueryNorm, "self_attn.q_layernorm.weight").with_gguf("attn_q_norm.weight"),
        TensorName::new(Role::KeyNorm, "self_attn.k_layernorm.weight").with_gguf("attn_k_norm.weight"),
        TensorName::new(Role::AttentionOutput, "self_attn.out_proj").with_gguf("attn_output"),
        TensorName::new(Role::Recurrent(Input), "conv.in_proj").with_gguf("shortconv.in_proj"),
        TensorName::new(Role::Recurrent(Convolution), "conv.conv.weight").with_gguf("shortconv.conv.weight"),
        TensorName::new(Role::Recurrent(ConvolutionBias), "conv.conv.bias").with_gguf("shortconv.conv.bias"),
        TensorName::new(Role::Recurrent(Output), "conv.out_proj").with_gguf("shortconv.out_proj"),
        TensorName::new(Role::FeedForwardPreNorm, "ffn_norm.weight").with_gguf("ffn_norm.weight"),
        TensorName::new(Role::Mlp(Gate), "feed_forward.w1").with_gguf("ffn_gate"),
        TensorName::new(Role::Mlp(Up), "feed_forward.w3").with_gguf("ffn_up"),
        TensorName::new(Role::Mlp(Down), "feed_forward.w2").with_gguf("ffn_down"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let mlp = MlpSpec::new(read_intermediate_size(config)?, MlpActivation::Gated(Activation::Silu));
    build_model(config, |_| FeedForward::Dense(mlp))
}

/// Builds a model in which `get_feed_forward` gives the feed-forward network of each layer index.
pub fn build_model(config: &DecoderConfig, get_feed_forward: impl Fn(usize) -> FeedForward) -> Result<ModelSpec> {
    let config = config.with_norm_epsilon("norm_eps")?;
    let reader = &config.reader;
    reader.require_default("hidden_act", "silu")?;
    reader.require_default("sliding_window", ())?;
    reader.require_default("attention_bias", false)?;
    let attention_indices = reader.get::<Vec<usize>>("full_attn_idxs")?;
    let is_attention = |index| attention_indices.as_ref().is_none_or(|indices| indices.contains(&index));
    let layer_types = config.read_layer_types("layer_types", &[SHORT_CONV, FULL_ATTENTION])?.unwrap_or_else(|| {
        (0..config.layer_count).map(|index| if is_attention(index) { FULL_ATTENTION } else { SHORT_CONV }).collect()
    });

    let mixers = config.read_short_conv_mixers(&layer_types, None)?.into_iter().enumerate();
    let layers = mixers.map(|(layer_index, mixer)| config.build_layer(mixer, get_feed_forward(layer_index)));
    let mut spec = config.build_model(layers.collect())?;
    spec.has_tied_embeddings = reader.get("tie_embedding")?.unwrap_or(spec.has_tied_embeddings);
    Ok(spec)
}

/// By default the config has the size of an ungated MLP, and a gated one with as many weights is two thirds as wide.
fn read_intermediate_size(config: &DecoderConfig) -> Result<usize> {
    let reader = &config.reader;
    let size = config.require_size(config.select_key("block_ff_dim", "intermediate_size"))?;
    if !reader.get("block_auto_adjust_ff_dim")?.unwrap_or(true) {
        return Ok(size);
    }
    let multiplier = reader.get_positive_float("block_ffn_dim_multiplier")?.unwrap_or(1.0);
    let multiple = reader.get_size("block_multiple_of")?.unwrap_or(DEFAULT_SIZE_MULTIPLE);
    match (multiplier * (2 * size / 3) as f64) as u32 {
        0 | u32::MAX => Err(reader.make_unsupported_error("block_ffn_dim_multiplier")),
        scaled_size => Ok((scaled_size as usize).next_multiple_of(multiple)),
    }
}

pub fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.copy_key::<usize>("shortconv.l_cache", "conv_L_cache")?;
    translator.set_config_value("conv_bias", translator.has_layer_tensor("shortconv.conv.bias"));
    translator.set_config_value("block_auto_adjust_ff_dim", false);
    let is_attention = translator.read_layer_presence("attention.head_count_kv")?;
    translator.set_layer_types("layer_types", [SHORT_CONV, FULL_ATTENTION], &is_attention);
    Ok(())
}
