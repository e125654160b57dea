//! Compares each vocabulary format with the encodings of its own tokenizer: llama.cpp, mistral-common, tiktoken or
//! SentencePiece.

use std::collections::BTreeMap;
use std::fs;

use lowbit_formats::files::read_json;
use lowbit_formats::gguf::Gguf;
use lowbit_text::Tokenizer;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{get_fixture_path, load_tokenizer};

/// The token IDs of each of [`Expected::texts`].
type Encodings = Vec<Vec<u32>>;

#[derive(Deserialize)]
struct Expected {
    texts: Vec<String>,
    directories: BTreeMap<String, Encodings>,
    pre_tokenizers: BTreeMap<String, Encodings>,
    gemma4: Encodings,
}

impl Expected {
    fn load() -> Self {
        read_json(&get_fixture_path("vocabularies/expected.json")).unwrap()
    }

    #[track_caller]
    fn assert_round_trip(&self, tokenizer: &Tokenizer, encodings: &Encodings, name: &str) {
        assert!(!encodings.is_empty() && encodings.len() == self.texts.len());
        for (text, ids) in self.texts.iter().zip(encodings) {
            assert_eq!(&tokenizer.encode(text).unwrap(), ids, "{name}: {text:?}");
            assert_eq!(&tokenizer.decode(ids).unwrap(), text, "{name}");
        }
    }
}

fn open_gguf(name: &str) -> Gguf {
    Gguf::open(&get_fixture_path(&format!("vocabularies/{name}.gguf"))).unwrap()
}

/// Opens a directory that has only `files`, each given as its name and contents.
fn open_tokenizer(files: &[(&str, &[u8])]) -> lowbit_formats::Result<Tokenizer> {
    let directory = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        fs::write(directory.path().join(name), contents).unwrap();
    }
    Tokenizer::open(directory.path())
}

#[test]
fn native_vocabulary_files_match_their_tokenizers() {
    let expected = Expected::load();
    assert_eq!(expected.directories.len(), 3);
    for (name, encodings) in &expected.directories {
        expected.assert_round_trip(&load_tokenizer(&format!("vocabularies/{name}")), encodings, name);
    }
}

#[test]
fn gguf_vocabularies_match_llama_cpp() {
    let expected = Expected::load();
    assert_eq!(expected.pre_tokenizers.len(), 10);
    let mut gguf = open_gguf("byte-level");
    for (name, encodings) in &expected.pre_tokenizers {
        gguf.metadata["tokenizer.ggml.pre"] = json!(name);
        expected.assert_round_trip(&Tokenizer::from_gguf(&gguf).unwrap(), encodings, name);
    }
    expected.assert_round_trip(&Tokenizer::from_gguf(&open_gguf("gemma4")).unwrap(), &expected.gemma4, "gemma4");
}

#[test]
fn special_tokens_of_native_vocabularies_keep_their_ids() {
    let tekken = load_tokenizer("vocabularies/tekken");
    assert_eq!(tekken.encode_rendered("<s>[INST][/INST][TOOL_CONTENT]<SPECIAL_23>").unwrap(), [1, 3, 4, 19, 23]);
    assert!(tekken.encode_as_plain_text("<s>[INST]", false).unwrap().iter().all(|&id| id >= 24));

    let kimi = load_tokenizer("vocabularies/tiktoken");
    let vocabulary_text = fs::read_to_string(get_fixture_path("vocabularies/tiktoken/tiktoken.model")).unwrap();
    let first_id = vocabulary_text.lines().count() as u32;
    let ids = kimi.encode("[BOS]<|im_end|><think>").unwrap();
    assert_eq!(ids, [first_id, first_id + 2, first_id + 5]);
    assert_eq!(kimi.decode(&ids).unwrap(), "<think>");
    assert_eq!(kimi.eos_token_ids(), [first_id + 2]);
}

#[test]
fn eos_tokens_depend_on_the_rest_of_the_vocabulary() {
    for (texts, expected_texts) in [
        (&["<|end|>", "</s>"][..], &["<|end|>", "</s>"][..]),
        (&["<|end|>", "<|return|>", "<|call|>"], &["<|return|>", "<|call|>"]),
        (&["</s>", "<turn|>", "<|tool_response>"], &["<turn|>", "<|tool_response>"]),
    ] {
        let mut gguf = open_gguf("gemma4");
        gguf.metadata.remove("tokenizer.ggml.token_type");
        let tokens = gguf.metadata["tokenizer.ggml.tokens"].as_array_mut().unwrap();
        tokens.extend(texts.iter().map(|text| json!(text)));

        let tokenizer = Tokenizer::from_gguf(&gguf).unwrap();
        let get_text = |&id: &u32| String::from_utf8(tokenizer.get_token_bytes(id).unwrap()).unwrap();
        let eos_texts = Vec::from_iter(tokenizer.eos_token_ids().iter().map(get_text));
        assert_eq!(eos_texts, [&["<eos>"][..], expected_texts].concat());
    }
}

#[test]
fn unsupported_or_corrupt_vocabulary_files_are_rejected() {
    let read_fixture = |name: &str| fs::read(get_fixture_path(&format!("vocabularies/{name}"))).unwrap();
    let edit_tekken = |pointer: &str, value: Value| {
        let mut file: Value = serde_json::from_slice(&read_fixture("tekken/tekken.json")).unwrap();
        *file.pointer_mut(pointer).unwrap() = value;
        file.to_string().into_bytes()
    };
    let model = read_fixture("sentencepiece/tokenizer.model");
    // This appends a `trainer_spec` whose `model_type` is Unigram.
    let unigram_model = [&model[..], &[0x12, 2, 0x18, 1]].concat();
    let kimi_config = read_fixture("tiktoken/tokenizer_config.json");

    for (name, contents, config, expected) in [
        ("tekken.json", &edit_tekken("/config/pattern", json!(".")), &b"{}"[..], "the pattern . is not supported"),
        ("tekken.json", &edit_tekken("/config/default_num_special_tokens", json!(2)), b"{}", "</s> has rank 2"),
        ("tekken.json", &edit_tekken("/vocab/7/rank", json!(9)), b"{}", "token 7 of vocab has rank 9"),
        ("tekken.json", &edit_tekken("/vocab/7/token_bytes", json!("!")), b"{}", "token 7: "),
        ("tiktoken.model", &read_fixture("tiktoken/tiktoken.model"), b"{}", "the split pattern is unknown"),
        ("tiktoken.model", &b"YQ== 0\nYg== 2\n".to_vec(), &kimi_config[..], "line 2 must be a token in Base64"),
        ("tokenizer.model", &model[..model.len() - 1].to_vec(), b"{}", "the file is not a SentencePiece model"),
        ("tokenizer.model", &unigram_model, b"{}", "model_type must be BPE"),
    ] {
        let error = open_tokenizer(&[(name, &contents[..]), ("tokenizer_config.json", config)]).unwrap_err();
        assert!(error.to_string().contains(&format!("{name}: {expected}")), "{error}");
    }
}
