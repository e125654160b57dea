//! Copies heads to a KV cache or to rows of their own, applying their norm and RoPE.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::kv_layout::{CacheView, CacheViewArgs, KvEntryLayout, LayerCache, store_pair};
use super::metadata::{AttentionMetadata, AttentionMetadataArgs};
use super::norm_rope::{
    HEAD_BLOCK_DIM, HeadInput, HeadInputArgs, HeadReader, HeadSlice, Heads, HeadsArgs, NormRopeVariant,
};
use crate::Gpu;
use crate::buffer::Buffer;
use crate::launch::{LaunchConfig, kernel_params};
use crate::ptx::wait_for_grid_dependency;

/// Where in a KV cache each token's head goes.
#[derive(Clone, Copy)]
pub struct CacheTarget<'a> {
    pub cache: LayerCache<'a>,
    /// The channel pair of the entry at which the head starts.
    pub first_pair: usize,
    /// Only the last token of each block of this size writes its head, starting at the entry of the block's first token.
    pub block_size: usize,
}

impl<'a> CacheTarget<'a> {
    /// Every token writes to the start of its own entry.
    pub fn new(cache: LayerCache<'a>) -> Self {
        Self { cache, first_pair: 0, block_size: 1 }
    }
}

/// Copies a [`HeadSlice`] of a buffer.
#[derive(Clone, Copy)]
pub struct HeadCopier<'a> {
    pub gpu: &'a Gpu,
    pub metadata: AttentionMetadataArgs<'a>,
    pub rope_table: Option<&'a Buffer>,
}

impl HeadCopier<'_> {
    /// Writes the only head of each token of the step to the cache.
    pub fn copy_to_cache(&self, input: &Buffer, head: HeadSlice, target: CacheTarget) -> Result<()> {
        assert_eq!(head.head_count, 1);
        self.launch_copy(input, head, target, true)
    }

    /// Makes `output` a `[rows * head_count, head_dim]` copy of the heads.
    pub fn copy_to_rows(&self, input: &Buffer, heads: HeadSlice, output: &mut Buffer) -> Result<()> {
        output.set_shape(self.gpu, input.row_count * heads.head_count, heads.columns.width)?;

        // A buffer has the layout of an f32 cache with one plane, in which the slot is the row index.
        let entry_layout = KvEntryLayout { plane_count: 1, pair_count: output.row_stride() / 2, is_f32: true };
        let target = CacheTarget::new(LayerCache { entry_layout, memory: output.get_memory(self.gpu) });
        self.launch_copy(input, heads, target, false)
    }

    fn launch_copy(&self, input: &Buffer, heads: HeadSlice, target: CacheTarget, is_paged: bool) -> Result<()> {
        let &Self { gpu, metadata, rope_table } = self;
        let CacheTarget { cache, first_pair, block_size } = target;
        let config = LaunchConfig { grid_dim: [heads.head_count, input.row_count, 1], block_dim: HEAD_BLOCK_DIM };
        let variant = CopyHeadsVariant { norm_rope: heads.get_variant(), is_f32: cache.entry_layout.is_f32, is_paged };

        let input = HeadInputArgs::new(gpu, input, rope_table);
        let heads = heads.to_kernel_args(gpu, &input);
        let args = CopyHeadsArgs { metadata, input, heads, output: cache.to_kernel_args(), first_pair, block_size };
        gpu.launch_kernel(copy_heads_kernel::expand, variant, config, args)
    }
}

kernel_params! {
    struct CopyHeadsParams / CopyHeadsArgs {
        metadata: AttentionMetadata / AttentionMetadataArgs,
        input: HeadInput / HeadInputArgs,
        heads: Heads / HeadsArgs,
        output: CacheView / CacheViewArgs,
        first_pair: usize,
        block_size: usize,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct CopyHeadsVariant {
    norm_rope: NormRopeVariant,
    is_f32: bool,
    /// Whether the output is a KV cache instead of a [`Buffer`].
    is_paged: bool,
}

/// Each block copies one head of one token.
#[cube]
fn copy_heads_kernel(mut params: CopyHeadsParams, #[comptime] variant: CopyHeadsVariant) {
    let head = CUBE_POS_X as usize;
    let row = CUBE_POS_Y as usize;
    let slot = if comptime!(variant.is_paged) {
        params.metadata.load_token(row).slot
    } else {
        row * params.heads.head_count + head
    };

    wait_for_grid_dependency();
    let reader = HeadReader::new(&params.input, &params.heads, row, row, head, comptime!(variant.norm_rope));
    if slot % params.block_size + 1 == params.block_size {
        let offset = params.output.locate_entry(slot + 1 - params.block_size, 0usize);
        for pair in range_stepped(UNIT_POS_X as usize, params.heads.head_dim.div_ceil(2), HEAD_BLOCK_DIM) {
            let values = reader.read_pair(&params.input, &params.heads, pair);
            store_pair(&mut params.output.words, offset, params.first_pair + pair, values, comptime!(variant.is_f32));
        }
    }
}
