//! The context in which sublayers run. The file of each block adds the methods that run it.

use lowbit_compute::{Columns, Device, Linear, Product, RmsNorm};

/// Runs sublayers on the rows of one batch.
pub struct LayerOps<'a, D> {
    pub device: &'a D,
    /// The number of leading rows that are in the prefill phase.
    pub prefill_row_count: usize,
}

impl<D: Device> LayerOps<'_, D> {
    /// Builds a linear layer that stores its result, for the phases of this batch.
    pub fn build_linear<'a>(&self, norm: Option<&'a RmsNorm<D>>, matrix: &'a D::Matrix) -> Linear<'a, D> {
        Linear { norm, prefill_row_count: self.prefill_row_count, ..Linear::new(matrix) }
    }

    /// Sets `output` to zeros in the shape of `template`, whose values are finite and which has `column_count` columns.
    pub fn fill_zeros_like(&self, template: &D::Buffer, column_count: usize, output: &mut D::Buffer) {
        let copy = Product::new(Columns::new(template, 0..column_count));
        self.device.apply_product(&Product { scale: 0.0, ..copy }, output);
    }
}
