//! The kinds of token mixer, and the properties that they have in common.

use lowbit_compute::{KvCacheLayout, MlaCacheShape, RecurrentLayout};

use super::gqa::GqaSpec;
use super::mla::MlaSpec;
use super::recurrent::RecurrentSpec;
use super::rope::Rope;

/// The kind of token mixer in a layer.
#[derive(Clone, Debug, PartialEq)]
pub enum TokenMixer {
    /// Grouped-query attention, which includes multi-head attention.
    Gqa(GqaSpec),
    /// Multi-head latent attention.
    Mla(MlaSpec),
    /// The gated delta rule, Mamba-2 or a short convolution.
    Recurrent(RecurrentSpec),
}

impl TokenMixer {
    /// Returns whether the layer has a recurrent state instead of a KV cache.
    pub fn is_recurrent(&self) -> bool {
        matches!(self, Self::Recurrent(_))
    }

    /// Returns the number of query heads of attention, which is 0 for a recurrent layer.
    pub fn get_head_count(&self) -> usize {
        match self {
            Self::Gqa(gqa) => gqa.head_count,
            Self::Mla(mla) => mla.head_count,
            Self::Recurrent(_) => 0,
        }
    }

    /// Returns the earlier layer whose KV cache this one reads, if it has no state of its own.
    pub fn get_kv_source_layer(&self) -> Option<usize> {
        if let Self::Gqa(gqa) = self { gqa.kv_source_layer } else { None }
    }

    /// Returns the sliding window, or `None` for full attention.
    pub fn get_sliding_window(&self) -> Option<usize> {
        match self {
            Self::Gqa(gqa) => gqa.sliding_window,
            Self::Mla(_) | Self::Recurrent(_) => None,
        }
    }

    /// Returns the number of positions or blocks that sparse attention selects, or `None` for dense attention.
    pub fn get_index_top_k(&self) -> Option<usize> {
        match self {
            Self::Gqa(gqa) => gqa.indexer.map(|indexer| indexer.top_k),
            Self::Mla(mla) => mla.indexer.map(|indexer| indexer.top_k),
            Self::Recurrent(_) => None,
        }
    }

    /// Returns the rotary position embedding, or `None` for a NoPE layer.
    pub fn get_rope(&self) -> Option<&Rope> {
        match self {
            Self::Gqa(gqa) => gqa.rope.as_ref(),
            Self::Mla(mla) => Some(&mla.rope),
            Self::Recurrent(_) => None,
        }
    }

    /// Returns the layout of a KV cache with `layer_count` layers like this one, of which `indexer_count` have indexer
    /// weights. `is_int8` has no effect on latent attention.
    ///
    /// # Panics
    ///
    /// Panics if the layer is recurrent.
    pub(crate) fn build_cache_layout(&self, layer_count: usize, indexer_count: usize, is_int8: bool) -> KvCacheLayout {
        match self {
            Self::Gqa(gqa) => KvCacheLayout::Gqa(gqa.build_cache_shape(layer_count, is_int8)),
            Self::Mla(mla) => KvCacheLayout::Mla(MlaCacheShape {
                layer_count,
                kv_lora_rank: mla.kv_lora_rank,
                qk_rope_head_dim: mla.qk_rope_head_dim,
                indexer_count,
                index_head_dim: mla.indexer.map_or(0, |indexer| indexer.head_dim),
            }),
            Self::Recurrent(_) => panic!("a recurrent layer has no KV cache"),
        }
    }

    /// Returns the layout of a recurrent state with `layer_count` layers like this one, or `None` for attention.
    pub(crate) fn build_recurrent_layout(&self, layer_count: usize) -> Option<RecurrentLayout> {
        match self {
            Self::Gqa(_) | Self::Mla(_) => None,
            Self::Recurrent(recurrent) => Some(recurrent.build_layout(layer_count)),
        }
    }

    /// Returns whether the layer has indexer weights, and therefore caches indexer keys.
    pub(crate) fn has_own_indexer(&self) -> bool {
        matches!(self, Self::Mla(mla) if mla.get_own_indexer().is_some())
    }
}
