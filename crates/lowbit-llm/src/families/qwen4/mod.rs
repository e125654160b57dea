//! Qwen4: the layers of Qwen3.5 with hyper-connections, block-sparse attention and hashed n-gram embeddings.

mod gguf;
mod tensors;

use lowbit_compute::{Activation, RopeStyle};
use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value};

use super::{qwen3_5, qwen3_5_moe};
use crate::config::{DecoderConfig, Defaults, FULL_ATTENTION, Family, GgufArchitecture, GgufExport, Wrapper};
use crate::spec::{
    FeedForward, GatedDeltaSpec, GqaSpec, HyperConnectionSpec, LayerSpec, ModelSpec, NormSpec, RecurrentSpec,
    TokenMixer,
};

const DEFAULT_STREAM_COUNT: usize = 4;
const MAX_STREAM_COUNT: usize = 64;
const DEFAULT_RANK: usize = 320;
const DEFAULT_MOE_INDEXER_HEAD_COUNT: usize = 4;
/// The other names of `full_attention` in `layer_types`.
const SPARSE_ATTENTION_TYPES: [&str; 2] = ["indexed_attention", "qwen_sparse_attention"];

pub const FAMILY: Family = Family {
    model_type: "qwen4_text",
    class_name: "Qwen4ForCausalLM",
    defaults: Defaults { kv_head_count: Some(2), partial_rotary_factor: 1.0, ..qwen3_5::FAMILY.defaults },
    build_spec: |config| build_spec(config, FeedForward::Dense(config.read_mlp()?)),
    tensors: &tensors::TENSORS,
    gguf_architectures: &[],
    ..qwen3_5::FAMILY
};

pub const MOE_FAMILY: Family =
    Family { model_type: "qwen4_moe_text", class_name: "Qwen4MoeForCausalLM", build_spec: build_moe_spec, ..FAMILY };

pub const EXP_FAMILY: Family = Family {
    model_type: "qwen4_exp_text",
    class_name: "Qwen4ExpForCausalLM",
    gguf_architectures: &[GgufArchitecture {
        name: "qwen4exp",
        rope_style: RopeStyle::Neox,
        translate_metadata: gguf::translate_metadata,
        export: Some(GgufExport::new(&[])),
    }],
    ..MOE_FAMILY
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "qwen4",
    class_names: &["Qwen4ForConditionalGeneration"],
    text_families: &[&FAMILY],
    ..qwen3_5::WRAPPER
};

pub const MOE_WRAPPER: Wrapper = Wrapper {
    model_type: "qwen4_moe",
    class_names: &["Qwen4MoeForConditionalGeneration"],
    text_families: &[&MOE_FAMILY],
    ..qwen3_5::WRAPPER
};

pub const EXP_WRAPPER: Wrapper = Wrapper {
    model_type: "qwen4_exp",
    class_names: &["Qwen4ExpForConditionalGeneration"],
    text_families: &[&EXP_FAMILY],
    ..qwen3_5::WRAPPER
};

fn build_moe_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let mut values = config.reader.values.clone();
    values.entry("indexer_n_heads").or_insert(DEFAULT_MOE_INDEXER_HEAD_COUNT.into());
    let config = DecoderConfig { reader: ConfigReader { values: &values, ..config.reader }, ..*config };

    let mut moe = qwen3_5_moe::read_experts(&config)?;
    moe.routing.normalizes_weights = config.reader.get("norm_topk_prob")?.unwrap_or(true);
    build_spec(&config, FeedForward::Moe(moe))
}

fn build_spec(config: &DecoderConfig, feed_forward: FeedForward) -> Result<ModelSpec> {
    let values = rename_layer_types(&config.reader);
    let reader = ConfigReader { values: &values, ..config.reader };
    let norm = NormSpec { has_unit_offset: true, ..config.norm };
    let config = DecoderConfig { reader, norm, has_pre_norms: false, ..*config };

    let stream_count = reader.get_size("hc_count")?.unwrap_or(DEFAULT_STREAM_COUNT);
    if !(2..=MAX_STREAM_COUNT).contains(&stream_count) {
        return Err(reader.make_error(format!("hc_count must be from 2 to {MAX_STREAM_COUNT}, not {stream_count}")));
    }
    let rank = reader.get_size("hc_lowrank")?.unwrap_or(DEFAULT_RANK);

    let gqa = qwen3_5::read_attention(&config)?;
    let attention = TokenMixer::Gqa(GqaSpec { indexer: Some(config.read_block_indexer(&gqa)?), ..gqa });
    let delta = GatedDeltaSpec { gate_activation: read_gate_activation(&config)?, ..config.read_gated_delta()? };
    let delta = TokenMixer::Recurrent(RecurrentSpec::GatedDelta(delta));

    let ngram_embeddings = config.read_ngram_embeddings(stream_count * config.hidden_size)?;
    let mut layers = Vec::with_capacity(config.layer_count);
    for (is_delta, ngram_embedding) in config.read_gated_delta_layers()?.into_iter().zip(ngram_embeddings) {
        if ngram_embedding.is_some() && !is_delta {
            return Err(reader.make_error("ple_layer_ids has a layer whose type is not linear_attention"));
        }
        let mixer = if is_delta { delta.clone() } else { attention.clone() };
        layers.push(LayerSpec { ngram_embedding, ..config.build_layer(mixer, feed_forward.clone()) });
    }
    let hyper_connection = Some(HyperConnectionSpec { stream_count, rank, norm });
    Ok(ModelSpec { hyper_connection, ..config.build_model(layers)? })
}

/// Returns the config with Qwen3.5's name for the attention layers.
fn rename_layer_types(reader: &ConfigReader) -> Map<String, Value> {
    let mut values = reader.values.clone();
    for layer_type in values.get_mut("layer_types").and_then(Value::as_array_mut).into_iter().flatten() {
        if layer_type.as_str().is_some_and(|name| SPARSE_ATTENTION_TYPES.contains(&name)) {
            *layer_type = FULL_ATTENTION.into();
        }
    }
    values
}

/// Reads the activation on the output gate of the gated delta rule.
fn read_gate_activation(config: &DecoderConfig) -> Result<Activation> {
    const KEY: &str = "output_gate_type";
    match config.reader.get::<String>(KEY)?.as_deref() {
        None => config.read_activation(),
        Some("silu") => Ok(Activation::Silu),
        Some("sigmoid") => Ok(Activation::Sigmoid),
        Some(_) => Err(config.reader.make_unsupported_error(KEY)),
    }
}
