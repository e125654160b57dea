//! The input stage that both decoders share.

use lowbit_compute::{Device, VisionOps};
use lowbit_formats::Result;

use crate::networks::embeddings::PointEmbedding;
use crate::networks::layers::{Sequential, as_input, upload_rows};
use crate::networks::loader::WeightLoader;
use crate::networks::transformer::get_hidden_size;

const COORDINATE_COUNT: usize = 3;

/// Maps points of the unit cube to tokens: `input_layer(fourier_features(point) + in_proj(point))`.
pub struct PointEmbedder<'a, D: Device> {
    pub device: &'a D,
    pub hidden_size: usize,
    fourier_features: PointEmbedding,
    coordinate_projection: Sequential<'a, D>,
    input_layer: Sequential<'a, D>,
}

impl<'a, D: VisionOps> PointEmbedder<'a, D> {
    pub fn load(loader: &WeightLoader<'a, D>) -> Result<Self> {
        let hidden_size = get_hidden_size(loader, "in_proj")?;
        let coordinate_projection = loader.read_linear("in_proj", COORDINATE_COUNT)?;
        let input_layer = loader.read_linear("input_layer", hidden_size)?.require_output_size(hidden_size)?;
        Ok(Self {
            device: loader.device,
            hidden_size,
            fourier_features: PointEmbedding::for_anchors(hidden_size),
            coordinate_projection: loader.load_f32(coordinate_projection, None)?,
            input_layer: loader.load_f32(input_layer, None)?,
        })
    }

    /// Returns `[points, hidden_size]`.
    pub fn forward(&self, points: &[[f32; COORDINATE_COUNT]]) -> D::Buffer {
        let mut features = upload_rows(self.device, &self.fourier_features.embed_points(points), self.hidden_size);
        let coordinates = upload_rows(self.device, points.as_flattened(), COORDINATE_COUNT);
        self.coordinate_projection.forward_add(as_input(&coordinates), None, &mut features);
        self.input_layer.forward(as_input(&features))
    }
}
