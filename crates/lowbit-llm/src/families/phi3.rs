//! Phi-3 and Phi-4: Llama with fused projections, and optional partial RoPE and LongRoPE.

use lowbit_compute::RopeStyle;
use lowbit_formats::{ConfigReader, Result};
use serde_json::json;

use super::{llama, qwen2};
use crate::config::{
    DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, LONGROPE_TYPE, ORIGINAL_CONTEXT_KEY,
    read_rope_parameters, read_rope_type, replace_rope_parameters,
};
use crate::gguf::MetadataTranslator;
use crate::spec::MlpProjection::{Gate, Up};
use crate::spec::{Alias, FeedForward, Fusion, ModelSpec, TensorName, TensorRole as Role, TensorTable};
use crate::weights::LONGROPE_TENSORS;

const DEFAULT_CONTEXT_LENGTH: usize = 4096;

pub const FAMILY: Family = Family {
    model_type: "phi3",
    class_name: "Phi3ForCausalLM",
    defaults: Defaults { max_position_embeddings: DEFAULT_CONTEXT_LENGTH, norm_epsilon: 1e-5, ..llama::DEFAULTS },
    extra_keys: &["partial_rotary_factor", LONGROPE_TYPE],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "phi3",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[]).with_limit(qwen2::find_unusual_head_dim)),
    }],
    supports_nvfp4_export: true,
};

const fn build_qkv_name(role: Role, name: &'static str, gguf_name: &'static str) -> TensorName {
    TensorName::new(role, name)
        .with_aliases(&[Alias::Fused("self_attn.qkv_proj", Fusion::Qkv)])
        .with_gguf(gguf_name)
        .with_gguf_aliases(llama::GGUF_QKV)
}

const fn build_gate_up_name(role: Role, name: &'static str) -> TensorName {
    TensorName::new(role, name)
        .with_aliases(&[Alias::Fused("mlp.gate_up_proj", Fusion::GateUp)])
        .with_gguf_aliases(&[Alias::Fused("ffn_up", Fusion::GateUp)])
}

const TENSORS: TensorTable = TensorTable {
    base: Some(&llama::TENSORS),
    rows: &[
        build_qkv_name(Role::Query, "self_attn.q_proj", "attn_q"),
        build_qkv_name(Role::Key, "self_attn.k_proj", "attn_k"),
        build_qkv_name(Role::Value, "self_attn.v_proj", "attn_v"),
        build_gate_up_name(Role::Mlp(Gate), "mlp.gate_proj"),
        build_gate_up_name(Role::Mlp(Up), "mlp.up_proj"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    // Early checkpoints have other names for LongRoPE.
    let mut parameters = read_rope_parameters(&config.reader)?.unwrap_or_default();
    if matches!(read_rope_type(&ConfigReader { values: &parameters, ..config.reader })?.as_str(), "su" | "yarn") {
        parameters.insert("rope_type".into(), LONGROPE_TYPE.into());
    }
    let mut values = replace_rope_parameters(&config.reader, parameters.into());
    values.entry(ORIGINAL_CONTEXT_KEY).or_insert(DEFAULT_CONTEXT_LENGTH.into());
    let config = DecoderConfig { reader: ConfigReader { values: &values, ..config.reader }, ..*config };

    // Published configs spell full attention as a window that is longer than the context.
    let window = config.reader.get_size("sliding_window")?.filter(|&window| window < config.max_position_embeddings);
    let attention_layers = config.read_gqa_layers(&config.read_uniform_windows(window)?)?;
    config.build_gqa_model(attention_layers, FeedForward::Dense(config.read_mlp()?))
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    let sliding_window = translator.read_key::<usize>("attention.sliding_window")?.filter(|&window| window != 0);
    translator.set_config_value("sliding_window", sliding_window);
    translator.translate_partial_rope(1.0)?;
    if !translator.gguf().tensors.iter().any(|tensor| tensor.name.starts_with("rope_factors")) {
        return Ok(());
    }

    translator.copy_key::<usize>("rope.scaling.original_context_length", ORIGINAL_CONTEXT_KEY)?;
    let attention_factor = translator.read_key("rope.scaling.attn_factor")?.unwrap_or(1.0);
    for (name, key) in LONGROPE_TENSORS {
        if let Some(divisors) = translator.read_tensor(name)? {
            let parameters = translator.get_rope_parameters_mut();
            parameters["rope_type"] = json!(LONGROPE_TYPE);
            parameters["attention_factor"] = json!(attention_factor);
            parameters[key] = json!(divisors);
        }
    }
    Ok(())
}
