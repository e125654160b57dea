//! The lookup-table (LUT) kernel for 1-bit weights, which exceeds the int8 roofline by replacing multiplications with
//! table lookups.
//!
//! A nibble of sign bits covers four columns, so its dot product with an activation row has 16 possible values. These
//! form an int8 table, and one byte permute looks up 64 nibbles in four tables. A dot product then sums each weight
//! row's four results, each times its table's own multiplier, so an outlier does not reduce the other tables'
//! precision.

use bytemuck::{Zeroable, cast_slice_mut, must_cast};
use lowbit_formats::Format;
use lowbit_formats::format::grid::BlockQuantType;

use super::prefetch::PrefetchConfig;
use super::quantize::MIN_ABSMAX;
use super::task::{MAX_TASK_TILES, MatmulTask, RowSums};
use crate::cpu::layout::block_quant::BlockQuant;
use crate::cpu::layout::{ActivationStrip, Layout};
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::math::{self, ROUNDING_MAGIC};
use crate::cpu::simd::{F32x16, LANES, Simd, kernel, unroll, unroll_array};

type Q1Layout = BlockQuant<{ BlockQuantType::Q1_0 as usize }>;
/// One block of 128 columns of a weight tile.
type WeightBlock = [u8; Q1Layout::SUPERBLOCK_BYTES];

/// Number of strips in a block.
pub const BLOCK_STRIPS: usize = Q1Layout::STRIP_COUNT;
/// Maximum number of activation rows in a task. The tables are large, and should stay in L2 from one task to the next.
pub const MAX_TASK_ROWS: usize = 4 * ROWS_PER_PASS;
/// Number of activation rows that share one extraction of the table indices.
const ROWS_PER_PASS: usize = 4;
/// Number of blocks whose tables stay in L1 while the weights stream through it.
const L1_BLOCK_COUNT: usize = 32;
/// Number of byte permutes per block: the low and then the high nibbles of each vector of codes.
const LOOKUPS_PER_BLOCK: usize = 4 * BLOCK_STRIPS;
/// A weight block is prefetched in five chunks: one per vector of codes, and one when its scale is applied.
const PREFETCH_CHUNK_BYTES: usize = Q1Layout::SUPERBLOCK_BYTES / 5;

/// `NIBBLE_SIGNS[bit][nibble]` is the weight, 1 or -1, that bit `bit` of `nibble` encodes.
const NIBBLE_SIGNS: [[f32; LANES]; 4] = {
    let mut signs = [[0.0; LANES]; 4];
    let mut index = 0;
    while index < 4 * LANES {
        let bit = index / LANES;
        let nibble = index % LANES;
        signs[bit][nibble] = Q1Layout::SPEC.get_level((nibble >> bit) % 2) as f32;
        index += 1;
    }
    signs
};

/// The lookup tables for one block of one activation row.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct LutBlock {
    /// Four 16-byte tables per lookup. The entries include [`Simd::ZERO_POINT`].
    tables: [F32x16; LOOKUPS_PER_BLOCK],
    /// One int8 multiplier per table.
    multipliers: [i32; LOOKUPS_PER_BLOCK],
    scale: f32,
    /// Added to the integer sum to cancel the zero point of the entries.
    zero_point_correction: i32,
}

pub fn supports_format<S: Simd>(_: S, format: Format) -> bool {
    S::HAS_LOOKUP_64 && format == Q1Layout::FORMAT
}

/// Builds the tables of one activation row from `strips`, which is padded to whole blocks.
pub fn build_tables<S: Simd>(simd: S, strips: &[ActivationStrip], output: &mut [LutBlock]) {
    kernel!(simd, {
        for (strips, block) in strips.as_chunks::<BLOCK_STRIPS>().0.iter().zip(output) {
            // Each half of a strip has eight tables. Table `i` covers its columns `i`, `i + 8`, `i + 16` and `i + 24`.
            // values: [half strip, bit, table]
            let values: &[[[f32; 8]; 4]; 2 * BLOCK_STRIPS] = bytemuck::must_cast_ref(strips);

            // The largest entry of a table is the sum of its four activations' magnitudes.
            let table_bounds = unroll_array!(2, |strip| {
                let magnitudes =
                    unroll_array!(4, |i| math::max_abs(simd, simd.splat(0.0), simd.load(&strips[strip][i])));
                let half_bounds = unroll_array!(2, |half| {
                    let sums = simd.add(magnitudes[2 * half], magnitudes[2 * half + 1]);
                    must_cast::<_, [[f32; 8]; 2]>(simd.add(sums, simd.swap_lanes(sums, 8)))[0]
                });
                simd.load(&half_bounds)
            });
            let absmax = math::max_abs(simd, simd.splat(MIN_ABSMAX), table_bounds[0]);
            let absmax = math::reduce_max_abs(simd, math::max_abs(simd, absmax, table_bounds[1]));
            let scale = simd.mul(absmax, simd.splat(1.0 / (126.0 * 127.0)));
            let bound_to_multiplier = simd.div(simd.splat(126.0), absmax);

            // Each multiplier is rounded up, so that the entries of its table fit an int8.
            let rounded = unroll_array!(2, |i| {
                let multipliers = simd.mul_add(table_bounds[i], bound_to_multiplier, simd.splat(0.75));
                simd.add(multipliers, simd.splat(ROUNDING_MAGIC))
            });
            let int8_multipliers: [i32; LOOKUPS_PER_BLOCK] =
                must_cast(unroll_array!(2, |i| simd.truncate_to_u8(must_cast(rounded[i]))));
            let multipliers = unroll_array!(2, |i| simd.sub(rounded[i], simd.splat(ROUNDING_MAGIC)));
            let inverse_scales: [[f32; 4]; LOOKUPS_PER_BLOCK] =
                must_cast(unroll_array!(2, |i| simd.div(simd.splat(1.0), simd.mul(multipliers[i], scale))));
            let multiplier_sum = math::sum_lanes(simd, simd.add(multipliers[0], multipliers[1]));
            block.scale = math::get_first_lane(simd, scale);
            block.zero_point_correction = (multiplier_sum * -f32::from(S::ZERO_POINT)) as i32;

            for lookup in 0..LOOKUPS_PER_BLOCK {
                let half_strip = lookup / 4 * 2 + lookup % 2;
                let quad = lookup / 2 % 2;
                block.multipliers[lookup] = int8_multipliers[2 * half_strip + quad];
                let tables = cast_slice_mut(&mut block.tables[lookup].0);
                unroll!(4, |byte| {
                    let table = 4 * quad + byte;
                    let mut entries = simd.mul(simd.load(&NIBBLE_SIGNS[0]), simd.splat(values[half_strip][0][table]));
                    for bit in 1..4 {
                        let value = simd.splat(values[half_strip][bit][table]);
                        entries = simd.mul_add(simd.load(&NIBBLE_SIGNS[bit]), value, entries);
                    }
                    let inverse_scale = simd.splat(inverse_scales[2 * half_strip + quad][byte]);
                    let magic = simd.splat(ROUNDING_MAGIC + f32::from(S::ZERO_POINT));
                    tables[byte] = simd.truncate_to_u8(must_cast(simd.mul_add(entries, inverse_scale, magic)));
                });
            }
        }
    });
}

/// Sets `sums` to the product of the task's weight tiles and the activations in `luts`, of shape `[rows, blocks]`.
pub fn compute_task<S: Simd>(
    simd: S,
    projection: &PackedProjection,
    task: &MatmulTask,
    luts: &[LutBlock],
    prefetch: PrefetchConfig,
    sums: &mut [RowSums],
) {
    let block_count = projection.strip_count().div_ceil(BLOCK_STRIPS);
    // A task with fewer than four tiles repeats its last tile.
    let tiles = unroll_array!(4, |tile_slot| {
        let tile = (task.tiles.start + tile_slot).min(task.tiles.end - 1);
        projection.get_tile_data::<Q1Layout>(tile..tile + 1).as_chunks().0
    });

    sums.fill(RowSums::default());
    if task.rows.len() == 1 && prefetch.stream_count == 1 {
        for (first_block, luts) in (0..).step_by(L1_BLOCK_COUNT).zip(luts.chunks(L1_BLOCK_COUNT)) {
            for (tile_slot, tile) in tiles[..task.tiles.len()].iter().enumerate() {
                accumulate_blocks::<S, 1, 1>(simd, [&tile[first_block..]], prefetch.distance, luts, tile_slot, sums);
            }
        }
    } else {
        for (luts, sums) in luts.chunks(ROWS_PER_PASS * block_count).zip(sums.chunks_mut(ROWS_PER_PASS)) {
            match sums.len() {
                1 => accumulate_blocks::<S, MAX_TASK_TILES, 1>(simd, tiles, prefetch.distance, luts, 0, sums),
                2 => accumulate_blocks::<S, MAX_TASK_TILES, 2>(simd, tiles, prefetch.distance, luts, 0, sums),
                3 => accumulate_blocks::<S, MAX_TASK_TILES, 3>(simd, tiles, prefetch.distance, luts, 0, sums),
                _ => accumulate_blocks::<S, MAX_TASK_TILES, ROWS_PER_PASS>(simd, tiles, 0, luts, 0, sums),
            }
        }
    }

    kernel!(simd, {
        for sum in sums.as_flattened_mut() {
            *sum = must_cast(simd.mul(simd.load(sum), simd.splat(projection.info.tensor_scale)));
        }
    });
}

/// Adds the products of `tiles` with `luts`, of shape `[ROWS, blocks]`, to `sums[row][first_tile_slot..]`.
fn accumulate_blocks<S: Simd, const TILES: usize, const ROWS: usize>(
    simd: S,
    tiles: [&[WeightBlock]; TILES],
    prefetch_distance: usize,
    luts: &[LutBlock],
    first_tile_slot: usize,
    sums: &mut [RowSums],
) {
    kernel!(simd, {
        // Byte `i` of a lane indexes table `i`, which starts at byte `16 * i`.
        let table_offsets = simd.splat_int(0x3020_1000);
        let block_count = luts.len() / ROWS;
        let tiles = tiles.map(|tile| &tile[..block_count]);
        let mut row_luts = [luts; ROWS];
        let mut accumulators = [[simd.splat(0.0); TILES]; ROWS];
        unroll!(ROWS, |row| {
            row_luts[row] = &luts[row * block_count..][..block_count];
            unroll!(TILES, |tile| accumulators[row][tile] = simd.load(&sums[row][first_tile_slot + tile]));
        });

        for block in 0..block_count {
            let mut integer_sums = [[table_offsets; TILES]; ROWS];
            let mut indices = [table_offsets; TILES];
            unroll!(ROWS, |row| integer_sums[row] =
                [simd.splat_int(row_luts[row][block].zero_point_correction); TILES]);

            for vector in 0..LOOKUPS_PER_BLOCK / 2 {
                if ROWS < ROWS_PER_PASS {
                    let offset = prefetch_distance + PREFETCH_CHUNK_BYTES * vector;
                    unroll!(TILES, |tile| simd.prefetch(tiles[tile][block].as_ptr().wrapping_add(offset)));
                }
                unroll!(2, |nibble| {
                    unroll!(TILES, |tile| {
                        let codes = Q1Layout::load_codes(simd, Q1Layout::get_strip(&tiles[tile][block], 0), vector);
                        indices[tile] =
                            simd.select(0x0F0F_0F0F, simd.shift_right(codes, 4 * nibble as u32), table_offsets);
                    });
                    unroll!(ROWS, |row| {
                        let lut = &row_luts[row][block];
                        let lookup = 2 * vector + nibble;
                        unroll!(TILES, |tile| {
                            let entries = simd.lookup_64(simd.load_int(&lut.tables[lookup]), indices[tile]);
                            integer_sums[row][tile] =
                                simd.dot_i8(integer_sums[row][tile], entries, lut.multipliers[lookup]);
                        });
                    });
                });
            }

            unroll!(TILES, |tile| {
                if ROWS < ROWS_PER_PASS {
                    simd.prefetch(
                        tiles[tile][block].as_ptr().wrapping_add(prefetch_distance + PREFETCH_CHUNK_BYTES * 4),
                    );
                }
                let weight_scale = Q1Layout::load_scaling(simd, Q1Layout::get_strip(&tiles[tile][block], 0), 0).scale;
                unroll!(ROWS, |row| {
                    let scale = simd.mul(weight_scale, simd.splat(row_luts[row][block].scale));
                    let dot = simd.int_to_f32(integer_sums[row][tile]);
                    accumulators[row][tile] = simd.mul_add(dot, scale, accumulators[row][tile]);
                });
            });
        }

        unroll!(ROWS, |row| {
            unroll!(TILES, |tile| sums[row][first_tile_slot + tile] = must_cast(accumulators[row][tile]));
        });
    });
}
