//! Bidirectional attention over long sequences. Keys and values are packed into temporary KV pages, so that the queries
//! can use the same [tile kernel](super::tile) as causal attention.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::KV_SPLIT_TOKENS;
use super::kv_layout::{KvHead, KvHeadMut, compute_page_bytes};
use super::tile::{AttentionTile, TILE_QUERIES, quantize_queries};
use crate::cpu::buffer::{Buffer, copy_padded, grow_scratch};
use crate::cpu::disjoint::DisjointSlice;
use crate::cpu::matmul::Operand;
use crate::cpu::pool::ThreadPool;
use crate::cpu::simd::{F32x16, LANES, Simd};
use crate::cpu::{Cpu, ThreadScratch, Workspace};
use crate::{BidirectionalAttention, GqaCacheShape, HeadView, PAGE_TOKENS};

/// Number of queries that read a KV split while it is in L2.
const QUERIES_PER_TASK: usize = 384;

impl HeadView<'_, Cpu> {
    #[inline(always)]
    pub(super) fn get_head(&self, token: usize, head: usize) -> &[f32] {
        &self.buffer.row(token)[self.column_offset + head * self.head_stride..][..self.head_dim]
    }
}

/// One head of a range of queries, with exclusive access to its part of the output.
pub(super) struct QueryTask<'a> {
    pub head: usize,
    pub queries: Range<usize>,
    output: &'a DisjointSlice<'a, f32>,
    output_stride: usize,
    value_dim: usize,
}

impl QueryTask<'_> {
    /// Returns the output of query `queries.start + row`.
    #[allow(unsafe_code)]
    #[inline(always)]
    pub fn get_output(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.queries.len());
        let offset = (self.queries.start + row) * self.output_stride + self.head * self.value_dim;
        // SAFETY: each head of each query belongs to exactly one task, and `self` is borrowed mutably.
        unsafe { self.output.get_mut(offset, self.value_dim) }
    }
}

/// Sets the shape of `output`, and calls `run_task` in parallel for each head and block of queries.
pub(super) fn run_query_tasks(
    pool: &mut ThreadPool,
    scratch: &mut [ThreadScratch],
    layer: &BidirectionalAttention<Cpu>,
    output: &mut Buffer,
    run_task: impl Fn(&mut ThreadScratch, QueryTask) + Sync,
) {
    let value_dim = layer.values.head_dim;
    let output_count = layer.count_output_rows();
    let block_count = output_count.div_ceil(QUERIES_PER_TASK);
    output.reshape(output_count, layer.head_count * value_dim);
    let output_stride = output.stride() * LANES;
    let output = &DisjointSlice::new(cast_slice_mut(output.vectors_mut()));

    pool.run_tasks(scratch, layer.head_count * block_count, |scratch, index| {
        let first_query = index % block_count * QUERIES_PER_TASK;
        let queries = first_query..output_count.min(first_query + QUERIES_PER_TASK);
        run_task(scratch, QueryTask { head: index / block_count, queries, output, output_stride, value_dim });
    });
}

pub fn apply_tiled_attention<S: Simd, V: Operand>(
    simd: S,
    workspace: &mut Workspace,
    layer: &BidirectionalAttention<Cpu>,
    output: &mut Buffer,
) {
    let Workspace { pool, scratch, packed_kv, .. } = workspace;
    let shape = GqaCacheShape::new(1, 1, layer.keys.head_dim);
    let query_vector_count = layer.keys.head_dim.div_ceil(LANES);
    let value_vector_count = layer.values.head_dim.div_ceil(LANES);
    let key_count = layer.keys.buffer.row_count();
    let page_count = key_count.div_ceil(PAGE_TOKENS);
    let page_stride = compute_page_bytes::<V>(shape) / size_of::<F32x16>();

    // packed_kv: [heads, pages, page_stride]
    let packed_kv = grow_scratch(packed_kv, layer.head_count * page_count * page_stride);
    let mut pages = Vec::from_iter(packed_kv.chunks_mut(page_stride).enumerate());
    pool.for_each(scratch, &mut pages, |scratch, (index, page)| {
        let head = *index / page_count;
        let first_token = *index % page_count * PAGE_TOKENS;
        let key_and_value = grow_scratch(&mut scratch.attention.heads, query_vector_count + value_vector_count);
        let (key, value) = key_and_value.split_at_mut(query_vector_count);
        page.fill(F32x16::default());
        for mut destination in KvHeadMut::<V>::split_layer(cast_slice_mut(page), shape, 0) {
            for token in first_token..key_count.min(first_token + PAGE_TOKENS) {
                copy_padded(layer.keys.get_head(token, head), key);
                copy_padded(layer.values.get_head(token, head), value);
                destination.write_token(simd.to_base(), token - first_token, key, value);
            }
        }
    });

    let packed_kv = &*packed_kv;
    run_query_tasks(pool, scratch, layer, output, |scratch, mut task| {
        let ThreadScratch { attention: scratch, softmax: state, .. } = scratch;
        let row_count = task.queries.len();
        let queries = grow_scratch(&mut scratch.heads, row_count * query_vector_count);
        for (token, query) in task.queries.clone().zip(queries.chunks_exact_mut(query_vector_count)) {
            let query = copy_padded(layer.queries.get_head(token, task.head), query);
            query.iter_mut().for_each(|value| *value *= layer.scale);
        }
        quantize_queries::<_, V>(simd.to_base(), row_count, query_vector_count, scratch);

        state.reset(row_count, value_vector_count);
        for first_key in (0..key_count).step_by(KV_SPLIT_TOKENS) {
            let split_len = KV_SPLIT_TOKENS.min(key_count - first_key);
            let first_page = task.head * page_count + first_key / PAGE_TOKENS;
            let pages = packed_kv[first_page * page_stride..].chunks(page_stride).take(split_len.div_ceil(PAGE_TOKENS));
            let pages = pages.map(|page| KvHead::<V>::from_page(cast_slice(page), shape, 0, 0));
            let apply_mask = |_, scores: &mut [f32]| {
                if first_key + split_len == key_count {
                    scores[split_len - 1] += (layer.get_last_key_repeat_count() as f32).ln();
                    scores[split_len..].fill(f32::NEG_INFINITY);
                }
            };
            for first_row in (0..row_count).step_by(TILE_QUERIES) {
                let rows = first_row..row_count.min(first_row + TILE_QUERIES);
                let tile = AttentionTile { rows, key_count: split_len, query_vector_count, value_vector_count };
                tile.compute_attention(simd, pages.clone(), None, apply_mask, scratch);
                state.merge(simd.to_base(), first_row, &scratch.tile_state);
            }
        }

        for row in 0..row_count {
            state.write_normalized(simd.to_base(), row, task.get_output(row));
        }
    });
}
