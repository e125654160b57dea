//! RoPE followed by per-head RMSNorm, for the queries and keys of vision transformers.

use bytemuck::{cast_slice, cast_slice_mut, must_cast};

use crate::cpu::buffer::Buffer;
use crate::cpu::rope::apply_rope;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel, math};
use crate::cpu::{Cpu, Workspace};
use crate::{MIN_HEAD_NORM, QkRopeNorm, RopeAngles, RopeStyle, VISION_HEAD_DIM};

/// Number of coordinates in a learned position.
const AXIS_COUNT: usize = 3;

type Head = [F32x16; VISION_HEAD_DIM / LANES];

pub fn apply_qk_rope_norm<S: Simd>(
    simd: S,
    workspace: &mut Workspace,
    operation: &QkRopeNorm<Cpu>,
    buffer: &mut Buffer,
) {
    let total_head_count = operation.projection_count * operation.head_count;
    assert!(total_head_count * VISION_HEAD_DIM <= buffer.column_count());
    assert!(operation.norm_weights.is_none_or(|weights| weights.shape() == (total_head_count, VISION_HEAD_DIM)));

    // The first channel of each pair gets the negated frequency, which gives its sine the sign that the rotation needs.
    let mut channel_frequencies = [Head::default(); AXIS_COUNT];
    if let Some(RopeAngles::Learned { frequencies, .. }) = operation.rope {
        for (axis, channels) in channel_frequencies.iter_mut().enumerate() {
            for (pair, &frequency) in cast_slice_mut::<_, [f32; 2]>(channels).iter_mut().zip(frequencies.row(axis)) {
                *pair = [-frequency, frequency];
            }
        }
    }

    workspace.for_each_padded_row(buffer, |row, vectors| {
        let heads: &mut [Head] = &mut vectors.as_chunks_mut().0[..total_head_count];
        match operation.rope {
            Some(RopeAngles::Table(table)) => {
                for head in &mut *heads {
                    apply_rope(simd, cast_slice_mut(head), table.row(row), RopeStyle::Neox, 1.0);
                }
            }
            Some(RopeAngles::Learned { positions, .. }) => {
                let positions = cast_slice(&positions.row(row)[..AXIS_COUNT * operation.head_count]);
                apply_learned_rope(simd, positions, &channel_frequencies, heads);
            }
            None => {}
        }
        if let Some(weights) = operation.norm_weights {
            normalize_heads(simd, weights, heads);
        }
    });
}

/// Rotates head `i` of each projection in `heads` by the angles `pi * dot(positions[i], frequencies)`.
fn apply_learned_rope<S: Simd>(
    simd: S,
    positions: &[[f32; AXIS_COUNT]],
    frequencies: &[Head; AXIS_COUNT],
    heads: &mut [Head],
) {
    kernel!(simd, {
        for (head_index, position) in positions.iter().enumerate() {
            for vector in 0..VISION_HEAD_DIM / LANES {
                let mut angle_over_pi = simd.splat(0.0);
                for (&coordinate, frequencies) in position.iter().zip(frequencies) {
                    angle_over_pi =
                        simd.mul_add(simd.splat(coordinate), simd.load(&frequencies[vector]), angle_over_pi);
                }
                let (sin, cos) = math::sin_cos_pi(simd, angle_over_pi);
                for head in heads[head_index..].iter_mut().step_by(positions.len()) {
                    let values = simd.load(&head[vector]);
                    head[vector] = must_cast(simd.mul_add(values, cos, simd.mul(simd.swap_lanes(values, 1), sin)));
                }
            }
        }
    });
}

/// Divides each head by its root mean square and multiplies it by its row of `weights`.
fn normalize_heads<S: Simd>(simd: S, weights: &Buffer, heads: &mut [Head]) {
    kernel!(simd, {
        for (index, head) in heads.iter_mut().enumerate() {
            let mut squares = simd.splat(0.0);
            for values in &*head {
                squares = simd.mul_add(simd.load(values), simd.load(values), squares);
            }
            let l2_norm = math::sum_lanes(simd, squares).sqrt();
            let inverse_rms = simd.splat((VISION_HEAD_DIM as f32).sqrt() / l2_norm.max(MIN_HEAD_NORM));
            for (values, weights) in head.iter_mut().zip(weights.row(index).as_chunks::<LANES>().0) {
                *values = must_cast(simd.mul(simd.mul(simd.load(values), inverse_rms), simd.load(weights)));
            }
        }
    });
}
