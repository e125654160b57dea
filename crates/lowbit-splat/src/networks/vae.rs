//! The encoder of FLUX.2's VAE, whose latent preserves the image's fine detail.

use lowbit_compute::{Activation, BidirectionalAttention, ConvWindow, Device, Extent, SequenceBatch, VisionOps};
use lowbit_formats::Result;

use super::host::{FloatImage, RGB_CHANNEL_COUNT, TokenMatrix};
use super::layers::{FeatureMap, as_input, download_rows};
use super::loader::WeightLoader;
use crate::progress::FractionReporter;

/// A token is a square patch of this many latent pixels on each side.
pub const PATCH_SIZE: usize = 2;
pub const PIXELS_PER_TOKEN: usize = PATCH_SIZE * PATCH_SIZE;

const NORM_GROUP_COUNT: usize = 32;
const GROUP_NORM_EPSILON: f32 = 1e-6;
const KERNEL_SIZE: usize = 3;
const DOWNSAMPLE_WINDOW: ConvWindow =
    ConvWindow { kernel_size: KERNEL_SIZE, stride: 2, padding_before: 0, padding_after: 1 };

/// How a model samples its tokens from the encoder's diagonal Gaussian posterior.
#[derive(Clone, Copy)]
pub struct PosteriorSampling {
    /// The epsilon of the batch norm that standardizes the tokens.
    pub batch_norm_epsilon: f32,
    pub min_log_variance: f32,
    pub max_log_variance: f32,
}

/// The shape of the latent before it is patchified, which is also the shape of its noise.
#[derive(Clone, Copy)]
pub struct LatentShape {
    pub channel_count: usize,
    pub extent: Extent,
}

impl LatentShape {
    pub fn from_weights<D: VisionOps>(loader: &WeightLoader<D>, image_extent: Extent) -> Result<Self> {
        let downsample_count = loader.list_modules("encoder.down_blocks")?.len() as u32 - 1;
        Ok(Self {
            channel_count: loader.get_output_size("quant_conv")?.div_ceil(2),
            extent: image_extent.map(|length| length.unbounded_shr(downsample_count)),
        })
    }
}

/// Samples the latent of `image`, and returns one token per patch. `noise` is `[channels, height, width]`.
pub fn encode_image<D: VisionOps>(
    loader: &WeightLoader<D>,
    image: &FloatImage,
    noise: &[f32],
    sampling: PosteriorSampling,
    report_progress: FractionReporter,
) -> Result<TokenMatrix> {
    let LatentShape { channel_count, extent } = LatentShape::from_weights(loader, image.extent)?;
    let posterior = compute_posterior(loader, image, 2 * channel_count, report_progress)?;

    let token_size = PIXELS_PER_TOKEN * channel_count;
    let running_mean = loader.read_floats("bn.running_mean", &[token_size])?;
    let running_variance = loader.read_floats("bn.running_var", &[token_size])?;
    let grid = extent.map(|length| length / PATCH_SIZE);
    // A token is `[channels, PATCH_SIZE, PATCH_SIZE]`.
    let values = (0..grid.pixel_count() * token_size).map(|index| {
        let token = index / token_size;
        let column = index % token_size;
        let y = token / grid.width * PATCH_SIZE + column / PATCH_SIZE % PATCH_SIZE;
        let x = token % grid.width * PATCH_SIZE + column % PATCH_SIZE;
        let pixel = y * extent.width + x;
        let channel = column / PIXELS_PER_TOKEN;

        let mean = posterior[pixel * 2 * channel_count + channel];
        let log_variance = posterior[pixel * 2 * channel_count + channel_count + channel];
        let std = (log_variance.clamp(sampling.min_log_variance, sampling.max_log_variance) / 2.0).exp();
        let sample = mean + std * noise[channel * extent.pixel_count() + pixel];
        (sample - running_mean[column]) / (running_variance[column] + sampling.batch_norm_epsilon).sqrt()
    });
    Ok(TokenMatrix { values: values.collect(), channel_count: token_size })
}

/// Runs the encoder. Returns `[pixels, output_size]`: each latent pixel's means, followed by its log-variances.
fn compute_posterior<D: VisionOps>(
    loader: &WeightLoader<D>,
    image: &FloatImage,
    output_size: usize,
    report_progress: FractionReporter,
) -> Result<Vec<f32>> {
    let device = loader.device;
    let encoder = loader.get_module("encoder");
    let window = ConvWindow::with_same_padding(KERNEL_SIZE);

    let centered = FloatImage { values: image.values.iter().map(|value| 2.0 * value - 1.0).collect(), ..*image };
    let conv_in = encoder.load_f32(encoder.read_conv("conv_in", RGB_CHANNEL_COUNT, KERNEL_SIZE)?, None)?;
    let hidden = conv_in.forward_conv(&FeatureMap::from_image(device, &centered), window);
    let mut activations = Activations {
        normalized: FeatureMap { buffer: D::Buffer::default(), ..hidden },
        temporary: D::Buffer::default(),
        hidden,
    };

    let down_blocks = encoder.list_modules("down_blocks")?;
    let total_block_count = (down_blocks.len() + 1) as f32;
    for (block_index, block) in down_blocks.iter().enumerate() {
        let resnets = block.list_modules("resnets")?;
        for (resnet_index, resnet) in resnets.iter().enumerate() {
            report_progress((block_index as f32 + resnet_index as f32 / resnets.len() as f32) / total_block_count)?;
            activations.apply_resnet(resnet)?;
        }
        if block_index + 1 < down_blocks.len() {
            activations.apply_downsampler(block)?;
        }
    }

    report_progress(down_blocks.len() as f32 / total_block_count)?;
    activations.apply_resnet(&encoder.get_module("mid_block.resnets.0"))?;
    activations.apply_attention(&encoder.get_module("mid_block.attentions.0"))?;
    activations.apply_resnet(&encoder.get_module("mid_block.resnets.1"))?;

    let Activations { hidden, normalized, .. } = &mut activations;
    apply_group_norm(&encoder, "conv_norm_out", Some(Activation::Silu), hidden, normalized)?;
    let conv_out = encoder.load_f32(encoder.read_conv("conv_out", hidden.channel_count, KERNEL_SIZE)?, None)?;
    let quant_conv = loader.read_linear("quant_conv", conv_out.output_size)?.require_output_size(output_size)?;
    let posterior = conv_out.append_layers(loader.load_f32(quant_conv, None)?).forward(normalized.as_patches(window));
    download_rows(device, &posterior, hidden.extent.pixel_count())
}

/// The encoder's three buffers. A full-resolution feature map takes 600 MB, so the blocks allocate no others.
struct Activations<D: Device> {
    hidden: FeatureMap<D>,
    normalized: FeatureMap<D>,
    temporary: D::Buffer,
}

impl<D: VisionOps> Activations<D> {
    fn apply_resnet(&mut self, loader: &WeightLoader<D>) -> Result<()> {
        let Self { hidden, normalized, temporary } = self;
        let window = ConvWindow::with_same_padding(KERNEL_SIZE);
        let channel_count = loader.get_output_size("conv1")?;

        apply_group_norm(loader, "norm1", Some(Activation::Silu), hidden, normalized)?;
        let conv1 = loader.read_conv("conv1", hidden.channel_count, KERNEL_SIZE)?;
        loader.load_quantized(conv1, None)?.forward_into(normalized.as_patches(window), temporary);
        let mut intermediate = FeatureMap { buffer: std::mem::take(temporary), extent: hidden.extent, channel_count };
        apply_group_norm(loader, "norm2", Some(Activation::Silu), &intermediate, normalized)?;

        if channel_count != hidden.channel_count {
            let shortcut =
                loader.read_linear("conv_shortcut", hidden.channel_count)?.require_output_size(channel_count)?;
            loader.load_quantized(shortcut, None)?.forward_into(as_input(&hidden.buffer), &mut intermediate.buffer);
            std::mem::swap(hidden, &mut intermediate);
        }
        *temporary = intermediate.buffer;

        let conv2 = loader.read_conv("conv2", channel_count, KERNEL_SIZE)?.require_output_size(channel_count)?;
        loader.load_quantized(conv2, None)?.forward_add(normalized.as_patches(window), None, &mut hidden.buffer);
        Ok(())
    }

    fn apply_downsampler(&mut self, loader: &WeightLoader<D>) -> Result<()> {
        let conv = loader.read_conv("downsamplers.0.conv", self.hidden.channel_count, KERNEL_SIZE)?;
        let conv = loader.load_quantized(conv, None)?;

        // Frees the higher-resolution buffers before the output is allocated.
        self.normalized.buffer = D::Buffer::default();
        self.temporary = D::Buffer::default();
        self.hidden = conv.forward_conv(&self.hidden, DOWNSAMPLE_WINDOW);
        Ok(())
    }

    /// Applies single-head self-attention over all pixels, with a residual connection.
    fn apply_attention(&mut self, loader: &WeightLoader<D>) -> Result<()> {
        let Self { hidden, normalized, temporary } = self;
        let head_dim = hidden.channel_count;
        let load_projection =
            |name| loader.load_quantized(loader.read_linear(name, head_dim)?.require_output_size(head_dim)?, None);

        apply_group_norm(loader, "group_norm", None, hidden, normalized)?;
        let queries = load_projection("to_q")?.forward(as_input(&normalized.buffer));
        let keys = load_projection("to_k")?.forward(as_input(&normalized.buffer));
        let values = load_projection("to_v")?.forward(as_input(&normalized.buffer));

        let batch = SequenceBatch::new_single(hidden.extent.pixel_count());
        let attention = BidirectionalAttention::from_buffers(&queries, &keys, &values, 1, head_dim, batch);
        loader.device.apply_bidirectional_attention(&attention, temporary);
        load_projection("to_out.0")?.forward_add(as_input(temporary), None, &mut hidden.buffer);
        Ok(())
    }
}

fn apply_group_norm<D: VisionOps>(
    loader: &WeightLoader<D>,
    name: &str,
    activation: Option<Activation>,
    input: &FeatureMap<D>,
    output: &mut FeatureMap<D>,
) -> Result<()> {
    let channel_count = input.channel_count;
    if !channel_count.is_multiple_of(NORM_GROUP_COUNT) {
        let message = format!("have {channel_count} channels, which do not divide into {NORM_GROUP_COUNT} norm groups");
        return Err(loader.get_module(name).make_error(message));
    }

    let norm = loader.load_norm(name, channel_count, GROUP_NORM_EPSILON)?;
    loader.device.apply_group_norm(&norm, NORM_GROUP_COUNT, activation, &input.buffer, &mut output.buffer);
    output.extent = input.extent;
    output.channel_count = channel_count;
    Ok(())
}
