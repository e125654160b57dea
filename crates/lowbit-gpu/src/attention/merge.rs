//! The output of split-KV attention. A token with one KV split writes its result directly. A token with several writes
//! partial results, which a second kernel merges by online softmax.

use cubecl::prelude::*;
use lowbit_formats::Result;

use super::metadata::{AttentionBatch, AttentionMetadata, AttentionMetadataArgs, TokenMetadata};
use super::norm_rope::HEAD_BLOCK_DIM;
use crate::Gpu;
use crate::buffer::{Buffer, ScratchBuffer};
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::exp2;
use crate::ptx::wait_for_grid_dependency;

/// The score of a masked key, and the initial running maximum. It is finite, so that subtracting it never gives NaN.
pub const MASKED_SCORE: f32 = -1e30;
/// The unroll factor of the merge loop, whose loads are then in flight together.
const MERGE_UNROLL: usize = 8;

kernel_params! {
    pub struct AttentionOutput / AttentionOutputArgs {
        values: Box<[f32]>,
        row_stride: usize,
        /// `[splits, heads, head_dim + 2]`: the unnormalized output, the maximum score, and the softmax denominator.
        partials: Box<[f32]>,
        head_count: usize,
        head_dim: usize,
    }
}

impl<'a> AttentionOutputArgs<'a> {
    /// Sets the shape of `output`, and reserves the partial results that `batch` needs.
    pub fn new(
        gpu: &'a Gpu,
        batch: &AttentionBatch,
        head_count: usize,
        head_dim: usize,
        partials: &'a mut ScratchBuffer,
        output: &'a mut Buffer,
    ) -> Result<Self> {
        output.set_shape(gpu, batch.output_count, head_count * head_dim)?;
        let partials =
            partials.reserve(gpu, (batch.partial_count * head_count * (head_dim + 2)).next_power_of_two())?;
        Ok(Self { row_stride: output.row_stride(), values: output.get_memory(gpu), partials, head_count, head_dim })
    }
}

/// The online softmax state of one query.
#[derive(CubeType)]
pub struct SoftmaxState {
    pub max_score: f32,
    /// The sum of `exp2(score - max_score)` over the keys.
    pub denominator: f32,
}

#[cube]
impl AttentionOutput {
    fn get_partial_offset(&self, token: &TokenMetadata, split: usize, head: usize) -> usize {
        ((token.first_partial + split) * self.head_count + head) * (self.head_dim + 2)
    }

    fn store_normalized(&mut self, token: &TokenMetadata, head: usize, channel: usize, sum: f32, denominator: f32) {
        self.values[token.output_row * self.row_stride + head * self.head_dim + channel] = sum * (1.0f32 / denominator);
    }

    /// Stores one channel of a split's result. `sum` is the weighted sum of values, before division by the denominator.
    pub fn store_split(
        &mut self,
        token: &TokenMetadata,
        split: usize,
        head: usize,
        channel: usize,
        sum: f32,
        softmax: SoftmaxState,
    ) {
        if token.split_count == 1 {
            self.store_normalized(token, head, channel, sum, softmax.denominator);
        } else {
            let offset = self.get_partial_offset(token, split, head);
            self.partials[offset + channel] = sum;
            if channel == 0 {
                self.partials[offset + self.head_dim] = softmax.max_score;
                self.partials[offset + self.head_dim + 1] = softmax.denominator;
            }
        }
    }
}

kernel_params! {
    struct MergeParams / MergeArgs {
        metadata: AttentionMetadata / AttentionMetadataArgs,
        output: AttentionOutput / AttentionOutputArgs,
    }
}

/// Merges the partial results of the tokens that have several splits.
pub fn merge_splits(gpu: &Gpu, batch: &AttentionBatch, output: AttentionOutputArgs) -> Result<()> {
    if batch.partial_count == 0 {
        return Ok(());
    }

    let grid_dim = [output.head_count, batch.row_count, output.head_dim.div_ceil(HEAD_BLOCK_DIM)];
    let config = LaunchConfig { grid_dim, block_dim: HEAD_BLOCK_DIM };
    let args = MergeArgs { metadata: batch.to_kernel_args(gpu), output };
    gpu.launch_kernel(merge_splits_kernel::expand, (), config, args)
}

#[cube]
fn merge_splits_kernel(mut params: MergeParams, #[comptime] _variant: ()) {
    let head = CUBE_POS_X as usize;
    let token = params.metadata.load_token(CUBE_POS_Y as usize);
    let channel = CUBE_POS_Z as usize * HEAD_BLOCK_DIM + UNIT_POS_X as usize;
    wait_for_grid_dependency();

    if token.split_count > 1 && channel < params.output.head_dim {
        let mut max_score = MASKED_SCORE.runtime();
        let mut sum = 0f32;
        let mut denominator = 0f32;
        for first_split in range_stepped(0usize, token.split_count, MERGE_UNROLL) {
            #[unroll]
            for index in 0..MERGE_UNROLL {
                let is_valid = first_split + index < token.split_count;
                let split = min(first_split + index, token.split_count - 1);
                let offset = params.output.get_partial_offset(&token, split, head);

                let split_max = params.output.partials[offset + params.output.head_dim];
                let new_max = max(max_score, split_max);
                let rescale = exp2(max_score - new_max);
                let weight = select(is_valid, exp2(split_max - new_max), 0f32);

                sum = fma(params.output.partials[offset + channel], weight, sum * rescale);
                let split_denominator = params.output.partials[offset + params.output.head_dim + 1];
                denominator = fma(split_denominator, weight, denominator * rescale);
                max_score = new_max;
            }
        }
        params.output.store_normalized(&token, head, channel, sum, denominator);
    }
}
