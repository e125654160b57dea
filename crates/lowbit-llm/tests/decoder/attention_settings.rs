//! Tests the config keys of RoPE and attention in Ministral 3, Phi-3, OLMo 3, Muse Glimmer and Qwen4.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Fixture, TOLERANCE, assert_error_contains, get_fixture_path, measure_error};

/// Copies the fixture `name`, and applies `edit` to its config's object `key`.
fn edit_config(name: &str, key: &str, edit: impl FnOnce(&mut Value)) -> Fixture {
    let config: Value = serde_json::from_slice(&fs::read(get_fixture_path(name).join("config.json")).unwrap()).unwrap();
    let mut value = config[key].clone();
    edit(&mut value);
    Fixture::new(name, json!({ key: value }))
}

#[test]
fn ministral3_applies_its_query_scale() {
    let edit = |text_config: &mut Value| text_config["rope_parameters"]["llama_4_scaling_beta"] = json!(0.0);
    assert!(measure_error(&edit_config("ministral3", "text_config", edit), "ministral3") > 100.0 * TOLERANCE);
}

#[test]
fn mistral_text_model_rejects_the_query_scale_by_name() {
    let fixture = edit_config("ministral3", "text_config", |text_config| text_config["model_type"] = json!("mistral"));
    assert_error_contains(fixture.open_files(), "llama_4_scaling_beta");
}

#[test]
fn phi3_reads_the_keys_of_published_configs() {
    for rope_type in ["longrope", "su", "yarn"] {
        let overrides = json!({
            "rope_parameters": null,
            "rope_theta": 1000.0,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {
                "type": rope_type,
                "short_factor": [1.0, 1.125, 1.25, 1.5, 1.75, 2.0],
                "long_factor": [1, 2, 3, 4, 5, 6],
            },
        });
        assert!(measure_error(&Fixture::new("phi4-mini", overrides), "phi4-mini") < TOLERANCE, "{rope_type}");
    }
}

#[test]
fn longrope_limits_the_context_unless_its_factors_are_equal() {
    let get_context_length = |fixture: Fixture| fixture.open_files().unwrap().config.max_context_length;
    assert_eq!(get_context_length(Fixture::new("phi4-mini", json!({}))), 256);

    let edit = |parameters: &mut Value| parameters["short_factor"] = parameters["long_factor"].clone();
    assert_eq!(get_context_length(edit_config("phi4-mini", "rope_parameters", edit)), 1024);
}

#[test]
fn invalid_rope_parameters_are_rejected_by_name() {
    for (key, value) in [
        ("short_factor", json!([1.0, 2.0])),
        ("short_factor", json!([1, 1, 1, 1, 1, 0])),
        ("long_factor", Value::Null),
        ("short_mscale", json!(1.2)),
        ("partial_rotary_factor", json!(1.5)),
        ("partial_rotary_factor", json!(0.01)),
        ("partial_rotary_factor", json!(0.2)),
    ] {
        let fixture = edit_config("phi4-mini", "rope_parameters", |parameters| parameters[key] = value);
        assert_error_contains(fixture.open_files(), key);
    }
}

#[test]
fn partial_rope_is_rejected_in_a_family_without_it() {
    let edit = |parameters: &mut Value| parameters["full_attention"]["partial_rotary_factor"] = json!(0.4);
    assert_error_contains(edit_config("olmo3", "rope_parameters", edit).open_files(), "partial_rotary_factor");
}

#[test]
fn olmo3_applies_rope_scaling_only_to_full_attention() {
    let overrides = json!({
        "rope_parameters": null,
        "rope_theta": 1000.0,
        "rope_scaling": { "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128 },
        "layer_types": null,
    });
    assert!(measure_error(&Fixture::new("olmo3", overrides), "olmo3") < TOLERANCE);
}

#[test]
fn muse_glimmer_counts_default_layer_types_from_the_last_layer() {
    let fixture = edit_config("muse-glimmer", "text_config", |text_config| {
        text_config["layer_types"] = Value::Null;
        text_config["layer_rope_theta"] = Value::Null;
    });
    assert!(measure_error(&fixture, "muse-glimmer") < TOLERANCE);
}

#[test]
fn muse_glimmer_applies_its_settings() {
    for (key, value) in [("layer_rope_theta", json!([1000, 1000, 1000, 1000, 0])), ("post_norm_eps", json!(0.1))] {
        let fixture = edit_config("muse-glimmer", "text_config", |text_config| text_config[key] = value);
        assert!(measure_error(&fixture, "muse-glimmer") > 100.0 * TOLERANCE, "{key}");
    }
}

#[test]
fn muse_glimmer_rejects_layer_thetas_that_transformers_would_ignore() {
    for thetas in [json!([0, 1000, 500, 1000, 0]), json!([0, 1000])] {
        let fixture = edit_config("muse-glimmer", "text_config", |config| config["layer_rope_theta"] = thetas);
        assert_error_contains(fixture.open_files(), "layer_rope_theta");
    }
}

#[test]
fn qwen4_applies_its_indexer_budget() {
    let fixture = edit_config("qwen4", "text_config", |text_config| text_config["indexer_budget"] = json!(1024));
    assert!(measure_error(&fixture, "qwen4") > 100.0 * TOLERANCE);
}

#[test]
fn invalid_block_indexer_settings_are_rejected_by_name() {
    for (key, value) in [
        ("indexer_compress_ratio", 1),
        ("indexer_compress_ratio", 6),
        ("indexer_budget", 66),
        ("indexer_kv_heads", 2),
        ("indexer_head_dim", 1),
    ] {
        let fixture = edit_config("qwen4", "text_config", |text_config| text_config[key] = json!(value));
        assert_error_contains(fixture.open_files(), key);
    }
}
