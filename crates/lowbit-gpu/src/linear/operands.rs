//! The operands that every matmul kernel takes.

use std::ops::Range;

use super::epilogue::{EpilogueArgs, EpilogueKind, MatmulOutput};
use crate::Gpu;
use crate::driver::DeviceMemory;
use crate::weights::Segment;

/// The split-K factor of the GEMV kernels: warp `w` of a block accumulates K tiles `w`, `w + SPLIT_K` and so on. It is
/// a constant, so that the result for a row does not depend on the size of its matrix.
pub const SPLIT_K: usize = 8;

#[derive(Clone, Copy)]
pub struct MatmulOperands<'a> {
    pub segment: &'a Segment,
    /// Packed in the [`ActivationLayout`](super::activations::ActivationLayout) that the kernel reads.
    pub activations: &'a DeviceMemory,
    pub epilogue: EpilogueArgs<'a>,
    pub epilogue_kind: EpilogueKind,
}

impl<'a> MatmulOperands<'a> {
    /// The results go to `output_rows` of `output`, in the columns that correspond to the rows of `segment`.
    pub fn new(
        gpu: &'a Gpu,
        segment: &'a Segment,
        activations: &'a DeviceMemory,
        output: &MatmulOutput<'a>,
        output_rows: Range<usize>,
    ) -> Self {
        let row_stride = output.buffer.row_stride();
        let epilogue = EpilogueArgs {
            output: output.buffer.get_memory(gpu),
            output_offset: output_rows.start * row_stride + segment.first_row,
            output_stride: row_stride,
            token_count: output_rows.len(),
            weight_row_count: segment.row_count,
            pair_count: segment.pair_count(),
            scale_bias: &segment.storage.scale_bias,
            first_tile: segment.first_tile,
            output_scale: output.scale,
        };
        Self { segment, activations, epilogue, epilogue_kind: output.epilogue_kind }
    }
}
