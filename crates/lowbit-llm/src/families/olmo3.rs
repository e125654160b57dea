//! OLMo 3: post-norms only, QK-norm across all heads, and three sliding-window layers to each full-attention layer.

use lowbit_compute::{QkNormScope, RopeStyle};
use lowbit_formats::{ConfigReader, Result};
use serde_json::json;

use super::{llama, qwen2, qwen3};
use crate::config::GgufFeature::SlidingWindows;
use crate::config::{
    DecoderConfig, Defaults, FULL_ATTENTION, Family, GgufArchitecture, GgufExport, SLIDING_ATTENTION,
    read_sliding_window, split_rope_by_layer_type,
};
use crate::gguf::MetadataTranslator;
use crate::spec::{FeedForward, GqaSpec, ModelSpec, TensorName, TensorRole as Role, TensorTable};

const FULL_ATTENTION_INTERVAL: usize = 4;

pub const FAMILY: Family = Family {
    model_type: "olmo3",
    class_name: "Olmo3ForCausalLM",
    defaults: Defaults { rope_theta: 5e5, norm_epsilon: 1e-5, ..llama::DEFAULTS },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "olmo2",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[SlidingWindows]).with_limit(qwen2::find_unusual_head_dim)),
    }],
    supports_nvfp4_export: true,
};

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&qwen3::TENSORS),
    rows: &[
        TensorName::new(Role::MixerPostNorm, "post_attention_layernorm.weight").with_gguf("post_attention_norm.weight"),
        TensorName::new(Role::FeedForwardPostNorm, "post_feedforward_layernorm.weight")
            .with_gguf("post_ffw_norm.weight"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let values = split_rope_by_layer_type(&config.reader, None)?;
    let reader = ConfigReader { values: &values, ..config.reader };
    let config = DecoderConfig { reader, has_pre_norms: false, has_post_norms: true, ..*config };

    let is_sliding = |layer_index: usize| !(layer_index + 1).is_multiple_of(FULL_ATTENTION_INTERVAL);
    let windows = config.read_layer_windows(read_sliding_window(&reader)?, is_sliding)?;
    let attention_layers = qwen3::read_attention_layers(&config, &windows)?.into_iter();
    let attention_layers = attention_layers.map(|gqa| GqaSpec { qk_norm_scope: QkNormScope::AllHeads, ..gqa });
    config.build_gqa_model(attention_layers, FeedForward::Dense(config.read_mlp()?))
}

/// GGUF's `olmo2` architecture also stores OLMo 2, which has no sliding window.
fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    let sliding_window = translator.read_key::<usize>("attention.sliding_window")?.filter(|&window| window != 0);
    translator.set_config_value("sliding_window", sliding_window);
    if sliding_window.is_some() {
        let is_sliding = translator.read_sliding_layers(FULL_ATTENTION_INTERVAL)?;
        translator.set_layer_types("layer_types", [FULL_ATTENTION, SLIDING_ATTENTION], &is_sliding);
    }

    // RoPE scaling applies only to full attention.
    let sliding_theta = translator.read_key::<f64>("rope.freq_base_swa")?;
    let parameters = translator.get_rope_parameters_mut();
    let sliding_theta = sliding_theta.or(parameters["rope_theta"].as_f64());
    *parameters = json!({ FULL_ATTENTION: parameters, SLIDING_ATTENTION: { "rope_theta": sliding_theta } });
    Ok(())
}
