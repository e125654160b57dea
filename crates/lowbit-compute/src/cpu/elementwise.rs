//! Element-wise operations on whole buffers.

use bytemuck::{cast_slice_mut, must_cast};

use super::activation::apply_activation_in_place;
use super::buffer::Buffer;
use super::simd::{F32x16, LANES, Simd, kernel, math};
use super::{Cpu, VECTORS_PER_TASK, Workspace};
use crate::{Columns, Product, ProductSum, RmsNorm, SumAxis, UnaryFunction};

/// Number of vectors of each operand of a [`Product`] that are gathered on the stack at a time.
const CHUNK_VECTORS: usize = 16;

pub(super) fn apply_rms_norm<S: Simd>(
    simd: S,
    workspace: &mut Workspace,
    norm: &RmsNorm<Cpu>,
    group_size: usize,
    input: &Buffer,
    output: &mut Buffer,
) {
    let weight = norm.weight.row(0);
    assert!(weight.len().is_multiple_of(group_size) && input.column_count().is_multiple_of(weight.len()));
    output.reshape(input.row_count(), input.column_count());
    workspace.for_each_row(output, |row, output_row| {
        let groups = input.row(row).chunks_exact(group_size).zip(output_row.chunks_exact_mut(group_size));
        for ((values, output), weight) in groups.zip(weight.chunks_exact(group_size).cycle()) {
            kernel!(simd, math::apply_rms_norm(simd, values, weight, norm.epsilon, output));
        }
    });
}

pub(super) fn apply_unary<S: Simd>(simd: S, workspace: &mut Workspace, function: UnaryFunction, buffer: &mut Buffer) {
    // Tasks ignore row boundaries, so that all threads share one row of logits.
    let mut tasks = Vec::from_iter(buffer.vectors_mut().chunks_mut(VECTORS_PER_TASK));
    workspace.pool.for_each(&mut workspace.scratch, &mut tasks, |_, vectors| match function {
        UnaryFunction::Scale(scale) => kernel!(simd, {
            for vector in vectors.iter_mut() {
                *vector = must_cast(simd.mul(simd.load(vector), simd.splat(scale)));
            }
        }),
        // tanh(y) = 2 sigmoid(2 y) - 1
        UnaryFunction::SoftCap(cap) => kernel!(simd, {
            for vector in vectors.iter_mut() {
                let argument = simd.mul(simd.load(vector), simd.splat(2.0 / cap));
                *vector =
                    must_cast(simd.sub(math::mul_sigmoid(simd, simd.splat(2.0 * cap), argument), simd.splat(cap)));
            }
        }),
        UnaryFunction::SignedSqrt { min_magnitude } => {
            for value in cast_slice_mut::<F32x16, f32>(vectors).iter_mut().filter(|value| **value != 0.0) {
                *value = value.signum() * value.abs().max(min_magnitude).sqrt();
            }
        }
    });
}

pub(super) fn apply_product<S: Simd>(simd: S, workspace: &mut Workspace, product: &Product<Cpu>, output: &mut Buffer) {
    let row_count = product.input.buffer.row_count();
    assert!(product.factor.as_ref().is_none_or(|factor| factor.buffer.row_count() == row_count));
    assert!(!product.accumulates || output.shape() == (row_count, product.column_count));
    output.reshape(row_count, product.column_count);

    workspace.for_each_padded_row(output, |row, output_row| {
        let mut inputs = [F32x16::default(); CHUNK_VECTORS];
        let mut factors = [F32x16([1.0; LANES]); CHUNK_VECTORS];
        for (chunk_index, outputs) in output_row.chunks_mut(CHUNK_VECTORS).enumerate() {
            let first_column = chunk_index * CHUNK_VECTORS * LANES;
            let inputs = &mut inputs[..outputs.len()];
            let factors = &mut factors[..outputs.len()];
            gather_columns(&product.input, row, first_column, cast_slice_mut(inputs));
            if let Some(activation) = product.activation {
                apply_activation_in_place(simd, activation, inputs);
            }
            if let Some(factor) = &product.factor {
                gather_columns(factor, row, first_column, cast_slice_mut(factors));
            }
            kernel!(simd, {
                for ((output, input), factor) in outputs.iter_mut().zip(&*inputs).zip(&*factors) {
                    let result = simd.mul(simd.mul(simd.load(input), simd.load(factor)), simd.splat(product.scale));
                    *output = must_cast(if product.accumulates { simd.add(simd.load(output), result) } else { result });
                }
            });
        }
    });
}

/// Fills `output` with the broadcast values of `columns` in `row`, starting at output column `first_column`.
fn gather_columns(columns: &Columns<Cpu>, row: usize, first_column: usize, output: &mut [f32]) {
    let source = &columns.buffer.row(row)[columns.start..][..columns.count];
    let mut offset = 0;
    while offset < output.len() {
        let column = first_column + offset;
        let source_index = column / columns.repeat_count % columns.count;
        let remaining = &mut output[offset..];
        offset += if columns.repeat_count == 1 {
            let run_length = remaining.len().min(columns.count - source_index);
            remaining[..run_length].copy_from_slice(&source[source_index..][..run_length]);
            run_length
        } else {
            let run_length = remaining.len().min(columns.repeat_count - column % columns.repeat_count);
            remaining[..run_length].fill(source[source_index]);
            run_length
        };
    }
}

pub(super) fn sum_products<S: Simd>(simd: S, workspace: &mut Workspace, sum: &ProductSum<Cpu>, output: &mut Buffer) {
    let ProductSum { left, right, group_size, axis, scale } = *sum;
    assert!(left.shape() == right.shape() && left.column_count().is_multiple_of(group_size));
    let column_count = match axis {
        SumAxis::WithinGroups => left.column_count() / group_size,
        SumAxis::AcrossGroups => group_size,
    };
    output.reshape(left.row_count(), column_count);

    workspace.for_each_row(output, |row, sums| {
        sums.fill(0.0);
        let groups = left.row(row).chunks_exact(group_size).zip(right.row(row).chunks_exact(group_size));
        for (group_index, (left, right)) in groups.enumerate() {
            match axis {
                SumAxis::WithinGroups => sums[group_index] = scale * kernel!(simd, compute_dot(simd, left, right)),
                SumAxis::AcrossGroups => {
                    let terms = sums.iter_mut().zip(left).zip(right);
                    kernel!(simd, {
                        for ((sum, left), right) in terms {
                            *sum += left * right * scale;
                        }
                    });
                }
            }
        }
    });
}

#[inline(always)]
fn compute_dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let (left_chunks, left_remainder) = left.as_chunks::<LANES>();
    let (right_chunks, right_remainder) = right.as_chunks::<LANES>();
    let mut sums = simd.splat(0.0);
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        sums = simd.mul_add(simd.load(left), simd.load(right), sums);
    }
    let remainder: f32 = left_remainder.iter().zip(right_remainder).map(|(left, right)| left * right).sum();
    math::sum_lanes(simd, sums) + remainder
}

pub(super) fn concat_columns(workspace: &mut Workspace, left: &Buffer, right: &Buffer, output: &mut Buffer) {
    assert_eq!(left.row_count(), right.row_count());
    output.reshape(left.row_count(), left.column_count() + right.column_count());
    workspace.for_each_row(output, |row, output_row| {
        let (left_columns, right_columns) = output_row.split_at_mut(left.column_count());
        left_columns.copy_from_slice(left.row(row));
        right_columns.copy_from_slice(right.row(row));
    });
}
