//! Packs the activations of a matmul: applies RMSNorm, zero-pads each row to whole K tiles, and writes the layout that
//! the matmul kernel reads.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use cubecl::prelude::*;
use lowbit_compute::RmsNorm;
use lowbit_formats::Result;
use lowbit_formats::format::nvfp4;

use crate::Gpu;
use crate::buffer::{Buffer, ScratchBuffer, get_optional_memory};
use crate::driver::DeviceMemory;
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, MAX_GRID_DIM, kernel_params};
use crate::math::{F32x2, U32x4, block_reduce_sum, compute_inverse_rms};
use crate::ptx::{self, wait_for_grid_dependency};
use crate::weights::layout::{STRIP_COLUMNS, TILE_K};

/// The N dimension of `mma.m16n8k16`: the tokens in one MMA. A **token group** is that many consecutive tokens.
pub const MMA_N: usize = 8;
/// The maximum number of tokens that one block of the tensor-core GEMM computes.
pub const MAX_BLOCK_TOKENS: usize = 128;
/// The 16-byte vectors in one token's K tile, in BF16.
pub const VECTORS_PER_K_TILE: usize = TILE_K / 8;
/// The block size for rows of one K tile: one thread for each column pair.
const NARROW_BLOCK_DIM: usize = TILE_K / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ActivationLayout {
    /// `[tokens, columns]` of f32.
    RowMajorF32,
    /// `[token groups, K tiles, 4 quarters, MMA_N tokens, 4 strips]` of 16-byte BF16 vectors. The lanes' `b` fragments
    /// are contiguous, so a warp's load is coalesced.
    MmaFragments,
    /// `[half K tiles, tokens padded to MAX_BLOCK_TOKENS, 8 column pairs]` of 16-byte BF16 vectors. Each vector holds
    /// that column pair of all four strips. The vectors of a row have the swizzle of [`ptx::wgmma_bf16`], which also
    /// avoids shared-memory bank conflicts.
    SwizzledTiles,
}

/// The part of a buffer that a matmul reads.
pub struct Activations<'a> {
    pub input: &'a Buffer,
    pub rows: Range<usize>,
    /// Columns of `input` beyond this count are ignored.
    pub column_count: usize,
    pub norm: Option<&'a RmsNorm<Gpu>>,
}

kernel_params! {
    struct PackParams / PackArgs {
        input: Box<[F32x2]>,
        first_row: usize,
        row_count: usize,
        /// The row stride of `input`, in column pairs.
        pair_stride: usize,
        column_count: usize,
        norm_weight: Box<[F32x2]>,
        epsilon: f32,
        output: Box<[U32x4]>,
        k_tile_count: usize,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct PackVariant {
    layout: ActivationLayout,
    /// The column pairs that each thread sums for RMSNorm, or zero if there is no norm. It is a compile-time value so
    /// that the loop is unrolled and all of a thread's loads are in flight together.
    norm_pairs_per_thread: usize,
    block_dim: usize,
}

impl Activations<'_> {
    /// Packs the rows into `scratch`. With an `input_scale`, they are also fake-quantized to NVFP4 under that tensor
    /// scale, which requires [`ActivationLayout::RowMajorF32`].
    pub fn pack_rows<'a>(
        &self,
        gpu: &Gpu,
        layout: ActivationLayout,
        input_scale: Option<f32>,
        scratch: &'a mut ScratchBuffer,
    ) -> Result<&'a DeviceMemory> {
        let &Self { input, column_count, norm, .. } = self;
        assert!(norm.is_none_or(|norm| norm.weight.column_count == column_count));

        let row_count = self.rows.len();
        let k_tile_count = column_count.div_ceil(TILE_K);
        let padded_width = k_tile_count * TILE_K;
        let word_count = match layout {
            ActivationLayout::RowMajorF32 => row_count * padded_width,
            ActivationLayout::MmaFragments => row_count.next_multiple_of(MMA_N) * padded_width / 2,
            ActivationLayout::SwizzledTiles => row_count.next_multiple_of(MAX_BLOCK_TOKENS) * padded_width / 2,
        };
        let output = scratch.reserve(gpu, word_count)?;

        let args = PackArgs {
            input: input.get_memory(gpu),
            first_row: self.rows.start,
            row_count,
            pair_stride: input.row_stride() / 2,
            column_count,
            norm_weight: get_optional_memory(gpu, norm.map(|norm| &norm.weight)),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            output,
            k_tile_count,
        };
        let block_dim = if k_tile_count == 1 { NARROW_BLOCK_DIM } else { DEFAULT_BLOCK_DIM };
        let norm_pairs_per_thread = if norm.is_some() { column_count.div_ceil(2 * block_dim) } else { 0 };
        let blocks_per_row = (k_tile_count * VECTORS_PER_K_TILE).div_ceil(block_dim);
        let config = LaunchConfig {
            grid_dim: [blocks_per_row, row_count.min(MAX_GRID_DIM), row_count.div_ceil(MAX_GRID_DIM)],
            block_dim,
        };
        gpu.launch_kernel(
            pack_activations_kernel::expand,
            PackVariant { layout, norm_pairs_per_thread, block_dim },
            config,
            args,
        )?;

        // This emulates GPUs with native NVFP4 matmul bit for bit. It runs on the host and is not meant to be fast.
        if let Some(tensor_scale) = input_scale {
            let mut words = vec![0; word_count];
            gpu.driver().download_words(output, 0, &mut words)?;
            nvfp4::fake_quantize_activations(cast_slice_mut(&mut words), tensor_scale);
            gpu.driver().upload_words(&words, output, 0)?;
        }
        Ok(output)
    }
}

/// Returns the index of a row of eight vectors in [`ActivationLayout::SwizzledTiles`].
#[cube]
pub fn get_swizzled_row_index(half_k_tile: usize, token: usize, token_count: usize) -> usize {
    half_k_tile * (token_count.div_ceil(MAX_BLOCK_TOKENS) * MAX_BLOCK_TOKENS) + token
}

/// Loads column pair `pair` of the row at `source[row_offset..]` into `values[value_offset..value_offset + 2]`. Columns
/// from `column_count` on read as zero.
#[cube]
fn load_column_pair(
    source: &[F32x2],
    row_offset: usize,
    pair: usize,
    column_count: usize,
    values: &mut Array<f32>,
    value_offset: usize,
) {
    let loaded = source[row_offset + min(pair, (column_count - 1) / 2)];
    values[value_offset] = select(2 * pair < column_count, loaded.extract(0usize), 0f32);
    values[value_offset + 1] = select(2 * pair + 1 < column_count, loaded.extract(1usize), 0f32);
}

/// Each thread packs four column pairs of one token.
#[cube]
fn pack_activations_kernel(mut params: PackParams, #[comptime] variant: PackVariant) {
    let layout = comptime!(variant.layout);
    let norm_pairs_per_thread = comptime!(variant.norm_pairs_per_thread);
    let block_dim = comptime!(variant.block_dim);
    let is_swizzled = comptime!(layout == ActivationLayout::SwizzledTiles);
    let token = min(CUBE_POS_Z as usize * MAX_GRID_DIM + CUBE_POS_Y as usize, params.row_count - 1);
    let k_tile = ABSOLUTE_POS_X as usize / VECTORS_PER_K_TILE;
    let vector = ABSOLUTE_POS_X as usize % VECTORS_PER_K_TILE;
    let first_pair = k_tile * comptime!(TILE_K / 2) + vector * comptime!(if is_swizzled { 1usize } else { 4 });
    let pair_step = comptime!(if is_swizzled { STRIP_COLUMNS / 2 } else { 1 });

    let mut norm_weights = Array::<f32>::new(8usize);
    let mut values = Array::<f32>::new(8usize);
    if comptime!(norm_pairs_per_thread > 0) {
        #[unroll]
        for index in 0..4usize {
            let pair = first_pair + index * pair_step;
            load_column_pair(&params.norm_weight, 0usize, pair, params.column_count, &mut norm_weights, 2 * index);
        }
    }

    wait_for_grid_dependency();
    let row_offset = (params.first_row + token) * params.pair_stride;
    #[unroll]
    for index in 0..4usize {
        let pair = first_pair + index * pair_step;
        load_column_pair(&params.input, row_offset, pair, params.column_count, &mut values, 2 * index);
    }

    if comptime!(norm_pairs_per_thread > 0) {
        let mut square_sum = 0f32;
        let mut loaded = Array::<f32>::new(2usize);
        #[unroll]
        for iteration in 0..norm_pairs_per_thread {
            let pair = iteration * block_dim + UNIT_POS_X as usize;
            load_column_pair(&params.input, row_offset, pair, params.column_count, &mut loaded, 0usize);
            square_sum = fma(loaded[1], loaded[1], fma(loaded[0], loaded[0], square_sum));
        }

        let mean_square = block_reduce_sum::<f32>(square_sum, block_dim) / f32::cast_from(params.column_count);
        let inverse_rms = compute_inverse_rms(mean_square + params.epsilon);
        #[unroll]
        for index in 0..8usize {
            values[index] = values[index] * inverse_rms * norm_weights[index];
        }
    }

    if k_tile < params.k_tile_count {
        let mut words = U32x4::empty();
        if comptime!(layout == ActivationLayout::RowMajorF32) {
            #[unroll]
            for half in 0..2usize {
                #[unroll]
                for index in 0..4usize {
                    words.insert(index, u32::reinterpret(values[4 * half + index]));
                }
                let tile_index = token * params.k_tile_count + k_tile;
                params.output[2 * (tile_index * VECTORS_PER_K_TILE + vector) + half] = words;
            }
        } else {
            #[unroll]
            for index in 0..4usize {
                words.insert(index, ptx::pack_bf16x2(values[2 * index], values[2 * index + 1]));
            }
            if comptime!(is_swizzled) {
                let row = get_swizzled_row_index(2 * k_tile + vector / 8, token, params.row_count);
                params.output[row * 8 + (vector ^ token) % 8] = words;
            } else {
                let quarter_index = (token / MMA_N * params.k_tile_count + k_tile) * 4 + vector % 4;
                params.output[(quarter_index * MMA_N + token % MMA_N) * 4 + vector / 4] = words;
            }
        }
    }
}
