//! The CPU's weight matrix. How it was loaded determines the kernels that multiply it.

use lowbit_formats::InputTransform;

use super::linear::dense::DenseMatrix;
use super::projection::PackedProjection;

/// The weights and biases of a linear layer.
pub struct Matrix(pub(super) MatrixStorage);

pub(super) enum MatrixStorage {
    /// From [`Device::load_matrix`](crate::Device::load_matrix). Each projection keeps its own format and tensor scale.
    Projections(Vec<PackedProjection>),
    /// From [`EncoderOps::load_dense_matrix`](crate::EncoderOps::load_dense_matrix).
    Dense(DenseMatrix),
    /// From [`Device::add_input_transform`](crate::Device::add_input_transform).
    Transformed { matrix: Box<Matrix>, transform: InputTransform },
}

impl Matrix {
    pub(super) fn projections(&self) -> &[PackedProjection] {
        match &self.0 {
            MatrixStorage::Projections(projections) => projections,
            MatrixStorage::Dense(_) => panic!("only apply_linear accepts a matrix from load_dense_matrix"),
            MatrixStorage::Transformed { .. } => panic!("this operation does not apply an input transform"),
        }
    }
}
