//! The unit of work of a parallel matmul, and its accumulators.

use std::ops::Range;

use bytemuck::must_cast;

use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};

/// Maximum number of weight tiles in a task.
pub const MAX_TASK_TILES: usize = 4;

/// The accumulators of one activation row, with one vector per weight tile of a task.
pub type RowSums = [F32x16; MAX_TASK_TILES];

/// The product of some weight tiles of a projection with some activation rows.
pub(super) struct MatmulTask {
    pub tiles: Range<usize>,
    pub rows: Range<usize>,
}

impl MatmulTask {
    /// Covers column block `block_index` of the output of `projection`, where a block is `tiles_per_block` tiles.
    pub fn new(projection: &PackedProjection, block_index: usize, tiles_per_block: usize, rows: Range<usize>) -> Self {
        let first_tile = block_index * tiles_per_block;
        Self { tiles: first_tile..projection.tile_count().min(first_tile + tiles_per_block), rows }
    }

    /// Returns the task's columns in an output where the results of `projection` start at `first_column`.
    pub fn get_output_columns(&self, projection: &PackedProjection, first_column: usize) -> Range<usize> {
        first_column + self.tiles.start * LANES..first_column + projection.info.row_count.min(self.tiles.end * LANES)
    }
}

/// The weight side of one step of a GEMM along its reduction dimension.
#[derive(Clone, Copy)]
pub struct GemmOperands<'a, W> {
    /// A packed block of weights.
    pub weights: &'a W,
    /// Number of valid strips in `weights`.
    pub strip_count: usize,
    /// Whether to add to the sums instead of overwriting them.
    pub accumulate: bool,
    /// The block of the next step, for prefetching.
    pub next_weights: Option<&'a W>,
}

/// Adds `bias`, which has one vector per tile, to every row of `sums`.
pub fn add_bias<S: Simd>(simd: S, bias: &[F32x16], sums: &mut [RowSums]) {
    kernel!(simd, {
        for row_sums in sums {
            for (sum, bias) in row_sums.iter_mut().zip(bias) {
                *sum = must_cast(simd.add(simd.load(sum), simd.load(bias)));
            }
        }
    });
}
