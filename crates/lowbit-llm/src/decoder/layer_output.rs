//! Loads and runs what follows a layer's feed-forward network: per-layer embeddings, and a scale on the residual stream.

use lowbit_compute::{Device, UnaryFunction};
use lowbit_formats::Result;

use super::activations::Activations;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::per_layer_embedding::PerLayerEmbedding;
use crate::spec::{TensorId, TensorRole as Role};

pub struct LayerOutput<D: Device> {
    per_layer_embedding: Option<PerLayerEmbedding<D>>,
    scale: Option<f32>,
}

impl<D: Device> LayerOutput<D> {
    /// An output that leaves the residual stream unchanged.
    pub const IDENTITY: Self = Self { per_layer_embedding: None, scale: None };
}

impl<D: Device> LayerLoader<'_, D> {
    pub fn load_layer_output(&self, layer_index: usize) -> Result<LayerOutput<D>> {
        let scale_id = TensorId::in_layer(layer_index, Role::LayerOutputScale);
        let scale = self.spec.has_layer_output_scales.then(|| self.read_vector(scale_id)).transpose()?;
        Ok(LayerOutput {
            per_layer_embedding: self.load_per_layer_embedding(layer_index)?,
            scale: scale.map(|values| values[0]),
        })
    }
}

impl<D: Device> LayerOps<'_, D> {
    pub fn apply_layer_output(&self, output: &LayerOutput<D>, activations: &mut Activations<D>) {
        if let Some(block) = &output.per_layer_embedding {
            self.apply_per_layer_embedding(block, activations);
        }
        if let Some(scale) = output.scale {
            self.device.apply_unary(UnaryFunction::Scale(scale), &mut activations.residual);
        }
    }
}
