//! The operands of bidirectional attention, in which each query attends to every key of its sequence.

use super::Device;

/// Subtracted from a score under [`AttentionBias::Pairwise`] if the query and the key have different region IDs. This
/// is the shifted-window mask of Swin Transformer.
pub const REGION_MASK_PENALTY: f32 = 100.0;

/// The operands of [`EncoderOps::apply_bidirectional_attention`](super::EncoderOps::apply_bidirectional_attention).
pub struct BidirectionalAttention<'a, D: Device> {
    /// Number of heads.
    pub head_count: usize,
    /// The queries.
    pub queries: HeadView<'a, D>,
    /// The keys, whose `head_dim` must equal that of the queries.
    pub keys: HeadView<'a, D>,
    /// The values, whose `head_dim` must not exceed that of the keys.
    pub values: HeadView<'a, D>,
    /// Multiplies the attention scores before the softmax.
    pub scale: f32,
    /// The sequences that the rows belong to.
    pub sequences: SequenceBatch<'a, D>,
}

/// A strided view of the attention heads in each row of a buffer.
pub struct HeadView<'a, D: Device> {
    /// Has one row per token.
    pub buffer: &'a D::Buffer,
    /// The first column of the first head.
    pub column_offset: usize,
    /// Distance in columns between consecutive heads. If it is 0, all heads share the same columns.
    pub head_stride: usize,
    /// Number of columns in a head.
    pub head_dim: usize,
}

/// How the rows of a [`BidirectionalAttention`] divide into sequences.
///
/// The variant and the head dimensions select the kernel. The number of sequences and their lengths never do, so
/// results are batch-invariant.
pub enum SequenceBatch<'a, D: Device> {
    /// Self-attention within each of several short sequences, such as texts or the windows of a feature map. It is
    /// computed in f32.
    Varlen {
        /// The number of tokens in each sequence. The sequences are concatenated without padding.
        lengths: &'a [usize],
        /// Added to the scaled scores.
        bias: Option<AttentionBias<'a, D>>,
    },
    /// Self-attention or cross-attention over one sequence, typically of thousands of keys. Its operands may be rounded
    /// to 16 bits unless the device is precise, and the `head_dim` of the keys must be even.
    Single {
        /// Number of leading queries that need an output.
        output_count: usize,
        /// The last key and value count as this many identical tokens.
        last_key_repeat_count: usize,
    },
}

/// An additive bias on the scores of a [`SequenceBatch::Varlen`] batch.
pub enum AttentionBias<'a, D: Device> {
    /// A relative position bias with one row per head. The bias of a score is in column `columns / 2 + key - query`.
    Relative(&'a D::Buffer),
    /// A bias for each query and key, for sequences of equal length such as the windows of a feature map.
    Pairwise {
        /// Shape `[heads * length, length]`.
        table: &'a D::Buffer,
        /// One ID for each token of all sequences. See [`REGION_MASK_PENALTY`].
        region_ids: &'a [u8],
    },
}

impl<D: Device> SequenceBatch<'_, D> {
    /// Creates a [`SequenceBatch::Single`] in which each key counts once.
    pub fn new_single(output_count: usize) -> Self {
        Self::Single { output_count, last_key_repeat_count: 1 }
    }
}

impl<'a, D: Device> BidirectionalAttention<'a, D> {
    /// Creates attention over three buffers of contiguous heads, with the scale `1 / sqrt(head_dim)`.
    pub fn from_buffers(
        queries: &'a D::Buffer,
        keys: &'a D::Buffer,
        values: &'a D::Buffer,
        head_count: usize,
        head_dim: usize,
        sequences: SequenceBatch<'a, D>,
    ) -> Self {
        let create_view = |buffer| HeadView { buffer, column_offset: 0, head_stride: head_dim, head_dim };
        Self {
            head_count,
            queries: create_view(queries),
            keys: create_view(keys),
            values: create_view(values),
            scale: (head_dim as f32).sqrt().recip(),
            sequences,
        }
    }

    /// Like [`Self::from_buffers`], for one buffer in which each row holds a token's queries, keys and values.
    pub fn from_qkv(qkv: &'a D::Buffer, head_count: usize, head_dim: usize, sequences: SequenceBatch<'a, D>) -> Self {
        let mut attention = Self::from_buffers(qkv, qkv, qkv, head_count, head_dim, sequences);
        attention.keys.column_offset = head_count * head_dim;
        attention.values.column_offset = 2 * head_count * head_dim;
        attention
    }

    /// Returns the number of queries that get an output row.
    pub fn count_output_rows(&self) -> usize {
        match self.sequences {
            SequenceBatch::Varlen { lengths, .. } => lengths.iter().sum(),
            SequenceBatch::Single { output_count, .. } => output_count,
        }
    }

    /// Returns the number of identical tokens that the last key of a sequence counts as.
    pub fn get_last_key_repeat_count(&self) -> usize {
        match self.sequences {
            SequenceBatch::Varlen { .. } => 1,
            SequenceBatch::Single { last_key_repeat_count, .. } => last_key_repeat_count,
        }
    }
}
