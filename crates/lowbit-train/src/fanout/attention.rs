//! Differentiable bidirectional multi-head attention over short sequences of equal length.

use lowbit_fanout::dot_product;

use crate::autograd::Tensor;
use crate::kernels::{add_scaled, apply_softmax, build_rows, get_row};

/// Computes scaled dot-product attention. Each `sequence_length` consecutive rows of the inputs are one sequence.
pub fn apply_attention(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    sequence_length: usize,
    head_count: usize,
) -> Tensor {
    let head_dim = queries.column_count() / head_count;
    let layout = AttentionLayout { row_count: queries.row_count(), sequence_length, head_count, head_dim };
    let scale = (head_dim as f32).sqrt().recip();

    let mut probabilities = layout.compute_scores(queries.values(), keys.values());
    probabilities.chunks_mut(sequence_length).for_each(|scores| apply_softmax(scores, scale));
    let output = layout.compute_weighted_sums(&probabilities, SumOver::Keys, values.values());

    let saved_queries = queries.clone();
    let saved_keys = keys.clone();
    let saved_values = values.clone();
    Tensor::from_operation(output, queries.column_count(), [queries, keys, values], move |output_gradient| {
        let mut score_gradient = layout.compute_scores(output_gradient, saved_values.values());
        let rows = score_gradient.chunks_mut(sequence_length).zip(probabilities.chunks(sequence_length));
        for (gradients, probabilities) in rows {
            let mean_gradient = dot_product(gradients, probabilities);
            for (gradient, probability) in gradients.iter_mut().zip(probabilities) {
                *gradient = scale * probability * (*gradient - mean_gradient);
            }
        }

        let query_gradient = layout.compute_weighted_sums(&score_gradient, SumOver::Keys, saved_keys.values());
        let key_gradient = layout.compute_weighted_sums(&score_gradient, SumOver::Queries, saved_queries.values());
        let value_gradient = layout.compute_weighted_sums(&probabilities, SumOver::Queries, output_gradient);
        [query_gradient, key_gradient, value_gradient]
    })
}

/// The axis of the attention matrix that a weighted sum reduces.
#[derive(Clone, Copy)]
enum SumOver {
    Keys,
    Queries,
}

/// The dimensions of a `[row_count, head_count, head_dim]` tensor whose rows form sequences.
#[derive(Clone, Copy)]
struct AttentionLayout {
    row_count: usize,
    sequence_length: usize,
    head_count: usize,
    head_dim: usize,
}

impl AttentionLayout {
    /// Returns `[row_count, head_count, sequence_length]`: the dot product of each head of each row of `queries` with
    /// that head of every row of the same sequence in `keys`.
    fn compute_scores(self, queries: &[f32], keys: &[f32]) -> Vec<f32> {
        let Self { row_count, sequence_length, head_count, head_dim } = self;
        build_rows(
            row_count,
            head_count * sequence_length,
            #[inline(always)]
            |query_row, scores| {
                let sequence_start = query_row / sequence_length * sequence_length;
                for (score_index, score) in scores.iter_mut().enumerate() {
                    let head = score_index / sequence_length;
                    let key_row = sequence_start + score_index % sequence_length;
                    *score = dot_product(
                        get_row(queries, head_dim, query_row * head_count + head),
                        get_row(keys, head_dim, key_row * head_count + head),
                    );
                }
            },
        )
    }

    /// For each sequence and head, returns `weights · values`, or `weightsᵀ · values` for [`SumOver::Queries`].
    /// `weights` has the shape of the scores.
    fn compute_weighted_sums(self, weights: &[f32], axis: SumOver, values: &[f32]) -> Vec<f32> {
        let Self { row_count, sequence_length, head_count, head_dim } = self;
        let get_weight = move |query_row: usize, head: usize, key_row: usize| {
            weights[(query_row * head_count + head) * sequence_length + key_row % sequence_length]
        };
        build_rows(
            row_count,
            head_count * head_dim,
            #[inline(always)]
            |output_row, row| {
                let sequence_start = output_row / sequence_length * sequence_length;
                for (head, sums) in row.chunks_mut(head_dim).enumerate() {
                    for value_row in sequence_start..sequence_start + sequence_length {
                        let weight = match axis {
                            SumOver::Keys => get_weight(output_row, head, value_row),
                            SumOver::Queries => get_weight(value_row, head, output_row),
                        };
                        add_scaled(sums, get_row(values, head_dim, value_row * head_count + head), weight);
                    }
                }
            },
        )
    }
}
