//! Prepares the input of grouped-query attention: applies the norms and RoPE, and writes the KV cache.

use cubecl::prelude::*;
use lowbit_compute::QueryScaling;
use lowbit_formats::Result;

use super::kv_layout::{CacheView, CacheViewArgs, LayerCache, store_pair};
use super::metadata::{AttentionBatch, AttentionMetadata, AttentionMetadataArgs};
use super::norm_rope::{
    HEAD_BLOCK_DIM, HeadInput, HeadInputArgs, HeadReader, HeadSlice, Heads, HeadsArgs, NormRopeVariant,
};
use super::params::UNLIMITED_KEYS;
use crate::Gpu;
use crate::buffer::Buffer;
use crate::launch::{LaunchConfig, kernel_params};
use crate::ptx::wait_for_grid_dependency;

pub struct QkvHeads<'a> {
    pub input: &'a Buffer,
    pub rope_table: Option<&'a Buffer>,
    pub queries: HeadSlice<'a>,
    pub query_scaling: Option<QueryScaling>,
    /// `None` if another layer has cached them. `input` then has one row per output row instead of one per token.
    pub keys_and_values: Option<KvHeads<'a>>,
}

#[derive(Clone, Copy)]
pub struct KvHeads<'a> {
    pub keys: HeadSlice<'a>,
    pub values: HeadSlice<'a>,
}

impl QkvHeads<'_> {
    /// Makes `queries` `[tokens, heads * head_dim]`, and appends the keys and values to `cache`.
    pub fn prepare_heads(
        &self,
        gpu: &Gpu,
        batch: &AttentionBatch,
        cache: LayerCache,
        queries: &mut Buffer,
    ) -> Result<()> {
        let &Self { input, rope_table, queries: query_heads, query_scaling, keys_and_values } = self;
        let writes_kv = keys_and_values.is_some();
        assert_eq!(input.row_count, if writes_kv { batch.row_count } else { batch.output_count });
        assert!(rope_table.is_none_or(|table| table.row_count == batch.row_count));
        queries.set_shape(gpu, batch.row_count, query_heads.head_count * query_heads.columns.width)?;
        if input.row_count == 0 {
            return Ok(());
        }

        // Without keys and values, the grid has no block that reads their arguments.
        let KvHeads { keys, values } = keys_and_values.unwrap_or(KvHeads { keys: query_heads, values: query_heads });
        let variant = QkvPrepareVariant {
            query: query_heads.get_variant(),
            key: keys.get_variant(),
            value: values.get_variant(),
            has_query_scaling: query_scaling.is_some(),
            writes_kv,
            is_f32: cache.entry_layout.is_f32,
        };
        let head_input = HeadInputArgs::new(gpu, input, rope_table);
        let args = QkvPrepareArgs {
            metadata: batch.to_kernel_args(gpu),
            input: head_input,
            last_input_row: input.row_count - 1,
            query_heads: query_heads.to_kernel_args(gpu, &head_input),
            key_heads: keys.to_kernel_args(gpu, &head_input),
            value_heads: values.to_kernel_args(gpu, &head_input),
            scaling_beta: query_scaling.map_or(0.0, |scaling| scaling.beta),
            scaling_interval: query_scaling.map_or(1, |scaling| scaling.interval.min(UNLIMITED_KEYS)),
            queries: queries.get_memory(gpu),
            cache: cache.to_kernel_args(),
        };
        let head_count = query_heads.head_count + if writes_kv { keys.head_count } else { 0 };
        let config = LaunchConfig { grid_dim: [head_count, batch.row_count, 1], block_dim: HEAD_BLOCK_DIM };
        gpu.launch_kernel(prepare_qkv_kernel::expand, variant, config, args)
    }
}

kernel_params! {
    struct QkvPrepareParams / QkvPrepareArgs {
        metadata: AttentionMetadata / AttentionMetadataArgs,
        input: HeadInput / HeadInputArgs,
        last_input_row: usize,
        query_heads: Heads / HeadsArgs,
        key_heads: Heads / HeadsArgs,
        value_heads: Heads / HeadsArgs,
        scaling_beta: f32,
        scaling_interval: usize,
        queries: Box<[f32]>,
        cache: CacheView / CacheViewArgs,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct QkvPrepareVariant {
    query: NormRopeVariant,
    key: NormRopeVariant,
    value: NormRopeVariant,
    has_query_scaling: bool,
    writes_kv: bool,
    is_f32: bool,
}

/// Each block applies the norm and RoPE to one head of one token. A query head goes to `queries`, and a key head goes
/// to the KV cache together with its value head.
#[cube]
fn prepare_qkv_kernel(mut params: QkvPrepareParams, #[comptime] variant: QkvPrepareVariant) {
    let head = CUBE_POS_X as usize;
    let row = CUBE_POS_Y as usize;
    let thread = UNIT_POS_X as usize;
    let head_count = params.query_heads.head_count;
    let head_dim = params.query_heads.head_dim;
    let token = params.metadata.load_token(row);

    wait_for_grid_dependency();
    if head < head_count {
        // The query of a token without an output row is never read, so it may come from any input row.
        let input_row = if comptime!(variant.writes_kv) { row } else { min(token.output_row, params.last_input_row) };
        let reader =
            HeadReader::new(&params.input, &params.query_heads, input_row, row, head, comptime!(variant.query));
        let mut scale = 1f32;
        if comptime!(variant.has_query_scaling) {
            scale += params.scaling_beta * f32::cast_from(1 + token.position / params.scaling_interval).ln();
        }
        for pair in range_stepped(thread, head_dim / 2, HEAD_BLOCK_DIM) {
            let offset = (row * head_count + head) * head_dim + 2 * pair;
            let query = reader.read_pair(&params.input, &params.query_heads, pair);
            params.queries[offset] = query.even * scale;
            params.queries[offset + 1] = query.odd * scale;
        }
    } else {
        write_kv_head(&mut params, row, head - head_count, token.slot, variant);
    }
}

#[cube]
fn write_kv_head(
    params: &mut QkvPrepareParams,
    row: usize,
    kv_head: usize,
    slot: usize,
    #[comptime] variant: QkvPrepareVariant,
) {
    let keys = HeadReader::new(&params.input, &params.key_heads, row, row, kv_head, comptime!(variant.key));
    let values = HeadReader::new(&params.input, &params.value_heads, row, row, kv_head, comptime!(variant.value));
    let key_offset = params.cache.locate_entry(slot, 2 * kv_head);
    let value_offset = params.cache.locate_entry(slot, 2 * kv_head + 1);
    for pair in range_stepped(UNIT_POS_X as usize, params.key_heads.head_dim / 2, HEAD_BLOCK_DIM) {
        let key = keys.read_pair(&params.input, &params.key_heads, pair);
        let value = values.read_pair(&params.input, &params.value_heads, pair);
        store_pair(&mut params.cache.words, key_offset, pair, key, comptime!(variant.is_f32));
        store_pair(&mut params.cache.words, value_offset, pair, value, comptime!(variant.is_f32));
    }
}
