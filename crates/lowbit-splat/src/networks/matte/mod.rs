//! BiRefNet, which predicts the alpha matte of a photo that has no alpha channel.

mod block;
mod swin;

use lowbit_compute::{Activation, ConvWindow, Extent, VisionOps};
use lowbit_formats::Result;

use super::host::{FloatImage, RGB_CHANNEL_COUNT, sigmoid};
use super::layers::{FeatureMap, Sequential, as_input, download_rows, upload_rows};
use super::loader::WeightLoader;
use crate::progress::FractionReporter;
use block::run_decoder_block;

/// The downsampling factor of the backbone's last stage.
pub const BACKBONE_STRIDE: usize = 32;

const KERNEL_SIZE: usize = 3;
/// Fractions of the network's run time, for progress reports.
const FULL_RESOLUTION_BACKBONE_COST: f32 = 0.6;
const HALF_RESOLUTION_BACKBONE_COST: f32 = 0.15;
const DECODER_BLOCK_COST: f32 = 0.05;

/// Returns the alpha of each pixel of `image`. The network runs on a copy resized to `image_size` by `image_size`.
pub fn predict_alpha<D: VisionOps>(
    loader: &WeightLoader<D>,
    image: &FloatImage,
    image_size: usize,
    report_progress: FractionReporter,
) -> Result<Vec<f32>> {
    let device = loader.device;
    let resize_values = |values: &[f32], channel_count, input_extent, output_extent: Extent| {
        let input =
            FeatureMap { buffer: upload_rows(device, values, channel_count), extent: input_extent, channel_count };
        let output = FeatureMap::from_resized(device, [&input], output_extent);
        download_rows(device, &output.buffer, output_extent.pixel_count())
    };

    let extent = Extent { height: image_size, width: image_size };
    let square = FloatImage { values: resize_values(&image.values, RGB_CHANNEL_COUNT, image.extent, extent)?, extent };
    let alpha = segment_image(loader, &square.to_imagenet_normalized(), report_progress)?;
    resize_values(&alpha, 1, extent, image.extent)
}

/// Runs the network on an ImageNet-normalized `image` whose sides are multiples of [`BACKBONE_STRIDE`].
pub fn segment_image<D: VisionOps>(
    loader: &WeightLoader<D>,
    image: &FloatImage,
    report_progress: FractionReporter,
) -> Result<Vec<f32>> {
    let device = loader.device;
    let input = FeatureMap::from_image(device, image);
    let mut skip_connections = run_multiscale_backbone(&loader.get_module("bb"), &input, report_progress)?;

    let bottleneck_extent = input.extent.map(|length| length / BACKBONE_STRIDE);
    let mut hidden = run_decoder_block(
        &loader.get_module("squeeze_module.0"),
        &FeatureMap::from_resized(device, &skip_connections, bottleneck_extent),
    )?;
    skip_connections.pop();

    let decoder = loader.get_module("decoder");
    for stage in (1..=swin::STAGE_COUNT).rev() {
        report_progress(1.0 - DECODER_BLOCK_COST * (stage + 1) as f32)?;

        let image_branch = decoder.get_module(format_args!("ipt_blk{}", stage + 1));
        let image_features = run_conv(&image_branch, "conv1", &split_into_tiles(device, image, hidden.extent))?;
        let image_features = run_conv(&image_branch, "conv_out", &image_features)?;
        let concatenated = FeatureMap::from_resized(device, [&hidden, &image_features], hidden.extent);
        hidden = run_decoder_block(&decoder.get_module(format_args!("decoder_block{stage}")), &concatenated)?;

        if let Some(skip) = skip_connections.pop() {
            let gate_network = load_spatial_gate(&decoder, stage, hidden.channel_count)?;
            let gate = gate_network.forward(hidden.as_patches(ConvWindow::with_same_padding(KERNEL_SIZE)));
            device.scale_rows(&gate, &mut hidden.buffer);
            hidden = FeatureMap::from_resized(device, [&hidden], skip.extent);

            let lateral = decoder
                .read_linear(&format!("lateral_block{stage}.conv"), skip.channel_count)?
                .require_output_size(hidden.channel_count)?;
            decoder.load_quantized(lateral, None)?.forward_add(as_input(&skip.buffer), None, &mut hidden.buffer);
        }
    }

    Ok(compute_logits(&decoder, &hidden, &input)?.into_iter().map(sigmoid).collect())
}

/// Runs the backbone at full and at half resolution, and concatenates the two outputs of each stage.
fn run_multiscale_backbone<D: VisionOps>(
    loader: &WeightLoader<D>,
    input: &FeatureMap<D>,
    report_progress: FractionReporter,
) -> Result<Vec<FeatureMap<D>>> {
    let device = loader.device;
    let full_outputs =
        swin::run_stages(loader, input, &|fraction| report_progress(FULL_RESOLUTION_BACKBONE_COST * fraction))?;

    let half_input = FeatureMap::from_resized(device, [input], input.extent.map(|length| length / 2));
    let half_outputs = swin::run_stages(loader, &half_input, &|fraction| {
        report_progress(FULL_RESOLUTION_BACKBONE_COST + HALF_RESOLUTION_BACKBONE_COST * fraction)
    })?;

    let stages = full_outputs.into_iter().zip(half_outputs);
    Ok(stages.map(|(full, half)| FeatureMap::from_resized(device, [&full, &half], full.extent)).collect())
}

fn run_conv<D: VisionOps>(loader: &WeightLoader<D>, name: &str, input: &FeatureMap<D>) -> Result<FeatureMap<D>> {
    let conv = loader.load_quantized(loader.read_conv(name, input.channel_count, KERNEL_SIZE)?, None)?;
    Ok(conv.forward_conv(input, ConvWindow::with_same_padding(KERNEL_SIZE)))
}

/// Splits `image` into tiles of size `extent`, and stacks them as the channels `[color, tile row, tile column]`.
fn split_into_tiles<D: VisionOps>(device: &D, image: &FloatImage, extent: Extent) -> FeatureMap<D> {
    let grid_size = image.extent.width / extent.width;
    let tile_count = grid_size * grid_size;
    let channel_count = RGB_CHANNEL_COUNT * tile_count;

    let values = (0..image.values.len()).map(|index| {
        let pixel = index / channel_count;
        let channel = index % channel_count;
        let y = channel / grid_size % grid_size * extent.height + pixel / extent.width;
        let x = channel % grid_size * extent.width + pixel % extent.width;
        image.values[(y * image.extent.width + x) * RGB_CHANNEL_COUNT + channel / tile_count]
    });
    FeatureMap { buffer: upload_rows(device, &Vec::from_iter(values), channel_count), extent, channel_count }
}

/// Loads the layers that predict a sigmoid gate for each pixel of decoder stage `stage`.
fn load_spatial_gate<'a, D: VisionOps>(
    decoder: &WeightLoader<'a, D>,
    stage: usize,
    channel_count: usize,
) -> Result<Sequential<'a, D>> {
    let loader = decoder.get_module(format_args!("gdt_convs_{stage}"));
    let conv = loader.fold_batch_norm(&loader.read_conv("0", channel_count, KERNEL_SIZE)?, "1")?;
    let conv = loader.load_quantized(conv, Some(Activation::Relu))?;

    let head = decoder.read_linear(&format!("gdt_convs_attn_{stage}.0"), conv.output_size)?.require_output_size(1)?;
    Ok(conv.append_layers(decoder.load_quantized(head, Some(Activation::Sigmoid))?))
}

/// Computes the alpha logits at the resolution of `input`.
///
/// The output layer is linear and has one output channel, so it commutes with upsampling. Its weights for `hidden` are
/// applied before upsampling, and its other weights are folded into the image branch's last convolution. This avoids a
/// full-resolution feature map of 240 channels.
fn compute_logits<D: VisionOps>(
    decoder: &WeightLoader<D>,
    hidden: &FeatureMap<D>,
    input: &FeatureMap<D>,
) -> Result<Vec<f32>> {
    let image_branch = decoder.get_module("ipt_blk1");
    let image_features = run_conv(&image_branch, "conv1", input)?;
    let image_conv = image_branch.read_conv("conv_out", image_features.channel_count, KERNEL_SIZE)?;
    let head =
        decoder.read_linear("conv_out1.0", hidden.channel_count + image_conv.output_size())?.require_output_size(1)?;
    let head_weights = head.dequantize_weights()?;
    let (weights_for_hidden, weights_for_image) = head_weights.split_at(hidden.channel_count);

    let mut folded_weights = vec![0.0; image_conv.input_size()];
    let mut folded_bias = 0.0;
    for (channel, row) in image_conv.dequantize_weights()?.chunks_exact(image_conv.input_size()).enumerate() {
        let head_weight = weights_for_image[channel];
        folded_weights.iter_mut().zip(row).for_each(|(sum, weight)| *sum += head_weight * weight);
        folded_bias += head_weight * image_conv.bias[channel];
    }

    let hidden_head = decoder.load_f32(head.with_parameters(weights_for_hidden, head.bias.clone()), None)?;
    let coarse_logits = hidden_head.forward_conv(hidden, ConvWindow::with_same_padding(1));
    let mut logits = FeatureMap::from_resized(decoder.device, [&coarse_logits], input.extent).buffer;

    let image_head = decoder.load_quantized(image_conv.with_parameters(&folded_weights, vec![folded_bias]), None)?;
    image_head.forward_add(image_features.as_patches(ConvWindow::with_same_padding(KERNEL_SIZE)), None, &mut logits);
    download_rows(decoder.device, &logits, input.extent.pixel_count())
}
