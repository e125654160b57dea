//! Lists the tensors of grouped-query attention.

use lowbit_compute::OutputGate;
use lowbit_formats::Result;

use super::{MatrixShape, TensorList};
use crate::spec::{GqaSpec, TensorRole as Role};
use crate::weights::TensorKind;

impl TensorList<'_> {
    pub(super) fn add_gqa(&mut self, gqa: &GqaSpec) -> Result<()> {
        let hidden_size = self.files.config.hidden_size;
        let output_size = gqa.head_count * gqa.head_dim;
        for projection in gqa.list_input_projections() {
            let shape = MatrixShape::new(projection.row_count, hidden_size);
            match projection.role {
                // Like a router, the indexer makes a discrete choice, which low-bit weights would change.
                Role::IndexerQuery | Role::IndexerKey => self.add_matrix(projection.role, TensorKind::Router, shape)?,
                // A gate with one row for each head is small, and its error scales a whole head.
                Role::AttentionGate if gqa.output_gate == Some(OutputGate::PerHead) => {
                    self.add_matrix(projection.role, TensorKind::Router, shape)?;
                }
                role => self.add_projection(role, shape, projection.has_bias)?,
            }
        }
        self.add_projection(Role::AttentionOutput, MatrixShape::new(hidden_size, output_size), gqa.has_output_bias)?;

        self.add_norm(Role::QueryNorm, gqa.qk_norm, gqa.compute_qk_norm_size(gqa.head_count))?;
        self.add_norm(Role::KeyNorm, gqa.get_key_norm(), gqa.compute_qk_norm_size(gqa.kv_head_count))?;
        if gqa.kv_source_layer.is_some() {
            for role in [Role::Key, Role::Value, Role::KeyNorm] {
                self.ignore_tensor(role);
            }
        }
        if gqa.has_sinks {
            self.add_vector(Role::AttentionSinks, gqa.head_count)?;
        }
        if let Some(indexer) = gqa.indexer {
            self.add_norm(Role::IndexerQueryNorm, Some(indexer.norm), indexer.head_dim)?;
            self.add_norm(Role::IndexerKeyNorm, Some(indexer.norm), indexer.head_dim)?;
        }
        self.add_norm(Role::AttentionSubNorm, gqa.sub_norm, output_size)
    }
}
