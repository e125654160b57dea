//! The layout of the paged KV cache, and the device functions that address it.
//!
//! Each layer has one allocation of `[pages, planes, PAGE_TOKENS, entry]`. A **plane** holds the keys or the values of
//! one KV head. An **entry** holds one token's channels, as pairs of F16, or of f32 if the device is precise. As in
//! vLLM, a token's **slot** is its page index times `PAGE_TOKENS`, plus its offset in the page.

use cubecl::prelude::*;
use lowbit_compute::{BlockIndexerShape, KvCacheLayout, PAGE_TOKENS};

use crate::driver::DeviceMemory;
use crate::launch::kernel_params;
use crate::math::{bits_to_f32, f16_to_f32, f32_to_f16};

/// The layout of one token in one layer's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvEntryLayout {
    pub plane_count: usize,
    /// Channel pairs per entry.
    pub pair_count: usize,
    /// Whether channels are stored in f32 instead of F16.
    pub is_f32: bool,
}

impl KvEntryLayout {
    /// Returns the entry layout of each attention layer, followed by that of each indexer's token keys. Block indexers
    /// then also have their block keys, each of which spans the entries of its block's tokens.
    pub fn list_layer_layouts(cache_layout: KvCacheLayout, is_f32: bool) -> Vec<Self> {
        let create_plane = |pair_count: usize| Self { plane_count: 1, pair_count, is_f32 };
        match cache_layout {
            KvCacheLayout::Gqa(shape) => {
                let heads = Self { plane_count: 2 * shape.kv_head_count, pair_count: shape.head_dim / 2, is_f32 };
                let mut layouts = vec![heads; shape.layer_count];
                if let Some(BlockIndexerShape { head_dim, block_size }) = shape.indexer {
                    layouts.extend(vec![create_plane(head_dim.div_ceil(2)); shape.layer_count]);
                    layouts.extend(vec![create_plane(head_dim.div_ceil(2 * block_size)); shape.layer_count]);
                }
                layouts
            }
            KvCacheLayout::Mla(shape) => {
                let latent = create_plane(shape.kv_lora_rank.div_ceil(2) + shape.qk_rope_head_dim / 2);
                let indexer = create_plane(shape.index_head_dim.div_ceil(2));
                [vec![latent; shape.layer_count], vec![indexer; shape.indexer_count]].concat()
            }
        }
    }

    pub fn words_per_entry(&self) -> usize {
        self.pair_count << usize::from(self.is_f32)
    }

    pub fn words_per_page(&self) -> usize {
        self.plane_count * PAGE_TOKENS * self.words_per_entry()
    }
}

/// The part of every page that belongs to one layer or indexer.
#[derive(Clone, Copy)]
pub struct LayerCache<'a> {
    pub entry_layout: KvEntryLayout,
    pub memory: &'a DeviceMemory,
}

impl<'a> LayerCache<'a> {
    pub fn to_kernel_args(self) -> CacheViewArgs<'a> {
        CacheViewArgs {
            words: self.memory,
            plane_count: self.entry_layout.plane_count,
            words_per_entry: self.entry_layout.words_per_entry(),
        }
    }
}

kernel_params! {
    /// A [`LayerCache`] whose sizes are run-time values, so that one compiled kernel serves all shapes.
    pub struct CacheView / CacheViewArgs {
        words: Box<[u32]>,
        plane_count: usize,
        words_per_entry: usize,
    }
}

#[cube]
impl CacheView {
    pub fn locate_entry(&self, slot: usize, plane: usize) -> usize {
        get_entry_index(slot, plane, self.plane_count) * self.words_per_entry
    }
}

/// Channels `2 i` and `2 i + 1` of a head.
#[derive(CubeType)]
pub struct ChannelPair {
    pub even: f32,
    pub odd: f32,
}

/// Returns the number of entries that precede the one for `slot` in `plane`.
#[cube]
pub fn get_entry_index(slot: usize, plane: usize, plane_count: usize) -> usize {
    (slot / PAGE_TOKENS * plane_count + plane) * PAGE_TOKENS + slot % PAGE_TOKENS
}

/// Returns the index of the first word of the entry for `slot` in `plane`.
#[cube]
pub fn get_entry_offset(slot: usize, plane: usize, #[comptime] layout: KvEntryLayout) -> usize {
    get_entry_index(slot, plane, comptime!(layout.plane_count)) * comptime!(layout.words_per_entry())
}

#[cube]
pub fn load_pair(cache: &[u32], entry_offset: usize, pair: usize, #[comptime] is_f32: bool) -> ChannelPair {
    if comptime!(is_f32) {
        ChannelPair {
            even: bits_to_f32(cache[entry_offset + 2 * pair]),
            odd: bits_to_f32(cache[entry_offset + 2 * pair + 1]),
        }
    } else {
        let word = cache[entry_offset + pair];
        ChannelPair { even: f16_to_f32(word), odd: f16_to_f32(word >> 16) }
    }
}

#[cube]
pub fn store_pair(cache: &mut [u32], entry_offset: usize, pair: usize, values: ChannelPair, #[comptime] is_f32: bool) {
    if comptime!(is_f32) {
        cache[entry_offset + 2 * pair] = u32::reinterpret(values.even);
        cache[entry_offset + 2 * pair + 1] = u32::reinterpret(values.odd);
    } else {
        cache[entry_offset + pair] = f32_to_f16(values.even) | f32_to_f16(values.odd) << 16;
    }
}
