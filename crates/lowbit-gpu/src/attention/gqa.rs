//! Causal grouped-query attention (GQA) over the paged KV cache.

use lowbit_compute::{Attention, GqaCacheShape, KvSource, QkvColumns, RmsNorm, Step};
use lowbit_formats::Result;

use super::merge::{self, AttentionOutputArgs};
use super::metadata::QueryTiling;
use super::norm_rope::{HeadNorm, HeadSlice};
use super::output_gate::apply_output_gate;
use super::paged_f32::PortableAttention;
use super::params::{AttentionArgs, UNLIMITED_KEYS};
use super::qkv::{KvHeads, QkvHeads};
use super::{AttentionWorkspace, block_indexer, paged_mma};
use crate::buffer::Buffer;
use crate::{Gpu, Workspace};

/// Returns the tiling of layers with `head_count` query heads. Both attention kernels accept it, so the layers of a
/// step may use different kernels.
pub fn select_query_tiling(shape: GqaCacheShape, head_count: usize, index_top_k: Option<usize>) -> QueryTiling {
    // A token attends to the selected blocks, and to its own block if that is incomplete.
    let count_keys = |top_k: usize| Some(top_k.saturating_add(1).saturating_mul(shape.indexer?.block_size) - 1);
    QueryTiling {
        group_size: head_count / shape.kv_head_count,
        queries_per_task: paged_mma::QUERIES_PER_BLOCK,
        max_key_count: index_top_k.and_then(count_keys),
    }
}

/// Implements [`Device::apply_attention`](lowbit_compute::Device::apply_attention).
pub fn apply_attention<'a>(
    gpu: &Gpu,
    workspace: &mut Workspace,
    layer: &Attention<'a, Gpu>,
    qkv: &Buffer,
    step: &Step<Gpu>,
    output: &mut Buffer,
) -> Result<()> {
    let &Attention {
        cache: GqaCacheShape { kv_head_count, head_dim, .. },
        layer_index,
        head_count,
        sliding_window,
        kv_source,
        query_norm,
        key_norm,
        qk_norm_scope,
        value_norm,
        rope_table,
        rope_style,
        scale,
        query_scaling,
        sinks,
        output_gate: _,
        ref indexer,
    } = layer;
    let QkvColumns { queries: query_columns, keys, values, gates, indexer_heads: _, column_count } =
        layer.compute_columns();
    let batch = &*step.metadata;
    assert!(step.group.contains_gqa_layer(layer));
    assert!(indexer.is_none() || kv_source != KvSource::Shared);
    assert_eq!(qkv.column_count, column_count);
    assert!(head_count.is_multiple_of(kv_head_count) && head_dim.is_multiple_of(2));

    if let Some(indexer) = indexer {
        block_indexer::select_blocks(gpu, workspace, layer, indexer, qkv, batch)?;
    }
    let AttentionWorkspace { queries, partials, block_selection, .. } = &mut workspace.attention;
    let cache = workspace.pools.get_layer_cache(gpu, step.group.layout, layer_index);

    let create_rotated_heads = |columns, head_count, norm: Option<&'a RmsNorm<Gpu>>| HeadSlice {
        columns,
        head_count,
        norm: norm.map(|norm| HeadNorm::Rms { norm, scope: qk_norm_scope }),
        rope_style: rope_table.map(|_| rope_style),
    };
    let heads = QkvHeads {
        input: qkv,
        rope_table,
        queries: create_rotated_heads(query_columns, head_count, query_norm),
        query_scaling,
        keys_and_values: keys.zip(values).map(|(keys, values)| KvHeads {
            keys: create_rotated_heads(keys, kv_head_count, key_norm),
            values: HeadSlice {
                norm: value_norm.map(HeadNorm::from_rms_norm),
                ..HeadSlice::new(values, kv_head_count)
            },
        }),
    };
    heads.prepare_heads(gpu, batch, cache, queries)?;

    let args = AttentionArgs {
        metadata: batch.to_kernel_args(gpu),
        queries: queries.get_memory(gpu),
        kv_cache: cache.memory,
        sliding_window: sliding_window.unwrap_or(UNLIMITED_KEYS).min(UNLIMITED_KEYS),
        scale_log2: scale * std::f32::consts::LOG2_E,
        output: AttentionOutputArgs::new(gpu, batch, head_count, head_dim, partials, output)?,
    };
    if gpu.has_tensor_cores() && paged_mma::supports_head_dim(head_dim) && sinks.is_none() && indexer.is_none() {
        paged_mma::launch_attention(gpu, batch, args, cache.entry_layout, head_count / kv_head_count)?;
    } else {
        let selection = indexer.is_some().then_some(&*block_selection);
        let attention = PortableAttention { entry_layout: cache.entry_layout, rope_queries: None, selection, sinks };
        attention.launch_attention(gpu, batch, args)?;
    }
    merge::merge_splits(gpu, batch, args.output)?;
    gates.map_or(Ok(()), |gates| apply_output_gate(gpu, batch, qkv, gates, args.output))
}
