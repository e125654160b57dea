//! The packed int8 GEMM kernel for prefill, which is compute-bound.
//!
//! Applying a block scale every 16 weights would halve the throughput. Instead, weights are repacked once into a
//! [`Panel`] with one scale per row, which stays in L1 while all activation rows are multiplied by it.

use bytemuck::must_cast;

use super::inputs::PreparedInputs;
use super::panel::{PANEL_QUADS, Panel, TransformedTile};
use super::quantize::{GEMM_BLOCK_STRIPS, GemmActivationBlock};
use super::task::{GemmOperands, MAX_TASK_TILES, MatmulTask, RowSums};
use crate::cpu::buffer::grow_scratch;
use crate::cpu::isa::Isa;
use crate::cpu::layout::STRIP_COLUMNS;
use crate::cpu::matmul::{get_tile_width, with_row_count};
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::{Simd, kernel, unroll};

/// Number of bytes of activations, and of sums, that are prefetched per quad.
const PREFETCH_BYTES_PER_QUAD: usize = 32;

/// Per-thread scratch memory. Each vector holds one element, allocated on first use.
#[derive(Default)]
pub struct Scratch {
    panel: Vec<Panel>,
    transformed: Vec<TransformedTile>,
}

impl Scratch {
    pub fn get_transform_buffer(&mut self) -> &mut TransformedTile {
        &mut grow_scratch(&mut self.transformed, 1)[0]
    }
}

/// Sets `sums` to the product of the task's weight tiles and activation rows.
pub fn compute_task<S: Simd>(
    simd: S,
    isa: Isa,
    projection: &PackedProjection,
    task: &MatmulTask,
    inputs: &PreparedInputs,
    scratch: &mut Scratch,
    sums: &mut [RowSums],
) {
    let panel = &mut grow_scratch(&mut scratch.panel, 1)[0];
    let transformed = &mut grow_scratch(&mut scratch.transformed, 1)[0];
    for (block_index, first_strip) in (0..projection.strip_count()).step_by(GEMM_BLOCK_STRIPS).enumerate() {
        let strip_count = GEMM_BLOCK_STRIPS.min(projection.strip_count() - first_strip);
        panel.pack_weights(simd, projection, task.tiles.clone(), first_strip..first_strip + strip_count, transformed);
        let operands = GemmOperands { weights: &*panel, strip_count, accumulate: block_index > 0, next_weights: None };
        multiply_panel(simd, isa, operands, inputs.get_gemm_blocks(block_index, &task.rows), sums);
    }
}

/// Multiplies a panel by one block of each activation row. Only AMX prefetches the next panel, because it would
/// otherwise stall on it.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn multiply_panel<S: Simd>(
    simd: S,
    isa: Isa,
    operands: GemmOperands<Panel>,
    activations: &[GemmActivationBlock],
    sums: &mut [RowSums],
) {
    #[cfg(target_arch = "x86_64")]
    let first_row = isa.detect_amx().map_or(0, |amx| super::gemm_amx::multiply_panel(amx, operands, activations, sums));
    #[cfg(not(target_arch = "x86_64"))]
    let first_row = 0;
    let activations = &activations[first_row..];
    let sums = &mut sums[first_row..];

    let GemmOperands { weights: panel, accumulate, .. } = operands;
    let quad_count = operands.strip_count * STRIP_COLUMNS / 4;
    kernel!(simd, {
        for (activations, sums) in activations.chunks(S::GEMM_TILE_ROWS).zip(sums.chunks_mut(S::GEMM_TILE_ROWS)) {
            with_row_count!(activations.len(), S::GEMM_TILE_ROWS, |ROWS| {
                multiply_rows::<S, ROWS>(simd, panel, quad_count, activations, accumulate, sums)
            });
        }
    });
}

/// The microkernel: multiplies the first `quad_count` quads of `panel` by `ROWS` activation rows.
#[inline(always)]
fn multiply_rows<S: Simd, const ROWS: usize>(
    simd: S,
    panel: &Panel,
    quad_count: usize,
    activations: &[GemmActivationBlock],
    accumulate: bool,
    sums: &mut [RowSums],
) {
    let activations = &activations[..ROWS];
    let sums = &mut sums[..ROWS];
    let width = const { get_tile_width::<S>(ROWS) };
    for pass in 0..MAX_TASK_TILES / width {
        let mut integer_sums = [[simd.splat_int(0); 4]; ROWS];
        unroll!(ROWS, |row| integer_sums[row] = [simd.splat_int(activations[row].zero_point_correction); 4]);

        for (quad, weights) in panel.quads[..quad_count.min(PANEL_QUADS)].iter().enumerate() {
            if pass == 0 {
                // Prefetch the activations of the next rows, and the sums of these rows.
                let offset = quad * PREFETCH_BYTES_PER_QUAD;
                simd.prefetch(activations.as_ptr_range().end.cast::<u8>().wrapping_add(offset));
                simd.prefetch(sums.as_ptr().cast::<u8>().wrapping_add(offset));
            }
            let weights = &weights[pass * width..][..width];
            unroll!(ROWS, |row| {
                let input = activations[row].quads.as_flattened()[quad];
                for tile in 0..width {
                    integer_sums[row][tile] =
                        simd.dot_i8(integer_sums[row][tile], simd.load_int(&weights[tile]), input);
                }
            });
        }

        unroll!(ROWS, |row| {
            for tile in 0..width {
                let scale = simd.mul(simd.load(&panel.scales[pass * width + tile]), simd.splat(activations[row].scale));
                let sum = &mut sums[row][pass * width + tile];
                let previous = if accumulate { simd.load(sum) } else { simd.splat(0.0) };
                *sum = must_cast(simd.mul_add(simd.int_to_f32(integer_sums[row][tile]), scale, previous));
            }
        });
    }
}
