//! Tests of the file layouts that a model can have, and of the checkpoints that lowbit writes.

use lowbit::{Format, Model, Quant, TensorKind};
use safetensors::Dtype;
use serde_json::{Map, json};

use crate::fixtures::{
    CONFIG_FILE, INDEX_FILE, Tensor, Tensors, TestDirectory, WEIGHTS_FILE, get_fixture_path, read_directory_files,
    read_tensors,
};
use crate::support::{
    FAST, PHASES, PRECISE, assert_error_contains, assert_logits_match_fixture, assert_same_bits, compute_mean_kl,
    compute_precise_logits, generate_token_ids, load_model, make_load_options, quantize_rtn, read_expected_logits,
};

/// Returns the format of each group of tensors in the weight summary of `model`.
fn list_formats(model: &Model) -> Vec<Format> {
    model.decoder().summary().0.keys().map(|&(_, format)| format).collect()
}

fn list_expert_formats(model: &Model) -> Vec<Format> {
    let groups = model.decoder().summary().0.keys();
    groups.filter(|&&(kind, _)| kind == TensorKind::Expert).map(|&(_, format)| format).collect()
}

#[test]
fn lm_head_tensor_is_optional_only_with_tied_embeddings() {
    let add_lm_head = |tensors: &mut Tensors| {
        tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    };
    let copy_fixture =
        |name, is_tied: bool| TestDirectory::from_fixture(name).with_config(json!({ "tie_word_embeddings": is_tied }));

    for directory in [
        copy_fixture("qwen2-yarn", true),
        copy_fixture("qwen2-yarn", true).edit_tensors(add_lm_head),
        copy_fixture("qwen2-yarn", false).edit_tensors(add_lm_head),
    ] {
        assert_logits_match_fixture(directory.path(), "qwen2-yarn");
        let model = load_model(directory.path(), FAST);
        assert_eq!(model.decoder().summary().sum_by_kind(TensorKind::Embedding).byte_count, 0);
    }

    let without_lm_head = copy_fixture("qwen2-yarn", false);
    assert_error_contains(compute_precise_logits(without_lm_head.path(), &[1]), "tensor lm_head.weight is missing");

    // A stored LM head that differs from the embeddings takes precedence over `tie_word_embeddings`.
    assert_logits_match_fixture(copy_fixture("mistral-window", true).path(), "mistral-window");
}

#[test]
fn shard_index_determines_which_files_are_read() {
    let fixture_name = "qwen3-modelopt-nvfp4";
    let tensors = read_tensors(TestDirectory::from_fixture(fixture_name).join(WEIGHTS_FILE));
    let (scales, codes): (Tensors, Tensors) = tensors.into_iter().partition(|(name, _)| name.contains("scale"));
    // The scales are always stored in b.safetensors, and the index maps them to `scale_shard`.
    let create_sharded_model = |scale_shard: &str| {
        let code_entries = codes.keys().map(|name| (name.clone(), "a.safetensors".into()));
        let scale_entries = scales.keys().map(|name| (name.clone(), scale_shard.into()));
        let weight_map: Map<_, _> = code_entries.chain(scale_entries).collect();
        // The unsharded file remains with zeroed tensors, so reading it would change the logits.
        TestDirectory::from_fixture(fixture_name)
            .edit_tensors(|tensors| tensors.values_mut().for_each(|tensor| tensor.bytes.fill(0)))
            .with_tensors("a.safetensors", &codes)
            .with_tensors("b.safetensors", &scales)
            .with_file(INDEX_FILE, json!({ "weight_map": weight_map }).to_string())
    };

    assert_logits_match_fixture(create_sharded_model("b.safetensors").path(), fixture_name);
    for (directory, expected_message) in [
        (create_sharded_model("b.safetensors").without_file("b.safetensors"), "b.safetensors: this shard is missing"),
        (
            create_sharded_model("a.safetensors"),
            "a.safetensors: tensor model.layers.0.mlp.down_proj.input_scale is missing",
        ),
        (
            create_sharded_model("../b.safetensors"),
            "index.json: the shard \"../b.safetensors\" must be a file name without a directory",
        ),
    ] {
        assert_error_contains(compute_precise_logits(directory.path(), &[1]), expected_message);
    }
}

#[test]
fn saved_dense_checkpoint_matches_quantization_at_load_time() {
    for fixture_name in ["llama-linear-odd", "qwen2-yarn", "qwen3-bf16"] {
        let source_path = get_fixture_path(fixture_name);
        let (token_ids, expected_logits) = read_expected_logits(fixture_name, "logits");
        let vocab_size = expected_logits.len() / token_ids.len();
        for (quant, max_kl) in [(Quant::Int8, 0.01), (Quant::Nvfp4, 0.3), (Quant::Nf3, 0.9)] {
            let case = format!("{fixture_name}, {quant}");
            let (directory, summary) = quantize_rtn(&source_path, quant);
            let stored_bytes: usize =
                read_tensors(directory.join(WEIGHTS_FILE)).values().map(|tensor| tensor.bytes.len()).sum();
            assert_eq!(summary.sum_all().byte_count, stored_bytes, "{case}");

            for cpu_options in [FAST, PRECISE] {
                let saved_model = load_model(directory.path(), cpu_options);
                let load_time_model = Model::load(&source_path, &make_load_options(Some(quant), cpu_options)).unwrap();
                assert_eq!(*saved_model.decoder().summary(), summary, "{case}");
                assert_eq!(*load_time_model.decoder().summary(), summary, "{case}");

                for phase in PHASES {
                    let logits = saved_model.compute_logits(&token_ids, phase).unwrap();
                    assert_same_bits(&logits, &load_time_model.compute_logits(&token_ids, phase).unwrap(), &case);
                    let kl_divergence = compute_mean_kl(&expected_logits, &logits, vocab_size);
                    assert!(kl_divergence < max_kl, "{case}: {kl_divergence}");
                }
            }
        }
    }
}

#[test]
fn saved_moe_checkpoint_matches_quantization_at_load_time() {
    // Published FP8 checkpoints store the router in FP8 too.
    let with_fp8_router = TestDirectory::from_fixture("deepseek-v3-plain-queries").edit_tensors(|tensors| {
        let codes = (0..12 * 32).map(|index| (index * 37 % 251) as u8 & 0xBF).collect();
        tensors.insert("model.layers.1.mlp.gate.weight".into(), Tensor::new(Dtype::F8_E4M3, &[12, 32], codes));
        tensors.insert("model.layers.1.mlp.gate.weight_scale".into(), Tensor::scalar(0.3));
    });
    let fixture_names =
        ["mixtral", "granite-moe", "qwen3-moe-alternating", "deepseek-v3-plain-queries", "glm-moe-dsa-bf16"];
    let token_ids = generate_token_ids(0, 24);

    for source in fixture_names.map(TestDirectory::from_fixture).into_iter().chain([with_fp8_router]) {
        let source = source.without_file("tokenizer.json");
        for (quant, expected_formats) in
            [(Quant::Int8, &[Format::Int8][..]), (Quant::Hybrid, &[Format::Nvfp4, Format::Nf3])]
        {
            let (directory, _) = quantize_rtn(source.path(), quant);
            let saved_model = load_model(directory.path(), FAST);
            let load_time_model = Model::load(source.path(), &make_load_options(Some(quant), FAST)).unwrap();
            let case = format!("{}, {quant}", saved_model.decoder().spec().model_type);
            assert_eq!(list_expert_formats(&saved_model), expected_formats, "{case}");

            for phase in PHASES {
                let logits = saved_model.compute_logits(&token_ids, phase).unwrap();
                assert_same_bits(&logits, &load_time_model.compute_logits(&token_ids, phase).unwrap(), &case);
            }
        }
    }
}

#[test]
fn hybrid_format_at_load_time_rejects_a_dense_model() {
    let result = Model::load(&get_fixture_path("mistral-window"), &make_load_options(Some(Quant::Hybrid), FAST));
    assert_error_contains(result, "the hybrid format is for models with experts");
}

#[test]
fn version_1_hybrid_checkpoint_loads() {
    let fixture_name = "lowbit-v1-hybrid";
    let directory = TestDirectory::from_fixture(fixture_name);
    let quantization_config = &directory.read_config()["quantization_config"];
    assert_eq!(quantization_config["format_version"], 1);
    assert_eq!(quantization_config["hybrid_bit_map"], json!({ "1": [4, 3, 3, 3, 4] }));

    assert_logits_match_fixture(directory.path(), fixture_name);
    assert_eq!(list_expert_formats(&load_model(directory.path(), FAST)), [Format::Nvfp4, Format::Nf3]);
}

#[test]
fn version_1_mixed_precision_checkpoints_load() {
    let mut formats = Vec::new();
    for fixture_name in ["lowbit-v1-mixed", "lowbit-v1-iq4"] {
        let path = get_fixture_path(fixture_name);
        assert_logits_match_fixture(&path, fixture_name);
        formats.extend(list_formats(&load_model(&path, FAST)));
    }
    assert!(Format::WRITABLE_BLOCK_QUANTS.iter().all(|format| formats.contains(format)), "{formats:?}");
}

#[test]
fn version_1_single_format_checkpoints_load() {
    for (fixture_name, format) in [("lowbit-v1-nvfp4", Format::Nvfp4), ("lowbit-v1-nf3", Format::Nf3)] {
        let directory = TestDirectory::from_fixture(fixture_name);
        assert!(String::from_utf8(directory.read_file(CONFIG_FILE)).unwrap().contains("\"format_version\": 1,"));

        assert_logits_match_fixture(directory.path(), fixture_name);
        assert_eq!(
            list_formats(&load_model(directory.path(), FAST)),
            [format, Format::Int8, Format::Int8, Format::F32]
        );
    }
}

#[test]
fn json_files_may_have_byte_order_marks_and_crlf() {
    let fixture_name = "llama-linear-odd";
    let mut directory = TestDirectory::from_fixture(fixture_name);
    for (file_name, contents) in read_directory_files(get_fixture_path(fixture_name)) {
        if file_name.ends_with(".json") {
            let crlf_text = String::from_utf8(contents).unwrap().replace('\n', "\r\n");
            directory = directory.with_file(&file_name, format!("\u{feff}{crlf_text}"));
        }
    }
    assert_logits_match_fixture(directory.path(), fixture_name);
}

#[test]
fn memory_is_not_preallocated_for_the_maximum_context_length() {
    let directory =
        TestDirectory::from_fixture("mistral-window").with_config(json!({ "max_position_embeddings": 1 << 28 }));
    assert_logits_match_fixture(directory.path(), "mistral-window");
}
