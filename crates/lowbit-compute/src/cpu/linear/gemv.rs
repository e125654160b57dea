//! The GEMV kernel for decode, which is memory-bound. Weights are unpacked in registers straight into int8 dot
//! products, and each block keeps its own scale. On instruction sets with a faster dot product for small weights, this
//! kernel also runs prefill for low-bit formats.

use bytemuck::must_cast;
use lowbit_formats::Format;

use super::group_product::{has_small_weights, unpack_strip};
use super::prefetch::PrefetchConfig;
use super::quantize::{GemvActivationBlock, GemvBlockSize};
use super::task::{MAX_TASK_TILES, MatmulTask, RowSums};
use crate::cpu::layout::{IntegerLayout, Strip, prefetch_strip, with_layout};
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::{F32x16, Simd, kernel};

/// The quantized activations of one row that multiply one strip: four groups of 16 columns.
pub type GemvActivationStrip = [GemvActivationBlock; 4];

/// Returns the distance in strips between activation rows. It is odd, so that rows map to different cache sets.
pub fn compute_row_stride(strip_count: usize) -> usize {
    strip_count | 1
}

/// An upper bound on [`get_rows_per_pass`].
const MAX_ROWS_PER_PASS: usize = 16;

/// Returns the number of activation rows that share one unpacking of the weights. With single-instruction dot products,
/// more rows would stall on activations that were evicted from L1.
const fn get_rows_per_pass<S: Simd>() -> usize {
    if S::HAS_SMALL_DOT { MAX_ROWS_PER_PASS } else { 8 }
}

/// Returns whether this kernel outperforms the packed GEMM, whose weights use the full int8 range, in prefill.
pub fn is_faster_for_prefill<S: Simd>(_: S, format: Format) -> bool {
    S::HAS_SMALL_DOT && with_layout!(integer format, |L| has_small_weights::<L>())
}

/// Returns the size of the activation blocks that this kernel multiplies `format` by.
pub fn get_block_size(format: Format) -> GemvBlockSize {
    match with_layout!(integer format, |L| L::HAS_PAIRED_GROUPS) {
        true => GemvBlockSize::Pair,
        false => GemvBlockSize::Group,
    }
}

/// Sets `sums` to the product of the task's weight tiles and `activations`, which has shape `[rows, row stride]`.
pub fn compute_task<S: Simd, L: IntegerLayout>(
    simd: S,
    projection: &PackedProjection,
    task: &MatmulTask,
    activations: &[GemvActivationStrip],
    prefetch: PrefetchConfig,
    sums: &mut [RowSums],
) {
    let tile_count = task.tiles.len();
    let strip_count = projection.strip_count();
    let superblock_count = strip_count.div_ceil(L::STRIP_COUNT);
    let weights = projection.get_tile_data::<L>(task.tiles.clone());
    let output_scale = L::UNIT_SCALE * projection.info.tensor_scale;

    // Multiple streams alternate after every superblock. A single stream reads a whole tile as one chunk.
    let stream_count = prefetch.stream_count.min(tile_count);
    let superblocks_per_chunk = if stream_count == 1 { superblock_count } else { 1 };

    let row_stride = compute_row_stride(strip_count);
    let rows_per_pass = get_rows_per_pass::<S>();
    let passes = activations.chunks(rows_per_pass * row_stride).zip(sums.chunks_mut(rows_per_pass));
    kernel!(simd, {
        let tile_bytes = superblock_count * L::SUPERBLOCK_BYTES;
        let mut carries = [simd.splat_int(0); MAX_ROWS_PER_PASS];
        for (activations, sums) in passes {
            sums.fill([F32x16::default(); MAX_TASK_TILES]);
            for first_tile in (0..tile_count).step_by(stream_count) {
                for superblock in (0..superblock_count).step_by(superblocks_per_chunk) {
                    // A prefetch past the end of a tile skips the other streams' tiles, to this stream's next tile.
                    let is_past_tile = superblock * L::SUPERBLOCK_BYTES + prefetch.distance >= tile_bytes;
                    let prefetch_distance =
                        prefetch.distance + if is_past_tile { (stream_count - 1) * tile_bytes } else { 0 };

                    for tile in first_tile..tile_count.min(first_tile + stream_count).min(MAX_TASK_TILES) {
                        let offset = (tile * superblock_count + superblock) * L::SUPERBLOCK_BYTES;
                        let first_strip = superblock * L::STRIP_COUNT;
                        let chunk = WeightChunk {
                            superblocks: &weights[offset..][..superblocks_per_chunk * L::SUPERBLOCK_BYTES],
                            strip_count: (superblocks_per_chunk * L::STRIP_COUNT).min(strip_count - first_strip),
                            prefetch_distance,
                        };
                        let activations = &activations[first_strip..];
                        match sums {
                            [row_sums] => chunk.accumulate_row::<S, L>(simd, activations, &mut row_sums[tile]),
                            _ => chunk.accumulate_rows::<S, L>(simd, activations, row_stride, tile, sums, &mut carries),
                        }
                    }
                }
            }
            for sum in sums.as_flattened_mut() {
                *sum = must_cast(simd.mul(simd.load(sum), simd.splat(output_scale)));
            }
        }
    });
}

/// Consecutive superblocks of one tile.
#[derive(Clone, Copy)]
struct WeightChunk<'a> {
    superblocks: &'a [u8],
    /// Excludes any strips of padding in the last superblock.
    strip_count: usize,
    prefetch_distance: usize,
}

impl WeightChunk<'_> {
    /// Adds the product with one activation row to `sum`, which is kept in a register throughout.
    #[inline(always)]
    fn accumulate_row<S: Simd, L: IntegerLayout>(self, simd: S, activations: &[GemvActivationStrip], sum: &mut F32x16) {
        let activations = activations[..self.strip_count].chunks(L::STRIP_COUNT);
        let mut accumulator = simd.load(sum);
        let mut carry = simd.splat_int(0);
        for (superblock, activations) in self.superblocks.chunks_exact(L::SUPERBLOCK_BYTES).zip(activations) {
            // The trip count must be constant. Otherwise the compiler unpacks a whole strip to the stack before use.
            for index in 0..L::STRIP_COUNT {
                let Some(activations) = activations.get(index) else { break };
                let strip = Strip { superblock, index };
                unpack_strip::<S, L>(
                    simd,
                    strip,
                    #[inline(always)]
                    |group| {
                        prefetch_strip::<S, L, 4>(simd, strip, self.prefetch_distance, group.index);
                        group.accumulate::<L>(simd, &activations[group.index], &mut carry, &mut accumulator);
                    },
                );
            }
        }
        *sum = must_cast(accumulator);
    }

    /// Adds the products with several activation rows, which are `row_stride` strips apart, to `sums[row][tile]`. The
    /// order of summation is that of [`WeightChunk::accumulate_row`].
    #[inline(always)]
    fn accumulate_rows<S: Simd, L: IntegerLayout>(
        self,
        simd: S,
        activations: &[GemvActivationStrip],
        row_stride: usize,
        tile: usize,
        sums: &mut [RowSums],
        carries: &mut [S::Int; MAX_ROWS_PER_PASS],
    ) {
        for strip_index in 0..self.strip_count {
            let strip = L::get_strip(self.superblocks, strip_index);
            unpack_strip::<S, L>(
                simd,
                strip,
                #[inline(always)]
                |group| {
                    prefetch_strip::<S, L, 4>(simd, strip, self.prefetch_distance, group.index);
                    for (row, (row_sums, carry)) in sums.iter_mut().zip(&mut *carries).enumerate() {
                        let block = &activations[row * row_stride + strip_index][group.index];
                        let mut sum = simd.load(&row_sums[tile]);
                        group.accumulate::<L>(simd, block, carry, &mut sum);
                        row_sums[tile] = must_cast(sum);
                    }
                },
            );
        }
    }
}
