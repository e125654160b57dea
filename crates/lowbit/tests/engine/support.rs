//! Helpers that load models and compare logits.

use std::fmt::Display;

use lowbit::fanout::Vectors;
use lowbit::{Calibration, CpuOptions, LoadOptions, Model, Phase, Quant, Recipe, Result, WeightSummary};
use npyz::{NpyFile, Order};

use crate::fixtures::{TestDirectory, get_fixture_path, read_tensors};

/// The maximum difference between precise logits and those of transformers.
pub const TOLERANCE: f32 = 2e-4;
/// Each test uses one thread, because tests run in parallel.
pub const FAST: CpuOptions = CpuOptions { threads: Some(1), isa: None, precise: false };
pub const PRECISE: CpuOptions = CpuOptions { precise: true, ..FAST };
pub const PHASES: [Phase; 2] = [Phase::Prefill, Phase::Decode];
/// A model with MLA, indexers, and both NVFP4 and NF3 experts.
pub const HYBRID_FIXTURE: &str = "glm-moe-dsa-nf3-hybrid-synthetic";

/// Returns load options that quantize with round-to-nearest.
pub fn make_load_options(quant: Option<Quant>, cpu: CpuOptions) -> LoadOptions {
    LoadOptions { quant, cpu, calibration: Some(Calibration::None), ..LoadOptions::default() }
}

/// Quantizes the model at `path` with round-to-nearest into a temporary directory.
pub fn quantize_rtn(path: &str, quant: Quant) -> (TestDirectory, WeightSummary) {
    let output_directory = TestDirectory::empty();
    let recipe = Recipe::new(quant, Calibration::None);
    let report =
        lowbit::quantize(path, output_directory.path().as_ref(), &recipe, &make_load_options(None, FAST)).unwrap();
    (output_directory, report.summary)
}

pub fn load_model(path: &str, cpu: CpuOptions) -> Model {
    Model::load(path, &make_load_options(None, cpu)).unwrap()
}

/// Computes the precise logits of the model at `path`.
pub fn compute_precise_logits(path: &str, ids: &[u32]) -> Result<Vec<f32>> {
    Model::load(path, &make_load_options(None, PRECISE))?.compute_logits(ids, Phase::Prefill)
}

/// Reads the token IDs of the fixture `name`, and the logits stored for them under `key`.
pub fn read_expected_logits(name: &str, key: &str) -> (Vec<u32>, Vec<f32>) {
    let tensors = read_tensors(get_fixture_path(&format!("{name}/expected.safetensors")));
    let ids = tensors["input_ids"].bytes.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as u32);
    (ids.collect(), tensors[key].to_floats())
}

/// Asserts that the model at `path` produces the reference logits of the fixture `name`.
#[track_caller]
pub fn assert_logits_match_fixture(path: &str, name: &str) {
    let (ids, reference) = read_expected_logits(name, "logits");
    let difference = compute_max_difference(&compute_precise_logits(path, &ids).unwrap(), &reference);
    assert!(difference < TOLERANCE, "{path} as {name}: {difference:e}");
}

/// Returns `count` pseudorandom token IDs from 8 to 31.
pub fn generate_token_ids(seed: u32, count: usize) -> Vec<u32> {
    let states = std::iter::successors(Some(seed), |state| Some(state.wrapping_mul(1_664_525).wrapping_add(12_345)));
    states.skip(3).take(count).map(|state| 8 + (state >> 16) % 24).collect()
}

/// Returns the maximum absolute difference, or NaN if any difference is NaN.
pub fn compute_max_difference(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs()).max_by(f32::total_cmp).unwrap()
}

/// Converts one row of logits to log-probabilities.
pub fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - log_total).collect()
}

/// Returns the mean over tokens of KL(reference ‖ logits).
pub fn compute_mean_kl(reference: &[f32], logits: &[f32], vocab_size: usize) -> f64 {
    assert_eq!(reference.len(), logits.len());
    let reference_logprobs = reference.chunks(vocab_size).flat_map(log_softmax);
    let logprobs = logits.chunks(vocab_size).flat_map(log_softmax);
    reference_logprobs.zip(logprobs).map(|(expected, actual)| expected.exp() * (expected - actual)).sum::<f64>()
        / (logits.len() / vocab_size) as f64
}

#[track_caller]
pub fn assert_same_bits(actual: &[f32], expected: &[f32], case: impl Display) {
    let is_same = actual.iter().map(|actual| actual.to_bits()).eq(expected.iter().map(|expected| expected.to_bits()));
    assert!(is_same, "{case}: the values differ by {:e}", compute_max_difference(actual, expected));
}

#[track_caller]
pub fn assert_error_contains<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("expected an error containing: {expected}") };
    assert!(error.to_string().contains(expected), "{error}\ndoes not contain: {expected}");
}

/// Reads the rows of a float32 `.npy` file.
pub fn read_vectors(path: &str) -> Vectors {
    let file = NpyFile::new(std::fs::File::open(path).unwrap()).unwrap();
    let dimension = *file.shape().last().unwrap() as usize;
    assert_eq!(file.order(), Order::C);
    Vectors::new(file.into_vec().unwrap(), dimension).unwrap()
}

/// Parses the vertex data of a binary PLY file with 1,536 Gaussians.
pub fn parse_ply_floats(file: &[u8]) -> Vec<f32> {
    const GAUSSIAN_COUNT: usize = 1536;
    const GAUSSIAN_BYTES: usize = 68;
    file[file.len() - GAUSSIAN_COUNT * GAUSSIAN_BYTES..]
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| f32::from_le_bytes(bytes))
        .collect()
}
