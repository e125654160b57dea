//! The gated delta rule and Mamba-2, as a sequential scan over the tokens.
//!
//! GPUs use a chunked form for prefill, because it turns the work into matmuls for their tensor cores. It saves a CPU
//! little or nothing. For each element of a 128 x 128 state and each token, the scan takes 4 multiply-adds (3 for
//! Mamba-2) on a tile that stays in L1, and chunks of 64 tokens take 4 (2.25) and a triangular solve. The scan is also
//! independent of the chunking by construction, and can store its state after any token.

use bytemuck::{cast_slice, must_cast};

use super::block::{Block, Gates, ScanOperands};
use super::segments::{Partition, Segment, for_each_segment};
use super::state::locate_tiles;
use super::state_tile::{StreamedTile, Tile, TileUpdate, compute_tile_rows, multiply_tile, update_tile};
use crate::cpu::buffer::Buffer;
use crate::cpu::simd::streaming::StreamingWriter;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};
use crate::cpu::{Cpu, Workspace};
use crate::{RecurrentStep, Scan, ScanInputs, ScanShape};

/// Number of tokens that one tile runs before the next tile does. Their keys and queries share L1 with the tile.
const BLOCK_TOKENS: usize = 16;
/// Heads are split until a sequence has this many tasks for each thread.
const MIN_TASKS_PER_THREAD: usize = 2;

pub(in crate::cpu) fn apply_scan<S: Simd>(
    simd: S,
    workspace: &mut Workspace,
    layer: &Scan<Cpu>,
    inputs: &ScanInputs<Cpu>,
    step: &mut RecurrentStep<Cpu>,
    output: &mut Buffer,
) {
    let shape = step.layout.scan.expect("the layout of a scan's step has a scan");
    let operands = ScanOperands { layer, inputs, shape };
    let partitions = list_partitions(shape, workspace.pool.thread_count());
    let first_state_vector = locate_tiles(step.layout, layer.layer_index);
    for_each_segment(workspace, step, first_state_vector, &partitions, output, |scratch, segment| {
        scan_segment(simd, operands, &mut scratch.scan_block, segment);
    });
    assert_eq!(inputs.qkv.row_count(), output.row_count());
}

/// Divides each head into runs of whole tiles. The state is `[heads, tiles, tile rows]` for any `thread_count`.
fn list_partitions(shape: ScanShape, thread_count: usize) -> Vec<Partition> {
    let ScanShape { key_head_dim, value_head_count, value_head_dim, .. } = shape;
    let partitions_per_head = (MIN_TASKS_PER_THREAD * thread_count).div_ceil(value_head_count);
    let partition_channels = value_head_dim.div_ceil(partitions_per_head).next_multiple_of(LANES);
    let mut partitions = Vec::new();
    for head in 0..value_head_count {
        let head_end = (head + 1) * value_head_dim;
        for start in (head * value_head_dim..head_end).step_by(partition_channels) {
            let channels = start..head_end.min(start + partition_channels);
            let state_vector_count = channels.len().div_ceil(LANES) * compute_tile_rows(key_head_dim);
            partitions.push(Partition { channels, state_vector_count });
        }
    }
    partitions
}

fn scan_segment<S: Simd>(simd: S, operands: ScanOperands, block: &mut Block, segment: Segment) {
    let Segment { channels, first_row, previous_state, state, outputs } = segment;
    let tile_rows = compute_tile_rows(operands.shape.key_head_dim);

    // One token is bound by memory, so it streams from one state to the other. More tokens update a copy in place. The
    // arithmetic is the same.
    let streamed_state = previous_state.filter(|_| outputs.len() == 1);
    match previous_state {
        None => state.fill(F32x16::default()),
        Some(previous_state) if streamed_state.is_none() => state.copy_from_slice(previous_state),
        Some(_) => {}
    }

    for (block_index, outputs) in outputs.chunks_mut(BLOCK_TOKENS).enumerate() {
        let block_row = first_row + block_index * BLOCK_TOKENS;
        operands.gather_block(simd, channels.clone(), block_row..block_row + outputs.len(), block);
        if let Some(streamed_state) = streamed_state {
            let writer = &mut StreamingWriter::new(simd, state);
            for (tile_index, source) in streamed_state.chunks_exact(tile_rows).enumerate() {
                scan_tile(simd, block, tile_index, StreamedTile { source, writer });
            }
        } else {
            for (tile_index, tile) in state.chunks_exact_mut(tile_rows).enumerate() {
                scan_tile(simd, block, tile_index, tile);
            }
        }

        for (output, vectors) in outputs.iter_mut().zip(block.values.chunks_exact(block.tile_count)) {
            output.copy_from_slice(&cast_slice(vectors)[..channels.len()]);
        }
    }
}

/// Runs the tokens of `block` on the tile `tile_index` of its partition.
fn scan_tile<S: Simd>(simd: S, block: &mut Block, tile_index: usize, tile: impl Tile<S>) {
    match block.skip_weight {
        None => kernel!(simd, run_tokens::<S, true>(simd, block, tile_index, tile, 0.0)),
        Some(skip_weight) => kernel!(simd, run_tokens::<S, false>(simd, block, tile_index, tile, skip_weight)),
    }
}

/// Runs the delta rule, or else Mamba-2's rule with `skip_weight`.
#[inline(always)]
fn run_tokens<S: Simd, const IS_DELTA_RULE: bool>(
    simd: S,
    block: &mut Block,
    tile_index: usize,
    mut tile: impl Tile<S>,
    skip_weight: f32,
) {
    let Block { queries, keys, values, gates, tile_count, .. } = block;
    let key_stride = tile.get_rows().len().next_multiple_of(LANES);
    let queries: &[f32] = cast_slice(queries);
    let keys: &[f32] = cast_slice(keys);

    // `tile^T * key` for the next token. Each update computes the following one, so a token makes only one pass.
    let mut prediction = simd.splat(0.0);
    if IS_DELTA_RULE {
        prediction = multiply_tile(simd, tile.get_rows(), keys);
    }
    for (token, &Gates { decay, update_scale }) in gates.iter().enumerate() {
        let slot = &mut values[token * *tile_count + tile_index];
        let value = simd.load(slot);
        let target = if IS_DELTA_RULE { simd.mul_add(prediction, simd.splat(-decay), value) } else { value };
        let operands = TileUpdate::<S> {
            decay,
            key: &keys[token * key_stride..],
            update: simd.mul(target, simd.splat(update_scale)),
            query: &queries[token * key_stride..],
            next_key: &keys[(token + 1).min(gates.len() - 1) * key_stride..],
        };
        let products = update_tile::<S, IS_DELTA_RULE>(simd, &mut tile, &operands);
        prediction = products.prediction;
        *slot = must_cast(match IS_DELTA_RULE {
            true => products.output,
            false => simd.mul_add(value, simd.splat(skip_weight), products.output),
        });
    }
}
