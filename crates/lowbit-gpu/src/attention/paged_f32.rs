//! Portable paged attention in f32, for both GQA and MLA.
//!
//! A block handles one query, and iterates over tiles of [`BLOCK_DIM`] keys with online softmax. In each tile, a thread
//! first scores one key, and then accumulates a few channels of all the tile's values.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::indexer::{SelectedBlocks, SelectedBlocksArgs, Selection};
use super::kv_layout::{CacheView, CacheViewArgs, KvEntryLayout, LayerCache, load_pair};
use super::merge::{MASKED_SCORE, SoftmaxState};
use super::metadata::{AttentionBatch, KV_SPLIT_TOKENS};
use super::params::{AttentionArgs, AttentionParams};
use crate::Gpu;
use crate::buffer::{Buffer, get_optional_memory};
use crate::launch::{LaunchConfig, MAX_GRID_DIM, kernel_params};
use crate::math::{create_zeroed_array, exp2};
use crate::ptx::wait_for_grid_dependency;

/// Threads per block, and keys per tile.
const BLOCK_DIM: usize = 64;
/// The cost of one MAC relative to a matmul's, for sizing submissions. Here every MAC needs a load of its own.
pub const RELATIVE_MAC_COST: usize = 8;

/// The inputs of the portable kernel that the tensor-core kernel does not have.
pub struct PortableAttention<'a> {
    pub entry_layout: KvEntryLayout,
    /// `[tokens, heads, qk_rope_head_dim]`. It is set for MLA, in which one cache entry serves as both key and value.
    pub rope_queries: Option<&'a Buffer>,
    pub selection: Option<&'a Selection>,
    /// `[1, heads]`
    pub sinks: Option<&'a Buffer>,
}

impl PortableAttention<'_> {
    pub fn launch_attention(&self, gpu: &Gpu, batch: &AttentionBatch, attention: AttentionArgs) -> Result<()> {
        let &Self { entry_layout, rope_queries, selection, sinks } = self;
        let selection = selection.and_then(|selection| selection.to_kernel_args(gpu));
        let head_count = attention.output.head_count;
        let kv_head_count = entry_layout.plane_count.div_ceil(2);
        assert!(sinks.is_none_or(|sinks| sinks.column_count == head_count));

        let variant = AttentionVariant {
            pair_count: entry_layout.pair_count,
            value_dim: attention.output.head_dim,
            is_f32: entry_layout.is_f32,
            is_mla: rope_queries.is_some(),
            is_sparse: selection.is_some(),
            has_sinks: sinks.is_some(),
        };
        let args = PagedF32Args {
            attention,
            cache: LayerCache { entry_layout, memory: attention.kv_cache }.to_kernel_args(),
            task_count: 0,
            queries_per_task: batch.max_queries_per_task,
            group_size: head_count / kv_head_count,
            rope_queries: get_optional_memory(gpu, rope_queries),
            selection: selection.unwrap_or(SelectedBlocksArgs::placeholder(gpu)),
            sinks: get_optional_memory(gpu, sinks),
        };

        let blocks_per_task = kv_head_count * batch.max_queries_per_task;
        let key_count = batch.max_keys_per_task.min(attention.sliding_window);
        let macs_per_task = blocks_per_task * key_count * RELATIVE_MAC_COST * 4 * entry_layout.pair_count;
        gpu.split_into_submissions(0..batch.task_count, macs_per_task, |tasks| {
            let task_count = tasks.len();
            let grid_dim = [blocks_per_task, task_count.min(MAX_GRID_DIM), task_count.div_ceil(MAX_GRID_DIM)];
            let config = LaunchConfig { grid_dim, block_dim: BLOCK_DIM };
            let attention = AttentionArgs { metadata: attention.metadata.skip_tasks(tasks.start), ..attention };
            let args = PagedF32Args { attention, task_count, ..args };
            gpu.launch_kernel(paged_attention_f32_kernel::expand, variant, config, args)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct AttentionVariant {
    /// Channel pairs per cache entry.
    pair_count: usize,
    /// A value is the first `value_dim` channels of its cache entry. `queries` supplies that many channels of a query,
    /// and `rope_queries` supplies those for the remaining pairs of the entry.
    value_dim: usize,
    is_f32: bool,
    is_mla: bool,
    is_sparse: bool,
    has_sinks: bool,
}

kernel_params! {
    struct PagedF32Params / PagedF32Args {
        attention: AttentionParams / AttentionArgs,
        cache: CacheView / CacheViewArgs,
        task_count: usize,
        /// The x axis of the grid is `[KV heads, queries_per_task]`.
        queries_per_task: usize,
        /// Query heads per KV head.
        group_size: usize,
        rope_queries: Box<[f32]>,
        selection: SelectedBlocks / SelectedBlocksArgs,
        sinks: Box<[f32]>,
    }
}

#[cube]
fn paged_attention_f32_kernel(mut params: PagedF32Params, #[comptime] variant: AttentionVariant) {
    let is_f32 = comptime!(variant.is_f32);
    let value_dim = comptime!(variant.value_dim);
    let value_pair_count = comptime!(variant.value_dim.div_ceil(2));
    let thread = UNIT_POS_X as usize;
    let head_count = params.attention.output.head_count;
    let task_index = min(CUBE_POS_Z as usize * MAX_GRID_DIM + CUBE_POS_Y as usize, params.task_count - 1);
    let task = params.attention.metadata.load_task(task_index);
    let kv_head = CUBE_POS_X as usize / params.queries_per_task;
    let query_in_task = CUBE_POS_X as usize % params.queries_per_task;
    let is_active = query_in_task < task.query_count;
    let query_index = task.first_query + min(query_in_task, task.query_count - 1);
    let head = kv_head * params.group_size + query_index % params.group_size;
    let row = task.base_row + query_index / params.group_size;
    let token = params.attention.metadata.load_token(row);

    let mut key_start = token.position + 1 - min(token.position + 1, params.attention.sliding_window);
    let mut key_end = token.position + 1;
    if comptime!(variant.is_sparse) {
        key_end = params.selection.count_keys(&token);
    }
    if token.split_count > 1 {
        key_start = max(key_start, task.split * KV_SPLIT_TOKENS);
        key_end = min(key_end, (task.split + 1) * KV_SPLIT_TOKENS);
    }
    key_end = select(is_active, key_end, 0usize);

    wait_for_grid_dependency();
    let mut query = Shared::<[f32]>::new_slice(comptime!(2 * variant.pair_count));
    for channel in range_stepped(thread, 2 * value_pair_count, BLOCK_DIM) {
        let index = row * ((head_count * value_dim).div_ceil(2) * 2) + head * value_dim + min(channel, value_dim - 1);
        query[channel] =
            select(channel < value_dim, params.attention.queries[index] * params.attention.scale_log2, 0f32);
    }
    let rope_dim = comptime!(2 * (variant.pair_count - value_pair_count));
    for channel in range_stepped(thread, rope_dim, BLOCK_DIM) {
        query[2 * value_pair_count + channel] =
            params.rope_queries[(row * head_count + head) * rope_dim + channel] * params.attention.scale_log2;
    }

    let mut scores = Shared::<[f32]>::new_slice(BLOCK_DIM);
    let mut weights = Shared::<[f32]>::new_slice(BLOCK_DIM);
    let mut value_offsets = Shared::<[usize]>::new_slice(BLOCK_DIM);
    let pairs_per_thread = comptime!(value_pair_count.div_ceil(BLOCK_DIM));
    let mut max_score = MASKED_SCORE.runtime();
    let mut denominator = 0f32;
    let mut accumulators = create_zeroed_array(comptime!(2 * pairs_per_thread));
    if comptime!(variant.has_sinks) {
        // A sink is one more key of the first split, whose value is zero.
        max_score = select(task.split == 0, params.sinks[head] * std::f32::consts::LOG2_E, max_score);
        denominator = f32::cast_from(task.split == 0);
    }

    for first_key in range_stepped(key_start, key_end, BLOCK_DIM) {
        sync_cube();
        let key_count = min(BLOCK_DIM, key_end - first_key);
        let mut score = MASKED_SCORE.runtime();
        if thread < key_count {
            let mut position = first_key + thread;
            if comptime!(variant.is_sparse) {
                position = params.selection.get_key_position(row, &token, first_key + thread);
            }
            let slot = params.attention.metadata.lookup_slot(&token, position);
            let key_offset = params.cache.locate_entry(slot, 2 * kv_head);
            value_offsets[thread] =
                params.cache.locate_entry(slot, 2 * kv_head + comptime!(usize::from(!variant.is_mla)));

            score = 0f32;
            for pair in 0..comptime!(variant.pair_count) {
                let key = load_pair(&params.cache.words, key_offset, pair, is_f32);
                score = fma(key.odd, query[2 * pair + 1], fma(key.even, query[2 * pair], score));
            }
        }
        scores[thread] = score;
        sync_cube();

        let previous_max = max_score;
        for key in 0..key_count {
            max_score = max(max_score, scores[key]);
        }
        weights[thread] = exp2(score - max_score);
        sync_cube();

        let rescale = exp2(previous_max - max_score);
        denominator *= rescale;
        #[unroll]
        for index in 0..comptime!(2 * pairs_per_thread) {
            accumulators[index] *= rescale;
        }

        // If the head is narrow, some threads have no channels.
        for key in 0..select(thread < value_pair_count, key_count, 0usize) {
            let weight = weights[key];
            denominator += weight;
            #[unroll]
            for index in 0..pairs_per_thread {
                let value_offset = value_offsets[key];
                let pair = min(index * BLOCK_DIM + thread, value_pair_count - 1);
                let value = load_pair(&params.cache.words, value_offset, pair, is_f32);
                accumulators[2 * index] = fma(weight, value.even, accumulators[2 * index]);
                accumulators[2 * index + 1] = fma(weight, value.odd, accumulators[2 * index + 1]);
            }
        }
    }

    #[unroll]
    for index in 0..comptime!(2 * pairs_per_thread) {
        let channel = 2 * (index / 2 * BLOCK_DIM + thread) + index % 2;
        if is_active && channel < value_dim {
            let softmax = SoftmaxState { max_score, denominator };
            params.attention.output.store_split(&token, task.split, head, channel, accumulators[index], softmax);
        }
    }
}
