//! Multithreaded loops over row-major `f32` matrices. No result depends on the thread count.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

/// Rows in one parallel task. It is fixed, so that the thread count does not change the order of any reduction.
const ROWS_PER_TASK: usize = 64;
/// Output rows in one parallel task of a matmul.
const MATMUL_ROWS_PER_TASK: usize = 2 * ROWS_PER_TASK;
/// Lower bound on a softmax exponent. It keeps probabilities from becoming subnormal, which is slow.
pub const MIN_SOFTMAX_EXPONENT: f32 = -40.0;

/// Creates a zeroed `[row_count, column_count]` matrix and calls `fill_row(row_index, row)` on each row in parallel.
///
/// Mark `fill_row` `#[inline(always)]`, so that it is compiled for the dispatched instruction set.
pub fn build_rows(row_count: usize, column_count: usize, fill_row: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let mut output = vec![0.0; row_count * column_count];
    output.par_chunks_mut(ROWS_PER_TASK * column_count).enumerate().for_each(|(task_index, chunk)| {
        let rows = (task_index * ROWS_PER_TASK..).zip(chunk.chunks_mut(column_count));
        dispatch!(Level::new(), _ => for (row_index, row) in rows {
            fill_row(row_index, row);
        });
    });
    output
}

/// Computes `sum_count` sums over rows in parallel. `accumulate_row(row_index, sums)` adds one row's terms to `sums`.
pub fn reduce_rows(row_count: usize, sum_count: usize, accumulate_row: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let partial_sums = (0..row_count).into_par_iter().step_by(ROWS_PER_TASK).map(|first_row| {
        let mut sums = vec![0.0; sum_count];
        dispatch!(Level::new(), _ => for row_index in first_row..row_count.min(first_row + ROWS_PER_TASK) {
            accumulate_row(row_index, &mut sums);
        });
        sums
    });

    let mut totals = vec![0.0; sum_count];
    for sums in partial_sums.collect::<Vec<_>>() {
        totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
    totals
}

pub fn get_row(values: &[f32], column_count: usize, row_index: usize) -> &[f32] {
    &values[row_index * column_count..][..column_count]
}

pub fn view_matrix(values: &[f32], column_count: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / column_count, column_count)
}

/// Returns `scale * left · right`, row-major. It runs on the current Rayon pool.
pub fn multiply_matrices(left: MatRef<f32>, right: MatRef<f32>, scale: f32) -> Vec<f32> {
    let column_count = right.ncols();
    let mut output = vec![0.0; left.nrows() * column_count];
    output.par_chunks_mut(MATMUL_ROWS_PER_TASK * column_count).enumerate().for_each(|(task_index, chunk)| {
        let left = left.subrows(task_index * MATMUL_ROWS_PER_TASK, chunk.len() / column_count);
        let destination = MatMut::from_row_major_slice_mut(chunk, left.nrows(), column_count);
        matmul(destination, Accum::Replace, left, right, scale, Par::Seq);
    });
    output
}

/// Computes `sums += scale * values`.
#[inline(always)]
pub fn add_scaled(sums: &mut [f32], values: &[f32], scale: f32) {
    sums.iter_mut().zip(values).for_each(move |(sum, value)| *sum += scale * value);
}

/// Replaces `scores` with `softmax(scale * scores)`.
pub fn apply_softmax(scores: &mut [f32], scale: f32) {
    let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = (scale * (*score - max_score)).max(MIN_SOFTMAX_EXPONENT).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
}
