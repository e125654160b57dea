//! Tests the config keys of gpt-oss, GLM-4.5 and MiniMax M2.

use serde_json::json;

use crate::support::{Fixture, TOLERANCE, assert_error_contains, measure_error};

#[test]
fn absent_keys_take_the_defaults_of_transformers() {
    for (name, overrides) in [
        ("gpt-oss", json!({ "attention_bias": null, "layer_types": null, "swiglu_alpha": null, "swiglu_limit": null })),
        ("glm4-moe", json!({ "first_k_dense_replace": null, "n_group": null, "rope_parameters": null })),
        ("minimax-m2", json!({ "rope_parameters": null, "scoring_func": null })),
    ] {
        assert!(measure_error(&Fixture::new(name, overrides), name) < TOLERANCE, "{name}");
    }
}

/// A setting whose fixture matched without it would be untested.
#[test]
fn gpt_oss_fixtures_depend_on_the_swiglu_constants() {
    for (name, overrides) in [
        ("gpt-oss", json!({ "swiglu_limit": 100.0 })),
        ("gpt-oss-mxfp4", json!({ "swiglu_limit": null })),
        ("gpt-oss-mxfp4", json!({ "swiglu_alpha": null })),
    ] {
        assert!(measure_error(&Fixture::new(name, overrides), name) > 100.0 * TOLERANCE, "{name}");
    }
}

#[test]
fn unsupported_settings_are_rejected_by_name() {
    for (name, key, value) in [
        ("gpt-oss", "swiglu_limit", json!(-1.0)),
        ("gpt-oss", "num_experts_per_tok", json!(6)),
        ("glm4-moe", "scoring_func", json!("softmax")),
        ("minimax-m2", "attn_type_list", json!([1, 0])),
        ("minimax-m2", "qk_norm_type", json!("per_head")),
        ("minimax-m2", "shared_intermediate_size", json!(16)),
        ("minimax-m2", "use_routing_bias", json!(false)),
    ] {
        assert_error_contains(Fixture::new(name, json!({ key: value })).open_files(), key);
    }
}
