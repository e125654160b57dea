//! A grouped-query attention (GQA) layer: its options, and the columns of its input.

use std::ops::Range;

use super::{Device, GqaCacheShape, RmsNorm, RopeStyle};

/// A grouped-query attention layer.
pub struct Attention<'a, D: Device> {
    /// The shape of the sequences' pages.
    pub cache: GqaCacheShape,
    /// The index within those pages of the keys and values that this layer attends to.
    pub layer_index: usize,
    /// Number of query heads, which is a multiple of the number of KV heads.
    pub head_count: usize,
    /// Maximum number of keys that a token attends to, including its own.
    pub sliding_window: Option<usize>,
    /// Where the new tokens' keys and values come from.
    pub kv_source: KvSource,
    /// Applied to the queries before RoPE.
    pub query_norm: Option<&'a RmsNorm<D>>,
    /// Applied to the keys before RoPE.
    pub key_norm: Option<&'a RmsNorm<D>>,
    /// The channels that `query_norm` and `key_norm` normalize together.
    pub qk_norm_scope: QkNormScope,
    /// Applied to each value head before it is cached.
    pub value_norm: Option<&'a RmsNorm<D>>,
    /// Shape `[new tokens, rotary_dim]`: the cosines of all pairs' angles, then their sines. It rotates the first
    /// `rotary_dim` channels of a head, and the others are unchanged. `None` for a layer without RoPE.
    pub rope_table: Option<&'a D::Buffer>,
    /// The channel pairs that `rope_table` rotates, within the first `rotary_dim` channels.
    pub rope_style: RopeStyle,
    /// Multiplies the attention scores before the softmax.
    pub scale: f32,
    /// A further scale on the scores, which depends on the query's position.
    pub query_scaling: Option<QueryScaling>,
    /// Shape `[1, head_count]`: for each head, a logit that is added to the softmax without a value. It is not scaled.
    pub sinks: Option<&'a D::Buffer>,
    /// The gates whose sigmoid multiplies the output.
    pub output_gate: Option<OutputGate>,
    /// Set for block-sparse attention, which requires [`GqaCacheShape::indexer`] and has no sliding window.
    pub indexer: Option<BlockIndexer<'a, D>>,
}

/// The source of a layer's keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvSource {
    /// The input has keys and values.
    Projected,
    /// The input has only keys. Each value is its key, taken before the key's norm and RoPE.
    KeysAsValues,
    /// An earlier layer has cached them in this step, and this layer writes nothing. Its input has one row for each
    /// row of the output, whereas [`Attention::rope_table`] still has one for each new token.
    Shared,
}

/// The channels over which a query or key norm computes its mean square.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QkNormScope {
    /// Each head separately. All heads use the same `head_dim` weights.
    Head,
    /// All heads of a token together. Each channel of each head has its own weight.
    AllHeads,
}

/// The layout of the gates of an attention output in the layer's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OutputGate {
    /// Each query head is followed by one gate for each of its channels.
    Interleaved,
    /// The values are followed by one gate for each channel of each query head.
    PerChannel,
    /// The values are followed by one gate for each query head.
    PerHead,
}

/// Llama 4's attention temperature: the scale `1 + beta * ln(1 + floor(position / interval))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    /// The coefficient of the logarithm.
    pub beta: f32,
    /// Number of consecutive positions that have the same scale.
    pub interval: usize,
}

impl QueryScaling {
    /// Returns the scale of the query at `position`.
    pub fn compute_scale(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.interval) as f32).ln_1p()
    }
}

/// The indexer of block-sparse attention.
///
/// A block's key is the mean of its tokens' indexer keys, after `key_norm` and RoPE at the block's first position. Its
/// score is the sum over the indexer's heads of `relu(dot(query, key))`. A token attends to the best complete blocks
/// that end at or before it, and to the tokens after the last complete block, up to itself.
pub struct BlockIndexer<'a, D: Device> {
    /// Number of query heads.
    pub head_count: usize,
    /// Maximum number of complete blocks to select. A tie goes to the earlier block.
    pub top_k: usize,
    /// Applied to each query head, before the RoPE of [`Attention::rope_table`].
    pub query_norm: &'a RmsNorm<D>,
    /// Applied to the mean of a block's keys.
    pub key_norm: &'a RmsNorm<D>,
    /// Like [`Attention::rope_table`], but each new token's row is that of the first position of its block.
    pub block_rope_table: Option<&'a D::Buffer>,
}

/// The columns of equally spaced heads in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeadColumns {
    /// The first column of the first head.
    pub start: usize,
    /// The distance between the first columns of consecutive heads.
    pub stride: usize,
    /// Number of columns in a head.
    pub width: usize,
}

impl HeadColumns {
    /// Returns the columns of head `head_index`.
    pub fn get_range(self, head_index: usize) -> Range<usize> {
        let start = self.start + head_index * self.stride;
        start..start + self.width
    }
}

/// The columns of the input of an [`Attention`] layer. Its parts are in the order of these fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QkvColumns {
    /// The query heads.
    pub queries: HeadColumns,
    /// The key heads, unless they are [`KvSource::Shared`].
    pub keys: Option<HeadColumns>,
    /// The value heads, unless they are [`KvSource::Shared`]. They equal `keys` for [`KvSource::KeysAsValues`].
    pub values: Option<HeadColumns>,
    /// The gates of each query head, whose width is 1 for [`OutputGate::PerHead`].
    pub gates: Option<HeadColumns>,
    /// The indexer's query heads, followed by its key as one more head.
    pub indexer_heads: Option<HeadColumns>,
    /// Number of columns in the input.
    pub column_count: usize,
}

impl<D: Device> Attention<'_, D> {
    /// Creates full attention with a scale of 1, and without RoPE, norms or any other option.
    pub fn new(cache: GqaCacheShape, layer_index: usize, head_count: usize) -> Self {
        Self {
            cache,
            layer_index,
            head_count,
            sliding_window: None,
            kv_source: KvSource::Projected,
            query_norm: None,
            key_norm: None,
            qk_norm_scope: QkNormScope::Head,
            value_norm: None,
            rope_table: None,
            rope_style: RopeStyle::Neox,
            scale: 1.0,
            query_scaling: None,
            sinks: None,
            output_gate: None,
            indexer: None,
        }
    }

    /// Returns the columns of the layer's input.
    pub fn compute_columns(&self) -> QkvColumns {
        let GqaCacheShape { kv_head_count, head_dim, .. } = self.cache;
        let mut column_count = 0;
        let mut append_heads = |head_count: usize, width: usize| {
            let start = column_count;
            column_count += head_count * width;
            HeadColumns { start, stride: width, width }
        };

        let query_stride = if self.output_gate == Some(OutputGate::Interleaved) { 2 * head_dim } else { head_dim };
        let queries = HeadColumns { width: head_dim, ..append_heads(self.head_count, query_stride) };
        let keys = (self.kv_source != KvSource::Shared).then(|| append_heads(kv_head_count, head_dim));
        let values = match self.kv_source {
            KvSource::Projected => Some(append_heads(kv_head_count, head_dim)),
            KvSource::KeysAsValues | KvSource::Shared => keys,
        };
        let gates = self.output_gate.map(|gate| match gate {
            OutputGate::Interleaved => HeadColumns { start: head_dim, ..queries },
            OutputGate::PerChannel => append_heads(self.head_count, head_dim),
            OutputGate::PerHead => append_heads(self.head_count, 1),
        });
        let indexer = self.indexer.as_ref().zip(self.cache.indexer);
        let indexer_heads = indexer.map(|(indexer, shape)| append_heads(indexer.head_count + 1, shape.head_dim));
        QkvColumns { queries, keys, values, gates, indexer_heads, column_count }
    }
}
