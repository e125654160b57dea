//! The causal depthwise convolution. Its state is `[history_length, channels]` of inputs, oldest first.

use cubecl::prelude::*;
use lowbit_compute::{Activation, Convolution, ConvolutionShape, RecurrentStep};
use lowbit_formats::Result;

use super::metadata::{NO_STATE, RecurrentMetadata, RecurrentMetadataArgs, RecurrentToken};
use crate::buffer::{Buffer, get_optional_view};
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::apply_optional_activation;
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::page_pool::PageLayout;
use crate::ptx::wait_for_grid_dependency;
use crate::{Gpu, Workspace};

kernel_params! {
    struct ConvolutionParams / ConvolutionArgs {
        metadata: RecurrentMetadata / RecurrentMetadataArgs,
        input: MatrixView / MatrixViewArgs,
        /// `[width, channels]`
        weights: MatrixView / MatrixViewArgs,
        /// Has no rows if the layer has no bias.
        bias: MatrixView / MatrixViewArgs,
        dilation: usize,
        history_length: usize,
        /// `[pages, history_length, channels]`
        histories: Box<[f32]>,
        output: MatrixView / MatrixViewArgs,
    }
}

/// Implements [`Device::apply_convolution`](lowbit_compute::Device::apply_convolution).
pub fn apply_convolution(
    gpu: &Gpu,
    workspace: &mut Workspace,
    layer: &Convolution<Gpu>,
    input: &Buffer,
    step: &RecurrentStep<Gpu>,
    output: &mut Buffer,
) -> Result<()> {
    let &Convolution { layer_index, first_column, weights, bias, activation } = layer;
    let ConvolutionShape { channel_count, width, dilation } = step.layout.convolution;
    assert!(layer_index < step.layout.layer_count && weights.row_count == width);
    assert!(weights.column_count == channel_count && bias.is_none_or(|bias| bias.column_count == channel_count));

    let pool = workspace.pools.get_pool(PageLayout::Recurrent(step.layout));
    let metadata = RecurrentMetadataArgs::upload_step(gpu, pool, step, &mut workspace.recurrent_metadata)?;
    assert_eq!(input.row_count, metadata.row_count);
    output.set_shape(gpu, input.row_count, channel_count)?;

    let args = ConvolutionArgs {
        metadata,
        input: input.as_view(gpu).slice_columns(first_column..first_column + channel_count),
        weights: weights.as_view(gpu),
        bias: get_optional_view(gpu, bias),
        dilation,
        history_length: step.layout.convolution.compute_history_length(),
        histories: pool.get_layer_memory(layer_index),
        output: output.as_view(gpu),
    };
    let config = LaunchConfig::from_matrix_shape(input.row_count, channel_count);
    gpu.launch_kernel(convolution_kernel::expand, activation, config, args)
}

/// Returns the input that is `lag` tokens before the `token` in `row`.
#[cube]
fn load_past_input(params: &ConvolutionParams, token: &RecurrentToken, row: usize, lag: usize, channel: usize) -> f32 {
    let mut value = 0f32;
    if token.first_row + lag <= row {
        value = params.input.get(row - lag, channel);
    } else if token.initial_state != NO_STATE {
        let history_end = (token.initial_state + 1) * params.history_length;
        value = params.histories[(history_end + row - token.first_row - lag) * params.input.column_count + channel];
    }
    value
}

/// Each thread computes one channel of one token. If the token ends a segment, it also writes that channel's history.
#[cube]
fn convolution_kernel(mut params: ConvolutionParams, #[comptime] activation: Option<Activation>) {
    let row = CUBE_POS_Y as usize;
    let channel = ABSOLUTE_POS_X as usize;
    let token = params.metadata.load_token(row);
    wait_for_grid_dependency();

    if channel < params.input.column_count {
        let mut sum = 0f32;
        if params.bias.row_count > 0 {
            sum = params.bias.get(0usize, channel);
        }
        for tap in 0..params.weights.row_count {
            let value = load_past_input(&params, &token, row, params.history_length - tap * params.dilation, channel);
            sum = fma(params.weights.get(tap, channel), value, sum);
        }
        params.output.set(row, channel, apply_optional_activation(sum, activation));

        if token.output_state != NO_STATE {
            for lag in 0..params.history_length {
                let value = load_past_input(&params, &token, row, lag, channel);
                let history_row = (token.output_state + 1) * params.history_length - 1 - lag;
                let index = history_row * params.input.column_count + channel;
                params.histories[index] = value;
            }
        }
    }
}
