//! Quantized weights in device memory. Every kernel reads the same [`layout`].

pub mod dequantize;
pub mod embedding;
pub mod input_transform;
pub mod layout;
mod repack;
pub mod upload;

use std::sync::Arc;

use cubecl::prelude::*;

use crate::driver::DeviceMemory;
use crate::launch::kernel_params;
use crate::math::U32x2;
use input_transform::DeviceTransform;
use layout::{PAIRS_PER_TILE, WeightLayout};

/// One or more projections of the same input, concatenated along the rows.
pub struct Matrix {
    pub(crate) segments: Vec<Segment>,
    pub(crate) projection_count: usize,
    /// The total over all projections.
    pub(crate) row_count: usize,
    pub(crate) column_count: usize,
    /// Applied to the input after its norm.
    pub(crate) input_transform: Option<DeviceTransform>,
}

/// Consecutive projections that one launch multiplies, because they differ only in their tensor scales and biases.
pub struct Segment {
    pub layout: WeightLayout,
    /// See [`Projection::input_scale`](lowbit_compute::Projection::input_scale).
    pub input_scale: Option<f32>,
    /// The index of its first row within its [`Matrix`].
    pub first_row: usize,
    pub row_count: usize,
    k_tile_count: usize,
    pub storage: Arc<WeightStorage>,
    /// The index of its first tile within `storage`.
    pub first_tile: usize,
}

/// The tiles of one segment, or of several segments that have the same format and shape.
pub struct WeightStorage {
    codes: DeviceMemory,
    scales: DeviceMemory,
    pub scale_bias: DeviceMemory,
}

kernel_params! {
    pub struct WeightParams / WeightArgs {
        codes: Box<[U32x2]>,
        scales: Box<[u32]>,
        first_tile: usize,
        tile_count: usize,
        k_tile_count: usize,
        /// The size of one row's block scales, in 16-bit units.
        scale_halfword_count: usize,
    }
}

impl Segment {
    pub fn pair_count(&self) -> usize {
        self.row_count.div_ceil(2)
    }

    pub fn tile_count(&self) -> usize {
        self.pair_count().div_ceil(PAIRS_PER_TILE)
    }

    pub fn to_kernel_args(&self) -> WeightArgs<'_> {
        WeightArgs {
            codes: &self.storage.codes,
            scales: &self.storage.scales,
            first_tile: self.first_tile,
            tile_count: self.tile_count(),
            k_tile_count: self.k_tile_count,
            scale_halfword_count: self.layout.count_scale_halfwords(self.k_tile_count),
        }
    }
}
