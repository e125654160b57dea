//! Translates the metadata of llama.cpp's `gemma4` architecture.

use lowbit_formats::Result;
use serde_json::{Map, json};

use super::attention::{DEFAULT_SLIDING_ROPE_THETA, SLIDING_WINDOW_PERIOD};
use crate::config::{FULL_ATTENTION, SLIDING_ATTENTION};
use crate::gguf::MetadataTranslator;

pub fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    let shared_count: usize = translator.read_key("attention.shared_kv_layers")?.unwrap_or(0);
    translator.set_config_value("num_kv_shared_layers", shared_count);
    translate_attention(translator)?;
    translate_feed_forward(translator, translator.layer_count().saturating_sub(shared_count))?;

    translator.copy_key::<usize>("embedding_length_per_layer_input", "hidden_size_per_layer_input")?;
    let table = translator.gguf().tensors.iter().find(|tensor| tensor.name == "per_layer_token_embd.weight");
    translator.set_config_value("vocab_size_per_layer_input", json!(table.and_then(|tensor| tensor.shape.first())));
    let soft_cap = translator.read_nonzero_key("final_logit_softcapping")?;
    translator.set_config_value("final_logit_softcapping", soft_cap);
    Ok(())
}

/// Proportional RoPE has no keys. It is stored as a tensor of frequency divisors.
fn translate_attention(translator: &mut MetadataTranslator) -> Result<()> {
    let sliding_layers = translator.read_sliding_layers(SLIDING_WINDOW_PERIOD)?;
    if sliding_layers.last() == Some(&true) {
        return Err(translator.make_unsupported_error("attention.sliding_window_pattern", "full attention at the end"));
    }
    translator.set_layer_types("layer_types", [FULL_ATTENTION, SLIDING_ATTENTION], &sliding_layers);
    translator.copy_key::<usize>("attention.sliding_window", "sliding_window")?;

    let sliding_head_dim: usize = translator.require_key("attention.key_length_swa")?;
    translator.require_default("attention.value_length_swa", sliding_head_dim)?;
    translator.require_default("rope.dimension_count_swa", sliding_head_dim)?;
    let kv_head_counts = translator.read_layer_values::<usize>("attention.head_count_kv")?.unwrap_or_default();
    let mut overrides = Map::new();
    for (layer_index, &is_sliding) in sliding_layers.iter().enumerate() {
        let head_dim = if is_sliding { sliding_head_dim } else { translator.head_dim() };
        let sizes = json!({"head_dim": head_dim, "num_key_value_heads": kv_head_counts.get(layer_index)});
        overrides.insert(layer_index.to_string(), sizes);
    }
    translator.set_config_value("per_layer_config", overrides);

    let first_full_layer = sliding_layers.iter().take_while(|&&is_sliding| is_sliding).count();
    let value_names = ["attn_v", "attn_qkv"].map(|module| format!("blk.{first_full_layer}.{module}.weight"));
    let has_values = translator.gguf().tensors.iter().any(|tensor| value_names.contains(&tensor.name));
    translator.set_config_value("attention_k_eq_v", !has_values);

    let sliding_theta = translator.read_key("rope.freq_base_swa")?.unwrap_or(DEFAULT_SLIDING_ROPE_THETA);
    let parameters = translator.get_rope_parameters_mut();
    *parameters = json!({FULL_ATTENTION: parameters.take(), SLIDING_ATTENTION: {"rope_theta": sliding_theta}});
    Ok(())
}

/// The first `unshared_count` layers have their own KV cache. The others may have an MLP of twice the size.
fn translate_feed_forward(translator: &mut MetadataTranslator, unshared_count: usize) -> Result<()> {
    const SIZE_KEY: &str = "feed_forward_length";
    let sizes = translator.read_layer_values::<usize>(SIZE_KEY)?.unwrap_or_default();
    if let Some(&size) = sizes.first() {
        let is_double_wide = sizes.last() != Some(&size);
        let shared_size = if is_double_wide { size.saturating_mul(2) } else { size };
        let get_expected_size = |layer_index| if layer_index < unshared_count { size } else { shared_size };
        if !sizes.iter().copied().eq((0..sizes.len()).map(get_expected_size)) {
            return Err(translator.make_unsupported_error(SIZE_KEY, "one size, or twice that in KV-shared layers"));
        }
        translator.set_config_value("intermediate_size", size);
        translator.set_config_value("use_double_wide_mlp", is_double_wide);
    }

    let has_experts = translator.has_experts()?;
    translator.set_config_value("enable_moe_block", has_experts);
    if has_experts {
        translator.copy_key::<usize>("expert_count", "num_experts")?;
        translator.copy_key::<usize>("expert_used_count", "top_k_experts")?;
        translator.copy_key::<usize>("expert_feed_forward_length", "moe_intermediate_size")?;
    } else {
        translator.require_default("expert_feed_forward_length", 0)?;
    }
    Ok(())
}
