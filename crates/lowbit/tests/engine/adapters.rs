//! Merges the PEFT adapters in `tests/fixtures/adapters`, and compares the logits with those of PEFT's unmerged models.

use std::collections::BTreeSet;

use lowbit::{Calibration, CpuOptions, LoadOptions, Message, Model, Phase, Quant, Recipe, Result};
use lowbit_llm::{Adapter, ModelFiles};
use lowbit_quantize::{ContentFingerprint, MetadataFingerprint};
use serde_json::{Value, json};

use crate::fixtures::{TestDirectory, get_fixture_path, read_directory_files, read_tensors};
use crate::support::{
    FAST, PRECISE, TOLERANCE, assert_error_contains, assert_logits_match_fixture, compute_max_difference,
    compute_mean_kl, compute_precise_logits, make_load_options, read_expected_logits,
};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const LORA_FIXTURE: &str = "adapters/lora";
const LORA_BASE_FIXTURE: &str = "qwen2-yarn";
/// The maximum mean KL divergence that 8-bit weights or activations may cause.
const MAX_FAST_KL: f64 = 0.004;

fn make_adapter_options(adapter_path: &str, cpu: CpuOptions) -> LoadOptions {
    LoadOptions { lora: Some(adapter_path.into()), ..make_load_options(None, cpu) }
}

fn load_adapted_model(base_name: &str, adapter_path: &str, cpu: CpuOptions) -> Result<Model> {
    Model::load(&get_fixture_path(base_name), &make_adapter_options(adapter_path, cpu))
}

/// Copies the LoRA fixture without a tokenizer, and sets `settings` in its config.
fn copy_adapter(settings: Value) -> TestDirectory {
    let files = read_directory_files(get_fixture_path(LORA_FIXTURE));
    let mut config: serde_json::Map<String, Value> = serde_json::from_slice(&files[CONFIG_FILE]).unwrap();
    config.extend(settings.as_object().unwrap().clone());
    TestDirectory::empty()
        .with_file(WEIGHTS_FILE, &files[WEIGHTS_FILE])
        .with_file(CONFIG_FILE, json!(config).to_string())
}

#[test]
fn merged_logits_match_peft() {
    for (name, base_name) in [
        ("lora", LORA_BASE_FIXTURE),
        ("dora", LORA_BASE_FIXTURE),
        ("tied-embeddings", "gemma3"),
        ("tied-head", "gemma3"),
    ] {
        let name = format!("adapters/{name}");
        let (token_ids, expected) = read_expected_logits(&name, "logits");
        let compute_logits = |cpu| {
            let model = load_adapted_model(base_name, &get_fixture_path(&name), cpu).unwrap();
            model.compute_logits(&token_ids, Phase::Prefill).unwrap()
        };

        let difference = compute_max_difference(&compute_logits(PRECISE), &expected);
        assert!(difference < TOLERANCE, "{name}: {difference:e}");
        let kl = compute_mean_kl(&expected, &compute_logits(FAST), expected.len() / token_ids.len());
        assert!(kl < MAX_FAST_KL, "{name}: {kl}");
        let base_logits = compute_precise_logits(&get_fixture_path(base_name), &token_ids).unwrap();
        assert!(compute_max_difference(&base_logits, &expected) > 100.0 * TOLERANCE, "{name} has no effect");
    }
}

#[test]
fn adapter_as_the_model_opens_its_base_model() {
    let adapter = copy_adapter(json!({ "base_model_name_or_path": get_fixture_path(LORA_BASE_FIXTURE) }));
    assert_logits_match_fixture(adapter.path(), LORA_FIXTURE);
    assert_logits_match_fixture(&adapter.join(WEIGHTS_FILE), LORA_FIXTURE);
    assert_error_contains(Model::load(adapter.path(), &make_adapter_options(adapter.path(), FAST)), "cannot have two");

    for (base_model, expected) in
        [(json!(null), "has no base_model_name_or_path"), (json!(adapter.join("none")), "base model cannot be opened")]
    {
        let adapter = copy_adapter(json!({ "base_model_name_or_path": base_model }));
        assert_error_contains(compute_precise_logits(adapter.path(), &[1]), expected);
    }
}

#[test]
fn adapter_with_a_tokenizer_supplies_the_chat_template() {
    let tokenizer = std::fs::read(get_fixture_path("tokenizer/tokenizer.json")).unwrap();
    let base = TestDirectory::from_fixture(LORA_BASE_FIXTURE).with_file("chat_template.jinja", "base");
    let render_template = |adapter: &TestDirectory| {
        let model = Model::load(base.path(), &make_adapter_options(adapter.path(), FAST)).unwrap();
        model.chat_template().unwrap().render(&[Message::user("Hi")]).unwrap()
    };
    let adapter = copy_adapter(json!({}));
    assert_eq!(render_template(&adapter), "base");
    let adapter = adapter.with_file("tokenizer.json", tokenizer).with_file("chat_template.jinja", "adapter");
    assert_eq!(render_template(&adapter), "adapter");
}

#[test]
fn quantized_copy_has_the_adapters_weights() {
    let output = TestDirectory::empty();
    let recipe = Recipe::new(Quant::Int8, Calibration::None);
    let options = make_adapter_options(&get_fixture_path(LORA_FIXTURE), FAST);
    lowbit::quantize(&get_fixture_path(LORA_BASE_FIXTURE), output.path().as_ref(), &recipe, &options).unwrap();

    let (token_ids, expected) = read_expected_logits(LORA_FIXTURE, "logits");
    let logits = compute_precise_logits(output.path(), &token_ids).unwrap();
    assert!(compute_mean_kl(&expected, &logits, expected.len() / token_ids.len()) < MAX_FAST_KL);
}

#[test]
fn fingerprints_depend_on_the_adapter() {
    let adapters = [copy_adapter(json!({})), copy_adapter(json!({ "lora_alpha": 7 }))];
    let open_base = || ModelFiles::open(get_fixture_path(LORA_BASE_FIXTURE).as_ref()).unwrap();
    let open_adapted =
        |adapter: &TestDirectory| open_base().with_adapter(&Adapter::open(adapter.path().as_ref()).unwrap()).unwrap();

    let recipe = Recipe::default();
    let mut keys = BTreeSet::new();
    for source in adapters.iter().map(open_adapted).chain([open_base()]) {
        keys.insert(MetadataFingerprint::compute(&source, &recipe).unwrap().compute_key());
        keys.insert(ContentFingerprint::compute(&source, &recipe, &Default::default()).unwrap().compute_key());
    }
    assert_eq!(keys.len(), 6);
}

#[test]
fn unsupported_adapters_are_rejected_by_name() {
    for (settings, expected) in [
        (json!({ "peft_type": "IA3" }), "peft_type \"IA3\" is not supported"),
        (json!({ "init_lora_weights": "pissa" }), "init_lora_weights \"pissa\" is not supported"),
        (json!({ "alora_invocation_tokens": [3] }), "alora_invocation_tokens [3] is not supported"),
        (json!({ "alpha_pattern": { "(": 1 } }), "alpha_pattern \"(\": "),
    ] {
        assert_error_contains(load_adapted_model(LORA_BASE_FIXTURE, copy_adapter(settings).path(), FAST), expected);
    }

    let adapter_path = get_fixture_path(LORA_FIXTURE);
    assert_error_contains(load_adapted_model("llama-bf16", &adapter_path, FAST), "but the model's config implies");
    assert_error_contains(load_adapted_model("mixtral", &adapter_path, FAST), "any module of the base model");
    assert_error_contains(load_adapted_model("gguf-models/mixtral.gguf", &adapter_path, FAST), "into a GGUF file");

    for (suffix, expected) in
        [("lora_A.weight", "lora_B.weight is not used"), ("lora_B.weight", "lora_B.weight is missing")]
    {
        let mut tensors = read_tensors(format!("{adapter_path}/{WEIGHTS_FILE}"));
        tensors.remove(&format!("base_model.model.model.layers.0.self_attn.q_proj.{suffix}")).unwrap();
        let adapter = copy_adapter(json!({})).with_tensors(WEIGHTS_FILE, &tensors);
        assert_error_contains(load_adapted_model(LORA_BASE_FIXTURE, adapter.path(), FAST), expected);
    }
}
