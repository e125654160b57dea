//! Opens multimodal checkpoints as their text models.

use lowbit::{ModelFiles, Quant};
use serde_json::{Map, Value, json};

use crate::fixtures::{INDEX_FILE, Tensors, TestDirectory, WEIGHTS_FILE, read_tensors};
use crate::support::{assert_error_contains, assert_logits_match_fixture, compute_precise_logits, quantize_rtn};

const FIXTURE: &str = "qwen3-5";

fn open_model(directory: &TestDirectory) -> lowbit::Result<ModelFiles> {
    ModelFiles::open(directory.path().as_ref())
}

/// Copies the fixture, and applies `overrides` to its `text_config`.
fn copy_with_text_config(overrides: Value) -> TestDirectory {
    let directory = TestDirectory::from_fixture(FIXTURE);
    let mut text_config = directory.read_config()["text_config"].take();
    text_config.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    directory.with_config(json!({ "text_config": text_config }))
}

#[test]
fn shard_with_only_vision_tensors_is_not_needed() {
    let directory = TestDirectory::from_fixture(FIXTURE);
    let mut tensors = read_tensors(directory.join(WEIGHTS_FILE));
    let get_shard = |name: &str| if name.contains(".visual.") { "vision.safetensors" } else { "text.safetensors" };
    let weight_map = Map::from_iter(tensors.keys().map(|name| (name.clone(), get_shard(name).into())));
    tensors.retain(|name, _| get_shard(name) == "text.safetensors");
    assert!(tensors.len() < weight_map.len());

    let directory = directory
        .without_file(WEIGHTS_FILE)
        .with_tensors("text.safetensors", &tensors)
        .with_file(INDEX_FILE, json!({ "weight_map": weight_map }).to_string());
    assert_logits_match_fixture(directory.path(), FIXTURE);
}

#[test]
fn every_published_prefix_gives_the_same_logits() {
    for prefix in ["model.", "language_model.model.", "model.language_model.model."] {
        let directory = TestDirectory::from_fixture(FIXTURE).edit_tensors(|tensors| {
            let entries = std::mem::take(tensors).into_iter();
            *tensors = Tensors::from_iter(
                entries.map(|(name, tensor)| (name.replace("model.language_model.", prefix), tensor)),
            );
        });
        assert_logits_match_fixture(directory.path(), FIXTURE);
    }
}

#[test]
fn unknown_tensor_of_the_text_model_is_rejected() {
    let name = "model.language_model.layers.0.linear_attn.conv1d.bias";
    let directory = TestDirectory::from_fixture(FIXTURE).edit_tensors(|tensors| {
        tensors.insert(name.into(), tensors["model.language_model.norm.weight"].clone());
    });
    assert_error_contains(compute_precise_logits(directory.path(), &[1]), &format!("{name} is not used"));
}

/// mlx-lm transposes the convolution, and also adds 1 to the norms, which nothing else in its checkpoints shows.
#[test]
fn transposed_convolution_is_rejected() {
    let name = "model.language_model.layers.0.linear_attn.conv1d.weight";
    let directory =
        TestDirectory::from_fixture(FIXTURE).edit_tensors(|tensors| tensors.get_mut(name).unwrap().shape.swap(1, 2));
    assert_error_contains(compute_precise_logits(directory.path(), &[1]), &format!("{name} has the shape [80, 4, 1]"));
}

#[test]
fn unsupported_settings_are_rejected_by_name() {
    for (key, value) in [
        ("model_type", json!("llama")),
        ("attn_output_gate", json!(false)),
        ("output_gate_type", json!("sigmoid")),
        ("final_logit_softcapping", json!(30.0)),
        ("layer_types", json!(["linear_attention", "sliding_attention", "linear_attention"])),
    ] {
        assert_error_contains(open_model(&copy_with_text_config(json!({ key: value }))), key);
    }
    for (key, value) in [("architectures", json!(["Qwen3_5ForSequenceClassification"])), ("text_config", Value::Null)] {
        assert_error_contains(
            open_model(&TestDirectory::from_fixture(FIXTURE).with_config(json!({ key: value }))),
            key,
        );
    }
}

#[test]
fn text_config_supplies_generation_settings() {
    let overrides = json!({"eos_token_id": [7, 9], "do_sample": true, "temperature": 0.5});
    let directory = copy_with_text_config(overrides).without_file("generation_config.json");
    let files = open_model(&directory).unwrap();
    assert_eq!(files.load_sampling_defaults().unwrap().temperature, 0.5);
    let tokenizer = files.load_tokenizer().unwrap();
    assert!([7, 9].iter().all(|id| tokenizer.eos_token_ids().contains(id)));
}

#[test]
fn quantized_model_replaces_the_quantization_config_of_its_text_model() {
    let source = copy_with_text_config(json!({"quantization_config": {"quant_method": "fp8"}}));
    let (quantized, _) = quantize_rtn(source.without_file("tokenizer.json").path(), Quant::Int8);
    let config = quantized.read_config();
    assert_eq!(config["model_type"], "qwen3_5");
    assert_eq!(config["quantization_config"]["quant_method"], "lowbit");
    assert_eq!(config["text_config"].get("quantization_config"), None);
    assert!(read_tensors(quantized.join(WEIGHTS_FILE)).keys().all(|name| !name.contains("visual")));
    compute_precise_logits(quantized.path(), &[1, 2, 3]).unwrap();
}
