//! The memory of a recurrent state. Each layer has its convolution's history, followed by its scan's state tiles.

use bytemuck::{cast_slice, cast_slice_mut};
use lowbit_formats::Result;

use super::state_tile::compute_tile_rows;
use crate::RecurrentLayout;
use crate::cpu::memory::Region;
use crate::cpu::simd::{F32x16, LANES};

/// One sequence's state in every layer of a recurrent group.
pub struct RecurrentState(Region);

impl RecurrentState {
    pub(in crate::cpu) fn new(layout: RecurrentLayout) -> Result<Self> {
        Region::new(compute_state_bytes(layout)).map(Self)
    }

    pub(super) fn as_vectors(&self) -> &[F32x16] {
        cast_slice(&self.0)
    }

    pub(super) fn as_vectors_mut(&mut self) -> &mut [F32x16] {
        cast_slice_mut(&mut self.0)
    }
}

pub(in crate::cpu) fn compute_state_bytes(layout: RecurrentLayout) -> usize {
    layout.layer_count * count_layer_vectors(layout) * size_of::<F32x16>()
}

/// Returns the index of the first vector of a layer's convolution history.
pub(super) fn locate_history(layout: RecurrentLayout, layer_index: usize) -> usize {
    assert!(layer_index < layout.layer_count);
    layer_index * count_layer_vectors(layout)
}

/// Returns the index of the first vector of a layer's state tiles.
pub(super) fn locate_tiles(layout: RecurrentLayout, layer_index: usize) -> usize {
    locate_history(layout, layer_index) + count_history_vectors(layout)
}

fn count_history_vectors(layout: RecurrentLayout) -> usize {
    layout.convolution.compute_history_length() * layout.convolution.channel_count.div_ceil(LANES)
}

fn count_layer_vectors(layout: RecurrentLayout) -> usize {
    let tile_vector_count = layout.scan.map_or(0, |shape| {
        shape.value_head_count * shape.value_head_dim.div_ceil(LANES) * compute_tile_rows(shape.key_head_dim)
    });
    count_history_vectors(layout) + tile_vector_count
}
