//! The indexer of block-sparse attention: caches a key for each block of tokens, and selects the top-k blocks.

use cubecl::prelude::*;
use lowbit_compute::{Attention, BlockIndexer, BlockIndexerShape, KvCacheLayout};
use lowbit_formats::Result;

use super::head_copy::{CacheTarget, HeadCopier};
use super::indexer::IndexerInputs;
use super::kv_layout::{CacheView, CacheViewArgs, load_pair};
use super::metadata::{AttentionBatch, AttentionMetadata, AttentionMetadataArgs};
use super::norm_rope::{HeadNorm, HeadSlice};
use crate::buffer::Buffer;
use crate::launch::{LaunchConfig, kernel_params};
use crate::ptx::wait_for_grid_dependency;
use crate::{Gpu, TemporaryBuffers, Workspace};

/// Caches the new tokens' indexer keys, and overwrites `workspace.attention.block_selection`.
pub fn select_blocks(
    gpu: &Gpu,
    workspace: &mut Workspace,
    layer: &Attention<Gpu>,
    indexer: &BlockIndexer<Gpu>,
    qkv: &Buffer,
    batch: &AttentionBatch,
) -> Result<()> {
    let &BlockIndexer { head_count, top_k, query_norm, key_norm, block_rope_table } = indexer;
    let BlockIndexerShape { head_dim, block_size } = layer.cache.indexer.expect("an indexer has a cache for its keys");
    let columns = layer.compute_columns().indexer_heads.expect("an indexer has columns in the input");
    assert!(qkv.row_count == batch.row_count && layer.sliding_window.is_none());

    let TemporaryBuffers { input: queries, intermediate: mean_keys, .. } = &mut workspace.temporaries;
    let get_cache = |section: usize| {
        let layer_index = section * layer.cache.layer_count + layer.layer_index;
        workspace.pools.get_layer_cache(gpu, KvCacheLayout::Gqa(layer.cache), layer_index)
    };
    let token_keys = get_cache(1);
    let block_keys = get_cache(2);
    let copier = HeadCopier { gpu, metadata: batch.to_kernel_args(gpu), rope_table: layer.rope_table };

    // Each token's key is cached too, so that a block can be completed after a rollback to any position.
    let token_key = HeadSlice::from_single_head(columns.get_range(head_count).start, head_dim);
    copier.copy_to_cache(qkv, token_key, CacheTarget::new(token_keys))?;

    mean_keys.set_shape(gpu, batch.row_count, head_dim)?;
    let args = AverageArgs {
        metadata: copier.metadata,
        token_keys: token_keys.to_kernel_args(),
        block_size,
        pair_count: token_keys.entry_layout.pair_count,
        mean_keys: mean_keys.get_memory(gpu),
    };
    let config = LaunchConfig::from_matrix_shape(batch.row_count, args.pair_count);
    gpu.launch_kernel(average_keys_kernel::expand, token_keys.entry_layout.is_f32, config, args)?;

    let block_key = HeadSlice {
        norm: Some(HeadNorm::from_rms_norm(key_norm)),
        rope_style: block_rope_table.map(|_| layer.rope_style),
        ..HeadSlice::from_single_head(0, head_dim)
    };
    let block_target = CacheTarget { block_size, ..CacheTarget::new(block_keys) };
    HeadCopier { rope_table: block_rope_table, ..copier }.copy_to_cache(mean_keys, block_key, block_target)?;

    let query_heads = HeadSlice {
        norm: Some(HeadNorm::from_rms_norm(query_norm)),
        rope_style: layer.rope_table.map(|_| layer.rope_style),
        ..HeadSlice::new(columns, head_count)
    };
    copier.copy_to_rows(qkv, query_heads, queries)?;

    let inputs = IndexerInputs { queries, head_count, head_weights: None, key_cache: block_keys, block_size, top_k };
    workspace.attention.block_selection.select_blocks(gpu, batch, &inputs, &mut workspace.attention.partials)
}

kernel_params! {
    struct AverageParams / AverageArgs {
        metadata: AttentionMetadata / AttentionMetadataArgs,
        token_keys: CacheView / CacheViewArgs,
        block_size: usize,
        pair_count: usize,
        /// `[tokens, pair_count, 2]`. A row is meaningful only if its token is the last of its block.
        mean_keys: Box<[f32]>,
    }
}

/// Each thread averages one channel pair over the block of one token.
#[cube]
fn average_keys_kernel(mut params: AverageParams, #[comptime] is_f32: bool) {
    let row = CUBE_POS_Y as usize;
    let pair = ABSOLUTE_POS_X as usize;
    let last_slot = params.metadata.load_token(row).slot;
    wait_for_grid_dependency();

    if pair < params.pair_count {
        let mut even_sum = 0f32;
        let mut odd_sum = 0f32;
        for slot in last_slot - last_slot % params.block_size..last_slot + 1 {
            let key = load_pair(&params.token_keys.words, params.token_keys.locate_entry(slot, 0usize), pair, is_f32);
            even_sum += key.even;
            odd_sum += key.odd;
        }
        let offset = 2 * (row * params.pair_count + pair);
        params.mean_keys[offset] = even_sum / f32::cast_from(params.block_size);
        params.mean_keys[offset + 1] = odd_sum / f32::cast_from(params.block_size);
    }
}
