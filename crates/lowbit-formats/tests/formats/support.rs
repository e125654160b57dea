//! Helpers that generate, store and compare test matrices.

use std::path::{Path, PathBuf};

use lowbit_formats::checkpoint::{CheckpointEntry, CheckpointWriter, WEIGHTS_FILE};
use lowbit_formats::format::nvfp4;
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, Result, WeightSource};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Column counts near the block sizes, and column counts of real models.
pub const COLUMN_COUNTS: [usize; 6] = [1, 15, 17, 172, 576, 2688];

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// Generates approximately normal weights in `-scale..scale`. About one in 200 is an outlier, 20 times as large.
pub fn generate_weights(seed: u64, weight_count: usize, scale: f32) -> Vec<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut sample_weight = || {
        let sample: f32 = (0..4).map(|_| rng.random_range(-0.25..0.25)).sum();
        sample * if rng.random_ratio(1, 200) { 20.0 * scale } else { scale }
    };
    (0..weight_count).map(|_| sample_weight()).collect()
}

/// An implementation that is independent of the library's.
pub fn compute_absmax(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |absmax, value| value.abs().max(absmax))
}

pub fn compute_squared_error(left: &[f32], right: &[f32]) -> f64 {
    assert_eq!(left.len(), right.len());
    left.iter().zip(right).map(|(&left, &right)| (f64::from(left) - f64::from(right)).powi(2)).sum()
}

pub fn quantize_matrix(format: Format, column_count: usize, weights: &[f32]) -> QuantizedRows {
    let tensor_scale = if format == Format::Nvfp4 { nvfp4::compute_tensor_scale(compute_absmax(weights)) } else { 1.0 };
    let info = MatrixInfo { format, row_count: weights.len() / column_count, column_count, tensor_scale };
    QuantizedRows::quantize(info, weights)
}

pub fn read_all_rows(matrix: &dyn WeightSource) -> Result<QuantizedRows> {
    matrix.read_rows(0..matrix.info().row_count)
}

/// Writes a checkpoint whose only module is named `m`.
pub fn write_checkpoint(directory: &Path, rows: &QuantizedRows) {
    let entry = CheckpointEntry { name: "m".into(), info: rows.info, shape: None };
    let writer = CheckpointWriter::open(&directory.join(WEIGHTS_FILE), std::slice::from_ref(&entry)).unwrap();
    writer.write_matrix(&entry, rows).unwrap();
    writer.sync().unwrap();
}

#[track_caller]
pub fn assert_error_contains<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("expected an error that contains {expected:?}") };
    assert!(error.to_string().contains(expected), "{error} does not contain {expected:?}");
}
