//! Recurrent layers, whose state has a fixed size: the causal convolution, the gated delta rule and Mamba-2.

use super::{Activation, Device};

/// Added to the sum of squares in the L2 norm of the gated delta rule's queries and keys.
pub const L2_NORM_EPSILON: f32 = 1e-6;

/// The sizes of a causal depthwise convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvolutionShape {
    /// Number of channels, each of which has its own filter.
    pub channel_count: usize,
    /// Number of taps in a filter. It is at least 1.
    pub width: usize,
    /// Distance between consecutive taps, in tokens.
    pub dilation: usize,
}

impl ConvolutionShape {
    /// Returns the number of earlier tokens whose inputs the state holds.
    pub fn compute_history_length(&self) -> usize {
        (self.width - 1) * self.dilation
    }
}

/// The sizes of a [`Scan`]. Each value head has a state matrix of shape `[key_head_dim, value_head_dim]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScanShape {
    /// Number of query and key heads, which divides `value_head_count`. Mamba-2 calls them groups.
    pub key_head_count: usize,
    /// Number of channels in a query or key head. Mamba-2 calls it the state size.
    pub key_head_dim: usize,
    /// Number of value heads.
    pub value_head_count: usize,
    /// Number of channels in a value head.
    pub value_head_dim: usize,
}

impl ScanShape {
    /// Returns the number of channels in all key heads, which is also that of the queries.
    pub fn compute_key_size(&self) -> usize {
        self.key_head_count * self.key_head_dim
    }

    /// Returns the number of channels in all value heads, which is also that of the output.
    pub fn compute_value_size(&self) -> usize {
        self.value_head_count * self.value_head_dim
    }

    /// Returns the number of channels in the queries, keys and values together.
    pub fn compute_qkv_size(&self) -> usize {
        2 * self.compute_key_size() + self.compute_value_size()
    }
}

/// The shape of a [`Device::RecurrentState`], which holds one sequence's state in a group of equal layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecurrentLayout {
    /// Number of layers in the group.
    pub layer_count: usize,
    /// The convolution of each layer.
    pub convolution: ConvolutionShape,
    /// The scan of each layer, if the layers have one.
    pub scan: Option<ScanShape>,
}

/// The batch of one forward pass, as the layers of one recurrent group see it.
pub struct RecurrentStep<'a, D: Device> {
    /// The layout of every state in `sequences`.
    pub layout: RecurrentLayout,
    /// The sequences, in the order of their rows in the batch.
    pub sequences: Vec<RecurrentSequence<'a, D>>,
}

/// The new tokens of one sequence, and the states before and after them.
///
/// No state is updated in place, so a snapshot copies nothing. The outputs and the states are the same bits for any
/// division of a sequence into segments and forward passes.
pub struct RecurrentSequence<'a, D: Device> {
    /// The state after the cached tokens. `None` is the zero state at the start of a sequence.
    pub initial_state: Option<&'a D::RecurrentState>,
    /// Number of tokens before the new ones.
    pub cached_token_count: usize,
    /// Whether the new tokens are in the prefill phase.
    pub is_prefill: bool,
    /// The new tokens, in order. A segment ends at each position from which the sequence may be resumed.
    pub segments: Vec<RecurrentSegment<'a, D>>,
}

impl<D: Device> RecurrentSequence<'_, D> {
    /// Returns the number of new tokens.
    pub fn count_tokens(&self) -> usize {
        self.segments.iter().map(|segment| segment.token_count).sum()
    }
}

/// Consecutive tokens of a sequence.
pub struct RecurrentSegment<'a, D: Device> {
    /// Number of tokens. It is at least 1.
    pub token_count: usize,
    /// Receives the state after the last token. Its earlier contents are never read.
    pub state: &'a mut D::RecurrentState,
}

/// A causal depthwise convolution:
/// `output[t] = activation(bias + sum over j of weights[j] * input[t - (width - 1 - j) * dilation])`.
pub struct Convolution<'a, D: Device> {
    /// The layer's index within its group.
    pub layer_index: usize,
    /// The input column of the first channel.
    pub first_column: usize,
    /// Shape `[width, channel_count]`. The last row multiplies the current token.
    pub weights: &'a D::Buffer,
    /// Shape `[1, channel_count]`.
    pub bias: Option<&'a D::Buffer>,
    /// Applied to the result.
    pub activation: Option<Activation>,
}

/// Which key head a value head uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ValueHeadOrder {
    /// Consecutive value heads share a key head, as in transformers.
    Grouped,
    /// Value head `j` uses key head `j % key_head_count`, as in the GGUF files of Qwen3.5.
    Tiled,
}

impl ValueHeadOrder {
    /// Returns the key head of `value_head`.
    pub fn get_key_head(self, shape: &ScanShape, value_head: usize) -> usize {
        match self {
            Self::Grouped => value_head / (shape.value_head_count / shape.key_head_count),
            Self::Tiled => value_head % shape.key_head_count,
        }
    }
}

/// Linear attention with a scalar decay. For each token and value head, with the state matrix `S`:
///
/// ```text
/// dt     = softplus(time_step + time_step_bias)
/// S      = exp(decay_rate * dt) * S
/// S      = S + key * update^T
/// output = S^T * query
/// ```
pub struct Scan<'a, D: Device> {
    /// The layer's index within its group.
    pub layer_index: usize,
    /// Defines `update`.
    pub rule: ScanRule<'a, D>,
    /// Maps value heads to key heads.
    pub head_order: ValueHeadOrder,
    /// Shape `[1, value_head_count]`. The values are negative: `-exp(A_log)`.
    pub decay_rates: &'a D::Buffer,
    /// Shape `[1, value_head_count]`.
    pub time_step_bias: &'a D::Buffer,
}

/// How a [`Scan`] writes a token to its state.
pub enum ScanRule<'a, D: Device> {
    /// `update = sigmoid(beta) * (value - S^T * key)`. Queries and keys are first L2-normalized, and queries are also
    /// divided by `sqrt(key_head_dim)`.
    GatedDelta {
        /// The column of [`ScanInputs::gates`] that holds the first value head's `beta`.
        beta_column: usize,
    },
    /// `update = dt * value`, and `skip_weight * value` is added to the output. The query is Mamba's `C`, the key is
    /// `B` and the value is `x`.
    Mamba2 {
        /// Shape `[1, value_head_count]`: Mamba's `D`.
        skip_weights: &'a D::Buffer,
        /// The minimum and the maximum to which `dt` is clamped.
        time_step_limit: [f32; 2],
    },
}

/// The inputs of a [`Scan`]. Both buffers have a row for each token, and heads are consecutive within a row.
pub struct ScanInputs<'a, D: Device> {
    /// The queries, keys and values.
    pub qkv: &'a D::Buffer,
    /// The first query column of `qkv`.
    pub query_column: usize,
    /// The first key column of `qkv`.
    pub key_column: usize,
    /// The first value column of `qkv`.
    pub value_column: usize,
    /// The inputs that have one column for each value head.
    pub gates: &'a D::Buffer,
    /// The column of `gates` that holds the first value head's `time_step`.
    pub time_step_column: usize,
}
