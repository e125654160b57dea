//! Checks the fused operations and the autograd graph against an `f64` reference and its finite differences.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::attention::apply_attention;
use super::ops::{add_to_groups, apply_layer_norm, apply_linear};
use crate::autograd::Tensor;

const SEQUENCE_COUNT: usize = 3;
const SEQUENCE_LENGTH: usize = 5;
const HEAD_COUNT: usize = 2;
const HEAD_DIM: usize = 6;
const HIDDEN_SIZE: usize = HEAD_COUNT * HEAD_DIM;
const LINEAR_SCALE: f32 = 0.5;
/// In `f64`, a central difference with this step is accurate to about 1e-9.
const FINITE_DIFFERENCE_STEP: f64 = 1e-5;

fn create_random_tensor(rng: &mut impl RngExt, row_count: usize) -> Tensor {
    Tensor::new((0..row_count * HIDDEN_SIZE).map(|_| rng.random_range(-1.0..1.0)).collect(), HIDDEN_SIZE)
}

fn convert_to_f64(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn compute_dot_product(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn apply_reference_layer_norm(row: &[f64]) -> Vec<f64> {
    let mean = row.iter().sum::<f64>() / row.len() as f64;
    let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / row.len() as f64;
    row.iter().map(|value| (value - mean) / (variance + 1e-5).sqrt()).collect()
}

/// Computes the test's graph from its leaves: the positions, the addends, the weights and the bias.
fn run_reference(leaves: &[Vec<f64>; 4]) -> Vec<f64> {
    let [positions, addends, weights, bias] = leaves;
    let mut output = Vec::new();
    for addend in addends.chunks(HIDDEN_SIZE) {
        let add_addend = |row: &[f64]| Vec::from_iter(row.iter().zip(addend).map(|(left, right)| left + right));
        let values = Vec::from_iter(positions.chunks(HIDDEN_SIZE).map(add_addend));
        let keys = Vec::from_iter(values.iter().map(|row| apply_reference_layer_norm(row)));
        for input in &keys {
            let query = Vec::from_iter(
                weights
                    .chunks(HIDDEN_SIZE)
                    .zip(bias)
                    .map(|(weight_row, bias)| f64::from(LINEAR_SCALE) * compute_dot_product(weight_row, input) + bias),
            );
            for channel in 0..HIDDEN_SIZE {
                let head_start = channel / HEAD_DIM * HEAD_DIM;
                let scores =
                    keys.iter().map(|key| compute_dot_product(&query[head_start..][..HEAD_DIM], &key[head_start..]));
                let numerators = Vec::from_iter(scores.map(|score| (score / (HEAD_DIM as f64).sqrt()).exp()));
                let column = Vec::from_iter(values.iter().map(|row| row[channel]));
                output.push(compute_dot_product(&numerators, &column) / numerators.iter().sum::<f64>());
            }
        }
    }
    output
}

#[test]
fn outputs_and_gradients_match_reference() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let positions = create_random_tensor(rng, SEQUENCE_LENGTH);
    let addends = create_random_tensor(rng, SEQUENCE_COUNT);
    let weights = create_random_tensor(rng, HIDDEN_SIZE);
    let bias = create_random_tensor(rng, 1);
    let output_gradient = create_random_tensor(rng, SEQUENCE_COUNT * SEQUENCE_LENGTH).values().to_vec();

    // `values` and `keys` each have two consumers, which exercises gradient accumulation.
    let values = add_to_groups(&positions, &addends, SEQUENCE_LENGTH);
    let keys = apply_layer_norm(&values);
    let queries = apply_linear(&keys, &weights, &bias, LINEAR_SCALE);
    let output = apply_attention(&queries, &keys, &values, SEQUENCE_LENGTH, HEAD_COUNT);

    let leaves = [positions, addends, weights, bias];
    let reference_leaves = leaves.each_ref().map(|leaf| convert_to_f64(leaf.values()));
    let expected_output = run_reference(&reference_leaves);
    assert_eq!(output.values().len(), expected_output.len());
    for (&actual, expected) in output.values().iter().zip(expected_output) {
        assert!((f64::from(actual) - expected).abs() < 1e-5, "{actual} != {expected}");
    }

    // The loss is the dot product of the output with `output_gradient`.
    let reference_gradient = convert_to_f64(&output_gradient);
    let loss = Tensor::from_operation(vec![0.0], 1, [&output], move |_| [output_gradient.clone()]);
    let mut gradients = loss.backpropagate();
    for (leaf_index, leaf) in leaves.iter().enumerate() {
        for (value_index, actual) in gradients.take(leaf).unwrap().into_iter().enumerate() {
            let compute_loss = |offset: f64| {
                let mut perturbed_leaves = reference_leaves.clone();
                perturbed_leaves[leaf_index][value_index] += offset;
                compute_dot_product(&run_reference(&perturbed_leaves), &reference_gradient)
            };
            let difference = compute_loss(FINITE_DIFFERENCE_STEP) - compute_loss(-FINITE_DIFFERENCE_STEP);
            let expected = difference / (2.0 * FINITE_DIFFERENCE_STEP);
            assert!((f64::from(actual) - expected).abs() < 1e-4, "leaf {leaf_index}: {actual} != {expected}");
        }
    }
}
