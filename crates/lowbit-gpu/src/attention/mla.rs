//! Multi-head latent attention (MLA) with weight absorption: each head's query is projected into the latent space,
//! attends to the cached latents, and the result is projected to that head's value space.

use lowbit_compute::{HeadColumns, Indexer, LatentAttention, LatentInputs, MlaCacheShape, Step};
use lowbit_formats::Result;

use super::AttentionWorkspace;
use super::head_copy::{CacheTarget, HeadCopier};
use super::indexer::{IndexerInputs, Selection};
use super::merge::{self, AttentionOutputArgs};
use super::metadata::QueryTiling;
use super::norm_rope::{HeadNorm, HeadSlice};
use super::paged_f32::PortableAttention;
use super::params::{AttentionArgs, UNLIMITED_KEYS};
use crate::buffer::Buffer;
use crate::linear::multiply_per_head;
use crate::{Gpu, TemporaryBuffers, Workspace};

/// Returns the tiling of a layer's queries. All `head_count` heads share one latent, so one task covers
/// them.
pub fn select_query_tiling(head_count: usize, index_top_k: Option<usize>) -> QueryTiling {
    QueryTiling { group_size: head_count, queries_per_task: head_count, max_key_count: index_top_k }
}

/// Implements [`Device::apply_latent_attention`](lowbit_compute::Device::apply_latent_attention).
pub fn apply_attention(
    gpu: &Gpu,
    workspace: &mut Workspace,
    layer: &LatentAttention<Gpu>,
    inputs: &LatentInputs<Gpu>,
    step: &Step<Gpu>,
    selection: &mut Selection,
    output: &mut Buffer,
) -> Result<()> {
    let &LatentAttention {
        cache: MlaCacheShape { layer_count, kv_lora_rank, qk_rope_head_dim: rope_dim, index_head_dim, .. },
        layer_index,
        q_lora_rank,
        latent_norm,
        key_projection,
        value_projection,
        // Both phases use the same per-head matmul.
        prefill_row_count: _,
        ref indexer,
        rope_table,
        rope_style,
        scale,
    } = layer;
    let &LatentInputs { compressed, queries } = inputs;
    let AttentionWorkspace { queries: latent_queries, partials, .. } = &mut workspace.attention;
    let TemporaryBuffers { input: head_rows, intermediate: rope_queries, output: latent_output } =
        &mut workspace.temporaries;
    let head_count = key_projection.projection_count;
    let nope_dim = key_projection.column_count;
    let batch = &*step.metadata;
    assert!(step.group.contains_mla_layer(layer, head_count));
    assert_eq!(compressed.row_count, batch.row_count);
    assert!(rope_dim == 0 || rope_table.column_count == rope_dim);

    let copier = HeadCopier { gpu, metadata: batch.to_kernel_args(gpu), rope_table: Some(rope_table) };
    let rope_style = (rope_dim > 0).then_some(rope_style);
    let slice_heads =
        |start, stride, width, head_count| HeadSlice::new(HeadColumns { start, stride, width }, head_count);

    // Cache each token's normalized latent, followed by its RoPE key.
    let cache = workspace.pools.get_layer_cache(gpu, step.group.layout, layer_index);
    let rope_key_column = q_lora_rank + kv_lora_rank;
    let latent = HeadSlice::from_single_head(q_lora_rank, kv_lora_rank);
    let latent = HeadSlice { norm: Some(HeadNorm::from_rms_norm(latent_norm)), ..latent };
    let rope_key = HeadSlice { rope_style, ..HeadSlice::from_single_head(rope_key_column, rope_dim) };
    let rope_key_target = CacheTarget { first_pair: kv_lora_rank.div_ceil(2), ..CacheTarget::new(cache) };
    copier.copy_to_cache(compressed, latent, CacheTarget::new(cache))?;
    copier.copy_to_cache(compressed, rope_key, rope_key_target)?;

    if let Some(Indexer { cache_index, head_count, top_k, key_norm, key_bias }) = *indexer {
        let key_cache = workspace.pools.get_layer_cache(gpu, step.group.layout, layer_count + cache_index);
        let key = HeadSlice::from_single_head(rope_key_column + rope_dim, index_head_dim);
        let key = HeadSlice { norm: Some(HeadNorm::Layer { norm: key_norm, bias: key_bias }), rope_style, ..key };
        copier.copy_to_cache(compressed, key, CacheTarget::new(key_cache))?;

        let query_column = queries.column_count - head_count * index_head_dim;
        let query_heads = slice_heads(query_column, index_head_dim, index_head_dim, head_count);
        copier.copy_to_rows(queries, HeadSlice { rope_style, ..query_heads }, head_rows)?;

        let weight_columns = compressed.column_count - head_count..compressed.column_count;
        let head_weights = Some(compressed.as_view(gpu).slice_columns(weight_columns));
        let inputs = IndexerInputs { queries: head_rows, head_count, head_weights, key_cache, block_size: 1, top_k };
        selection.select_blocks(gpu, batch, &inputs, partials)?;
    }

    // Project the non-RoPE part of each query into the latent space, and rotate the RoPE part.
    let query_stride = nope_dim + rope_dim;
    let rope_part = HeadSlice { rope_style, ..slice_heads(nope_dim, query_stride, rope_dim, head_count) };
    copier.copy_to_rows(queries, slice_heads(0, query_stride, nope_dim, head_count), head_rows)?;
    multiply_per_head(gpu, &mut workspace.linear, key_projection, head_rows, latent_queries)?;
    copier.copy_to_rows(queries, rope_part, rope_queries)?;

    let args = AttentionArgs {
        metadata: batch.to_kernel_args(gpu),
        queries: latent_queries.get_memory(gpu),
        kv_cache: cache.memory,
        sliding_window: UNLIMITED_KEYS,
        scale_log2: scale * std::f32::consts::LOG2_E,
        output: AttentionOutputArgs::new(gpu, batch, head_count, kv_lora_rank, partials, latent_output)?,
    };
    let attention = PortableAttention {
        entry_layout: cache.entry_layout,
        rope_queries: Some(&*rope_queries),
        selection: Some(&*selection),
        sinks: None,
    };
    attention.launch_attention(gpu, batch, args)?;
    merge::merge_splits(gpu, batch, args.output)?;

    // Project each head's result from the latent space to its value space.
    copier.copy_to_rows(latent_output, slice_heads(0, kv_lora_rank, kv_lora_rank, head_count), head_rows)?;
    multiply_per_head(gpu, &mut workspace.linear, value_projection, head_rows, output)
}
