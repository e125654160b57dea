//! Standalone LayerNorm and RMSNorm kernels, in which each block handles one row or group. The RMSNorm before a matmul is
//! instead fused with activation packing.

use cubecl::prelude::*;
use lowbit_compute::{LayerNorm, RmsNorm};
use lowbit_formats::Result;

use crate::Gpu;
use crate::launch::{LaunchConfig, get_linear_block_index, kernel_params};
use crate::math::{block_reduce_sum, compute_inverse_rms};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

const BLOCK_DIM: usize = 64;

kernel_params! {
    struct LayerNormParams / LayerNormArgs {
        input: MatrixView / MatrixViewArgs,
        /// Row 0 is the weight and row 1 is the bias.
        affine: MatrixView / MatrixViewArgs,
        epsilon: f32,
        output: MatrixView / MatrixViewArgs,
    }
}

/// `input` may alias `output`.
pub fn apply_layer_norm(gpu: &Gpu, norm: &LayerNorm<Gpu>, input: MatrixViewArgs, output: MatrixViewArgs) -> Result<()> {
    assert!(input.row_count == output.row_count && input.column_count == output.column_count);
    assert_eq!(norm.affine.column_count, output.column_count);

    let args = LayerNormArgs { input, affine: norm.affine.as_view(gpu), epsilon: norm.epsilon, output };
    gpu.launch_kernel(layer_norm_kernel::expand, (), LaunchConfig::from_block_count(output.row_count, BLOCK_DIM), args)
}

#[cube]
fn layer_norm_kernel(mut params: LayerNormParams, #[comptime] _variant: ()) {
    let row = min(get_linear_block_index(), params.output.row_count - 1);
    let thread = UNIT_POS_X as usize;
    let column_count = params.output.column_count;
    wait_for_grid_dependency();

    let mut sum = 0f32;
    for column in range_stepped(thread, column_count, BLOCK_DIM) {
        sum += params.input.get(row, column);
    }
    let mean = block_reduce_sum::<f32>(sum, BLOCK_DIM) / f32::cast_from(column_count);

    let mut square_sum = 0f32;
    for column in range_stepped(thread, column_count, BLOCK_DIM) {
        let deviation = params.input.get(row, column) - mean;
        square_sum = fma(deviation, deviation, square_sum);
    }
    let variance = block_reduce_sum::<f32>(square_sum, BLOCK_DIM) / f32::cast_from(column_count);
    let inverse_std = compute_inverse_rms(variance + params.epsilon);

    if get_linear_block_index() < params.output.row_count {
        for column in range_stepped(thread, column_count, BLOCK_DIM) {
            let normalized = (params.input.get(row, column) - mean) * inverse_std;
            let value = fma(normalized, params.affine.get(0usize, column), params.affine.get(1usize, column));
            params.output.set(row, column, value);
        }
    }
}

kernel_params! {
    struct RmsNormParams / RmsNormArgs {
        input: MatrixView / MatrixViewArgs,
        /// Has the width of one group or of a whole row.
        weight: MatrixView / MatrixViewArgs,
        epsilon: f32,
        group_size: usize,
        /// Multiplies the values that are accumulated.
        scale: f32,
        output: MatrixView / MatrixViewArgs,
    }
}

/// Normalizes each group of `group_size` consecutive columns. `input` may alias `output`.
pub fn apply_rms_norm(
    gpu: &Gpu,
    norm: &RmsNorm<Gpu>,
    group_size: usize,
    input: MatrixViewArgs,
    output: MatrixViewArgs,
) -> Result<()> {
    let weight = norm.weight.as_view(gpu);
    launch_rms_norm(gpu, RmsNormArgs { input, weight, epsilon: norm.epsilon, group_size, scale: 1.0, output }, false)
}

/// Computes `residual += scale * rms_norm(input)` for each row.
pub fn add_rms_norm(
    gpu: &Gpu,
    norm: &RmsNorm<Gpu>,
    input: MatrixViewArgs,
    scale: f32,
    residual: MatrixViewArgs,
) -> Result<()> {
    let weight = norm.weight.as_view(gpu);
    let group_size = input.column_count;
    launch_rms_norm(
        gpu,
        RmsNormArgs { input, weight, epsilon: norm.epsilon, group_size, scale, output: residual },
        true,
    )
}

fn launch_rms_norm(gpu: &Gpu, args: RmsNormArgs, accumulates: bool) -> Result<()> {
    let RmsNormArgs { input, weight, group_size, output, .. } = args;
    assert!(input.row_count == output.row_count && input.column_count == output.column_count);
    assert!(input.column_count.is_multiple_of(group_size));
    assert!([group_size, input.column_count].contains(&weight.column_count));

    let config = LaunchConfig::from_block_count(input.row_count * (input.column_count / group_size), BLOCK_DIM);
    gpu.launch_kernel(rms_norm_kernel::expand, accumulates, config, args)
}

/// Each block handles one group of one row.
#[cube]
fn rms_norm_kernel(mut params: RmsNormParams, #[comptime] accumulates: bool) {
    let group_count = params.input.column_count / params.group_size;
    let is_active = get_linear_block_index() < params.input.row_count * group_count;
    let row = min(get_linear_block_index() / group_count, params.input.row_count - 1);
    let first_column = get_linear_block_index() % group_count * params.group_size;
    let first_weight = first_column % params.weight.column_count;
    let thread = UNIT_POS_X as usize;
    wait_for_grid_dependency();

    let mut square_sum = 0f32;
    for offset in range_stepped(thread, params.group_size, BLOCK_DIM) {
        let value = params.input.get(row, first_column + offset);
        square_sum = fma(value, value, square_sum);
    }
    let mean_square = block_reduce_sum::<f32>(square_sum, BLOCK_DIM) / f32::cast_from(params.group_size);
    let inverse_rms = compute_inverse_rms(mean_square + params.epsilon);

    if is_active {
        for offset in range_stepped(thread, params.group_size, BLOCK_DIM) {
            let column = first_column + offset;
            let mut value =
                params.input.get(row, column) * inverse_rms * params.weight.get(0usize, first_weight + offset);
            if comptime!(accumulates) {
                value = fma(value, params.scale, params.output.get(row, column));
            }
            params.output.set(row, column, value);
        }
    }
}
