//! The tensor-core decode matmul. It is memory-bound, so weights go from global memory directly to registers.
//!
//! A block computes a few weight tiles for up to 16 tokens. Each warp takes one of the [`SPLIT_K`] partitions of the K
//! dimension, and prefetches [`PREFETCH_DEPTH`] K tiles. The first weight loads overlap the previous kernel.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::activations::MMA_N;
use super::epilogue::{EpilogueArgs, EpilogueParams, EpilogueVariant};
use super::expert_dispatch::{BlockWork, ExpertDispatch, ExpertDispatchArgs};
use super::operands::{MatmulOperands, SPLIT_K};
use crate::Gpu;
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::{U32x4, create_zeroed_array};
use crate::ptx::{self, WARP_SIZE};
use crate::weights::dequantize::{LaneWeights, create_prefetch_ring, get_fragment_scale};
use crate::weights::layout::{PAIRS_PER_TILE, WeightLayout};
use crate::weights::{WeightArgs, WeightParams};

const BLOCK_DIM: usize = SPLIT_K * WARP_SIZE;
/// The activation words that a lane holds for one K tile of one token group.
const ACTIVATION_WORDS: usize = 16;
/// The number of K tiles that a warp has in flight.
const PREFETCH_DEPTH: usize = 2;
const MAX_TOKEN_GROUPS: usize = 2;
/// A block takes several weight tiles only if the grid keeps at least this many blocks.
const MIN_BLOCK_COUNT: usize = 128;
/// The register budget of a lane for the weights of one prefetch stage.
const MAX_WEIGHT_REGISTERS: usize = 48;

kernel_params! {
    struct GemvParams / GemvArgs {
        weights: WeightParams / WeightArgs,
        activations: Box<[U32x4]>,
        epilogue: EpilogueParams / EpilogueArgs,
        dispatch: ExpertDispatch / ExpertDispatchArgs,
    }
}

/// Only `layout` and `epilogue` affect the results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct GemvVariant {
    layout: WeightLayout,
    epilogue: EpilogueVariant,
    tiles_per_block: usize,
    /// Groups of [`MMA_N`] tokens per block.
    group_count: usize,
    has_experts: bool,
}

/// With `dispatch`, each output row uses the weights of its own expert.
pub fn launch_gemv(gpu: &Gpu, operands: MatmulOperands, dispatch: Option<ExpertDispatchArgs>) -> Result<()> {
    let MatmulOperands { segment, activations, epilogue, epilogue_kind } = operands;
    let has_experts = dispatch.is_some();
    let token_count = if has_experts { 1 } else { epilogue.token_count };
    let assignment_count = if has_experts { epilogue.token_count } else { 1 };
    let group_count = token_count.div_ceil(MMA_N).min(MAX_TOKEN_GROUPS);

    // The tiles of a block reuse its activation loads, which matters once the activations are larger than a tile.
    let preferred_tile_count = match token_count {
        ..=2 => 1,
        3..=MMA_N => 2,
        _ => 4,
    };
    let max_tile_count = (MAX_WEIGHT_REGISTERS / segment.layout.words_per_lane()).max(1);
    let tiles_per_block = preferred_tile_count.min(segment.tile_count() / MIN_BLOCK_COUNT).clamp(1, max_tile_count);

    let variant = GemvVariant {
        layout: segment.layout,
        epilogue: EpilogueVariant { kind: epilogue_kind, allows_ptx: true },
        tiles_per_block,
        group_count,
        has_experts,
    };
    let grid_dim =
        [token_count.div_ceil(group_count * MMA_N), segment.tile_count().div_ceil(tiles_per_block), assignment_count];
    let dispatch = dispatch.unwrap_or(ExpertDispatchArgs::placeholder(gpu));
    let args = GemvArgs { weights: segment.to_kernel_args(), activations, epilogue, dispatch };
    gpu.launch_kernel(gemv_mma_kernel::expand, variant, LaunchConfig { grid_dim, block_dim: BLOCK_DIM }, args)
}

#[cube]
fn gemv_mma_kernel(mut params: GemvParams, #[comptime] variant: GemvVariant) {
    let tile_count = comptime!(variant.tiles_per_block);
    let group_count = comptime!(variant.group_count);
    if comptime!(variant.has_experts) {
        ptx::wait_for_grid_dependency();
    }
    let work = params.dispatch.get_block_work(
        params.weights.k_tile_count,
        params.epilogue.token_count,
        comptime!(group_count * MMA_N),
        comptime!(variant.has_experts),
    );
    let thread = UNIT_POS_X as usize;
    let warp = thread / WARP_SIZE;
    let lane = thread % WARP_SIZE;

    let mut weight_ring = create_prefetch_ring(comptime!(PREFETCH_DEPTH * tile_count), comptime!(variant.layout));
    let mut activation_ring = Array::<u32>::new(comptime!(PREFETCH_DEPTH * group_count * ACTIVATION_WORDS));
    #[unroll]
    for stage in 0..PREFETCH_DEPTH {
        prefetch_weights(&params.weights, &work, warp + stage * SPLIT_K, &mut weight_ring, stage, tile_count);
    }

    // In each iteration of the epilogue, a thread stores one row pair for one token.
    let epilogue_iterations = comptime!((tile_count * group_count * PAIRS_PER_TILE * MMA_N).div_ceil(BLOCK_DIM));
    let mut scale_biases = Array::new(epilogue_iterations);
    #[unroll]
    for iteration in 0..epilogue_iterations {
        let pair = get_result_pair(iteration * BLOCK_DIM + thread, variant);
        scale_biases[iteration] = params.epilogue.load_scale_bias(work.tile_offset, pair);
    }

    if comptime!(!variant.has_experts) {
        ptx::wait_for_grid_dependency();
    }
    #[unroll]
    for stage in 0..PREFETCH_DEPTH {
        prefetch_activations(&params, &work, warp + stage * SPLIT_K, &mut activation_ring, stage, group_count);
    }

    // `[tiles, token groups, 4]`
    let mut accumulators = create_zeroed_array(comptime!(tile_count * group_count * 4));
    for first_k_tile in range_stepped(warp, work.k_tile_count, comptime!(PREFETCH_DEPTH * SPLIT_K)) {
        #[unroll]
        for stage in 0..PREFETCH_DEPTH {
            let k_tile = first_k_tile + stage * SPLIT_K;
            if k_tile < work.k_tile_count {
                #[unroll]
                for quarter in 0..4usize {
                    #[unroll]
                    for tile in 0..tile_count {
                        let fragments =
                            weight_ring.index(comptime!(stage * tile_count + tile)).dequantize_fragments(quarter);
                        #[unroll]
                        for mma_index in 0..comptime!(2 * group_count) {
                            let group = mma_index / 2;
                            let half = mma_index % 2;
                            let b_offset = (stage * group_count + group) * ACTIVATION_WORDS + 4 * quarter + 2 * half;
                            let offset = 4 * (tile * group_count + group);
                            ptx::mma_bf16(&mut accumulators, offset, &fragments, 4 * half, &activation_ring, b_offset);
                        }
                    }
                }

                let next_k_tile = k_tile + PREFETCH_DEPTH * SPLIT_K;
                prefetch_weights(&params.weights, &work, next_k_tile, &mut weight_ring, stage, tile_count);
                prefetch_activations(&params, &work, next_k_tile, &mut activation_ring, stage, group_count);
            }
        }
    }

    // `[tiles, token groups, 4 accumulators, BLOCK_DIM]`
    let mut partial_sums = Shared::<[f32]>::new_slice(comptime!(tile_count * group_count * 4 * BLOCK_DIM));
    #[unroll]
    for index in 0..comptime!(tile_count * group_count * 4) {
        partial_sums[index * BLOCK_DIM + warp * WARP_SIZE + lane] = accumulators[index];
    }
    sync_cube();

    #[unroll]
    for iteration in 0..epilogue_iterations {
        let result_index = iteration * BLOCK_DIM + thread;
        let mma_tile = result_index / comptime!(PAIRS_PER_TILE * MMA_N);
        let token_in_group = result_index / PAIRS_PER_TILE % MMA_N;
        let token = mma_tile % group_count * MMA_N + token_in_group;
        if mma_tile < tile_count * group_count && token < work.token_count {
            let mut low_sum = 0f32;
            let mut high_sum = 0f32;
            let offset = (4 * mma_tile + token_in_group % 2) * BLOCK_DIM
                + 4 * (result_index % PAIRS_PER_TILE)
                + token_in_group / 2;
            #[unroll]
            for split in 0..SPLIT_K {
                low_sum += partial_sums[offset + split * WARP_SIZE];
                high_sum += partial_sums[offset + 2 * BLOCK_DIM + split * WARP_SIZE];
            }

            let fragment_scale = comptime!(get_fragment_scale(variant.layout));
            params.epilogue.store_pair(
                work.first_output_row + token,
                get_result_pair(result_index, variant),
                scale_biases[iteration],
                low_sum * fragment_scale,
                high_sum * fragment_scale,
                comptime!(variant.epilogue),
            );
        }
    }
}

/// Returns the row pair of one of the block's results, which are `[tiles, token groups, MMA_N, PAIRS_PER_TILE]`.
#[cube]
fn get_result_pair(result_index: usize, #[comptime] variant: GemvVariant) -> usize {
    let tile = CUBE_POS_Y as usize * comptime!(variant.tiles_per_block)
        + result_index / comptime!(variant.group_count * MMA_N * PAIRS_PER_TILE);
    tile * PAIRS_PER_TILE + result_index % PAIRS_PER_TILE
}

#[cube]
fn prefetch_weights(
    weights: &WeightParams,
    work: &BlockWork,
    k_tile: usize,
    ring: &mut Sequence<LaneWeights>,
    #[comptime] stage: usize,
    #[comptime] tile_count: usize,
) {
    if k_tile < work.k_tile_count {
        #[unroll]
        for index in 0..tile_count {
            let tile = work.tile_offset + min(CUBE_POS_Y as usize * tile_count + index, weights.tile_count - 1);
            ring.index_mut(comptime!(stage * tile_count + index)).load_tile(weights, tile, k_tile);
        }
    }
}

/// A lane whose token is padding loads nothing. Its stale registers affect only that token's sums, which are discarded.
#[cube]
fn prefetch_activations(
    params: &GemvParams,
    work: &BlockWork,
    k_tile: usize,
    ring: &mut Array<u32>,
    #[comptime] stage: usize,
    #[comptime] group_count: usize,
) {
    let lane = UNIT_POS_X as usize % WARP_SIZE;
    #[unroll]
    for group in 0..group_count {
        let token = group * MMA_N + lane / 4;
        let input_group = (work.first_input_row + token) / MMA_N;
        let vector_index = (work.first_input_row + token) % MMA_N * 4 + lane % 4;
        if k_tile < work.k_tile_count && token < work.token_count {
            #[unroll]
            for quarter in 0..4usize {
                let quarter_index = (input_group * params.weights.k_tile_count + k_tile) * 4 + quarter;
                let vector = params.activations[quarter_index * WARP_SIZE + vector_index];
                #[unroll]
                for word in 0..4usize {
                    ring[(stage * group_count + group) * ACTIVATION_WORDS + 4 * quarter + word] = vector.extract(word);
                }
            }
        }
    }
}
