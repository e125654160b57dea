//! Compares logits with those that transformers computed from the same files.

use lowbit::{CpuOptions, Isa, Phase};
use serde_json::json;

use crate::fixtures::{TestDirectory, get_fixture_path, list_model_fixtures};
use crate::support::{
    FAST, HYBRID_FIXTURE, PHASES, PRECISE, TOLERANCE, compute_max_difference, compute_mean_kl, compute_precise_logits,
    load_model, read_expected_logits,
};

/// The maximum mean KL divergence that activation quantization may cause.
const MAX_FAST_KL: f64 = 0.004;
/// In these random models some experts or positions are nearly tied, so activation quantization changes the selection.
const NEAR_TIE_FIXTURES: [&str; 3] = [HYBRID_FIXTURE, "glm-moe-dsa-modelopt-nvfp4", "qwen3-moe-modelopt-mixed"];

/// Returns a description and the logits for each phase and instruction set.
fn compute_all_cases(path: &str, cpu: CpuOptions, token_ids: &[u32]) -> impl Iterator<Item = (String, Vec<f32>)> {
    Isa::list_available().flat_map(move |isa| {
        let model = load_model(path, CpuOptions { isa: Some(isa), ..cpu });
        PHASES.map(|phase| (format!("{isa}, {phase:?}"), model.compute_logits(token_ids, phase).unwrap()))
    })
}

#[track_caller]
fn assert_fast_kl_below(max_kl: f64, name: &str, path: &str, token_ids: &[u32], reference: &[f32]) {
    for (case, logits) in compute_all_cases(path, FAST, token_ids) {
        let kl = compute_mean_kl(reference, &logits, reference.len() / token_ids.len());
        assert!(kl < max_kl, "{name}, {case}: {kl}");
    }
}

/// Copies a fixture with a config that selects every expert and every position.
fn copy_without_selection(name: &str) -> TestDirectory {
    TestDirectory::from_fixture(name).with_config(json!({ "num_experts_per_tok": 8, "index_topk": 512 }))
}

#[track_caller]
fn assert_fast_kl_from_precise_below(max_kl: f64, name: &str, directory: &TestDirectory) {
    let (token_ids, _) = read_expected_logits(name, "logits");
    let reference = compute_precise_logits(directory.path(), &token_ids).unwrap();
    assert_fast_kl_below(max_kl, name, directory.path(), &token_ids, &reference);
}

#[test]
fn precise_logits_match_transformers() {
    for name in list_model_fixtures() {
        let (token_ids, reference) = read_expected_logits(&name, "logits");
        for (case, logits) in compute_all_cases(&get_fixture_path(&name), PRECISE, &token_ids) {
            let difference = compute_max_difference(&logits, &reference);
            assert!(difference < TOLERANCE, "{name}, {case}: {difference:e}");
        }
    }
}

#[test]
fn fast_logits_are_close_to_transformers() {
    for name in list_model_fixtures().iter().filter(|name| !NEAR_TIE_FIXTURES.contains(&name.as_str())) {
        let (token_ids, reference) = read_expected_logits(name, "logits");
        assert_fast_kl_below(MAX_FAST_KL, name, &get_fixture_path(name), &token_ids, &reference);
    }
}

#[test]
fn fast_logits_are_close_to_precise_logits_without_top_k_selection() {
    for name in NEAR_TIE_FIXTURES.into_iter().filter(|&name| name != HYBRID_FIXTURE) {
        assert_fast_kl_from_precise_below(MAX_FAST_KL, name, &copy_without_selection(name));
    }
}

/// `MAX_FAST_KL` is the bound for two layers in which every matrix is quantized, and the hybrid fixture has four. Each
/// quantized matmul adds independent noise to the residual stream, and KL divergence is proportional to the variance of
/// that noise to second order, so the bound is linear in the layer count.
#[test]
fn fast_kl_of_the_hybrid_fixture_is_bounded_per_layer() {
    const MAX_KL_PER_LAYER: f64 = MAX_FAST_KL / 2.0;
    const STORED_LAYER_COUNT: usize = 4;
    for layer_count in [2, STORED_LAYER_COUNT] {
        let directory = copy_without_selection(HYBRID_FIXTURE);
        let config = directory.read_config();
        // Multi-token prediction layers are stored but not run.
        let mut overrides =
            json!({ "num_hidden_layers": layer_count, "num_nextn_predict_layers": STORED_LAYER_COUNT - layer_count });
        for key in ["layer_types", "mlp_layer_types", "indexer_types"] {
            overrides[key] = config[key].as_array().unwrap()[..layer_count].into();
        }
        let max_kl = MAX_KL_PER_LAYER * layer_count as f64;
        assert_fast_kl_from_precise_below(max_kl, HYBRID_FIXTURE, &directory.with_config(overrides));
    }
}

#[test]
fn fused_projections_keep_their_own_tensor_scales() {
    let name = "qwen3-modelopt-nvfp4-unshared";
    let (token_ids, shared_scale_logits) = read_expected_logits(name, "logits_wrong_max_scale");
    for (cpu, phase) in [(PRECISE, Phase::Prefill), (FAST, Phase::Prefill), (FAST, Phase::Decode)] {
        let logits = load_model(&get_fixture_path(name), cpu).compute_logits(&token_ids, phase).unwrap();
        assert!(compute_mean_kl(&logits, &shared_scale_logits, 256) > 1.0, "{cpu:?}, {phase:?}");
    }
}
