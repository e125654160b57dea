//! The kernels of [`ProductSum`].

use cubecl::prelude::*;
use lowbit_compute::{ProductSum, SumAxis};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::Buffer;
use crate::launch::{LaunchConfig, get_linear_block_index, kernel_params};
use crate::math::block_reduce_sum;
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

const BLOCK_DIM: usize = 64;

kernel_params! {
    struct ProductSumParams / ProductSumArgs {
        left: MatrixView / MatrixViewArgs,
        right: MatrixView / MatrixViewArgs,
        group_size: usize,
        scale: f32,
        output: MatrixView / MatrixViewArgs,
    }
}

/// Implements [`Device::sum_products`](lowbit_compute::Device::sum_products).
pub fn sum_products(gpu: &Gpu, sum: &ProductSum<Gpu>, output: &mut Buffer) -> Result<()> {
    let &ProductSum { left, right, group_size, axis, scale } = sum;
    assert!(left.row_count == right.row_count && left.column_count == right.column_count);
    assert!(left.column_count.is_multiple_of(group_size));

    let column_count = match axis {
        SumAxis::WithinGroups => left.column_count / group_size,
        SumAxis::AcrossGroups => group_size,
    };
    output.set_shape(gpu, left.row_count, column_count)?;
    let output = output.as_view(gpu);
    let args = ProductSumArgs { left: left.as_view(gpu), right: right.as_view(gpu), group_size, scale, output };
    match axis {
        SumAxis::WithinGroups => {
            let config = LaunchConfig::from_block_count(output.row_count * column_count, BLOCK_DIM);
            gpu.launch_kernel(sum_within_groups_kernel::expand, (), config, args)
        }
        SumAxis::AcrossGroups => {
            gpu.launch_kernel(sum_across_groups_kernel::expand, (), output.get_elementwise_config(), args)
        }
    }
}

/// Each block computes the dot product of one group of one row.
#[cube]
fn sum_within_groups_kernel(mut params: ProductSumParams, #[comptime] _variant: ()) {
    let row = min(get_linear_block_index() / params.output.column_count, params.output.row_count - 1);
    let group = get_linear_block_index() % params.output.column_count;
    let first_column = group * params.group_size;
    wait_for_grid_dependency();

    let mut partial_sum = 0f32;
    for column in range_stepped(first_column + UNIT_POS_X as usize, first_column + params.group_size, BLOCK_DIM) {
        partial_sum = fma(params.left.get(row, column), params.right.get(row, column), partial_sum);
    }
    let sum = block_reduce_sum::<f32>(partial_sum, BLOCK_DIM) * params.scale;
    if UNIT_POS_X == 0 {
        params.output.set(row, group, sum);
    }
}

/// Each thread computes one element of the output.
#[cube]
fn sum_across_groups_kernel(mut params: ProductSumParams, #[comptime] _variant: ()) {
    let (row, offset) = params.output.get_thread_coordinates();
    wait_for_grid_dependency();

    if row < params.output.row_count {
        let mut sum = 0f32;
        for column in range_stepped(offset, params.left.column_count, params.group_size) {
            sum = fma(params.left.get(row, column), params.right.get(row, column), sum);
        }
        let scaled_sum = sum * params.scale;
        params.output.set(row, offset, scaled_sum);
    }
}
