//! Exports NVFP4 models in the ModelOpt, compressed-tensors and GGUF dialects, and compares each export with lowbit's
//! own checkpoint and with files written by that dialect's reference tool.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use lowbit::{Calibration, Format, Message, ModelFiles, Quant, Recipe, Result};
use lowbit_formats::WeightSource;
use lowbit_formats::checkpoint::dialect::MODELOPT_FILE;
use lowbit_formats::format::e4m3;
use lowbit_formats::gguf::Gguf;
use lowbit_quantize::Dialect::{self, CompressedTensors, Gguf as GgufDialect, ModelOpt};
use serde_json::{Value, json};

use crate::fixtures::{CONFIG_FILE, Tensor, TestDirectory, WEIGHTS_FILE, get_fixture_path, read_tensors};
use crate::support::{
    FAST, TOLERANCE, assert_error_contains, compute_max_difference, compute_precise_logits, generate_token_ids,
    make_load_options, quantize_rtn,
};

const DIALECTS: [Dialect; 3] = [ModelOpt, CompressedTensors, GgufDialect];
const TOKENIZER_FILE: &str = "tokenizer.json";
/// An input scale is the activation absmax divided by this product of the E2M1 and E4M3 maximums.
const NVFP4_RANGE: f32 = 6.0 * 448.0;
const GGML_TYPE_Q8_0: u32 = 8;
const GGML_TYPE_BF16: u32 = 30;

/// The absmax of each matrix's input activations, by module name.
type InputAbsmaxes = BTreeMap<String, f32>;

struct ExportedModel {
    directory: TestDirectory,
    /// The path that opens the model: the directory, or the GGUF file in it.
    path: String,
}

fn copy_fixture(name: &str) -> TestDirectory {
    TestDirectory::from_fixture(name)
}

/// Copies a fixture with another `model_type`, so that every family is tested with dimensions that GGUF accepts.
fn copy_fixture_as_family(name: &str, model_type: &str, config_overrides: Value) -> TestDirectory {
    copy_fixture(name)
        .with_config(json!({"model_type": model_type, "architectures": null}))
        .with_config(config_overrides)
        .edit_tensors(|tensors| tensors.retain(|name, _| !name.contains("_norm.")))
}

/// Quantizes `source` to a lowbit checkpoint with an NVFP4 decoder.
fn quantize_to_nvfp4(source: &TestDirectory) -> TestDirectory {
    // The tokenizer is omitted, since quantization checks it against `vocab_size`, which is smaller in some fixtures.
    let without_tokenizer = TestDirectory::empty()
        .with_file(CONFIG_FILE, source.read_file(CONFIG_FILE))
        .with_file(WEIGHTS_FILE, source.read_file(WEIGHTS_FILE));
    quantize_rtn(without_tokenizer.path(), Quant::Nvfp4).0
}

/// Folds the tensor scale of each feed-forward matrix into its block scales, which every dialect accepts.
fn fold_feed_forward_scales(quantized: TestDirectory) -> TestDirectory {
    quantized.edit_tensors(|tensors| {
        for (name, tensor_scale) in tensors.clone() {
            if let Some(block_scales_name) = name.strip_suffix("_2").filter(|name| name.contains(".mlp.")) {
                let multiplier = tensor_scale.to_floats()[0];
                let block_scales = &mut tensors.get_mut(block_scales_name).unwrap().bytes;
                block_scales.iter_mut().for_each(|scale| *scale = e4m3::encode(e4m3::decode(*scale) * multiplier));
                tensors.insert(name, Tensor::scalar(1.0));
            }
        }
    })
}

fn open_model(path: &str) -> ModelFiles {
    ModelFiles::open(path.as_ref()).unwrap()
}

fn export_model(
    dialect: Dialect,
    source: &TestDirectory,
    quantized: &TestDirectory,
    input_absmaxes: Option<&InputAbsmaxes>,
) -> Result<ExportedModel> {
    let directory = TestDirectory::empty();
    let source = open_model(source.path());
    let quantized = open_model(quantized.path());
    let path = dialect.export_model(&source, &quantized, input_absmaxes, directory.path().as_ref())?;
    Ok(ExportedModel { directory, path: path.to_str().unwrap().into() })
}

/// Assigns a distinct input absmax to each NVFP4 matrix.
fn make_input_absmaxes(quantized: &TestDirectory) -> InputAbsmaxes {
    let tensors = open_model(quantized.path()).list_tensors(None, true).unwrap().into_iter();
    let names = tensors.filter(|tensor| tensor.info.format == Format::Nvfp4).map(|tensor| tensor.name);
    names.zip((1..).map(|absmax| absmax as f32)).collect()
}

fn matches_any(name: &str, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| name.contains(pattern))
}

/// Replaces each module whose name contains one of `patterns` with its unquantized weights from `source`.
fn restore_float_weights(quantized: TestDirectory, source: &TestDirectory, patterns: &[&str]) -> TestDirectory {
    quantized.edit_tensors(|tensors| {
        tensors.retain(|name, _| !matches_any(name, patterns));
        tensors.extend(
            read_tensors(source.join(WEIGHTS_FILE)).into_iter().filter(|(name, _)| matches_any(name, patterns)),
        );
    })
}

/// Adds a bias to each module whose name contains one of `patterns`.
fn add_biases(directory: TestDirectory, patterns: &[&str]) -> TestDirectory {
    directory.edit_tensors(|tensors| {
        for (name, weight) in tensors.clone().iter().filter(|(name, _)| matches_any(name, patterns)) {
            let bias = Vec::from_iter((0..weight.shape[0]).map(|row_index| (row_index as f32).sin() / 4.0));
            tensors.insert(name.replace("weight", "bias"), Tensor::from_floats(&weight.shape[..1], &bias));
        }
    })
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Copies the Llama fixture, and replaces the top-level keys of its tokenizer with those in `overrides`.
fn copy_llama_with_tokenizer(overrides: Value) -> TestDirectory {
    let directory = copy_fixture("llama-bf16");
    let mut tokenizer = read_json(directory.join(TOKENIZER_FILE));
    for (key, value) in overrides.as_object().unwrap() {
        tokenizer[key] = value.clone();
    }
    directory.with_file(TOKENIZER_FILE, tokenizer.to_string())
}

/// Exports `quantized`, checks the export's logits and input scales, and returns its directory.
#[track_caller]
fn assert_export_round_trips(dialect: Dialect, source: &TestDirectory, quantized: TestDirectory) -> TestDirectory {
    let case_name = format!("{} as {dialect}", source.read_config()["model_type"]);
    let input_absmaxes = make_input_absmaxes(&quantized);
    let exported = export_model(dialect, source, &quantized, Some(&input_absmaxes)).unwrap();

    // The safetensors dialects leave the embeddings and the LM head unquantized.
    let reference = match dialect {
        GgufDialect => quantized,
        _ => restore_float_weights(quantized, source, &["embed_tokens", "lm_head"]),
    };
    let token_ids = generate_token_ids(1, 40);
    let actual_logits = compute_precise_logits(&exported.path, &token_ids).unwrap();
    let expected_logits = compute_precise_logits(reference.path(), &token_ids).unwrap();
    let max_difference = compute_max_difference(&actual_logits, &expected_logits);
    assert!(max_difference < TOLERANCE, "{case_name}: {max_difference:e}");

    for tensor in open_model(&exported.path).list_tensors(None, true).unwrap() {
        let actual_scale = tensor.stored.read_input_scale().unwrap();
        let expected_scale = input_absmaxes.get(&tensor.name).map(|absmax| absmax / NVFP4_RANGE);
        let ratio = actual_scale.unwrap_or(1.0) / expected_scale.unwrap_or(1.0);
        assert!((ratio - 1.0).abs() < 1e-6, "{} of {case_name}: {actual_scale:?}", tensor.name);
    }
    exported.directory
}

#[test]
fn export_preserves_logits_and_input_scales_for_every_family() {
    let multipliers = json!({
        "attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 0.7,
    });
    let make_rope_config =
        |rope_type| json!({"rope_type": rope_type, "factor": 4.0, "original_max_position_embeddings": 128});
    let expert_size = json!({"intermediate_size": 64});

    let tied_llama = copy_fixture("llama-bf16")
        .with_config(json!({"tie_word_embeddings": true}))
        .edit_tensors(|tensors| _ = tensors.remove("lm_head.weight"));
    let biased_llama = copy_fixture("llama-bf16").with_config(json!({"attention_bias": true, "mlp_bias": true}));
    let mistral_config = json!({"rope_scaling": make_rope_config("linear"), "sliding_window": 512});
    let qwen2 = copy_fixture_as_family("llama-bf16", "qwen2", json!({"rope_parameters": make_rope_config("yarn")}));
    let mixtral = copy_fixture_as_family("qwen3-moe-bf16", "mixtral", expert_size.clone());
    let granite_moe =
        copy_fixture_as_family("qwen3-moe-bf16", "granitemoe", expert_size).with_config(multipliers.clone());

    for (source, dialects) in [
        (tied_llama, &DIALECTS[..]),
        (add_biases(biased_llama, &["_proj"]), &DIALECTS),
        (copy_fixture_as_family("llama-bf16", "mistral", mistral_config), &DIALECTS),
        (copy_fixture_as_family("llama-bf16", "granite", multipliers), &DIALECTS),
        (add_biases(qwen2, &["q_proj", "k_proj", "v_proj"]), &DIALECTS),
        (copy_fixture("qwen3-bf16"), &DIALECTS),
        (copy_fixture("qwen3-moe-bf16"), &DIALECTS),
        (mixtral, &DIALECTS),
        (granite_moe, &[GgufDialect]),
        (copy_fixture("glm-moe-dsa-bf16"), &[ModelOpt, CompressedTensors]),
    ] {
        for &dialect in dialects {
            assert_export_round_trips(dialect, &source, fold_feed_forward_scales(quantize_to_nvfp4(&source)));
        }
    }
}

#[test]
fn tensor_scale_is_one_exactly_where_another_engine_ignores_it() {
    let expert_size = json!({"intermediate_size": 64});
    let qwen2 = copy_fixture_as_family("llama-bf16", "qwen2", json!({"rope_parameters": {"rope_type": "default"}}));
    for (source, dialect, folded_patterns) in [
        (copy_fixture("qwen3-moe-bf16"), CompressedTensors, &[".experts."][..]),
        (copy_fixture("glm-moe-dsa-bf16").with_config(json!({"index_topk": 32})), CompressedTensors, &[".experts."]),
        (copy_fixture("qwen3-moe-bf16"), ModelOpt, &[]),
        (copy_fixture("qwen3-moe-bf16"), GgufDialect, &[]),
        (copy_fixture_as_family("qwen3-moe-bf16", "granitemoe", expert_size), GgufDialect, &[".experts."]),
        (copy_fixture_as_family("llama-bf16", "granite", json!({})), GgufDialect, &[".mlp."]),
        (add_biases(qwen2, &["q_proj", "k_proj", "v_proj"]), GgufDialect, &[".mlp."]),
    ] {
        let source = source.with_config(json!({"max_position_embeddings": 32}));
        let case_name = format!("{} as {dialect}", source.read_config()["model_type"]);
        for calibration in [Calibration::None, Calibration::Own] {
            let directory = TestDirectory::empty();
            let recipe = Recipe { dialect: Some(dialect), ..Recipe::new(Quant::Nvfp4, calibration) };
            let options = make_load_options(None, FAST);
            let report = lowbit::quantize(source.path(), directory.path().as_ref(), &recipe, &options).unwrap();

            let tensors = ModelFiles::open(&report.path).unwrap().list_tensors(None, true).unwrap();
            for matrix in tensors.iter().filter(|tensor| tensor.kind.is_layer_matrix()) {
                let is_folded = matrix.stored.info().tensor_scale == 1.0;
                assert_eq!(is_folded, matches_any(&matrix.name, folded_patterns), "{} of {case_name}", matrix.name);
            }
        }

        if !folded_patterns.is_empty() {
            let result = export_model(dialect, &source, &quantize_to_nvfp4(&source), None);
            assert_error_contains(result, "its tensor scale is not 1");
        }
    }
}

#[test]
fn safetensors_export_matches_the_tensors_and_config_of_the_reference_tool() {
    let list_tensor_specs = |directory: &TestDirectory| {
        let tensors = read_tensors(directory.join(WEIGHTS_FILE)).into_iter();
        Vec::from_iter(tensors.map(|(name, tensor)| (name, tensor.dtype, tensor.shape)))
    };
    for (dialect, source_fixture, reference_fixture, has_input_scales) in [
        (ModelOpt, "qwen3-bf16", "qwen3-modelopt-nvfp4", true),
        (CompressedTensors, "llama-bf16", "llama-ct-nvfp4", true),
        (CompressedTensors, "llama-bf16", "llama-ct-nvfp4a16", false),
    ] {
        let source = copy_fixture(source_fixture);
        let reference = copy_fixture(reference_fixture);
        let quantized = quantize_to_nvfp4(&source);
        let input_absmaxes = has_input_scales.then(|| make_input_absmaxes(&quantized));
        let exported = export_model(dialect, &source, &quantized, input_absmaxes.as_ref()).unwrap();
        assert_eq!(list_tensor_specs(&exported.directory), list_tensor_specs(&reference));

        let config_files = if dialect == ModelOpt { &[CONFIG_FILE, MODELOPT_FILE][..] } else { &[CONFIG_FILE] };
        for file_name in config_files {
            let text = String::from_utf8(exported.directory.read_file(file_name)).unwrap();
            let without_version_suffix = text.replace(concat!("+lowbit.", env!("CARGO_PKG_VERSION")), "");
            assert_eq!(
                serde_json::from_str::<Value>(&without_version_suffix).unwrap(),
                read_json(reference.join(file_name))
            );
        }
    }
}

#[test]
fn gguf_export_matches_the_tensors_and_metadata_of_the_llama_cpp_converter() {
    // The reference files store the embeddings and the LM head as BF16, and lowbit stores them as Q8_0.
    let list_tensor_specs = |gguf: &Gguf| {
        BTreeSet::from_iter(gguf.tensors.iter().cloned().map(|tensor| {
            let type_id = if tensor.type_id == GGML_TYPE_BF16 { GGML_TYPE_Q8_0 } else { tensor.type_id };
            (tensor.name, tensor.shape, type_id)
        }))
    };
    for (source_fixture, reference_fixture) in
        [("llama-bf16", "llama-ct-nvfp4-00001-of-00003"), ("qwen3-bf16", "qwen3-modelopt-nvfp4")]
    {
        let source = copy_fixture(source_fixture);
        let quantized = quantize_to_nvfp4(&source);
        let exported = export_model(GgufDialect, &source, &quantized, Some(&make_input_absmaxes(&quantized))).unwrap();
        let actual = Gguf::open(exported.path.as_ref()).unwrap();
        let expected = Gguf::open(get_fixture_path(&format!("gguf-models/{reference_fixture}.gguf")).as_ref()).unwrap();
        assert_eq!(list_tensor_specs(&actual), list_tensor_specs(&expected));

        for (key, value) in &expected.metadata {
            let is_ignored =
                ["general.name", "general.size_label", "split."].iter().any(|prefix| key.starts_with(prefix));
            // A reference file without a tokenizer has the tokenizer model "none".
            if !is_ignored && value != "none" {
                assert_eq!(actual.metadata.get(key), Some(value), "{key} of {source_fixture}");
            }
        }
    }
}

#[test]
fn export_without_input_absmaxes_is_weight_only() {
    let source = copy_fixture("qwen3-bf16");
    let quantized = quantize_to_nvfp4(&source);
    for dialect in DIALECTS {
        let ExportedModel { directory, path } = export_model(dialect, &source, &quantized, None).unwrap();
        let tensors = open_model(&path).list_tensors(None, true).unwrap();
        assert!(tensors.iter().all(|tensor| tensor.stored.read_input_scale().unwrap().is_none()));

        if dialect == ModelOpt {
            assert_eq!(directory.read_config()["quantization_config"]["quant_algo"], "W4A16_NVFP4");
            assert_eq!(read_json(directory.join(MODELOPT_FILE))["quantization"]["quant_algo"], "W4A16_NVFP4");
        } else if dialect == GgufDialect {
            let metadata = Gguf::open(path.as_ref()).unwrap().metadata;
            assert_eq!(metadata["general.tensor_extra.prec_a4"], json!(vec![false; 14]));
        }
    }
}

#[test]
fn unquantized_modules_are_in_the_ignore_list_under_their_source_names() {
    let list_modules = |directory: &TestDirectory| {
        let tensor_names = read_tensors(directory.join(WEIGHTS_FILE)).into_keys();
        BTreeSet::from_iter(tensor_names.map(|name| name.rsplit_once('.').unwrap().0.to_owned()))
    };
    let source = copy_fixture("mixtral");
    let layer_modules = [0, 1]
        .map(|layer_index| {
            ["block_sparse_moe.gate", "self_attn.o_proj"].map(|module| format!("model.layers.{layer_index}.{module}"))
        })
        .concat();
    for (dialect, top_level_modules) in
        [(ModelOpt, &["lm_head", "model.embed_tokens"][..]), (CompressedTensors, &["lm_head"])]
    {
        let quantized =
            restore_float_weights(fold_feed_forward_scales(quantize_to_nvfp4(&source)), &source, &["o_proj"]);
        let exported = assert_export_round_trips(dialect, &source, quantized);
        let expected =
            Vec::from_iter(top_level_modules.iter().copied().chain(layer_modules.iter().map(String::as_str)));
        assert_eq!(exported.read_config()["quantization_config"]["ignore"], json!(expected));
        assert_eq!(list_modules(&exported), list_modules(&source));
    }
}

#[test]
fn gguf_export_supports_unquantized_modules() {
    let source = copy_fixture("llama-bf16");
    let quantized = restore_float_weights(quantize_to_nvfp4(&source), &source, &["self_attn"]);
    assert_export_round_trips(GgufDialect, &source, quantized);
}

#[test]
fn gguf_export_preserves_the_tokenizer_chat_template_and_sampling_defaults() {
    let custom_template = copy_fixture("llama-bf16").with_file("chat_template.jinja", "{{ messages[0].content }}!");

    let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Digits", "individual_digits": true},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
    ]});
    let tokenizer = json!({"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer, "post_processor": null});
    let generation_config = json!({"do_sample": true, "temperature": 0.6, "top_k": 20, "eos_token_id": [2, 9]});
    let digit_splitting =
        copy_llama_with_tokenizer(tokenizer).with_file("generation_config.json", generation_config.to_string());

    // As in most published models, `vocab_size` exceeds the tokenizer's vocabulary.
    let sentencepiece = copy_fixture("llama-bf16")
        .with_file(TOKENIZER_FILE, std::fs::read(get_fixture_path("tokenizer-sentencepiece/tokenizer.json")).unwrap())
        .with_config(json!({"vocab_size": 512}))
        .edit_tensors(|tensors| {
            for tensor in tensors.values_mut().filter(|tensor| tensor.shape[0] == 256) {
                tensor.shape[0] = 512;
                tensor.bytes = tensor.bytes.repeat(2);
            }
        });

    for (source, key, expected_value) in [
        (custom_template, "tokenizer.ggml.pre", "gpt-2"),
        (digit_splitting, "tokenizer.ggml.pre", "smollm"),
        (sentencepiece, "tokenizer.ggml.model", "llama"),
    ] {
        let exported = export_model(GgufDialect, &source, &quantize_to_nvfp4(&source), None).unwrap();
        assert_eq!(Gguf::open(exported.path.as_ref()).unwrap().metadata[key], expected_value);

        let actual = open_model(&exported.path);
        let expected = open_model(source.path());
        let text = "In the end, the  1234 cafe\u{301}s</s> in the inn\n";
        let actual_tokenizer = actual.load_tokenizer().unwrap();
        let expected_tokenizer = expected.load_tokenizer().unwrap();
        assert_eq!(actual_tokenizer.encode(text).unwrap(), expected_tokenizer.encode(text).unwrap());
        assert_eq!(actual_tokenizer.eos_token_ids(), expected_tokenizer.eos_token_ids());

        let render_chat = |files: &ModelFiles| {
            files.load_chat_template().unwrap().unwrap().render(&[Message::user("Hello")]).unwrap()
        };
        assert_eq!(render_chat(&actual), render_chat(&expected));
        assert_eq!(actual.load_sampling_defaults().unwrap(), expected.load_sampling_defaults().unwrap());
    }
}

#[test]
fn model_that_a_dialect_cannot_represent_is_rejected() {
    let copy_with_config = |fixture, overrides| copy_fixture(fixture).with_config(overrides);
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "beta_fast": 2.0});
    for (dialect, source, expected) in [
        (ModelOpt, copy_fixture("granite-moe"), "model_type \"granitemoe\" cannot be written as modelopt"),
        (CompressedTensors, copy_fixture("bitnet-bitlinear"), "\"bitnet\" cannot be written as compressed-tensors"),
        (ModelOpt, copy_fixture("qwen3-moe-alternating"), "an expert with rows of 24"),
    ] {
        assert_error_contains(dialect.check_model(&open_model(source.path())), expected);
    }

    for (source, expected) in [
        (copy_fixture("bitnet-bitlinear"), "\"bitnet\" cannot be written as GGUF"),
        (copy_fixture("deepseek-v3-plain-queries"), "rope_interleave"),
        (copy_fixture("mistral-window"), "cannot run a sliding_window"),
        (copy_fixture("qwen3-moe-alternating"), "dense layers"),
        (copy_with_config("qwen3-moe-bf16", json!({"norm_topk_prob": false})), "norm_topk_prob"),
        (copy_with_config("qwen3-bf16", json!({"attention_bias": true})), "attention_bias"),
        (copy_with_config("qwen3-bf16", json!({"hidden_act": "relu2"})), "hidden_act"),
        (copy_with_config("qwen3-bf16", json!({"rope_parameters": yarn})), "cannot run this model's RoPE scaling"),
        (
            add_biases(copy_fixture_as_family("llama-bf16", "qwen2", json!({})), &["q_proj", "k_proj", "v_proj"]),
            "cannot run this model's RoPE scaling",
        ),
        (copy_fixture("mixtral"), "vocab_size is 64"),
        (copy_fixture("llama-bf16").without_file(TOKENIZER_FILE), TOKENIZER_FILE),
        (
            copy_llama_with_tokenizer(json!({"pre_tokenizer": {"type": "Whitespace"}})),
            "does not support its pre_tokenizer",
        ),
        (copy_llama_with_tokenizer(json!({"normalizer": {"type": "Lowercase"}})), "does not support its normalizer"),
    ] {
        assert_error_contains(GgufDialect.check_model(&open_model(source.path())), expected);
    }

    let gguf_source = open_model(&get_fixture_path("gguf-models/mixtral.gguf"));
    for dialect in DIALECTS {
        assert_error_contains(dialect.check_model(&gguf_source), "use the safetensors model");
    }
}

#[test]
fn unsupported_width_unsupported_format_and_missing_input_absmax_are_rejected() {
    let check_width = |column_count| DIALECTS.map(|dialect| dialect.find_width_violation(column_count).is_none());
    assert_eq!(check_width(24), [false; 3]);
    assert_eq!(check_width(48), [true, true, false]);
    assert_eq!(check_width(192), [true; 3]);

    let unaligned_source = copy_fixture("llama-linear-odd");
    for (fixture, expected) in
        [("lowbit-v1-nvfp4", "not a multiple of 16"), ("lowbit-v1-nf3", "cannot be nf3 in modelopt")]
    {
        assert_error_contains(export_model(ModelOpt, &unaligned_source, &copy_fixture(fixture), None), expected);
    }

    let source = copy_fixture("llama-bf16");
    let quantized = quantize_to_nvfp4(&source);
    for dialect in DIALECTS {
        let result = export_model(dialect, &source, &quantized, Some(&InputAbsmaxes::new()));
        assert_error_contains(result, "no valid input absmax for model.layers.0");
    }
}
