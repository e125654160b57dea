//! Applies a [`UnaryFunction`] in place.

use cubecl::prelude::*;
use lowbit_compute::UnaryFunction;
use lowbit_formats::Result;

use crate::Gpu;
use crate::launch::kernel_params;
use crate::math::sigmoid;
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

kernel_params! {
    struct UnaryParams / UnaryArgs {
        values: MatrixView / MatrixViewArgs,
        /// The function's only parameter.
        constant: f32,
    }
}

/// A [`UnaryFunction`] without its parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum UnaryKind {
    Scale,
    SoftCap,
    SignedSqrt,
}

pub fn apply_unary(gpu: &Gpu, function: UnaryFunction, values: MatrixViewArgs) -> Result<()> {
    let (kind, constant) = match function {
        UnaryFunction::Scale(scale) => (UnaryKind::Scale, scale),
        UnaryFunction::SoftCap(cap) => (UnaryKind::SoftCap, cap),
        UnaryFunction::SignedSqrt { min_magnitude } => (UnaryKind::SignedSqrt, min_magnitude),
    };
    gpu.launch_kernel(unary_kernel::expand, kind, values.get_elementwise_config(), UnaryArgs { values, constant })
}

#[cube]
fn evaluate_function(x: f32, constant: f32, #[comptime] kind: UnaryKind) -> f32 {
    match comptime!(kind) {
        UnaryKind::Scale => x * constant,
        // The built-in tanh of some drivers is NaN for large arguments.
        UnaryKind::SoftCap => constant * fma(sigmoid(2.0f32 * x / constant), 2.0f32, -1.0f32),
        UnaryKind::SignedSqrt => {
            let magnitude = x.abs();
            let root = select(magnitude < constant, constant, magnitude).sqrt();
            select(x == 0.0f32, x, select(x < 0.0f32, -root, root))
        }
    }
}

#[cube]
fn unary_kernel(mut params: UnaryParams, #[comptime] kind: UnaryKind) {
    let (row, column) = params.values.get_thread_coordinates();
    wait_for_grid_dependency();

    if row < params.values.row_count {
        let value = evaluate_function(params.values.get(row, column), params.constant, kind);
        params.values.set(row, column, value);
    }
}
