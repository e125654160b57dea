//! Bidirectional f32 attention over short, variable-length sequences, computed one head at a time.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, must_cast};

use super::softmax::{OnlineSoftmaxState, compute_softmax_numerators};
use crate::cpu::buffer::{Buffer, grow_scratch};
use crate::cpu::matmul::Matmul;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel, math};
use crate::cpu::{Cpu, Workspace};
use crate::{AttentionBias, BidirectionalAttention, HeadView, REGION_MASK_PENALTY};

/// Number of queries whose scores are buffered at once.
const BLOCK_QUERIES: usize = 24;

/// Per-thread scratch memory.
#[derive(Default)]
pub struct Scratch {
    /// The keys of one head, and later its values, with shape `[tokens, head vectors]`.
    rows: Vec<F32x16>,
    /// Shape `[head_dim, token vectors]`.
    transposed_keys: Vec<F32x16>,
    /// Shape `[queries, token vectors]`.
    scores: Vec<F32x16>,
    state: OnlineSoftmaxState,
}

pub fn apply_varlen_attention<S: Simd>(
    simd: S,
    workspace: &mut Workspace,
    layer: &BidirectionalAttention<Cpu>,
    lengths: &[usize],
    bias: Option<&AttentionBias<Cpu>>,
    output: &mut Buffer,
) {
    let token_count = layer.count_output_rows();
    assert!(layer.queries.buffer.row_count() == token_count && layer.keys.buffer.row_count() == token_count);
    output.reshape(token_count, layer.head_count * layer.values.head_dim);

    // Each task is one sequence: its tokens, and its rows of the output.
    let stride = output.stride();
    let mut remaining_output = output.vectors_mut();
    let mut tasks = Vec::new();
    let mut first_token = 0;
    for &length in lengths.iter().filter(|&&length| length > 0) {
        let (sequence_output, remainder) = remaining_output.split_at_mut(length * stride);
        tasks.push((first_token..first_token + length, sequence_output));
        remaining_output = remainder;
        first_token += length;
    }

    workspace.pool.for_each(&mut workspace.scratch, &mut tasks, |scratch, (tokens, output)| {
        for head_index in 0..layer.head_count {
            let head = SequenceHead { layer, tokens: tokens.clone(), head_index, bias };
            head.compute_attention(simd, &mut scratch.varlen_attention, output);
        }
    });
}

/// One head of one sequence.
struct SequenceHead<'a> {
    layer: &'a BidirectionalAttention<'a, Cpu>,
    /// The sequence's rows of the queries, keys and values.
    tokens: Range<usize>,
    head_index: usize,
    bias: Option<&'a AttentionBias<'a, Cpu>>,
}

impl SequenceHead<'_> {
    /// Writes this head's columns of `output`, which holds the sequence's rows.
    fn compute_attention<S: Simd>(&self, simd: S, scratch: &mut Scratch, output: &mut [F32x16]) {
        let Scratch { rows, transposed_keys, scores, state } = scratch;
        let length = self.tokens.len();
        let query_view = &self.layer.queries;
        let key_dim = self.layer.keys.head_dim;
        let value_dim = self.layer.values.head_dim;
        let key_vector_count = key_dim.div_ceil(LANES);
        let value_vector_count = value_dim.div_ceil(LANES);
        let token_vector_count = length.div_ceil(LANES);

        let rows = grow_scratch(rows, token_vector_count * LANES * key_vector_count);
        let transposed_keys = grow_scratch(transposed_keys, key_vector_count * LANES * token_vector_count);
        self.copy_heads(&self.layer.keys, rows);
        transpose_matrix(simd, rows, key_vector_count, transposed_keys);
        self.copy_heads(&self.layer.values, rows);
        let keys = &transposed_keys[..key_dim * token_vector_count];
        let values = &rows[..length * value_vector_count];

        let query_column = query_view.column_offset + self.head_index * query_view.head_stride;
        let query_stride = query_view.buffer.stride() * LANES;
        let output_stride = output.len() / length;
        for first_query in (0..length).step_by(BLOCK_QUERIES) {
            let query_count = BLOCK_QUERIES.min(length - first_query);
            let queries = &query_view.buffer.get_rows_from(self.tokens.start + first_query)[query_column..];
            let scores = grow_scratch(scores, query_count * token_vector_count);
            Matmul::new(query_count, queries, query_stride, keys, token_vector_count).compute_into(simd, scores);
            self.apply_scale_and_bias(simd, first_query, scores);

            state.reset(query_count, value_vector_count);
            compute_softmax_numerators(simd, scores, token_vector_count, &mut state.statistics);
            Matmul::new(query_count, cast_slice(scores), token_vector_count * LANES, values, value_vector_count)
                .compute_into(simd, &mut state.accumulators);
            for query in 0..query_count {
                let output_row = cast_slice_mut(&mut output[(first_query + query) * output_stride..]);
                state.write_normalized(simd, query, &mut output_row[self.head_index * value_dim..][..value_dim]);
            }
        }
    }

    /// Copies this head of each token from `view` into `rows`, of shape `[tokens, head vectors]`.
    fn copy_heads(&self, view: &HeadView<Cpu>, rows: &mut [F32x16]) {
        for (row, token) in rows.chunks_mut(view.head_dim.div_ceil(LANES)).zip(self.tokens.clone()) {
            cast_slice_mut(row)[..view.head_dim].copy_from_slice(view.get_head(token, self.head_index));
        }
    }

    /// Scales the `scores` of the queries from `first_query`, adds the bias, and masks the lanes past the last key.
    fn apply_scale_and_bias<S: Simd>(&self, simd: S, first_query: usize, scores: &mut [F32x16]) {
        let length = self.tokens.len();
        let scale = self.layer.scale;
        kernel!(simd, {
            for (query, scores) in (first_query..).zip(scores.chunks_mut(length.div_ceil(LANES))) {
                for score in scores.iter_mut() {
                    *score = must_cast(simd.mul(simd.load(score), simd.splat(scale)));
                }
                let (scores, padding) = cast_slice_mut::<_, f32>(scores).split_at_mut(length);
                padding.fill(f32::NEG_INFINITY);

                match self.bias {
                    Some(AttentionBias::Relative(table)) => {
                        let biases = &table.row(self.head_index)[table.column_count() / 2 - query..][..length];
                        for (score, bias) in scores.iter_mut().zip(biases) {
                            *score += bias;
                        }
                    }
                    Some(AttentionBias::Pairwise { table, region_ids }) => {
                        let biases = table.row(self.head_index * length + query);
                        let region_ids = &region_ids[self.tokens.clone()];
                        for ((score, bias), &region_id) in scores.iter_mut().zip(biases).zip(region_ids) {
                            *score += bias - if region_id == region_ids[query] { 0.0 } else { REGION_MASK_PENALTY };
                        }
                    }
                    None => {}
                }
            }
        });
    }
}

/// Transposes `input`, of shape `[16 * n, vectors_per_row]`, into `output`, of shape `[16 * vectors_per_row, n]`.
fn transpose_matrix<S: Simd>(simd: S, input: &[F32x16], vectors_per_row: usize, output: &mut [F32x16]) {
    let block_count = input.len() / (LANES * vectors_per_row);
    kernel!(simd, {
        for (block, rows) in input.chunks_exact(LANES * vectors_per_row).enumerate() {
            for (vector, output) in output.chunks_exact_mut(LANES * block_count).enumerate() {
                let mut tile = [simd.splat(0.0); LANES];
                for (index, row) in tile.iter_mut().enumerate() {
                    *row = simd.load(&rows[index * vectors_per_row + vector]);
                }
                for (index, column) in math::transpose(simd, tile).into_iter().enumerate() {
                    output[index * block_count + block] = must_cast(column);
                }
            }
        }
    });
}
