//! The f32 kernel, for float weights and precise mode. It dequantizes the weights exactly, one strip at a time, and
//! multiplies them by unquantized activations.

use bytemuck::{cast_slice, cast_slice_mut};
use lowbit_formats::format::nvfp4;

use super::inputs::PreparedInputs;
use super::task::{MAX_TASK_TILES, MatmulTask, RowSums};
use crate::cpu::buffer::grow_scratch;
use crate::cpu::layout::{ActivationStrip, DequantizedStrips, STRIP_COLUMNS};
use crate::cpu::matmul::Matmul;
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::Simd;

#[derive(Default)]
pub struct Scratch {
    /// Holds one element, allocated on first use.
    weights: Vec<DequantizedStrips>,
    fake_quantized: Vec<ActivationStrip>,
}

/// Sets `sums` to the product of the task's weight tiles and activation rows.
pub fn compute_task<S: Simd>(
    simd: S,
    projection: &PackedProjection,
    task: &MatmulTask,
    inputs: &PreparedInputs,
    scratch: &mut Scratch,
    sums: &mut [RowSums],
) {
    let weights = &mut grow_scratch(&mut scratch.weights, 1)[0];
    for strip_index in 0..projection.strip_count() {
        projection.dequantize_strips(simd, task.tiles.clone(), strip_index, weights);

        let mut activations = inputs.get_f32_strips(strip_index, &task.rows);
        if let Some(input_scale) = projection.input_scale {
            activations.clone_into(&mut scratch.fake_quantized);
            nvfp4::fake_quantize_activations(cast_slice_mut(&mut scratch.fake_quantized), input_scale);
            activations = &scratch.fake_quantized;
        }

        let matmul = Matmul::new(
            task.rows.len(),
            cast_slice(activations),
            STRIP_COLUMNS,
            weights.as_flattened(),
            MAX_TASK_TILES,
        );
        Matmul { accumulate: strip_index > 0, ..matmul }.compute_into(simd.to_base(), sums.as_flattened_mut());
    }
}
