//! A strided view of an f32 matrix in device memory, as a kernel parameter.

use std::ops::Range;

use cubecl::prelude::*;

use crate::Gpu;
use crate::launch::{LaunchConfig, get_linear_thread_index, kernel_params};

kernel_params! {
    pub struct MatrixView / MatrixViewArgs {
        values: Box<[f32]>,
        /// The index in `values` of row 0, column 0.
        offset: usize,
        row_stride: usize,
        row_count: usize,
        column_count: usize,
    }
}

impl<'a> MatrixViewArgs<'a> {
    /// An empty view, for a parameter that the kernel variant never accesses.
    pub fn placeholder(gpu: &'a Gpu) -> Self {
        Self { values: &gpu.placeholder_buffer, offset: 0, row_stride: 0, row_count: 0, column_count: 0 }
    }

    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.row_count);
        Self { offset: self.offset + rows.start * self.row_stride, row_count: rows.len(), ..self }
    }

    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        assert!(columns.end <= self.column_count);
        Self { offset: self.offset + columns.start, column_count: columns.len(), ..self }
    }

    /// One thread per element. Kernels use [`MatrixView::get_thread_coordinates`].
    pub fn get_elementwise_config(&self) -> LaunchConfig {
        LaunchConfig::from_thread_count(self.row_count * self.column_count)
    }
}

#[cube]
impl MatrixView {
    pub fn get(&self, row: usize, column: usize) -> f32 {
        self.values[self.offset + row * self.row_stride + column]
    }

    pub fn set(&mut self, row: usize, column: usize, value: f32) {
        self.values[self.offset + row * self.row_stride + column] = value;
    }

    /// Returns the calling thread's row and column in an elementwise launch. The row may be out of bounds.
    pub fn get_thread_coordinates(&self) -> (usize, usize) {
        let index = get_linear_thread_index();
        (index / self.column_count, index % self.column_count)
    }
}
