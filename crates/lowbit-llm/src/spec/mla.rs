//! The sizes and options of multi-head latent attention.

use lowbit_compute::RopeStyle;

use super::layer::NormSpec;
use super::rope::Rope;

/// Multi-head latent attention (MLA).
#[derive(Clone, Debug, PartialEq)]
pub struct MlaSpec {
    /// The number of heads.
    pub head_count: usize,
    /// The size of the compressed query. `None` if queries are projected directly from the layer's input.
    pub q_lora_rank: Option<usize>,
    /// The size of the latent from which keys and values are projected.
    pub kv_lora_rank: usize,
    /// The number of channels without RoPE in a query or key head.
    pub qk_nope_head_dim: usize,
    /// The number of channels with RoPE in a query or key head.
    pub qk_rope_head_dim: usize,
    /// The number of channels in a value head.
    pub v_head_dim: usize,
    /// The rotary position embedding.
    pub rope: Rope,
    /// Which two channels of a head form a rotated pair.
    pub rope_style: RopeStyle,
    /// The scale on attention scores before the softmax.
    pub softmax_scale: f32,
    /// Whether the down projections and the output projection have biases.
    pub has_bias: bool,
    /// The norm on the compressed query, the latent and the indexer's key.
    pub latent_norm: NormSpec,
    /// The indexer of sparse attention. `None` is dense attention.
    pub indexer: Option<IndexerSpec>,
}

/// The indexer of DeepSeek sparse attention, which selects the positions that a token attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IndexerSpec {
    /// The number of query heads.
    pub head_count: usize,
    /// The number of channels in the key and in each query head.
    pub head_dim: usize,
    /// The maximum number of selected positions.
    pub top_k: usize,
    /// Whether the layer has no indexer weights and reuses the selection of the previous layer.
    pub is_shared: bool,
}

impl MlaSpec {
    /// Returns the indexer if this layer has weights for it.
    pub(crate) fn get_own_indexer(&self) -> Option<IndexerSpec> {
        self.indexer.filter(|indexer| !indexer.is_shared)
    }
}
