//! The f32 kernel for a few activation rows and float weights, which is memory-bound. Weights are widened in registers.
//!
//! Each sum adds its columns in order, as in [`super::gemm_f32`], so both kernels give the same bits and the row count
//! may select between them.

use bytemuck::{must_cast, must_cast_ref};

use super::inputs::PreparedInputs;
use super::prefetch::PrefetchConfig;
use super::task::{MAX_TASK_TILES, MatmulTask, RowSums};
use crate::cpu::layout::{ActivationStrip, Layout, STRIP_COLUMNS, Strip, prefetch_strip};
use crate::cpu::matmul::with_row_count;
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::{F32x16, Simd, kernel, unroll};

/// The maximum number of activation rows, whose sums all stay in registers.
const MAX_ROWS: usize = 4;

/// Returns whether this kernel can run `task`.
pub fn supports_task(projection: &PackedProjection, task: &MatmulTask) -> bool {
    projection.info.format.is_float() && projection.input_scale.is_none() && task.rows.len() <= MAX_ROWS
}

/// Sets `sums` to the product of the task's weight tiles and activation rows.
pub fn compute_task<S: Simd, L: Layout>(
    simd: S,
    projection: &PackedProjection,
    task: &MatmulTask,
    inputs: &PreparedInputs,
    prefetch: PrefetchConfig,
    sums: &mut [RowSums],
) {
    let tile_count = task.tiles.len();
    let strip_count = projection.strip_count();
    let weights = projection.get_tile_data::<L>(task.tiles.clone());
    sums.fill([F32x16::default(); MAX_TASK_TILES]);

    with_row_count!(sums.len(), MAX_ROWS, |ROWS| kernel!(simd, {
        for first_tile in (0..tile_count).step_by(prefetch.stream_count) {
            for strip_index in 0..strip_count {
                let activations = inputs.get_f32_strips(strip_index, &task.rows);
                for tile in first_tile..tile_count.min(first_tile + prefetch.stream_count) {
                    let strip = L::get_strip(weights, tile * strip_count + strip_index);
                    accumulate_strip::<S, L, ROWS>(simd, strip, prefetch.distance, activations, tile, sums);
                }
            }
        }
    }));
}

/// Adds the products of `strip` and `ROWS` rows of `activations` to `sums[row][tile]`.
#[inline(always)]
fn accumulate_strip<S: Simd, L: Layout, const ROWS: usize>(
    simd: S,
    strip: Strip,
    prefetch_distance: usize,
    activations: &[ActivationStrip],
    tile: usize,
    sums: &mut [RowSums],
) {
    let activations = &activations[..ROWS];
    let mut accumulators = [simd.splat(0.0); ROWS];
    unroll!(ROWS, |row| accumulators[row] = simd.load(&sums[row][tile]));

    // Float formats have no tensor scale.
    L::dequantize(
        simd,
        strip,
        1.0,
        #[inline(always)]
        |group, weights| {
            prefetch_strip::<S, L, 8>(simd, strip, prefetch_distance, group);
            unroll!(8, |column| unroll!(ROWS, |row| {
                let values: &[f32; STRIP_COLUMNS] = must_cast_ref(&activations[row]);
                accumulators[row] =
                    simd.mul_add(weights[column], simd.splat(values[8 * group + column]), accumulators[row]);
            }));
        },
    );
    unroll!(ROWS, |row| sums[row][tile] = must_cast(accumulators[row]));
}
