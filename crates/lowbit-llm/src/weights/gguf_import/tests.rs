use lowbit_compute::RopeStyle;
use lowbit_formats::gguf::TensorEntry;
use serde_json::json;

use super::*;

const NO_TENSORS: TensorReader = &|_| Ok(None);

/// Builds the header of a small model. `extra_keys` get the architecture prefix, and a null value removes a key.
fn build_gguf(architecture: &str, extra_keys: Value, extra_tensors: &[&str]) -> Gguf {
    let mut keys = json!({
        "block_count": 2, "context_length": 128, "embedding_length": 64, "feed_forward_length": 96,
        "attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5_f32,
    });
    extra_keys.as_object().unwrap().iter().for_each(|(key, value)| keys[key] = value.clone());
    let keys = keys.as_object().unwrap().iter().filter(|(_, value)| !value.is_null());
    let keys = keys.map(|(key, value)| (format!("{architecture}.{key}"), value.clone()));
    let build_entry = |&name: &&str| TensorEntry { name: name.into(), shape: vec![256, 64], ..TensorEntry::default() };
    Gguf {
        metadata: keys.chain([("general.architecture".into(), architecture.into())]).collect(),
        tensors: ["token_embd.weight"].iter().chain(extra_tensors).map(build_entry).collect(),
        ..Gguf::default()
    }
}

fn assert_config_contains(gguf: &Gguf, expected: Value) {
    let values = translate_metadata(gguf, NO_TENSORS).unwrap().values;
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(values.get(key), Some(value), "{key} of {:?}", gguf.metadata);
    }
}

fn assert_error_contains(gguf: &Gguf, expected: &str) {
    let message = translate_metadata(gguf, NO_TENSORS).err().unwrap().to_string();
    assert!(message.contains(expected), "{expected}: {message}");
}

#[test]
fn architecture_selects_rope_style() {
    for (name, expected) in [
        ("llama", RopeStyle::Interleaved),
        ("granite", RopeStyle::Interleaved),
        ("qwen2", RopeStyle::Neox),
        ("qwen3", RopeStyle::Neox),
        ("bitnet-b1.58", RopeStyle::Neox),
        ("bitnet-25", RopeStyle::Neox),
    ] {
        let mut spec = read_spec(&build_gguf(name, json!({}), &[]), NO_TENSORS).unwrap();
        assert!(spec.iter_gqa_layers_mut().all(|gqa| gqa.rope_style == expected), "{name}");
    }
}

#[test]
fn sizes_come_from_keys_defaults_and_tensors() {
    let expected = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "max_position_embeddings": 128,
        "rms_norm_eps": f64::from(1e-5_f32), "hidden_act": "silu", "sliding_window": null,
        "tie_word_embeddings": true, "attention_bias": false, "mlp_bias": false,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    });
    assert_eq!(
        Value::Object(translate_metadata(&build_gguf("llama", json!({}), &[]), NO_TENSORS).unwrap().values),
        expected
    );

    let keys = json!({
        "vocab_size": 300, "attention.head_count_kv": 2, "expert_count": 0, "expert_used_count": 0,
        "attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 32,
    });
    let expected = json!({
        "vocab_size": 300, "num_key_value_heads": 2, "head_dim": 32,
        "tie_word_embeddings": false, "attention_bias": true, "mlp_bias": true,
    });
    assert_config_contains(
        &build_gguf("llama", keys, &["output.weight", "blk.0.attn_q.bias", "blk.0.ffn_up.bias"]),
        expected,
    );
}

#[test]
fn architecture_selects_family() {
    let assert_translation =
        |architecture, keys, expected| assert_config_contains(&build_gguf(architecture, keys, &[]), expected);
    assert_translation(
        "llama",
        json!({"attention.sliding_window": 8}),
        json!({"model_type": "mistral", "sliding_window": 8}),
    );
    assert_translation(
        "llama",
        json!({"expert_count": 8, "expert_used_count": 2}),
        json!({"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": null}),
    );
    for name in ["qwen2", "qwen3"] {
        assert_translation(name, json!({}), json!({"model_type": name}));
    }
    assert_translation(
        "qwen3moe",
        json!({"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 32}),
        json!({"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 32, "norm_topk_prob": true}),
    );
    assert_translation(
        "granite",
        json!({"embedding_scale": 12.0, "residual_scale": 0.5, "logit_scale": 6.0}),
        json!({
            "model_type": "granite", "attention_multiplier": 0.25,
            "embedding_multiplier": 12.0, "residual_multiplier": 0.5, "logits_scaling": 6.0,
        }),
    );
    assert_translation(
        "granitemoe",
        json!({"expert_count": 32, "expert_used_count": 8, "attention.scale": 0.125}),
        json!({"model_type": "granitemoe", "num_local_experts": 32, "attention_multiplier": 0.125}),
    );
    for name in ["bitnet-b1.58", "bitnet-25"] {
        assert_translation(name, json!({}), json!({"model_type": "bitnet", "hidden_act": "relu2"}));
    }
}

#[test]
fn rope_scaling_keys_map_to_rope_parameters() {
    let assert_translation = |keys, mut rope: Value| {
        rope["rope_theta"] = json!(10_000.0);
        assert_config_contains(&build_gguf("qwen2", keys, &[]), json!({"rope_parameters": rope}));
    };
    assert_translation(
        json!({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
        json!({"rope_type": "default"}),
    );
    assert_translation(
        json!({"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}),
        json!({"rope_type": "default"}),
    );
    assert_translation(
        json!({"rope.scale_linear": 2.0, "rope.scaling.original_context_length": 64}),
        json!({"rope_type": "linear", "factor": 2.0}),
    );
    assert_translation(
        json!({
            "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 32, "rope.scaling.yarn_beta_fast": 16.0,
        }),
        json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 16.0}),
    );
}

#[test]
fn unsupported_keys_are_rejected_by_name() {
    for (architecture, key, value) in [
        ("llama", "block_count", Value::Null),
        ("llama", "attention.head_count", json!(0)),
        ("llama", "attention.head_count_kv", json!([2, 4])),
        ("llama", "attention.value_length", json!(8)),
        ("llama", "attention.causal", json!(false)),
        ("llama", "rope.dimension_count", json!(8)),
        ("llama", "rope.freq_base", json!("NaN")),
        ("llama", "rope.scaling.type", json!("longrope")),
        ("llama", "logit_scale", json!(2.0)),
        ("qwen2", "expert_count", json!(4)),
        ("qwen3", "attn_logit_softcapping", json!(50.0)),
        ("granite", "rope.scaling.finetuned", json!(false)),
        ("granite", "expert_shared_feed_forward_length", json!(64)),
    ] {
        assert_error_contains(&build_gguf(architecture, json!({key: value}), &[]), &format!("{architecture}.{key}"));
    }
    for key in ["other.hadamard.version", "general.Rotation", "general.type"] {
        let mut gguf = build_gguf("qwen3", json!({}), &[]);
        gguf.metadata.insert(key.into(), json!("adapter"));
        assert_error_contains(&gguf, key);
    }
    for name in ["mamba", "gemma2", "rwkv7"] {
        let expected = format!("general.architecture {name:?} is not supported");
        assert_error_contains(&build_gguf(name, json!({}), &[]), &expected);
    }
}

#[test]
fn yarn_attn_factor_is_ignored_only_under_yarn() {
    let mut keys = json!({"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0});
    let expected = read_spec(&build_gguf("qwen3", keys.clone(), &[]), NO_TENSORS).unwrap();
    keys["rope.scaling.yarn_attn_factor"] = json!(0.878);
    assert_eq!(read_spec(&build_gguf("qwen3", keys.clone(), &[]), NO_TENSORS).unwrap(), expected);

    keys["rope.scaling.type"] = json!("linear");
    assert_error_contains(&build_gguf("qwen3", keys, &[]), "yarn_attn_factor");
}
