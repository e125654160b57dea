//! Paged FlashAttention for GQA, in F16 on tensor cores.
//!
//! A block handles [`QUERIES_PER_BLOCK`] queries of one KV head, 16 per warp, and iterates over pages. The copy of a
//! page's keys to shared memory overlaps the previous page's `P · V`, and the copy of its values overlaps its
//! `Q · K^T`.

use cubecl::prelude::*;
use lowbit_compute::PAGE_TOKENS;
use lowbit_formats::Result;

use super::kv_layout::{KvEntryLayout, get_entry_offset};
use super::merge::{MASKED_SCORE, SoftmaxState};
use super::metadata::{AttentionBatch, KV_SPLIT_TOKENS, TokenMetadata};
use super::params::{AttentionArgs, AttentionParams};
use crate::Gpu;
use crate::launch::LaunchConfig;
use crate::math::{U32x4, create_zeroed_array};
use crate::ptx::{self, WARP_SIZE};

pub const QUERIES_PER_BLOCK: usize = 64;
/// The M dimension of `mma.m16n8k16`.
const QUERIES_PER_WARP: usize = 16;
const BLOCK_DIM: usize = QUERIES_PER_BLOCK / QUERIES_PER_WARP * WARP_SIZE;
const MAX_HEAD_DIM: usize = 256;
/// The index of a head's keys, both among its two planes of the KV cache and among the two tiles in shared memory.
const KEY_PLANE: usize = 0;
const VALUE_PLANE: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct AttentionVariant {
    entry_layout: KvEntryLayout,
    /// Query heads per KV head.
    group_size: usize,
}

impl AttentionVariant {
    fn head_dim(&self) -> usize {
        2 * self.entry_layout.pair_count
    }

    /// The row stride of shared memory, in 16-byte vectors. It is odd, so that eight rows fall in different banks.
    fn shared_stride(&self) -> usize {
        self.head_dim() / 8 + 1
    }
}

pub fn supports_head_dim(head_dim: usize) -> bool {
    head_dim.is_multiple_of(16) && head_dim <= MAX_HEAD_DIM
}

pub fn launch_attention(
    gpu: &Gpu,
    batch: &AttentionBatch,
    args: AttentionArgs,
    entry_layout: KvEntryLayout,
    group_size: usize,
) -> Result<()> {
    let variant = AttentionVariant { entry_layout, group_size };
    let kv_head_count = entry_layout.plane_count / 2;
    let macs_per_task = batch.max_keys_per_task * QUERIES_PER_BLOCK * entry_layout.plane_count * variant.head_dim();

    gpu.split_into_submissions(0..batch.task_count, macs_per_task, |tasks| {
        let config = LaunchConfig { grid_dim: [kv_head_count, tasks.len(), 1], block_dim: BLOCK_DIM };
        let args = AttentionArgs { metadata: args.metadata.skip_tasks(tasks.start), ..args };
        gpu.launch_kernel(paged_attention_mma_kernel::expand, variant, config, args)
    })
}

#[cube]
fn paged_attention_mma_kernel(mut params: AttentionParams, #[comptime] variant: AttentionVariant) {
    let head_dim = comptime!(variant.head_dim());
    let group_size = comptime!(variant.group_size);
    let kv_head = CUBE_POS_X as usize;
    let task = params.metadata.load_task(CUBE_POS_Y as usize);
    let warp = UNIT_POS_X as usize / WARP_SIZE;
    let lane = UNIT_POS_X as usize % WARP_SIZE;

    // The keys range from the page where the first query's window starts to the last query's position.
    let base_token = params.metadata.load_token(task.base_row);
    let first_query_end = params.metadata.load_token(task.base_row + task.first_query / group_size).position + 1;
    let mut key_start = (first_query_end - min(first_query_end, params.sliding_window)) / PAGE_TOKENS * PAGE_TOKENS;
    let last_row = task.base_row + (task.first_query + task.query_count - 1) / group_size;
    let mut key_end = params.metadata.load_token(last_row).position + 1;
    if base_token.split_count > 1 {
        key_start = max(key_start, task.split * KV_SPLIT_TOKENS);
        key_end = min(key_end, (task.split + 1) * KV_SPLIT_TOKENS);
    }

    // A lane holds two queries, indexed by `half`. Indices beyond the task are clamped to its last query.
    let mut query_indices = Sequence::<usize>::new();
    let mut tokens = Sequence::<TokenMetadata>::new();
    #[unroll]
    for half in 0..2usize {
        let query = task.first_query + min(QUERIES_PER_WARP * warp + 8 * half + lane / 4, task.query_count - 1);
        query_indices.push(query);
        tokens.push(params.metadata.load_token(task.base_row + query / group_size));
    }

    // `[2 planes, PAGE_TOKENS, shared_stride]`
    let mut shared = Shared::<[U32x4]>::new_slice(comptime!(2 * PAGE_TOKENS * variant.shared_stride()));
    let mut slot = params.metadata.lookup_slot(&base_token, min(key_start, key_end - 1));
    ptx::wait_for_grid_dependency();
    prefetch_page(&params.kv_cache, slot, key_end - min(key_start, key_end), &mut shared, KEY_PLANE, variant);

    let mut query_fragments = Array::<u32>::new(comptime!(head_dim / 4));
    #[unroll]
    for index in 0..comptime!(head_dim / 4) {
        let query = *query_indices.index(comptime!(index % 2));
        let row = task.base_row + query / group_size;
        let head_index = row * params.output.head_count + kv_head * group_size + query % group_size;
        let offset = head_index * head_dim + 8 * (index / 2) + 2 * (lane % 4);
        query_fragments[index] = ptx::pack_f16x2(params.queries[offset], params.queries[offset + 1]);
    }

    // `[head_dim / 8, 4]`
    let mut accumulators = create_zeroed_array(comptime!(head_dim / 2));
    let mut denominators = create_zeroed_array(2usize);
    let mut max_scores = Array::<f32>::new(2usize);
    max_scores[0] = MASKED_SCORE;
    max_scores[1] = MASKED_SCORE;
    let is_warp_active = QUERIES_PER_WARP * warp < task.query_count;

    for first_key in range_stepped(key_start, key_end, PAGE_TOKENS) {
        prefetch_page(&params.kv_cache, slot, key_end - first_key, &mut shared, VALUE_PLANE, variant);
        slot = params.metadata.lookup_slot(&base_token, min(first_key + PAGE_TOKENS, key_end - 1));
        ptx::cp_async_wait_group(1usize);
        sync_cube();

        // `[PAGE_TOKENS / 8, 4]`
        let mut scores = create_zeroed_array(comptime!(PAGE_TOKENS / 2));
        if is_warp_active {
            compute_scores(&query_fragments, &shared, &mut scores, variant);
        }
        sync_cube();
        let remaining_key_count = key_end - min(first_key + PAGE_TOKENS, key_end);
        prefetch_page(&params.kv_cache, slot, remaining_key_count, &mut shared, KEY_PLANE, variant);

        #[unroll]
        for half in 0..2usize {
            let key_distance = tokens.index(half).position - first_key - 2 * (lane % 4);
            let rescale = update_softmax(&mut scores, half, key_distance, &params, &mut max_scores, &mut denominators);
            #[unroll]
            for index in 0..comptime!(head_dim / 4) {
                accumulators[index / 2 * 4 + 2 * half + index % 2] *= rescale;
            }
        }
        ptx::cp_async_wait_group(1usize);
        sync_cube();

        if is_warp_active {
            accumulate_values(&scores, &shared, &mut accumulators, variant);
        }
        sync_cube();
    }
    ptx::cp_async_wait_group(0usize);

    #[unroll]
    for half in 0..2usize {
        let mut denominator = denominators[half];
        denominator += plane_shuffle_xor(denominator, 1);
        denominator += plane_shuffle_xor(denominator, 2);
        if QUERIES_PER_WARP * warp + 8 * half + lane / 4 < task.query_count {
            let head = kv_head * group_size + *query_indices.index(half) % group_size;
            #[unroll]
            for index in 0..comptime!(head_dim / 4) {
                let channel = index / 2 * 8 + 2 * (lane % 4) + index % 2;
                let sum = accumulators[index / 2 * 4 + 2 * half + index % 2];
                let softmax = SoftmaxState { max_score: max_scores[half], denominator };
                params.output.store_split(tokens.index(half), task.split, head, channel, sum, softmax);
            }
        }
    }
}

/// Starts the copy of one plane of the page that contains `slot`. Entries from `valid_count` on are zero-filled,
/// because their contents in the cache are unspecified.
#[cube]
fn prefetch_page(
    kv_cache: &[u32],
    slot: usize,
    valid_count: usize,
    shared: &mut Shared<[U32x4]>,
    #[comptime] plane: usize,
    #[comptime] variant: AttentionVariant,
) {
    let vectors_per_entry = comptime!(variant.head_dim() / 8);
    let first_slot = slot / PAGE_TOKENS * PAGE_TOKENS;
    let page_offset = get_entry_offset(first_slot, 2 * CUBE_POS_X as usize + plane, comptime!(variant.entry_layout));
    #[unroll]
    for iteration in 0..comptime!(PAGE_TOKENS * vectors_per_entry / BLOCK_DIM) {
        let vector = iteration * BLOCK_DIM + UNIT_POS_X as usize;
        let entry = vector / vectors_per_entry;
        let destination =
            (plane * PAGE_TOKENS + entry) * comptime!(variant.shared_stride()) + vector % vectors_per_entry;
        ptx::cp_async(shared, destination, kv_cache, page_offset + 4 * vector, entry < valid_count);
    }
    ptx::cp_async_commit_group();
}

/// Adds `Q · K^T` for the page in shared memory to `scores`.
#[cube]
fn compute_scores(
    queries: &Array<u32>,
    shared: &Shared<[U32x4]>,
    scores: &mut Array<f32>,
    #[comptime] variant: AttentionVariant,
) {
    let lane = UNIT_POS_X as usize % WARP_SIZE;
    #[unroll]
    for channel_tile in 0..comptime!(variant.head_dim() / 16) {
        #[unroll]
        for key_tile in 0..comptime!(PAGE_TOKENS / 16) {
            let key = 16 * key_tile + lane / 16 * 8 + lane % 8;
            let row_index = key * comptime!(variant.shared_stride()) + 2 * channel_tile + lane / 8 % 2;
            let keys = ptx::load_matrices(shared, row_index);
            ptx::mma_f16(scores, 8 * key_tile, queries, 4 * channel_tile, &keys, 0usize);
            ptx::mma_f16(scores, 8 * key_tile + 4, queries, 4 * channel_tile, &keys, 2usize);
        }
    }
}

/// The online softmax step for the lane's query `half`: replaces its `scores` with unnormalized probabilities, and
/// returns the factor that rescales its accumulators.
///
/// `key_distance` is the query's position minus that of the lane's first key. For a future key the subtraction wraps
/// around and exceeds any window, so one comparison applies both the causal mask and the sliding window.
#[cube]
fn update_softmax(
    scores: &mut Array<f32>,
    #[comptime] half: usize,
    key_distance: usize,
    params: &AttentionParams,
    max_scores: &mut Array<f32>,
    denominators: &mut Array<f32>,
) -> f32 {
    let mut new_max = max_scores[half];
    #[unroll]
    for index in 0..comptime!(PAGE_TOKENS / 4) {
        let offset = index / 2 * 4 + 2 * half + index % 2;
        let key = index / 2 * 8 + index % 2;
        let is_visible = key_distance - key < params.sliding_window;
        // A masked score is far below even the initial maximum, so that its probability is zero.
        scores[offset] = select(is_visible, scores[offset] * params.scale_log2, 2.0f32 * MASKED_SCORE);
        new_max = max(new_max, scores[offset]);
    }
    new_max = max(new_max, plane_shuffle_xor(new_max, 1));
    new_max = max(new_max, plane_shuffle_xor(new_max, 2));

    let rescale = ptx::exp2_approx(max_scores[half] - new_max);
    let mut denominator = denominators[half] * rescale;
    #[unroll]
    for index in 0..comptime!(PAGE_TOKENS / 4) {
        let offset = index / 2 * 4 + 2 * half + index % 2;
        scores[offset] = ptx::exp2_approx(scores[offset] - new_max);
        denominator += scores[offset];
    }

    max_scores[half] = new_max;
    denominators[half] = denominator;
    rescale
}

/// Adds `P · V` for the page in shared memory to `accumulators`.
#[cube]
fn accumulate_values(
    probabilities: &Array<f32>,
    shared: &Shared<[U32x4]>,
    accumulators: &mut Array<f32>,
    #[comptime] variant: AttentionVariant,
) {
    let lane = UNIT_POS_X as usize % WARP_SIZE;
    #[unroll]
    for key_tile in 0..comptime!(PAGE_TOKENS / 16) {
        let mut fragments = Array::<u32>::new(4usize);
        #[unroll]
        for index in 0..4usize {
            let offset = 8 * key_tile + 2 * index;
            fragments[index] = ptx::pack_f16x2(probabilities[offset], probabilities[offset + 1]);
        }

        #[unroll]
        for channel_tile in 0..comptime!(variant.head_dim() / 16) {
            let row_offset = (PAGE_TOKENS + 16 * key_tile + lane % 16) * comptime!(variant.shared_stride());
            let values = ptx::load_matrices_transposed(shared, row_offset + 2 * channel_tile + lane / 16);
            ptx::mma_f16(accumulators, 8 * channel_tile, &fragments, 0usize, &values, 0usize);
            ptx::mma_f16(accumulators, 8 * channel_tile + 4, &fragments, 0usize, &values, 2usize);
        }
    }
}
