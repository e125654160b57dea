//! Translates the metadata of llama.cpp's `qwen4exp` architecture.

use lowbit_formats::Result;
use serde_json::json;

use crate::config::{NGRAM_HEAD_SIZES_KEY, NGRAM_MULTIPLIERS_KEY, NGRAM_ROW_COUNT_KEY};
use crate::families::qwen3_5_moe;
use crate::gguf::MetadataTranslator;

pub fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.translate_tiled_gated_delta()?;
    qwen3_5_moe::translate_experts(translator, "qwen4_exp_text")?;
    // GGUF has no key for this activation.
    translator.set_config_value("output_gate_type", "sigmoid");
    translator.copy_key::<usize>("hyper_connection.count", "hc_count")?;
    translator.copy_key::<usize>("hyper_connection.low_rank", "hc_lowrank")?;
    translate_indexer(translator)?;
    translate_ngram_embedding(translator)
}

fn translate_indexer(translator: &mut MetadataTranslator) -> Result<()> {
    const KEY: &str = "attention.compress_ratios";
    translator.copy_key::<usize>("attention.indexer.head_count", "indexer_n_heads")?;
    translator.copy_key::<usize>("attention.indexer.key_length", "indexer_head_dim")?;
    translator.copy_key::<usize>("attention.indexer.top_k", "indexer_budget")?;

    // llama.cpp computes dense attention in a layer whose ratio is 0, though the layer has an indexer.
    let ratios = translator.read_layer_values::<usize>(KEY)?.unwrap_or_default();
    let ratio = ratios.iter().copied().max().unwrap_or(0);
    let tensors = &translator.gguf().tensors;
    let has_indexer = |layer_index: usize| {
        let name = format!("blk.{layer_index}.indexer.k_norm.weight");
        tensors.iter().any(|tensor| tensor.name == name)
    };
    if ratio == 0 || ratios.iter().enumerate().any(|(index, &layer_ratio)| layer_ratio != ratio && has_indexer(index)) {
        return Err(translator.make_unsupported_error(KEY, "one positive ratio in all attention layers"));
    }
    translator.set_config_value("indexer_compress_ratio", ratio);
    Ok(())
}

fn translate_ngram_embedding(translator: &mut MetadataTranslator) -> Result<()> {
    let layer_index = match translator.read_key::<Vec<u32>>("ple.layers")?.as_deref() {
        None | Some([]) => return Ok(()),
        Some(&[layer_index]) => layer_index,
        Some(_) => return Err(translator.make_unsupported_error("ple.layers", "at most one layer")),
    };
    translator.set_config_value("ple_layer_ids", json!([u64::from(layer_index) + 1]));
    translator.copy_key::<usize>("ple.ngram_size", "ngram_size")?;
    translator.copy_key::<usize>("ple.heads_per_ngram", "heads_per_ngram")?;
    translator.copy_key::<usize>("ple.conv_kernel", "ple_conv_kernel_size")?;
    translator.copy_key::<u32>("ple.eos_token_id", "eos_token_id")?;
    // This token stands for the patches of an image.
    translator.read_key::<u32>("ple.image_token_id")?;

    let multipliers: Vec<u64> = translator.require_key("ple.layer_multipliers")?;
    let head_sizes: Vec<u32> = translator.require_key("ple.head_vocab_sizes")?;
    let head_offsets: Vec<u64> = translator.require_key("ple.head_offsets")?;
    let expected_offsets =
        head_sizes.iter().scan(0, |end: &mut u64, &size| Some(std::mem::replace(end, *end + u64::from(size))));
    if !expected_offsets.eq(head_offsets) {
        return Err(translator.make_unsupported_error("ple.head_offsets", "consecutive ranges of rows"));
    }

    let head_dim: usize = translator.require_key("embedding_length_per_layer_input")?;
    let table = translator.gguf().tensors.iter().find(|tensor| tensor.name == "per_layer_token_embd.weight");
    translator.set_config_value("ple_embed_dim", head_dim.saturating_mul(head_sizes.len()));
    translator.set_config_value("split_ngram_parts", 1);
    translator.set_config_value(NGRAM_ROW_COUNT_KEY, json!(table.and_then(|tensor| tensor.shape.first())));
    translator.set_config_value(NGRAM_MULTIPLIERS_KEY, multipliers);
    translator.set_config_value(NGRAM_HEAD_SIZES_KEY, head_sizes);
    Ok(())
}
