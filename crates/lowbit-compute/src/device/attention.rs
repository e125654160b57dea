//! Causal attention layers and their paged KV caches.

use std::sync::Arc;

use super::{Device, RmsNorm};

/// Number of tokens in a KV cache page.
pub const PAGE_TOKENS: usize = 64;

/// The kind and shape of a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvCacheLayout {
    /// The cache of [`Attention`](super::Attention) layers.
    Gqa(GqaCacheShape),
    /// The cache of [`LatentAttention`] layers.
    Mla(MlaCacheShape),
}

/// The shape of a grouped-query attention (GQA) cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GqaCacheShape {
    /// Number of attention layers.
    pub layer_count: usize,
    /// Number of KV heads per layer.
    pub kv_head_count: usize,
    /// Number of channels per head.
    pub head_dim: usize,
    /// Whether keys and values may be stored as int8, which is accurate only if the keys have no outlier channels.
    pub allows_int8: bool,
    /// Set if every layer also caches the keys of a [`BlockIndexer`](super::BlockIndexer).
    pub indexer: Option<BlockIndexerShape>,
}

impl GqaCacheShape {
    /// Creates a shape without int8 and without an indexer.
    pub const fn new(layer_count: usize, kv_head_count: usize, head_dim: usize) -> Self {
        Self { layer_count, kv_head_count, head_dim, allows_int8: false, indexer: None }
    }
}

/// The shape of the cached keys of a [`BlockIndexer`](super::BlockIndexer).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockIndexerShape {
    /// Number of channels in the indexer's key and in each of its query heads.
    pub head_dim: usize,
    /// Number of tokens in a block. It is even and divides [`PAGE_TOKENS`].
    pub block_size: usize,
}

/// The shape of a multi-head latent attention (MLA) cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MlaCacheShape {
    /// Number of attention layers.
    pub layer_count: usize,
    /// Number of channels in a latent.
    pub kv_lora_rank: usize,
    /// Number of channels in the RoPE key, which all heads share.
    pub qk_rope_head_dim: usize,
    /// Number of layers that have an [`Indexer`].
    pub indexer_count: usize,
    /// Number of channels in an indexer's key and in each of its query heads.
    pub index_head_dim: usize,
}

/// The RoPE layout: which two channels of a head form a rotated pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RopeStyle {
    /// Channels `i` and `i + rotary_dim / 2`, as in GPT-NeoX.
    Neox,
    /// Channels `2 * i` and `2 * i + 1`, as in GPT-J.
    Interleaved,
}

/// A multi-head latent attention layer, in which the keys and values of all heads are projections of one cached latent.
pub struct LatentAttention<'a, D: Device> {
    /// The shape of the sequences' pages.
    pub cache: MlaCacheShape,
    /// This layer's index within those pages.
    pub layer_index: usize,
    /// Number of columns of [`LatentInputs::compressed`] that precede the latent.
    pub q_lora_rank: usize,
    /// Applied to the latent before it is cached.
    pub latent_norm: &'a RmsNorm<D>,
    /// One projection per head, from the non-RoPE part of its query to the latent space.
    pub key_projection: &'a D::Matrix,
    /// One projection per head, from the latent space to its value.
    pub value_projection: &'a D::Matrix,
    /// Like [`Linear::prefill_row_count`](super::Linear::prefill_row_count), counted among the output rows.
    pub prefill_row_count: usize,
    /// Set if this layer selects the positions to attend to.
    pub indexer: Option<Indexer<'a, D>>,
    /// Shape `[tokens, qk_rope_head_dim]`: the cosines of all pairs' angles, then their sines.
    pub rope_table: &'a D::Buffer,
    /// The channel pairs that `rope_table` rotates.
    pub rope_style: RopeStyle,
    /// Multiplies the attention scores before the softmax.
    pub scale: f32,
}

/// A sparse-attention indexer. It selects the positions with the largest sum over its heads of
/// `weight * relu(dot(query, key))`. RoPE applies to the first `qk_rope_head_dim` channels of its queries and keys.
pub struct Indexer<'a, D: Device> {
    /// This indexer's index among those in the cache.
    pub cache_index: usize,
    /// Number of query heads.
    pub head_count: usize,
    /// Maximum number of positions to select. A tie goes to the earlier position.
    pub top_k: usize,
    /// Applied to the key after subtracting its mean. Together with `key_bias`, this is a LayerNorm.
    pub key_norm: &'a RmsNorm<D>,
    /// Shape `[1, index_head_dim]`. It is added to the key after `key_norm`.
    pub key_bias: &'a D::Buffer,
}

/// The inputs of a [`LatentAttention`] layer, with one row per token.
pub struct LatentInputs<'a, D: Device> {
    /// The compressed query, the latent and the RoPE key, followed by the indexer's key and head weights, if any.
    pub compressed: &'a D::Buffer,
    /// The non-RoPE and RoPE parts of each query head, followed by the indexer's queries, if any.
    pub queries: &'a D::Buffer,
}

/// One sequence of a batch.
pub struct Sequence<'a, D: Device> {
    /// Enough pages for `cached_token_count + new_token_count` tokens. Pages that receive new tokens must not be
    /// shared.
    pub pages: &'a mut [Arc<D::Page>],
    /// Number of tokens that are already in the cache.
    pub cached_token_count: usize,
    /// Number of tokens to append in this step.
    pub new_token_count: usize,
    /// Number of trailing new tokens that need an attention output.
    pub output_count: usize,
    /// Whether the new tokens are prefill tokens, which may use a different kernel and rounding than decode tokens.
    pub is_prefill: bool,
}
