//! Tensors and config keys that cannot change the logits are accepted.

use lowbit::Phase;
use safetensors::Dtype;
use serde_json::json;

use crate::fixtures::{Tensor, TestDirectory};
use crate::support::{FAST, assert_error_contains, assert_logits_match_fixture, compute_precise_logits, load_model};

#[test]
fn training_tensors_are_skipped() {
    let add_tensors = |names: &[&str], tensor: Tensor| {
        let entries = names.iter().map(|&name| (name.into(), tensor.clone()));
        TestDirectory::from_fixture("llama-bf16").edit_tensors(|tensors| tensors.extend(entries))
    };
    let head = Tensor::from_floats(&[1, 128], &[1.0; 128]);
    let heads = add_tensors(&["v_head.summary.weight", "v_head.summary.bias", "score.weight"], head.clone());
    assert_logits_match_fixture(heads.path(), "llama-bf16");
    let state = add_tensors(&["model.layers.0.mlp.up_proj._extra_state"], Tensor::new(Dtype::U8, &[0], Vec::new()));
    assert_logits_match_fixture(state.path(), "llama-bf16");

    for name in ["model.layers.0.score.weight", "model.layers.0.self_attn.q_proj.lora_A.weight"] {
        assert_error_contains(compute_precise_logits(add_tensors(&[name], head.clone()).path(), &[1]), name);
    }
}

#[test]
fn yarn_attn_factor_is_ignored_as_in_transformers() {
    let directory = TestDirectory::from_fixture("qwen2-yarn");
    let mut parameters = directory.read_config()["rope_parameters"].take();
    parameters["attn_factor"] = json!(0.878);
    assert_logits_match_fixture(directory.with_config(json!({"rope_parameters": parameters})).path(), "qwen2-yarn");
}

#[test]
fn dual_chunk_attention_limits_the_context_to_where_it_has_no_effect() {
    let copy_with_config =
        |config| TestDirectory::from_fixture("qwen3-bf16").with_config(json!({"dual_chunk_attention_config": config}));
    for (config, max_length) in [
        (json!({"chunk_size": 200, "local_size": 20, "sparse_attention_enabled": true}), 200),
        (json!({"chunk_size": 200, "local_size": 110}), 180),
        (json!({"chunk_size": 200, "local_size": 20, "original_max_position_embeddings": 190}), 190),
    ] {
        let directory = copy_with_config(config);
        assert_logits_match_fixture(directory.path(), "qwen3-bf16");

        let model = load_model(directory.path(), FAST);
        assert_eq!(model.decoder().spec().max_context_length, max_length);
        assert_error_contains(model.compute_logits(&vec![5; max_length + 1], Phase::Prefill), &max_length.to_string());
    }

    let invalid = copy_with_config(json!({"chunk_size": 20, "local_size": 20}));
    assert_error_contains(compute_precise_logits(invalid.path(), &[1]), "dual_chunk_attention_config");
}
