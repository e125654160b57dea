//! Loads the checkpoints of GPTQModel, compressed-tensors and llama.cpp's converter in `tests/fixtures/quantized`.

use std::collections::BTreeSet;

use lowbit::{CpuOptions, Isa, Quant, TensorKind, open_model_files};
use lowbit_formats::WeightSource;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::fixtures::{Tensor, TestDirectory, get_fixture_path, list_directory_names};
use crate::support::{
    FAST, PHASES, PRECISE, TOLERANCE, assert_error_contains, assert_logits_match_fixture, compute_max_difference,
    compute_mean_kl, compute_precise_logits, load_model, quantize_rtn, read_expected_logits,
};

/// The maximum mean KL divergence that activation quantization may cause, as for the other fixtures.
const MAX_FAST_KL: f64 = 0.004;
const MIN_FIXTURE_COUNT: usize = 11;
const MODULE: &str = "model.layers.0.mlp.down_proj";

/// Returns the paths of a fixture's safetensors checkpoint and of any GGUF conversion of it.
fn list_model_paths(name: &str) -> Vec<String> {
    let directory = get_fixture_path(name);
    let gguf_files = list_directory_names(name).into_iter().filter(|file_name| file_name.ends_with(".gguf"));
    gguf_files.map(|file_name| format!("{directory}/{file_name}")).chain([directory.clone()]).collect()
}

#[test]
fn logits_match_the_producers_dequantization() {
    let names = list_directory_names("quantized");
    assert!(names.len() >= MIN_FIXTURE_COUNT, "fixtures are missing: {names:?}");
    for name in names.iter().map(|name| format!("quantized/{name}")) {
        let (token_ids, expected) = read_expected_logits(&name, "logits");
        for path in list_model_paths(&name) {
            let compute_logits = |cpu| {
                let model = load_model(&path, cpu);
                PHASES.map(|phase| model.compute_logits(&token_ids, phase).unwrap())
            };
            for logits in compute_logits(PRECISE) {
                let difference = compute_max_difference(&logits, &expected);
                assert!(difference < TOLERANCE, "{path}: {difference:e}");
            }
            for isa in Isa::list_available() {
                for logits in compute_logits(CpuOptions { isa: Some(isa), ..FAST }) {
                    let kl = compute_mean_kl(&expected, &logits, expected.len() / token_ids.len());
                    assert!(kl < MAX_FAST_KL, "{path}, {isa}: {kl}");
                }
            }
        }
    }
}

#[test]
fn four_bit_codes_load_in_a_four_bit_format() {
    for (name, fast_format, precise_format, has_input_transform) in [
        ("gptq-symmetric", "q4_0", "q4_0", false),
        ("gptq-act-order-symmetric", "q4_0", "q4_0", true),
        ("gptq-act-order", "q4_1", "f32", true),
        ("awq", "q4_1", "f32", false),
        ("ct-w4a16", "q4_0", "q4_0", false),
        ("ct-mxfp4", "mxfp4", "mxfp4", false),
        // These have no 4-bit form: groups of 16 are smaller than a block, and the others have 8 bits.
        ("ct-w4a16-asymmetric", "int8", "f32", false),
        ("gptq-v2-int8", "int8", "f32", false),
        ("fp8/model.gguf", "int8", "f32", false),
        ("hadamard/model.gguf", "int8", "int8", true),
    ] {
        let files = open_model_files(&get_fixture_path(&format!("quantized/{name}")), None).unwrap();
        for (is_precise, expected_format) in [(false, fast_format), (true, precise_format)] {
            let mut tensors = files.list_tensors(None, is_precise).unwrap();
            tensors.retain(|tensor| tensor.kind == TensorKind::Projection);
            let formats = BTreeSet::from_iter(tensors.iter().map(|tensor| tensor.info.format.to_string()));
            assert_eq!(Vec::from_iter(formats), [expected_format], "{name}");

            let expects_transform = has_input_transform && expected_format != "f32";
            assert!(
                tensors.iter().all(|tensor| tensor.find_input_transform().is_some() == expects_transform),
                "{name}"
            );
        }
    }
}

#[test]
fn any_rows_can_be_read_apart_from_the_words_that_pack_them() {
    const ROW_INDICES: [usize; 6] = [13, 14, 15, 16, 3, 29];
    for name in ["gptq-act-order", "awq", "ct-w4a16-asymmetric", "gptq-v2-int8"] {
        let files = open_model_files(&get_fixture_path(&format!("quantized/{name}")), None).unwrap();
        let matrix = files.checkpoint.get_matrix(MODULE, 64, 192).unwrap();
        let expected = matrix.read_rows(0..64).unwrap().select_rows(&ROW_INDICES);
        assert_eq!(matrix.select_rows(ROW_INDICES).read_rows(0..ROW_INDICES.len()).unwrap(), expected, "{name}");
    }
}

#[test]
fn quantizer_reads_the_weights_without_their_hadamard_transform() {
    let (token_ids, expected) = read_expected_logits("quantized/hadamard", "logits");
    let (output, _) = quantize_rtn(&get_fixture_path("quantized/hadamard"), Quant::Int8);
    let logits = compute_precise_logits(output.path(), &token_ids).unwrap();
    assert!(compute_mean_kl(&expected, &logits, expected.len() / token_ids.len()) < MAX_FAST_KL);
}

#[test]
fn unused_bias_of_a_gptq_matrix_must_be_zero() {
    let copy_with_bias = |value: f32| {
        TestDirectory::from_fixture("quantized/gptq-symmetric").edit_tensors(|tensors| {
            tensors.insert(format!("{MODULE}.bias"), Tensor::from_floats(&[64], &[value; 64]));
        })
    };
    assert_logits_match_fixture(copy_with_bias(0.0).path(), "quantized/gptq-symmetric");
    assert_error_contains(compute_precise_logits(copy_with_bias(0.5).path(), &[1]), "down_proj.bias is not used");
}

#[test]
fn unsupported_integer_settings_are_rejected_by_name() {
    for (name, key, value, expected) in [
        ("gptq-symmetric", "bits", json!(3), "bits 3 is not supported"),
        ("gptq-symmetric", "checkpoint_format", json!("marlin"), "checkpoint_format \"marlin\" is not supported"),
        ("gptq-symmetric", "rotation", json!("hadamard"), "setting rotation is not supported"),
        ("gptq-symmetric", "quant_method", json!("fp8"), "layout that quantization_config does not declare"),
        ("awq", "version", json!("gemv"), "version \"gemv\" is not supported"),
        ("awq", "bits", json!(8), "bits 8 is not supported"),
    ] {
        let directory = TestDirectory::from_fixture(&format!("quantized/{name}"));
        let mut settings = directory.read_config()["quantization_config"].take();
        settings[key] = value;
        let directory = directory.with_config(json!({ "quantization_config": settings }));
        assert_error_contains(compute_precise_logits(directory.path(), &[1]), expected);
    }
}

#[test]
fn invalid_integer_tensors_are_rejected() {
    type Corruption = fn(&mut Tensor);
    let cases: [(&str, Corruption, &str); 5] = [
        ("g_idx", |tensor| tensor.bytes[..4].fill(0xFF), "does not assign 32 columns to each group"),
        ("qweight", |tensor| tensor.shape.reverse(), "has the shape [64, 24], but the model's config implies [24, 64]"),
        ("qzeros", |tensor| tensor.dtype = Dtype::F32, "has the type F32"),
        ("scales", |tensor| tensor.shape.reverse(), "has the shape [64, 6]"),
        ("scales", |tensor| tensor.bytes.fill(0xFF), "contains a weight that is NaN"),
    ];
    for (suffix, corrupt, expected) in cases {
        let name = format!("{MODULE}.{suffix}");
        let directory = TestDirectory::from_fixture("quantized/gptq-act-order")
            .edit_tensors(|tensors| corrupt(tensors.get_mut(&name).unwrap()));
        assert_error_contains(compute_precise_logits(directory.path(), &[1]), &format!("tensor {name} {expected}"));
    }

    let name = format!("{MODULE}.weight_zero_point");
    let directory =
        TestDirectory::from_fixture("quantized/ct-w4a16-asymmetric").edit_tensors(|tensors| _ = tensors.remove(&name));
    assert_error_contains(compute_precise_logits(directory.path(), &[1]), &format!("tensor {name} is missing"));
}

#[test]
fn invalid_hadamard_declarations_are_rejected() {
    const MANIFEST_FILE: &str = "hadamard_packing.json";
    for (pointer, value, expected) in [
        ("/schema_version", json!(4), "schema_version 4 is not supported"),
        ("/transform/block_size", json!(24), "block_size must be a power of two, not 24"),
        ("/transform/block_size", json!(64), "96 Hadamard signs must each be 1 or -1, in blocks of 64"),
        ("/signs/64/0", json!(0), "64 Hadamard signs must each be 1 or -1"),
        ("/signs", json!({}), "has 64 columns, but no Hadamard signs of that length are declared"),
        ("/tensors/0/name", json!("other.weight"), "tensor other.weight is missing"),
        ("/tensors/0/axis", json!(0), "axis 0 is not supported"),
    ] {
        let directory = TestDirectory::from_fixture("quantized/hadamard");
        let mut manifest: Value = serde_json::from_slice(&directory.read_file(MANIFEST_FILE)).unwrap();
        *manifest.pointer_mut(pointer).unwrap() = value;
        let directory = directory.with_file(MANIFEST_FILE, manifest.to_string());
        assert_error_contains(compute_precise_logits(directory.path(), &[1]), expected);
    }
}
