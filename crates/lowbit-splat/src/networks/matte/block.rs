//! A block of BiRefNet's decoder: atrous spatial pyramid pooling (ASPP) with deformable convolutions, between two
//! ordinary convolutions.

use lowbit_compute::{Activation, ConvWindow, LayerInput, VisionOps};
use lowbit_formats::Result;

use crate::networks::layers::{FeatureMap, download_rows};
use crate::networks::loader::WeightLoader;

const KERNEL_SIZE: usize = 3;
/// The module name and kernel size of each deformable ASPP branch.
const DEFORMABLE_BRANCHES: [(&str, usize); 4] =
    [("aspp1", 1), ("aspp_deforms.0", 1), ("aspp_deforms.1", 3), ("aspp_deforms.2", 7)];

pub fn run_decoder_block<D: VisionOps>(loader: &WeightLoader<D>, input: &FeatureMap<D>) -> Result<FeatureMap<D>> {
    let window = ConvWindow::with_same_padding(KERNEL_SIZE);

    let conv_in = loader.fold_batch_norm(&loader.read_conv("conv_in", input.channel_count, KERNEL_SIZE)?, "bn_in")?;
    let reduced = loader.load_quantized(conv_in, Some(Activation::Relu))?.forward_conv(input, window);
    let hidden = run_aspp(&loader.get_module("dec_att"), &reduced)?;

    let conv_out =
        loader.fold_batch_norm(&loader.read_conv("conv_out", hidden.channel_count, KERNEL_SIZE)?, "bn_out")?;
    Ok(loader.load_quantized(conv_out, None)?.forward_conv(&hidden, window))
}

fn run_aspp<D: VisionOps>(loader: &WeightLoader<D>, input: &FeatureMap<D>) -> Result<FeatureMap<D>> {
    let device = loader.device;
    let branches = DEFORMABLE_BRANCHES
        .iter()
        .map(|&(name, kernel_size)| run_deformable_conv(&loader.get_module(name), kernel_size, input));
    let concatenated = FeatureMap::from_resized(device, &branches.collect::<Result<Vec<_>>>()?, input.extent);
    let channel_count = concatenated.channel_count;

    let pooling = loader.get_module("global_avg_pool");
    let pooling_conv = pooling.fold_batch_norm(&pooling.read_linear_without_bias("1", input.channel_count)?, "2")?;
    let pooled = pooling_conv.forward_vector(&compute_channel_means(device, input)?)?;

    // The global pooling branch is the same at every pixel, so it is folded into the bias of the projection.
    let projection = loader.read_linear_without_bias("conv1", channel_count + pooled.len())?;
    let projection = loader.fold_batch_norm(&projection, "bn1")?;
    let constant_input = std::iter::repeat_n(0.0, channel_count).chain(pooled.iter().map(|value| value.max(0.0)));
    let bias = projection.forward_vector(&Vec::from_iter(constant_input))?;
    let weights = projection.dequantize_weights()?;
    let spatial_weights = weights.chunks_exact(projection.input_size()).flat_map(|row| &row[..channel_count]).copied();
    let projection = projection.with_parameters(&Vec::from_iter(spatial_weights), bias);

    Ok(loader
        .load_quantized(projection, Some(Activation::Relu))?
        .forward_conv(&concatenated, ConvWindow::with_same_padding(1)))
}

/// Runs a modulated deformable convolution (DCNv2), followed by a batch norm and ReLU.
fn run_deformable_conv<D: VisionOps>(
    branch: &WeightLoader<D>,
    kernel_size: usize,
    input: &FeatureMap<D>,
) -> Result<FeatureMap<D>> {
    let loader = branch.get_module("atrous_conv");
    let window = ConvWindow::with_same_padding(kernel_size);
    let tap_count = kernel_size * kernel_size;
    let FeatureMap { extent, channel_count, .. } = *input;

    // One fused convolution predicts the offsets and the modulation masks.
    let offsets = loader.read_conv("offset_conv", channel_count, kernel_size)?.require_output_size(2 * tap_count)?;
    let masks = loader.read_conv("modulator_conv", channel_count, kernel_size)?.require_output_size(tap_count)?;
    let fused = offsets.with_parameters(
        &[offsets.dequantize_weights()?, masks.dequantize_weights()?].concat(),
        [&offsets.bias[..], &masks.bias].concat(),
    );
    let deformation = loader.load_f32(fused, None)?.forward(input.as_patches(window));

    let conv = loader.read_conv_without_bias("regular_conv", channel_count, kernel_size)?;
    let conv = loader.load_quantized(branch.fold_batch_norm(&conv, "bn")?, Some(Activation::Relu))?;
    let patches = LayerInput::Patches { feature_map: &input.buffer, extent, window, deformation: Some(&deformation) };
    Ok(FeatureMap { buffer: conv.forward(patches), extent, channel_count: conv.output_size })
}

fn compute_channel_means<D: VisionOps>(device: &D, map: &FeatureMap<D>) -> Result<Vec<f32>> {
    let pixel_count = map.extent.pixel_count();
    let mut sums = vec![0.0; map.channel_count];
    for pixel in download_rows(device, &map.buffer, pixel_count)?.chunks_exact(map.channel_count) {
        sums.iter_mut().zip(pixel).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    Ok(sums.iter().map(|sum| (sum / pixel_count as f64) as f32).collect())
}
