//! Tests the config keys of Nemotron, Granite 4, LFM2 and LFM3.

use serde_json::json;

use crate::support::{Fixture, TOLERANCE, assert_error_contains, measure_error};

#[test]
fn equivalent_keys_give_the_same_logits() {
    let published_rope = json!({
        "full_attention": { "rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5 },
        "sliding_attention": { "rope_theta": 100.0 },
        "rope_type": "default",
    });
    let cases = [
        ("granite4-hybrid", json!({ "mamba_d_head": "auto", "time_step_limit": null })),
        ("granite4-hybrid", json!({ "layer_types": null, "layers_block_type": ["mamba", "full_attention", "mamba"] })),
        ("granite4-mamba", json!({ "layer_types": null, "mamba_d_head": null })),
        ("nemotron-h", json!({ "n_groups": 1, "mamba_n_groups": 2, "conv_kernel": 2, "mamba_d_conv": 4 })),
        ("lfm2", json!({ "layer_types": null, "full_attn_idxs": [1], "intermediate_size": null, "block_ff_dim": 43 })),
        ("lfm2", json!({ "tie_word_embeddings": false, "tie_embedding": true })),
        ("lfm3", json!({ "rope_parameters": published_rope, "conv_L_cache": null })),
    ];
    for (name, overrides) in cases {
        assert!(measure_error(&Fixture::new(name, overrides.clone()), name) < TOLERANCE, "{name}: {overrides}");
    }
}

#[test]
fn settings_without_tensors_are_applied() {
    let cases = [
        ("granite4-hybrid", json!({ "position_embedding_type": "rope" })),
        ("granite4-mamba", json!({ "time_step_limit": null })),
        ("nemotron-h", json!({ "mamba_dt_limit": [0.0, 0.1] })),
        ("nemotron-h", json!({ "layer_norm_epsilon": 0.1 })),
        ("nemotron-h-moe", json!({ "norm_topk_prob": false })),
        ("lfm2", json!({ "norm_eps": 0.1 })),
        ("lfm2-moe", json!({ "routed_scaling_factor": 2.0 })),
        ("lfm3", json!({ "sliding_window": 12 })),
    ];
    for (name, overrides) in cases {
        assert!(measure_error(&Fixture::new(name, overrides.clone()), name) > 10.0 * TOLERANCE, "{name}: {overrides}");
    }
}

#[test]
fn invalid_settings_are_rejected_by_name() {
    let cases = [
        ("granite4-hybrid", "mamba_n_groups", json!(3)),
        ("granite4-hybrid", "mamba_n_heads", json!(0)),
        ("granite4-hybrid", "mamba_d_state", json!(1 << 28)),
        ("granite4-hybrid", "mamba_d_head", json!("wide")),
        ("granite4-hybrid", "time_step_limit", json!([1.0, 0.5])),
        ("granite4-hybrid", "layer_types", json!(["mamba", "attention"])),
        ("granite4-hybrid", "layer_types", json!(["mamba", "sliding_attention", "mamba"])),
        ("nemotron-h", "hybrid_override_pattern", json!("M-*M")),
        ("nemotron-h", "hybrid_override_pattern", json!("M-*MX")),
        ("nemotron-h", "mamba_hidden_act", json!("gelu")),
        ("nemotron-h", "sliding_window", json!(8)),
        ("lfm2", "conv_L_cache", json!(0)),
        ("lfm2", "block_ffn_dim_multiplier", json!(1e30)),
        ("lfm2", "hidden_act", json!("relu2")),
        ("lfm2", "sliding_window", json!(8)),
        ("lfm3", "rope_parameters", json!({ "rope_theta": 1000.0 })),
    ];
    for (name, key, value) in cases {
        assert_error_contains(Fixture::new(name, json!({ key: value })).open_files(), key);
    }
}
