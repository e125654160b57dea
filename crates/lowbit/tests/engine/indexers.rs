//! The indexers of GLM's sparse attention.

use serde_json::json;

use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::support::{
    FAST, HYBRID_FIXTURE, PHASES, TOLERANCE, assert_error_contains, assert_logits_match_fixture,
    compute_max_difference, compute_mean_kl, compute_precise_logits, load_model, read_expected_logits,
};

#[test]
fn attention_is_dense_only_if_the_indexer_selects_every_position() {
    const VOCAB_SIZE: usize = 256;
    let name = "glm-moe-dsa-bf16";
    let (token_ids, dense_logits) = read_expected_logits(name, "logits_wrong_no_indexer");
    let (_, sparse_logits) = read_expected_logits(name, "logits");
    for phase in PHASES {
        let logits = load_model(&get_fixture_path(name), FAST).compute_logits(&token_ids, phase).unwrap();
        let sparse_kl = compute_mean_kl(&sparse_logits, &logits, VOCAB_SIZE);
        let dense_kl = compute_mean_kl(&dense_logits, &logits, VOCAB_SIZE);
        assert!(dense_kl > 0.5 && sparse_kl < dense_kl / 10.0, "{phase:?}: {sparse_kl} and {dense_kl}");
    }

    let directory = TestDirectory::from_fixture(name).with_config(json!({ "index_topk": token_ids.len() }));
    let logits = compute_precise_logits(directory.path(), &token_ids).unwrap();
    assert!(compute_max_difference(&logits, &dense_logits) < TOLERANCE);
}

#[test]
fn shared_indexer_layers_are_read_from_any_of_three_keys() {
    let copy_with_config = |overrides| {
        TestDirectory::from_fixture(HYBRID_FIXTURE).with_config(json!({ "indexer_types": null })).with_config(overrides)
    };
    let indexer_types = ["full", "shared", "full", "shared"];
    for overrides in [
        json!({ "indexer_types": indexer_types, "index_topk_pattern": "FFFF" }),
        json!({ "index_topk_pattern": "FSFS", "index_topk_freq": 3 }),
        json!({ "index_topk_pattern": indexer_types }),
        json!({ "index_topk_freq": 2, "index_skip_topk_offset": 1 }),
    ] {
        assert_logits_match_fixture(copy_with_config(overrides).path(), HYBRID_FIXTURE);
    }

    for (overrides, expected) in [
        (json!({}), "tensor model.layers.1.self_attn.indexer.wq_b.weight is missing"),
        (json!({ "index_topk_pattern": "FSSS" }), "layers.2.self_attn.indexer.k_norm.bias is not used"),
        (json!({ "index_topk_pattern": "FSF" }), "must have an F or an S for each of 4 layers"),
        (json!({ "index_topk_pattern": "SFSF" }), "the first layer shares an indexer"),
    ] {
        assert_error_contains(compute_precise_logits(copy_with_config(overrides).path(), &[1]), expected);
    }
}
