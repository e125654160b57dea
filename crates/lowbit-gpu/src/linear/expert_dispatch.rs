//! Device-side expert dispatch for the GEMV kernels, so that one launch runs many experts.
//!
//! An **assignment** is one token routed to one expert. The z axis of the grid indexes the assignments.

use cubecl::prelude::*;

use crate::Gpu;
use crate::launch::kernel_params;
use crate::math::U32x2;

/// The tile offset of an expert whose weights are in another allocation.
pub const NOT_IN_GROUP: u32 = u32::MAX;

kernel_params! {
    pub struct ExpertDispatch / ExpertDispatchArgs {
        /// The expert ID and the bits of the routing weight, for each output row.
        assignments: Box<[U32x2]>,
        /// For each expert, the index of its first weight tile, or [`NOT_IN_GROUP`].
        tile_offsets: Box<[u32]>,
        /// The number of consecutive assignments that read the same input row.
        assignments_per_input: usize,
    }
}

impl<'a> ExpertDispatchArgs<'a> {
    /// The arguments for a dense matmul, which never reads them.
    pub fn placeholder(gpu: &'a Gpu) -> Self {
        Self { assignments: &gpu.placeholder_buffer, tile_offsets: &gpu.placeholder_buffer, assignments_per_input: 1 }
    }
}

/// The part of a matmul that one thread block computes.
#[derive(CubeType)]
pub struct BlockWork {
    /// The first weight tile of the block's expert, relative to the segment that the kernel was launched with.
    pub tile_offset: usize,
    /// Zero if the block's expert is in another group.
    pub k_tile_count: usize,
    pub first_input_row: usize,
    pub first_output_row: usize,
    /// The number of valid rows from the first input row on. It may exceed the number that the block computes.
    pub token_count: usize,
}

#[cube]
impl ExpertDispatch {
    /// In a dense matmul, each block along x takes `tokens_per_block` tokens. If `has_experts` is true, this reads the
    /// router's output, so it must be called after `wait_for_grid_dependency`.
    pub fn get_block_work(
        &self,
        k_tile_count: usize,
        token_count: usize,
        #[comptime] tokens_per_block: usize,
        #[comptime] has_experts: bool,
    ) -> BlockWork {
        if comptime!(has_experts) {
            let assignment = CUBE_POS_Z as usize;
            let tile_offset = self.tile_offsets[self.assignments[assignment].extract(0usize) as usize];
            let is_in_group = usize::cast_from(tile_offset != NOT_IN_GROUP);
            let first_input_row = assignment / self.assignments_per_input;
            BlockWork {
                tile_offset: is_in_group * tile_offset as usize,
                k_tile_count: is_in_group * k_tile_count,
                first_input_row,
                first_output_row: assignment,
                token_count: is_in_group,
            }
        } else {
            let first_token = CUBE_POS_X as usize * tokens_per_block;
            BlockWork {
                tile_offset: 0usize.runtime(),
                k_tile_count,
                first_input_row: first_token,
                first_output_row: first_token,
                token_count: token_count - first_token,
            }
        }
    }
}
