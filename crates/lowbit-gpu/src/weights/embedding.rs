//! Embedding lookup: dequantizes single rows of a matrix.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::dequantize::LaneWeights;
use super::layout::{PAIRS_PER_TILE, QUARTER_COLUMNS, STRIP_COLUMNS, TILE_K, WeightLayout};
use super::{Matrix, WeightArgs, WeightParams};
use crate::Gpu;
use crate::buffer::{Buffer, CachedIndexBuffer};
use crate::launch::{LaunchConfig, kernel_params};
use crate::ptx::{WARP_SIZE, wait_for_grid_dependency};

kernel_params! {
    struct EmbeddingParams / EmbeddingArgs {
        weights: WeightParams / WeightArgs,
        /// Only the first element is read: the tensor scale, which all rows share.
        scale_bias: Box<[f32]>,
        pair_count: usize,
        token_ids: Box<[u32]>,
        scale: f32,
        output: Box<[f32]>,
        column_count: usize,
        output_stride: usize,
    }
}

/// Sets `output` to the rows `token_ids` of `table`, multiplied by `scale`.
pub fn embed_tokens(
    gpu: &Gpu,
    index_buffer: &mut CachedIndexBuffer,
    table: &Matrix,
    token_ids: &[u32],
    scale: f32,
    output: &mut Buffer,
) -> Result<()> {
    let [segment] = &table.segments[..] else { panic!("an embedding table must be a single projection") };
    assert!(token_ids.iter().all(|&token_id| (token_id as usize) < table.row_count));
    output.set_shape(gpu, token_ids.len(), table.column_count)?;

    let args = EmbeddingArgs {
        weights: segment.to_kernel_args(),
        scale_bias: &segment.storage.scale_bias,
        pair_count: segment.pair_count(),
        token_ids: index_buffer.upload_indices(gpu, token_ids)?,
        scale,
        output: output.get_memory(gpu),
        column_count: output.column_count,
        output_stride: output.row_stride(),
    };
    let config = LaunchConfig { grid_dim: [segment.k_tile_count, token_ids.len(), 1], block_dim: WARP_SIZE };
    gpu.launch_kernel(embedding_kernel::expand, segment.layout, config, args)
}

/// Each block is one warp, and handles one K tile of one token. Only the four lanes that own the token's row are
/// active.
#[cube]
fn embedding_kernel(mut params: EmbeddingParams, #[comptime] layout: WeightLayout) {
    let k_tile = CUBE_POS_X as usize;
    let token = CUBE_POS_Y as usize;
    let lane = UNIT_POS_X as usize;
    wait_for_grid_dependency();

    let token_id = params.token_ids[token] as usize;
    let pair = token_id % params.pair_count;
    if lane / 4 == pair % PAIRS_PER_TILE {
        let mut lane_weights = LaneWeights::new(layout);
        lane_weights.load_tile(&params.weights, pair / PAIRS_PER_TILE, k_tile);
        #[unroll]
        for quarter in 0..4usize {
            let low_weights = lane_weights.dequantize_f32(0usize, quarter);
            let high_weights = lane_weights.dequantize_f32(1usize, quarter);
            #[unroll]
            for index in 0..QUARTER_COLUMNS {
                let column = k_tile * TILE_K + lane % 4 * STRIP_COLUMNS + quarter * QUARTER_COLUMNS + index;
                if column < params.column_count {
                    let is_low_row = token_id < params.pair_count;
                    let weight = select(is_low_row, low_weights[index], high_weights[index]) * params.scale_bias[0];
                    params.output[token * params.output_stride + column] = weight * params.scale;
                }
            }
        }
    }
}
