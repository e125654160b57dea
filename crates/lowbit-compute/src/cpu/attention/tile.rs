//! Attention of a few queries over one KV split: the inner kernel of both causal and tiled bidirectional attention.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::kv_layout::{KvHead, PAGE_VECTORS, SLICE_CHANNELS, SLICE_WIDTH, count_slice_vectors};
use super::quantize;
use super::softmax::{self, OnlineSoftmaxState};
use super::top_k::ScoredPosition;
use crate::PAGE_TOKENS;
use crate::cpu::buffer::grow_scratch;
use crate::cpu::matmul::{MAX_TILE_ROWS, Matmul, Operand};
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};

/// Number of queries that read a page while it is in L1.
pub const TILE_QUERIES: usize = 4 * MAX_TILE_ROWS;

/// Per-thread scratch memory.
#[derive(Default)]
pub struct Scratch {
    /// The queries of a block, or one key and one value while the cache is written.
    pub(super) heads: Vec<F32x16>,
    /// The result of [`AttentionTile::compute_attention`].
    pub(super) tile_state: OnlineSoftmaxState,
    /// The keys and values that block-sparse attention selected, for one KV split.
    pub(super) gathered_pages: Vec<F32x16>,
    /// The blocks that block-sparse attention selects from.
    pub(super) candidates: Vec<ScoredPosition>,
    pub(super) query_scales: Vec<f32>,
    pub(super) scores: Vec<F32x16>,
    numerator_scales: Vec<f32>,
    key_scales: Vec<F32x16>,
    value_scales: Vec<F32x16>,
}

/// Converts the first `query_count` queries of `scratch.heads`, of `vector_count` vectors each, into the left operand
/// of a matmul with keys of type `V`.
pub fn quantize_queries<S: Simd, V: Operand>(simd: S, query_count: usize, vector_count: usize, scratch: &mut Scratch) {
    let scales = &mut scratch.query_scales;
    scales.clear();
    if const { V::IS_QUANTIZED } {
        let queries = &mut scratch.heads[..query_count * vector_count];
        kernel!(simd, {
            for query in queries.chunks_exact_mut(vector_count) {
                if const { V::IS_INT8 } {
                    quantize::apply_hadamard_rotation(simd, query);
                }
                scales.push(quantize::quantize_to_i16(simd, query));
                quantize::pack_i16(simd, query);
            }
        });
    }
}

pub struct AttentionTile {
    /// Indices of the queries in `Scratch::heads`.
    pub rows: Range<usize>,
    /// Counted from the start of the first page.
    pub key_count: usize,
    pub query_vector_count: usize,
    pub value_vector_count: usize,
}

impl AttentionTile {
    /// Sets `scratch.tile_state` to the attention of the tile's queries over `pages`.
    ///
    /// `apply_mask(row, scores)` gets the scores of whole pages, and must set those of invisible keys to `-inf`.
    /// `next_pages` enables prefetching: pass the pages that follow `pages` if `pages` is not in cache yet.
    pub fn compute_attention<'a, S: Simd, V: Operand, Pages: Iterator<Item = KvHead<'a, V>> + Clone>(
        &self,
        simd: S,
        pages: Pages,
        mut next_pages: Option<Pages>,
        apply_mask: impl Fn(usize, &mut [f32]),
        scratch: &mut Scratch,
    ) {
        let Self { ref rows, key_count, query_vector_count, value_vector_count } = *self;
        let base = simd.to_base();
        let slice_size = count_slice_vectors::<V>();

        // scores = Q K^T: [rows, pages, PAGE_TOKENS]
        let score_stride = key_count.div_ceil(PAGE_TOKENS) * PAGE_VECTORS;
        let scores = grow_scratch(&mut scratch.scores, rows.len() * score_stride);
        let key_scales = grow_scratch(&mut scratch.key_scales, score_stride);
        let value_scales = grow_scratch(&mut scratch.value_scales, score_stride);
        let queries: &[V::Scalar] = cast_slice(&scratch.heads[rows.start * query_vector_count..]);
        for (page_index, head) in pages.clone().enumerate() {
            for (slice_index, keys) in head.keys.chunks(slice_size).enumerate() {
                let queries = &queries[slice_index * SLICE_CHANNELS / V::VALUES_PER_LANE..];
                let matmul = Matmul {
                    output_stride: score_stride,
                    accumulate: slice_index > 0,
                    prefetch: next_pages.is_some().then_some(&head.values[slice_index * slice_size..]),
                    ..Matmul::new(rows.len(), queries, query_vector_count * LANES, keys, PAGE_VECTORS)
                };
                matmul.compute_into(simd, &mut scores[page_index * PAGE_VECTORS..]);
            }
            if const { V::IS_QUANTIZED } {
                let key_scales = &mut key_scales.as_chunks_mut().0[page_index];
                let value_scales = &mut value_scales.as_chunks_mut().0[page_index];
                copy_scales(base, head.scales, key_scales, value_scales);
            }
        }
        for (row, scores) in rows.clone().zip(scores.chunks_exact_mut(score_stride)) {
            if const { V::IS_QUANTIZED } {
                dequantize_scores(base, scores, scratch.query_scales[row], key_scales);
            }
            apply_mask(row, cast_slice_mut(scores));
        }

        // P = exp(scores - max), in place.
        let state = &mut scratch.tile_state;
        state.reset(rows.len(), value_vector_count);
        let numerator_scales = grow_scratch(&mut scratch.numerator_scales, rows.len());
        if const { V::IS_QUANTIZED } {
            softmax::compute_quantized_numerators(base, scores, value_scales, &mut state.statistics, numerator_scales);
        } else {
            softmax::compute_softmax_numerators(base, scores, score_stride, &mut state.statistics);
        }

        // accumulators = P V: [rows, value_vector_count]
        for (page_index, head) in pages.enumerate() {
            // Slots past the last key hold stale data, which may not be finite.
            let token_count = PAGE_TOKENS.min(key_count - page_index * PAGE_TOKENS);
            let numerators = cast_slice(&scores[page_index * PAGE_VECTORS / V::VALUES_PER_LANE..]);
            let next_head = next_pages.as_mut().and_then(Pages::next).inspect(|head| head.prefetch_scales(simd));
            for (slice_index, first_vector) in (0..value_vector_count).step_by(SLICE_WIDTH).enumerate() {
                let width = SLICE_WIDTH.min(value_vector_count - first_vector);
                let values =
                    &head.values[slice_index * slice_size..][..token_count.div_ceil(V::VALUES_PER_LANE) * width];
                let matmul = Matmul {
                    output_stride: value_vector_count,
                    accumulate: page_index > 0,
                    prefetch: next_head.map(|head| &head.keys[slice_index * slice_size..]),
                    ..Matmul::new(rows.len(), numerators, score_stride * LANES, values, width)
                };
                matmul.compute_into(simd, &mut state.accumulators[first_vector..]);
            }
        }
        if const { V::IS_QUANTIZED } {
            dequantize_rows(base, &mut state.accumulators, value_vector_count, numerator_scales);
        }
    }
}

fn copy_scales<S: Simd>(
    simd: S,
    page_scales: &[[F32x16; PAGE_VECTORS]],
    key_scales: &mut [F32x16; PAGE_VECTORS],
    value_scales: &mut [F32x16; PAGE_VECTORS],
) {
    kernel!(simd, {
        *key_scales = page_scales[0];
        *value_scales = page_scales[1];
    });
}

fn dequantize_scores<S: Simd>(simd: S, scores: &mut [F32x16], query_scale: f32, key_scales: &[F32x16]) {
    kernel!(simd, quantize::dequantize_sums(simd, scores, query_scale, Some(key_scales)));
}

fn dequantize_rows<S: Simd>(simd: S, sums: &mut [F32x16], vectors_per_row: usize, row_scales: &[f32]) {
    kernel!(simd, {
        for (sums, &scale) in sums.chunks_exact_mut(vectors_per_row).zip(row_scales) {
            quantize::dequantize_sums(simd, sums, scale, None);
        }
    });
}
