//! Lists the tensors of per-layer embeddings.

use lowbit_formats::Result;

use super::{MatrixShape, TensorList};
use crate::spec::{PerLayerEmbeddingSpec, PerLayerTensor, TensorRole as Role};
use crate::weights::TensorKind;

impl TensorList<'_> {
    /// Adds the tensors that compute the inputs of all layers.
    pub(super) fn add_per_layer_inputs(&mut self, spec: &PerLayerEmbeddingSpec) -> Result<()> {
        let total_size = self.files.config.count_layers() * spec.size;
        let table_shape = MatrixShape::new(spec.row_count, total_size);
        let projection_shape = MatrixShape::new(total_size, self.files.config.hidden_size);
        self.add_matrix(Role::PerLayer(PerLayerTensor::Table), TensorKind::LookupTable, table_shape)?;
        self.add_matrix(Role::PerLayer(PerLayerTensor::InputProjection), TensorKind::Router, projection_shape)?;
        self.add_norm(Role::PerLayer(PerLayerTensor::InputNorm), Some(spec.norm), spec.size)
    }

    /// Adds the tensors with which one layer adds its input to the residual stream.
    pub(super) fn add_per_layer_output(&mut self, spec: &PerLayerEmbeddingSpec) -> Result<()> {
        let hidden_size = self.files.config.hidden_size;
        self.add_projection(Role::PerLayer(PerLayerTensor::Gate), MatrixShape::new(spec.size, hidden_size), false)?;
        self.add_projection(Role::PerLayer(PerLayerTensor::Output), MatrixShape::new(hidden_size, spec.size), false)?;
        self.add_norm(Role::PerLayer(PerLayerTensor::OutputNorm), Some(spec.norm), hidden_size)
    }
}
