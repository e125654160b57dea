//! Applies the [`InputTransform`] of a matrix to the input of a linear layer.

use std::mem::take;

use bytemuck::cast_slice_mut;
use lowbit_formats::InputTransform;

use super::buffer::{Buffer, grow_scratch};
use super::layout::STRIP_COLUMNS;
use super::norm::apply_rms_norm;
use super::simd::Simd;
use super::{Cpu, Workspace, linear};
use crate::Linear;

/// Normalizes and transforms each row of `input`, and then applies the rest of `layer` to the result. The matrix of
/// `layer` has no transform of its own.
pub fn apply_transformed_linear<S: Simd>(
    simd: S,
    cpu: &Cpu,
    workspace: &mut Workspace,
    layer: &Linear<Cpu>,
    transform: &InputTransform,
    input: &Buffer,
    output: &mut Buffer,
) {
    let column_count = transform.factors().len();
    let mut transformed = take(&mut workspace.transformed_input);
    transformed.reshape(input.row_count(), column_count);

    let mut tasks = Vec::from_iter(transformed.rows_mut().enumerate());
    workspace.pool.for_each(&mut workspace.scratch, &mut tasks, |scratch, (row, transformed_row)| {
        let values = &input.row(*row)[..column_count];
        let Some(norm) = layer.norm else { return transform.transform_vector(values, transformed_row) };
        let strips = grow_scratch(&mut scratch.input_row, column_count.div_ceil(STRIP_COLUMNS));
        let normalized: &mut [f32] = &mut cast_slice_mut(strips)[..column_count];
        apply_rms_norm(simd.to_base(), norm, values, normalized);
        transform.transform_vector(normalized, transformed_row);
    });

    linear::apply_linear(simd, cpu, workspace, &Linear { norm: None, ..*layer }, &transformed, output);
    workspace.transformed_input = transformed;
}
