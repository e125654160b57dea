//! A model's generation settings, and the choice of its KV cache.

use serde_json::json;

use super::{CommandExt, build_command};
use crate::fixtures::{TestDirectory, get_fixture_path};

#[test]
fn run_applies_generation_settings_or_names_them() {
    let copy_with_settings = |settings: serde_json::Value| {
        TestDirectory::from_fixture("llama-bf16").with_file("generation_config.json", settings.to_string())
    };
    // Token 70 is the letter d.
    let model = copy_with_settings(json!({"sequence_bias": [[[70], 50.0]], "max_new_tokens": 3}));
    assert_eq!(build_command("run @ -p Hi", &[model.path()]).read_json()["text"], "ddd");
    assert_eq!(build_command("run @ -p Hi -n 4", &[model.path()]).read_json()["text"], "dddd");

    let model = copy_with_settings(json!({"num_beams": 4}));
    build_command("run @ -p Hi", &[model.path()]).assert_fails_with("generation_config.json: num_beams 4");
}

#[test]
fn run_samples_a_temperature_without_do_sample_and_a_gguf_file_without_sampling_keys() {
    let directory =
        TestDirectory::from_fixture("llama-bf16").with_file("generation_config.json", r#"{"temperature": 1.0}"#);
    for model in [directory.path(), &get_fixture_path("gguf-models/llama-ct-nvfp4-00001-of-00003.gguf")] {
        let generate_text = |flags: &str| {
            build_command(&format!("run @ -p Hi -n 16 --ignore-eos {flags}"), &[model]).read_json()["text"].take()
        };
        assert_ne!(generate_text("--seed 1"), generate_text("--seed 2"), "{model}");
        assert_eq!(generate_text("--seed 1 --temperature 0"), generate_text("--seed 2 --temperature 0"), "{model}");
    }
}

#[test]
fn kv_cache_flag_selects_the_precision() {
    let model = get_fixture_path("llama-bf16");
    let inspect_model = |precision| build_command("inspect @ --kv-cache @", &[&model, precision]).read_json();
    let automatic = inspect_model("auto");
    assert_eq!(automatic["kv_bytes_per_token"], inspect_model("16bit")["kv_bytes_per_token"]);
    assert_eq!(automatic["min_kv_bytes_per_token"], inspect_model("8bit")["kv_bytes_per_token"]);
    assert!(automatic["min_kv_bytes_per_token"].as_u64() < automatic["kv_bytes_per_token"].as_u64());

    let compute_logits = |precision| {
        let directory = TestDirectory::empty();
        build_command("logits @ --ids 5,6,7 --kv-cache @ -o @", &[&model, precision, &directory.join("logits.npy")])
            .read_stdout();
        directory.read_file("logits.npy")
    };
    assert_eq!(compute_logits("auto"), compute_logits("8bit"));
    assert_ne!(compute_logits("auto"), compute_logits("16bit"));
}
