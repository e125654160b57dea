//! The portable decode matmul: exactly dequantized weights times the f32 activations of a few tokens.
//!
//! A block computes one weight tile for up to [`MAX_BLOCK_TOKENS`] tokens. Each group of 32 threads takes one of the
//! [`SPLIT_K`] partitions of the K dimension, and the partial sums are reduced through shared memory.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::epilogue::{EpilogueArgs, EpilogueParams, EpilogueVariant};
use super::expert_dispatch::{ExpertDispatch, ExpertDispatchArgs};
use super::operands::{MatmulOperands, SPLIT_K};
use crate::Gpu;
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::{F32x4, create_zeroed_array};
use crate::ptx::{WARP_SIZE, wait_for_grid_dependency};
use crate::weights::dequantize::LaneWeights;
use crate::weights::layout::{PAIRS_PER_TILE, QUARTER_COLUMNS, STRIP_COLUMNS, TILE_K, WeightLayout};
use crate::weights::{WeightArgs, WeightParams};

const MAX_BLOCK_TOKENS: usize = 8;
/// The epilogue needs one thread for each row pair of each token.
const MIN_WARP_COUNT: usize = MAX_BLOCK_TOKENS * PAIRS_PER_TILE / WARP_SIZE;

/// Divides the weight rows among heads. A token has one activation row for each head.
#[derive(Clone, Copy)]
pub struct HeadPartition {
    pub head_count: usize,
    pub rows_per_head: usize,
}

impl HeadPartition {
    /// An ordinary matmul, in which `rows_per_head` is unused.
    pub const SINGLE_HEAD: Self = Self { head_count: 1, rows_per_head: 1 };
}

kernel_params! {
    struct GemvParams / GemvArgs {
        weights: WeightParams / WeightArgs,
        activations: Box<[F32x4]>,
        epilogue: EpilogueParams / EpilogueArgs,
        dispatch: ExpertDispatch / ExpertDispatchArgs,
        head_count: usize,
        rows_per_head: usize,
        /// The index of the segment's first row within its matrix.
        first_row: usize,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct GemvVariant {
    layout: WeightLayout,
    epilogue: EpilogueVariant,
    tokens_per_block: usize,
    /// [`SPLIT_K`], or fewer if the other warps would have no K tiles and only add zeros.
    warp_count: usize,
    has_heads: bool,
    has_experts: bool,
}

/// With `dispatch`, each output row uses the weights of its own expert.
pub fn launch_gemv(
    gpu: &Gpu,
    operands: MatmulOperands,
    partition: HeadPartition,
    dispatch: Option<ExpertDispatchArgs>,
) -> Result<()> {
    let MatmulOperands { segment, activations, epilogue, epilogue_kind } = operands;
    let has_experts = dispatch.is_some();
    let tokens_per_block = if epilogue.token_count == 1 || has_experts { 1 } else { MAX_BLOCK_TOKENS };
    let weights = segment.to_kernel_args();
    let warp_count = if weights.k_tile_count <= MIN_WARP_COUNT { MIN_WARP_COUNT } else { SPLIT_K };
    let variant = GemvVariant {
        layout: segment.layout,
        epilogue: EpilogueVariant { kind: epilogue_kind, allows_ptx: false },
        tokens_per_block,
        warp_count,
        has_heads: partition.head_count > 1,
        has_experts,
    };

    let grid_dim = if has_experts {
        [1, segment.tile_count(), epilogue.token_count]
    } else {
        [epilogue.token_count.div_ceil(tokens_per_block), segment.tile_count(), 1]
    };
    let args = GemvArgs {
        weights,
        activations,
        epilogue,
        dispatch: dispatch.unwrap_or(ExpertDispatchArgs::placeholder(gpu)),
        head_count: partition.head_count,
        rows_per_head: partition.rows_per_head,
        first_row: segment.first_row,
    };
    gpu.launch_kernel(
        gemv_f32_kernel::expand,
        variant,
        LaunchConfig { grid_dim, block_dim: warp_count * WARP_SIZE },
        args,
    )
}

#[cube]
fn gemv_f32_kernel(mut params: GemvParams, #[comptime] variant: GemvVariant) {
    let thread = UNIT_POS_X as usize;
    let tile = CUBE_POS_Y as usize;
    let tokens_per_block = comptime!(variant.tokens_per_block);
    let warp_count = comptime!(variant.warp_count);
    let block_dim = comptime!(warp_count * WARP_SIZE);
    // `[tokens, 2 rows]`
    let mut accumulators = create_zeroed_array(comptime!(2 * tokens_per_block));
    let mut lane_weights = LaneWeights::new(comptime!(variant.layout));

    wait_for_grid_dependency();
    let work = params.dispatch.get_block_work(
        params.weights.k_tile_count,
        params.epilogue.token_count,
        tokens_per_block,
        comptime!(variant.has_experts),
    );
    for k_tile in range_stepped(thread / WARP_SIZE, work.k_tile_count, SPLIT_K) {
        lane_weights.load_tile(&params.weights, work.tile_offset + tile, k_tile);
        #[unroll]
        for quarter in 0..4usize {
            let column = k_tile * TILE_K + thread % 4 * STRIP_COLUMNS + quarter * QUARTER_COLUMNS;
            #[unroll]
            for half in 0..2usize {
                let weights = lane_weights.dequantize_f32(half, quarter);
                #[unroll]
                for token in 0..tokens_per_block {
                    let mut input_row = work.first_input_row + min(token, work.token_count - 1);
                    if comptime!(variant.has_heads) {
                        let weight_row = params.first_row
                            + tile * PAIRS_PER_TILE
                            + thread % WARP_SIZE / 4
                            + half * params.epilogue.pair_count;
                        input_row = input_row * params.head_count
                            + min(weight_row / params.rows_per_head, params.head_count - 1);
                    }

                    let first_vector = input_row * params.weights.k_tile_count * comptime!(TILE_K / 4) + column / 4;
                    let mut sum = accumulators[2 * token + half];
                    #[unroll]
                    for vector in 0..2usize {
                        let activations = params.activations[first_vector + vector];
                        #[unroll]
                        for index in 0..4usize {
                            sum = fma(weights[4 * vector + index], activations.extract(index), sum);
                        }
                    }
                    accumulators[2 * token + half] = sum;
                }
            }
        }
    }

    // `[tokens, 2 rows, 4 strips, warps, PAIRS_PER_TILE]`
    let mut partial_sums = Shared::<[f32]>::new_slice(comptime!(2 * tokens_per_block * block_dim));
    #[unroll]
    for index in 0..comptime!(2 * tokens_per_block) {
        partial_sums[index * block_dim
            + (thread % 4 * warp_count + thread / WARP_SIZE) * PAIRS_PER_TILE
            + thread % WARP_SIZE / 4] = accumulators[index];
    }
    sync_cube();

    if thread < min(work.token_count, tokens_per_block) * PAIRS_PER_TILE {
        let token = thread / PAIRS_PER_TILE;
        let pair_in_tile = thread % PAIRS_PER_TILE;
        let mut low_sum = 0f32;
        let mut high_sum = 0f32;
        for partial in 0..comptime!(block_dim / PAIRS_PER_TILE) {
            low_sum += partial_sums[2 * token * block_dim + partial * PAIRS_PER_TILE + pair_in_tile];
            high_sum += partial_sums[(2 * token + 1) * block_dim + partial * PAIRS_PER_TILE + pair_in_tile];
        }

        let pair = tile * PAIRS_PER_TILE + pair_in_tile;
        let scale_bias = params.epilogue.load_scale_bias(work.tile_offset, pair);
        let output_row = work.first_output_row + token;
        params.epilogue.store_pair(output_row, pair, scale_bias, low_sum, high_sum, comptime!(variant.epilogue));
    }
}
