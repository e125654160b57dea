//! The differentiable operations of the BIT1 network.

use crate::autograd::Tensor;
use crate::kernels::{
    MIN_SOFTMAX_EXPONENT, add_scaled, build_rows, get_row, multiply_matrices, reduce_rows, view_matrix,
};

/// The fraction of the gradient that an input of a majority vote receives when the other two agree. The exact
/// derivative is zero there, but training converges more slowly with it.
const MAJORITY_GRADIENT_LEAK: f32 = 0.1;

/// Computes `input · weights`, where `weights` is `[input_size, output_size]`.
pub fn apply_matmul(input: &Tensor, weights: &Tensor) -> Tensor {
    let output_size = weights.column_count();
    let output = multiply_matrices(input.as_matrix(), weights.as_matrix(), 1.0);

    let saved_input = input.clone();
    let saved_weights = weights.clone();
    Tensor::from_operation(output, output_size, [input, weights], move |gradient| {
        let gradient = view_matrix(gradient, output_size);
        let (input_gradient, weight_gradient) = rayon::join(
            || multiply_matrices(gradient, saved_weights.as_matrix().transpose(), 1.0),
            || multiply_matrices(saved_input.as_matrix().transpose(), gradient, 1.0),
        );
        [input_gradient, weight_gradient]
    })
}

/// Computes the elementwise product, which for ±1 values is XNOR.
pub fn multiply_elementwise(left: &Tensor, right: &Tensor) -> Tensor {
    fn multiply_slices(left: &[f32], right: &[f32]) -> Vec<f32> {
        left.iter().zip(right).map(|(left, right)| left * right).collect()
    }

    let output = multiply_slices(left.values(), right.values());
    let saved_left = left.clone();
    let saved_right = right.clone();
    Tensor::from_operation(output, left.column_count(), [left, right], move |gradient| {
        [multiply_slices(gradient, saved_right.values()), multiply_slices(gradient, saved_left.values())]
    })
}

/// Computes `multiplier * exp(exponent)` for a scalar `exponent`.
pub fn apply_scaled_exp(exponent: &Tensor, multiplier: f32) -> Tensor {
    let exponential = exponent.values()[0].exp();
    Tensor::from_operation(vec![exponential * multiplier], 1, [exponent], move |gradient| {
        [vec![gradient[0] * multiplier * exponential]]
    })
}

/// Selects the rows of `input` at `row_indices`, which may repeat.
pub fn gather_rows(input: &Tensor, row_indices: &[u32]) -> Tensor {
    let column_count = input.column_count();
    let rows = Vec::from_iter(row_indices.iter().map(|&index| get_row(input.values(), column_count, index as usize)));

    let input_length = input.values().len();
    let row_indices = row_indices.to_vec();
    Tensor::from_operation(rows.concat(), column_count, [input], move |gradient| {
        let mut input_gradient = vec![0.0; input_length];
        for (&index, gradient_row) in row_indices.iter().zip(gradient.chunks(column_count)) {
            add_scaled(&mut input_gradient[index as usize * column_count..][..column_count], gradient_row, 1.0);
        }
        [input_gradient]
    })
}

/// Computes the elementwise majority of three ±1 tensors, which is BIT1's residual connection.
///
/// Output row `i` combines row `i` of `attention` with row `parent_rows[i]` of `residual` and of `feed_forward`. An
/// input receives most of the gradient where the other two disagree.
pub fn apply_majority(attention: &Tensor, residual: &Tensor, feed_forward: &Tensor, parent_rows: &[u32]) -> Tensor {
    let row_count = attention.row_count();
    let column_count = attention.column_count();
    let output = build_rows(
        row_count,
        column_count,
        #[inline(always)]
        |row_index, row| {
            let parent = parent_rows[row_index] as usize;
            let attention_row = get_row(attention.values(), column_count, row_index);
            let residual_row = get_row(residual.values(), column_count, parent);
            let feed_forward_row = get_row(feed_forward.values(), column_count, parent);
            for (((output, a), b), c) in row.iter_mut().zip(attention_row).zip(residual_row).zip(feed_forward_row) {
                *output = 0.5 * (a + b + c - a * b * c);
            }
        },
    );

    let parent_rows = parent_rows.to_vec();
    let saved_attention = attention.clone();
    let saved_residual = residual.clone();
    let saved_feed_forward = feed_forward.clone();
    Tensor::from_operation(output, column_count, [attention, residual, feed_forward], move |gradient| {
        let attention_gradient = build_rows(
            row_count,
            column_count,
            #[inline(always)]
            |row_index, row| {
                let parent = parent_rows[row_index] as usize;
                accumulate_majority_gradient(
                    row,
                    get_row(gradient, column_count, row_index),
                    get_row(saved_residual.values(), column_count, parent),
                    get_row(saved_feed_forward.values(), column_count, parent),
                );
            },
        );

        let mut child_rows = vec![Vec::new(); saved_residual.row_count()];
        for (child, &parent) in parent_rows.iter().enumerate() {
            child_rows[parent as usize].push(child);
        }
        let compute_parent_gradient = |other_input: &Tensor| {
            build_rows(
                child_rows.len(),
                column_count,
                #[inline(always)]
                |parent, row| {
                    for &child in &child_rows[parent] {
                        accumulate_majority_gradient(
                            row,
                            get_row(gradient, column_count, child),
                            get_row(saved_attention.values(), column_count, child),
                            get_row(other_input.values(), column_count, parent),
                        );
                    }
                },
            )
        };
        [attention_gradient, compute_parent_gradient(&saved_feed_forward), compute_parent_gradient(&saved_residual)]
    })
}

/// Adds to `sums` the gradient of one input of a majority vote, given the other two inputs.
#[inline(always)]
fn accumulate_majority_gradient(sums: &mut [f32], output_gradient: &[f32], second_input: &[f32], third_input: &[f32]) {
    let terms = output_gradient.iter().zip(second_input).zip(third_input);
    for (sum, ((gradient, second), third)) in sums.iter_mut().zip(terms) {
        *sum += gradient * (0.5 - (0.5 - MAJORITY_GRADIENT_LEAK) * second * third);
    }
}

/// Computes the cross-entropy, in nats, of the logits `scores * scale + biases`.
///
/// `scores` and `targets` are `[row_count, class_count]`, and `scale` is a scalar. All of `targets` sums to 1, so the
/// sum of a row is that row's weight in the loss.
pub fn compute_cross_entropy(scores: &Tensor, scale: &Tensor, biases: &Tensor, targets: &[f32]) -> Tensor {
    let row_count = scores.row_count();
    let class_count = scores.column_count();
    let scale_value = scale.values()[0];
    let get_scores = |row_index| get_row(scores.values(), class_count, row_index);
    let compute_logits = |row_index| {
        get_scores(row_index).iter().zip(biases.values()).map(move |(score, bias)| score * scale_value + bias)
    };

    // Each row holds the gradient of each logit, followed by the row's loss.
    let row_results = build_rows(
        row_count,
        class_count + 1,
        #[inline(always)]
        |row_index, row| {
            let (gradients, loss) = row.split_at_mut(class_count);
            let targets = get_row(targets, class_count, row_index);
            let max_logit = compute_logits(row_index).fold(f32::MIN, f32::max);
            for (gradient, logit) in gradients.iter_mut().zip(compute_logits(row_index)) {
                *gradient = (logit - max_logit).max(MIN_SOFTMAX_EXPONENT).exp();
            }

            let denominator = gradients.iter().sum::<f32>();
            let row_weight = targets.iter().sum::<f32>();
            for (gradient, target) in gradients.iter_mut().zip(targets) {
                *gradient = *gradient * (row_weight / denominator) - target;
            }
            let target_logit =
                compute_logits(row_index).zip(targets).map(|(logit, target)| logit * target).sum::<f32>();
            loss[0] = row_weight * (max_logit + denominator.ln()) - target_logit;
        },
    );
    let get_row_result = |row_index| get_row(&row_results, class_count + 1, row_index);

    // The gradient of each bias, followed by the loss and the gradient of the scale.
    let mut sums = reduce_rows(
        row_count,
        class_count + 2,
        #[inline(always)]
        |row_index, sums| {
            sums.iter_mut().zip(get_row_result(row_index)).for_each(|(sum, value)| *sum += value);
            let terms = get_row_result(row_index).iter().zip(get_scores(row_index));
            sums[class_count + 1] += terms.map(|(gradient, score)| gradient * score).sum::<f32>();
        },
    );
    let scale_gradient = sums.split_off(class_count + 1);
    let loss = sums.split_off(class_count);
    let bias_gradient = sums;

    let score_gradient = build_rows(
        row_count,
        class_count,
        #[inline(always)]
        |row_index, row| {
            for (output, gradient) in row.iter_mut().zip(get_row_result(row_index)) {
                *output = gradient * scale_value;
            }
        },
    );
    Tensor::from_operation(loss, 1, [scores, scale, biases], move |loss_gradient| {
        [&score_gradient, &scale_gradient, &bias_gradient]
            .map(|gradient| gradient.iter().map(|value| value * loss_gradient[0]).collect())
    })
}
