//! Packs weights into int8 panels for the [packed GEMM](super::gemm).
//!
//! A panel has 64 rows and 512 columns. Its weights get the same Hadamard transform as the activations, and are then
//! requantized to int8 with one scale per row.

use std::ops::Range;

use bytemuck::{Zeroable, must_cast};

use super::hadamard::{self, Q15_ONE, TransformedStrip};
use super::quantize::{GEMM_BLOCK_STRIPS, MIN_ABSMAX};
use super::task::MAX_TASK_TILES;
use crate::cpu::layout::{IntegerLayout, Layout, STRIP_COLUMNS, Scaling, with_layout};
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::math::{self, ROUNDING_MAGIC};
use crate::cpu::simd::{F32x16, Simd, kernel};

/// Number of quads along the reduction dimension of a panel.
pub const PANEL_QUADS: usize = GEMM_BLOCK_STRIPS * STRIP_COLUMNS / 4;

#[derive(Clone, Copy, Zeroable)]
pub struct Panel {
    /// Shape `[quad, tile]`. The weights include [`Simd::ZERO_POINT`], as [`Simd::dot_i8`] requires.
    pub(super) quads: [[F32x16; MAX_TASK_TILES]; PANEL_QUADS],
    /// One scale per row.
    pub(super) scales: [F32x16; MAX_TASK_TILES],
}

/// Temporary storage for the transformed i16 weights of one tile of a panel.
pub type TransformedTile = [TransformedStrip; GEMM_BLOCK_STRIPS];

impl Panel {
    /// Packs up to [`MAX_TASK_TILES`] `tiles` by up to [`GEMM_BLOCK_STRIPS`] `strips` of `projection`.
    #[inline(never)]
    pub(super) fn pack_weights<S: Simd>(
        &mut self,
        simd: S,
        projection: &PackedProjection,
        tiles: Range<usize>,
        strips: Range<usize>,
        transformed: &mut TransformedTile,
    ) {
        let transformed = &mut transformed[..strips.len()];
        for (tile_slot, tile) in tiles.clone().enumerate() {
            with_layout!(integer projection.info.format, |L| {
                // Prefetch the next panel. The last panel of these tiles is followed by the first of the next tiles.
                let prefetch_distance = if strips.end == projection.strip_count() {
                    projection.get_tile_data::<L>(tiles.clone()).len() - strips.start * L::STRIP_BYTES
                } else {
                    strips.len() * L::STRIP_BYTES
                };
                let superblocks = &projection.get_tile_data::<L>(tile..tile + 1)[strips.start * L::STRIP_BYTES..];
                let tensor_scale = projection.info.tensor_scale;
                self.pack_tile::<S, L>(simd, tile_slot, superblocks, transformed, tensor_scale, prefetch_distance);
            });
        }
    }

    /// Packs the first `transformed.len()` strips of `superblocks` into tile `tile_slot`.
    #[inline(never)]
    fn pack_tile<S: Simd, L: IntegerLayout>(
        &mut self,
        simd: S,
        tile_slot: usize,
        superblocks: &[u8],
        transformed: &mut [TransformedStrip],
        tensor_scale: f32,
        prefetch_distance: usize,
    ) {
        kernel!(simd, {
            // Find a per-row bound such that no weight exceeds `max_scale * L::MAX_ABS` in magnitude.
            let mut max_scale = simd.splat(MIN_ABSMAX);
            for strip_index in 0..transformed.len() {
                L::unpack_integers(
                    simd,
                    L::get_strip(superblocks, strip_index),
                    0,
                    #[inline(always)]
                    |_, Scaling { mut scale, offset }, _| {
                        if let Some(offset) = offset {
                            let abs_scale = math::max_abs(simd, simd.splat(0.0), scale);
                            let abs_offset = math::max_abs(simd, simd.splat(0.0), offset);
                            scale = simd.mul_add(abs_offset, simd.splat(f32::from(L::MAX_ABS).recip()), abs_scale);
                        }
                        max_scale = math::max_abs(simd, max_scale, scale);
                    },
                );
            }

            // Transform to i16. `absmax` starts at 128, so that the Q15 factor `127 / absmax` is below 1.
            let scale_to_q15 = simd.div(simd.splat(Q15_ONE - 1.0), max_scale);
            let mut absmax = simd.splat_int(128);
            for (strip_index, output) in transformed.iter_mut().enumerate() {
                let strip = L::get_strip(superblocks, strip_index);
                hadamard::transform_weights::<S, L>(simd, strip, prefetch_distance, scale_to_q15, output, &mut absmax);
            }
            let absmax = simd.max_int(simd.and(absmax, simd.splat_int(0xFFFF)), simd.shift_right(absmax, 16));

            // Requantize to int8, with the Q15 factor rounded down.
            let exact_factor = simd.div(simd.splat(127.0 * Q15_ONE), simd.int_to_f32(absmax));
            let rounded_factor = simd.add(simd.sub(exact_factor, simd.splat(0.5)), simd.splat(ROUNDING_MAGIC));
            let q15_factor = hadamard::duplicate_low_i16(simd, rounded_factor);
            let zero_point = simd.splat_int(must_cast([S::ZERO_POINT; 4]));
            for ([even, odd], quad) in transformed.as_flattened().iter().zip(&mut self.quads) {
                let even = simd.mul_q15(simd.load_int(even), q15_factor);
                let odd = simd.mul_q15(simd.load_int(odd), q15_factor);
                let bytes = simd.select(0x00FF_00FF, even, simd.shift_left(odd, 8));
                quad[tile_slot] = must_cast(simd.xor(bytes, zero_point));
            }

            // The row's scale inverts every factor applied above, and the gain of the two Hadamard transforms.
            let gain = f32::from(hadamard::get_weight_gain::<L>()) * hadamard::TRANSFORM_SIZE as f32;
            let applied_factor = simd.mul(
                simd.div(scale_to_q15, simd.splat(Q15_ONE)),
                simd.div(simd.sub(rounded_factor, simd.splat(ROUNDING_MAGIC)), simd.splat(Q15_ONE)),
            );
            self.scales[tile_slot] =
                must_cast(simd.div(simd.splat(L::UNIT_SCALE * tensor_scale / gain), applied_factor));
        });
    }
}
