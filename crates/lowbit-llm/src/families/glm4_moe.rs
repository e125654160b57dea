//! GLM-4.5 to GLM-4.7: grouped-query attention with RoPE on half of each head, and DeepSeek-V3's experts.

use lowbit_compute::RopeStyle;
use lowbit_formats::{ConfigReader, Result};

use super::{deepseek_v3, llama};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport};
use crate::gguf::MetadataTranslator;
use crate::spec::{GqaSpec, ModelSpec, TensorName, TensorRole as Role, TensorTable, TokenMixer};

const DEFAULT_PARTIAL_ROTARY_FACTOR: f64 = 0.5;
const DEFAULT_ROUTED_SCALING_FACTOR: f64 = 1.0;
const DEFAULT_GROUP_COUNT: usize = 1;
const DEFAULT_DENSE_LAYER_COUNT: usize = 1;

pub const FAMILY: Family = Family {
    model_type: "glm4_moe",
    class_name: "Glm4MoeForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(8),
        max_position_embeddings: 131_072,
        partial_rotary_factor: DEFAULT_PARTIAL_ROTARY_FACTOR,
        norm_epsilon: 1e-5,
        ..llama::DEFAULTS
    },
    extra_keys: &["partial_rotary_factor"],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "glm4moe",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[])),
    }],
    supports_nvfp4_export: true,
};

const TENSORS: TensorTable = TensorTable {
    base: Some(&deepseek_v3::TENSORS),
    rows: &[TensorName::new(Role::FeedForwardPreNorm, "post_attention_layernorm.weight")
        .with_gguf("post_attention_norm.weight")],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let mut values = config.reader.values.clone();
    values.entry("routed_scaling_factor").or_insert(DEFAULT_ROUTED_SCALING_FACTOR.into());
    values.entry("first_k_dense_replace").or_insert(DEFAULT_DENSE_LAYER_COUNT.into());
    let reader = ConfigReader { values: &values, ..config.reader };
    let config = DecoderConfig { reader, ..*config };

    let has_qkv_bias = reader.get_flag("attention_bias")?;
    let qk_norm = reader.get_flag("use_qk_norm")?.then_some(config.norm);
    let attention_layers = config.read_gqa_layers(&config.read_full_attention_windows()?)?.into_iter();
    let mixers = attention_layers.map(|gqa| TokenMixer::Gqa(GqaSpec { has_qkv_bias, qk_norm, ..gqa }));

    let feed_forwards = deepseek_v3::read_feed_forwards(&config, DEFAULT_GROUP_COUNT, DEFAULT_GROUP_COUNT)?;
    let layers = mixers.zip(feed_forwards).map(|(mixer, feed_forward)| config.build_layer(mixer, feed_forward));
    Ok(config.build_model(layers.collect())?.with_mtp(deepseek_v3::MTP))
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.set_config_value("use_qk_norm", translator.has_layer_tensor("attn_q_norm.weight"));
    translator.translate_partial_rope(1.0)?;
    translator.translate_sigmoid_moe()
}
