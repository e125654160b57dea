//! Accuracy and edge cases of the round-to-nearest quantizers, on seeded random weights.

use lowbit_formats::Format;
use lowbit_formats::format::{e4m3, nf3, nvfp4};

use crate::support::{COLUMN_COUNTS, compute_absmax, compute_squared_error, generate_weights, quantize_matrix};

const ROW_COUNT: usize = 8;

/// Splits a matrix into the blocks of `format`, without padding.
fn split_blocks(format: Format, column_count: usize, weights: &[f32]) -> impl Iterator<Item = &[f32]> {
    weights.chunks(column_count).flat_map(move |row| row.chunks(format.block_layout().weight_count))
}

fn round_to_levels(block: &[f32], levels: &[f32], scale: f32) -> Vec<f32> {
    let find_nearest = |weight: &f32| {
        let values = levels.iter().map(|level| level * scale);
        values.min_by(|left, right| (left - weight).abs().total_cmp(&(right - weight).abs())).unwrap()
    };
    block.iter().map(find_nearest).collect()
}

/// Returns every combination of a column count and one of `scales`.
fn list_cases(scales: [f32; 3]) -> impl Iterator<Item = (usize, f32)> {
    COLUMN_COUNTS.into_iter().flat_map(move |column_count| scales.map(|scale| (column_count, scale)))
}

#[test]
fn error_is_bounded_relative_to_block_absmax() {
    // The absolute tolerance accounts for the step size of a subnormal weight or scale.
    for (format, relative_tolerance, absolute_tolerance) in [
        (Format::F32, 0.0, 0.0),
        (Format::F16, 1.0 / 2048.0, 3e-8),
        (Format::Bf16, 1.0 / 256.0, 0.0),
        (Format::Int8, 1.0 / 253.0, 4e-6),
        (Format::Nvfp4, 0.25, 0.0),
        (Format::Nf3, 0.4, 1e-3),
    ] {
        for (column_count, scale) in list_cases([1e-4, 0.05, 20.0]) {
            let weights = generate_weights(column_count as u64, ROW_COUNT * column_count, scale);
            let dequantized = quantize_matrix(format, column_count, &weights).dequantize();
            assert_eq!(dequantized.len(), weights.len());

            let dequantized_blocks = split_blocks(format, column_count, &dequantized);
            for (expected, actual) in split_blocks(format, column_count, &weights).zip(dequantized_blocks) {
                let tolerance = relative_tolerance * compute_absmax(expected) + absolute_tolerance;
                let is_close =
                    expected.iter().zip(actual).all(|(expected, actual)| (expected - actual).abs() <= tolerance);
                assert!(is_close, "{format}, {column_count} columns: {expected:?} became {actual:?}");
            }
        }
    }
}

#[test]
fn scale_search_has_no_more_error_than_absmax_scaling_per_block_and_less_in_total() {
    for (format, levels) in [(Format::Nvfp4, &nvfp4::LEVELS[..]), (Format::Nf3, &nf3::LEVELS)] {
        let mut total_search_error = 0.0;
        let mut total_absmax_error = 0.0;
        for (column_count, scale) in list_cases([0.003, 0.05, 20.0]) {
            let weights = generate_weights(column_count as u64, ROW_COUNT * column_count, scale);
            let rows = quantize_matrix(format, column_count, &weights);
            let dequantized = rows.dequantize();
            let tensor_scale = rows.info.tensor_scale;

            let dequantized_blocks = split_blocks(format, column_count, &dequantized);
            for (block, actual) in split_blocks(format, column_count, &weights).zip(dequantized_blocks) {
                let scale_byte = e4m3::encode(compute_absmax(block) / (compute_absmax(levels) * tensor_scale));
                let baseline = round_to_levels(block, levels, e4m3::decode(scale_byte) * tensor_scale);
                let absmax_error = compute_squared_error(block, &baseline);
                let search_error = compute_squared_error(block, actual);
                assert!(search_error <= absmax_error * 1.0001, "{format}: {block:?} became {actual:?}");
                total_search_error += search_error;
                total_absmax_error += absmax_error;
            }
        }
        assert!(
            total_search_error < 0.95 * total_absmax_error,
            "{format}: {total_search_error} vs {total_absmax_error}"
        );
    }
}

#[test]
fn zero_row_dequantizes_to_zero() {
    for format in Format::RTN_FORMATS {
        for other_row in [vec![], generate_weights(0, 40, 1.0)] {
            let dequantized = quantize_matrix(format, 40, &[vec![0.0; 40], other_row].concat()).dequantize();
            assert_eq!(dequantized[..40], [0.0; 40], "{format}");
        }
    }
}

#[test]
fn nvfp4_codes_are_invariant_to_power_of_two_scaling() {
    let weights = generate_weights(0, 1024, 1.0);
    let expected = quantize_matrix(Format::Nvfp4, 64, &weights);
    for scale in [2f32.powi(-90), 2f32.powi(110)] {
        let actual = quantize_matrix(Format::Nvfp4, 64, &Vec::from_iter(weights.iter().map(|weight| weight * scale)));
        assert_eq!(actual.codes, expected.codes, "{scale:e}");
        assert_eq!(actual.scales, expected.scales, "{scale:e}");
    }
}

#[test]
fn block_scales_saturate_instead_of_becoming_nan() {
    for weight in [448.0, 500.0, 1e9] {
        let mut scales = [0];
        nvfp4::quantize(&[6.0 * weight; 16], 1.0, &mut [0; 8], &mut scales);
        assert_eq!(scales, [0x7E], "{weight}");
        assert_eq!(quantize_matrix(Format::Nf3, 32, &[weight; 32]).scales, [0x7E], "{weight}");
    }
}
