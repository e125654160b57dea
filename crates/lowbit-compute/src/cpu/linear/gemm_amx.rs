//! The AMX microkernel of the packed GEMM. It computes the same integer sums as the SIMD microkernel, so the results
//! are bitwise identical.

use bytemuck::must_cast;

use super::panel::Panel;
use super::quantize::GemmActivationBlock;
use super::task::{GemmOperands, RowSums};
use crate::cpu::simd::amx::{AccumulatorBlock, Amx, BLOCK_SIZE, TILE_ROW_BYTES, TileOperand};
use crate::cpu::simd::{CACHE_LINE_BYTES, LANES, Simd, kernel};

/// Multiplies a panel by whole groups of 32 activation rows, and returns the number of rows that it processed.
pub fn multiply_panel(
    amx: Amx,
    operands: GemmOperands<Panel>,
    activations: &[GemmActivationBlock],
    sums: &mut [RowSums],
) -> usize {
    let GemmOperands { weights: panel, strip_count, accumulate, next_weights } = operands;
    // An output block is 32 activation rows by half of the panel's 64 weight rows.
    let block_count = activations.len() / BLOCK_SIZE * 2;
    if block_count == 0 {
        return 0;
    }

    let simd = amx.simd;
    let mut tiles = amx.configure_tiles();
    let mut integer_sums = AccumulatorBlock::default();
    let rows_per_step = BLOCK_SIZE.div_ceil(strip_count);
    let prefetch_lines_per_step = (size_of::<Panel>() / CACHE_LINE_BYTES).div_ceil(block_count * strip_count);
    kernel!(simd, {
        // Software pipelining: the vector units dequantize the previous block while AMX multiplies the current one.
        for block in 0..=block_count {
            tiles.zero_accumulators();
            for step in 0..strip_count {
                if block < block_count {
                    let left = TileOperand {
                        data: &activations[block / 2 * BLOCK_SIZE..],
                        row_stride: size_of::<GemmActivationBlock>(),
                        tile_stride: LANES * size_of::<GemmActivationBlock>(),
                        step_stride: TILE_ROW_BYTES,
                    };
                    let right = TileOperand {
                        data: &panel.quads.as_flattened()[block % 2 * 2..],
                        row_stride: size_of::<RowSums>(),
                        tile_stride: TILE_ROW_BYTES,
                        step_stride: LANES * size_of::<RowSums>(),
                    };
                    tiles.accumulate_i8(&left, &right, step);
                    if let Some(next_panel) = next_weights {
                        simd.prefetch_chunk(next_panel, block * strip_count + step, prefetch_lines_per_step);
                    }
                }

                let Some(previous_block) = block.checked_sub(1) else { continue };
                let first_row = previous_block / 2 * BLOCK_SIZE;
                let first_tile = previous_block % 2 * 2;
                let activations = &activations[first_row..][..BLOCK_SIZE];
                let sums = &mut sums[first_row..][..BLOCK_SIZE];
                let weight_scales = [simd.load(&panel.scales[first_tile]), simd.load(&panel.scales[first_tile + 1])];
                for row in step * rows_per_step..BLOCK_SIZE.min((step + 1) * rows_per_step) {
                    for tile in 0..2 {
                        let correction = simd.splat_int(activations[row].zero_point_correction);
                        let dot = simd.add_int(simd.load_int(&integer_sums[row][tile]), correction);
                        let scale = simd.mul(weight_scales[tile], simd.splat(activations[row].scale));
                        let sum = &mut sums[row][first_tile + tile];
                        let previous = if accumulate { simd.load(sum) } else { simd.splat(0.0) };
                        *sum = must_cast(simd.mul_add(simd.int_to_f32(dot), scale, previous));
                    }
                }
            }
            tiles.store_accumulators(&mut integer_sums);
        }
    });
    block_count / 2 * BLOCK_SIZE
}
