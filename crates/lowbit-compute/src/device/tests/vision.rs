//! Tests of [`VisionOps`] at sizes that span several row blocks, weight panels and KV splits, which the small fixture
//! networks do not.

use super::*;

/// Tolerance of the relative L2 error on a precise device.
const PRECISE_TOLERANCE: f64 = 2e-5;

/// Checks the relative L2 error of `output`. `fast_tolerance` applies unless the device is precise.
#[track_caller]
fn assert_relative_error(device: &TestDevice, output: &Buffer, expected: &[f32], fast_tolerance: f64) {
    let error = compute_relative_error(&download_buffer(device, output), expected);
    let tolerance = if device.is_precise() { PRECISE_TOLERANCE } else { fast_tolerance };
    assert!(error <= tolerance, "{}: relative error {error} exceeds {tolerance}", device.isa());
}

#[test]
fn gated_mlp_with_scaled_residual_matches_reference() {
    const ROW_COUNT: usize = 421;
    const INPUT_SIZE: usize = 300;
    const INTERMEDIATE_SIZE: usize = 600;
    const OUTPUT_SIZE: usize = 70;
    let rng = &mut create_seeded_rng();
    let gate = generate_matrix(rng, Format::Int8, INTERMEDIATE_SIZE, INPUT_SIZE);
    let up = generate_matrix(rng, Format::Int8, INTERMEDIATE_SIZE, INPUT_SIZE);
    let down = generate_matrix(rng, Format::Int8, OUTPUT_SIZE, INTERMEDIATE_SIZE);
    let input = generate_values(rng, ROW_COUNT * INPUT_SIZE);
    let scales = generate_values(rng, OUTPUT_SIZE);
    let residual = generate_values(rng, ROW_COUNT * OUTPUT_SIZE);

    let gate_and_up = compute_reference_matmul(&gate, &input).into_iter().zip(compute_reference_matmul(&up, &input));
    let hidden = Vec::from_iter(gate_and_up.map(|(gate, up)| gate.max(0.0) * up));
    let mut expected = compute_reference_matmul(&down, &hidden);
    for ((value, scale), residual) in expected.iter_mut().zip(scales.iter().cycle()).zip(&residual) {
        *value = residual + scale * *value;
    }

    for device in create_all_devices(2) {
        let input = upload_buffer(&device, &input, INPUT_SIZE);
        let scales = upload_buffer(&device, &scales, OUTPUT_SIZE);
        let layers = [
            MlpLayer { matrix: &load_projections(&device, &[&gate, &up]), epilogue: Epilogue::Gate(Activation::Relu) },
            MlpLayer {
                matrix: &load_projections(&device, &[&down]),
                epilogue: Epilogue::Add { channel_scales: Some(&scales) },
            },
        ];
        let mut output = upload_buffer(&device, &residual, OUTPUT_SIZE);
        device.apply_fused_mlp(LayerInput::Rows { buffer: &input, norm: None }, &layers, &mut output);
        assert_relative_error(&device, &output, &expected, 0.025);
    }
}

#[derive(Clone, Copy)]
struct AttentionShape {
    head_count: usize,
    query_count: usize,
    key_count: usize,
    key_dim: usize,
    value_dim: usize,
}

/// Random inputs for bidirectional attention over a [`SequenceBatch::Single`].
pub struct AttentionCase {
    shape: AttentionShape,
    scale: f32,
    last_key_repeat_count: usize,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

struct AttentionReference {
    output: Vec<f32>,
    /// The sum over `output` of the error variance from rounding the queries and keys to BF16.
    bf16_variance: f64,
}

/// A scale at which the softmax is nearly one-hot, and BF16 scores are off by about 0.5.
pub const EXTREME_SCALE: f32 = 200.0;

impl AttentionCase {
    /// Returns cases whose softmax ranges from nearly uniform to nearly one-hot.
    pub fn generate_all() -> Vec<Self> {
        let rng = &mut create_seeded_rng();
        let mut generate_case = |shape: AttentionShape, scale, last_key_repeat_count| Self {
            shape,
            scale,
            last_key_repeat_count,
            queries: generate_values(rng, shape.query_count * shape.head_count * shape.key_dim),
            keys: generate_values(rng, shape.key_count * shape.head_count * shape.key_dim),
            values: generate_values(rng, shape.key_count * shape.head_count * shape.value_dim),
        };
        let base = AttentionShape { head_count: 1, query_count: 1, key_count: 1, key_dim: 64, value_dim: 64 };
        vec![
            generate_case(AttentionShape { head_count: 2, query_count: 400, key_count: 700, ..base }, 0.4, 1),
            generate_case(AttentionShape { query_count: 50, key_count: 1100, ..base }, 3.0, 300),
            generate_case(
                AttentionShape { head_count: 3, query_count: 33, key_count: 129, key_dim: 18, value_dim: 16 },
                1.0,
                1,
            ),
            generate_case(
                AttentionShape { query_count: 20, key_count: 65, key_dim: 96, value_dim: 96, ..base },
                0.01,
                7,
            ),
            generate_case(
                AttentionShape { query_count: 5, key_count: 300, key_dim: 2, value_dim: 2, ..base },
                EXTREME_SCALE,
                1,
            ),
            generate_case(AttentionShape { head_count: 2, ..base }, 1.0, 4101),
        ]
    }

    fn compute_reference(&self) -> AttentionReference {
        // BF16 has 8 significant bits, so a relative rounding error is at most 2^-8. Uniform errors have this variance.
        const BF16_RELATIVE_VARIANCE: f64 = 1.0 / (3 << 16) as f64;
        let AttentionShape { head_count, key_count, key_dim, value_dim, .. } = self.shape;
        let scale = f64::from(self.scale);

        let mut reference = AttentionReference { output: Vec::new(), bf16_variance: 0.0 };
        for (index, query) in self.queries.chunks(key_dim).enumerate() {
            let keys = Vec::from_iter(self.keys.chunks(key_dim).skip(index % head_count).step_by(head_count));
            let values = Vec::from_iter(self.values.chunks(value_dim).skip(index % head_count).step_by(head_count));
            let mut numerators = Vec::from_iter(keys.iter().map(|key| (compute_dot(query, key) * scale).exp()));
            numerators[key_count - 1] *= self.last_key_repeat_count as f64;
            let denominator: f64 = numerators.iter().sum();

            let gather_channel = |channel: usize| Vec::from_iter(values.iter().map(|value| f64::from(value[channel])));
            for channel_values in (0..value_dim).map(gather_channel) {
                let get_value = |key: usize| channel_values[key];
                let output = (0..key_count).map(|key| get_value(key) * numerators[key]).sum::<f64>() / denominator;
                reference.output.push(output as f32);
                if self.scale < EXTREME_SCALE {
                    continue;
                }

                // To first order, d output / d score[key] = probability[key] * (value[key] - output). The errors of the
                // keys are independent, whereas the error of a query channel is shared by all keys.
                for i in 0..key_dim {
                    let sensitivities = (0..key_count).map(|key| {
                        numerators[key] / denominator
                            * (get_value(key) - output)
                            * scale
                            * f64::from(query[i] * keys[key][i])
                    });
                    let key_term: f64 = sensitivities.clone().map(|sensitivity| sensitivity.powi(2)).sum();
                    let query_term = sensitivities.sum::<f64>().powi(2);
                    reference.bf16_variance += BF16_RELATIVE_VARIANCE * (key_term + query_term);
                }
            }
        }
        reference
    }

    /// Checks every one of `devices`. If `allows_bf16_scores`, the tolerance at [`EXTREME_SCALE`] is at least three
    /// standard deviations of the error that rounding the queries and keys to BF16 causes.
    pub fn assert_matches_reference(&self, devices: impl Iterator<Item = TestDevice>, allows_bf16_scores: bool) {
        let AttentionShape { head_count, query_count, key_dim, value_dim, .. } = self.shape;
        let AttentionReference { output: expected, bf16_variance } = self.compute_reference();
        let mut tolerance = 0.005 * f64::from(self.scale).clamp(1.0, 10.0);
        if allows_bf16_scores {
            tolerance = tolerance.max(3.0 * (bf16_variance / compute_dot(&expected, &expected)).sqrt());
        }

        for device in devices {
            let queries = upload_buffer(&device, &self.queries, head_count * key_dim);
            let keys = upload_buffer(&device, &self.keys, head_count * key_dim);
            let values = upload_buffer(&device, &self.values, head_count * value_dim);
            let create_view = |buffer, head_dim| HeadView { buffer, column_offset: 0, head_stride: head_dim, head_dim };
            let layer = BidirectionalAttention {
                head_count,
                queries: create_view(&queries, key_dim),
                keys: create_view(&keys, key_dim),
                values: create_view(&values, value_dim),
                scale: self.scale,
                sequences: SequenceBatch::Single {
                    output_count: query_count,
                    last_key_repeat_count: self.last_key_repeat_count,
                },
            };
            let mut output = Buffer::default();
            device.apply_bidirectional_attention(&layer, &mut output);
            assert_relative_error(&device, &output, &expected, tolerance);
        }
    }
}

#[test]
fn tiled_attention_matches_reference_from_uniform_to_one_hot_softmax() {
    for case in AttentionCase::generate_all() {
        case.assert_matches_reference(create_all_devices(2), true);
    }
}

#[test]
fn group_norm_matches_reference_with_many_rows_and_a_large_mean() {
    const ROW_COUNT: usize = 5000;
    const GROUP_COUNT: usize = 32;
    const GROUP_SIZE: usize = 3;
    const CHANNEL_COUNT: usize = GROUP_COUNT * GROUP_SIZE;
    const EPSILON: f32 = 1e-6;
    let rng = &mut create_seeded_rng();
    let weight = generate_values(rng, CHANNEL_COUNT);
    let bias = generate_values(rng, CHANNEL_COUNT);
    let input = Vec::from_iter(generate_values(rng, ROW_COUNT * CHANNEL_COUNT).iter().map(|value| value + 30.0));

    let mut expected = vec![0.0; input.len()];
    for group in 0..GROUP_COUNT {
        let indices = Vec::from_iter((0..input.len()).filter(|index| index % CHANNEL_COUNT / GROUP_SIZE == group));
        let values = indices.iter().map(|&index| f64::from(input[index]));
        let mean = values.clone().sum::<f64>() / indices.len() as f64;
        let variance = values.map(|value| (value - mean).powi(2)).sum::<f64>() / indices.len() as f64;
        for index in indices {
            let normalized = (f64::from(input[index]) - mean) / (variance + f64::from(EPSILON)).sqrt();
            expected[index] = normalized as f32 * weight[index % CHANNEL_COUNT] + bias[index % CHANNEL_COUNT];
        }
    }

    for device in create_devices(true, 2) {
        let norm = LayerNorm::new(&device, &weight, &bias, EPSILON);
        let mut output = Buffer::default();
        device.apply_group_norm(&norm, GROUP_COUNT, None, &upload_buffer(&device, &input, CHANNEL_COUNT), &mut output);
        assert_relative_error(&device, &output, &expected, PRECISE_TOLERANCE);
    }
}
