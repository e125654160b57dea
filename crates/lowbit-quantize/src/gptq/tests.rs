//! Tests of GPTQ against RTN, the published algorithm and least squares.

use faer::{Mat, MatRef};
use lowbit_formats::format::{compute_absmax, e4m3, nf3, nvfp4};
use lowbit_formats::{Format, MatrixInfo, QuantizedRows};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Damping, ErrorCorrection, HessianFactorization, quantize_gptq};
use crate::bit_allocation::{FORMAT_RELATIVE_MSE, FormatMse};

/// Samples an approximately standard normal distribution, as a sum of 12 uniform variables.
fn sample_normal(seed: u64, count: usize) -> Vec<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| (0..12).map(|_| rng.random::<f32>()).sum::<f32>() - 6.0).collect()
}

fn quantize_weights(
    weights: &[f32],
    column_count: usize,
    format: Format,
    hessian: &HessianFactorization,
    correction: &ErrorCorrection,
) -> QuantizedRows {
    let info =
        MatrixInfo { format: Format::F32, row_count: weights.len() / column_count, column_count, tensor_scale: 1.0 };
    let tensor_scale = if format == Format::Nvfp4 { nvfp4::compute_tensor_scale(compute_absmax(weights)) } else { 1.0 };
    let source = QuantizedRows::quantize(info, weights);
    quantize_gptq(&source, MatrixInfo { format, tensor_scale, ..info }, hessian, correction).unwrap()
}

fn quantize_with_identity_hessian(weights: &[f32], column_count: usize, format: Format) -> QuantizedRows {
    let hessian = HessianFactorization::identity(column_count);
    quantize_weights(weights, column_count, format, &hessian, &ErrorCorrection::None)
}

/// Returns the squared error of `quantized`, divided by the squared norm of `weights`.
fn compute_nmse(weights: &[f32], quantized: &QuantizedRows) -> f32 {
    let errors = weights.iter().zip(quantized.dequantize()).map(|(expected, actual)| expected - actual);
    errors.map(|error| error.powi(2)).sum::<f32>() / weights.iter().map(|weight| weight * weight).sum::<f32>()
}

/// Returns the Hessian of strongly correlated inputs: a rank-8 matrix plus the identity.
fn generate_correlated_hessian(column_count: usize) -> Mat<f32> {
    let directions = MatRef::from_column_major_slice(&sample_normal(9, 8 * column_count), column_count, 8).to_owned();
    &directions * directions.transpose() + Mat::<f32>::identity(column_count, column_count)
}

fn factorize_hessian(hessian: &Mat<f32>) -> HessianFactorization {
    let damping = Damping { diagonal_fraction: 0.0, median_fraction: 1e-6 };
    HessianFactorization::new(hessian.nrows(), damping, |row, column| hessian[(row, column)]).unwrap()
}

/// Applies one step of Gaussian elimination, which zeroes column `pivot` in every row.
fn eliminate_column(matrix: &mut [Vec<f64>], pivot: usize) {
    let pivot_row = matrix[pivot].clone();
    for row in matrix {
        let multiplier = row[pivot] / pivot_row[pivot];
        row.iter_mut().zip(&pivot_row).for_each(|(value, pivot_value)| *value -= multiplier * pivot_value);
    }
}

/// Returns `-H⁻¹`, the Schur complement of `H` in the block matrix `[[H, I], [I, 0]]`.
fn compute_negated_inverse(hessian: &Mat<f32>) -> Vec<Vec<f64>> {
    let size = hessian.nrows();
    let get_entry =
        |i: usize, j: usize| if i.max(j) < size { hessian[(i, j)].into() } else { f64::from(i.abs_diff(j) == size) };
    let mut augmented = Vec::from_iter((0..2 * size).map(|i| Vec::from_iter((0..2 * size).map(|j| get_entry(i, j)))));
    (0..size).for_each(|pivot| eliminate_column(&mut augmented, pivot));
    augmented[size..].iter().map(|row| row[size..].to_vec()).collect()
}

#[test]
fn format_errors_match_the_bit_allocation_table() {
    let column_scales = sample_normal(6, 512).into_iter().map(|value| (0.35 * value).exp()).cycle();
    let weights =
        Vec::from_iter(sample_normal(0, 64 * 512).into_iter().zip(column_scales).map(|(weight, scale)| weight * scale));
    let measure_nmse = |format| compute_nmse(&weights, &quantize_with_identity_hessian(&weights, 512, format));

    let ratios =
        FORMAT_RELATIVE_MSE.map(|entry| measure_nmse(entry.format) / measure_nmse(Format::Nf3) / entry.relative_mse);
    assert!(ratios.iter().all(|ratio| (0.8..1.2).contains(ratio)), "{ratios:?}");
}

#[test]
fn identity_hessian_matches_rtn() {
    let weights = sample_normal(1, 40 * 96);
    for format in [Format::Nvfp4, Format::Nf3] {
        let gptq = quantize_with_identity_hessian(&weights, 96, format);
        let rtn = QuantizedRows::quantize(gptq.info, &weights);
        let ratio = compute_nmse(&weights, &gptq) / compute_nmse(&weights, &rtn);
        assert!((ratio - 1.0).abs() < 1e-4, "{format}: {ratio}");
    }
}

#[test]
fn unaligned_rows_are_padded_and_zero_rows_stay_zero() {
    for column_count in [1, 15, 17, 172, 576, 2688] {
        let mut weights = sample_normal(2, 19 * column_count);
        weights[..column_count].fill(0.0);
        let hessian = if column_count < 600 {
            factorize_hessian(&generate_correlated_hessian(column_count))
        } else {
            HessianFactorization::identity(column_count)
        };

        for FormatMse { format, relative_mse } in FORMAT_RELATIVE_MSE {
            let quantized = quantize_weights(&weights, column_count, format, &hessian, &ErrorCorrection::None);
            let nmse = compute_nmse(&weights, &quantized);
            assert!(nmse < 0.1 * relative_mse, "{column_count}, {format}: {nmse}");
            let first_row = &quantized.dequantize()[..column_count];
            assert!(first_row.iter().all(|&weight| weight == 0.0), "{column_count}, {format}");
        }
    }
}

/// Replays the published GPTQ update on the inverse Hessian, with the scales and permutation that lowbit chose.
#[test]
fn error_feedback_selects_the_same_levels_as_reference_gptq() {
    let column_count = 320;
    let hessian = generate_correlated_hessian(column_count);
    let factorization = factorize_hessian(&hessian);
    let weights = sample_normal(3, 3 * column_count);
    let quantized = quantize_weights(&weights, column_count, Format::Nf3, &factorization, &ErrorCorrection::None);
    let dequantized = quantized.dequantize();

    // The update uses ratios of the inverse's entries, so its sign cancels.
    let mut inverse = compute_negated_inverse(&hessian);
    let mut updated_weights = Vec::from_iter(weights.iter().map(|&weight| f64::from(weight)));
    for &column in factorization.permutation.iter().rev() {
        for (row, row_weights) in updated_weights.chunks_mut(column_count).enumerate() {
            let index = row * column_count + column;
            let target = row_weights[column];
            let compute_distance = |weight: f32| (f64::from(weight) - target).abs();
            let levels = nf3::LEVELS.map(|level| level * e4m3::decode(quantized.scales[index / 32]));
            let actual_distance = compute_distance(dequantized[index]);
            assert!(levels.iter().all(|&level| actual_distance < compute_distance(level) + 1e-3), "{row}, {column}");

            let error = (target - f64::from(dequantized[index])) / inverse[column][column];
            row_weights.iter_mut().zip(&inverse[column]).for_each(|(weight, entry)| *weight -= error * entry);
        }
        eliminate_column(&mut inverse, column);
    }
}

#[test]
fn error_correction_recovers_the_least_squares_update() {
    let row_count = 300;
    let column_count = 70;
    let hessian = generate_correlated_hessian(column_count);
    let factorization = factorize_hessian(&hessian);
    let weights = sample_normal(4, row_count * column_count);

    let noise = sample_normal(5, column_count * column_count);
    let input_map = MatRef::from_row_major_slice(&noise, column_count, column_count) * faer::Scale(0.02f32);
    let delta = MatRef::from_row_major_slice(&weights, row_count, column_count) * &input_map;
    let expected = Vec::from_iter(
        weights.iter().enumerate().map(|(index, weight)| weight + delta[(index / column_count, index % column_count)]),
    );

    let fit_update = |update: &Mat<f32>| factorization.solve_least_squares(update * &hessian);
    for correction in [ErrorCorrection::Inputs(fit_update(&input_map)), ErrorCorrection::Outputs(fit_update(&delta))] {
        let quantized = quantize_weights(&weights, column_count, Format::Int8, &factorization, &correction);
        assert!(compute_nmse(&expected, &quantized) < 1e-4);
    }
}

#[test]
fn results_are_bit_identical_for_any_thread_count() {
    let column_count = 1500;
    let hessian = generate_correlated_hessian(column_count);
    let weights = sample_normal(7, 270 * column_count);
    let run_with_threads = |thread_count| {
        rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(|| {
            let factorization = factorize_hessian(&hessian);
            let quantized =
                quantize_weights(&weights, column_count, Format::Nvfp4, &factorization, &ErrorCorrection::None);
            (quantized, factorization.ldl)
        })
    };

    let expected = run_with_threads(1);
    for thread_count in [2, 7] {
        assert!(run_with_threads(thread_count) == expected, "{thread_count} threads");
    }
}
