//! Tests of quantization on every float fixture, and of calibration on each kind of block beyond attention and MLPs.

use lowbit::{Budget, Phase, Quant, Stage, TensorKind};

use crate::calibration::{
    QuantizedModel, cancel_during_stage, copy_with_short_context, correlate_embeddings, list_tensors,
    make_budget_recipe, make_gptq_recipe, make_rtn_recipe, measure_kl, measure_recipe_kl, quantize_model,
    quantize_with_callback,
};
use crate::fixtures::{TestDirectory, get_fixture_path, list_model_fixtures, read_directory_files};
use crate::support::{PRECISE, load_model, quantize_rtn, read_expected_logits};

/// Together, these have every kind of recurrent mixer, residual connection, embedding and mixture of experts.
const BLOCK_FIXTURES: [&str; 9] = [
    "qwen3-5-moe",
    "nemotron-h-latent",
    "granite4-hybrid-moe",
    "lfm2-moe",
    "gemma4-shared-kv",
    "gemma4-moe",
    "qwen4-exp",
    "gpt-oss",
    "olmo3",
];

/// Only the quantized matrices may differ from the source, so every other tensor must have kept its name and values.
#[test]
fn every_float_fixture_reloads_with_its_sensitive_tensors_unchanged() {
    for name in list_model_fixtures() {
        let path = get_fixture_path(&name);
        let source_tensors = lowbit::open_model_files(&path, None).unwrap().list_tensors(None, true).unwrap();
        if !source_tensors.iter().all(|tensor| tensor.info.format.is_float()) {
            continue;
        }

        let (directory, _) = quantize_rtn(&path, Quant::Nvfp4);
        let tensors = list_tensors(&directory);
        assert_eq!(tensors.len(), source_tensors.len(), "{name}");
        for (tensor, source) in tensors.iter().zip(&source_tensors) {
            assert_eq!((tensor.id, &tensor.shape), (source.id, &source.shape), "{name}");
            assert_eq!(tensor.info.format.is_float(), !tensor.kind.is_quantizable(), "{name}: {}", tensor.name);
            if !tensor.kind.is_quantizable() {
                assert_eq!(read_values(tensor), read_values(source), "{name}: {}", tensor.name);
            }
        }
        let token_ids = &read_expected_logits(&name, "logits").0[..4];
        load_model(directory.path(), PRECISE).compute_logits(token_ids, Phase::Prefill).unwrap();
    }
}

fn read_values(tensor: &lowbit_llm::Tensor) -> Vec<f32> {
    lowbit_formats::WeightSource::read_rows(&tensor.stored, 0..tensor.info.row_count).unwrap().dequantize()
}

#[test]
fn gptq_has_lower_kl_than_rtn_in_every_kind_of_block() {
    for name in BLOCK_FIXTURES {
        let source = correlate_embeddings(copy_with_short_context(name));
        let rtn_kl = measure_recipe_kl(&source, &make_rtn_recipe(Quant::Nf3));
        let QuantizedModel { directory, report } = quantize_model(&source, &make_gptq_recipe(Quant::Nf3));
        let gptq_kl = measure_kl(&source, &directory);
        assert!(gptq_kl < 0.8 * rtn_kl, "{name}: GPTQ {gptq_kl}, RTN {rtn_kl}");

        // Only a routed expert can be without calibration tokens.
        let tensors = list_tensors(&directory);
        for note in &report.uncalibrated {
            let tensor = tensors.iter().find(|tensor| tensor.name == note.tensor).unwrap();
            assert_eq!(tensor.kind, TensorKind::Expert, "{name}: {}", note.tensor);
        }
    }
}

#[test]
fn budget_is_met_with_lower_kl_than_uniform_rtn_in_every_kind_of_block() {
    for name in BLOCK_FIXTURES {
        let source = correlate_embeddings(copy_with_short_context(name));
        let rtn = quantize_model(&source, &make_rtn_recipe(Quant::Nvfp4));
        let bits = rtn.report.summary.bits_per_weight() + 1.0;
        let QuantizedModel { directory, report } = quantize_model(&source, &make_budget_recipe(Budget::Bits(bits)));
        let actual_bits = report.summary.bits_per_weight();
        assert!((bits - 0.5..=bits).contains(&actual_bits), "{name}: {actual_bits} of {bits} bits");

        let rtn_kl = measure_kl(&source, &rtn.directory);
        let budget_kl = measure_kl(&source, &directory);
        assert!(budget_kl < 0.8 * rtn_kl, "{name}: budget {budget_kl}, RTN {rtn_kl}");
    }
}

/// The checkpoint must also hold the inputs of the layers whose KV cache later layers read.
#[test]
fn job_cancelled_after_a_kv_source_layer_resumes_to_identical_bytes() {
    let source = copy_with_short_context("gemma4-shared-kv");
    let recipe = make_budget_recipe(Budget::Bits(8.0));
    let expected_files = read_directory_files(quantize_model(&source, &recipe).directory.path());

    let parent_directory = TestDirectory::empty();
    let output_directory = parent_directory.join("quantized");
    for stage in [Stage::EstimatingSensitivity, Stage::Quantizing] {
        cancel_during_stage(&source, &output_directory, &recipe, stage);
    }
    quantize_with_callback(&source, &output_directory, &recipe, Default::default()).unwrap();
    assert!(read_directory_files(&output_directory) == expected_files);
}
