//! A layer's weights and bias on the host, where they can be folded or merged before they are loaded.

use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, Result, WeightSource};

/// A linear layer or a convolution. A convolution's weight row is `[kernel_size, kernel_size, input channels]`.
pub struct Affine {
    pub(super) weights: StoredMatrix,
    pub bias: Vec<f32>,
    /// Whether the weights may be quantized to fewer than 8 bits.
    pub(super) allows_low_bit: bool,
}

impl Affine {
    pub fn output_size(&self) -> usize {
        self.bias.len()
    }

    pub fn input_size(&self) -> usize {
        self.weights.info().column_count
    }

    /// Returns the layer, or an error if its output size is not `expected`.
    pub fn require_output_size(self, expected: usize) -> Result<Self> {
        let actual = self.output_size();
        if actual != expected {
            return Err(self.weights.make_error(format!("has an output size of {actual}; expected {expected}")));
        }
        Ok(self)
    }

    /// Returns the weights as `[output_size, input_size]` floats.
    pub fn dequantize_weights(&self) -> Result<Vec<f32>> {
        Ok(self.weights.read_rows(0..self.output_size())?.dequantize())
    }

    /// Returns a layer with new `weights` and `bias`. Its errors still name this layer's tensor.
    pub fn with_parameters(&self, weights: &[f32], bias: Vec<f32>) -> Self {
        let info = MatrixInfo {
            format: Format::F32,
            row_count: bias.len(),
            column_count: weights.len() / bias.len(),
            tensor_scale: 1.0,
        };
        // Requantizing to the same low-bit grid would erase a small update, such as a merged LoRA.
        let allows_low_bit = self.allows_low_bit && self.weights.info().format.is_float();
        Self { weights: self.weights.with_weights(QuantizedRows::quantize(info, weights)), bias, allows_low_bit }
    }

    /// Runs the layer on one vector, on the host.
    pub fn forward_vector(&self, input: &[f32]) -> Result<Vec<f32>> {
        let weights = self.dequantize_weights()?;
        let outputs = weights.chunks_exact(self.input_size()).zip(&self.bias).map(|(row, bias)| {
            let dot_product: f32 = row.iter().zip(input).map(|(weight, value)| weight * value).sum();
            dot_product + bias
        });
        Ok(outputs.collect())
    }
}
