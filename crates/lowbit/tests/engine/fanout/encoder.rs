//! Tests of the text encoder.

use std::fs;

use lowbit::CpuOptions;
use lowbit::fanout::{Encoder, dot_product, read_documents};
use serde_json::json;

use super::{enumerate_isa_options, get_fanout_fixture_path};
use crate::fixtures::{Tensor, TestDirectory};
use crate::support::{FAST, PRECISE, assert_error_contains, assert_same_bits, compute_max_difference, read_vectors};

const BERT_FILES: [&str; 6] = [
    "config.json",
    "model.safetensors",
    "modules.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "1_Pooling/config.json",
];

fn read_fixture_texts() -> Vec<String> {
    read_documents(get_fanout_fixture_path("texts.jsonl").as_ref(), None).unwrap().texts
}

fn load_encoder(name: &str, options: CpuOptions) -> Encoder {
    Encoder::load(&get_fanout_fixture_path(name), &options, None).unwrap()
}

fn copy_bert_fixture() -> TestDirectory {
    let mut directory = TestDirectory::empty();
    fs::create_dir(directory.join("1_Pooling")).unwrap();
    for name in BERT_FILES {
        directory = directory.with_file(name, fs::read(get_fanout_fixture_path(&format!("bert/{name}"))).unwrap());
    }
    directory
}

#[test]
fn embeddings_match_sentence_transformers() {
    let texts = read_fixture_texts();
    for name in ["bert", "mpnet"] {
        let expected = read_vectors(&get_fanout_fixture_path(&format!("{name}.npy")));
        let normalized_expected = expected.clone().into_normalized();
        for options in enumerate_isa_options(PRECISE) {
            let precise = load_encoder(name, options).embed(&texts).unwrap();
            assert!(compute_max_difference(precise.vectors.values(), expected.values()) < 1e-5, "{name}, {options:?}");
            assert_eq!(precise.truncated_count, 1);

            let fast = load_encoder(name, CpuOptions { precise: false, ..options }).embed(&texts).unwrap();
            for (actual, expected) in fast.vectors.into_normalized().rows().zip(normalized_expected.rows()) {
                assert!(dot_product(actual, expected) > 0.99999, "{name}, {options:?}");
            }
        }
    }
}

#[test]
fn embeddings_are_invariant_to_batch_and_thread_count() {
    let texts = Vec::from_iter(read_fixture_texts().into_iter().cycle().take(30));
    let single_threaded = load_encoder("mpnet", CpuOptions { threads: Some(1), ..FAST });
    let multithreaded = load_encoder("mpnet", CpuOptions { threads: Some(3), ..FAST });

    let unbatched = texts.iter().flat_map(|text| single_threaded.embed(&[text]).unwrap().vectors.values().to_vec());
    assert_same_bits(multithreaded.embed(&texts).unwrap().vectors.values(), &Vec::from_iter(unbatched), "a batch");
}

#[test]
fn legacy_pooling_flags_match_pooling_mode() {
    let embed_with_pooling = |pooling_config: &str| {
        let directory = copy_bert_fixture().with_file("1_Pooling/config.json", pooling_config);
        Encoder::load(directory.path(), &FAST, None).unwrap().embed(&read_fixture_texts()).unwrap().vectors
    };
    let cls_vectors = embed_with_pooling(r#"{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}"#);
    assert!(cls_vectors == embed_with_pooling(r#"{"pooling_mode": "cls"}"#));
    assert!(cls_vectors != embed_with_pooling(r#"{"pooling_mode_mean_tokens": true}"#));
}

#[test]
fn unsupported_configurations_are_rejected() {
    let replace_file = |name: &str, contents: &str| copy_bert_fixture().with_file(name, contents);
    let override_config = |overrides| copy_bert_fixture().with_config(overrides);
    let dense_modules = r#"[{"type": "a.Transformer"}, {"type": "a.Pooling"}, {"type": "a.Dense"}]"#;
    let with_extra_tensor =
        copy_bert_fixture().edit_tensors(|tensors| _ = tensors.insert("extra.weight".into(), Tensor::scalar(1.0)));

    for (directory, expected) in [
        (copy_bert_fixture().without_file("modules.json"), "not a sentence-transformers model"),
        (replace_file("modules.json", dense_modules), "the modules are Transformer, Pooling, Dense"),
        (replace_file("1_Pooling/config.json", r#"{"pooling_mode": "lasttoken"}"#), "pooling mode lasttoken"),
        (replace_file("config_sentence_transformers.json", r#"{"default_prompt_name": "q"}"#), "default_prompt"),
        (override_config(json!({ "model_type": "t5" })), "expected bert or mpnet"),
        (override_config(json!({ "hidden_act": "relu" })), "hidden_act \"relu\""),
        (override_config(json!({ "num_attention_heads": 3 })), "3 heads do not divide"),
        (override_config(json!({ "num_hidden_layers": 1 })), "is not used"),
        (with_extra_tensor, "extra.weight"),
    ] {
        assert_error_contains(Encoder::load(directory.path(), &FAST, None), expected);
    }
}
