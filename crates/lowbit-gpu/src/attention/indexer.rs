//! The selection of sparse attention: scores every complete block of earlier tokens cheaply, and selects the top k. In
//! DeepSeek's sparse attention, a block is one token.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::kv_layout::{CacheView, CacheViewArgs, LayerCache, load_pair};
use super::metadata::{AttentionBatch, AttentionMetadata, AttentionMetadataArgs, TokenMetadata};
use super::paged_f32::RELATIVE_MAC_COST;
use crate::Gpu;
use crate::buffer::{Buffer, ScratchBuffer};
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, kernel_params};
use crate::math::{block_reduce_sum, to_sort_key};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

pub struct IndexerInputs<'a> {
    /// `[tokens * head_count, head_dim]`, with RoPE applied.
    pub queries: &'a Buffer,
    pub head_count: usize,
    /// `[tokens, head_count]`. `None` weights all heads equally.
    pub head_weights: Option<MatrixViewArgs<'a>>,
    /// A block's key starts at the entry of its first token.
    pub key_cache: LayerCache<'a>,
    pub block_size: usize,
    pub top_k: usize,
}

/// The blocks that the most recent indexer selected for each token of a batch.
#[derive(Default)]
pub struct Selection {
    blocks: ScratchBuffer,
    /// `None` if no token of the batch has more complete blocks than the indexer selects.
    shape: Option<SelectionShape>,
}

#[derive(Clone, Copy)]
struct SelectionShape {
    block_size: usize,
    top_k: usize,
}

kernel_params! {
    pub struct SelectedBlocks / SelectedBlocksArgs {
        /// `[tokens, top_k]`, ascending. A token with at most `top_k` complete blocks attends to all of its keys, and its
        /// row is unused.
        blocks: Box<[u32]>,
        block_size: usize,
        top_k: usize,
    }
}

impl<'a> SelectedBlocksArgs<'a> {
    /// The arguments for dense attention, which never reads them.
    pub fn placeholder(gpu: &'a Gpu) -> Self {
        Self { blocks: &gpu.placeholder_buffer, block_size: 1, top_k: 0 }
    }
}

#[cube]
impl SelectedBlocks {
    /// Returns the number of blocks that `token` selects from, or zero if it needs no selection.
    fn count_candidates(&self, token: &TokenMetadata) -> usize {
        let block_count = (token.position + 1) / self.block_size;
        select(token.split_count > 0 && block_count > self.top_k, block_count, 0usize)
    }

    /// Returns the number of keys that `token` attends to.
    pub fn count_keys(&self, token: &TokenMetadata) -> usize {
        let length = token.position + 1;
        min(length / self.block_size, self.top_k) * self.block_size + length % self.block_size
    }

    /// Returns the position of key `key_index` of the `token` in `row`. Its incomplete block follows the selected ones.
    pub fn get_key_position(&self, row: usize, token: &TokenMetadata, key_index: usize) -> usize {
        let block_count = (token.position + 1) / self.block_size;
        let mut block = key_index / self.block_size;
        if block_count > self.top_k {
            let selected_block = self.blocks[row * self.top_k + min(block, self.top_k - 1)] as usize;
            block = select(block < self.top_k, selected_block, block_count);
        }
        block * self.block_size + key_index % self.block_size
    }
}

impl Selection {
    /// Returns `None` if every token attends to all of its keys.
    pub(super) fn to_kernel_args<'a>(&'a self, gpu: &'a Gpu) -> Option<SelectedBlocksArgs<'a>> {
        let SelectionShape { block_size, top_k } = self.shape?;
        Some(SelectedBlocksArgs { blocks: self.blocks.get_memory(gpu), block_size, top_k })
    }

    /// Selects the blocks of each token of `batch` that has an output row.
    pub(super) fn select_blocks(
        &mut self,
        gpu: &Gpu,
        batch: &AttentionBatch,
        inputs: &IndexerInputs,
        scratch: &mut ScratchBuffer,
    ) -> Result<()> {
        let &IndexerInputs { queries, head_count, head_weights, key_cache, block_size, top_k } = inputs;
        let row_count = batch.row_count;
        let max_block_count = batch.max_sequence_length / block_size;
        self.shape = (max_block_count > top_k).then_some(SelectionShape { block_size, top_k });
        if self.shape.is_none() {
            return Ok(());
        }

        let args = IndexerArgs {
            metadata: batch.to_kernel_args(gpu),
            first_row: 0,
            queries: queries.get_memory(gpu),
            head_count,
            head_weights: head_weights.unwrap_or(MatrixViewArgs::placeholder(gpu)),
            key_cache: key_cache.to_kernel_args(),
            // The size is rounded up, so that a growing context does not reallocate the buffer in every step.
            sort_keys: scratch.reserve(gpu, (row_count * max_block_count).next_power_of_two())?,
            max_block_count,
            selection: SelectedBlocksArgs { blocks: self.blocks.reserve(gpu, row_count * top_k)?, block_size, top_k },
        };
        let variant = ScoreVariant {
            pair_count: queries.row_stride() / 2,
            is_f32: key_cache.entry_layout.is_f32,
            has_head_weights: head_weights.is_some(),
        };
        let macs_per_row = head_count * max_block_count * RELATIVE_MAC_COST * queries.row_stride();
        gpu.split_into_submissions(0..row_count, macs_per_row, |rows| {
            let config = LaunchConfig::from_matrix_shape(rows.len(), max_block_count);
            gpu.launch_kernel(
                score_blocks_kernel::expand,
                variant,
                config,
                IndexerArgs { first_row: rows.start, ..args },
            )
        })?;

        let config = LaunchConfig { grid_dim: [row_count, 1, 1], block_dim: DEFAULT_BLOCK_DIM };
        gpu.launch_kernel(select_blocks_kernel::expand, (), config, args)
    }
}

kernel_params! {
    struct IndexerParams / IndexerArgs {
        metadata: AttentionMetadata / AttentionMetadataArgs,
        first_row: usize,
        /// `[tokens, heads, channel pairs, 2]`
        queries: Box<[f32]>,
        head_count: usize,
        head_weights: MatrixView / MatrixViewArgs,
        key_cache: CacheView / CacheViewArgs,
        /// `[tokens, max_block_count]`: the result of [`to_sort_key`] for each score.
        sort_keys: Box<[u32]>,
        max_block_count: usize,
        selection: SelectedBlocks / SelectedBlocksArgs,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ScoreVariant {
    pair_count: usize,
    is_f32: bool,
    has_head_weights: bool,
}

/// Each thread computes, for one token and one block, the sum over heads of `weight * relu(query · key)`.
#[cube]
fn score_blocks_kernel(mut params: IndexerParams, #[comptime] variant: ScoreVariant) {
    let row = params.first_row + CUBE_POS_Y as usize;
    let block = ABSOLUTE_POS_X as usize;
    let pair_count = comptime!(variant.pair_count);
    let token = params.metadata.load_token(row);
    wait_for_grid_dependency();

    if block < params.selection.count_candidates(&token) {
        let slot = params.metadata.lookup_slot(&token, block * params.selection.block_size);
        let key_offset = params.key_cache.locate_entry(slot, 0usize);
        let mut score = 0f32;
        for head in 0..params.head_count {
            let query_offset = (row * params.head_count + head) * 2 * pair_count;
            let mut dot_product = 0f32;
            for pair in 0..pair_count {
                let key = load_pair(&params.key_cache.words, key_offset, pair, comptime!(variant.is_f32));
                dot_product = fma(
                    key.odd,
                    params.queries[query_offset + 2 * pair + 1],
                    fma(key.even, params.queries[query_offset + 2 * pair], dot_product),
                );
            }
            let mut weight = 1f32;
            if comptime!(variant.has_head_weights) {
                weight = params.head_weights.get(row, head);
            }
            score = fma(max(dot_product, 0f32), weight, score);
        }
        params.sort_keys[row * params.max_block_count + block] = to_sort_key(score);
    }
}

/// Each thread block writes the top-k blocks of one token in ascending order. Ties go to the earlier block.
#[cube]
fn select_blocks_kernel(mut params: IndexerParams, #[comptime] _variant: ()) {
    let row = CUBE_POS_X as usize;
    let thread = UNIT_POS_X as usize;
    let top_k = params.selection.top_k;
    let token = params.metadata.load_token(row);
    wait_for_grid_dependency();

    // For the compaction, each thread owns a contiguous chunk of the blocks.
    let block_count = params.selection.count_candidates(&token);
    let row_offset = row * params.max_block_count;
    let chunk_size = block_count.div_ceil(DEFAULT_BLOCK_DIM);
    let chunk_start = min(thread * chunk_size, block_count);
    let chunk_end = min((thread + 1) * chunk_size, block_count);

    // Radix select: find the k-th largest sort key, one bit at a time.
    let mut threshold = 0u32;
    for bit in 0..32u32 {
        let candidate = threshold | 0x8000_0000u32 >> bit;
        let mut match_count = 0u32;
        for block in range_stepped(thread, block_count, DEFAULT_BLOCK_DIM) {
            match_count += u32::cast_from(params.sort_keys[row_offset + block] >= candidate);
        }
        let total_match_count = block_reduce_sum::<u32>(match_count, DEFAULT_BLOCK_DIM) as usize;
        threshold = select(total_match_count >= top_k, candidate, threshold);
    }

    // `[2, threads]`: the number of sort keys in each chunk that exceed the threshold, then the number that equal it.
    let mut counts = Shared::<[usize]>::new_slice(comptime!(2 * DEFAULT_BLOCK_DIM));
    let mut greater_count = 0usize;
    let mut equal_count = 0usize;
    for block in chunk_start..chunk_end {
        greater_count += usize::cast_from(params.sort_keys[row_offset + block] > threshold);
        equal_count += usize::cast_from(params.sort_keys[row_offset + block] == threshold);
    }
    counts[thread] = greater_count;
    counts[DEFAULT_BLOCK_DIM + thread] = equal_count;
    sync_cube();

    // Exclusive prefix sums of the counts give each chunk's output offset.
    let mut tie_budget = top_k;
    let mut greater_prefix = 0usize;
    let mut equal_prefix = 0usize;
    for other_thread in 0..DEFAULT_BLOCK_DIM {
        tie_budget -= counts[other_thread];
        greater_prefix += select(other_thread < thread, counts[other_thread], 0usize);
        equal_prefix += select(other_thread < thread, counts[DEFAULT_BLOCK_DIM + other_thread], 0usize);
    }

    for block in chunk_start..chunk_end {
        let sort_key = params.sort_keys[row_offset + block];
        if sort_key > threshold || (sort_key == threshold && equal_prefix < tie_budget) {
            params.selection.blocks[row * top_k + greater_prefix + min(equal_prefix, tie_budget)] = block as u32;
        }
        greater_prefix += usize::cast_from(sort_key > threshold);
        equal_prefix += usize::cast_from(sort_key == threshold);
    }
}
