//! The portable prefill matmul: exactly dequantized weights times f32 activations.
//!
//! A block computes eight weight tiles for 64 tokens, and stages both operands in shared memory, a quarter of a K tile
//! at a time. Each weight is therefore dequantized once for all 64 tokens, and a thread does 128 FMAs per 12 loads.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::epilogue::{EpilogueArgs, EpilogueParams, EpilogueVariant};
use super::operands::MatmulOperands;
use crate::Gpu;
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::{F32x4, create_zeroed_array};
use crate::ptx::{WARP_SIZE, wait_for_grid_dependency};
use crate::weights::dequantize::LaneWeights;
use crate::weights::layout::{PAIRS_PER_TILE, STRIP_COLUMNS, TILE_K, WeightLayout};
use crate::weights::{WeightArgs, WeightParams};

const TILES_PER_BLOCK: usize = 8;
const BLOCK_DIM: usize = TILES_PER_BLOCK * WARP_SIZE;
/// A block computes this many row pairs for this many tokens.
const BLOCK_TILE_SIZE: usize = TILES_PER_BLOCK * PAIRS_PER_TILE;
/// A thread computes this many row pairs for this many tokens.
const THREAD_TILE_SIZE: usize = 4;
/// The distance between a thread's consecutive row pairs, and between its consecutive tokens.
const THREAD_TILE_STRIDE: usize = BLOCK_TILE_SIZE / THREAD_TILE_SIZE;
/// The [`F32x4`] vectors of one row in a quarter of a K tile.
const VECTORS_PER_QUARTER: usize = TILE_K / 16;
/// The row stride of shared memory. It is odd to avoid bank conflicts on stores.
const SHARED_STRIDE: usize = BLOCK_TILE_SIZE + 1;

kernel_params! {
    struct GemmParams / GemmArgs {
        weights: WeightParams / WeightArgs,
        activations: Box<[F32x4]>,
        epilogue: EpilogueParams / EpilogueArgs,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct GemmVariant {
    layout: WeightLayout,
    epilogue: EpilogueVariant,
}

pub fn launch_gemm(gpu: &Gpu, operands: MatmulOperands) -> Result<()> {
    let MatmulOperands { segment, activations, epilogue, epilogue_kind } = operands;
    let variant =
        GemmVariant { layout: segment.layout, epilogue: EpilogueVariant { kind: epilogue_kind, allows_ptx: false } };
    let grid_dim = [epilogue.token_count.div_ceil(BLOCK_TILE_SIZE), segment.tile_count().div_ceil(TILES_PER_BLOCK), 1];
    let args = GemmArgs { weights: segment.to_kernel_args(), activations, epilogue };
    gpu.launch_kernel(gemm_f32_kernel::expand, variant, LaunchConfig { grid_dim, block_dim: BLOCK_DIM }, args)
}

#[cube]
fn gemm_f32_kernel(mut params: GemmParams, #[comptime] variant: GemmVariant) {
    let thread = UNIT_POS_X as usize;
    let first_token = CUBE_POS_X as usize * BLOCK_TILE_SIZE;
    let tile = min(CUBE_POS_Y as usize * TILES_PER_BLOCK + thread / WARP_SIZE, params.weights.tile_count - 1);

    // A thread stages one strip of the block's row pair `staged_index`, and the same strip of its token `staged_index`.
    let staged_index = thread / 4;
    let strip = thread % 4;
    let staged_token = min(first_token + staged_index, params.epilogue.token_count - 1);
    let activation_offset = (staged_token * params.weights.k_tile_count * TILE_K + strip * STRIP_COLUMNS) / 4;

    // `[VECTORS_PER_QUARTER, 3, SHARED_STRIDE]`, where the middle axis is low rows, high rows and activations.
    let mut shared = Shared::<[F32x4]>::new_slice(comptime!(VECTORS_PER_QUARTER * 3 * SHARED_STRIDE));
    // `[row pairs, tokens, 2 rows]`
    let mut accumulators = create_zeroed_array(comptime!(THREAD_TILE_SIZE * THREAD_TILE_SIZE * 2));
    let mut lane_weights = LaneWeights::new(comptime!(variant.layout));

    wait_for_grid_dependency();
    for k_tile in 0..params.weights.k_tile_count {
        lane_weights.load_tile(&params.weights, tile, k_tile);
        #[unroll]
        for quarter in 0..4usize {
            let low_weights = lane_weights.dequantize_f32(0usize, quarter);
            let high_weights = lane_weights.dequantize_f32(1usize, quarter);
            sync_cube();

            #[unroll]
            for vector in 0..2usize {
                let offset = (2 * strip + vector) * comptime!(3 * SHARED_STRIDE) + staged_index;
                shared[offset] = extract_vector(&low_weights, vector);
                shared[offset + SHARED_STRIDE] = extract_vector(&high_weights, vector);
                shared[offset + 2 * SHARED_STRIDE] =
                    params.activations[activation_offset + k_tile * comptime!(TILE_K / 4) + 2 * quarter + vector];
            }
            sync_cube();

            for vector in 0..VECTORS_PER_QUARTER {
                accumulate_thread_tile(&shared, vector * comptime!(3 * SHARED_STRIDE), &mut accumulators);
            }
        }
    }

    #[unroll]
    for pair_index in 0..THREAD_TILE_SIZE {
        let pair =
            CUBE_POS_Y as usize * BLOCK_TILE_SIZE + pair_index * THREAD_TILE_STRIDE + thread % THREAD_TILE_STRIDE;
        let scale_bias = params.epilogue.load_scale_bias(0usize, pair);
        #[unroll]
        for token_index in 0..THREAD_TILE_SIZE {
            let token = first_token + token_index * THREAD_TILE_STRIDE + thread / THREAD_TILE_STRIDE;
            let offset = 2 * (pair_index * THREAD_TILE_SIZE + token_index);
            let low_sum = accumulators[offset];
            let high_sum = accumulators[offset + 1];
            params.epilogue.store_pair(token, pair, scale_bias, low_sum, high_sum, comptime!(variant.epilogue));
        }
    }
}

/// Returns `weights[4 * vector_index..4 * vector_index + 4]`.
#[cube]
fn extract_vector(weights: &Array<f32>, #[comptime] vector_index: usize) -> F32x4 {
    let mut vector = F32x4::empty();
    #[unroll]
    for index in 0..4usize {
        vector.insert(index, weights[4 * vector_index + index]);
    }
    vector
}

/// Accumulates the four columns that are staged at `shared[shared_offset..]`.
#[cube]
fn accumulate_thread_tile(shared: &Shared<[F32x4]>, shared_offset: usize, accumulators: &mut Array<f32>) {
    let thread = UNIT_POS_X as usize;
    let mut activations = Sequence::<F32x4>::new();
    #[unroll]
    for token in 0..THREAD_TILE_SIZE {
        let index = shared_offset + 2 * SHARED_STRIDE + token * THREAD_TILE_STRIDE + thread / THREAD_TILE_STRIDE;
        activations.push(shared[index]);
    }

    #[unroll]
    for row in 0..comptime!(2 * THREAD_TILE_SIZE) {
        let weights = shared
            [shared_offset + row % 2 * SHARED_STRIDE + row / 2 * THREAD_TILE_STRIDE + thread % THREAD_TILE_STRIDE];
        #[unroll]
        for token in 0..THREAD_TILE_SIZE {
            let offset = 2 * (row / 2 * THREAD_TILE_SIZE + token) + row % 2;
            let mut sum = accumulators[offset];
            #[unroll]
            for index in 0..4usize {
                sum = fma(weights.extract(index), activations.index(token).extract(index), sum);
            }
            accumulators[offset] = sum;
        }
    }
}
