//! GLM-5: DeepSeek-V3 with DeepSeek sparse attention, in which a layer may share the previous layer's indexer.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::{deepseek_v3, llama};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, read_mla};
use crate::gguf::MetadataTranslator;
use crate::spec::{IndexerSpec, MlaSpec, ModelSpec, TensorName, TensorRole as Role, TensorTable, TokenMixer};

const DEFAULT_GROUP_COUNT: usize = 1;
const DEFAULT_SKIP_TOP_K_OFFSET: usize = 2;
const INDEXER_TYPES: [&str; 2] = ["shared", "full"];
/// llama.cpp assumes GLM-5.2's shared indexers for a file that lists none and has at least this context length.
const MIN_SHARED_INDEXER_CONTEXT: usize = 1 << 20;

pub const FAMILY: Family = Family {
    model_type: "glm_moe_dsa",
    class_name: "GlmMoeDsaForCausalLM",
    defaults: Defaults { max_position_embeddings: 202_752, norm_epsilon: 1e-5, ..llama::DEFAULTS },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "glm-dsa",
        rope_style: RopeStyle::Interleaved,
        translate_metadata,
        export: Some(GgufExport::new(&[])),
    }],
    supports_nvfp4_export: true,
};

const TENSORS: TensorTable = TensorTable {
    base: Some(&deepseek_v3::TENSORS),
    rows: &[
        TensorName::new(Role::IndexerQuery, "self_attn.indexer.wq_b").with_gguf("indexer.attn_q_b"),
        TensorName::new(Role::IndexerKey, "self_attn.indexer.wk").with_gguf("indexer.attn_k"),
        TensorName::new(Role::IndexerHeadWeights, "self_attn.indexer.weights_proj").with_gguf("indexer.proj"),
        TensorName::new(Role::IndexerKeyNorm, "self_attn.indexer.k_norm.weight").with_gguf("indexer.k_norm.weight"),
        TensorName::new(Role::IndexerKeyNormBias, "self_attn.indexer.k_norm.bias").with_gguf("indexer.k_norm.bias"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let reader = &config.reader;
    reader.require_default("mlp_bias", false)?;
    reader.require_default("rope_interleave", true)?;
    reader.require_default("indexer_rope_interleave", true)?;
    reader.require_default("sliding_window", ())?;
    // Both names mean sparse attention, so the list is only validated.
    reader.get_layer_types("layer_types", ["indexed_attention", "deepseek_sparse_attention"], config.layer_count)?;

    let mla = MlaSpec { q_lora_rank: Some(config.require_size("q_lora_rank")?), ..read_mla(config)? };
    let head_count = config.require_size("index_n_heads")?;
    let head_dim = config.require_size("index_head_dim")?;
    let top_k = config.require_size("index_topk")?;
    if head_dim < mla.qk_rope_head_dim {
        return Err(reader.make_error("index_head_dim is less than qk_rope_head_dim"));
    }
    let has_indexer = read_indexer_layers(config)?;
    if !has_indexer[0] {
        return Err(reader.make_error("the first layer shares an indexer, but no layer precedes it"));
    }

    let feed_forwards = deepseek_v3::read_feed_forwards(config, DEFAULT_GROUP_COUNT, DEFAULT_GROUP_COUNT)?;
    let layers = has_indexer.into_iter().zip(feed_forwards).map(|(has_indexer, feed_forward)| {
        let indexer = IndexerSpec { head_count, head_dim, top_k, is_shared: !has_indexer };
        config.build_layer(TokenMixer::Mla(MlaSpec { indexer: Some(indexer), ..mla.clone() }), feed_forward)
    });
    Ok(config.build_model(layers.collect())?.with_mtp(deepseek_v3::MTP))
}

/// Returns whether each layer has its own indexer. In order of precedence, this comes from `indexer_types`,
/// `index_topk_pattern` or `index_topk_freq`.
fn read_indexer_layers(config: &DecoderConfig) -> Result<Vec<bool>> {
    let &DecoderConfig { reader, layer_count, .. } = config;
    if let Some(has_indexer) = reader.get_layer_types("indexer_types", INDEXER_TYPES, layer_count)? {
        return Ok(has_indexer);
    }
    if let Some(pattern) = reader.values.get("index_topk_pattern").and_then(|pattern| pattern.as_str()) {
        if pattern.len() != layer_count || !pattern.chars().all(|letter| "FS".contains(letter)) {
            let message = format!("index_topk_pattern must have an F or an S for each of {layer_count} layers");
            return Err(reader.make_error(message));
        }
        return Ok(pattern.chars().map(|letter| letter == 'F').collect());
    }
    if let Some(has_indexer) = reader.get_layer_types("index_topk_pattern", INDEXER_TYPES, layer_count)? {
        return Ok(has_indexer);
    }
    let interval = reader.get::<usize>("index_topk_freq")?.unwrap_or(1).max(1);
    let offset = reader.get("index_skip_topk_offset")?.unwrap_or(DEFAULT_SKIP_TOP_K_OFFSET);
    Ok((0..layer_count).map(|index| (index + 1).saturating_sub(offset).is_multiple_of(interval)).collect())
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    deepseek_v3::translate_metadata(translator)?;
    translator.copy_key::<usize>("attention.indexer.head_count", "index_n_heads")?;
    translator.copy_key::<usize>("attention.indexer.key_length", "index_head_dim")?;
    translator.copy_key::<usize>("attention.indexer.top_k", "index_topk")?;
    if let Some(has_indexer) = translator.read_layer_values("attention.indexer.types")? {
        translator.set_layer_types("indexer_types", INDEXER_TYPES, &has_indexer);
    } else if translator.require_key::<usize>("context_length")? >= MIN_SHARED_INDEXER_CONTEXT {
        translator.set_config_value("index_topk_freq", 4);
        translator.set_config_value("index_skip_topk_offset", 3);
    }
    Ok(())
}
