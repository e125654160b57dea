//! The tensor-core prefill matmul. It is compute-bound, so a warp dequantizes each weight once, in registers, and
//! reuses it for up to 128 tokens.
//!
//! The warps of a block have different weight tiles and the same tokens. The activations pass through a multi-stage
//! pipeline in shared memory: by `cp.async` with MMA, and by bulk copies and mbarriers with WGMMA.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::activations::{MAX_BLOCK_TOKENS, MMA_N, VECTORS_PER_K_TILE, get_swizzled_row_index};
use super::epilogue::{EpilogueArgs, EpilogueParams, EpilogueVariant};
use super::operands::MatmulOperands;
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::{U32x4, create_zeroed_array};
use crate::ptx::{self, WARP_SIZE};
use crate::weights::dequantize::{LaneWeights, create_prefetch_ring, get_fragment_scale};
use crate::weights::layout::{PAIRS_PER_TILE, WeightLayout};
use crate::weights::{WeightArgs, WeightParams};
use crate::{Gpu, GpuIsa};

/// The number of K tiles in flight, of both activations and weights.
const PREFETCH_DEPTH: usize = 2;
/// The register budget of a lane for the weights of one prefetch stage.
const MAX_WEIGHT_REGISTERS: usize = 32;
/// A grid with fewer blocks than this leaves streaming multiprocessors idle.
const MIN_BLOCK_COUNT: usize = 120;
/// The alignment of shared memory, in bytes, that the 128-byte swizzle requires.
const SWIZZLE_ALIGNMENT: usize = 1024;

/// The part of the output that one block computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct BlockShape {
    warp_count: usize,
    tiles_per_warp: usize,
    token_count: usize,
}

/// The candidate shapes, largest first.
const BLOCK_SHAPES: [BlockShape; 5] = [
    BlockShape { warp_count: 8, tiles_per_warp: 2, token_count: MAX_BLOCK_TOKENS },
    BlockShape { warp_count: 8, tiles_per_warp: 1, token_count: MAX_BLOCK_TOKENS },
    BlockShape { warp_count: 4, tiles_per_warp: 1, token_count: MAX_BLOCK_TOKENS },
    BlockShape { warp_count: 4, tiles_per_warp: 1, token_count: 64 },
    BlockShape { warp_count: 4, tiles_per_warp: 1, token_count: 32 },
];
const FALLBACK_BLOCK_SHAPE: BlockShape = BlockShape { warp_count: 4, tiles_per_warp: 1, token_count: 16 };

kernel_params! {
    struct GemmParams / GemmArgs {
        weights: WeightParams / WeightArgs,
        activations: Box<[u32]>,
        epilogue: EpilogueParams / EpilogueArgs,
    }
}

/// Only `layout` and `epilogue` affect the results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct GemmVariant {
    layout: WeightLayout,
    epilogue: EpilogueVariant,
    uses_wgmma: bool,
    shape: BlockShape,
}

impl GemmVariant {
    /// The pipeline stages in shared memory. WGMMA needs one more, because it may still be reading the previous K tile.
    fn stage_count(&self) -> usize {
        PREFETCH_DEPTH + 1 + usize::from(self.uses_wgmma)
    }

    /// The 16-byte vectors that hold half a K tile of the block's activations.
    fn vectors_per_half_tile(&self) -> usize {
        self.shape.token_count * VECTORS_PER_K_TILE / 2
    }
}

pub fn launch_gemm(gpu: &Gpu, operands: MatmulOperands) -> Result<()> {
    let MatmulOperands { segment, activations, epilogue, epilogue_kind } = operands;
    let get_grid_dim = |shape: BlockShape| {
        let tiles_per_block = shape.warp_count * shape.tiles_per_warp;
        [epilogue.token_count.div_ceil(shape.token_count), segment.tile_count().div_ceil(tiles_per_block), 1]
    };

    // Use the largest shape that fits the register budget, is more than half full, and fills the GPU.
    let is_suitable = |&shape: &BlockShape| {
        shape.tiles_per_warp * segment.layout.words_per_lane() <= MAX_WEIGHT_REGISTERS
            && shape.token_count / 2 < epilogue.token_count
            && get_grid_dim(shape).iter().product::<usize>() >= MIN_BLOCK_COUNT
    };
    let shape = BLOCK_SHAPES.into_iter().find(is_suitable).unwrap_or(FALLBACK_BLOCK_SHAPE);

    let variant = GemmVariant {
        layout: segment.layout,
        epilogue: EpilogueVariant { kind: epilogue_kind, allows_ptx: true },
        uses_wgmma: gpu.isa() == GpuIsa::Wgmma,
        shape,
    };
    let config = LaunchConfig { grid_dim: get_grid_dim(shape), block_dim: shape.warp_count * WARP_SIZE };
    let args = GemmArgs { weights: segment.to_kernel_args(), activations, epilogue };
    gpu.launch_kernel(gemm_mma_kernel::expand, variant, config, args)
}

#[cube]
fn gemm_mma_kernel(mut params: GemmParams, #[comptime] variant: GemmVariant) {
    let tile_count = comptime!(variant.shape.tiles_per_warp);
    let token_count = comptime!(variant.shape.token_count);
    let accumulator_count = comptime!(tile_count * token_count / 2);
    let k_tile_count = params.weights.k_tile_count;
    let warp = UNIT_POS_X as usize / WARP_SIZE;
    let lane = UNIT_POS_X as usize % WARP_SIZE;
    let first_tile = (CUBE_POS_Y as usize * comptime!(variant.shape.warp_count) + warp) * tile_count;

    let mut weight_ring = create_prefetch_ring(comptime!(PREFETCH_DEPTH * tile_count), comptime!(variant.layout));
    #[unroll]
    for stage in 0..PREFETCH_DEPTH {
        prefetch_weights(&params.weights, first_tile, stage, &mut weight_ring, stage, tile_count);
    }

    // `[stages, 2 halves of a K tile, tokens, 8]` of activations, followed by one mbarrier per stage.
    let shared_len = comptime!(variant.stage_count() * (2 * variant.vectors_per_half_tile() + 1));
    let mut shared = Shared::<[U32x4]>::new_aligned_slice(shared_len, SWIZZLE_ALIGNMENT);
    if comptime!(variant.uses_wgmma) {
        if UNIT_POS_X < comptime!(variant.stage_count() as u32) {
            ptx::init_mbarrier(&mut shared, get_mbarrier_index(lane, variant));
        }
        sync_cube();
    }

    ptx::wait_for_grid_dependency();
    #[unroll]
    for k_tile in 0..PREFETCH_DEPTH {
        prefetch_activations(&params, k_tile, &mut shared, variant);
    }

    // `[tiles, token groups, 4]`
    let mut accumulators = create_zeroed_array(accumulator_count);
    if comptime!(variant.uses_wgmma) {
        // Without this, the compiler moves the zeroing between the WGMMA instructions, which serializes them.
        ptx::wgmma_wait_all(&mut accumulators, accumulator_count);
    }

    for first_k_tile in range_stepped(0usize, k_tile_count, PREFETCH_DEPTH) {
        #[unroll]
        for stage in 0..PREFETCH_DEPTH {
            let k_tile = first_k_tile + stage;
            if k_tile < k_tile_count {
                wait_for_activations(k_tile, &shared, variant);
                prefetch_activations(&params, k_tile + PREFETCH_DEPTH, &mut shared, variant);

                #[unroll]
                for quarter in 0..4usize {
                    let mut fragments = Sequence::<Array<u32>>::new();
                    #[unroll]
                    for tile in 0..tile_count {
                        let lane_weights = weight_ring.index(comptime!(stage * tile_count + tile));
                        fragments.push(lane_weights.dequantize_fragments(quarter));
                    }
                    let tile_offset = get_half_tile_offset(k_tile, quarter / 2, variant);
                    multiply_quarter(&fragments, &shared, tile_offset, 4 * (quarter % 2), &mut accumulators, variant);
                }

                let next_k_tile = k_tile + PREFETCH_DEPTH;
                prefetch_weights(&params.weights, first_tile, next_k_tile, &mut weight_ring, stage, tile_count);
            }
        }
    }
    if comptime!(variant.uses_wgmma) {
        ptx::wgmma_wait_all(&mut accumulators, accumulator_count);
    }

    let fragment_scale = comptime!(get_fragment_scale(variant.layout));
    #[unroll]
    for tile in 0..tile_count {
        let pair = (first_tile + tile) * PAIRS_PER_TILE + lane / 4;
        let scale_bias = params.epilogue.load_scale_bias(0usize, pair);
        #[unroll]
        for index in 0..comptime!(token_count / 4) {
            let token = CUBE_POS_X as usize * token_count + index / 2 * MMA_N + 2 * (lane % 4) + index % 2;
            let offset = tile * comptime!(token_count / 2) + index / 2 * 4 + index % 2;
            let low_sum = accumulators[offset] * fragment_scale;
            let high_sum = accumulators[offset + 2] * fragment_scale;
            params.epilogue.store_pair(token, pair, scale_bias, low_sum, high_sum, comptime!(variant.epilogue));
        }
    }
}

/// Accumulates one quarter of a K tile: vectors `first_vector..first_vector + 4` of each token's row in the half tile
/// at `shared[tile_offset..]`. `fragments` has one entry per weight tile.
#[cube]
fn multiply_quarter(
    fragments: &Sequence<Array<u32>>,
    shared: &Shared<[U32x4]>,
    tile_offset: usize,
    first_vector: usize,
    accumulators: &mut Array<f32>,
    #[comptime] variant: GemmVariant,
) {
    let tile_count = comptime!(variant.shape.tiles_per_warp);
    let token_count = comptime!(variant.shape.token_count);
    if comptime!(variant.uses_wgmma) {
        ptx::wgmma_fence();
        #[unroll]
        for half in 0..2usize {
            #[unroll]
            for tile in 0..tile_count {
                let offset = tile * comptime!(token_count / 2);
                let b_offset = tile_offset + first_vector + 2 * half;
                ptx::wgmma_bf16(accumulators, offset, fragments.index(tile), 4 * half, shared, b_offset, token_count);
            }
        }
        ptx::wgmma_commit_and_wait_previous();
    } else {
        #[unroll]
        for group in 0..comptime!(token_count / MMA_N) {
            let token = UNIT_POS_X as usize % MMA_N;
            let matrix = UNIT_POS_X as usize % WARP_SIZE / MMA_N;
            let row_index = tile_offset + 8 * (group * MMA_N + token) + ((first_vector + matrix) ^ token);
            let activations = ptx::load_matrices(shared, row_index);
            #[unroll]
            for half in 0..2usize {
                #[unroll]
                for tile in 0..tile_count {
                    let offset = tile * comptime!(token_count / 2) + 4 * group;
                    ptx::mma_bf16(accumulators, offset, fragments.index(tile), 4 * half, &activations, 2 * half);
                }
            }
        }
    }
}

#[cube]
fn prefetch_weights(
    weights: &WeightParams,
    first_tile: usize,
    k_tile: usize,
    ring: &mut Sequence<LaneWeights>,
    #[comptime] stage: usize,
    #[comptime] tile_count: usize,
) {
    #[unroll]
    for index in 0..tile_count {
        let tile = min(first_tile + index, weights.tile_count - 1);
        let clamped_k_tile = min(k_tile, weights.k_tile_count - 1);
        ring.index_mut(comptime!(stage * tile_count + index)).load_tile(weights, tile, clamped_k_tile);
    }
}

/// Returns the index in shared memory of the activations of one half of `k_tile`.
#[cube]
fn get_half_tile_offset(k_tile: usize, half: usize, #[comptime] variant: GemmVariant) -> usize {
    (2 * (k_tile % comptime!(variant.stage_count())) + half) * comptime!(variant.vectors_per_half_tile())
}

/// Returns the index in shared memory of the mbarrier of the stage that holds `k_tile`.
#[cube]
fn get_mbarrier_index(k_tile: usize, #[comptime] variant: GemmVariant) -> usize {
    comptime!(2 * variant.stage_count() * variant.vectors_per_half_tile()) + k_tile % comptime!(variant.stage_count())
}

/// Starts the asynchronous copy of the block's activations for `k_tile` into shared memory.
#[cube]
fn prefetch_activations(
    params: &GemmParams,
    k_tile: usize,
    shared: &mut Shared<[U32x4]>,
    #[comptime] variant: GemmVariant,
) {
    let thread = UNIT_POS_X as usize;
    let block_dim = comptime!(variant.shape.warp_count * WARP_SIZE);
    let vector_count = comptime!(variant.vectors_per_half_tile());
    if k_tile < params.weights.k_tile_count && (comptime!(!variant.uses_wgmma) || thread == 0) {
        if comptime!(variant.uses_wgmma) {
            ptx::arrive_and_expect_tx(shared, get_mbarrier_index(k_tile, variant), 2 * vector_count);
        }
        #[unroll]
        for half in 0..2usize {
            let half_k_tile = 2 * k_tile + half;
            let first_token = CUBE_POS_X as usize * comptime!(variant.shape.token_count);
            let source = 8 * get_swizzled_row_index(half_k_tile, first_token, params.epilogue.token_count);
            if comptime!(variant.uses_wgmma) {
                ptx::cp_async_bulk(
                    shared,
                    get_half_tile_offset(k_tile, half, variant),
                    &params.activations,
                    4 * source,
                    vector_count,
                    get_mbarrier_index(k_tile, variant),
                );
            } else {
                #[unroll]
                for iteration in 0..comptime!(vector_count / block_dim) {
                    let vector = iteration * block_dim + thread;
                    let destination = get_half_tile_offset(k_tile, half, variant) + vector;
                    ptx::cp_async(shared, destination, &params.activations, 4 * (source + vector), true);
                }
            }
        }
    }
    if comptime!(!variant.uses_wgmma) {
        ptx::cp_async_commit_group();
    }
}

/// Waits until the activations of `k_tile` are in shared memory. On return, each warp has at most one WGMMA group of
/// the previous K tile in flight.
#[cube]
fn wait_for_activations(k_tile: usize, shared: &Shared<[U32x4]>, #[comptime] variant: GemmVariant) {
    if comptime!(variant.uses_wgmma) {
        ptx::wait_mbarrier(shared, get_mbarrier_index(k_tile, variant), k_tile / comptime!(variant.stage_count()));
    } else {
        ptx::cp_async_wait_group(PREFETCH_DEPTH - 1);
    }
    sync_cube();
}
