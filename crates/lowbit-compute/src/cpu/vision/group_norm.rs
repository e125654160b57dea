//! GroupNorm over a whole feature map.

use bytemuck::cast_slice_mut;

use crate::cpu::activation::apply_activation_in_place;
use crate::cpu::buffer::Buffer;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};
use crate::cpu::{Cpu, Workspace};
use crate::{Activation, LayerNorm};

/// Number of rows in a partial sum. It is fixed, so that the result does not depend on the thread count.
const ROWS_PER_TASK: usize = 4096;

/// Per-channel sums over the rows from `first_row`. They are f64, because a group has millions of values.
struct PartialSums {
    first_row: usize,
    sums: Vec<f64>,
    square_sums: Vec<f64>,
}

/// GroupNorm with known statistics, as the per-channel affine map `value * scale + shift`.
#[derive(Default)]
struct ChannelAffine {
    scales: Vec<f32>,
    shifts: Vec<f32>,
}

pub fn apply_group_norm<S: Simd>(
    simd: S,
    workspace: &mut Workspace,
    norm: &LayerNorm<Cpu>,
    group_count: usize,
    activation: Option<Activation>,
    input: &Buffer,
    output: &mut Buffer,
) {
    let (row_count, channel_count) = input.shape();
    assert!(channel_count.is_multiple_of(group_count) && norm.affine.column_count() == channel_count);
    let partial_sums = compute_partial_sums(simd, workspace, input);
    let ChannelAffine { scales, shifts } = &compute_channel_affine(norm, group_count, row_count, &partial_sums);

    output.reshape(row_count, channel_count);
    workspace.for_each_padded_row(output, |row, vectors| {
        let values = cast_slice_mut::<F32x16, f32>(vectors).iter_mut().zip(input.row(row));
        kernel!(simd, {
            for ((output, value), (scale, shift)) in values.zip(scales.iter().zip(shifts)) {
                *output = value * scale + shift;
            }
        });
        if let Some(activation) = activation {
            apply_activation_in_place(simd, activation, &mut vectors[..channel_count.div_ceil(LANES)]);
        }
    });
}

fn compute_partial_sums<S: Simd>(simd: S, workspace: &mut Workspace, input: &Buffer) -> Vec<PartialSums> {
    let (row_count, channel_count) = input.shape();
    let mut tasks = Vec::from_iter((0..row_count).step_by(ROWS_PER_TASK).map(|first_row| PartialSums {
        first_row,
        sums: vec![0.0; channel_count],
        square_sums: vec![0.0; channel_count],
    }));
    workspace.pool.for_each(&mut workspace.scratch, &mut tasks, |_, task| {
        let rows = task.first_row..row_count.min(task.first_row + ROWS_PER_TASK);
        let sums = &mut task.sums[..];
        let square_sums = &mut task.square_sums[..];
        kernel!(simd, {
            for row in rows {
                for ((sum, square_sum), &value) in sums.iter_mut().zip(&mut *square_sums).zip(input.row(row)) {
                    *sum += f64::from(value);
                    *square_sum += f64::from(value) * f64::from(value);
                }
            }
        });
    });
    tasks
}

fn compute_channel_affine(
    norm: &LayerNorm<Cpu>,
    group_count: usize,
    row_count: usize,
    partial_sums: &[PartialSums],
) -> ChannelAffine {
    let weight = norm.affine.row(0);
    let bias = norm.affine.row(1);
    let group_size = weight.len() / group_count;
    let value_count = (row_count * group_size) as f64;

    let mut affine = ChannelAffine::default();
    for first_channel in (0..weight.len()).step_by(group_size) {
        let channels = first_channel..first_channel + group_size;
        let sum: f64 = partial_sums.iter().flat_map(|partial| &partial.sums[channels.clone()]).sum();
        let square_sum: f64 = partial_sums.iter().flat_map(|partial| &partial.square_sums[channels.clone()]).sum();
        let mean = sum / value_count;
        let std_dev = ((square_sum / value_count - mean * mean).max(0.0) + f64::from(norm.epsilon)).sqrt();
        for channel in channels {
            let scale = f64::from(weight[channel]) / std_dev;
            affine.scales.push(scale as f32);
            affine.shifts.push((f64::from(bias[channel]) - mean * scale) as f32);
        }
    }
    affine
}
