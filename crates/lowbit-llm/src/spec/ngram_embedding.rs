//! The sizes and the hash function of hashed n-gram embeddings.

use lowbit_compute::RecurrentLayout;

use super::{ConvolutionSpec, NormSpec};

/// Hashed n-gram embeddings. Each head looks up a hash of the last few tokens in its own range of one table. The
/// concatenated rows are projected to a value, which is gated by its key's similarity to each residual stream, and then
/// added to that stream together with a convolution over earlier tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramEmbeddingSpec {
    /// The hash function.
    pub hash: NgramHash,
    /// The number of columns in the table.
    pub head_dim: usize,
    /// The number of rows in the table, including padding.
    pub row_count: usize,
    /// The number of tensors that the table is split into by rows.
    pub shard_count: usize,
    /// The convolution over all streams. Its dilation is the length of the longest n-gram.
    pub convolution: ConvolutionSpec,
    /// The norm on each stream of the keys, the queries and the convolution's input.
    pub norm: NormSpec,
}

/// Maps a token and those before it to one table row for each head.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramHash {
    /// The multiplier on the current token's ID, then that on each earlier one. There are at least two.
    pub multipliers: Vec<u64>,
    /// The number of table rows of each head. The heads of bigrams come first, then as many of trigrams, and so on.
    pub head_sizes: Vec<usize>,
    /// The token that replaces those before it, and those before the start of the sequence.
    pub eos_token_id: u32,
}

/// A tensor of n-gram embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NgramTensor {
    /// One shard of the table. [`TensorId::expert_index`](crate::TensorId::expert_index) is its index.
    Table,
    /// The projection to a key for each stream.
    Key,
    /// The projection to the value.
    Value,
    /// The norm on the keys.
    KeyNorm,
    /// The norm on the residual streams, which are the queries.
    QueryNorm,
    /// The norm on the input of the convolution.
    ConvNorm,
    /// The weights of the depthwise convolution.
    Conv,
    /// A stored copy of [`NgramHash::multipliers`].
    Multipliers,
    /// A stored copy of [`NgramHash::head_sizes`].
    HeadSizes,
    /// The stored first table row of each head.
    HeadOffsets,
}

impl NgramEmbeddingSpec {
    /// Returns the number of channels in the concatenated rows of one token.
    pub fn compute_embedding_size(&self) -> usize {
        self.hash.head_sizes.len() * self.head_dim
    }

    /// Returns the layout of the convolution's state, which is a recurrent group of its own.
    pub(crate) fn build_recurrent_layout(&self) -> RecurrentLayout {
        RecurrentLayout { layer_count: 1, convolution: self.convolution.shape, scan: None }
    }

    /// Returns the number of rows in each shard. All but the last have the same number.
    pub(crate) fn iter_shard_row_counts(&self) -> impl Iterator<Item = usize> {
        let row_count = self.row_count;
        let shard_rows = row_count.div_ceil(self.shard_count);
        (0..row_count).step_by(shard_rows).map(move |first_row| shard_rows.min(row_count - first_row))
    }
}

impl NgramHash {
    /// Returns the length of the longest n-gram.
    pub fn get_ngram_size(&self) -> usize {
        self.multipliers.len()
    }

    /// Iterates over the first table row of each head.
    pub(crate) fn iter_head_offsets(&self) -> impl Iterator<Item = usize> {
        self.head_sizes.iter().scan(0, |offset, size| Some(std::mem::replace(offset, *offset + size)))
    }

    /// Appends to `rows` the table row of each head, for each of `token_ids`. They follow `previous_ids`.
    pub(crate) fn append_rows(&self, previous_ids: &[u32], token_ids: &[u32], rows: &mut Vec<usize>) {
        let heads = Vec::from_iter(self.iter_head_offsets().zip(&self.head_sizes));
        let heads_per_ngram = heads.len() / (self.get_ngram_size() - 1);
        for (index, &token_id) in token_ids.iter().enumerate() {
            let earlier_ids = previous_ids.iter().chain(&token_ids[..index]).rev().copied();
            let context =
                earlier_ids.take_while(|&id| id != self.eos_token_id).chain(std::iter::repeat(self.eos_token_id));

            let mut hash = u64::from(token_id).wrapping_mul(self.multipliers[0]);
            for ((id, &multiplier), ngram_heads) in
                context.zip(&self.multipliers[1..]).zip(heads.chunks(heads_per_ngram))
            {
                hash ^= u64::from(id).wrapping_mul(multiplier);
                rows.extend(ngram_heads.iter().map(|&(offset, &size)| offset + (hash % size as u64) as usize));
            }
        }
    }
}
