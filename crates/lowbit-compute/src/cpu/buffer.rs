//! The CPU's activation buffer.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::simd::{F32x16, LANES};

/// A row-major f32 matrix. Each row starts on a cache line, so threads that write different rows never share one.
#[derive(Clone, Default)]
pub struct Buffer {
    vectors: Vec<F32x16>,
    row_count: usize,
    column_count: usize,
}

impl Buffer {
    pub(super) fn row_count(&self) -> usize {
        self.row_count
    }

    pub(super) fn column_count(&self) -> usize {
        self.column_count
    }

    /// Returns `(row_count, column_count)`.
    pub(super) fn shape(&self) -> (usize, usize) {
        (self.row_count, self.column_count)
    }

    /// Returns the distance between consecutive rows, in vectors.
    pub(super) fn stride(&self) -> usize {
        // An odd stride keeps the elements of a column from all mapping to the same cache sets.
        self.column_count.div_ceil(LANES) | 1
    }

    /// Sets the shape. The contents are not cleared.
    pub(super) fn reshape(&mut self, row_count: usize, column_count: usize) {
        self.row_count = row_count;
        self.column_count = column_count;
        let vector_count = row_count * self.stride();
        grow_scratch(&mut self.vectors, vector_count);
    }

    pub(super) fn row(&self, row: usize) -> &[f32] {
        assert!(row < self.row_count);
        &cast_slice(&self.vectors[row * self.stride()..])[..self.column_count]
    }

    /// Returns all values from the start of `first_row` to the end of the buffer, including row padding.
    pub(super) fn get_rows_from(&self, first_row: usize) -> &[f32] {
        cast_slice(&self.vectors[first_row * self.stride()..self.row_count * self.stride()])
    }

    pub(super) fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let stride = self.stride();
        let column_count = self.column_count;
        self.vectors_mut().chunks_exact_mut(stride).map(move |row| &mut cast_slice_mut(row)[..column_count])
    }

    /// Returns the storage as `[row_count, stride]`. The padding after a row's last column may hold any value.
    pub(super) fn vectors_mut(&mut self) -> &mut [F32x16] {
        let vector_count = self.row_count * self.stride();
        &mut self.vectors[..vector_count]
    }

    /// Keeps only `rows`, which must be in ascending order.
    pub(super) fn retain_rows(&mut self, rows: &[usize]) {
        let stride = self.stride();
        for (destination, &source) in rows.iter().enumerate() {
            self.vectors_mut().copy_within(source * stride..(source + 1) * stride, destination * stride);
        }
        self.row_count = rows.len();
    }
}

/// Copies `values` to the start of `output`, zeroes the rest of `output`, and returns the copy.
pub(super) fn copy_padded<'a>(values: &[f32], output: &'a mut [F32x16]) -> &'a mut [f32] {
    let (copy, padding) = cast_slice_mut(output).split_at_mut(values.len());
    padding.fill(0.0);
    copy.copy_from_slice(values);
    copy
}

/// Grows `scratch` to at least `len` elements and returns the first `len`. Existing elements are not cleared.
pub(super) fn grow_scratch<T: Zeroable + Copy>(scratch: &mut Vec<T>, len: usize) -> &mut [T] {
    if scratch.len() < len {
        scratch.resize(len, T::zeroed());
    }
    &mut scratch[..len]
}
