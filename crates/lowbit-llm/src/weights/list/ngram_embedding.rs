//! Lists the tensors of hashed n-gram embeddings.

use lowbit_formats::Result;
use safetensors::Dtype;

use super::{MatrixShape, TensorList};
use crate::spec::{NgramEmbeddingSpec, NgramHash, NgramTensor, TensorId, TensorRole as Role};
use crate::weights::TensorKind;

impl TensorList<'_> {
    pub(super) fn add_ngram_embedding(&mut self, spec: &NgramEmbeddingSpec) -> Result<()> {
        let table_role = Role::Ngram(NgramTensor::Table);
        for (shard_index, row_count) in spec.iter_shard_row_counts().enumerate() {
            let id = TensorId { expert_index: Some(shard_index), ..self.make_id(table_role) };
            // A GGUF file has one table, outside the layers.
            let stored_id = if self.files.is_gguf() { TensorId::global(table_role) } else { id };
            let stored = self.find_matrix(stored_id, MatrixShape::new(row_count, spec.head_dim))?;
            self.push_tensor(id, TensorKind::LookupTable, stored, self.quant)?;
        }

        let embedding_size = spec.compute_embedding_size();
        let residual_size = self.files.config.compute_residual_size();
        let value_shape = MatrixShape::new(self.files.config.hidden_size, embedding_size);
        self.add_projection(Role::Ngram(NgramTensor::Key), MatrixShape::new(residual_size, embedding_size), false)?;
        self.add_projection(Role::Ngram(NgramTensor::Value), value_shape, false)?;
        for tensor in [NgramTensor::KeyNorm, NgramTensor::QueryNorm, NgramTensor::ConvNorm] {
            self.add_norm(Role::Ngram(tensor), Some(spec.norm), residual_size)?;
        }
        self.add_array(Role::Ngram(NgramTensor::Conv), &[residual_size, 1, spec.convolution.shape.width])?;
        self.check_hash_constants(&spec.hash)
    }

    /// Checks that any constants that the checkpoint stores are those that were derived from the config.
    fn check_hash_constants(&mut self, hash: &NgramHash) -> Result<()> {
        let constants = [
            (NgramTensor::Multipliers, hash.multipliers.clone()),
            (NgramTensor::HeadSizes, hash.head_sizes.iter().map(|&size| size as u64).collect()),
            (NgramTensor::HeadOffsets, hash.iter_head_offsets().map(|offset| offset as u64).collect()),
        ];
        let files = self.files;
        let checkpoint = &files.checkpoint;
        for (tensor, expected) in constants {
            let Some(name) = self.ignore_tensor(Role::Ngram(tensor)).filter(|name| checkpoint.has_tensor(name)) else {
                continue;
            };
            let stored = checkpoint.get_tensor(&name)?.require_shape(&[expected.len()])?;
            let actual: Vec<u64> = stored.read_values(&[Dtype::I64])?;
            if actual != expected {
                return Err(stored.make_error(format!("is {actual:?}, but the model's config implies {expected:?}")));
            }
        }
        Ok(())
    }
}
