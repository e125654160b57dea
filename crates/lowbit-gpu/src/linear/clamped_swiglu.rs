//! The [`ClampedSwiglu`] epilogue, as a kernel of its own.

use cubecl::prelude::*;
use lowbit_compute::ClampedSwiglu;
use lowbit_formats::Result;

use crate::Gpu;
use crate::launch::kernel_params;
use crate::math::sigmoid;
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

kernel_params! {
    struct SwigluParams / SwigluArgs {
        results: MatrixView / MatrixViewArgs,
        alpha: f32,
        limit: f32,
        scale: f32,
        output: MatrixView / MatrixViewArgs,
    }
}

/// A row of `results` holds the gate results, followed by the up results. `scale` multiplies the output.
pub fn apply_clamped_swiglu(
    gpu: &Gpu,
    ClampedSwiglu { alpha, limit }: ClampedSwiglu,
    scale: f32,
    results: MatrixViewArgs,
    output: MatrixViewArgs,
) -> Result<()> {
    assert!(results.row_count == output.row_count && results.column_count == 2 * output.column_count);
    let args = SwigluArgs { results, alpha, limit, scale, output };
    gpu.launch_kernel(clamped_swiglu_kernel::expand, (), output.get_elementwise_config(), args)
}

/// Unlike `min`, this keeps a NaN `value`, so that an overflow reaches the logits.
#[cube]
fn clamp_above(value: f32, limit: f32) -> f32 {
    select(value > limit, limit, value)
}

#[cube]
fn clamped_swiglu_kernel(mut params: SwigluParams, #[comptime] _variant: ()) {
    let (row, column) = params.output.get_thread_coordinates();
    wait_for_grid_dependency();

    if row < params.output.row_count {
        let gate = clamp_above(params.results.get(row, column), params.limit);
        let up = clamp_above(params.results.get(row, params.output.column_count + column), params.limit);
        let clamped_up = -clamp_above(-up, params.limit);
        let value = gate * sigmoid(params.alpha * gate) * (clamped_up + 1.0f32) * params.scale;
        params.output.set(row, column, value);
    }
}
