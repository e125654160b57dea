//! The operations of vision networks, which process images and sequences of thousands of tokens.
//!
//! A feature map is a buffer in channels-last layout: one row per pixel in row-major order, and one column per channel.

use super::{Activation, Device, EncoderOps, Epilogue, LayerNorm};

/// The head dimension that [`VisionOps::apply_qk_rope_norm`] requires.
pub const VISION_HEAD_DIM: usize = 64;

/// Lower bound on the L2 norm that [`VisionOps::apply_qk_rope_norm`] divides a head by.
pub const MIN_HEAD_NORM: f32 = 1e-12;

/// Compute-bound operations, each of which is parallelized across the whole device.
pub trait VisionOps: EncoderOps {
    /// Applies `layers` in order to each row of `input`. Only the last layer's epilogue may accumulate.
    ///
    /// This is separate from [`Device::apply_linear`] because it takes a block of rows through im2col or a LayerNorm
    /// and then through every layer, so that only the last layer's output is materialized. The im2col matrix of one 3x3
    /// convolution over 1024x1024 pixels and 128 channels would take 4.8 GB, whereas the whole splat pipeline peaks at
    /// 2.2 GB. The CPU also packs each weight panel once for all rows, of which there are thousands.
    fn apply_fused_mlp(&self, input: LayerInput<Self>, layers: &[MlpLayer<Self>], output: &mut Self::Buffer);

    /// Applies RoPE and then a per-head RMSNorm, in place, to the heads at the start of each row of `buffer`.
    fn apply_qk_rope_norm(&self, operation: &QkRopeNorm<Self>, buffer: &mut Self::Buffer);

    /// Applies GroupNorm with `group_count` groups of consecutive channels, followed by `activation`.
    fn apply_group_norm(
        &self,
        norm: &LayerNorm<Self>,
        group_count: usize,
        activation: Option<Activation>,
        input: &Self::Buffer,
        output: &mut Self::Buffer,
    );

    /// Resizes each of `feature_maps` to `extent` by bilinear interpolation with aligned corners, and concatenates
    /// their channels.
    fn resize_bilinear(&self, feature_maps: &[FeatureMapView<Self>], extent: Extent, output: &mut Self::Buffer);

    /// Sets `output` to the concatenation of the rows of `inputs`.
    fn concat_rows(&self, inputs: &[&Self::Buffer], output: &mut Self::Buffer);

    /// Multiplies each row of `buffer` by the corresponding element of `scales`, which has shape `[rows, 1]`.
    fn scale_rows(&self, scales: &Self::Buffer, buffer: &mut Self::Buffer);
}

/// The spatial size of a feature map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The height in pixels.
    pub height: usize,
    /// The width in pixels.
    pub width: usize,
}

impl Extent {
    /// Returns `height * width`.
    pub fn pixel_count(self) -> usize {
        self.height * self.width
    }

    /// Applies `transform` to the height and to the width.
    pub fn map(self, transform: impl Fn(usize) -> usize) -> Self {
        Self { height: transform(self.height), width: transform(self.width) }
    }
}

/// A borrowed feature map and its size.
pub struct FeatureMapView<'a, D: Device> {
    /// Shape `[extent.pixel_count(), channels]`.
    pub buffer: &'a D::Buffer,
    /// The spatial size.
    pub extent: Extent,
}

/// The geometry of a convolution with a square kernel.
#[derive(Clone, Copy, Debug)]
pub struct ConvWindow {
    /// The kernel's height and width in pixels.
    pub kernel_size: usize,
    /// Distance in input pixels between adjacent output pixels.
    pub stride: usize,
    /// Number of zero pixels before each spatial axis.
    pub padding_before: usize,
    /// Number of zero pixels after each spatial axis.
    pub padding_after: usize,
}

impl ConvWindow {
    /// Creates a stride-1 convolution that preserves the input's extent. `kernel_size` must be odd.
    pub fn with_same_padding(kernel_size: usize) -> Self {
        Self { kernel_size, stride: 1, padding_before: kernel_size / 2, padding_after: kernel_size / 2 }
    }

    /// Creates an unpadded convolution whose stride equals `kernel_size`, as in a patch embedding.
    pub fn non_overlapping(kernel_size: usize) -> Self {
        Self { kernel_size, stride: kernel_size, padding_before: 0, padding_after: 0 }
    }

    /// Returns the extent of the output for an input of `extent`.
    pub fn compute_output_extent(self, extent: Extent) -> Extent {
        let total_padding = self.padding_before + self.padding_after;
        extent.map(|len| (len + total_padding - self.kernel_size) / self.stride + 1)
    }
}

/// The input rows of [`VisionOps::apply_fused_mlp`].
pub enum LayerInput<'a, D: Device> {
    /// The rows of a buffer.
    Rows {
        /// Shape `[rows, inputs]`.
        buffer: &'a D::Buffer,
        /// Applied to each row first.
        norm: Option<&'a LayerNorm<D>>,
    },
    /// The im2col rows of a convolution: for each output pixel, a patch of shape `[kernel_size, kernel_size,
    /// channels]`.
    Patches {
        /// The convolution's input.
        feature_map: &'a D::Buffer,
        /// The size of `feature_map`.
        extent: Extent,
        /// The kernel size, stride and padding.
        window: ConvWindow,
        /// Makes this a modulated deformable convolution. For each output pixel, it holds each tap's `(y, x)` offset
        /// and then each tap's mask logit `m`. A tap is sampled bilinearly and multiplied by `2 * sigmoid(m)`.
        deformation: Option<&'a D::Buffer>,
    },
}

/// One layer of [`VisionOps::apply_fused_mlp`].
pub struct MlpLayer<'a, D: Device> {
    /// One projection, or a gate and an up projection for [`Epilogue::Gate`].
    pub matrix: &'a D::Matrix,
    /// Turns the matmul's result into the next layer's input, or into the output.
    pub epilogue: Epilogue<'a, D>,
}

/// The operands of [`VisionOps::apply_qk_rope_norm`].
pub struct QkRopeNorm<'a, D: Device> {
    /// Number of heads per projection.
    pub head_count: usize,
    /// Number of consecutive projections in a row that use the same RoPE angles, such as 2 for queries and keys.
    pub projection_count: usize,
    /// The RoPE angles, which are applied before the norm.
    pub rope: Option<RopeAngles<'a, D>>,
    /// Shape `[projection_count * head_count, 64]`. Each head is divided by its RMS and multiplied by its row.
    pub norm_weights: Option<&'a D::Buffer>,
}

/// The source of a head's 32 RoPE angles.
pub enum RopeAngles<'a, D: Device> {
    /// One row per token of 32 cosines and then 32 sines, applied in [`RopeStyle::Neox`](super::RopeStyle::Neox).
    Table(&'a D::Buffer),
    /// The angles are `pi * position * frequencies` for each head's 3-D position, applied in
    /// [`RopeStyle::Interleaved`](super::RopeStyle::Interleaved).
    Learned {
        /// Shape `[tokens, heads * 3]`.
        positions: &'a D::Buffer,
        /// Shape `[3, 32]`.
        frequencies: &'a D::Buffer,
    },
}
