//! The implementations of [`EncoderOps`] and [`BinaryOps`].

pub mod binary;

use lowbit_compute::{
    AllocationKind, BidirectionalAttention, BinaryOps, Device, EncoderOps, Epilogue, LayerNorm, Projection,
};
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, Result};

use crate::attention::bidirectional;
use crate::buffer::Buffer;
use crate::elementwise::ElementwiseOp;
use crate::norm::apply_layer_norm;
use crate::weights::Matrix;
use crate::{Gpu, copy};
use binary::{SignBuffer, SignMatrix};

impl EncoderOps for Gpu {
    fn load_dense_matrix(&self, weights: &[f32], biases: &[f32]) -> Result<Matrix> {
        let format = if self.has_tensor_cores() { Format::Bf16 } else { Format::F32 };
        let row_count = biases.len();
        let info = MatrixInfo { format, row_count, column_count: weights.len() / row_count, tensor_scale: 1.0 };
        let weights = QuantizedRows::quantize(info, weights);
        self.load_matrix(&[Projection { bias: Some(biases), ..Projection::new(&weights) }], AllocationKind::Arena)
    }

    fn apply_layer_norm(&self, norm: &LayerNorm<Self>, buffer: &mut Buffer) {
        self.enqueue_operation(|_| apply_layer_norm(self, norm, buffer.as_view(self), buffer.as_view(self)));
    }

    fn apply_bidirectional_attention(&self, layer: &BidirectionalAttention<Self>, output: &mut Buffer) {
        self.enqueue_operation(|workspace| bidirectional::apply_attention(self, workspace, layer, output));
    }

    fn gather_rows(&self, input: &Buffer, row_indices: &[Option<usize>], indices_per_row: usize, output: &mut Buffer) {
        let row_indices = row_indices.iter().copied();
        self.enqueue_operation(|workspace| {
            copy::gather_rows(self, &mut workspace.index_buffer, input, row_indices, indices_per_row, output)
        });
    }

    fn add_broadcast_rows(&self, rows: &Buffer, output: &mut Buffer) {
        let operation = ElementwiseOp { accumulates: true, ..ElementwiseOp::default() };
        self.enqueue_operation(|_| operation.apply_to_rows(self, rows.as_view(self), output.as_view(self)));
    }
}

impl BinaryOps for Gpu {
    type Signs = SignBuffer;
    type SignMatrix = SignMatrix;

    fn load_sign_matrix(&self, weights: &[u32], biases: &[f32]) -> Result<SignMatrix> {
        SignMatrix::upload_weights(self, weights, biases)
    }

    fn binarize_rows(&self, norm: Option<&LayerNorm<Self>>, input: &Buffer, output: &mut SignBuffer) {
        self.enqueue_operation(|workspace| {
            let Some(norm) = norm else { return output.pack_signs(self, input) };
            let normalized = &mut workspace.temporaries.input;
            normalized.set_shape(self, input.row_count, input.column_count)?;
            apply_layer_norm(self, norm, input.as_view(self), normalized.as_view(self))?;
            output.pack_signs(self, normalized)
        });
    }

    fn apply_binary_linear_to_signs(&self, matrix: &SignMatrix, input: &SignBuffer, output: &mut SignBuffer) {
        self.enqueue_operation(|_| matrix.multiply_to_signs(self, input, output));
    }

    fn apply_binary_linear(
        &self,
        matrix: &SignMatrix,
        input: &SignBuffer,
        epilogue: Epilogue<Self>,
        output: &mut Buffer,
    ) {
        self.enqueue_operation(|_| matrix.multiply_to_floats(self, input, epilogue, output));
    }
}
