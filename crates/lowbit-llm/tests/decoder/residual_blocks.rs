//! Tests shared KV caches, per-layer embeddings, hyper-connections and n-gram embeddings in Gemma 4 and Qwen4.

use std::fs;

use lowbit_compute::Cpu;
use lowbit_llm::{Phase, Sequence, TensorKind, WeightSummary};
use serde_json::{Value, json};

use crate::support::{FAST, Fixture, assert_error_contains, compute_logits, get_fixture_path, read_reference};

const GEMMA: &str = "gemma4-shared-kv";
const QWEN: &str = "qwen4-exp";

/// Copies the multimodal fixture `name`, and sets the keys of `overrides` in its `text_config`.
fn override_text_config(name: &str, overrides: &Value) -> Fixture {
    let config: Value = serde_json::from_slice(&fs::read(get_fixture_path(name).join("config.json")).unwrap()).unwrap();
    let mut text_config = config["text_config"].as_object().unwrap().clone();
    text_config.extend(overrides.as_object().unwrap().clone());
    Fixture::new(name, json!({ "text_config": text_config }))
}

#[test]
fn last_logits_are_the_same_bits_when_other_rows_are_pruned() {
    // The first steps are shorter than an n-gram, and than the history of the dilated convolution.
    const STEP_LENGTHS: [usize; 4] = [1, 1, 5, 70];
    for name in [GEMMA, QWEN, "qwen4-moe"] {
        let decoder = Fixture::new(name, json!({})).load_decoder(FAST);
        let token_ids = read_reference(name).token_ids;
        let all_logits = compute_logits(&decoder, &mut Sequence::default(), &token_ids, Phase::Prefill);

        let mut sequence = Sequence::default();
        let mut remaining_ids = token_ids.as_slice();
        for length in STEP_LENGTHS {
            decoder.run_sequence(&mut sequence, remaining_ids.split_off(..length).unwrap(), Phase::Prefill, 0).unwrap();
        }
        decoder.run_sequence(&mut sequence, remaining_ids, Phase::Prefill, 2).unwrap();
        assert_eq!(sequence.logits(), &all_logits[all_logits.len() - 2 * decoder.spec().vocab_size..], "{name}");
    }
}

#[test]
fn layers_that_share_a_kv_cache_add_no_memory() {
    let device = Cpu::new(FAST).unwrap();
    let spec = Fixture::new(GEMMA, json!({})).open_files().unwrap().config;
    let sources = Vec::from_iter(spec.iter_token_mixers().map(|mixer| mixer.get_kv_source_layer()));
    assert_eq!(sources, [None, None, None, Some(1), Some(2)]);

    let mut unshared_spec = spec.clone();
    unshared_spec.layers.truncate(3);
    assert_eq!(spec.compute_kv_bytes_per_token(&device), unshared_spec.compute_kv_bytes_per_token(&device));
}

#[test]
fn embedding_tables_are_listed_as_lookup_tables() {
    // Gemma has 64 rows of 12 channels for each of 5 layers. Qwen's heads have 31, 37, 41 and 43 rows of 6 channels.
    for (name, weight_count) in [(GEMMA, 64 * 12 * 5), (QWEN, 152 * 6)] {
        let tensors = Fixture::new(name, json!({})).open_files().unwrap().list_tensors(None, false).unwrap();
        assert_eq!(
            WeightSummary::from_tensors(&tensors).sum_by_kind(TensorKind::LookupTable).weight_count,
            weight_count
        );
    }
}

#[test]
fn ngram_fixtures_cover_the_reset_at_the_end_of_a_sequence() {
    const EOS_TOKEN_ID: u32 = 2;
    for name in [QWEN, "qwen4-moe"] {
        let token_ids = read_reference(name).token_ids;
        assert!(token_ids[..token_ids.len() - 3].contains(&EOS_TOKEN_ID), "{name}");
    }
}

#[test]
fn hash_constants_that_disagree_with_the_config_are_rejected() {
    let files = override_text_config(QWEN, &json!({ "seed": 5 })).open_files().unwrap();
    assert_error_contains(files.list_tensors(None, false), "layer_multipliers");
}

#[test]
fn invalid_settings_are_rejected_by_name() {
    let cases = [
        (GEMMA, json!({ "use_bidirectional_attention": "all" }), "use_bidirectional_attention"),
        (GEMMA, json!({ "num_kv_shared_layers": 3 }), "num_kv_shared_layers"),
        (GEMMA, json!({ "num_kv_shared_layers": 99 }), "num_kv_shared_layers"),
        (GEMMA, json!({ "per_layer_config": { "2": { "head_dim": 24 } } }), "num_kv_shared_layers"),
        (GEMMA, json!({ "per_layer_config": { "5": { "head_dim": 24 } } }), "per_layer_config"),
        (GEMMA, json!({ "per_layer_config": { "0": { "sliding_window": 4 } } }), "sliding_window"),
        (GEMMA, json!({ "per_layer_config": { "0": { "num_key_value_heads": 0 } } }), "num_key_value_heads"),
        (GEMMA, json!({ "vocab_size_per_layer_input": 63 }), "vocab_size_per_layer_input"),
        (GEMMA, json!({ "hidden_size_per_layer_input": u64::MAX }), "hidden_size_per_layer_input"),
        (GEMMA, json!({ "final_logit_softcapping": 0 }), "final_logit_softcapping"),
        (GEMMA, json!({ "enable_moe_block": true, "num_experts": 2, "top_k_experts": 3 }), "top_k_experts"),
        (QWEN, json!({ "hc_count": 1 }), "hc_count"),
        (QWEN, json!({ "output_gate_type": "relu" }), "output_gate_type"),
        (QWEN, json!({ "ple_layer_ids": [0] }), "ple_layer_ids"),
        (QWEN, json!({ "ple_layer_ids": [3] }), "linear_attention"),
        (QWEN, json!({ "ple_embed_dim": 25 }), "ple_embed_dim"),
        (QWEN, json!({ "ple_conv_kernel_size": 1000 }), "ple_conv_kernel_size"),
        (QWEN, json!({ "ngram_size": 1 }), "ngram_size"),
        (QWEN, json!({ "heads_per_ngram": 1 << 20 }), "heads_per_ngram"),
        (QWEN, json!({ "eos_token_id": [] }), "eos_token_id"),
    ];
    for (name, overrides, expected) in cases {
        assert_error_contains(override_text_config(name, &overrides).open_files(), expected);
    }
}
