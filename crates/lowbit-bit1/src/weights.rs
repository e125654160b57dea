//! A model's weights in their stored layout, and their serialization.

use bytemuck::cast_slice;
use lowbit_compute::binary::WORD_BITS;

use crate::linear::Linear;
use crate::shape::Shape;

/// The first bytes of a BIT1 file.
pub const MAGIC: [u8; 4] = *b"BIT1";
pub const VERSION: u32 = 1;

/// The contents of a BIT1 file. Bit matrices are packed by [`pack_rows`](crate::pack_rows).
pub struct Weights {
    /// The dimensions of the other fields.
    pub shape: Shape,
    /// The embedding table, with one row per token.
    pub embeddings: Vec<u64>,
    /// The transformer layers, in execution order.
    pub layers: Vec<LayerWeights>,
    /// The LM head, with one row per token.
    pub lm_head: Vec<u64>,
    /// The multiplier of the LM head's dot product: `logit = dot_product * logit_scale + bias`.
    pub logit_scale: i64,
    /// The logit bias of each token.
    pub biases: Vec<i64>,
}

/// The weights of one transformer layer. `docs/bit1.md` defines its forward pass.
pub struct LayerWeights {
    /// Each attention head's score penalty per position of distance, as in ALiBi.
    pub slopes: Vec<i32>,
    /// The query projection.
    pub query: Linear,
    /// The key projection.
    pub key: Linear,
    /// The value projection.
    pub value: Linear,
    /// The attention output projection.
    pub output: Linear,
    /// The MLP's gate projection.
    pub gate: Linear,
    /// The MLP's up projection.
    pub up: Linear,
    /// The MLP's down projection. [`Weights::to_bytes`] takes thresholds for the unpadded input, and stores them lower
    /// by twice the number of padding bits.
    pub down: Linear,
}

impl Weights {
    /// Serializes the model as a BIT1 file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Shape { vocab_size, hidden_size, layer_count, head_count, intermediate_size, max_sequence_length } =
            self.shape;
        let mut bytes = MAGIC.to_vec();
        bytes.extend(VERSION.to_le_bytes());
        for size in [vocab_size, hidden_size, layer_count, head_count, intermediate_size, max_sequence_length] {
            bytes.extend((size as u32).to_le_bytes());
        }
        bytes.extend(self.logit_scale.to_le_bytes());
        bytes.extend_from_slice(cast_slice(&self.embeddings));

        let padding_bit_count = (intermediate_size.next_multiple_of(WORD_BITS) - intermediate_size) as i32;
        for LayerWeights { slopes, query, key, value, output, gate, up, down } in &self.layers {
            bytes.extend_from_slice(cast_slice(slopes));
            for matrix in [query, key, value, output, gate, up] {
                append_matrix(matrix, 0, &mut bytes);
            }
            append_matrix(down, -2 * padding_bit_count, &mut bytes);
        }

        bytes.extend_from_slice(cast_slice(&self.lm_head));
        bytes.extend_from_slice(cast_slice(&self.biases));
        bytes
    }
}

fn append_matrix(matrix: &Linear, threshold_offset: i32, bytes: &mut Vec<u8>) {
    bytes.extend_from_slice(cast_slice(&matrix.bits));
    bytes.extend(matrix.thresholds.iter().flat_map(|threshold| (threshold + threshold_offset).to_le_bytes()));
}
