//! The differentiable operations of the B1FO network, other than attention.

use lowbit_fanout::dot_product;

use crate::autograd::Tensor;
use crate::kernels::{add_scaled, build_rows, get_row, multiply_matrices, reduce_rows, view_matrix};

const LAYER_NORM_EPSILON: f32 = 1e-5;
/// The surrogate gradient of the sign function at zero. With this peak it integrates to about 2, the height of the step.
const PEAK_SIGN_GRADIENT: f32 = 1.3;
/// The fraction of a group's mean gradient that [`center_group_gradients`] subtracts.
const GRADIENT_CENTERING_FRACTION: f32 = 0.8;

/// Computes `scale * input · weightsᵀ + bias`, where `weights` is `[output_size, input_size]`.
pub fn apply_linear(input: &Tensor, weights: &Tensor, bias: &Tensor, scale: f32) -> Tensor {
    let row_count = input.row_count();
    let output_size = weights.row_count();
    let matmul_output = multiply_matrices(input.as_matrix(), weights.as_matrix().transpose(), scale);
    let output = build_rows(
        row_count,
        output_size,
        #[inline(always)]
        |row_index, row| {
            let terms = get_row(&matmul_output, output_size, row_index).iter().zip(bias.values());
            row.iter_mut().zip(terms).for_each(|(output, (value, bias))| *output = value + bias);
        },
    );

    let saved_input = input.clone();
    let saved_weights = weights.clone();
    Tensor::from_operation(output, output_size, [input, weights, bias], move |gradient| {
        let (input_gradient, weight_gradient) = rayon::join(
            || multiply_matrices(view_matrix(gradient, output_size), saved_weights.as_matrix(), scale),
            || multiply_matrices(view_matrix(gradient, output_size).transpose(), saved_input.as_matrix(), scale),
        );
        let bias_gradient = reduce_rows(
            row_count,
            output_size,
            #[inline(always)]
            |row_index, sums| add_scaled(sums, get_row(gradient, output_size, row_index), 1.0),
        );
        [input_gradient, weight_gradient, bias_gradient]
    })
}

/// Maps each value to ±1, with zero mapping to +1. The surrogate gradient is that of a smooth step of about unit width.
pub fn apply_sign(input: &Tensor) -> Tensor {
    let row_count = input.row_count();
    let column_count = input.column_count();
    let signs = build_rows(
        row_count,
        column_count,
        #[inline(always)]
        |row_index, row| {
            for (output, &value) in row.iter_mut().zip(get_row(input.values(), column_count, row_index)) {
                *output = if value >= 0.0 { 1.0 } else { -1.0 };
            }
        },
    );

    let saved_input = input.clone();
    Tensor::from_operation(signs, column_count, [input], move |gradient| {
        let input_gradient = build_rows(
            row_count,
            column_count,
            #[inline(always)]
            |row_index, row| {
                let input_row = get_row(saved_input.values(), column_count, row_index);
                let gradient_row = get_row(gradient, column_count, row_index);
                for ((output, value), gradient) in row.iter_mut().zip(input_row).zip(gradient_row) {
                    *output = PEAK_SIGN_GRADIENT * gradient / (1.0 + value * value).powi(2);
                }
            },
        );
        [input_gradient]
    })
}

/// Computes LayerNorm without affine parameters.
pub fn apply_layer_norm(input: &Tensor) -> Tensor {
    let row_count = input.row_count();
    let column_count = input.column_count();
    let mean_weights = vec![(column_count as f32).recip(); column_count];
    let output = build_rows(
        row_count,
        column_count,
        #[inline(always)]
        |row_index, row| {
            standardize_row(get_row(input.values(), column_count, row_index), &mean_weights, row);
        },
    );

    let saved_input = input.clone();
    Tensor::from_operation(output, column_count, [input], move |gradient| {
        let input_gradient = build_rows(
            row_count,
            column_count,
            #[inline(always)]
            |row_index, row| {
                // `row` holds the recomputed output until the gradient overwrites it.
                let input_row = get_row(saved_input.values(), column_count, row_index);
                let inverse_deviation = standardize_row(input_row, &mean_weights, row);
                let gradient_row = get_row(gradient, column_count, row_index);
                let mean_gradient = dot_product(gradient_row, &mean_weights);
                let projection = dot_product(gradient_row, row) / column_count as f32;
                for (output, gradient) in row.iter_mut().zip(gradient_row) {
                    *output = (gradient - mean_gradient - *output * projection) * inverse_deviation;
                }
            },
        );
        [input_gradient]
    })
}

/// Writes `input` with zero mean and unit variance to `output`, and returns the inverse standard deviation. Every element
/// of `mean_weights` is `1 / input.len()`.
#[inline(always)]
fn standardize_row(input: &[f32], mean_weights: &[f32], output: &mut [f32]) -> f32 {
    let mean = dot_product(input, mean_weights);
    output.iter_mut().zip(input).for_each(move |(output, value)| *output = value - mean);
    let inverse_deviation = (dot_product(output, output) / output.len() as f32 + LAYER_NORM_EPSILON).sqrt().recip();
    output.iter_mut().for_each(move |output| *output *= inverse_deviation);
    inverse_deviation
}

/// Adds row `i` of `addends` to each row of group `i`, where a group is `group_size` consecutive rows of `input`. If
/// `input` has only one group, it is broadcast to all groups.
pub fn add_to_groups(input: &Tensor, addends: &Tensor, group_size: usize) -> Tensor {
    let input_row_count = input.row_count();
    let column_count = input.column_count();
    let group_count = addends.row_count();
    let output = build_rows(
        group_count * group_size,
        column_count,
        #[inline(always)]
        |row_index, row| {
            row.copy_from_slice(get_row(input.values(), column_count, row_index % input_row_count));
            add_scaled(row, get_row(addends.values(), column_count, row_index / group_size), 1.0);
        },
    );

    Tensor::from_operation(output, column_count, [input, addends], move |gradient| {
        let input_gradient = build_rows(
            input_row_count,
            column_count,
            #[inline(always)]
            |row_index, row| {
                for gradient_row in gradient.chunks(column_count).skip(row_index).step_by(input_row_count) {
                    add_scaled(row, gradient_row, 1.0);
                }
            },
        );
        let addend_gradient = build_rows(
            group_count,
            column_count,
            #[inline(always)]
            |group_index, row| {
                for gradient_row in get_row(gradient, group_size * column_count, group_index).chunks(column_count) {
                    add_scaled(row, gradient_row, 1.0);
                }
            },
        );
        [input_gradient, addend_gradient]
    })
}

/// Returns `input` unchanged. The backward pass subtracts most of the mean gradient from each group of `group_size` rows.
///
/// A query's directions share most of their weights. Without this they would all converge to the first intent before they
/// could diverge, and would then be too far from the other intents to receive a useful gradient.
pub fn center_group_gradients(input: &Tensor, group_size: usize) -> Tensor {
    let column_count = input.column_count();
    Tensor::from_operation(input.values().to_vec(), column_count, [input], move |gradient| {
        let mut input_gradient = gradient.to_vec();
        for group in input_gradient.chunks_mut(group_size * column_count) {
            let mut mean = vec![0.0; column_count];
            group.chunks(column_count).for_each(|row| add_scaled(&mut mean, row, 1.0 / group_size as f32));
            group.chunks_mut(column_count).for_each(|row| add_scaled(row, &mean, -GRADIENT_CENTERING_FRACTION));
        }
        [input_gradient]
    })
}
