//! Bidirectional attention on tensor cores. The keys and values are packed into pages, and the causal kernel runs with
//! every query at the last position, so that no key is masked.

use cubecl::prelude::*;
use lowbit_compute::{BidirectionalAttention, PAGE_TOKENS};
use lowbit_formats::Result;

use super::bidirectional_f32::{HeadOperand, HeadOperandArgs};
use super::kv_layout::{ChannelPair, KvEntryLayout, get_entry_offset, store_pair};
use super::merge::AttentionOutputArgs;
use super::params::{AttentionArgs, UNLIMITED_KEYS};
use super::{AttentionWorkspace, paged_mma};
use crate::Gpu;
use crate::buffer::Buffer;
use crate::launch::{LaunchConfig, get_linear_thread_index, kernel_params};
use crate::ptx::wait_for_grid_dependency;

/// Returns whether the GPU has tensor cores, and the tensor-core kernel supports the heads of `layer`.
pub fn supports_layer(gpu: &Gpu, layer: &BidirectionalAttention<Gpu>) -> bool {
    let head_dim = layer.keys.head_dim;
    gpu.has_tensor_cores() && paged_mma::supports_head_dim(head_dim) && layer.values.head_dim == head_dim
}

/// Computes attention over a single sequence.
pub fn apply_attention(
    gpu: &Gpu,
    workspace: &mut AttentionWorkspace,
    layer: &BidirectionalAttention<Gpu>,
    output: &mut Buffer,
) -> Result<()> {
    let &BidirectionalAttention { head_count, ref queries, ref keys, ref values, .. } = layer;
    let head_dim = keys.head_dim;
    let output_count = layer.count_output_rows();

    let AttentionWorkspace { bidirectional_batch: batch, queries: packed_queries, partials, packed_kv, .. } = workspace;
    let last_key_row = keys.buffer.row_count - 1;
    let key_count = last_key_row + layer.get_last_key_repeat_count();
    let layout = KvEntryLayout { plane_count: 2 * head_count, pair_count: head_dim / 2, is_f32: false };
    let kv_cache = packed_kv.reserve(gpu, key_count.div_ceil(PAGE_TOKENS) * layout.words_per_page())?;
    packed_queries.set_shape(gpu, output_count, head_count * head_dim)?;

    let pack_args = PackQkvArgs {
        queries: HeadOperandArgs::new(gpu, queries, head_count),
        keys: HeadOperandArgs::new(gpu, keys, head_count),
        values: HeadOperandArgs::new(gpu, values, head_count),
        query_count: output_count,
        key_count,
        last_key_row,
        packed_queries: packed_queries.get_memory(gpu),
        kv_cache,
    };
    let config = LaunchConfig::from_thread_count(output_count.max(key_count) * head_count * layout.pair_count);
    gpu.launch_kernel(pack_qkv_kernel::expand, layout, config, pack_args)?;

    batch.upload_bidirectional(gpu, output_count, key_count, paged_mma::QUERIES_PER_BLOCK)?;
    let args = AttentionArgs {
        metadata: batch.to_kernel_args(gpu),
        queries: packed_queries.get_memory(gpu),
        kv_cache,
        sliding_window: UNLIMITED_KEYS,
        scale_log2: layer.scale * std::f32::consts::LOG2_E,
        output: AttentionOutputArgs::new(gpu, batch, head_count, head_dim, partials, output)?,
    };
    paged_mma::launch_attention(gpu, batch, args, layout, 1)
}

kernel_params! {
    struct PackQkvParams / PackQkvArgs {
        queries: HeadOperand / HeadOperandArgs,
        keys: HeadOperand / HeadOperandArgs,
        values: HeadOperand / HeadOperandArgs,
        query_count: usize,
        /// Includes the repeats of the last key.
        key_count: usize,
        last_key_row: usize,
        packed_queries: Box<[f32]>,
        kv_cache: Box<[u32]>,
    }
}

/// Each thread packs one channel pair of one head of one token.
#[cube]
fn pack_qkv_kernel(mut params: PackQkvParams, #[comptime] layout: KvEntryLayout) {
    let index = get_linear_thread_index();
    let pair_count = comptime!(layout.pair_count);
    let head_count = comptime!(layout.plane_count / 2);
    let token = index / pair_count / head_count;
    let head = index / pair_count % head_count;
    let pair = index % pair_count;
    wait_for_grid_dependency();

    if token < params.query_count {
        params.packed_queries[2 * index] = params.queries.load_channel(token, head, 2 * pair);
        params.packed_queries[2 * index + 1] = params.queries.load_channel(token, head, 2 * pair + 1);
    }
    if token < params.key_count {
        let row = min(token, params.last_key_row);
        let key = load_channel_pair(&params.keys, row, head, pair);
        let value = load_channel_pair(&params.values, row, head, pair);
        store_pair(&mut params.kv_cache, get_entry_offset(token, 2 * head, layout), pair, key, false);
        store_pair(&mut params.kv_cache, get_entry_offset(token, 2 * head + 1, layout), pair, value, false);
    }
}

#[cube]
fn load_channel_pair(operand: &HeadOperand, row: usize, head: usize, pair: usize) -> ChannelPair {
    ChannelPair { even: operand.load_channel(row, head, 2 * pair), odd: operand.load_channel(row, head, 2 * pair + 1) }
}
