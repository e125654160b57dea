//! Gemma 4: wider heads in full attention, shared KV caches, per-layer embeddings, and experts beside the dense MLP.

mod attention;
mod gguf;
mod tensors;

use lowbit_compute::{RopeStyle, Routing};
use lowbit_formats::Result;

use super::gemma3_text;
use crate::config::GgufFeature::{RopeDivisors, SlidingWindows};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, Wrapper};
use crate::spec::{FeedForward, MlpSpec, ModelSpec, MoeSpec, PerLayerEmbeddingSpec, TokenMixer};
use attention::read_attention_layers;

const DEFAULT_WINDOW: usize = 512;
const DEFAULT_UNIFIED_WINDOW: usize = 1024;
const DEFAULT_PER_LAYER_SIZE: usize = 256;
const DEFAULT_PER_LAYER_ROW_COUNT: usize = 262_144;
const MAX_PER_LAYER_SIZE: usize = 1 << 16;

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    class_name: "Gemma4ForCausalLM",
    defaults: gemma3_text::FAMILY.defaults,
    extra_keys: &["final_logit_softcapping", "use_bidirectional_attention"],
    build_spec: |config| {
        let spec = build_spec(config, DEFAULT_WINDOW, config.reader.get_flag("enable_moe_block")?)?;
        Ok(ModelSpec { per_layer_embedding: read_per_layer_embedding(config, spec.vocab_size)?, ..spec })
    },
    tensors: &tensors::TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "gemma4",
        rope_style: RopeStyle::Neox,
        translate_metadata: gguf::translate_metadata,
        export: Some(GgufExport::new(&[SlidingWindows, RopeDivisors])),
    }],
    supports_nvfp4_export: true,
};

/// The model without a vision encoder. It never has experts or per-layer embeddings.
pub const UNIFIED_FAMILY: Family = Family {
    model_type: "gemma4_unified_text",
    class_name: "Gemma4UnifiedForCausalLM",
    defaults: Defaults { max_position_embeddings: 262_144, ..FAMILY.defaults },
    build_spec: |config| build_spec(config, DEFAULT_UNIFIED_WINDOW, false),
    gguf_architectures: &[],
    ..FAMILY
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "gemma4",
    class_names: &["Gemma4ForConditionalGeneration"],
    text_families: &[&FAMILY],
    default_sizes: &[],
    has_tied_embeddings: true,
};

pub const UNIFIED_WRAPPER: Wrapper = Wrapper {
    model_type: "gemma4_unified",
    class_names: &["Gemma4UnifiedForConditionalGeneration"],
    text_families: &[&UNIFIED_FAMILY],
    ..WRAPPER
};

fn build_spec(config: &DecoderConfig, default_window: usize, has_experts: bool) -> Result<ModelSpec> {
    const BIDIRECTIONAL_KEY: &str = "use_bidirectional_attention";
    let reader = &config.reader;
    // Bidirectional attention among the tokens of an image does not affect text.
    reader
        .require_default(BIDIRECTIONAL_KEY, "vision")
        .or_else(|_| reader.require_default(BIDIRECTIONAL_KEY, false))?;

    let config = DecoderConfig { has_post_norms: true, ..*config };
    let mlp = config.read_mlp()?;
    let shared_mlp_multiplier = if reader.get_flag("use_double_wide_mlp")? { 2 } else { 1 };
    let mut layers = Vec::with_capacity(config.layer_count);
    for gqa in read_attention_layers(&config, default_window)? {
        let multiplier = if gqa.kv_source_layer.is_some() { shared_mlp_multiplier } else { 1 };
        let mlp = MlpSpec { intermediate_size: multiplier * mlp.intermediate_size, ..mlp };
        let feed_forward =
            if has_experts { FeedForward::Moe(read_experts(&config, mlp)?) } else { FeedForward::Dense(mlp) };
        layers.push(config.build_layer(TokenMixer::Gqa(gqa), feed_forward));
    }
    Ok(ModelSpec {
        has_layer_output_scales: true,
        embedding_multiplier: (config.hidden_size as f64).sqrt() as f32,
        logit_soft_cap: reader.get_positive_float("final_logit_softcapping")?.map(|cap| cap as f32),
        ..config.build_model(layers)?
    })
}

/// Reads the experts that run in parallel with `mlp`.
fn read_experts(config: &DecoderConfig, mlp: MlpSpec) -> Result<MoeSpec> {
    let expert_count = config.require_size("num_experts")?;
    let experts_per_token = config.require_size("top_k_experts")?;
    if experts_per_token > expert_count {
        let message = format!("top_k_experts {experts_per_token} exceeds num_experts {expert_count}");
        return Err(config.reader.make_error(message));
    }
    let intermediate_size = config.require_size("moe_intermediate_size")?;
    Ok(MoeSpec {
        shared_expert: Some(mlp),
        branch_norm: Some(config.norm),
        has_expert_scales: true,
        ..MoeSpec::new(expert_count, intermediate_size, mlp.activation, Routing::new(experts_per_token))
    })
}

fn read_per_layer_embedding(config: &DecoderConfig, vocab_size: usize) -> Result<Option<PerLayerEmbeddingSpec>> {
    const SIZE_KEY: &str = "hidden_size_per_layer_input";
    const ROW_COUNT_KEY: &str = "vocab_size_per_layer_input";
    let reader = &config.reader;
    // An absent key takes the default, whereas null and 0 mean that there are no such embeddings.
    let size = match reader.get::<usize>(SIZE_KEY)? {
        None if !reader.values.contains_key(SIZE_KEY) => DEFAULT_PER_LAYER_SIZE,
        None | Some(0) => return Ok(None),
        Some(size @ ..=MAX_PER_LAYER_SIZE) => size,
        Some(size) => {
            return Err(reader.make_error(format!("{SIZE_KEY} must be at most {MAX_PER_LAYER_SIZE}, not {size}")));
        }
    };
    let row_count = reader.get_size(ROW_COUNT_KEY)?.unwrap_or(DEFAULT_PER_LAYER_ROW_COUNT);
    if row_count < vocab_size {
        return Err(reader.make_error(format!("{ROW_COUNT_KEY} {row_count} is less than vocab_size {vocab_size}")));
    }
    Ok(Some(PerLayerEmbeddingSpec { size, row_count, activation: config.read_activation()?, norm: config.norm }))
}
