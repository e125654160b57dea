//! Fixture loading that the test modules share.

use std::fs;
use std::path::{Path, PathBuf};

use lowbit_formats::files::read_json;
use lowbit_text::Tokenizer;
use serde::Deserialize;
use tempfile::TempDir;

pub const BYTE_LEVEL_FIXTURE: &str = "tokenizer";
pub const SENTENCEPIECE_FIXTURE: &str = "tokenizer-sentencepiece";

/// The output of transformers for one text and one tokenizer fixture.
#[derive(Deserialize)]
pub struct EncodingCase {
    pub tokenizer: String,
    pub text: String,
    pub ids: Vec<u32>,
    pub ids_without_special_tokens: Vec<u32>,
    pub decoded: String,
}

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub fn load_tokenizer(fixture_name: &str) -> Tokenizer {
    Tokenizer::open(&get_fixture_path(fixture_name)).unwrap()
}

pub fn load_encoding_cases() -> Vec<EncodingCase> {
    read_json(&get_fixture_path("text/encodings.json")).unwrap()
}

pub fn assert_encoding_matches(tokenizer: &Tokenizer, case: &EncodingCase) {
    assert_eq!(tokenizer.encode(&case.text).unwrap(), case.ids, "{}", case.text);
    assert_eq!(tokenizer.encode_rendered(&case.text).unwrap(), case.ids_without_special_tokens, "{}", case.text);
    assert_eq!(tokenizer.decode(&case.ids).unwrap(), case.decoded);
}

/// Copies the byte-level tokenizer to a temporary directory, then writes each `(name, contents)` of `files` there.
pub fn create_model_directory(files: &[(&str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(get_fixture_path(BYTE_LEVEL_FIXTURE).join(name), directory.path().join(name)).unwrap();
    }
    for (name, contents) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    directory
}
