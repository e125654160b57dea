//! The CPU implementation of [`EncoderOps`] and [`BinaryOps`].

mod binary_linear;

use lowbit_formats::Result;

use super::attention::{tiled, varlen};
use super::buffer::Buffer;
use super::isa::{with_base_isa, with_isa};
use super::linear::dense::DenseMatrix;
use super::matmul::I16x32;
use super::matrix::{Matrix, MatrixStorage};
use super::simd::{F32x16, Simd, kernel};
use super::sync::lock_mutex;
use super::{Cpu, Workspace, norm};
use crate::{BidirectionalAttention, BinaryOps, EncoderOps, Epilogue, LayerNorm, SequenceBatch};
use binary_linear::SignMatrix;

impl EncoderOps for Cpu {
    fn load_dense_matrix(&self, weights: &[f32], biases: &[f32]) -> Result<Matrix> {
        let matrix = with_base_isa!(self.isa, |simd| match self.precise {
            true => DenseMatrix::new::<_, F32x16>(simd, weights, biases),
            false => DenseMatrix::new::<_, I16x32>(simd, weights, biases),
        });
        Ok(Matrix(MatrixStorage::Dense(matrix)))
    }

    fn apply_layer_norm(&self, norm: &LayerNorm<Self>, buffer: &mut Buffer) {
        with_base_isa!(self.isa, |simd| buffer.rows_mut().for_each(|row| norm::apply_layer_norm(simd, norm, row)));
    }

    fn apply_bidirectional_attention(&self, layer: &BidirectionalAttention<Self>, output: &mut Buffer) {
        let BidirectionalAttention { queries, keys, values, .. } = layer;
        assert!(queries.head_dim == keys.head_dim && values.head_dim <= keys.head_dim);
        assert_eq!(keys.buffer.row_count(), values.buffer.row_count());

        let workspace = &mut self.lock_workspace();
        match &layer.sequences {
            SequenceBatch::Varlen { lengths, bias } => with_base_isa!(self.isa, |simd| {
                varlen::apply_varlen_attention(simd, workspace, layer, lengths, bias.as_ref(), output)
            }),
            SequenceBatch::Single { .. } => apply_tiled_attention(self, workspace, layer, output),
        }
    }

    fn gather_rows(&self, input: &Buffer, indices: &[Option<usize>], indices_per_row: usize, output: &mut Buffer) {
        output.reshape(indices.len() / indices_per_row, indices_per_row * input.column_count());
        self.lock_workspace().for_each_row(output, |row, values| {
            for (segment, index) in values.chunks_exact_mut(input.column_count()).zip(&indices[row * indices_per_row..])
            {
                match index {
                    Some(input_row) => segment.copy_from_slice(input.row(*input_row)),
                    None => segment.fill(0.0),
                }
            }
        });
    }

    fn add_broadcast_rows(&self, rows: &Buffer, output: &mut Buffer) {
        with_base_isa!(self.isa, |simd| add_broadcast_rows(simd, rows, output));
    }
}

/// Runs the tiled attention kernel that suits the precision and the instruction set of `cpu`.
fn apply_tiled_attention(
    cpu: &Cpu,
    workspace: &mut Workspace,
    layer: &BidirectionalAttention<Cpu>,
    output: &mut Buffer,
) {
    assert!(layer.keys.head_dim.is_multiple_of(2) && layer.keys.buffer.row_count() > 0);
    if cpu.precise {
        return with_base_isa!(cpu.isa, |simd| tiled::apply_tiled_attention::<_, F32x16>(
            simd, workspace, layer, output
        ));
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(amx) = cpu.isa.detect_amx() {
        return super::attention::tiled_amx::apply_tiled_attention(amx, workspace, layer, output);
    }
    with_isa!(cpu.isa, |simd| tiled::apply_tiled_attention::<_, I16x32>(simd, workspace, layer, output));
}

fn add_broadcast_rows<S: Simd>(simd: S, rows: &Buffer, output: &mut Buffer) {
    assert!(rows.column_count() == output.column_count() && output.row_count().is_multiple_of(rows.row_count()));
    let group_size = output.row_count() / rows.row_count();
    kernel!(simd, {
        for (index, output_row) in output.rows_mut().enumerate() {
            for (output, value) in output_row.iter_mut().zip(rows.row(index / group_size)) {
                *output += value;
            }
        }
    });
}

impl BinaryOps for Cpu {
    type Signs = Vec<u64>;
    type SignMatrix = SignMatrix;

    fn load_sign_matrix(&self, weights: &[u32], biases: &[f32]) -> Result<SignMatrix> {
        SignMatrix::new(weights, biases, &mut lock_mutex(&self.arena))
    }

    fn binarize_rows(&self, norm: Option<&LayerNorm<Self>>, input: &Buffer, output: &mut Vec<u64>) {
        with_base_isa!(self.isa, |simd| binary_linear::binarize_rows(simd, norm, input, output));
    }

    fn apply_binary_linear_to_signs(&self, matrix: &SignMatrix, input: &Vec<u64>, output: &mut Vec<u64>) {
        with_isa!(self.isa, |simd| matrix.bits.compute_signs(simd, input, output));
    }

    fn apply_binary_linear(
        &self,
        matrix: &SignMatrix,
        input: &Vec<u64>,
        epilogue: Epilogue<Self>,
        output: &mut Buffer,
    ) {
        with_isa!(self.isa, |simd| matrix.apply_linear(simd, input, epilogue, output));
    }
}
