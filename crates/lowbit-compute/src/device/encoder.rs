//! The operations of bidirectional networks: text encoders, and the binary fan-out model.

use lowbit_formats::Result;

use super::{BidirectionalAttention, Device, Epilogue};

/// The parameters of a LayerNorm or a GroupNorm.
pub struct LayerNorm<D: Device> {
    /// Shape `[2, channels]`: the weight, then the bias.
    pub affine: D::Buffer,
    /// Added to the variance.
    pub epsilon: f32,
}

impl<D: Device> LayerNorm<D> {
    /// Uploads the per-channel `weight` and `bias` to `device`.
    pub fn new(device: &D, weight: &[f32], bias: &[f32], epsilon: f32) -> Self {
        let mut affine = D::Buffer::default();
        device.upload(&[weight, bias].concat(), weight.len(), &mut affine);
        Self { affine, epsilon }
    }
}

/// The operations of a BERT-style encoder. The CPU runs its matmuls and norms on the calling thread, and
/// [`Crew`](crate::Crew) parallelizes over sequences.
pub trait EncoderOps: Device {
    /// Loads `weights`, of shape `[outputs, inputs]`, and `biases`, of shape `[outputs]`, as one projection that only
    /// [`Device::apply_linear`] accepts. It multiplies this matrix with both operands in at least 16 bits, because
    /// 8 bits lower the cosine similarity between MiniLM's embeddings and the reference by up to 0.002.
    fn load_dense_matrix(&self, weights: &[f32], biases: &[f32]) -> Result<Self::Matrix>;

    /// Applies LayerNorm to each row of `buffer` in place.
    fn apply_layer_norm(&self, norm: &LayerNorm<Self>, buffer: &mut Self::Buffer);

    /// Computes attention without a causal mask or a KV cache. `output` gets
    /// [`BidirectionalAttention::count_output_rows`] rows of concatenated heads.
    fn apply_bidirectional_attention(&self, layer: &BidirectionalAttention<Self>, output: &mut Self::Buffer);

    /// Gathers the rows `indices` of `input`, and concatenates every `indices_per_row` of them into one row of
    /// `output`. An index of `None` gives zeros.
    fn gather_rows(
        &self,
        input: &Self::Buffer,
        indices: &[Option<usize>],
        indices_per_row: usize,
        output: &mut Self::Buffer,
    );

    /// Splits `output` into one equal group of consecutive rows per row of `rows`, and adds row `i` of `rows` to every
    /// row of group `i`.
    fn add_broadcast_rows(&self, rows: &Self::Buffer, output: &mut Self::Buffer);
}

/// One output of a [`BinaryOps`] layer, as a function of the Hamming distance between its weights and the input.
#[derive(Clone, Copy, Debug)]
pub struct SignThreshold {
    /// The output is negative if and only if `distance >= threshold`.
    pub threshold: u32,
    /// The output equals `base + slope * (distance - threshold)`.
    pub base: f32,
    /// Equals `-2 / sqrt(input_size)`, so it is the same for all outputs of a layer.
    pub slope: f32,
}

impl SignThreshold {
    /// Derives the parameters of `(input_size - 2 * distance) / sqrt(input_size) + bias`.
    pub fn new(input_size: usize, bias: f32) -> Self {
        let input_size = input_size as f64;
        let bias = f64::from(bias);
        let threshold = input_size.midpoint(bias * input_size.sqrt()).floor().clamp(-1.0, input_size) + 1.0;
        let base = (bias + (input_size - 2.0 * threshold) / input_size.sqrt()) as f32;
        Self { threshold: threshold as u32, base, slope: (-2.0 / input_size.sqrt()) as f32 }
    }
}

/// Binary linear layers, whose inputs and weights are ±1. Zero binarizes to +1.
///
/// Each output equals `dot(weights, input) / sqrt(input_size) + bias`.
pub trait BinaryOps: EncoderOps {
    /// A matrix of bit-packed activation signs.
    type Signs: Default + Send + Sync;
    /// The bit-packed weights and the biases of a layer.
    type SignMatrix: Send + Sync;

    /// Loads `weights`, of shape `[outputs, inputs / 32]`, packed least significant bit first with 1 for +1. The number
    /// of outputs must also be a multiple of 32.
    fn load_sign_matrix(&self, weights: &[u32], biases: &[f32]) -> Result<Self::SignMatrix>;

    /// Sets `output` to the signs of `input`, after applying `norm` if it is given.
    fn binarize_rows(&self, norm: Option<&LayerNorm<Self>>, input: &Self::Buffer, output: &mut Self::Signs);

    /// Applies a layer and keeps only the signs of its outputs, which are exact.
    fn apply_binary_linear_to_signs(&self, matrix: &Self::SignMatrix, input: &Self::Signs, output: &mut Self::Signs);

    /// Applies a layer with f32 outputs. `epilogue` must be [`Epilogue::Store`], or [`Epilogue::Add`] without
    /// `channel_scales`.
    fn apply_binary_linear(
        &self,
        matrix: &Self::SignMatrix,
        input: &Self::Signs,
        epilogue: Epilogue<Self>,
        output: &mut Self::Buffer,
    );
}
