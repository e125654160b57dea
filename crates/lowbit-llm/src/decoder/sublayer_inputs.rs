//! Computes the embeddings and the MoE routing that calibration needs before it can run a sublayer.

use lowbit_compute::Device;
use lowbit_formats::Result;

use super::activations::Activations;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::lookup_table::LookupTable;
use super::rms_norm::normalize_rows;
use crate::spec::{FeedForward, HyperConnectionSite, ModelSpec};
use crate::sublayer::HiddenStates;
use crate::weights::Tensor;

/// The number of tokens in one router matmul.
const ROUTER_BATCH_TOKENS: usize = 512;

impl ModelSpec {
    /// Returns the hidden states before the first layer. `tensors` must contain the token embeddings.
    pub fn embed_tokens(&self, tensors: &[Tensor], token_ids: &[u32]) -> Result<HiddenStates> {
        let table = LookupTable::open(&[Tensor::find_embedding(tensors)])?;
        let mut residual = self.read_scaled_embeddings(&table, token_ids)?;
        if let Some(norm) = self.embedding_norm {
            normalize_rows(&mut residual, &vec![1.0; self.hidden_size], norm.epsilon);
        }
        if let Some(connection) = self.hyper_connection {
            residual = residual.chunks(self.hidden_size).flat_map(|row| row.repeat(connection.stream_count)).collect();
        }
        Ok(HiddenStates { token_ids: token_ids.into(), residual, ..HiddenStates::default() })
    }

    /// Returns the rows `token_ids` of the token embeddings `table`, times the embedding multiplier.
    pub(super) fn read_scaled_embeddings(&self, table: &LookupTable, token_ids: &[u32]) -> Result<Vec<f32>> {
        let mut embeddings = table.read_rows(&Vec::from_iter(token_ids.iter().map(|&id| id as usize)))?;
        embeddings.iter_mut().for_each(|value| *value *= self.embedding_multiplier);
        Ok(embeddings)
    }

    /// Returns the selected experts and their routing weights for each token of `input`, or nothing for a dense layer.
    /// `tensors` must contain those of the layer's feed-forward network, except its MLPs.
    pub fn route_tokens<D: Device>(
        &self,
        device: &D,
        layer_index: usize,
        tensors: &[Tensor],
        input: &HiddenStates,
    ) -> Result<Vec<Vec<(usize, f32)>>> {
        let Some(moe) = self.layers[layer_index].get_feed_forward().and_then(FeedForward::get_moe) else {
            return Ok(Vec::new());
        };
        let loader = LayerLoader::new_temporary(device, self, tensors);
        let connection = loader.load_hyper_connection(Some(layer_index), HyperConnectionSite::FeedForward)?;
        let pre_norm = loader.load_feed_forward_norm(layer_index)?;
        let weights = loader.load_router(layer_index, moe, &Vec::from_iter(0..moe.expert_count))?;
        let router = weights.to_router(pre_norm.as_ref(), None);

        let ops = LayerOps { device, prefill_row_count: 0 };
        let residual_size = self.compute_residual_size();
        let mut activations = Activations::<D>::for_model(self);
        let mut logits = Vec::new();
        for rows in input.residual.chunks(ROUTER_BATCH_TOKENS * residual_size) {
            device.upload(rows, residual_size, activations.get_streams_mut());
            ops.read_streams(connection.as_ref(), &mut activations);
            let linear = ops.build_linear(router.norm, router.matrix);
            device.apply_linear(&linear, &activations.residual, &mut activations.logits);
            device.download(&activations.logits, 0..rows.len() / residual_size, &mut logits)?;
        }

        let download_vector = |buffer: &D::Buffer| {
            let mut values = Vec::new();
            device.download(buffer, 0..1, &mut values).map(|()| values)
        };
        let selection_bias = router.selection_bias.map(download_vector).transpose()?;
        let expert_scales = router.expert_scales.map(download_vector).transpose()?;
        let scale_weight =
            |(id, weight): (usize, f32)| (id, weight * expert_scales.as_ref().map_or(1.0, |scales| scales[id]));
        let routes =
            logits.chunks(moe.expert_count).map(|row| moe.routing.select_experts(row, selection_bias.as_deref()));
        Ok(routes.map(|selected| selected.into_iter().map(scale_weight).collect()).collect())
    }
}
