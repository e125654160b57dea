//! Exports each family, and compares the result with its source and with the file from llama.cpp's converter.

use std::collections::BTreeMap;

use lowbit::{Calibration, Format, ModelFiles, Quant, Recipe, Result};
use lowbit_formats::gguf::Gguf;
use lowbit_quantize::Dialect;
use serde_json::{Value, json};

use crate::fixtures::{TestDirectory, WEIGHTS_FILE, get_fixture_path, list_directory_names, read_tensors};
use crate::support::{
    FAST, TOLERANCE, assert_error_contains, assert_logits_match_fixture, compute_max_difference,
    compute_precise_logits, generate_token_ids, make_load_options, quantize_rtn,
};

/// The fixtures that have a GGUF file from the converter but cannot be exported, each with a part of the error.
const REJECTED_FIXTURES: [(&str, &str); 1] = [("qwen4-exp", "n-gram embeddings")];
/// The keys that the converter copies from the config even where the model does not use the value, or limits it.
const ARBITRARY_KEYS: [&str; 3] = ["context_length", "expert_shared_count", "feed_forward_length"];

/// Copies a fixture with the first tokens of the tokenizer, which fit in any fixture's vocabulary.
fn copy_with_small_tokenizer(name: &str) -> TestDirectory {
    const TOKEN_COUNT: u64 = 24;
    let directory = TestDirectory::from_fixture(name);
    let mut tokenizer: Value = serde_json::from_slice(&directory.read_file("tokenizer.json")).unwrap();
    tokenizer["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64().unwrap() < TOKEN_COUNT);
    tokenizer["model"]["merges"] = json!([]);
    directory.with_file("tokenizer.json", tokenizer.to_string())
}

/// Exports `quantized` into `output_directory`, and returns the path that opens the result.
fn export_model(
    dialect: Dialect,
    source: &TestDirectory,
    quantized: &TestDirectory,
    output_directory: &TestDirectory,
) -> Result<String> {
    let [source, quantized] = [source, quantized].map(|directory| ModelFiles::open(directory.path().as_ref()).unwrap());
    let path = dialect.export_model(&source, &quantized, None, output_directory.path().as_ref())?;
    Ok(path.to_str().unwrap().into())
}

/// Lists the keys and the tensor shapes that both files have, but with different values.
fn list_disagreements(actual: &Gguf, expected: &Gguf) -> Vec<String> {
    let prefix = format!("{}.", expected.metadata["general.architecture"].as_str().unwrap());
    let mut disagreements = Vec::new();
    for (key, expected_value) in &expected.metadata {
        let is_compared = key.strip_prefix(&prefix).is_some_and(|key| !ARBITRARY_KEYS.contains(&key));
        let Some(value) = actual.metadata.get(key).filter(|_| is_compared) else { continue };
        let is_close =
            value.as_f64().zip(expected_value.as_f64()).is_some_and(|(left, right)| (left / right - 1.0).abs() < 1e-6);
        let is_repeated = expected_value.as_array().is_some_and(|values| values.iter().all(|element| element == value));
        if value != expected_value && !is_close && !is_repeated {
            disagreements.push(format!("{key} is {value}, not {expected_value}"));
        }
    }

    let shapes = BTreeMap::from_iter(actual.tensors.iter().map(|tensor| (&tensor.name, &tensor.shape)));
    for tensor in &expected.tensors {
        if let Some(shape) = shapes.get(&tensor.name).filter(|&&shape| *shape != tensor.shape) {
            disagreements.push(format!("{} has the shape {shape:?}, not {:?}", tensor.name, tensor.shape));
        }
    }
    disagreements
}

/// The source is exported unquantized, so that the result must have the logits that transformers computed.
#[test]
fn gguf_exports_agree_with_the_converter_and_with_transformers() {
    let file_names = list_directory_names("gguf-families");
    let mut failures = Vec::new();
    // An export omits the blocks for multi-token prediction. A further dot marks another conversion of a fixture.
    let names = file_names.iter().filter_map(|file_name| file_name.strip_suffix(".gguf"));
    for name in names.filter(|name| !name.contains('.') && !name.ends_with("-mtp")) {
        let source = copy_with_small_tokenizer(name);
        let output_directory = TestDirectory::empty();
        let result = export_model(Dialect::Gguf, &source, &source, &output_directory);
        if let Some((_, expected)) = REJECTED_FIXTURES.iter().find(|(rejected_name, _)| *rejected_name == name) {
            assert_error_contains(result, expected);
            continue;
        }

        let Ok(path) = result.inspect_err(|error| failures.push(format!("{name}: {error}"))) else { continue };
        assert_logits_match_fixture(&path, name);
        let expected = Gguf::open(get_fixture_path(&format!("gguf-families/{name}.gguf")).as_ref()).unwrap();
        let disagreements = list_disagreements(&Gguf::open(path.as_ref()).unwrap(), &expected);
        failures.extend(disagreements.into_iter().map(|disagreement| format!("{name}: {disagreement}")));
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn gguf_export_reorders_the_value_heads_of_nvfp4_matrices() {
    let source = copy_with_small_tokenizer("qwen3-5-aligned");
    let (quantized, _) = quantize_rtn(source.path(), Quant::Nvfp4);
    let output_directory = TestDirectory::empty();
    let path = export_model(Dialect::Gguf, &source, &quantized, &output_directory).unwrap();

    let tensors = ModelFiles::open(path.as_ref()).unwrap().list_tensors(None, true).unwrap();
    let mut matrices = tensors.iter().filter(|tensor| tensor.kind.is_layer_matrix());
    assert!(matrices.all(|matrix| matrix.info.format == Format::Nvfp4));
    let token_ids = generate_token_ids(1, 40);
    let [actual, expected] = [&path, quantized.path()].map(|path| compute_precise_logits(path, &token_ids).unwrap());
    assert!(compute_max_difference(&actual, &expected) < TOLERANCE);
}

#[test]
fn safetensors_export_of_a_multimodal_model_is_its_text_model() {
    let source = copy_with_small_tokenizer("qwen3-5");
    let output_directory = TestDirectory::empty();
    let path = export_model(Dialect::CompressedTensors, &source, &source, &output_directory).unwrap();
    assert_logits_match_fixture(&path, "qwen3-5");

    let config = output_directory.read_config();
    assert_eq!(config["model_type"], "qwen3_5_text");
    assert_eq!(config["architectures"], json!(["Qwen3_5ForCausalLM"]));
    let list_shapes = |directory: &TestDirectory| {
        let tensors =
            read_tensors(directory.join(WEIGHTS_FILE)).into_iter().filter(|(name, _)| !name.contains("visual"));
        BTreeMap::from_iter(tensors.map(|(name, tensor)| (name.replace("language_model.", ""), tensor.shape)))
    };
    assert_eq!(list_shapes(&output_directory), list_shapes(&source));
}

#[test]
fn safetensors_export_fuses_nvfp4_projections_as_the_family_publishes_them() {
    let [llama, phi3] = ["llama", "phi3"].map(|model_type| {
        let config =
            json!({"model_type": model_type, "architectures": null, "rope_parameters": {"rope_type": "default"}});
        let source = TestDirectory::from_fixture("llama-bf16").with_config(config);
        let output_directory = TestDirectory::empty();
        let recipe = Recipe { dialect: Some(Dialect::ModelOpt), ..Recipe::new(Quant::Nvfp4, Calibration::None) };
        lowbit::quantize(source.path(), output_directory.path().as_ref(), &recipe, &make_load_options(None, FAST))
            .unwrap();
        output_directory
    });

    let separate_tensors = read_tensors(llama.join(WEIGHTS_FILE));
    let fused_tensors = read_tensors(phi3.join(WEIGHTS_FILE));
    for (fused_module, modules) in [
        ("self_attn.qkv_proj", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"][..]),
        ("mlp.gate_up_proj", &["mlp.gate_proj", "mlp.up_proj"]),
    ] {
        for suffix in ["weight", "weight_scale"] {
            let get_name = |module: &str| format!("model.layers.0.{module}.{suffix}");
            let expected = modules.iter().flat_map(|module| separate_tensors[&get_name(module)].bytes.clone());
            assert_eq!(
                fused_tensors[&get_name(fused_module)].bytes,
                Vec::from_iter(expected),
                "{fused_module}.{suffix}"
            );
        }
    }
    let [actual, expected] =
        [phi3, llama].map(|directory| compute_precise_logits(directory.path(), &[1, 2, 3]).unwrap());
    assert_eq!(actual, expected);
}

#[test]
fn tensors_that_transformers_would_not_load_are_rejected() {
    for (name, expected) in [("gemma4-moe", "transformers would not load them"), ("qwen4-exp", "n-gram embeddings")] {
        let source = ModelFiles::open(get_fixture_path(name).as_ref()).unwrap();
        assert_error_contains(Dialect::CompressedTensors.check_model(&source), expected);
    }
}

#[test]
fn setting_that_gguf_would_lose_is_rejected_by_name() {
    for (name, overrides, expected) in [
        ("gemma3", json!({}), "gemma3 cannot run this model's scale on attention scores"),
        ("smollm3", json!({}), "layers without RoPE"),
        ("qwen3-next", json!({"linear_value_head_dim": 4}), "linear_value_head_dim"),
        ("qwen3-next", json!({"norm_topk_prob": false}), "norm_topk_prob"),
        ("glm4-moe-lite", json!({"attention_bias": true}), "attention_bias"),
    ] {
        let source = copy_with_small_tokenizer(name).with_config(overrides);
        assert_error_contains(Dialect::Gguf.check_model(&ModelFiles::open(source.path().as_ref()).unwrap()), expected);
    }
}
