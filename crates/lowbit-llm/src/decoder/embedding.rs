//! Loads the token embeddings, and computes the inputs of the layers from token IDs.

use std::sync::Arc;

use lowbit_compute::{Device, RmsNorm};
use lowbit_formats::Result;

use super::activations::Activations;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::lm_head::LmHead;
use super::lookup_table::LookupTable;
use crate::spec::{NormSpec, TensorId, TensorRole as Role};

pub struct TokenEmbedding<D: Device> {
    table: Arc<D::Matrix>,
    hidden_size: usize,
    multiplier: f32,
    norm: Option<RmsNorm<D>>,
    per_layer_table: Option<LookupTable>,
    /// The number of residual streams, if the model has hyper-connections.
    stream_count: Option<usize>,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads the token embeddings, which share the matrix of `lm_head` if they are tied to it.
    pub fn load_token_embedding(&self, lm_head: &LmHead<D>) -> Result<TokenEmbedding<D>> {
        let spec = self.spec;
        let id = TensorId::global(Role::Embedding);
        let table = match self.is_lm_head_tied() {
            true => lm_head.matrix.clone(),
            false => Arc::new(self.load_projections(&[id], false)?),
        };
        Ok(TokenEmbedding {
            table,
            hidden_size: spec.hidden_size,
            multiplier: spec.embedding_multiplier,
            norm: self.load_optional_norm(id, spec.embedding_norm.map(NormSpec::to_unweighted), spec.hidden_size)?,
            per_layer_table: self.open_per_layer_table()?,
            stream_count: spec.hyper_connection.map(|connection| connection.stream_count),
        })
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Sets the residual stream to the embeddings of `token_ids`, and initializes any other inputs of the layers.
    pub fn embed_tokens(
        &self,
        embedding: &TokenEmbedding<D>,
        token_ids: &[u32],
        activations: &mut Activations<D>,
    ) -> Result<()> {
        let TokenEmbedding { table, hidden_size, multiplier, .. } = embedding;
        let Activations { residual, post_norm_input, .. } = activations;
        match &embedding.norm {
            Some(norm) => {
                self.device.embed_tokens(table, token_ids, *multiplier, post_norm_input);
                self.device.apply_rms_norm(norm, *hidden_size, post_norm_input, residual);
            }
            None => self.device.embed_tokens(table, token_ids, *multiplier, residual),
        }

        if let Some(per_layer_table) = &embedding.per_layer_table {
            let buffers = activations.per_layer.get_or_insert_default();
            self.device.embed_tokens(table, token_ids, *multiplier, &mut buffers.embeddings);
            self.upload_per_layer_rows(per_layer_table, token_ids, buffers)?;
        }
        if let Some(stream_count) = embedding.stream_count {
            self.expand_to_streams(*hidden_size, stream_count, activations);
        }
        Ok(())
    }
}
