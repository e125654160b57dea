//! The sizes of per-layer embeddings, which give each layer a further input for each token.

use lowbit_compute::Activation;

use super::layer::NormSpec;

/// Per-layer embeddings. A layer's input is the sum of its slice of a second embedding table and a normalized projection
/// of the token embedding. After the feed-forward network, it is gated by the residual stream, projected and added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PerLayerEmbeddingSpec {
    /// The number of channels in the input of one layer.
    pub size: usize,
    /// The number of rows in the table, which is at least the vocabulary size.
    pub row_count: usize,
    /// The activation on the gate.
    pub activation: Activation,
    /// The norm on the projected token embedding, and that on the output.
    pub norm: NormSpec,
}

/// A tensor of per-layer embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PerLayerTensor {
    /// The table of all layers: `[row_count, layers * size]`.
    Table,
    /// The projection of the token embedding for all layers: `[layers * size, hidden_size]`.
    InputProjection,
    /// The norm on each layer's slice of that projection, which all layers share.
    InputNorm,
    /// A layer's projection from the residual stream to the gate.
    Gate,
    /// A layer's projection back to the hidden size.
    Output,
    /// A layer's norm on that projection.
    OutputNorm,
}
