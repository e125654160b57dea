//! Weight blocks that are packed once and then reused for thousands of activation rows, as int8 or as f32.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice};

use super::gemm;
use super::panel::{Panel, TransformedTile};
use super::quantize::{GEMM_BLOCK_STRIPS, GemmActivationBlock, quantize_for_gemm};
use super::task::{GemmOperands, MAX_TASK_TILES, RowSums};
use crate::cpu::isa::Isa;
use crate::cpu::layout::{ActivationStrip, DequantizedStrips, STRIP_COLUMNS};
use crate::cpu::matmul::{MAX_TILE_ROWS, Matmul};
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::{CACHE_LINE_BYTES, Simd};

/// A block of four weight tiles by [`PrepackedBlock::STRIP_COUNT`] strips, which fits in L1.
pub(in crate::cpu) trait PrepackedBlock: Zeroable + Copy + Send + Sync {
    /// The part of one activation row that multiplies the block.
    type Activations: Zeroable + Copy;
    const STRIP_COUNT: usize;

    /// Fills the block from `tiles` by `strips` of `projection`. `transformed` is scratch memory.
    fn pack_block<S: Simd>(
        &mut self,
        simd: S,
        projection: &PackedProjection,
        tiles: Range<usize>,
        strips: Range<usize>,
        transformed: &mut TransformedTile,
    );

    /// Converts up to [`PrepackedBlock::STRIP_COUNT`] `strips` of one row, and may overwrite them.
    fn pack_activations<S: Simd>(simd: S, strips: &mut [ActivationStrip], output: &mut Self::Activations);

    /// Multiplies a block by `activations`, which has one element per row of `sums`.
    fn multiply_block<S: Simd>(
        simd: S,
        isa: Isa,
        operands: GemmOperands<Self>,
        activations: &[Self::Activations],
        sums: &mut [RowSums],
    );
}

impl PrepackedBlock for Panel {
    type Activations = GemmActivationBlock;
    const STRIP_COUNT: usize = GEMM_BLOCK_STRIPS;

    fn pack_block<S: Simd>(
        &mut self,
        simd: S,
        projection: &PackedProjection,
        tiles: Range<usize>,
        strips: Range<usize>,
        transformed: &mut TransformedTile,
    ) {
        self.pack_weights(simd, projection, tiles, strips, transformed);
    }

    fn pack_activations<S: Simd>(simd: S, strips: &mut [ActivationStrip], output: &mut GemmActivationBlock) {
        quantize_for_gemm(simd, strips, output);
    }

    fn multiply_block<S: Simd>(
        simd: S,
        isa: Isa,
        operands: GemmOperands<Self>,
        activations: &[GemmActivationBlock],
        sums: &mut [RowSums],
    ) {
        gemm::multiply_panel(simd, isa, operands, activations, sums);
    }
}

/// Exactly dequantized weights.
pub type F32Panel = [DequantizedStrips; 2];

impl PrepackedBlock for F32Panel {
    type Activations = [ActivationStrip; 2];
    const STRIP_COUNT: usize = 2;

    fn pack_block<S: Simd>(
        &mut self,
        simd: S,
        projection: &PackedProjection,
        tiles: Range<usize>,
        strips: Range<usize>,
        _: &mut TransformedTile,
    ) {
        for (strip_index, output) in strips.zip(self) {
            projection.dequantize_strips(simd, tiles.clone(), strip_index, output);
        }
    }

    fn pack_activations<S: Simd>(_: S, strips: &mut [ActivationStrip], output: &mut Self::Activations) {
        output[..strips.len()].copy_from_slice(strips);
    }

    fn multiply_block<S: Simd>(
        simd: S,
        _: Isa,
        operands: GemmOperands<Self>,
        activations: &[Self::Activations],
        sums: &mut [RowSums],
    ) {
        let weights = operands.weights[..operands.strip_count].as_flattened().as_flattened();
        let row_stride = Self::STRIP_COUNT * STRIP_COLUMNS;
        let chunk_count = activations.len().div_ceil(MAX_TILE_ROWS);
        let prefetch_lines_per_chunk = (size_of::<Self>() / CACHE_LINE_BYTES).div_ceil(chunk_count);

        let chunks = activations.chunks(MAX_TILE_ROWS).zip(sums.chunks_mut(MAX_TILE_ROWS));
        for (chunk_index, (activations, sums)) in chunks.enumerate() {
            if let Some(next_weights) = operands.next_weights {
                simd.prefetch_chunk(next_weights, chunk_index, prefetch_lines_per_chunk);
            }
            let matmul = Matmul::new(activations.len(), cast_slice(activations), row_stride, weights, MAX_TASK_TILES);
            Matmul { accumulate: operands.accumulate, ..matmul }.compute_into(simd.to_base(), sums.as_flattened_mut());
        }
    }
}
