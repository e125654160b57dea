//! Muse Glimmer: gated attention with unweighted QK-norm, sliding-window layers with RoPE between full-attention layers
//! without it, post-norms, normalized embeddings and soft-capped logits.

use lowbit_compute::{OutputGate, RopeStyle};
use lowbit_formats::Result;
use serde_json::json;

use super::{llama, olmo3};
use crate::config::GgufFeature::{QueryScaleInNorm, SlidingWindows};
use crate::config::{
    DecoderConfig, Defaults, FULL_ATTENTION, Family, GgufArchitecture, GgufExport, SLIDING_ATTENTION, Wrapper,
};
use crate::gguf::MetadataTranslator;
use crate::spec::{FeedForward, GqaSpec, ModelSpec, NormSpec, TensorName, TensorRole as Role, TensorTable};

const FULL_ATTENTION_INTERVAL: usize = 4;
const DEFAULT_SLIDING_WINDOW: usize = 2048;
const DEFAULT_QK_SCALE: f64 = 3.87;
const DEFAULT_POST_NORM_EPSILON: f64 = 1e-8;
const DEFAULT_LOGIT_SCALE: f64 = 0.196_116_135_138_184_04;
const DEFAULT_LOGIT_SOFT_CAP: f64 = 20.0;

pub const FAMILY: Family = Family {
    model_type: "muse_glimmer_text",
    class_name: "MuseGlimmerTextModel",
    defaults: Defaults {
        kv_head_count: Some(2),
        head_dim: Some(128),
        max_position_embeddings: 131_072,
        norm_epsilon: 1e-5,
        activation_key: "hidden_activation",
        ..llama::DEFAULTS
    },
    extra_keys: &["final_logit_softcapping"],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "muse-glimmer",
        rope_style: RopeStyle::Interleaved,
        translate_metadata,
        export: Some(GgufExport::new(&[SlidingWindows, QueryScaleInNorm])),
    }],
    // transformers has no class for the text model with its LM head.
    supports_nvfp4_export: false,
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "muse_glimmer",
    class_names: &["MuseGlimmerForConditionalGeneration"],
    text_families: &[&FAMILY],
    default_sizes: &[],
    has_tied_embeddings: false,
};

const TENSORS: TensorTable = TensorTable {
    base: Some(&olmo3::TENSORS),
    rows: &[
        TensorName::new(Role::AttentionGate, "self_attn.gate_proj").with_gguf("attn_gate"),
        TensorName::new(Role::FeedForwardPreNorm, "pre_feedforward_layernorm.weight").with_gguf("ffn_norm.weight"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let reader = &config.reader;
    let get_float = |key, default| reader.get_positive_float(key).map(|value| value.unwrap_or(default) as f32);
    let plain_norm = config.norm;
    let config = DecoderConfig { norm: NormSpec { has_unit_offset: true, ..plain_norm }, ..*config };
    let post_norm = NormSpec { epsilon: get_float("post_norm_eps", DEFAULT_POST_NORM_EPSILON)?, ..config.norm };

    // By default, full attention is in every fourth layer from the last, and only the other layers have RoPE.
    let is_sliding = |index: usize| !(config.layer_count - 1 - index).is_multiple_of(FULL_ATTENTION_INTERVAL);
    let window = reader.get_size("sliding_window")?.unwrap_or(DEFAULT_SLIDING_WINDOW);
    let attention_layers = config.read_gqa_layers_with_bias(&config.read_layer_windows(Some(window), is_sliding)?)?;
    let has_rope = config.read_layer_rope_flags("layer_rope_theta", is_sliding)?;
    let qk_scale = get_float("qk_scale_factor", DEFAULT_QK_SCALE)?;
    let attention_layers = attention_layers.into_iter().zip(has_rope).map(|(gqa, has_rope)| GqaSpec {
        rope: gqa.rope.filter(|_| has_rope),
        softmax_scale: gqa.softmax_scale * qk_scale,
        qk_norm: Some(plain_norm.to_unweighted()),
        output_gate: Some(OutputGate::PerChannel),
        ..gqa
    });

    let mut spec = config.build_gqa_model(attention_layers, FeedForward::Dense(config.read_mlp()?))?;
    for layer in &mut spec.layers {
        layer.token_mixer.iter_mut().for_each(|sublayer| sublayer.post_norm = Some(post_norm));
        layer.feed_forward.iter_mut().for_each(|sublayer| sublayer.post_norm = Some(post_norm));
    }
    spec.embedding_norm = Some(plain_norm.to_unweighted());
    spec.final_norm = plain_norm;
    spec.logit_scale = get_float("output_multiplier", DEFAULT_LOGIT_SCALE)?;
    spec.logit_soft_cap = Some(get_float("final_logit_softcapping", DEFAULT_LOGIT_SOFT_CAP)?);
    Ok(spec)
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.copy_key::<usize>("attention.sliding_window", "sliding_window")?;
    translator.copy_key::<f64>("logit_scale", "output_multiplier")?;
    translator.copy_key::<f64>("final_logit_softcapping", "final_logit_softcapping")?;
    let is_sliding = translator.read_sliding_layers(FULL_ATTENTION_INTERVAL)?;
    translator.set_layer_types("layer_types", [FULL_ATTENTION, SLIDING_ATTENTION], &is_sliding);
    let theta = translator.get_rope_parameters_mut()["rope_theta"].clone();
    let thetas = is_sliding.iter().map(|&is_sliding| if is_sliding { theta.clone() } else { json!(0) });
    translator.set_config_value("layer_rope_theta", Vec::from_iter(thetas));

    // The converter adds weights to the QK-norms, and `qk_scale_factor` is in those of the queries.
    translator.set_config_value("qk_scale_factor", 1.0);
    translator.adjust_spec = Some(|spec| {
        spec.iter_gqa_layers_mut().flat_map(|gqa| &mut gqa.qk_norm).for_each(|norm| norm.has_weight = true);
    });
    Ok(())
}
