//! The keys of `tokenizer_config.json` and its sibling files. `scripts/make_settings_fixtures.py` writes the fixture.

use std::collections::BTreeMap;
use std::fs;

use lowbit_formats::files::{read_json, read_optional_json};
use lowbit_text::{GenerateOptions, StoppingCriteria, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::{create_model_directory, get_fixture_path};

#[derive(Deserialize)]
struct Case {
    tokenizer: String,
    /// The members to set in each JSON file.
    files: BTreeMap<String, Map<String, Value>>,
    filler_token_count: usize,
    encodings: Vec<Encoding>,
}

#[derive(Deserialize)]
struct Encoding {
    text: String,
    ids: Vec<u32>,
    decoded: String,
}

fn load_cases() -> Vec<Case> {
    read_json(&get_fixture_path("text/tokenizer_settings.json")).unwrap()
}

fn create_case_directory(case: &Case) -> TempDir {
    let fixture_directory = get_fixture_path(&case.tokenizer);
    let mut tokenizer: Value = read_json(&fixture_directory.join("tokenizer.json")).unwrap();
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    let first_id = vocabulary.len();
    vocabulary.extend((0..case.filler_token_count).map(|index| (format!("filler{index}"), json!(first_id + index))));

    let directory = create_model_directory(&[("tokenizer.json", &tokenizer.to_string())]);
    for (name, members) in &case.files {
        let path = directory.path().join(name);
        let mut contents: Map<String, Value> = read_optional_json(&path).unwrap().unwrap_or_default();
        contents.extend(members.clone());
        fs::write(path, json!(contents).to_string()).unwrap();
    }
    directory
}

#[test]
fn configured_tokenizer_matches_transformers() {
    for case in load_cases() {
        let files = json!(case.files);
        let tokenizer =
            Tokenizer::open(create_case_directory(&case).path()).unwrap_or_else(|error| panic!("{files}: {error}"));
        for Encoding { text, ids, decoded } in &case.encodings {
            assert_eq!(&tokenizer.encode(text).unwrap(), ids, "{text:?} with {files}");
            assert_eq!(&tokenizer.decode(ids).unwrap(), decoded, "{text:?} with {files}");
        }
    }
}

#[test]
fn gguf_export_includes_tokens_that_only_the_config_lists() {
    let config = json!({"pad_token": "<pad>", "additional_special_tokens": ["<more>"]}).to_string();
    let directory = create_model_directory(&[("tokenizer_config.json", &config)]);
    let metadata = Tokenizer::build_gguf_metadata(directory.path(), 258).unwrap();

    assert_eq!(metadata["tokenizer.ggml.tokens"].as_array().unwrap()[256..], ["<pad>", "<more>"]);
    assert_eq!(metadata["tokenizer.ggml.padding_token_id"], 256);
}

#[test]
fn unsupported_or_malformed_setting_is_named() {
    for (config, expected) in [
        (json!({"split_special_tokens": true}), "split_special_tokens true is not supported"),
        (json!({"fast_tokenizer_files": ["tokenizer.4.0.json"]}), "fast_tokenizer_files"),
        (json!({"added_tokens_decoder": {"300": {"content": 1}}}), "300.content"),
        (json!({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": "yes"}), "add_prefix_space"),
    ] {
        let directory = create_model_directory(&[("tokenizer_config.json", &config.to_string())]);
        let message = Tokenizer::open(directory.path()).unwrap_err().to_string();
        assert!(message.contains("tokenizer_config.json") && message.contains(expected), "{message}");
    }
}

#[test]
fn space_cleanup_with_wordpiece_prevents_generation_but_not_encoding() {
    let is_wordpiece = |case: &Case| json!(case.files)["tokenizer.json"]["model"]["type"] == "WordPiece";
    let mut case = load_cases().into_iter().find(is_wordpiece).unwrap();
    case.files.get_mut("tokenizer_config.json").unwrap().insert("clean_up_tokenization_spaces".into(), true.into());
    let tokenizer = Tokenizer::open(create_case_directory(&case).path()).unwrap();

    assert_eq!(tokenizer.encode(&case.encodings[0].text).unwrap(), case.encodings[0].ids);
    let error = StoppingCriteria::new(&tokenizer, &GenerateOptions::default(), 1).unwrap_err();
    assert!(error.to_string().contains("clean_up_tokenization_spaces"), "{error}");
}
