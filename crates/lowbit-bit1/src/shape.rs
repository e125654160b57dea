//! The dimensions of a model, and their limits.

use lowbit_compute::binary::{MAX_HEAD_DIM, WORD_BITS};

const MAX_LAYER_COUNT: usize = 4096;
/// The maximum number of bits in a row. It keeps every dot product far within the range of `i32`.
const MAX_ROW_BITS: usize = 1 << 28;

/// The dimensions stored in the header of a BIT1 file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The number of tokens. A byte's token ID is its value, and a token is decoded as the lowest byte of its ID.
    pub vocab_size: usize,
    /// The number of bits in a hidden state.
    pub hidden_size: usize,
    /// The number of transformer layers.
    pub layer_count: usize,
    /// The number of attention heads in each layer.
    pub head_count: usize,
    /// The number of bits in the MLP's intermediate activation.
    pub intermediate_size: usize,
    /// The maximum sequence length. It does not apply if
    /// [every attention slope is positive](crate::Model::max_context_length).
    pub max_sequence_length: usize,
}

/// The dimensions of one weight matrix.
#[derive(Clone, Copy)]
pub(crate) struct MatrixShape {
    pub row_count: usize,
    pub column_count: usize,
}

impl Shape {
    /// Returns a message that names the first dimension that is out of range.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let Self { vocab_size, hidden_size, layer_count, head_count, intermediate_size, max_sequence_length } = *self;
        let dimensions = [
            ("vocabulary size", vocab_size, 1..=usize::MAX),
            ("hidden size", hidden_size, 1..=MAX_ROW_BITS),
            ("layer count", layer_count, 0..=MAX_LAYER_COUNT),
            ("head count", head_count, 1..=MAX_ROW_BITS),
            ("intermediate size", intermediate_size, 1..=MAX_ROW_BITS),
            ("maximum sequence length", max_sequence_length, 1..=usize::MAX),
            ("head dimension", hidden_size / head_count.max(1), 0..=MAX_HEAD_DIM),
        ];

        match dimensions.into_iter().find(|(_, size, range)| !range.contains(size)) {
            Some((name, 0, _)) => Err(format!("the {name} is zero")),
            Some((name, size, range)) => Err(format!("the {name} is {size}, and the limit is {}", range.end())),
            None if hidden_size % head_count != 0 => {
                Err(format!("the hidden size {hidden_size} is not a multiple of the head count {head_count}"))
            }
            None => Ok(()),
        }
    }

    /// The shapes of a layer's matrices, in file order: query, key, value, output, gate, up and down.
    pub(crate) fn matrix_shapes(&self) -> [MatrixShape; 7] {
        let attention = MatrixShape { row_count: self.hidden_size, column_count: self.hidden_size };
        let up = MatrixShape { row_count: self.intermediate_size, column_count: self.hidden_size };
        let down = MatrixShape { row_count: self.hidden_size, column_count: self.intermediate_size };
        [attention, attention, attention, attention, up, up, down]
    }

    /// The number of 64-bit words in a hidden state.
    pub(crate) fn hidden_word_count(&self) -> usize {
        self.hidden_size.div_ceil(WORD_BITS)
    }

    /// The number of 1-bit weights, including the embeddings and the LM head.
    pub fn weight_count(&self) -> usize {
        let per_layer: usize = self.matrix_shapes().iter().map(|matrix| matrix.row_count * matrix.column_count).sum();
        self.layer_count * per_layer + 2 * self.vocab_size * self.hidden_size
    }
}
