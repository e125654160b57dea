//! The Swin transformer, BiRefNet's backbone. It attends within local windows, which are shifted in every other block.

use lowbit_compute::{Activation, AttentionBias, BidirectionalAttention, ConvWindow, Extent, SequenceBatch, VisionOps};
use lowbit_formats::Result;

use crate::networks::host::RGB_CHANNEL_COUNT;
use crate::networks::layers::{FeatureMap, as_input, as_normalized_input, upload_rows};
use crate::networks::loader::WeightLoader;
use crate::networks::transformer::{DEFAULT_NORM_EPSILON, Scratch};
use crate::progress::FractionReporter;

pub const STAGE_COUNT: usize = 4;

const PATCH_SIZE: usize = 4;
const POSITION_BIAS_TABLE: &str = "attn.relative_position_bias_table";
/// The expanded position bias has `window_size^4` entries per head, so this limit bounds its memory. It is far above
/// the window size of any published model.
const MAX_WINDOW_SIZE: usize = 32;

/// Returns the output of each stage, from the highest resolution to the lowest.
pub fn run_stages<D: VisionOps>(
    loader: &WeightLoader<D>,
    input: &FeatureMap<D>,
    report_progress: FractionReporter,
) -> Result<Vec<FeatureMap<D>>> {
    let device = loader.device;
    let embedder = loader.load_f32(loader.read_conv("patch_embed.proj", RGB_CHANNEL_COUNT, PATCH_SIZE)?, None)?;
    let mut hidden = embedder.forward_conv(input, ConvWindow::non_overlapping(PATCH_SIZE));
    let embedding_norm = loader.load_norm("patch_embed.norm", hidden.channel_count, DEFAULT_NORM_EPSILON)?;
    device.apply_layer_norm(&embedding_norm, &mut hidden.buffer);

    let stages = (0..STAGE_COUNT)
        .map(|stage| loader.list_modules(&format!("layers.{stage}.blocks")))
        .collect::<Result<Vec<_>>>()?;
    let total_block_count: usize = stages.iter().map(Vec::len).sum();
    let mut completed_block_count = 0;
    let mut scratch = Scratch::default();
    let mut outputs = Vec::new();
    for (stage, blocks) in stages.iter().enumerate() {
        if stage > 0 {
            hidden = merge_patches(&loader.get_module(format_args!("layers.{}.downsample", stage - 1)), &hidden)?;
        }

        for (index, block) in blocks.iter().enumerate() {
            report_progress(completed_block_count as f32 / total_block_count as f32)?;
            let is_shifted = index % 2 == 1;
            apply_window_attention(block, is_shifted, &mut hidden, &mut scratch)?;
            apply_mlp(block, &mut hidden, &mut scratch)?;
            completed_block_count += 1;
        }

        let mut output = FeatureMap { buffer: D::Buffer::default(), ..hidden };
        device.concat_rows(&[&hidden.buffer], &mut output.buffer);
        let output_norm = loader.load_norm(&format!("norm{stage}"), hidden.channel_count, DEFAULT_NORM_EPSILON)?;
        device.apply_layer_norm(&output_norm, &mut output.buffer);
        outputs.push(output);
    }
    Ok(outputs)
}

/// Returns the row-major index of a pixel, or `None` if it is outside `extent`.
fn get_pixel_index(extent: Extent, y: usize, x: usize) -> Option<usize> {
    (y < extent.height && x < extent.width).then_some(y * extent.width + x)
}

/// Halves the resolution, by concatenating the channels of each 2x2 patch and projecting them.
fn merge_patches<D: VisionOps>(loader: &WeightLoader<D>, input: &FeatureMap<D>) -> Result<FeatureMap<D>> {
    /// The `(y, x)` offsets of a patch's pixels, in the order of concatenation.
    const PIXEL_OFFSETS: [(usize, usize); 4] = [(0, 0), (1, 0), (0, 1), (1, 1)];

    let extent = input.extent.map(|length| length.div_ceil(2));
    let source_pixels = (0..extent.pixel_count()).flat_map(|patch| {
        let top = patch / extent.width * 2;
        let left = patch % extent.width * 2;
        PIXEL_OFFSETS.map(|(dy, dx)| get_pixel_index(input.extent, top + dy, left + dx))
    });
    let mut patches = D::Buffer::default();
    loader.device.gather_rows(&input.buffer, &Vec::from_iter(source_pixels), PIXEL_OFFSETS.len(), &mut patches);

    let input_size = PIXEL_OFFSETS.len() * input.channel_count;
    let norm = loader.load_norm("norm", input_size, DEFAULT_NORM_EPSILON)?;
    let reduction = loader.load_quantized(loader.read_linear_without_bias("reduction", input_size)?, None)?;
    let buffer = reduction.forward(as_normalized_input(&patches, &norm));
    Ok(FeatureMap { buffer, extent, channel_count: reduction.output_size })
}

fn apply_window_attention<D: VisionOps>(
    loader: &WeightLoader<D>,
    is_shifted: bool,
    hidden: &mut FeatureMap<D>,
    scratch: &mut Scratch<D>,
) -> Result<()> {
    let Scratch { projections: [qkv, window_tokens, _], temporary } = scratch;
    let device = loader.device;
    let hidden_size = hidden.channel_count;
    let window_size = loader.get_axis_size(POSITION_BIAS_TABLE, 0)?.isqrt().div_ceil(2);
    let head_count = loader.get_axis_size(POSITION_BIAS_TABLE, 1)?;
    if window_size > MAX_WINDOW_SIZE || !hidden_size.is_multiple_of(head_count) {
        return Err(loader.make_error(format!(
            "have {head_count} heads and a window size of {window_size}; the head count must divide the hidden size \
             {hidden_size}, and the window size must be at most {MAX_WINDOW_SIZE}"
        )));
    }

    let tokens_per_window = window_size * window_size;
    let relative_bias = loader.read_floats(POSITION_BIAS_TABLE, &[(2 * window_size - 1).pow(2), head_count])?;
    let position_bias = expand_position_bias(&relative_bias, window_size, head_count);
    let position_bias = upload_rows(device, &position_bias, tokens_per_window);
    let shift = if is_shifted { window_size / 2 } else { 0 };
    let WindowPartition { token_to_pixel, pixel_to_token, region_ids } =
        WindowPartition::new(hidden.extent, window_size, shift);

    device.concat_rows(&[&hidden.buffer], temporary);
    device.apply_layer_norm(&loader.load_norm("norm1", hidden_size, DEFAULT_NORM_EPSILON)?, temporary);
    device.gather_rows(temporary, &token_to_pixel, 1, window_tokens);
    let qkv_projection = loader.read_linear("attn.qkv", hidden_size)?.require_output_size(3 * hidden_size)?;
    loader.load_quantized(qkv_projection, None)?.forward_into(as_input(window_tokens), qkv);

    let bias = AttentionBias::Pairwise { table: &position_bias, region_ids: &region_ids };
    let sequence_lengths = vec![tokens_per_window; token_to_pixel.len() / tokens_per_window];
    let batch = SequenceBatch::Varlen { lengths: &sequence_lengths, bias: Some(bias) };
    let attention = BidirectionalAttention::from_qkv(&*qkv, head_count, hidden_size / head_count, batch);
    device.apply_bidirectional_attention(&attention, window_tokens);

    device.gather_rows(window_tokens, &pixel_to_token, 1, temporary);
    let output_projection = loader.read_linear("attn.proj", hidden_size)?.require_output_size(hidden_size)?;
    loader.load_quantized(output_projection, None)?.forward_add(as_input(temporary), None, &mut hidden.buffer);
    Ok(())
}

fn apply_mlp<D: VisionOps>(
    loader: &WeightLoader<D>,
    hidden: &mut FeatureMap<D>,
    scratch: &mut Scratch<D>,
) -> Result<()> {
    let hidden_size = hidden.channel_count;
    let norm = loader.load_norm("norm2", hidden_size, DEFAULT_NORM_EPSILON)?;
    let up = loader.load_quantized(loader.read_linear("mlp.fc1", hidden_size)?, Some(Activation::Gelu))?;
    let down = loader.read_linear("mlp.fc2", up.output_size)?.require_output_size(hidden_size)?;

    let mlp = up.append_layers(loader.load_quantized(down, None)?);
    mlp.forward_residual(&norm, None, &mut hidden.buffer, &mut scratch.temporary);
    Ok(())
}

/// Expands `relative_bias`, which is `[relative positions, heads]`, to `[heads, queries, keys]`.
fn expand_position_bias(relative_bias: &[f32], window_size: usize, head_count: usize) -> Vec<f32> {
    let token_count = window_size * window_size;
    let get_bias = |index: usize| {
        let head = index / token_count / token_count;
        let query = index / token_count % token_count;
        let key = index % token_count;
        let relative_y = query / window_size + window_size - 1 - key / window_size;
        let relative_x = query % window_size + window_size - 1 - key % window_size;
        relative_bias[(relative_y * (2 * window_size - 1) + relative_x) * head_count + head]
    };
    (0..head_count * token_count * token_count).map(get_bias).collect()
}

/// The order of a feature map's pixels as tokens, window by window, after padding and a cyclic shift.
struct WindowPartition {
    /// The pixel index of each token, or `None` for padding.
    token_to_pixel: Vec<Option<usize>>,
    /// The token index of each pixel.
    pixel_to_token: Vec<Option<usize>>,
    /// The mask region of each token. The cyclic shift moves pixels from opposite edges into one window, and they must
    /// not attend to each other.
    region_ids: Vec<u8>,
}

impl WindowPartition {
    fn new(extent: Extent, window_size: usize, shift: usize) -> Self {
        let padded = extent.map(|length| length.next_multiple_of(window_size));
        let windows_per_row = padded.width / window_size;

        let mut token_to_pixel = Vec::new();
        let mut pixel_to_token = vec![None; extent.pixel_count()];
        let mut region_ids = Vec::new();
        for token in 0..padded.pixel_count() {
            let window = token / (window_size * window_size);
            let y = window / windows_per_row * window_size + token / window_size % window_size + shift;
            let x = window % windows_per_row * window_size + token % window_size + shift;
            let pixel = get_pixel_index(extent, y % padded.height, x % padded.width);

            if let Some(pixel) = pixel {
                pixel_to_token[pixel] = Some(token);
            }
            token_to_pixel.push(pixel);
            region_ids.push(2 * u8::from(y >= padded.height) + u8::from(x >= padded.width));
        }
        Self { token_to_pixel, pixel_to_token, region_ids }
    }
}
