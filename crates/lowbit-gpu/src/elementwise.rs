//! A fused elementwise kernel: activation, gating, scaling and accumulation.

use cubecl::prelude::*;
use lowbit_compute::{Activation, Columns, Product};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::Buffer;
use crate::launch::kernel_params;
use crate::math::apply_optional_activation;
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

/// Computes `activation(input) * multiplier * scale`, and stores it in the output or adds it. The default is a copy.
///
/// `multiplier` has the shape of the output, or is one row or one column that is broadcast.
#[derive(Clone, Copy, Default)]
pub struct ElementwiseOp<'a> {
    pub activation: Option<Activation>,
    pub multiplier: Option<MatrixViewArgs<'a>>,
    pub scale: Option<f32>,
    pub accumulates: bool,
    /// If set, `input` and `multiplier` may have any width, and are broadcast like [`Columns`].
    pub column_repeats: Option<ColumnRepeats>,
}

/// The number of consecutive output columns that read the same column of each operand.
#[derive(Clone, Copy)]
pub struct ColumnRepeats {
    input: usize,
    multiplier: usize,
}

kernel_params! {
    struct ElementwiseParams / ElementwiseArgs {
        input: MatrixView / MatrixViewArgs,
        multiplier: MatrixView / MatrixViewArgs,
        input_repeat_count: usize,
        multiplier_repeat_count: usize,
        scale: f32,
        output: MatrixView / MatrixViewArgs,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ElementwiseVariant {
    activation: Option<Activation>,
    has_multiplier: bool,
    has_scale: bool,
    repeats_columns: bool,
    accumulates: bool,
}

impl ElementwiseOp<'_> {
    /// `input` may alias `output`. If it has fewer rows, each is broadcast to an equal group of consecutive output
    /// rows.
    pub fn apply_to_rows(&self, gpu: &Gpu, input: MatrixViewArgs, output: MatrixViewArgs) -> Result<()> {
        let repeats_columns = self.column_repeats.is_some();
        let is_broadcastable = |view: MatrixViewArgs| {
            [1, output.row_count].contains(&view.row_count)
                && (repeats_columns || [1, output.column_count].contains(&view.column_count))
        };
        assert!(repeats_columns || input.column_count == output.column_count);
        assert!(output.row_count.is_multiple_of(input.row_count));
        assert!(self.multiplier.is_none_or(is_broadcastable));

        let variant = ElementwiseVariant {
            activation: self.activation,
            has_multiplier: self.multiplier.is_some(),
            has_scale: self.scale.is_some(),
            repeats_columns,
            accumulates: self.accumulates,
        };
        let args = ElementwiseArgs {
            input,
            multiplier: self.multiplier.unwrap_or(MatrixViewArgs::placeholder(gpu)),
            input_repeat_count: self.column_repeats.map_or(1, |repeats| repeats.input),
            multiplier_repeat_count: self.column_repeats.map_or(1, |repeats| repeats.multiplier),
            scale: self.scale.unwrap_or(1.0),
            output,
        };
        gpu.launch_kernel(elementwise_kernel::expand, variant, output.get_elementwise_config(), args)
    }
}

/// Implements [`Device::apply_product`](lowbit_compute::Device::apply_product).
pub fn apply_product(gpu: &Gpu, product: &Product<Gpu>, output: &mut Buffer) -> Result<()> {
    let &Product { ref input, activation, ref factor, scale, column_count, accumulates } = product;
    let row_count = input.buffer.row_count;
    if !accumulates {
        output.set_shape(gpu, row_count, column_count)?;
    }
    assert!(output.row_count == row_count && output.column_count == column_count);
    assert!(factor.as_ref().is_none_or(|factor| factor.buffer.row_count == row_count));

    let column_repeats = ColumnRepeats {
        input: input.repeat_count,
        multiplier: factor.as_ref().map_or(1, |factor| factor.repeat_count),
    };
    let operation = ElementwiseOp {
        activation,
        multiplier: factor.as_ref().map(|factor| slice_operand(gpu, factor)),
        scale: Some(scale),
        accumulates,
        column_repeats: Some(column_repeats),
    };
    operation.apply_to_rows(gpu, slice_operand(gpu, input), output.as_view(gpu))
}

fn slice_operand<'a>(gpu: &'a Gpu, columns: &Columns<'a, Gpu>) -> MatrixViewArgs<'a> {
    columns.buffer.as_view(gpu).slice_columns(columns.start..columns.start + columns.count)
}

#[cube]
fn load_broadcast(view: &MatrixView, row: usize, column: usize) -> f32 {
    view.get(min(row, view.row_count - 1), min(column, view.column_count - 1))
}

#[cube]
fn elementwise_kernel(mut params: ElementwiseParams, #[comptime] variant: ElementwiseVariant) {
    let (row, column) = params.output.get_thread_coordinates();
    wait_for_grid_dependency();

    if row < params.output.row_count {
        let input_row = row / (params.output.row_count / params.input.row_count);
        let mut input_column = column;
        let mut multiplier_column = column;
        if comptime!(variant.repeats_columns) {
            input_column = column / params.input_repeat_count % params.input.column_count;
            multiplier_column = column / params.multiplier_repeat_count % max(params.multiplier.column_count, 1usize);
        }

        let mut value =
            apply_optional_activation(params.input.get(input_row, input_column), comptime!(variant.activation));
        if comptime!(variant.has_multiplier) {
            value *= load_broadcast(&params.multiplier, row, multiplier_column);
        }
        if comptime!(variant.has_scale) {
            value *= params.scale;
        }
        if comptime!(variant.accumulates) {
            value += params.output.get(row, column);
        }
        params.output.set(row, column, value);
    }
}
