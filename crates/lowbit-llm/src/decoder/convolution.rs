//! Loads and runs a causal depthwise convolution.

use lowbit_compute::{Activation, Convolution, ConvolutionShape, Device};
use lowbit_formats::Result;

use super::layer_loader::LayerLoader;
use crate::spec::{ConvolutionSpec, TensorId};

pub struct ConvolutionWeights<D: Device> {
    /// `[width, channel_count]`
    weights: D::Buffer,
    bias: Option<D::Buffer>,
    activation: Option<Activation>,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads the filters `id`, which are `[channel_count, 1, width]`. `bias_id` is read only if `spec` has a bias.
    pub fn load_convolution(
        &self,
        id: TensorId,
        bias_id: TensorId,
        spec: &ConvolutionSpec,
    ) -> Result<ConvolutionWeights<D>> {
        let ConvolutionShape { channel_count, width, .. } = spec.shape;
        let filters = self.read_vector(id)?;
        let taps = Vec::from_iter((0..width).flat_map(|tap| filters[tap..].iter().step_by(width).copied()));
        let mut weights = D::Buffer::default();
        self.matrix_loader.device.upload(&taps, channel_count, &mut weights);

        let bias = spec.has_bias.then(|| self.read_vector(bias_id)).transpose()?;
        let bias = bias.map(|bias| self.matrix_loader.upload_vector(&bias));
        Ok(ConvolutionWeights { weights, bias, activation: spec.activation })
    }
}

impl<D: Device> ConvolutionWeights<D> {
    /// Builds the operation on the input columns from `first_column` on, for layer `layer_index` of a recurrent group.
    pub fn build_operation(&self, layer_index: usize, first_column: usize) -> Convolution<'_, D> {
        let Self { weights, bias, activation } = self;
        Convolution { layer_index, first_column, weights, bias: bias.as_ref(), activation: *activation }
    }
}
