//! The last projection of a sublayer, which updates the residual stream.

use lowbit_compute::{Device, Epilogue, Linear, RmsNorm};

use super::layer_ops::LayerOps;

/// The last projection of a sublayer: `residual += residual_multiplier * post_norm(matrix * sub_norm(input))`.
pub struct OutputProjection<D: Device> {
    pub sub_norm: Option<RmsNorm<D>>,
    pub matrix: D::Matrix,
    pub post_norm: Option<RmsNorm<D>>,
    pub residual_multiplier: f32,
}

impl<D: Device> OutputProjection<D> {
    /// Creates a projection whose result is added to the residual stream without norms or scaling.
    pub fn new(matrix: D::Matrix) -> Self {
        Self { sub_norm: None, matrix, post_norm: None, residual_multiplier: 1.0 }
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Applies `projection` to `input`, and adds the result to `residual`. `scratch` holds the input of any post-norm.
    pub fn add_to_residual(
        &self,
        projection: &OutputProjection<D>,
        input: &D::Buffer,
        scratch: &mut D::Buffer,
        residual: &mut D::Buffer,
    ) {
        let linear = self.build_linear(projection.sub_norm.as_ref(), &projection.matrix);
        match &projection.post_norm {
            Some(post_norm) => {
                self.device.apply_linear(&linear, input, scratch);
                self.device.add_rms_norm(post_norm, scratch, projection.residual_multiplier, residual);
            }
            None => {
                let epilogue = Epilogue::Add { channel_scales: None };
                let fused = Linear { epilogue, output_scale: projection.residual_multiplier, ..linear };
                self.device.apply_linear(&fused, input, residual);
            }
        }
    }
}
