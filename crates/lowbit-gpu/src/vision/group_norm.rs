//! GroupNorm. A group has millions of values, so to stay accurate in f32 it uses the parallel variance algorithm:
//! moments are computed for chunks of rows, each about its own mean, and then merged.

use cubecl::prelude::*;
use lowbit_compute::{Activation, LayerNorm};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::Buffer;
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, get_linear_block_index, kernel_params};
use crate::math::{apply_optional_activation, block_reduce_sum, compute_inverse_rms};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

const ROWS_PER_CHUNK: usize = 256;

// The rows of `GroupNormParams::group_statistics`.
const MEAN_ROW: usize = 0;
const INVERSE_STD_ROW: usize = 1;
const STATISTICS_ROW_COUNT: usize = 2;

kernel_params! {
    struct GroupNormParams / GroupNormArgs {
        input: MatrixView / MatrixViewArgs,
        /// `[chunks, columns]`: the sum of the values, each shifted by the first value of its group.
        chunk_sums: MatrixView / MatrixViewArgs,
        /// `[chunks, columns]`: the sum of squared deviations from the mean of that chunk and column.
        chunk_square_sums: MatrixView / MatrixViewArgs,
        /// Has one column per group.
        group_statistics: MatrixView / MatrixViewArgs,
        /// Columns per group.
        group_size: usize,
        /// Row 0 is the weight and row 1 is the bias.
        affine: MatrixView / MatrixViewArgs,
        epsilon: f32,
        output: MatrixView / MatrixViewArgs,
    }
}

pub fn apply_group_norm(
    gpu: &Gpu,
    scratch: &mut Buffer,
    norm: &LayerNorm<Gpu>,
    group_count: usize,
    activation: Option<Activation>,
    input: &Buffer,
    output: &mut Buffer,
) -> Result<()> {
    assert!(input.column_count.is_multiple_of(group_count) && norm.affine.column_count == input.column_count);
    let chunk_count = input.row_count.div_ceil(ROWS_PER_CHUNK);
    scratch.set_shape(gpu, 2 * chunk_count + STATISTICS_ROW_COUNT, input.column_count)?;
    output.set_shape(gpu, input.row_count, input.column_count)?;

    let scratch = scratch.as_view(gpu);
    let args = GroupNormArgs {
        input: input.as_view(gpu),
        chunk_sums: scratch.slice_rows(0..chunk_count),
        chunk_square_sums: scratch.slice_rows(chunk_count..2 * chunk_count),
        group_statistics: scratch.slice_rows(2 * chunk_count..scratch.row_count),
        group_size: input.column_count / group_count,
        affine: norm.affine.as_view(gpu),
        epsilon: norm.epsilon,
        output: output.as_view(gpu),
    };
    let merge_config = LaunchConfig::from_block_count(group_count, DEFAULT_BLOCK_DIM);
    gpu.launch_kernel(compute_moments_kernel::expand, (), args.chunk_sums.get_elementwise_config(), args)?;
    gpu.launch_kernel(merge_moments_kernel::expand, (), merge_config, args)?;
    gpu.launch_kernel(normalize_groups_kernel::expand, activation, args.output.get_elementwise_config(), args)
}

#[cube]
fn count_chunk_rows(params: &GroupNormParams, chunk: usize) -> usize {
    min(ROWS_PER_CHUNK, params.input.row_count - chunk * ROWS_PER_CHUNK)
}

/// Each thread handles one column of one chunk.
#[cube]
fn compute_moments_kernel(mut params: GroupNormParams, #[comptime] _variant: ()) {
    let (chunk, column) = params.chunk_sums.get_thread_coordinates();
    wait_for_grid_dependency();

    if chunk < params.chunk_sums.row_count {
        let shift = params.input.get(0usize, column / params.group_size * params.group_size);
        let row_count = count_chunk_rows(&params, chunk);
        let mut sum = 0f32;
        for row in 0..row_count {
            sum += params.input.get(chunk * ROWS_PER_CHUNK + row, column) - shift;
        }

        let mean = sum / f32::cast_from(row_count);
        let mut square_sum = 0f32;
        for row in 0..row_count {
            let deviation = params.input.get(chunk * ROWS_PER_CHUNK + row, column) - shift - mean;
            square_sum = fma(deviation, deviation, square_sum);
        }

        params.chunk_sums.set(chunk, column, sum);
        params.chunk_square_sums.set(chunk, column, square_sum);
    }
}

/// Each block handles one group.
#[cube]
fn merge_moments_kernel(mut params: GroupNormParams, #[comptime] _variant: ()) {
    let group = get_linear_block_index();
    let first_column = group * params.group_size;
    let value_count = f32::cast_from(params.input.row_count * params.group_size);
    wait_for_grid_dependency();

    let moment_count = params.chunk_sums.row_count * params.group_size;
    let mut sum = 0f32;
    for index in range_stepped(UNIT_POS_X as usize, moment_count, DEFAULT_BLOCK_DIM) {
        sum += params.chunk_sums.get(index / params.group_size, first_column + index % params.group_size);
    }
    let shifted_mean = block_reduce_sum::<f32>(sum, DEFAULT_BLOCK_DIM) / value_count;

    let mut square_sum = 0f32;
    for index in range_stepped(UNIT_POS_X as usize, moment_count, DEFAULT_BLOCK_DIM) {
        let chunk = index / params.group_size;
        let column = first_column + index % params.group_size;
        let row_count = f32::cast_from(count_chunk_rows(&params, chunk));
        let deviation = params.chunk_sums.get(chunk, column) / row_count - shifted_mean;
        square_sum += fma(row_count * deviation, deviation, params.chunk_square_sums.get(chunk, column));
    }
    let variance = block_reduce_sum::<f32>(square_sum, DEFAULT_BLOCK_DIM) / value_count;
    let inverse_std = compute_inverse_rms(variance + params.epsilon);

    if UNIT_POS_X == 0 {
        params.group_statistics.set(MEAN_ROW, group, params.input.get(0usize, first_column) + shifted_mean);
        params.group_statistics.set(INVERSE_STD_ROW, group, inverse_std);
    }
}

#[cube]
fn normalize_groups_kernel(mut params: GroupNormParams, #[comptime] activation: Option<Activation>) {
    let (row, column) = params.output.get_thread_coordinates();
    wait_for_grid_dependency();

    if row < params.output.row_count {
        let group = column / params.group_size;
        let deviation = params.input.get(row, column) - params.group_statistics.get(MEAN_ROW, group);
        let normalized = deviation * params.group_statistics.get(INVERSE_STD_ROW, group);
        let value = fma(normalized, params.affine.get(0usize, column), params.affine.get(1usize, column));
        params.output.set(row, column, apply_optional_activation(value, activation));
    }
}
