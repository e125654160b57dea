//! Portable bidirectional attention in f32: each query attends to every key of its sequence.
//!
//! Each thread holds one query in registers. The threads of a block share a head, so their key and value loads are
//! broadcasts.

use cubecl::prelude::*;
use lowbit_compute::{AttentionBias, BidirectionalAttention, HeadView, REGION_MASK_PENALTY};
use lowbit_formats::Result;

use super::merge::MASKED_SCORE;
use crate::Gpu;
use crate::buffer::{Buffer, CachedIndexBuffer, get_optional_view};
use crate::driver::DeviceMemory;
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::{F32x4, create_zeroed_array};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

const BLOCK_DIM: usize = 64;
/// The maximum number of value channels that a thread accumulates. Wider heads are split along the z axis of the grid,
/// and each split recomputes the scores.
const MAX_VALUE_CHANNELS: usize = 64;
/// The largest head dimension whose query is kept in registers.
const MAX_REGISTER_HEAD_DIM: usize = 96;
/// The number of keys per online softmax step.
const KEY_TILE_SIZE: usize = 4;
/// The cost of one MAC relative to a matmul's, for sizing submissions.
const RELATIVE_MAC_COST: usize = 2;

// The layout of each token's record in `BidirectionalParams::token_metadata`.
const SEQUENCE_START_WORD: usize = 0;
const SEQUENCE_LENGTH_WORD: usize = 1;
const REGION_ID_WORD: usize = 2;
const WORDS_PER_TOKEN: usize = 3;

/// The variant of [`AttentionBias`], without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum BiasKind {
    None,
    Relative,
    Pairwise,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct BidirectionalVariant {
    head_dim: usize,
    value_dim: usize,
    /// Whether every head starts and ends on an [`F32x4`] boundary.
    is_aligned: bool,
    is_varlen: bool,
    bias_kind: BiasKind,
}

kernel_params! {
    /// A [`HeadView`] as a kernel parameter. The offset and strides count f32 elements.
    pub struct HeadOperand / HeadOperandArgs {
        vectors: Box<[F32x4]>,
        column_offset: usize,
        head_stride: usize,
        row_stride: usize,
    }
}

impl<'a> HeadOperandArgs<'a> {
    pub fn new(gpu: &'a Gpu, view: &HeadView<'a, Gpu>, head_count: usize) -> Self {
        let &HeadView { buffer, column_offset, head_stride, head_dim } = view;
        assert!(column_offset + (head_count - 1) * head_stride + head_dim <= buffer.column_count);
        Self { vectors: buffer.get_memory(gpu), column_offset, head_stride, row_stride: buffer.row_stride() }
    }

    fn is_aligned(&self) -> bool {
        [self.column_offset, self.head_stride, self.row_stride].iter().all(|size| size.is_multiple_of(4))
    }
}

#[cube]
impl HeadOperand {
    pub fn load_channel(&self, token: usize, head: usize, channel: usize) -> f32 {
        let index = self.column_offset + token * self.row_stride + head * self.head_stride + channel;
        let vector = self.vectors[index / 4];
        let even = select(index % 4 < 2, vector.extract(0usize), vector.extract(2usize));
        select(index % 2 == 1, select(index % 4 < 2, vector.extract(1usize), vector.extract(3usize)), even)
    }

    /// Loads the four channels from `4 * vector` on. Channels from `head_dim` on are zero, unless `is_aligned` is true,
    /// in which case `vector` is clamped.
    fn load_vector(
        &self,
        token: usize,
        head: usize,
        vector: usize,
        head_dim: usize,
        #[comptime] is_aligned: bool,
    ) -> F32x4 {
        if comptime!(is_aligned) {
            let head_offset = self.column_offset + token * self.row_stride + head * self.head_stride;
            self.vectors[head_offset / 4 + min(vector, head_dim / 4 - 1)]
        } else {
            let mut values = F32x4::empty();
            #[unroll]
            for index in 0..4usize {
                let channel = 4 * vector + index;
                let is_valid = channel < head_dim;
                values
                    .insert(index, select(is_valid, self.load_channel(token, head, min(channel, head_dim - 1)), 0f32));
            }
            values
        }
    }
}

kernel_params! {
    struct BidirectionalParams / BidirectionalArgs {
        queries: HeadOperand / HeadOperandArgs,
        keys: HeadOperand / HeadOperandArgs,
        values: HeadOperand / HeadOperandArgs,
        /// `[tokens, WORDS_PER_TOKEN]`. Only a varlen variant reads it.
        token_metadata: Box<[u32]>,
        /// The number of keys. A varlen variant reads each token's own count from `token_metadata` instead.
        key_count: usize,
        scale: f32,
        /// Added to the score of the last key: the logarithm of the number of tokens that it represents.
        last_key_bias: f32,
        bias: MatrixView / MatrixViewArgs,
        first_query: usize,
        output: MatrixView / MatrixViewArgs,
    }
}

/// The additional inputs of attention over several packed sequences.
#[derive(Clone, Copy)]
struct VarlenInputs<'a> {
    token_metadata: &'a DeviceMemory,
    max_sequence_length: usize,
    bias_kind: BiasKind,
    bias_table: Option<&'a Buffer>,
}

/// Computes attention within each of the concatenated sequences of `lengths` tokens.
pub fn apply_varlen_attention(
    gpu: &Gpu,
    index_buffer: &mut CachedIndexBuffer,
    layer: &BidirectionalAttention<Gpu>,
    lengths: &[usize],
    bias: Option<&AttentionBias<Gpu>>,
    output: &mut Buffer,
) -> Result<()> {
    let head_count = layer.head_count;
    assert_eq!(layer.count_output_rows(), layer.keys.buffer.row_count);
    let max_sequence_length = lengths.iter().copied().max().unwrap_or(0);

    let mut records = Vec::new();
    for &length in lengths {
        let mut record = [0; WORDS_PER_TOKEN];
        record[SEQUENCE_START_WORD] = records.len() as u32;
        record[SEQUENCE_LENGTH_WORD] = length as u32;
        records.resize(records.len() + length, record);
    }

    let mut bias_table = None;
    let bias_kind = match bias {
        None => BiasKind::None,
        Some(&AttentionBias::Relative(table)) => {
            assert!(table.row_count == head_count && 2 * max_sequence_length <= table.column_count + 1);
            bias_table = Some(table);
            BiasKind::Relative
        }
        Some(&AttentionBias::Pairwise { table, region_ids }) => {
            assert_eq!(table.row_count, head_count * table.column_count);
            assert!(lengths.iter().all(|&length| length == table.column_count));
            for (record, &region_id) in records.iter_mut().zip(region_ids) {
                record[REGION_ID_WORD] = region_id.into();
            }
            bias_table = Some(table);
            BiasKind::Pairwise
        }
    };

    let token_metadata = index_buffer.upload_indices(gpu, records.as_flattened())?;
    let varlen = VarlenInputs { token_metadata, max_sequence_length, bias_kind, bias_table };
    launch_attention(gpu, layer, Some(varlen), output)
}

/// Computes attention over a single sequence.
pub fn apply_attention(gpu: &Gpu, layer: &BidirectionalAttention<Gpu>, output: &mut Buffer) -> Result<()> {
    launch_attention(gpu, layer, None, output)
}

fn launch_attention(
    gpu: &Gpu,
    layer: &BidirectionalAttention<Gpu>,
    varlen: Option<VarlenInputs>,
    output: &mut Buffer,
) -> Result<()> {
    let head_count = layer.head_count;
    let head_dim = layer.keys.head_dim;
    let value_dim = layer.values.head_dim;
    let queries = HeadOperandArgs::new(gpu, &layer.queries, head_count);
    let keys = HeadOperandArgs::new(gpu, &layer.keys, head_count);
    let values = HeadOperandArgs::new(gpu, &layer.values, head_count);

    let is_aligned = [queries, keys, values].iter().all(HeadOperandArgs::is_aligned)
        && head_dim.is_multiple_of(4)
        && value_dim.is_multiple_of(4);
    let bias_kind = varlen.map_or(BiasKind::None, |varlen| varlen.bias_kind);
    let variant = BidirectionalVariant { head_dim, value_dim, is_aligned, is_varlen: varlen.is_some(), bias_kind };

    let output_count = layer.count_output_rows();
    output.set_shape(gpu, output_count, head_count * value_dim)?;
    let key_count = varlen.map_or(layer.keys.buffer.row_count, |varlen| varlen.max_sequence_length);
    let split_count = value_dim.div_ceil(MAX_VALUE_CHANNELS);
    let macs_per_query = RELATIVE_MAC_COST * head_count * key_count * (split_count * head_dim + value_dim);

    gpu.split_into_submissions(0..output_count, macs_per_query, |rows| {
        let grid_dim = [rows.len().div_ceil(BLOCK_DIM), head_count, split_count];
        let args = BidirectionalArgs {
            queries,
            keys,
            values,
            token_metadata: varlen.map_or(&gpu.placeholder_buffer, |varlen| varlen.token_metadata),
            key_count,
            scale: layer.scale,
            last_key_bias: (layer.get_last_key_repeat_count() as f32).ln(),
            bias: get_optional_view(gpu, varlen.and_then(|varlen| varlen.bias_table)),
            first_query: rows.start,
            output: output.as_view(gpu).slice_rows(rows),
        };
        let config = LaunchConfig { grid_dim, block_dim: BLOCK_DIM };
        gpu.launch_kernel(bidirectional_attention_f32_kernel::expand, variant, config, args)
    })
}

#[cube]
fn bidirectional_attention_f32_kernel(mut params: BidirectionalParams, #[comptime] variant: BidirectionalVariant) {
    let row = min(ABSOLUTE_POS_X as usize, params.output.row_count - 1);
    let head = CUBE_POS_Y as usize;
    let token = params.first_query + row;
    let first_channel = CUBE_POS_Z as usize * MAX_VALUE_CHANNELS;
    let query_vector_count = comptime!(variant.head_dim.div_ceil(4));
    let value_vector_count = comptime!(variant.value_dim.min(MAX_VALUE_CHANNELS).div_ceil(4));
    let is_query_in_registers = comptime!(variant.head_dim <= MAX_REGISTER_HEAD_DIM);
    let is_aligned = comptime!(variant.is_aligned);
    let head_dim = comptime!(variant.head_dim).runtime();
    let value_dim = comptime!(variant.value_dim).runtime();

    let mut sequence_start = 0usize;
    let mut key_count = params.key_count;
    if comptime!(variant.is_varlen) {
        sequence_start = params.token_metadata[WORDS_PER_TOKEN * token + SEQUENCE_START_WORD] as usize;
        key_count = params.token_metadata[WORDS_PER_TOKEN * token + SEQUENCE_LENGTH_WORD] as usize;
    }

    wait_for_grid_dependency();
    let mut query = Array::<F32x4>::new(query_vector_count);
    #[unroll(is_query_in_registers)]
    for vector in 0..query_vector_count {
        query[vector] = params.queries.load_vector(token, head, vector, head_dim, is_aligned);
    }

    let mut accumulators = create_zeroed_array(comptime!(4 * value_vector_count));
    let mut scores = Array::<f32>::new(KEY_TILE_SIZE);
    let mut max_score = MASKED_SCORE.runtime();
    let mut denominator = 0f32;
    for first_key in range_stepped(0usize, key_count, KEY_TILE_SIZE) {
        let mut new_max = max_score;
        #[unroll]
        for offset in 0..KEY_TILE_SIZE {
            let key = min(first_key + offset, key_count - 1);
            let mut score = 0f32;
            #[unroll(is_query_in_registers)]
            for vector in 0..query_vector_count {
                let query_vector = query[vector];
                let key_vector = params.keys.load_vector(sequence_start + key, head, vector, head_dim, is_aligned);
                #[unroll]
                for index in 0..4usize {
                    score = fma(query_vector.extract(index), key_vector.extract(index), score);
                }
            }

            score = fma(score, params.scale, select(key + 1 == key_count, params.last_key_bias, 0f32));
            if comptime!(variant.bias_kind == BiasKind::Relative) {
                score += params.bias.get(head, params.bias.column_count / 2 + sequence_start + key - token);
            } else if comptime!(variant.bias_kind == BiasKind::Pairwise) {
                let query_region = params.token_metadata[WORDS_PER_TOKEN * token + REGION_ID_WORD];
                let key_region = params.token_metadata[WORDS_PER_TOKEN * (sequence_start + key) + REGION_ID_WORD];
                let is_same_region = query_region == key_region;
                score += params.bias.get(head * key_count + token - sequence_start, key)
                    - select(is_same_region, 0f32, REGION_MASK_PENALTY);
            }
            scores[offset] = score;
            new_max = max(new_max, score);
        }

        let rescale = (max_score - new_max).exp();
        max_score = new_max;
        denominator *= rescale;
        #[unroll]
        for index in 0..comptime!(4 * value_vector_count) {
            accumulators[index] *= rescale;
        }

        #[unroll]
        for offset in 0..KEY_TILE_SIZE {
            let key_row = sequence_start + min(first_key + offset, key_count - 1);
            let weight = select(first_key + offset < key_count, (scores[offset] - new_max).exp(), 0f32);
            denominator += weight;
            #[unroll]
            for vector in 0..value_vector_count {
                let values =
                    params.values.load_vector(key_row, head, first_channel / 4 + vector, value_dim, is_aligned);
                #[unroll]
                for index in 0..4usize {
                    accumulators[4 * vector + index] =
                        fma(weight, values.extract(index), accumulators[4 * vector + index]);
                }
            }
        }
    }

    if (ABSOLUTE_POS_X as usize) < params.output.row_count {
        #[unroll]
        for index in 0..comptime!(variant.value_dim.min(MAX_VALUE_CHANNELS)) {
            if first_channel + index < value_dim {
                params.output.set(row, head * value_dim + first_channel + index, accumulators[index] / denominator);
            }
        }
    }
}
