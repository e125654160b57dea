//! The sizes of hyper-connections, which replace the residual stream with several parallel streams.

use super::layer::NormSpec;

/// Hyper-connections. Each stream starts as a copy of the embeddings. A sublayer or the LM head reads a gated mean of
/// the normalized streams, and a sublayer's output is added to each stream with a weight that depends on the token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HyperConnectionSpec {
    /// The number of residual streams, each of the hidden size.
    pub stream_count: usize,
    /// The intermediate size of the network that computes the gates.
    pub rank: usize,
    /// The norm on each stream.
    pub norm: NormSpec,
}

/// The part of a model that a hyper-connection provides with its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HyperConnectionSite {
    /// The token mixer of a layer.
    TokenMixer,
    /// The feed-forward network of a layer.
    FeedForward,
    /// The LM head, which does not update the streams.
    LmHead,
}

/// A tensor of one hyper-connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HyperConnectionTensor {
    /// The norm on the streams, which has a weight for each channel of each stream.
    Norm,
    /// The projection from the normalized streams to the rank.
    Down,
    /// The projection from the rank to a gate for each channel of each stream.
    Up,
    /// The projection from the normalized streams to each stream's weight for the sublayer's output.
    Injection,
}
