//! Tokenizers, chat templates and sampling defaults read from GGUF metadata, which is built from the fixtures.

use lowbit_formats::files::read_json;
use lowbit_formats::gguf::Gguf;
use lowbit_text::{ChatTemplate, GenerationConfig, Message, SamplingParams, Tokenizer};
use rand::SeedableRng;
use rand::seq::{IndexedMutRandom, IndexedRandom, IteratorRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::{
    BYTE_LEVEL_FIXTURE, SENTENCEPIECE_FIXTURE, assert_encoding_matches, get_fixture_path, load_encoding_cases,
};

// These are values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// Both fixtures start with `<unk>`, `<s>` and `</s>`.
const SPECIAL_TOKEN_COUNT: u64 = 3;
const SENTENCEPIECE_VOCAB_SIZE: usize = 277;

fn read_fixture(name: &str) -> Value {
    read_json(&get_fixture_path(name)).unwrap()
}

/// Builds the metadata that a converter writes for a fixture, and appends each `(text, type)` of `extra_tokens`.
fn convert_fixture(fixture_name: &str, extra_tokens: &[(Value, i32)]) -> Gguf {
    let model = &read_fixture(&format!("{fixture_name}/tokenizer.json"))["model"];
    let fixture_tokens = model["vocab"].as_object().unwrap().iter().map(|(text, id)| {
        let token_type = match id.as_u64().unwrap() {
            ..SPECIAL_TOKEN_COUNT => CONTROL,
            _ if text.starts_with("<0x") => BYTE,
            _ => NORMAL,
        };
        (json!(text), token_type)
    });
    let (tokens, token_types): (Vec<_>, Vec<_>) = fixture_tokens.chain(extra_tokens.iter().cloned()).unzip();

    let model_entries = if fixture_name == BYTE_LEVEL_FIXTURE {
        let merges: Vec<[String; 2]> = serde_json::from_value(model["merges"].clone()).unwrap();
        let merges = Vec::from_iter(merges.iter().map(|pair| pair.join(" ")));
        json!({
            "model": "gpt2", "pre": "gpt-2", "merges": merges,
            "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": true,
        })
    } else {
        let scores = Vec::from_iter((0..tokens.len()).map(|id| -(id as f32)));
        json!({"model": "llama", "pre": "default", "scores": scores})
    };

    let gguf = set_metadata(Gguf::default(), json!({"tokens": tokens, "token_type": token_types}));
    set_metadata(gguf, model_entries)
}

/// Sets `entries`. A key without a dot gets the prefix `tokenizer.ggml.`, and a null value removes the key.
fn set_metadata(mut gguf: Gguf, entries: Value) -> Gguf {
    for (key, value) in entries.as_object().unwrap() {
        let key = if key.contains('.') { key.clone() } else { format!("tokenizer.ggml.{key}") };
        gguf.metadata.insert(key, value.clone());
    }
    gguf.metadata.retain(|_, value| !value.is_null());
    gguf
}

fn encode_text(gguf: &Gguf, text: &str) -> Vec<u32> {
    Tokenizer::from_gguf(gguf).unwrap().encode(text).unwrap()
}

fn assert_tokenizer_error_contains(gguf: &Gguf, expected: &str) {
    let message = Tokenizer::from_gguf(gguf).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn encoding_and_decoding_match_transformers() {
    for case in load_encoding_cases() {
        assert_encoding_matches(&Tokenizer::from_gguf(&convert_fixture(&case.tokenizer, &[])).unwrap(), &case);
    }
}

#[test]
fn metadata_controls_bos_eos_and_space_prefix() {
    let bitnet_entries = json!({"add_bos_token": null, "pre": null, "general.architecture": "bitnet-b1.58"});
    for (fixture_name, entries, expected_ids) in [
        (BYTE_LEVEL_FIXTURE, json!({"add_bos_token": null}), &[249][..]),
        (BYTE_LEVEL_FIXTURE, json!({"add_bos_token": null, "pre": "llama-bpe"}), &[1, 249]),
        (BYTE_LEVEL_FIXTURE, bitnet_entries, &[1, 249]),
        (BYTE_LEVEL_FIXTURE, json!({"add_eos_token": true}), &[1, 249, 2]),
        (SENTENCEPIECE_FIXTURE, json!({"add_bos_token": false}), &[259, 274]),
        (SENTENCEPIECE_FIXTURE, json!({"add_space_prefix": false}), &[1, 274]),
    ] {
        let gguf = set_metadata(convert_fixture(fixture_name, &[]), entries.clone());
        assert_eq!(encode_text(&gguf, "in"), expected_ids, "{entries}");
    }
}

#[test]
fn phi3_special_tokens_strip_trailing_whitespace() {
    let gguf = set_metadata(convert_fixture(SENTENCEPIECE_FIXTURE, &[]), json!({"general.name": "Phi-3 Mini"}));
    assert_eq!(encode_text(&gguf, "</s>\n in"), [1, 2, 259, 274]);
}

#[test]
fn pre_tokenizer_name_selects_the_split_patterns() {
    // No merge produces `end`, so only a pre-tokenizer with `ignore_merges` emits it.
    let gguf = convert_fixture(BYTE_LEVEL_FIXTURE, &["11", "1111", "Ġ1", "end"].map(|text| (json!(text), NORMAL)));
    let gguf = set_metadata(gguf, json!({"merges": ["Ġ 1", "1 1", "11 11", "Ġ 1"], "add_bos_token": false}));

    for (name, expected_tokens) in [
        ("gpt-2", "e|n|d| 1|11|1"),
        ("smollm", "e|n|d| |1|1|1|1"),
        ("qwen2", "e|n|d| |1|1|1|1"),
        ("qwen35", "e|n|d| |1|1|1|1"),
        ("qwen4", "end| |1|1|1|1"),
        ("deepseek-coder", "e|n|d| |1|1|1|1"),
        ("dbrx", "e|n|d| |11|1|1"),
        ("llama-bpe", "end| |11|1|1"),
        ("tekken", "end| |1|1|1|1"),
    ] {
        let tokenizer = Tokenizer::from_gguf(&set_metadata(gguf.clone(), json!({"pre": name}))).unwrap();
        let ids = tokenizer.encode("end 1111").unwrap();
        let tokens = Vec::from_iter(ids.iter().map(|&id| tokenizer.decode(&[id]).unwrap()));
        assert_eq!(tokens.join("|"), expected_tokens, "{name}");
    }
}

#[test]
fn spaces_with_equal_scores_merge_from_the_left() {
    let mut gguf = convert_fixture(SENTENCEPIECE_FIXTURE, &["▁▁", "▁▁▁", "▁▁▁▁"].map(|text| (json!(text), NORMAL)));
    gguf.metadata["tokenizer.ggml.scores"].as_array_mut().unwrap()[SENTENCEPIECE_VOCAB_SIZE..].fill(json!("-inf"));
    assert_eq!(encode_text(&gguf, "      t"), [1, 279, 277, 271]);
}

#[test]
fn token_type_controls_encoding_and_decoding() {
    // These tokens get the IDs 256 to 263.
    let extra_tokens = [
        (json!("<think>"), USER_DEFINED),
        (json!("<|go|>"), CONTROL),
        (json!("[PAD258]"), UNUSED),
        (json!("<|im_end|>"), NORMAL),
        (json!("<|file_sep|>"), CONTROL),
        (json!(""), NORMAL),
        (json!([255]), NORMAL),
        (json!("<|x|>"), CONTROL),
    ];
    let gguf = set_metadata(convert_fixture(BYTE_LEVEL_FIXTURE, &extra_tokens), json!({"eot_token_id": 263}));
    let tokenizer = Tokenizer::from_gguf(&gguf).unwrap();

    assert_eq!(tokenizer.encode_rendered("<think>in<|go|><|im_end|><|x|>").unwrap(), [256, 249, 257, 259, 263]);
    assert_eq!(tokenizer.encode_rendered("[PAD258]").unwrap().len(), 8);
    assert_eq!(tokenizer.decode(&Vec::from_iter(256..265)).unwrap(), "<think>");
    assert_eq!(tokenizer.eos_token_ids(), [2, 259, 260, 263]);
}

#[test]
fn error_names_the_invalid_metadata_key() {
    for (fixture_name, key, value) in [
        (BYTE_LEVEL_FIXTURE, "model", json!("bert")),
        (BYTE_LEVEL_FIXTURE, "pre", json!("unknown")),
        (BYTE_LEVEL_FIXTURE, "pre", Value::Null),
        (BYTE_LEVEL_FIXTURE, "merges", Value::Null),
        (BYTE_LEVEL_FIXTURE, "tokens", json!([1, 2])),
        (BYTE_LEVEL_FIXTURE, "tokens", json!(["a", "a"])),
        (BYTE_LEVEL_FIXTURE, "token_type", json!([1])),
        (BYTE_LEVEL_FIXTURE, "bos_token_id", json!(256)),
        (SENTENCEPIECE_FIXTURE, "scores", json!("high")),
    ] {
        let gguf = set_metadata(convert_fixture(fixture_name, &[]), json!({key: value}));
        assert_tokenizer_error_contains(&gguf, &format!("tokenizer.ggml.{key}"));
    }

    let invalid_merges = set_metadata(convert_fixture(BYTE_LEVEL_FIXTURE, &[]), json!({"merges": ["no such"]}));
    assert_tokenizer_error_contains(&invalid_merges, "the tokenizer metadata is invalid");

    let oversized_token = convert_fixture(SENTENCEPIECE_FIXTURE, &[(json!("a".repeat(1025)), NORMAL)]);
    assert_tokenizer_error_contains(&oversized_token, "token 277 is longer");
}

#[test]
fn mutated_metadata_is_rejected_or_gives_a_usable_tokenizer() {
    let replacement_values =
        json!([0, 1, 3, 4, 5, -1, 255, u64::MAX, "NaN", "", " ", "a ", "Ġ", "é", "🦀", "<0x41>", [], ["a"], true]);
    let mut rng = ChaCha8Rng::seed_from_u64(0);

    for original in [BYTE_LEVEL_FIXTURE, SENTENCEPIECE_FIXTURE].map(|name| convert_fixture(name, &[])) {
        for _ in 0..200 {
            let mut gguf = original.clone();
            let target = match gguf.metadata.values_mut().choose(&mut rng).unwrap() {
                Value::Array(items) => items.choose_mut(&mut rng).unwrap(),
                value => value,
            };
            *target = replacement_values.as_array().unwrap().choose(&mut rng).unwrap().clone();

            if let Ok(tokenizer) = Tokenizer::from_gguf(&gguf) {
                tokenizer.decode(&tokenizer.encode("<s>the café 🦀\n").unwrap()).unwrap();
                tokenizer.decode(&Vec::from_iter(0..300)).unwrap();
            }
        }
    }
}

fn render_chat_template(entries: Value) -> Option<String> {
    let gguf = set_metadata(convert_fixture(SENTENCEPIECE_FIXTURE, &[]), entries);
    ChatTemplate::from_gguf(&gguf).unwrap().map(|template| template.render(&[Message::user("Hi")]).unwrap())
}

#[test]
fn chat_template_receives_the_special_tokens() {
    let source = &read_fixture("tokenizer/tokenizer_config.json")["chat_template"];
    assert_eq!(render_chat_template(json!({})), None);
    assert_eq!(render_chat_template(json!({"tokenizer.chat_template": source})).unwrap(), "<s>user: Hi</s>assistant:");
}

#[test]
fn bitnet_placeholder_template_is_replaced() {
    let entries = json!({"tokenizer.chat_template": "BITNETAssistant: ", "general.architecture": "bitnet-25"});
    assert_eq!(render_chat_template(entries).unwrap(), "User: Hi<|eot_id|>Assistant: ");
}

#[test]
fn sampling_defaults_are_those_of_llama_cpp_unless_metadata_sets_a_temperature_or_filter() {
    let read_params =
        |entries| GenerationConfig::from_gguf(&set_metadata(Gguf::default(), entries)).map(|config| config.sampling);
    let greedy = SamplingParams::default();
    let llama_cpp = SamplingParams {
        temperature: 0.8,
        top_k: 40,
        top_p: 0.95,
        min_p: 0.05,
        applies_temperature_last: true,
        ..greedy
    };

    for (entries, expected) in [
        (json!({}), llama_cpp.clone()),
        (
            json!({"general.sampling.temp": 0.0, "general.sampling.top_k": 0, "general.sampling.mirostat": 0}),
            greedy.clone(),
        ),
        (
            json!({"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": 64}),
            SamplingParams { repetition_penalty: 1.5, penalty_window: Some(64), ..llama_cpp },
        ),
        (json!({"general.sampling.top_p": 0.5}), SamplingParams { temperature: 1.0, top_k: 50, top_p: 0.5, ..greedy }),
        (
            json!({"general.sampling.temp": 0.6_f32, "general.sampling.top_k": -1}),
            SamplingParams { temperature: 0.6, ..greedy },
        ),
    ] {
        assert_eq!(read_params(entries).unwrap(), expected);
    }
    assert!(read_params(json!({"general.sampling.min_p": 2.0})).unwrap_err().to_string().contains("min_p"));
    assert!(read_params(json!({"general.sampling.mirostat": 2})).unwrap_err().to_string().contains("mirostat 2"));
}
