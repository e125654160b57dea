//! Device-resident layers and feature maps.

use lowbit_compute::{
    ConvWindow, Device, Epilogue, Extent, FeatureMapView, LayerInput, LayerNorm, MlpLayer, VisionOps,
};
use lowbit_formats::{Error, Result};

use super::host::{FloatImage, RGB_CHANNEL_COUNT};

/// Copies row-major `values` into a new device buffer.
pub fn upload_rows<D: Device>(device: &D, values: &[f32], column_count: usize) -> D::Buffer {
    let mut buffer = D::Buffer::default();
    device.upload(values, column_count, &mut buffer);
    buffer
}

/// Copies the first `row_count` rows of `buffer` to the host. Returns an error if a value is not finite.
pub fn download_rows<D: Device>(device: &D, buffer: &D::Buffer, row_count: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    device.download(buffer, 0..row_count, &mut values)?;
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Error::Runtime("an activation is not finite; the model's weights may be corrupt".into()));
    }
    Ok(values)
}

/// Passes the rows of `buffer` to a layer unchanged.
pub fn as_input<D: Device>(buffer: &D::Buffer) -> LayerInput<'_, D> {
    LayerInput::Rows { buffer, norm: None }
}

/// Passes the rows of `buffer` to a layer through `norm`.
pub fn as_normalized_input<'a, D: Device>(buffer: &'a D::Buffer, norm: &'a LayerNorm<D>) -> LayerInput<'a, D> {
    LayerInput::Rows { buffer, norm: Some(norm) }
}

/// A channels-last feature map.
pub struct FeatureMap<D: Device> {
    /// `[height * width, channel_count]`
    pub buffer: D::Buffer,
    pub extent: Extent,
    pub channel_count: usize,
}

impl<D: VisionOps> FeatureMap<D> {
    pub fn from_image(device: &D, image: &FloatImage) -> Self {
        let buffer = upload_rows(device, &image.values, RGB_CHANNEL_COUNT);
        Self { buffer, extent: image.extent, channel_count: RGB_CHANNEL_COUNT }
    }

    /// Resizes `maps` bilinearly to `extent`, and concatenates their channels.
    pub fn from_resized<'a>(device: &D, maps: impl IntoIterator<Item = &'a Self>, extent: Extent) -> Self
    where
        D: 'a,
    {
        let maps = Vec::from_iter(maps);
        let inputs = Vec::from_iter(maps.iter().map(|map| FeatureMapView { buffer: &map.buffer, extent: map.extent }));
        let mut buffer = D::Buffer::default();
        device.resize_bilinear(&inputs, extent, &mut buffer);
        Self { buffer, extent, channel_count: maps.iter().map(|map| map.channel_count).sum() }
    }

    /// Passes the map's im2col patches to a layer, which makes that layer a convolution.
    pub fn as_patches(&self, window: ConvWindow) -> LayerInput<'_, D> {
        LayerInput::Patches { feature_map: &self.buffer, extent: self.extent, window, deformation: None }
    }
}

struct LoadedLayer<'a, D: Device> {
    matrix: D::Matrix,
    epilogue: Epilogue<'a, D>,
}

/// A sequence of linear layers, each with its epilogue, that runs as one fused operation.
pub struct Sequential<'a, D: Device> {
    device: &'a D,
    layers: Vec<LoadedLayer<'a, D>>,
    /// The output size of the last layer.
    pub output_size: usize,
}

impl<'a, D: VisionOps> Sequential<'a, D> {
    pub fn new(device: &'a D, matrix: D::Matrix, epilogue: Epilogue<'a, D>, output_size: usize) -> Self {
        Self { device, layers: vec![LoadedLayer { matrix, epilogue }], output_size }
    }

    pub fn append_layers(mut self, next: Self) -> Self {
        self.layers.extend(next.layers);
        Self { output_size: next.output_size, ..self }
    }

    /// Returns `layers(input)` in a new buffer.
    pub fn forward(&self, input: LayerInput<D>) -> D::Buffer {
        let mut output = D::Buffer::default();
        self.forward_into(input, &mut output);
        output
    }

    /// Computes `output = layers(input)`.
    pub fn forward_into(&self, input: LayerInput<D>, output: &mut D::Buffer) {
        self.device.apply_fused_mlp(input, &self.list_layers(), output);
    }

    /// Computes `output += gate * layers(input)`. `gate` is one row of per-channel scales. The last layer must have
    /// no activation.
    pub fn forward_add(&self, input: LayerInput<D>, gate: Option<&D::Buffer>, output: &mut D::Buffer) {
        let mut layers = self.list_layers();
        let Some(MlpLayer { epilogue: last_epilogue @ Epilogue::Store, .. }) = layers.last_mut() else {
            panic!("a layer that adds to the residual must have no activation");
        };
        *last_epilogue = Epilogue::Add { channel_scales: gate };
        self.device.apply_fused_mlp(input, &layers, output);
    }

    /// Computes `hidden_states += gate * layers(norm(hidden_states))`, overwriting `temporary`.
    pub fn forward_residual(
        &self,
        norm: &LayerNorm<D>,
        gate: Option<&D::Buffer>,
        hidden_states: &mut D::Buffer,
        temporary: &mut D::Buffer,
    ) {
        self.device.concat_rows(&[hidden_states], temporary);
        self.forward_add(as_normalized_input(temporary, norm), gate, hidden_states);
    }

    /// Runs the layers on one host vector.
    pub fn forward_vector(&self, input: &[f32]) -> Result<Vec<f32>> {
        let input = upload_rows(self.device, input, input.len());
        download_rows(self.device, &self.forward(as_input(&input)), 1)
    }

    /// Runs the first layer as a convolution over `input`, and any later layers per pixel.
    pub fn forward_conv(&self, input: &FeatureMap<D>, window: ConvWindow) -> FeatureMap<D> {
        FeatureMap {
            buffer: self.forward(input.as_patches(window)),
            extent: window.compute_output_extent(input.extent),
            channel_count: self.output_size,
        }
    }

    fn list_layers(&self) -> Vec<MlpLayer<'_, D>> {
        self.layers.iter().map(|layer| MlpLayer { matrix: &layer.matrix, epilogue: layer.epilogue }).collect()
    }
}
