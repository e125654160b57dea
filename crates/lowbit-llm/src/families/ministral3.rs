//! Ministral 3: Mistral with YaRN, and queries that are scaled up beyond the original context.

use lowbit_compute::{QueryScaling, RopeStyle};
use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value, json};

use super::{llama, mistral};
use crate::config::GgufFeature::{RopeDivisors, YarnBetas, YarnLogMultiplier};
use crate::config::{
    DecoderConfig, Defaults, FULL_ATTENTION, Family, GgufArchitecture, GgufExport, ORIGINAL_CONTEXT_KEY,
    read_rope_parameters, replace_rope_parameters,
};
use crate::gguf::MetadataTranslator;
use crate::spec::{FeedForward, GqaSpec, ModelSpec};

/// The RoPE parameter that holds [`QueryScaling::beta`].
const BETA_KEY: &str = "llama_4_scaling_beta";

pub const FAMILY: Family = Family {
    model_type: "ministral3",
    class_name: "Ministral3ForCausalLM",
    defaults: Defaults {
        head_dim: Some(128),
        max_position_embeddings: 262_144,
        norm_epsilon: 1e-5,
        ..mistral::FAMILY.defaults
    },
    extra_keys: &[],
    build_spec,
    tensors: &llama::TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "mistral3",
        rope_style: RopeStyle::Interleaved,
        translate_metadata,
        export: Some(GgufExport::new(&[RopeDivisors, YarnBetas, YarnLogMultiplier])),
    }],
    supports_nvfp4_export: true,
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let mut parameters = read_rope_parameters(&config.reader)?.unwrap_or_else(build_default_rope_parameters);
    let beta = ConfigReader { values: &parameters, ..config.reader }.get::<f32>(BETA_KEY)?;
    parameters.remove(BETA_KEY);
    let values = replace_rope_parameters(&config.reader, parameters.into());
    let config = DecoderConfig { reader: ConfigReader { values: &values, ..config.reader }, ..*config };

    let interval = config.read_rope_config(FULL_ATTENTION)?.original_context_length;
    let query_scaling = beta.map(|beta| QueryScaling { beta, interval });
    let windows = config.read_uniform_windows(config.reader.get_size("sliding_window")?)?;
    let attention_layers = config.read_gqa_layers(&windows)?.into_iter().map(|gqa| GqaSpec { query_scaling, ..gqa });
    config.build_gqa_model(attention_layers, FeedForward::Dense(config.read_mlp()?))
}

fn build_default_rope_parameters() -> Map<String, Value> {
    let parameters = [
        ("rope_type", json!("yarn")),
        ("rope_theta", json!(1e6)),
        ("factor", json!(16.0)),
        (ORIGINAL_CONTEXT_KEY, json!(16_384)),
        ("mscale", json!(1.0)),
        ("mscale_all_dim", json!(1.0)),
        (BETA_KEY, json!(0.1)),
    ];
    parameters.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

/// GGUF's `mistral3` architecture also stores Mistral Small 3, which has none of these keys.
fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    let mscale_all_dim = translator.read_nonzero_key("rope.scaling.yarn_log_multiplier")?;
    let beta = translator.read_nonzero_key("attention.temperature_scale")?;
    let original_length = translator.read_key::<usize>("rope.scaling.original_context_length")?;

    let parameters = translator.get_rope_parameters_mut();
    parameters[BETA_KEY] = json!(beta);
    parameters[ORIGINAL_CONTEXT_KEY] = json!(original_length.filter(|&length| length != 0));
    if parameters["rope_type"] == "yarn" {
        parameters["mscale"] = json!(1.0);
        parameters["mscale_all_dim"] = json!(mscale_all_dim);
    }
    Ok(())
}
