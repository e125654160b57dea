//! The causal depthwise convolution. The state of a partition is its latest inputs: `[history_length, channels]`.

use bytemuck::{cast_slice, cast_slice_mut};

use super::segments::{Partition, Segment, for_each_segment};
use super::state::locate_history;
use crate::cpu::activation::apply_activation_in_place;
use crate::cpu::buffer::Buffer;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};
use crate::cpu::{Cpu, Workspace};
use crate::{Convolution, ConvolutionShape, RecurrentStep};

/// Number of vectors in a partition. Its filters and the inputs under them stay in L1.
const PARTITION_VECTORS: usize = 16;
const PARTITION_CHANNELS: usize = PARTITION_VECTORS * LANES;
/// How many tokens ahead the input is prefetched. Hardware prefetchers do not follow a stride of a whole row.
const PREFETCH_TOKENS: usize = 2;

pub(in crate::cpu) fn apply_convolution<S: Simd>(
    simd: S,
    workspace: &mut Workspace,
    layer: &Convolution<Cpu>,
    input: &Buffer,
    step: &mut RecurrentStep<Cpu>,
    output: &mut Buffer,
) {
    let shape = step.layout.convolution;
    assert_eq!(layer.weights.shape(), (shape.width, shape.channel_count));
    let partitions = Vec::from_iter((0..shape.channel_count).step_by(PARTITION_CHANNELS).map(|start| {
        let channels = start..shape.channel_count.min(start + PARTITION_CHANNELS);
        Partition { state_vector_count: shape.compute_history_length() * channels.len().div_ceil(LANES), channels }
    }));
    let first_state_vector = locate_history(step.layout, layer.layer_index);
    for_each_segment(workspace, step, first_state_vector, &partitions, output, |_, segment| {
        kernel!(simd, convolve_segment(simd, layer, shape, input, segment));
    });
    assert_eq!(input.row_count(), output.row_count());
}

#[inline(always)]
fn convolve_segment<S: Simd>(
    simd: S,
    layer: &Convolution<Cpu>,
    shape: ConvolutionShape,
    input: &Buffer,
    segment: Segment,
) {
    static ZEROS: [f32; PARTITION_CHANNELS] = [0.0; PARTITION_CHANNELS];
    let Segment { channels, first_row, previous_state, state, outputs } = segment;
    let channel_count = channels.len();
    let token_count = outputs.len();
    let history_length = shape.compute_history_length();
    let history = previous_state.map(cast_slice::<F32x16, f32>);
    let bias = layer.bias.map_or(&ZEROS[..channel_count], |bias| &bias.row(0)[channels.clone()]);

    // Indexes the history followed by the segment's tokens.
    let get_input = |index: usize| match (index.checked_sub(history_length), history) {
        (Some(token_index), _) => &input.row(first_row + token_index)[layer.first_column..][channels.clone()],
        (None, Some(history)) => &history[index * channel_count..][..channel_count],
        (None, None) => &ZEROS[..channel_count],
    };

    let mut vectors = [F32x16::default(); PARTITION_VECTORS];
    let vectors = &mut vectors[..channel_count.div_ceil(LANES)];
    for (token_index, output) in outputs.iter_mut().enumerate() {
        if token_index + PREFETCH_TOKENS < token_count {
            for line in get_input(history_length + token_index + PREFETCH_TOKENS).chunks(LANES) {
                simd.prefetch(line.as_ptr().cast());
            }
        }

        let sums = &mut cast_slice_mut::<F32x16, f32>(vectors)[..channel_count];
        sums.copy_from_slice(bias);
        for tap in 0..shape.width {
            let weights = &layer.weights.row(tap)[channels.clone()];
            let values = get_input(token_index + tap * shape.dilation);
            for ((sum, weight), value) in sums.iter_mut().zip(weights).zip(values) {
                *sum += weight * value;
            }
        }
        if let Some(activation) = layer.activation {
            apply_activation_in_place(simd, activation, vectors);
        }
        output.copy_from_slice(&cast_slice(vectors)[..channel_count]);
    }

    let new_history = cast_slice_mut::<F32x16, f32>(state).chunks_exact_mut(channel_count).take(history_length);
    for (index, values) in new_history.enumerate() {
        values.copy_from_slice(get_input(token_count + index));
    }
}
