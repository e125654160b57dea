//! Tokenizers loaded from a model directory.

use lowbit_formats::Error;
use lowbit_text::Tokenizer;

use crate::support::{assert_encoding_matches, create_model_directory, load_encoding_cases, load_tokenizer};

#[test]
fn encoding_and_decoding_match_transformers() {
    for case in load_encoding_cases() {
        assert_encoding_matches(&load_tokenizer(&case.tokenizer), &case);
    }
}

#[test]
fn eos_token_ids_are_collected_from_every_config_file() {
    let directory = create_model_directory(&[
        ("config.json", r#"{"eos_token_id": 9}"#),
        ("generation_config.json", r#"{"eos_token_id": [9, 7]}"#),
        ("special_tokens_map.json", r#"{"eos_token": {"content": "<unk>"}}"#),
    ]);
    assert_eq!(Tokenizer::open(directory.path()).unwrap().eos_token_ids(), [0, 2, 7, 9]);
}

#[test]
fn error_names_the_malformed_file() {
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        let error = Tokenizer::open(create_model_directory(&[(name, "[1]")]).path()).unwrap_err();
        assert!(matches!(error, Error::File { path, .. } if path.ends_with(name)));
    }
}
