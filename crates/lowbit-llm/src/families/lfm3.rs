//! LFM3: LFM2 with post-norms, a gate on each attention head, sliding-window layers and proportional RoPE.

use lowbit_compute::{OutputGate, RopeStyle};
use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value, json};

use super::lfm2;
use crate::config::GgufFeature::{RopeDivisors, SlidingWindows};
use crate::config::{
    DecoderConfig, Defaults, FULL_ATTENTION, Family, GgufArchitecture, GgufExport, PROPORTIONAL_TYPE, SHORT_CONV,
    SLIDING_ATTENTION, Wrapper, read_rope_type, replace_rope_parameters,
};
use crate::gguf::MetadataTranslator;
use crate::spec::{Alias, FeedForward, ModelSpec, TensorName, TensorRole as Role, TensorTable};

const DEFAULT_SLIDING_WINDOW: usize = 256;
const DEFAULT_CONVOLUTION_WIDTH: usize = 7;
/// The default types of layers 1 to 4, which later layers repeat. Layer 0 is a convolution.
const DEFAULT_LAYER_TYPES: [&str; 4] = [SHORT_CONV, FULL_ATTENTION, SHORT_CONV, SLIDING_ATTENTION];

pub const FAMILY: Family = Family {
    model_type: "lfm3",
    class_name: "Lfm3ForCausalLM",
    defaults: Defaults { kv_head_count: Some(4), head_dim: Some(128), ..lfm2::FAMILY.defaults },
    extra_keys: &["partial_rotary_factor"],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "lfm3",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[SlidingWindows, RopeDivisors])),
    }],
    supports_nvfp4_export: true,
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "lfm3_vl",
    class_names: &["Lfm3VlForConditionalGeneration"],
    text_families: &[&FAMILY],
    ..lfm2::WRAPPER
};

const TENSORS: TensorTable = TensorTable {
    base: Some(&lfm2::TENSORS),
    rows: &[
        TensorName::new(Role::FinalNorm, "model.embedding_norm.weight").with_gguf("output_norm.weight"),
        TensorName::new(Role::MixerPostNorm, "post_operator_norm.weight").with_gguf("post_attention_norm.weight"),
        TensorName::new(Role::FeedForwardPostNorm, "post_ffn_norm.weight").with_gguf("post_ffw_norm.weight"),
        TensorName::new(Role::QueryNorm, "self_attn.q_norm.weight").with_gguf("attn_q_norm.weight"),
        TensorName::new(Role::KeyNorm, "self_attn.k_norm.weight").with_gguf("attn_k_norm.weight"),
        TensorName::new(Role::AttentionOutput, "self_attn.o_proj").with_gguf("attn_output"),
        TensorName::new(Role::AttentionGate, "self_attn.g_proj")
            .with_gguf("attn_gate")
            .with_aliases(&[Alias::Published("self_attn.gate_proj")]),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let mut values = replace_rope_parameters(&config.reader, read_rope_parameters(&config.reader)?.into());
    values.entry("conv_L_cache").or_insert(DEFAULT_CONVOLUTION_WIDTH.into());
    let reader = ConfigReader { values: &values, ..config.reader };
    let has_post_norms = reader.get("use_sandwich_norm")?.unwrap_or(true);
    let config = DecoderConfig { reader, has_post_norms, ..*config }.with_norm_epsilon("norm_eps")?;

    let layer_types = config.read_layer_types("layer_types", &DEFAULT_LAYER_TYPES)?.unwrap_or_else(|| {
        [SHORT_CONV].into_iter().chain(DEFAULT_LAYER_TYPES.into_iter().cycle()).take(config.layer_count).collect()
    });
    let window = reader.get_size("sliding_window")?.unwrap_or(DEFAULT_SLIDING_WINDOW);
    let mixers = config.read_short_conv_mixers(&layer_types, Some(window))?.into_iter();
    reader.require_default("hidden_act", "silu")?;
    let mlp = config.read_mlp()?;
    let mut spec =
        config.build_model(mixers.map(|mixer| config.build_layer(mixer, FeedForward::Dense(mlp))).collect())?;
    let output_gate = reader.get("use_attention_gate")?.unwrap_or(true).then_some(OutputGate::PerHead);
    spec.iter_gqa_layers_mut().for_each(|gqa| gqa.output_gate = output_gate);
    Ok(spec)
}

/// Published configs name the type `default` where their own modeling code, and llama.cpp, compute `proportional`.
/// The two are equal unless there is a `partial_rotary_factor`, which transformers ignores for `default`.
fn read_rope_parameters(reader: &ConfigReader) -> Result<Map<String, Value>> {
    reader.require_default("rope_scaling", ())?;
    let defaults = json!({
        FULL_ATTENTION: { "rope_theta": 1e6, "partial_rotary_factor": 0.5 },
        SLIDING_ATTENTION: { "rope_theta": 1e4 },
    });
    let parameters = reader.values.get("rope_parameters").filter(|value| !value.is_null()).unwrap_or(&defaults);
    let mut by_layer_type = Map::new();
    for layer_type in [FULL_ATTENTION, SLIDING_ATTENTION] {
        let Some(mut values) = parameters[layer_type].as_object().cloned() else { continue };
        if read_rope_type(&ConfigReader { values: &values, ..*reader })? == "default" {
            values.insert("rope_type".into(), PROPORTIONAL_TYPE.into());
        }
        by_layer_type.insert(layer_type.into(), values.into());
    }
    if by_layer_type.is_empty() { Err(reader.make_unsupported_error("rope_parameters")) } else { Ok(by_layer_type) }
}

/// The unrotated pairs of full attention are in the tensor of RoPE frequency divisors.
fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    lfm2::translate_metadata(translator)?;
    translator.copy_key::<usize>("attention.sliding_window", "sliding_window")?;
    translator.set_config_value("use_sandwich_norm", translator.has_layer_tensor("post_ffw_norm.weight"));
    translator.set_config_value("use_attention_gate", translator.has_layer_tensor("attn_gate.weight"));
    let is_attention = translator.read_layer_presence("attention.head_count_kv")?;
    let layer_types = is_attention.into_iter().zip(translator.read_sliding_layers(1)?).map(|flags| match flags {
        (false, _) => SHORT_CONV,
        (true, false) => FULL_ATTENTION,
        (true, true) => SLIDING_ATTENTION,
    });
    translator.set_config_value("layer_types", Value::from_iter(layer_types));

    let sliding_theta: f64 = translator.require_key("rope.freq_base_swa")?;
    let parameters = translator.get_rope_parameters_mut();
    *parameters = json!({ FULL_ATTENTION: parameters, SLIDING_ATTENTION: { "rope_theta": sliding_theta } });
    Ok(())
}
