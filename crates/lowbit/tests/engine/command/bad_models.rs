//! A corrupt or unsupported model produces one error message, which names the file and the cause.

use safetensors::Dtype;
use serde_json::json;

use super::{CommandExt, build_command};
use crate::fixtures::{CONFIG_FILE, INDEX_FILE, Tensor, TestDirectory, WEIGHTS_FILE};

const FLOAT_FIXTURE: &str = "mistral-window";
const NVFP4_FIXTURE: &str = "qwen3-modelopt-nvfp4";

#[track_caller]
fn assert_error_names_file(directory: &TestDirectory, file: &str, expected_message: &str) {
    let expected_message = format!("{}: {expected_message}", directory.join(file));
    build_command("logits @ --ids 1,2 -o @", &[directory.path(), &directory.join("out.npy")])
        .assert_fails_with(&expected_message);
}

#[test]
fn every_command_rejects_a_corrupt_model() {
    let directory = TestDirectory::from_fixture(FLOAT_FIXTURE).with_file(WEIGHTS_FILE, "");
    for arguments in
        ["run @ -p Hi", "quantize @ -o @", "eval @ --text @", "bench @", "logits @ --ids 1 -o @", "inspect @"]
    {
        let other = directory.join(if arguments.starts_with("eval") { CONFIG_FILE } else { "out" });
        build_command(arguments, &[directory.path(), &other]).assert_fails_with("model.safetensors: the file is empty");
    }
}

#[test]
fn truncated_empty_missing_and_lfs_pointer_files_are_rejected() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 28604\n";
    for (name, file, truncation_message) in [
        (FLOAT_FIXTURE, CONFIG_FILE, "invalid JSON: EOF"),
        (FLOAT_FIXTURE, WEIGHTS_FILE, "the file is truncated"),
        (NVFP4_FIXTURE, "hf_quant_config.json", "invalid JSON: EOF"),
        ("llama-linear-odd", INDEX_FILE, "invalid JSON: EOF"),
        ("llama-linear-odd", "model-00002-of-00003.safetensors", "the file is truncated"),
    ] {
        let mut directory = TestDirectory::from_fixture(name);
        let complete = directory.read_file(file);
        for len in [1, 7, 8, 9, 100, complete.len() / 2, complete.len() - 2] {
            directory = directory.with_file(file, &complete[..len]);
            assert_error_names_file(&directory, file, truncation_message);
        }
        for (contents, expected_message) in [("", "the file is empty"), (pointer, "this is a Git LFS pointer")] {
            directory = directory.with_file(file, contents);
            assert_error_names_file(&directory, file, expected_message);
        }
    }
    let shard = "model-00003-of-00003.safetensors";
    assert_error_names_file(
        &TestDirectory::from_fixture("llama-linear-odd").without_file(shard),
        shard,
        "this shard is missing",
    );
    for file in [CONFIG_FILE, WEIGHTS_FILE] {
        assert_error_names_file(&TestDirectory::from_fixture(FLOAT_FIXTURE).without_file(file), file, "");
    }
}

#[test]
fn headers_that_exceed_the_file_size_are_rejected() {
    let tensor = |shape: [u64; 2], end: u64| {
        let header = json!({ "w": { "dtype": "U8", "shape": shape, "data_offsets": [0, end] } }).to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
    };
    for (file, expected_message) in [
        (u64::MAX.to_le_bytes().to_vec(), "not a safetensors file"),
        (b"<!DOCTYPE html>".to_vec(), "not a safetensors file"),
        (99_000_000u64.to_le_bytes().to_vec(), "the file is truncated"),
        (tensor([1 << 25, 1 << 25], 1 << 50), "the file is truncated"),
        (tensor([1 << 32, 1 << 32], 0), "invalid safetensors header"),
        (tensor([1, 1], u64::MAX), "invalid safetensors header"),
        (tensor([1, 0], 0), "tensor model.layers.0.self_attn.q_proj.weight is missing"),
    ] {
        assert_error_names_file(
            &TestDirectory::from_fixture(FLOAT_FIXTURE).with_file(WEIGHTS_FILE, file),
            WEIGHTS_FILE,
            expected_message,
        );
    }
}

#[test]
fn invalid_tensors_are_rejected() {
    type Corruption = fn(&mut Tensor);
    let cases: [(&str, Corruption, &str); 5] = [
        ("mlp.up_proj.weight_scale", |tensor| tensor.bytes[999] = 0x7F, "contains a block scale that is NaN"),
        ("mlp.up_proj.weight_scale_2", |tensor| tensor.bytes.fill(0xFF), "is NaN"),
        (
            "mlp.up_proj.weight_scale",
            |tensor| tensor.shape.reverse(),
            "has the shape [8, 256], but the model's config implies",
        ),
        ("mlp.up_proj.weight", |tensor| tensor.dtype = Dtype::F8_E5M2, "has the type F8_E5M2"),
        ("input_layernorm.weight", |tensor| tensor.bytes.fill(0xFF), "contains a weight that is NaN"),
    ];
    for (name, corrupt, expected_message) in cases {
        let name = format!("model.layers.1.{name}");
        let directory =
            TestDirectory::from_fixture(NVFP4_FIXTURE).edit_tensors(|tensors| corrupt(tensors.get_mut(&name).unwrap()));
        assert_error_names_file(&directory, WEIGHTS_FILE, &format!("tensor {name} {expected_message}"));
    }
    let scale = "model.layers.1.mlp.up_proj.weight_scale_2";
    let extra = "model.layers.1.mlp.up_proj.zero_point";
    let directory = TestDirectory::from_fixture(NVFP4_FIXTURE)
        .edit_tensors(|tensors| _ = tensors.insert(extra.into(), tensors[scale].clone()));
    assert_error_names_file(&directory, WEIGHTS_FILE, &format!("tensor {extra} is not used by the model"));
    assert_error_names_file(
        &directory.edit_tensors(|tensors| _ = tensors.remove(scale)),
        WEIGHTS_FILE,
        &format!("tensor {scale} is missing"),
    );
}

#[test]
fn configs_that_mismatch_the_weights_are_rejected() {
    for (settings, expected_message) in [
        (json!({ "intermediate_size": 65 }), "layers.0.mlp.gate_proj.weight has the shape [64, 32], but the model"),
        (json!({ "num_key_value_heads": 4 }), "layers.0.self_attn.k_proj.weight has the shape [16, 32]"),
        (json!({ "num_hidden_layers": 1 }), "layers.1.input_layernorm.weight is not used by the model"),
        (json!({ "num_hidden_layers": 4096 }), "layers.2.self_attn.q_proj.weight is missing"),
        (json!({ "vocab_size": 1 << 28 }), "embed_tokens.weight has the shape [64, 32]"),
        (json!({ "hidden_size": 1 << 28, "num_attention_heads": 1 << 28 }), "layers.0.self_attn.q_proj.weight has the"),
    ] {
        assert_error_names_file(
            &TestDirectory::from_fixture(FLOAT_FIXTURE).with_config(settings),
            WEIGHTS_FILE,
            &format!("tensor model.{expected_message}"),
        );
    }
}

#[test]
fn unsupported_and_out_of_range_settings_are_rejected() {
    let rope = |settings| json!({ "rope_parameters": settings });
    let quantization = |settings| json!({ "quantization_config": settings });
    for (settings, expected_message) in [
        (json!({ "model_type": "gpt2" }), "model_type \"gpt2\" is not supported"),
        (json!({ "architectures": ["MistralModel"] }), "architectures [\"MistralModel\"] is not supported"),
        (json!({ "hidden_act": "gelu" }), "hidden_act \"gelu\" is not supported"),
        (json!({ "final_logit_softcapping": 30 }), "final_logit_softcapping 30 is not supported"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor 0.5 is not supported"),
        (json!({ "layer_types": ["full_attention", "linear_attention"] }), "layer_types has \"linear_attention\""),
        (json!({ "layer_types": [] }), "layer_types has 0 entries for 2 layers"),
        (json!({ "hidden_size": null }), "hidden_size is missing"),
        (json!({ "hidden_size": "32" }), "hidden_size: invalid type"),
        (json!({ "hidden_size": u64::MAX }), "hidden_size must be from 1 to"),
        (json!({ "num_attention_heads": 0 }), "num_attention_heads must be from 1 to"),
        (json!({ "num_key_value_heads": 3 }), "num_key_value_heads 3 does not divide"),
        (json!({ "num_hidden_layers": 1 << 28 }), "num_hidden_layers must be at most"),
        (json!({ "head_dim": 1 << 28 }), "head_dim must be even and from 2 to"),
        (json!({ "sliding_window": 0 }), "sliding_window must be from 1 to"),
        (json!({ "rms_norm_eps": -1 }), "rms_norm_eps must be positive"),
        (rope(json!({ "rope_type": "longrope" })), "rope_type \"longrope\" is not supported"),
        (rope(json!({ "mrope_section": [1, 3] })), "mrope_section is not supported"),
        (rope(json!({ "rope_type": "linear" })), "factor is missing"),
        (quantization(json!({ "quant_method": "hqq" })), "quant_method \"hqq\" is not supported"),
        (quantization(json!({ "quant_method": "modelopt", "quant_algo": "INT8" })), "quant_algo \"INT8\" is not"),
        (quantization(json!({ "quant_method": "lowbit", "format_version": 999 })), "format_version is 999"),
    ] {
        assert_error_names_file(
            &TestDirectory::from_fixture(FLOAT_FIXTURE).with_config(settings),
            CONFIG_FILE,
            expected_message,
        );
    }
    let some_windows = json!({ "sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"] });
    assert_error_names_file(
        &TestDirectory::from_fixture("mixtral").with_config(some_windows),
        CONFIG_FILE,
        "layer_types [",
    );
}

#[test]
fn unresolvable_model_names_are_rejected() {
    let directory = TestDirectory::from_fixture(FLOAT_FIXTURE);
    for (name, expected_message) in [
        (&directory.join("absent")[..], "no such file or directory"),
        (&directory.join("expected.safetensors"), "this file would not be loaded"),
        ("nobody/no-such-model", ""),
    ] {
        build_command("inspect @", &[name]).assert_fails_with(&format!("{name}: {expected_message}"));
    }
}
