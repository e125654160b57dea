//! Device functions that apply a norm and then RoPE to one head of one token, using a block of [`HEAD_BLOCK_DIM`]
//! threads.

use cubecl::prelude::*;
use lowbit_compute::{HeadColumns, QkNormScope, RmsNorm, RopeStyle};

use super::kv_layout::ChannelPair;
use crate::Gpu;
use crate::buffer::{Buffer, get_optional_memory};
use crate::launch::kernel_params;
use crate::math::{block_reduce_sum, compute_inverse_rms};

pub const HEAD_BLOCK_DIM: usize = 64;

#[derive(Clone, Copy)]
pub enum HeadNorm<'a> {
    Rms {
        norm: &'a RmsNorm<Gpu>,
        scope: QkNormScope,
    },
    /// Subtracts the head's mean before `norm`, and adds `bias` after it.
    Layer {
        norm: &'a RmsNorm<Gpu>,
        bias: &'a Buffer,
    },
}

impl<'a> HeadNorm<'a> {
    /// Creates an RMSNorm of each head separately.
    pub fn from_rms_norm(norm: &'a RmsNorm<Gpu>) -> Self {
        Self::Rms { norm, scope: QkNormScope::Head }
    }
}

/// Equally spaced heads in each row of a buffer, with the norm and RoPE to apply to them.
#[derive(Clone, Copy)]
pub struct HeadSlice<'a> {
    pub columns: HeadColumns,
    pub head_count: usize,
    pub norm: Option<HeadNorm<'a>>,
    /// `None` if the heads are not rotated.
    pub rope_style: Option<RopeStyle>,
}

impl<'a> HeadSlice<'a> {
    /// Creates a slice with no norm and no RoPE.
    pub fn new(columns: HeadColumns, head_count: usize) -> Self {
        Self { columns, head_count, norm: None, rope_style: None }
    }

    /// Creates a slice of one head, with no norm and no RoPE.
    pub fn from_single_head(start: usize, width: usize) -> Self {
        Self::new(HeadColumns { start, stride: width, width }, 1)
    }

    pub fn get_variant(&self) -> NormRopeVariant {
        NormRopeVariant {
            has_norm: self.norm.is_some(),
            is_layer_norm: matches!(self.norm, Some(HeadNorm::Layer { .. })),
            normalizes_all_heads: matches!(self.norm, Some(HeadNorm::Rms { scope: QkNormScope::AllHeads, .. })),
            rope_style: self.rope_style,
        }
    }

    /// Checks that the heads fit in `input`, and returns their kernel arguments.
    pub fn to_kernel_args(self, gpu: &'a Gpu, input: &HeadInputArgs) -> HeadsArgs<'a> {
        let Self { columns, head_count, norm, rope_style } = self;
        let (norm, bias, weight_count) = match norm {
            None => (None, None, 0),
            Some(HeadNorm::Rms { norm, scope: QkNormScope::Head }) => (Some(norm), None, columns.width),
            Some(HeadNorm::Rms { norm, scope: QkNormScope::AllHeads }) => {
                (Some(norm), None, head_count * columns.width)
            }
            Some(HeadNorm::Layer { norm, bias }) => (Some(norm), Some(bias), columns.width),
        };
        let weight = norm.map(|norm| &norm.weight);
        assert!(weight.into_iter().chain(bias).all(|vector| vector.column_count == weight_count));
        assert!(columns.get_range(head_count - 1).end <= input.row_stride);
        assert!(rope_style.is_none() || (2..=columns.width).contains(&input.rope_dim));

        HeadsArgs {
            first_column: columns.start,
            head_stride: columns.stride,
            head_dim: columns.width,
            head_count,
            norm_weight: get_optional_memory(gpu, weight),
            norm_bias: get_optional_memory(gpu, bias),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }
}

/// The compile-time part of a [`HeadSlice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NormRopeVariant {
    has_norm: bool,
    is_layer_norm: bool,
    normalizes_all_heads: bool,
    rope_style: Option<RopeStyle>,
}

kernel_params! {
    /// The run-time part of a [`HeadSlice`].
    pub struct Heads / HeadsArgs {
        first_column: usize,
        head_stride: usize,
        head_dim: usize,
        head_count: usize,
        norm_weight: Box<[f32]>,
        norm_bias: Box<[f32]>,
        epsilon: f32,
    }
}

kernel_params! {
    /// The activations that contain the heads.
    pub struct HeadInput / HeadInputArgs {
        values: Box<[f32]>,
        row_stride: usize,
        /// `[tokens, rope_dim]`: the cosines and then the sines of each token's angles.
        rope_table: Box<[f32]>,
        /// RoPE applies to the first `rope_dim` channels of a head.
        rope_dim: usize,
    }
}

impl<'a> HeadInputArgs<'a> {
    pub fn new(gpu: &'a Gpu, input: &'a Buffer, rope_table: Option<&'a Buffer>) -> Self {
        assert!(
            rope_table.is_none_or(|table| table.row_count >= input.row_count && table.column_count.is_multiple_of(2))
        );
        Self {
            values: input.get_memory(gpu),
            row_stride: input.row_stride(),
            rope_table: get_optional_memory(gpu, rope_table),
            rope_dim: rope_table.map_or(0, |table| table.column_count),
        }
    }
}

/// Reads the channels of one head, with the norm and RoPE applied.
#[derive(CubeType)]
pub struct HeadReader {
    /// The index of the head's first channel in [`HeadInput::values`].
    offset: usize,
    /// The index of the head's first channel in [`Heads::norm_weight`].
    weight_offset: usize,
    /// The index of the token's row in [`HeadInput::rope_table`].
    rope_offset: usize,
    mean: f32,
    inverse_rms: f32,
    #[cube(comptime)]
    variant: NormRopeVariant,
}

#[cube]
impl HeadReader {
    /// Computes the norm statistics of `head` in `input_row`. Every thread of the block must call this.
    pub fn new(
        input: &HeadInput,
        heads: &Heads,
        input_row: usize,
        rope_row: usize,
        head: usize,
        #[comptime] variant: NormRopeVariant,
    ) -> HeadReader {
        let thread = UNIT_POS_X as usize;
        let row_offset = input_row * input.row_stride + heads.first_column;
        let offset = row_offset + head * heads.head_stride;
        let mut weight_offset = 0usize;
        let mut mean = 0f32;
        let mut inverse_rms = 1f32;

        if comptime!(variant.is_layer_norm) {
            let mut sum = 0f32;
            for channel in range_stepped(thread, heads.head_dim, HEAD_BLOCK_DIM) {
                sum += input.values[offset + channel];
            }
            mean = block_reduce_sum::<f32>(sum, HEAD_BLOCK_DIM) / f32::cast_from(heads.head_dim);
        }

        if comptime!(variant.has_norm) {
            let mut channel_count = heads.head_dim;
            if comptime!(variant.normalizes_all_heads) {
                channel_count *= heads.head_count;
                weight_offset = head * heads.head_dim;
            }
            let mut square_sum = 0f32;
            for channel in range_stepped(thread, channel_count, HEAD_BLOCK_DIM) {
                let index = if comptime!(variant.normalizes_all_heads) {
                    row_offset + channel / heads.head_dim * heads.head_stride + channel % heads.head_dim
                } else {
                    offset + channel
                };
                let value = input.values[index] - mean;
                square_sum = fma(value, value, square_sum);
            }
            let mean_square = block_reduce_sum::<f32>(square_sum, HEAD_BLOCK_DIM) / f32::cast_from(channel_count);
            inverse_rms = compute_inverse_rms(mean_square + heads.epsilon);
        }

        HeadReader { offset, weight_offset, rope_offset: rope_row * input.rope_dim, mean, inverse_rms, variant }
    }

    fn read_normalized(&self, input: &HeadInput, heads: &Heads, channel: usize) -> f32 {
        let mut value = input.values[self.offset + channel];
        if comptime!(self.variant.has_norm) {
            value = (value - self.mean) * self.inverse_rms * heads.norm_weight[self.weight_offset + channel];
        }
        if comptime!(self.variant.is_layer_norm) {
            value += heads.norm_bias[channel];
        }
        value
    }

    /// Returns zero if `channel` is not below `head_dim`.
    fn read_channel(&self, input: &HeadInput, heads: &Heads, channel: usize) -> f32 {
        let mut value = self.read_normalized(input, heads, min(channel, heads.head_dim - 1));

        if comptime!(self.variant.rope_style.is_some()) {
            // Channels outside the RoPE range load too, so that no load is serialized behind a branch.
            let angle_count = input.rope_dim / 2;
            let rope_channel = min(channel, input.rope_dim - 1);
            let mut angle = rope_channel / 2;
            let mut paired_channel = rope_channel ^ 1;
            if comptime!(self.variant.rope_style == Some(RopeStyle::Neox)) {
                angle = select(rope_channel < angle_count, rope_channel, rope_channel - angle_count);
                paired_channel = select(rope_channel < angle_count, angle + angle_count, angle);
            }

            let cosine = input.rope_table[self.rope_offset + angle];
            let sine = input.rope_table[self.rope_offset + angle_count + angle];
            let sine_term =
                self.read_normalized(input, heads, paired_channel) * select(rope_channel < paired_channel, -sine, sine);
            value = select(channel == rope_channel, fma(value, cosine, sine_term), value);
        }
        select(channel < heads.head_dim, value, 0f32)
    }

    pub fn read_pair(&self, input: &HeadInput, heads: &Heads, pair: usize) -> ChannelPair {
        ChannelPair {
            even: self.read_channel(input, heads, 2 * pair),
            odd: self.read_channel(input, heads, 2 * pair + 1),
        }
    }
}
