//! The sizes and options of grouped-query attention.

use lowbit_compute::{BlockIndexerShape, GqaCacheShape, KvSource, OutputGate, QkNormScope, QueryScaling, RopeStyle};

use super::layer::NormSpec;
use super::model::ModelSpec;
use super::rope::Rope;
use super::tensor_table::TensorRole;
use super::token_mixer::TokenMixer;

/// Grouped-query attention.
#[derive(Clone, Debug, PartialEq)]
pub struct GqaSpec {
    /// The number of query heads.
    pub head_count: usize,
    /// The number of key and value heads, which divides `head_count`.
    pub kv_head_count: usize,
    /// The number of channels in a head.
    pub head_dim: usize,
    /// The maximum number of keys that a token attends to, including its own. `None` is full attention.
    pub sliding_window: Option<usize>,
    /// The rotary position embedding, which may cover only the first channels of a head. `None` is a NoPE layer.
    pub rope: Option<Rope>,
    /// Which two channels of a head form a rotated pair.
    pub rope_style: RopeStyle,
    /// The scale on attention scores before the softmax.
    pub softmax_scale: f32,
    /// A further scale on attention scores, which depends on the query's position.
    pub query_scaling: Option<QueryScaling>,
    /// The earlier layer whose cached keys and values this layer reads, instead of projecting its own.
    pub kv_source_layer: Option<usize>,
    /// Whether there is no value projection, and the keys serve as values before their norm and RoPE.
    pub has_keys_as_values: bool,
    /// Whether the query, key and value projections have biases.
    pub has_qkv_bias: bool,
    /// Whether the output projection has a bias.
    pub has_output_bias: bool,
    /// The norm on the queries and on the keys, if there is one.
    pub qk_norm: Option<NormSpec>,
    /// The channels that `qk_norm` normalizes together.
    pub qk_norm_scope: QkNormScope,
    /// The norm on each value head, if there is one. It never has a weight.
    pub value_norm: Option<NormSpec>,
    /// Whether each head has a learned logit that is added to the softmax without a value.
    pub has_sinks: bool,
    /// The gates whose sigmoid multiplies the attention output, if there are any.
    pub output_gate: Option<OutputGate>,
    /// The indexer of block-sparse attention. `None` is dense attention.
    pub indexer: Option<BlockIndexerSpec>,
    /// The norm on the input of the output projection, if there is one.
    pub sub_norm: Option<NormSpec>,
}

/// The indexer of block-sparse attention, which selects the blocks of tokens that a token attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockIndexerSpec {
    /// The number of query heads.
    pub head_count: usize,
    /// The number of channels in the key and in each query head.
    pub head_dim: usize,
    /// The number of tokens in a block.
    pub block_size: usize,
    /// The maximum number of selected blocks.
    pub top_k: usize,
    /// The norm on each query head and on each block's key.
    pub norm: NormSpec,
}

/// A matrix that projects the residual stream to some of the inputs of attention.
pub(crate) struct GqaProjection {
    pub role: TensorRole,
    pub row_count: usize,
    pub has_bias: bool,
}

impl GqaSpec {
    /// Returns where the layer's keys and values come from.
    pub(crate) fn get_kv_source(&self) -> KvSource {
        match self.kv_source_layer {
            Some(_) => KvSource::Shared,
            None if self.has_keys_as_values => KvSource::KeysAsValues,
            None => KvSource::Projected,
        }
    }

    /// Lists the input projections in the order of [`lowbit_compute::QkvColumns`].
    pub(crate) fn list_input_projections(&self) -> Vec<GqaProjection> {
        let output_size = self.head_count * self.head_dim;
        let query_size = if self.output_gate == Some(OutputGate::Interleaved) { 2 * output_size } else { output_size };
        let kv_roles: &[TensorRole] = match self.get_kv_source() {
            KvSource::Projected => &[TensorRole::Key, TensorRole::Value],
            KvSource::KeysAsValues => &[TensorRole::Key],
            KvSource::Shared => &[],
        };
        let gate_size = match self.output_gate {
            Some(OutputGate::PerChannel) => Some(output_size),
            Some(OutputGate::PerHead) => Some(self.head_count),
            Some(OutputGate::Interleaved) | None => None,
        };

        let build_qkv = |role, row_count| GqaProjection { role, row_count, has_bias: self.has_qkv_bias };
        let build_unbiased = |role, row_count| GqaProjection { role, row_count, has_bias: false };
        let mut projections = vec![build_qkv(TensorRole::Query, query_size)];
        projections.extend(kv_roles.iter().map(|&role| build_qkv(role, self.kv_head_count * self.head_dim)));
        projections.extend(gate_size.map(|size| build_unbiased(TensorRole::AttentionGate, size)));
        if let Some(indexer) = self.indexer {
            projections.push(build_unbiased(TensorRole::IndexerQuery, indexer.head_count * indexer.head_dim));
            projections.push(build_unbiased(TensorRole::IndexerKey, indexer.head_dim));
        }
        projections
    }

    /// Returns the number of outputs of all input projections.
    pub(crate) fn compute_input_size(&self) -> usize {
        self.list_input_projections().iter().map(|projection| projection.row_count).sum()
    }

    /// Returns the number of weights in the norm on `head_count` query or key heads.
    pub(crate) fn compute_qk_norm_size(&self, head_count: usize) -> usize {
        match self.qk_norm_scope {
            QkNormScope::Head => self.head_dim,
            QkNormScope::AllHeads => head_count * self.head_dim,
        }
    }

    /// Returns the norm on the keys, unless they are another layer's.
    pub(crate) fn get_key_norm(&self) -> Option<NormSpec> {
        self.qk_norm.filter(|_| self.kv_source_layer.is_none())
    }

    /// Returns the shape of a KV cache with `layer_count` layers like this one.
    pub(crate) fn build_cache_shape(&self, layer_count: usize, allows_int8: bool) -> GqaCacheShape {
        let indexer = self
            .indexer
            .map(|BlockIndexerSpec { head_dim, block_size, .. }| BlockIndexerShape { head_dim, block_size });
        GqaCacheShape { allows_int8, indexer, ..GqaCacheShape::new(layer_count, self.kv_head_count, self.head_dim) }
    }
}

impl ModelSpec {
    /// Iterates over the layers that have grouped-query attention.
    pub(crate) fn iter_gqa_layers_mut(&mut self) -> impl Iterator<Item = &mut GqaSpec> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.token_mixer.as_mut()?.body {
            TokenMixer::Gqa(gqa) => Some(gqa),
            _ => None,
        })
    }
}
