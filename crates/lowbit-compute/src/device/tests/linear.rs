//! Tests of [`Device::apply_linear`].

use super::*;

const Q1_0: Format = Format::BlockQuant(BlockQuantType::Q1_0);
const Q2_0: Format = Format::BlockQuant(BlockQuantType::Q2_0);
const TERNARY: Format = Format::BlockQuant(BlockQuantType::Ternary);

/// Multiplies `input`, whose first `prefill_row_count` rows are prefill rows, by the fused `weights`.
pub fn run_linear(
    device: &TestDevice,
    weights: &[&QuantizedRows],
    input: &[f32],
    prefill_row_count: usize,
) -> Vec<f32> {
    let input = upload_buffer(device, input, weights[0].info.column_count);
    let matrix = load_projections(device, weights);
    let mut output = Buffer::default();
    device.apply_linear(&Linear { prefill_row_count, ..Linear::new(&matrix) }, &input, &mut output);
    download_buffer(device, &output)
}

/// Returns whether random codes give weights with a mean near zero in each block. A non-zero mean concentrates in one
/// Hadamard coefficient and so enlarges the int8 step, which only [`Int8ErrorModel`] accounts for.
fn has_zero_mean_blocks(format: Format) -> bool {
    match format {
        Format::BlockQuant(quant_type) => {
            quant_type.spec().scale_type != ScaleType::F16WithOffset && quant_type.spec().bits != 2
        }
        _ => true,
    }
}

/// The statistics of one weight row or activation row that determine the error of an int8 dot product.
///
/// Rounding a block to int8 adds uniform noise of variance `(absmax / 127)^2 / 12` to each value. Its contribution to
/// the variance of a dot product is that times the squared norm of the other operand's block.
struct Int8ErrorModel {
    /// Decode quantizes only the activations, in blocks of 16.
    decode_blocks: Vec<BlockStatistics>,
    /// Prefill quantizes both operands in blocks of 512, after a Hadamard rotation.
    prefill_blocks: Vec<BlockStatistics>,
}

struct BlockStatistics {
    noise_variance: f64,
    squared_norm: f64,
}

impl Int8ErrorModel {
    fn new(row: &[f32]) -> Self {
        let compute_statistics = |block: &[f32]| {
            let absmax = block.iter().fold(0f32, |absmax, value| absmax.max(value.abs()));
            let noise_variance = (f64::from(absmax) / 127.0).powi(2) / 12.0;
            BlockStatistics { noise_variance, squared_norm: compute_dot(block, block) }
        };
        Self {
            decode_blocks: row.chunks(16).map(compute_statistics).collect(),
            prefill_blocks: apply_hadamard_rotation(row).chunks(512).map(compute_statistics).collect(),
        }
    }

    /// Returns the error variance of the dot product of two rows, in whichever phase has the larger one.
    fn compute_variance(weights: &Self, input: &Self) -> f64 {
        let propagate = |quantized: &[BlockStatistics], other: &[BlockStatistics]| -> f64 {
            quantized.iter().zip(other).map(|(quantized, other)| quantized.noise_variance * other.squared_norm).sum()
        };
        let decode_variance = propagate(&input.decode_blocks, &weights.decode_blocks);
        let prefill_variance = propagate(&input.prefill_blocks, &weights.prefill_blocks)
            + propagate(&weights.prefill_blocks, &input.prefill_blocks);
        decode_variance.max(prefill_variance)
    }
}

/// Zero-pads `row` to a multiple of 64, and applies the orthonormal 32-point Hadamard transform of the CPU's prefill
/// kernel.
fn apply_hadamard_rotation(row: &[f32]) -> Vec<f32> {
    let mut values = row.to_vec();
    values.resize(row.len().next_multiple_of(64), 0.0);
    for distance in [1, 4, 8, 16, 32] {
        for index in (0..values.len()).filter(|index| index & distance == 0) {
            let low = values[index];
            let high = values[index + distance];
            values[index] = (low + high) * std::f32::consts::FRAC_1_SQRT_2;
            values[index + distance] = (low - high) * std::f32::consts::FRAC_1_SQRT_2;
        }
    }
    values
}

/// Checks every output against the scalar reference.
#[track_caller]
pub fn assert_linear_matches_reference(
    device: &TestDevice,
    weights: &QuantizedRows,
    input: &[f32],
    prefill_row_count: usize,
) {
    /// A normal variable exceeds this with probability 2e-9, and the tests check fewer than a million outputs.
    const MAX_STANDARD_DEVIATIONS: f64 = 6.0;
    let MatrixInfo { format, row_count, column_count, .. } = weights.info;
    let actual = run_linear(device, &[weights], input, prefill_row_count);
    let expected = compute_reference_matmul(weights, input);

    // The padding weights count too, because they contribute to the absmax of a prefill block.
    let padded_column_count = column_count.next_multiple_of(format.block_layout().weight_count);
    let padded_info = MatrixInfo { column_count: padded_column_count, ..weights.info };
    let padded_weights = QuantizedRows { info: padded_info, ..weights.clone() }.dequantize();
    let weight_rows = Vec::from_iter(padded_weights.chunks(padded_column_count));
    let weight_models = Vec::from_iter(weight_rows.iter().map(|row| Int8ErrorModel::new(row)));

    for (token, input_row) in input.chunks(column_count).enumerate() {
        let input_model = Int8ErrorModel::new(input_row);
        for (row, weight_row) in weight_rows.iter().enumerate() {
            // The expected magnitude of the dot product of two independent vectors with these norms.
            let squared_norms = compute_dot(weight_row, weight_row) * compute_dot(input_row, input_row);
            let magnitude = (squared_norms / padded_column_count as f64).sqrt();
            let variance = Int8ErrorModel::compute_variance(&weight_models[row], &input_model);
            let int8_tolerance = MAX_STANDARD_DEVIATIONS * variance.sqrt();
            let tolerance = if is_matmul_exact(device, format) {
                3e-5 * magnitude
            } else if has_zero_mean_blocks(format) {
                0.06 * magnitude
            } else {
                int8_tolerance
            };

            let actual = actual[token * row_count + row];
            let expected = expected[token * row_count + row];
            assert!(
                f64::from((actual - expected).abs()) <= tolerance,
                "{} {format} [{row_count}, {column_count}], {prefill_row_count} prefill rows: \
                 output [{token}, {row}] is {actual}, expected {expected} within {tolerance}",
                device.isa()
            );
        }
    }
}

#[test]
fn matmul_matches_reference_for_every_format_and_shape() {
    let rng = &mut create_seeded_rng();
    for device in create_devices(true, 3).chain(create_devices(false, 3)) {
        for format in Format::all() {
            // Long and short rows alternate, so that scratch memory holds stale data.
            for column_count in [2688, 1, 4200, 2, 576, 15, 172, 48, 513, 17] {
                let row_count = rng.random_range(1..=8000 / column_count.max(60) + 16);
                let token_count = rng.random_range(1..20);
                let weights = generate_matrix(rng, format, row_count, column_count);
                let input = generate_values(rng, token_count * column_count);
                assert_linear_matches_reference(&device, &weights, &input, rng.random_range(0..=token_count));
            }
        }
    }
}

#[test]
fn outlier_channels_keep_int8_accuracy() {
    const COLUMN_COUNT: usize = 1024;
    const TOKEN_COUNT: usize = 8;
    /// The RMS of 512 errors has a relative standard deviation of `1 / sqrt(2 * 512)`. This allows six of those.
    const SAMPLING_MARGIN: f64 = 1.0 + 6.0 / 32.0;
    let rng = &mut create_seeded_rng();
    for device in create_devices(false, 2) {
        for format in Format::all().filter(|format| !format.is_float()) {
            let weights = generate_matrix(rng, format, 64, COLUMN_COUNT);
            let mut input = generate_values(rng, TOKEN_COUNT * COLUMN_COUNT);
            input.iter_mut().step_by(256).for_each(|value| *value *= 20.0);
            let expected = compute_reference_matmul(&weights, &input);

            let weight_models = Vec::from_iter(weights.dequantize().chunks(COLUMN_COUNT).map(Int8ErrorModel::new));
            let mut variance = 0.0;
            for input_model in input.chunks(COLUMN_COUNT).map(Int8ErrorModel::new) {
                variance +=
                    weight_models.iter().map(|row| Int8ErrorModel::compute_variance(row, &input_model)).sum::<f64>();
            }
            let int8_tolerance = SAMPLING_MARGIN * (variance / compute_dot(&expected, &expected)).sqrt();
            let tolerance = if has_zero_mean_blocks(format) { 0.018 } else { int8_tolerance };

            for prefill_row_count in [0, TOKEN_COUNT] {
                let actual = run_linear(&device, &[&weights], &input, prefill_row_count);
                let error = compute_relative_error(&actual, &expected);
                assert!(
                    error < tolerance,
                    "{} {format}, {prefill_row_count} prefill rows: {error} >= {tolerance}",
                    device.isa()
                );
            }
        }
    }
}

#[test]
fn every_e4m3_scale_and_code_is_dequantized_correctly() {
    const COLUMN_COUNT: usize = 32;
    /// The E4M3 encoding of 1.
    const UNIT_SCALE_BYTE: usize = 0x38;
    let identity =
        Vec::from_iter((0..COLUMN_COUNT.pow(2)).map(|index| f32::from(index / COLUMN_COUNT == index % COLUMN_COUNT)));
    let row_count = usize::from(e4m3::MAX_BYTE) + 1;
    // Each row holds all codes in ascending order, and its scale byte is its row index.
    let nvfp4_codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE].repeat(2);
    let nf3_codes = [0x88, 0xC6, 0xFA].repeat(4);

    for (format, codes) in [(Format::Nvfp4, nvfp4_codes), (Format::Nf3, nf3_codes)] {
        let info = MatrixInfo { format, row_count, column_count: COLUMN_COUNT, tensor_scale: 1.0 };
        let scales = (0..=e4m3::MAX_BYTE).flat_map(|byte| vec![byte; info.blocks_per_row()]).collect();
        let weights = QuantizedRows { info, codes: codes.repeat(row_count), scales };
        let expected = compute_reference_matmul(&weights, &identity);
        let max_level = weights.dequantize()[COLUMN_COUNT * UNIT_SCALE_BYTE + 7];

        for device in create_all_devices(1) {
            for (prefill_row_count, relative_tolerance) in [(0, DECODE_WEIGHT_ERROR), (COLUMN_COUNT, 0.01)] {
                let actual = run_linear(&device, &[&weights], &identity, prefill_row_count);
                for (index, (&actual, &expected)) in actual.iter().zip(&expected).enumerate() {
                    let scale = e4m3::decode((index % row_count) as u8);
                    let tolerance = if device.is_precise() { 0.0 } else { relative_tolerance * max_level * scale };
                    assert_near(&[actual], &[expected], tolerance, (device.isa(), format, index));
                }
            }
        }
    }
}

#[test]
fn extreme_weights_and_inputs_do_not_overflow() {
    const COLUMN_COUNT: usize = 512;
    let create_row = |format, code, scale: &[u8], tensor_scale| {
        let info = MatrixInfo { format, row_count: 1, column_count: COLUMN_COUNT, tensor_scale };
        QuantizedRows { info, codes: vec![code; info.row_code_bytes()], scales: scale.repeat(info.blocks_per_row()) }
    };
    let matrices = [
        create_row(Format::Nvfp4, 0x77, &[0x7E], 1.0 / 2688.0),
        create_row(Format::Nvfp4, 0xFF, &[0x7E], 1.0),
        create_row(Format::Nf3, 0xFF, &[0x7E], 1.0),
        create_row(Format::Nf3, 0x00, &[0x01], 1.0),
        create_row(Q1_0, 0xFF, &[0xFF, 0x7B], 1.0),
        create_row(TERNARY, 0xFF, &[0x01, 0x80], 1.0),
        create_row(Format::BlockQuant(BlockQuantType::Mxfp4), 0x77, &[60, 60], 1.0),
        create_row(
            Format::BlockQuant(BlockQuantType::Q4_1),
            0xFF,
            &[0x00, 0x3C, 0x00, 0x3C, 0x00, 0x70, 0x00, 0x70],
            1.0,
        ),
        create_row(
            Format::BlockQuant(BlockQuantType::Q6K),
            0x00,
            &[[0xFF, 0x7B].as_slice(), &[0x80; 16]].concat(),
            1.0,
        ),
        create_row(Format::Int8, 0x80, &[0xFF, 0x7B], 1.0),
        create_row(Format::Int8, 0x7F, &[0x01, 0x00], 1.0),
    ];
    let mut outlier_row = [0.0; COLUMN_COUNT];
    outlier_row[5] = 1e6;
    let input = [[1.0; COLUMN_COUNT], [-3000.0; COLUMN_COUNT], [1e-12; COLUMN_COUNT], [0.0; COLUMN_COUNT], outlier_row];

    for device in create_all_devices(1) {
        for weights in &matrices {
            for prefill_row_count in [0, input.len()] {
                let actual = run_linear(&device, &[weights], input.as_flattened(), prefill_row_count);
                for (actual, expected) in
                    actual.into_iter().zip(compute_reference_matmul(weights, input.as_flattened()))
                {
                    assert_near(
                        &[actual],
                        &[expected],
                        0.01 * expected.abs(),
                        (device.isa(), weights.info, prefill_row_count),
                    );
                }
            }
        }
    }
}

#[test]
fn non_finite_input_propagates_to_its_own_row_only() {
    let rng = &mut create_seeded_rng();
    for device in create_devices(false, 1) {
        for format in Format::all() {
            for (non_finite, prefill_row_count) in
                [(f32::NAN, 0), (f32::NAN, 2), (f32::INFINITY, 0), (f32::INFINITY, 2)]
            {
                let weights = generate_matrix(rng, format, 16, 100);
                let mut input = generate_values(rng, 200);
                input[70] = non_finite;
                let is_finite =
                    run_linear(&device, &[&weights], &input, prefill_row_count).into_iter().map(f32::is_finite);
                assert_eq!(Vec::from_iter(is_finite), [[false; 16], [true; 16]].concat(), "{} {format}", device.isa());
            }
        }
    }
}

#[test]
fn fused_projections_match_separate_projections_bitwise() {
    const COLUMN_COUNT: usize = 96;
    const ROW_COUNTS: [usize; 3] = [72, 24, 40];
    let rng = &mut create_seeded_rng();
    for device in create_devices(true, 2).chain(create_devices(false, 2)) {
        for formats in [[Format::Nvfp4; 3], [Format::Nf3, Format::Bf16, Format::Int8], [Q1_0, TERNARY, Q2_0]] {
            let weights = [0, 1, 2].map(|index| generate_matrix(rng, formats[index], ROW_COUNTS[index], COLUMN_COUNT));
            for (token_count, prefill_row_count) in
                [(1, 0), (1, 1), (2, 0), (2, 2), (2, 1), (50, 0), (50, 50), (50, 33)]
            {
                let input = generate_values(rng, token_count * COLUMN_COUNT);
                let separate =
                    weights.each_ref().map(|weights| run_linear(&device, &[weights], &input, prefill_row_count));
                let mut expected = Vec::new();
                for token in 0..token_count {
                    for (output, row_count) in separate.iter().zip(ROW_COUNTS) {
                        expected.extend_from_slice(&output[token * row_count..][..row_count]);
                    }
                }

                let fused = run_linear(&device, &weights.each_ref(), &input, prefill_row_count);
                assert_eq!(
                    to_bit_patterns(&fused),
                    to_bit_patterns(&expected),
                    "{}, {token_count} tokens",
                    device.isa()
                );
            }
        }
    }
}

#[test]
fn matmul_is_invariant_to_batch_and_thread_count() {
    for (unbatched_device, batched_device) in create_devices(false, 1).zip(create_devices(false, 5)) {
        assert_batch_invariant(&unbatched_device, &batched_device);
    }
}

/// Checks that rows which `unbatched_device` multiplies one at a time are bitwise equal to the same rows of one batch
/// on `batched_device`.
pub fn assert_batch_invariant(unbatched_device: &TestDevice, batched_device: &TestDevice) {
    const OUTPUT_SIZE: usize = 110;
    const INPUT_SIZE: usize = 130;
    const PREFILL_ROW_COUNT: usize = 520;
    let rng = &mut create_seeded_rng();
    for format in [Format::F16, Format::Int8, Format::Nf3, Format::Nvfp4, Q1_0, TERNARY] {
        let weights = generate_matrix(rng, format, OUTPUT_SIZE, INPUT_SIZE);
        let input = generate_values(rng, 540 * INPUT_SIZE);
        let batched = run_linear(batched_device, &[&weights], &input, PREFILL_ROW_COUNT);
        for row in [0, 259, 519, 520, 539] {
            let input_row = &input[row * INPUT_SIZE..][..INPUT_SIZE];
            let actual = run_linear(unbatched_device, &[&weights], input_row, usize::from(row < PREFILL_ROW_COUNT));
            let expected = &batched[row * OUTPUT_SIZE..][..OUTPUT_SIZE];
            assert_eq!(
                to_bit_patterns(&actual),
                to_bit_patterns(expected),
                "{} {format}, row {row}",
                batched_device.isa()
            );
        }
    }
}

#[test]
fn norm_bias_gate_and_residual_match_reference() {
    assert_fused_steps_match_reference(Format::Nvfp4, Format::Nvfp4);
    assert_fused_steps_match_reference(Format::Nvfp4, Format::Nf3);
}

fn assert_fused_steps_match_reference(gate_format: Format, up_format: Format) {
    const OUTPUT_SIZE: usize = 43;
    const INPUT_SIZE: usize = 150;
    const EPSILON: f32 = 0.1;
    const OUTPUT_SCALE: f32 = 0.5;
    let rng = &mut create_seeded_rng();
    let input = generate_values(rng, 3 * INPUT_SIZE);
    let norm_weight = generate_values(rng, INPUT_SIZE);
    let gate_weights = generate_matrix(rng, gate_format, OUTPUT_SIZE, INPUT_SIZE);
    let gate_bias = generate_values(rng, OUTPUT_SIZE);
    let up_weights = generate_matrix(rng, up_format, OUTPUT_SIZE, INPUT_SIZE);
    let up_bias = generate_values(rng, OUTPUT_SIZE);

    let normalized =
        Vec::from_iter(input.chunks(INPUT_SIZE).flat_map(|row| compute_rms_norm(row, &norm_weight, EPSILON)));
    let project = |weights, bias: &[f32]| {
        let products = compute_reference_matmul(weights, &normalized);
        Vec::from_iter(products.iter().zip(bias.iter().cycle()).map(|(product, bias)| product + bias))
    };
    let gate = project(&gate_weights, &gate_bias);
    let up = project(&up_weights, &up_bias);
    let gated = Vec::from_iter(gate.iter().zip(up).map(|(gate, up)| OUTPUT_SCALE * gate / (1.0 + (-gate).exp()) * up));
    let accumulated = Vec::from_iter(gated.iter().zip(&gate).map(|(gated, gate)| gated + OUTPUT_SCALE * gate));
    let absmax = gated.iter().fold(0f32, |absmax, value| absmax.max(value.abs()));

    let gate_projection = Projection { bias: Some(&gate_bias), ..Projection::new(&gate_weights) };
    let up_projection = Projection { bias: Some(&up_bias), ..Projection::new(&up_weights) };
    for device in create_all_devices(2) {
        let tolerance = if device.is_precise() { 1e-3 } else { 0.05 * absmax };
        let norm = RmsNorm { weight: upload_buffer(&device, &norm_weight, INPUT_SIZE), epsilon: EPSILON };
        let input = upload_buffer(&device, &input, INPUT_SIZE);
        let mut output = Buffer::default();
        let mut run_layer = |projections: &[Projection], epilogue| {
            let matrix = &device.load_matrix(projections, AllocationKind::Arena).unwrap();
            let layer =
                Linear { norm: Some(&norm), matrix, epilogue, prefill_row_count: 1, output_scale: OUTPUT_SCALE };
            device.apply_linear(&layer, &input, &mut output);
            download_buffer(&device, &output)
        };
        let actual = run_layer(&[gate_projection, up_projection], Epilogue::Gate(Activation::Silu));
        assert_near(&actual, &gated, tolerance, device.isa());
        assert_near(
            &run_layer(&[gate_projection], Epilogue::Add { channel_scales: None }),
            &accumulated,
            tolerance,
            device.isa(),
        );
    }
}
