//! Causal grouped-query attention over a paged KV cache.

use bytemuck::cast_slice_mut;

use super::MIN_TASKS_PER_THREAD;
use super::block_indexer::{BlockSelection, select_blocks};
use super::inputs::HeadReader;
use super::kv_write::write_kv_cache;
use super::query_block::QueryBlock;
use super::softmax::OnlineSoftmaxState;
use crate::cpu::buffer::Buffer;
use crate::cpu::disjoint::DisjointSlice;
use crate::cpu::matmul::{I16x32, Operand};
use crate::cpu::simd::{F32x16, LANES, Simd};
use crate::cpu::{Cpu, Workspace};
use crate::{Attention, KvSource, Step};

/// Approximate number of query rows that read a KV split while it is in cache.
const BLOCK_ROWS: usize = 48;

/// Appends the new keys and values to the cache, whose element type is `V`, and then computes attention.
pub fn apply_causal_attention<S: Simd, V: Operand>(
    simd: S,
    workspace: &mut Workspace,
    layer: &Attention<Cpu>,
    qkv: &Buffer,
    step: &mut Step<Cpu>,
    output: &mut Buffer,
) {
    let base = simd.to_base();
    let head_dim = layer.cache.head_dim;
    let columns = layer.compute_columns();
    let is_shared = layer.kv_source == KvSource::Shared;
    let row_count = if is_shared { step.metadata.output_count } else { step.metadata.token_count };
    assert!(step.group.contains_gqa_layer(layer));
    assert_eq!(qkv.shape(), (row_count, columns.column_count));
    assert!(layer.head_count.is_multiple_of(layer.cache.kv_head_count));
    assert!(layer.indexer.is_none() || (layer.sliding_window.is_none() && !is_shared));

    if let Some((keys, values)) = columns.keys.zip(columns.values) {
        let keys = HeadReader::with_qk_norm(base, workspace, layer, qkv, keys, layer.key_norm);
        let values = HeadReader::new(qkv, values, layer.value_norm);
        write_kv_cache::<_, V>(base, workspace, layer, &keys, &values, step);
    }
    let selections = match &layer.indexer {
        Some(indexer) if V::IS_QUANTIZED => select_blocks::<S, I16x32>(simd, workspace, layer, indexer, qkv, step),
        Some(indexer) => select_blocks::<_, F32x16>(base, workspace, layer, indexer, qkv, step),
        None => Vec::new(),
    };
    let queries = HeadReader::with_qk_norm(base, workspace, layer, qkv, columns.queries, layer.query_norm);
    let blocks = split_queries(layer, &queries, &selections, step);

    output.reshape(step.metadata.output_count, layer.head_count * head_dim);
    let stride = output.stride() * LANES;
    let output = DisjointSlice::new(cast_slice_mut(output.vectors_mut()));
    #[allow(unsafe_code)]
    let write_block = |block: &QueryBlock, state: &mut OnlineSoftmaxState| {
        for row in 0..block.row_count() {
            let token = block.get_token(row);
            let head_index = block.get_head_index(row);
            if let Some(sinks) = layer.sinks {
                state.add_sink(row, sinks.row(0)[head_index]);
            }
            if let Some(gates) = columns.gates {
                state.apply_gates(base, row, &qkv.row(block.input_row + token)[gates.get_range(head_index)]);
            }
            let offset = (block.output_row + token) * stride + head_index * head_dim;
            // SAFETY: each head of each token belongs to exactly one block, and each block is written once.
            state.write_normalized(base, row, unsafe { output.get_mut(offset, head_dim) });
        }
    };

    let Workspace { pool, scratch, split_states, .. } = workspace;
    let has_enough_blocks = blocks.len() >= MIN_TASKS_PER_THREAD * pool.thread_count();
    if has_enough_blocks || blocks.iter().all(|block| block.get_kv_splits().len() == 1) {
        return pool.run_tasks(scratch, blocks.len(), |scratch, index| {
            let block = &blocks[index];
            block.compute_attention::<S, V>(simd, block.get_kv_splits(), &mut scratch.attention, &mut scratch.softmax);
            write_block(block, &mut scratch.softmax);
        });
    }

    // Split-KV (flash decoding): one task per block and KV split, then a reduction in split order.
    let splits = blocks.iter().flat_map(|block| block.get_kv_splits().map(move |split| (block, split)));
    split_states.resize_with(split_states.len().max(splits.clone().count()), OnlineSoftmaxState::default);
    let mut tasks = Vec::from_iter(splits.zip(&mut *split_states));
    pool.for_each(scratch, &mut tasks, |scratch, ((block, split), state)| {
        block.compute_attention::<S, V>(simd, *split..*split + 1, &mut scratch.attention, state);
    });

    let merged = &mut scratch[0].softmax;
    let mut split_states = split_states.iter();
    for block in &blocks {
        merged.reset(block.row_count(), block.head_vector_count());
        for state in split_states.by_ref().take(block.get_kv_splits().len()) {
            merged.merge(base, 0, state);
        }
        write_block(block, merged);
    }
}

/// Splits the tokens that need an output into query blocks, ordered by KV head. `selections` is indexed by output row,
/// and is empty for dense attention. A token with a selection has a block of its own.
fn split_queries<'a>(
    layer: &'a Attention<Cpu>,
    queries: &'a HeadReader,
    selections: &'a [BlockSelection],
    step: &'a Step<Cpu>,
) -> Vec<QueryBlock<'a>> {
    let tokens_per_block = BLOCK_ROWS.div_ceil(layer.head_count / layer.cache.kv_head_count);
    let get_selection = |output_row: usize| selections.get(output_row).filter(|selection| !selection.blocks.is_empty());
    let mut blocks = Vec::new();
    for kv_head in 0..layer.cache.kv_head_count {
        for (sequence, range) in step.sequences.iter().zip(&step.metadata.queries) {
            let mut offset = 0;
            while offset < range.positions.len() {
                let output_row = range.output_row + offset;
                let token_row = range.input_row + offset;
                let max_token_count = tokens_per_block.min(range.positions.len() - offset);
                let dense_rows = (output_row..).take(max_token_count).take_while(|&row| get_selection(row).is_none());
                let token_count = dense_rows.count().max(1);
                let first_position = range.positions.start + offset;
                blocks.push(QueryBlock {
                    layer,
                    queries,
                    pages: sequence.pages,
                    selection: get_selection(output_row),
                    kv_head,
                    positions: first_position..first_position + token_count,
                    input_row: if layer.kv_source == KvSource::Shared { output_row } else { token_row },
                    rope_row: token_row,
                    output_row,
                });
                offset += token_count;
            }
        }
    }
    blocks
}
