//! Lists the tensors of multi-head latent attention.

use lowbit_formats::Result;

use super::{MatrixShape, TensorList};
use crate::spec::{MlaSpec, TensorRole as Role};
use crate::weights::TensorKind;

impl TensorList<'_> {
    pub(super) fn add_mla(&mut self, mla: &MlaSpec) -> Result<()> {
        let hidden_size = self.files.config.hidden_size;
        let query_size = mla.head_count * (mla.qk_nope_head_dim + mla.qk_rope_head_dim);
        match mla.q_lora_rank {
            None => self.add_matrix(Role::Query, TensorKind::Projection, MatrixShape::new(query_size, hidden_size))?,
            Some(rank) => {
                self.add_projection(Role::QueryDown, MatrixShape::new(rank, hidden_size), mla.has_bias)?;
                self.add_vector(Role::CompressedQueryNorm, rank)?;
                self.add_matrix(Role::QueryUp, TensorKind::Projection, MatrixShape::new(query_size, rank))?;
            }
        }

        let compressed_kv_size = mla.kv_lora_rank + mla.qk_rope_head_dim;
        let output_shape = MatrixShape::new(hidden_size, mla.head_count * mla.v_head_dim);
        self.add_projection(Role::KvDown, MatrixShape::new(compressed_kv_size, hidden_size), mla.has_bias)?;
        self.add_vector(Role::CompressedKvNorm, mla.kv_lora_rank)?;
        self.add_kv_up_projection(mla)?;
        self.add_projection(Role::AttentionOutput, output_shape, mla.has_bias)?;

        if let Some(indexer) = mla.get_own_indexer() {
            let kind = TensorKind::Router;
            let query_shape =
                MatrixShape::new(indexer.head_count * indexer.head_dim, mla.q_lora_rank.unwrap_or(hidden_size));
            self.add_matrix(Role::IndexerQuery, kind, query_shape)?;
            self.add_matrix(Role::IndexerKey, kind, MatrixShape::new(indexer.head_dim, hidden_size))?;
            self.add_matrix(Role::IndexerHeadWeights, kind, MatrixShape::new(indexer.head_count, hidden_size))?;
            self.add_vector(Role::IndexerKeyNorm, indexer.head_dim)?;
            self.add_vector(Role::IndexerKeyNormBias, indexer.head_dim)?;
        } else if mla.indexer.is_some() && self.files.is_gguf() {
            // llama.cpp accepts an indexer in a layer that shares an earlier one, and does not run it.
            for role in [
                Role::IndexerQuery,
                Role::IndexerKey,
                Role::IndexerHeadWeights,
                Role::IndexerKeyNorm,
                Role::IndexerKeyNormBias,
            ] {
                self.ignore_tensor(role);
            }
        }
        Ok(())
    }

    /// Adds the projection from the latent to keys and values, which all but the oldest GGUF files split in two.
    fn add_kv_up_projection(&mut self, mla: &MlaSpec) -> Result<()> {
        let &MlaSpec { head_count, kv_lora_rank, qk_nope_head_dim, v_head_dim, .. } = mla;
        let shape = MatrixShape::new(head_count * (qk_nope_head_dim + v_head_dim), kv_lora_rank);
        if !self.files.is_gguf() || self.has_matrix(self.make_id(Role::KvUp), shape.row_count) {
            return self.add_matrix(Role::KvUp, TensorKind::Projection, shape);
        }
        for (role, head_shape) in [
            (Role::TransposedKeyUp, MatrixShape::new(kv_lora_rank, qk_nope_head_dim)),
            (Role::ValueUp, MatrixShape::new(v_head_dim, kv_lora_rank)),
        ] {
            let id = self.make_id(role);
            self.push_tensor(
                id,
                TensorKind::Projection,
                self.find_head_stack(id, head_shape, head_count)?,
                self.quant,
            )?;
        }
        Ok(())
    }
}
