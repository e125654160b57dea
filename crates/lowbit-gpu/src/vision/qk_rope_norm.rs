//! Applies RoPE and then QK-norm to query and key heads, in place. Each thread handles one rotated pair of channels.

use cubecl::prelude::*;
use lowbit_compute::{MIN_HEAD_NORM, QkRopeNorm, RopeAngles, RopeStyle, VISION_HEAD_DIM};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::{Buffer, get_optional_view};
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, get_linear_thread_index, kernel_params};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

const PAIRS_PER_HEAD: usize = VISION_HEAD_DIM / 2;
/// The coordinates of a position in [`RopeAngles::Learned`].
const AXIS_COUNT: usize = 3;

kernel_params! {
    struct QkRopeNormParams / QkRopeNormArgs {
        values: MatrixView / MatrixViewArgs,
        /// Heads per projection.
        head_count: usize,
        /// The table of [`RopeAngles::Table`], or the positions of [`RopeAngles::Learned`].
        rope_input: MatrixView / MatrixViewArgs,
        frequencies: MatrixView / MatrixViewArgs,
        norm_weights: MatrixView / MatrixViewArgs,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct QkRopeNormVariant {
    /// A table implies [`RopeStyle::Neox`], and learned angles imply [`RopeStyle::Interleaved`].
    rope_style: Option<RopeStyle>,
    has_norm: bool,
}

pub fn apply_rope_and_norm(gpu: &Gpu, layer: &QkRopeNorm<Gpu>, buffer: &Buffer) -> Result<()> {
    let head_count = layer.head_count;
    let total_head_count = layer.projection_count * head_count;
    let has_min_shape = |operand: &Buffer, row_count, column_count| {
        operand.row_count >= row_count && operand.column_count >= column_count
    };
    assert!(layer.norm_weights.is_none_or(|weights| has_min_shape(weights, total_head_count, VISION_HEAD_DIM)));

    let mut variant = QkRopeNormVariant { rope_style: None, has_norm: layer.norm_weights.is_some() };
    let mut args = QkRopeNormArgs {
        values: buffer.as_view(gpu).slice_columns(0..total_head_count * VISION_HEAD_DIM),
        head_count,
        rope_input: MatrixViewArgs::placeholder(gpu),
        frequencies: MatrixViewArgs::placeholder(gpu),
        norm_weights: get_optional_view(gpu, layer.norm_weights),
    };
    match layer.rope {
        None => {}
        Some(RopeAngles::Table(table)) => {
            assert!(has_min_shape(table, buffer.row_count, VISION_HEAD_DIM));
            variant.rope_style = Some(RopeStyle::Neox);
            args.rope_input = table.as_view(gpu);
        }
        Some(RopeAngles::Learned { positions, frequencies }) => {
            assert!(has_min_shape(positions, buffer.row_count, AXIS_COUNT * head_count));
            assert!(has_min_shape(frequencies, AXIS_COUNT, PAIRS_PER_HEAD));
            variant.rope_style = Some(RopeStyle::Interleaved);
            args.rope_input = positions.as_view(gpu);
            args.frequencies = frequencies.as_view(gpu);
        }
    }

    let config = LaunchConfig::from_thread_count(buffer.row_count * total_head_count * PAIRS_PER_HEAD);
    gpu.launch_kernel(qk_rope_norm_kernel::expand, variant, config, args)
}

#[cube]
fn qk_rope_norm_kernel(mut params: QkRopeNormParams, #[comptime] variant: QkRopeNormVariant) {
    let index = get_linear_thread_index();
    let total_head_count = params.values.column_count / VISION_HEAD_DIM;
    let unclamped_row = index / PAIRS_PER_HEAD / total_head_count;
    let row = min(unclamped_row, params.values.row_count - 1);
    let head = index / PAIRS_PER_HEAD % total_head_count;
    let pair = index % PAIRS_PER_HEAD;
    let is_neox = comptime!(variant.rope_style == Some(RopeStyle::Neox));
    let x_channel = if is_neox { pair } else { 2 * pair };
    let y_channel = if is_neox { pair + PAIRS_PER_HEAD } else { 2 * pair + 1 };

    wait_for_grid_dependency();
    let x = params.values.get(row, head * VISION_HEAD_DIM + x_channel);
    let y = params.values.get(row, head * VISION_HEAD_DIM + y_channel);

    let mut cosine = 1f32;
    let mut sine = 0f32;
    if is_neox {
        cosine = params.rope_input.get(row, x_channel);
        sine = params.rope_input.get(row, y_channel);
    } else if comptime!(variant.rope_style.is_some()) {
        let mut angle_over_pi = 0f32;
        #[unroll]
        for axis in 0..AXIS_COUNT {
            let position = params.rope_input.get(row, head % params.head_count * AXIS_COUNT + axis);
            angle_over_pi = fma(position, params.frequencies.get(axis, pair), angle_over_pi);
        }
        // GPU APIs guarantee the accuracy of sine and cosine only from -pi to pi, so the angle is reduced first.
        let angle = (angle_over_pi - 2.0f32 * fma(angle_over_pi, 0.5f32, 0.5f32).floor()) * std::f32::consts::PI;
        cosine = angle.cos();
        sine = angle.sin();
    }
    let mut rotated_x = x * cosine - y * sine;
    let mut rotated_y = y * cosine + x * sine;

    if comptime!(variant.has_norm) {
        let mut pair_square_sums = Shared::<[f32]>::new_slice(DEFAULT_BLOCK_DIM);
        let thread = UNIT_POS_X as usize;
        pair_square_sums[thread] = fma(rotated_x, rotated_x, rotated_y * rotated_y);
        sync_cube();

        let mut square_sum = 0f32;
        #[unroll]
        for other_pair in 0..PAIRS_PER_HEAD {
            square_sum += pair_square_sums[thread - pair + other_pair];
        }
        let inverse_rms = comptime!((VISION_HEAD_DIM as f32).sqrt()) / max(square_sum.sqrt(), MIN_HEAD_NORM);
        rotated_x *= inverse_rms * params.norm_weights.get(head, x_channel);
        rotated_y *= inverse_rms * params.norm_weights.get(head, y_channel);
    }

    if unclamped_row < params.values.row_count {
        params.values.set(row, head * VISION_HEAD_DIM + x_channel, rotated_x);
        params.values.set(row, head * VISION_HEAD_DIM + y_channel, rotated_y);
    }
}
