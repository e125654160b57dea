//! Tests of [`EncoderOps`] and [`BinaryOps`].

use super::*;

#[track_caller]
fn assert_buffer_near(device: &TestDevice, buffer: &Buffer, expected: &[f64], tolerance: f64) {
    let actual = download_buffer(device, buffer);
    assert_eq!(actual.len(), expected.len());
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - expected).abs();
        assert!(error <= tolerance, "{}: element {index} is {actual}, expected {expected}", device.isa());
    }
}

fn compute_layer_norm(row: &[f32], weight: &[f32], bias: &[f32], epsilon: f32) -> Vec<f64> {
    let mean = row.iter().map(|&value| f64::from(value)).sum::<f64>() / row.len() as f64;
    let centered = Vec::from_iter(row.iter().map(|&value| f64::from(value) - mean));
    let variance = centered.iter().map(|value| value * value).sum::<f64>() / row.len() as f64;
    let std_dev = (variance + f64::from(epsilon)).sqrt();
    (0..row.len()).map(|i| centered[i] / std_dev * f64::from(weight[i]) + f64::from(bias[i])).collect()
}

#[test]
fn dense_layer_matches_reference_with_an_outlier_input() {
    const TOKEN_COUNT: usize = 29;
    let rng = &mut create_seeded_rng();
    for (input_size, output_size) in [(1, 1), (33, 70), (400, 128)] {
        let weights = generate_values(rng, output_size * input_size);
        let biases = generate_values(rng, output_size);
        let mut input = generate_values(rng, TOKEN_COUNT * input_size);
        // A token that equals a weight row gives the largest possible integer dot product.
        input[..input_size].copy_from_slice(&weights[..input_size]);
        input[input_size] = 30.0;

        // The layer runs twice, first storing and then adding, which doubles its output.
        let mut expected = Vec::new();
        for row in input.chunks(input_size) {
            let outputs = weights.chunks(input_size).zip(&biases);
            expected.extend(outputs.map(|(weights, &bias)| 2.0 * (compute_dot(row, weights) + f64::from(bias))));
        }

        for device in create_all_devices(1) {
            let matrix = device.load_dense_matrix(&weights, &biases).unwrap();
            let mut output = Buffer::default();
            for epilogue in [Epilogue::Store, Epilogue::Add { channel_scales: None }] {
                let layer = Linear { epilogue, prefill_row_count: TOKEN_COUNT, ..Linear::new(&matrix) };
                device.apply_linear(&layer, &upload_buffer(&device, &input, input_size), &mut output);
            }
            assert_buffer_near(&device, &output, &expected, if device.is_precise() { 5e-4 } else { DENSE_LAYER_ERROR });
        }
    }
}

#[test]
fn layer_norm_matches_reference_with_a_large_mean() {
    const EPSILON: f32 = 1e-5;
    let rng = &mut create_seeded_rng();
    for (device, column_count) in create_devices(false, 1).zip([23, 64, 200, 1].into_iter().cycle()) {
        let weight = generate_values(rng, column_count);
        let bias = generate_values(rng, column_count);
        let input = Vec::from_iter(generate_values(rng, 3 * column_count).iter().map(|value| value + 100.0));
        let expected =
            Vec::from_iter(input.chunks(column_count).flat_map(|row| compute_layer_norm(row, &weight, &bias, EPSILON)));

        let mut buffer = upload_buffer(&device, &input, column_count);
        device.apply_layer_norm(&LayerNorm::new(&device, &weight, &bias, EPSILON), &mut buffer);
        assert_buffer_near(&device, &buffer, &expected, 2e-4);
    }
}

#[test]
fn gelu_matches_tabulated_normal_cdf() {
    let cdf_table =
        [(0.0, 0.5), (0.1, 0.539827837), (0.5, 0.691462461), (1.0, 0.841344746), (3.0, 0.998650102), (40.0, 1.0)];
    let input = cdf_table.map(|(x, _)| [x as f32, -x as f32]).concat();
    let expected = cdf_table.map(|(x, cdf)| [x * cdf, -x * (1.0 - cdf)]).concat();
    for device in create_devices(false, 1) {
        // With zero weights, the matmul's results are exactly its biases.
        let matrix = device.load_dense_matrix(&vec![0.0; input.len()], &input).unwrap();
        let layer = Linear { epilogue: Epilogue::Activation(Activation::Gelu), ..Linear::new(&matrix) };
        let mut buffer = Buffer::default();
        device.apply_linear(&layer, &upload_buffer(&device, &[1.0], 1), &mut buffer);
        assert_buffer_near(&device, &buffer, &expected, 5e-7);
    }
}

#[test]
fn varlen_attention_matches_reference() {
    const HEAD_COUNT: usize = 3;
    const MAX_LENGTH: usize = 53;
    const LENGTHS: [usize; 4] = [1, MAX_LENGTH, 16, 10];
    const BIAS_COLUMNS: usize = 2 * MAX_LENGTH - 1;
    let rng = &mut create_seeded_rng();
    for (head_dim, has_bias) in [(5, true), (32, false), (72, true)] {
        let hidden_size = HEAD_COUNT * head_dim;
        let bias_table = generate_values(rng, HEAD_COUNT * BIAS_COLUMNS);
        let qkv = generate_values(rng, LENGTHS.iter().sum::<usize>() * 3 * hidden_size);
        let get_query = |token: usize, head: usize| &qkv[3 * token * hidden_size + head * head_dim..][..head_dim];
        let get_key = |token: usize, head: usize| get_query(token, HEAD_COUNT + head);
        let get_value = |token: usize, head: usize| get_query(token, 2 * HEAD_COUNT + head);

        let mut expected = Vec::new();
        let mut first_token = 0;
        for length in LENGTHS {
            let tokens = first_token..first_token + length;
            for (query, head) in tokens.clone().flat_map(|query| (0..HEAD_COUNT).map(move |head| (query, head))) {
                let mut denominator = 0.0;
                let mut sums = vec![0.0; head_dim];
                for key in tokens.clone() {
                    let score = compute_dot(get_query(query, head), get_key(key, head)) / (head_dim as f64).sqrt();
                    let bias =
                        if has_bias { bias_table[head * BIAS_COLUMNS + BIAS_COLUMNS / 2 + key - query] } else { 0.0 };
                    let numerator = (score + f64::from(bias)).exp();
                    sums.iter_mut()
                        .zip(get_value(key, head))
                        .for_each(|(sum, &value)| *sum += numerator * f64::from(value));
                    denominator += numerator;
                }
                expected.extend(sums.iter().map(|sum| sum / denominator));
            }
            first_token += length;
        }

        for device in create_devices(false, 1) {
            let bias_table = upload_buffer(&device, &bias_table, BIAS_COLUMNS);
            let mut output = Buffer::default();
            let mut run_attention = |qkv: &[f32], lengths: &[usize]| {
                let qkv = upload_buffer(&device, qkv, 3 * hidden_size);
                let batch =
                    SequenceBatch::Varlen { lengths, bias: has_bias.then_some(AttentionBias::Relative(&bias_table)) };
                let layer = BidirectionalAttention::from_qkv(&qkv, HEAD_COUNT, head_dim, batch);
                device.apply_bidirectional_attention(&layer, &mut output);
            };

            // Fill the scratch memory with NaN first, which must not affect the next call.
            run_attention(&vec![f32::NAN; MAX_LENGTH * 3 * hidden_size], &[MAX_LENGTH]);
            run_attention(&qkv, &LENGTHS);
            assert_buffer_near(&device, &output, &expected, 1e-5);
        }
    }
}

#[test]
fn varlen_attention_supports_strided_views_and_is_batch_invariant() {
    const HEAD_COUNT: usize = 2;
    const KEY_DIM: usize = 20;
    const VALUE_DIM: usize = 6;
    const LENGTH: usize = 30;
    const SCALE: f32 = 0.7;
    let rng = &mut create_seeded_rng();
    let queries = generate_values(rng, LENGTH * HEAD_COUNT * KEY_DIM);
    let keys = generate_values(rng, LENGTH * HEAD_COUNT * KEY_DIM);
    // All heads share one value head.
    let values = generate_values(rng, LENGTH * VALUE_DIM);

    let mut expected = Vec::new();
    for (index, query) in queries.chunks(KEY_DIM).enumerate() {
        let head_keys = keys.chunks(KEY_DIM).skip(index % HEAD_COUNT).step_by(HEAD_COUNT);
        let numerators = Vec::from_iter(head_keys.map(|key| (compute_dot(query, key) * f64::from(SCALE)).exp()));
        let denominator: f64 = numerators.iter().sum();
        for channel in 0..VALUE_DIM {
            let terms = numerators.iter().zip(values.chunks(VALUE_DIM));
            expected
                .push(terms.map(|(numerator, value)| numerator * f64::from(value[channel])).sum::<f64>() / denominator);
        }
    }

    for device in create_devices(false, 2) {
        let run_attention = |copy_count: usize| {
            let queries = upload_buffer(&device, &queries.repeat(copy_count), HEAD_COUNT * KEY_DIM);
            let keys = upload_buffer(&device, &keys.repeat(copy_count), HEAD_COUNT * KEY_DIM);
            let values = upload_buffer(&device, &values.repeat(copy_count), VALUE_DIM);
            let layer = BidirectionalAttention {
                head_count: HEAD_COUNT,
                queries: HeadView { buffer: &queries, column_offset: 0, head_stride: KEY_DIM, head_dim: KEY_DIM },
                keys: HeadView { buffer: &keys, column_offset: 0, head_stride: KEY_DIM, head_dim: KEY_DIM },
                values: HeadView { buffer: &values, column_offset: 0, head_stride: 0, head_dim: VALUE_DIM },
                scale: SCALE,
                sequences: SequenceBatch::Varlen { lengths: &vec![LENGTH; copy_count], bias: None },
            };
            let mut output = Buffer::default();
            device.apply_bidirectional_attention(&layer, &mut output);
            output
        };
        let unbatched = run_attention(1);
        assert_buffer_near(&device, &unbatched, &expected, 1e-5);

        let unbatched_bits = to_bit_patterns(&download_buffer(&device, &unbatched));
        let batched_bits = to_bit_patterns(&download_buffer(&device, &run_attention(3)));
        assert_eq!(batched_bits, unbatched_bits.repeat(3), "{}", device.isa());
    }
}

#[test]
fn binary_linear_matches_reference() {
    const TOKEN_COUNT: usize = 6;
    let rng = &mut create_seeded_rng();
    let to_sign = |is_positive| if is_positive { 1.0 } else { -1.0 };
    for (input_size, output_size) in [(32, 96), (64, 32), (1120, 160)] {
        let weights = Vec::from_iter((0..output_size * input_size / 32).map(|_| rng.random::<u32>()));
        let mut biases = generate_values(rng, output_size);
        let mut input = generate_values(rng, TOKEN_COUNT * input_size);
        // Cover outputs of exactly zero, outputs whose sign no input can change, and both signed zeros as inputs.
        biases[..20].fill(0.0);
        biases[20..22].copy_from_slice(&[40.0, -40.0]);
        input[..2].copy_from_slice(&[0.0, -0.0]);

        let compute_output = |row: &[f32], output: usize| {
            let get_weight = |i: usize| to_sign(weights[(output * input_size + i) / 32] >> (i % 32) & 1 == 1);
            let dot: f64 = (0..input_size).map(|i| to_sign(row[i] >= 0.0) * get_weight(i)).sum();
            dot / (input_size as f64).sqrt() + f64::from(biases[output])
        };
        let expected = Vec::from_iter(
            input.chunks(input_size).flat_map(|row| (0..output_size).map(|output| compute_output(row, output))),
        );
        let expected_doubled = Vec::from_iter(expected.iter().map(|value| 2.0 * value));

        // Packed signs cannot be downloaded. A probe layer reveals them: its row `i` is +1 only in column `i`.
        let probe_weights = Vec::from_iter(
            (0..output_size)
                .flat_map(|row| (0..output_size / 32).map(move |word| u32::from(row / 32 == word) << (row % 32))),
        );
        let expected_probe = Vec::from_iter(expected.chunks(output_size).flat_map(|row| {
            let sign_sum: f64 = row.iter().map(|&value| to_sign(value >= 0.0)).sum();
            row.iter().map(move |&value| (2.0 * to_sign(value >= 0.0) - sign_sum) / (output_size as f64).sqrt())
        }));

        for device in create_devices(false, 1) {
            let matrix = device.load_sign_matrix(&weights, &biases).unwrap();
            let mut input_signs = Default::default();
            let mut output = Buffer::default();
            device.binarize_rows(None, &upload_buffer(&device, &input, input_size), &mut input_signs);
            device.apply_binary_linear(&matrix, &input_signs, Epilogue::Store, &mut output);
            assert_buffer_near(&device, &output, &expected, 1e-5);
            device.apply_binary_linear(&matrix, &input_signs, Epilogue::Add { channel_scales: None }, &mut output);
            assert_buffer_near(&device, &output, &expected_doubled, 2e-5);

            let probe = device.load_sign_matrix(&probe_weights, &vec![0.0; output_size]).unwrap();
            let mut output_signs = Default::default();
            device.apply_binary_linear_to_signs(&matrix, &input_signs, &mut output_signs);
            device.apply_binary_linear(&probe, &output_signs, Epilogue::Store, &mut output);
            assert_buffer_near(&device, &output, &expected_probe, 1e-5);
        }
    }
}
