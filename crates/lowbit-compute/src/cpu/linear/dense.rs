//! Dense linear layers in int16, quantized like attention's operands, or in f32 in precise mode. They run on the
//! calling thread.
//!
//! Int8 is too coarse for a small encoder: quantizing its weights alone can lower an embedding's cosine similarity to
//! the reference by 0.001.

use bytemuck::{cast_slice, cast_slice_mut, must_cast};
use rayon::prelude::*;

use super::output::{OutputRegion, OutputWriter, RowTarget};
use super::task::{MAX_TASK_TILES, RowSums};
use crate::Linear;
use crate::cpu::Cpu;
use crate::cpu::attention::quantize::{pack_i16, quantize_to_i16};
use crate::cpu::buffer::{Buffer, copy_padded, grow_scratch};
use crate::cpu::matmul::{MAX_TILE_ROWS, Matmul, Operand};
use crate::cpu::norm::apply_rms_norm;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};

/// Width of a weight panel, in vectors.
const PANEL_VECTORS: usize = MAX_TASK_TILES;
/// Number of outputs in a weight panel.
const PANEL_OUTPUTS: usize = PANEL_VECTORS * LANES;
/// Number of tokens whose sums are buffered before the epilogue.
const BLOCK_TOKENS: usize = 4 * MAX_TILE_ROWS;

pub struct DenseMatrix {
    output_size: usize,
    input_size: usize,
    panels: Vec<DensePanel>,
}

/// The weights of [`PANEL_OUTPUTS`] outputs, with one output per lane.
struct DensePanel {
    /// [`Operand`] vectors with shape `[depth, PANEL_VECTORS]`.
    weights: Vec<F32x16>,
    scales: [F32x16; PANEL_VECTORS],
    biases: [F32x16; PANEL_VECTORS],
}

/// Scratch memory for the quantized activations.
#[derive(Default)]
pub struct Scratch {
    /// Shape `[tokens, vectors per row]`.
    inputs: Vec<F32x16>,
    /// Shape `[tokens]`.
    scales: Vec<f32>,
    normalized_row: Vec<f32>,
}

/// Writes `row` to `output` as [`Operand::Scalar`] elements of `V`, and returns their scale.
fn quantize_row<S: Simd, V: Operand>(simd: S, row: &[f32], output: &mut [F32x16]) -> f32 {
    copy_padded(row, output);
    if const { V::IS_QUANTIZED } {
        kernel!(simd, {
            let scale = quantize_to_i16(simd, output);
            pack_i16(simd, output);
            scale
        })
    } else {
        1.0
    }
}

impl DensePanel {
    /// Packs `weights`, which has one row of `input_size` values for each of up to [`PANEL_OUTPUTS`] `biases`.
    fn new<S: Simd, V: Operand>(simd: S, weights: &[f32], biases: &[f32], input_size: usize) -> Self {
        let zeros = [F32x16::default(); PANEL_VECTORS];
        let mut panel =
            Self { weights: zeros.repeat(input_size.div_ceil(V::VALUES_PER_LANE)), scales: zeros, biases: zeros };
        copy_padded(biases, &mut panel.biases);

        let mut quantized_row = vec![F32x16::default(); input_size.div_ceil(LANES)];
        for (lane, row) in weights.chunks(input_size).enumerate() {
            cast_slice_mut(&mut panel.scales)[lane] = quantize_row::<S, V>(simd, row, &mut quantized_row);
            let columns = cast_slice_mut::<_, [u32; PANEL_OUTPUTS]>(&mut panel.weights);
            columns.iter_mut().zip(cast_slice(&quantized_row)).for_each(|(column, &element)| column[lane] = element);
        }
        panel
    }

    /// Converts the first `input_scales.len()` rows of `sums` from raw dot products to f32 results.
    fn apply_scales_and_biases<S: Simd, V: Operand>(&self, simd: S, input_scales: &[f32], sums: &mut [RowSums]) {
        kernel!(simd, {
            for (row_sums, &input_scale) in sums.iter_mut().zip(input_scales) {
                for (vector, sum) in row_sums.iter_mut().enumerate() {
                    let product = if V::IS_QUANTIZED { simd.int_to_f32(simd.load_int(sum)) } else { simd.load(sum) };
                    let scale = simd.mul(simd.load(&self.scales[vector]), simd.splat(input_scale));
                    *sum = must_cast(simd.mul_add(product, scale, simd.load(&self.biases[vector])));
                }
            }
        });
    }
}

impl DenseMatrix {
    /// Packs `weights`, of shape `[outputs, inputs]`, for the operand type `V`.
    pub fn new<S: Simd, V: Operand>(simd: S, weights: &[f32], biases: &[f32]) -> Self {
        let pack_panel =
            |weights: &[f32], biases: &[f32], input_size| DensePanel::new::<S, V>(simd, weights, biases, input_size);
        Self::from_panels(weights, biases, &pack_panel)
    }

    /// Takes `pack_panel` as a trait object, so that the parallel iterator is instantiated only once.
    fn from_panels(weights: &[f32], biases: &[f32], pack_panel: &PackPanelFn) -> Self {
        assert!(weights.len().is_multiple_of(biases.len()));
        let input_size = weights.len() / biases.len();
        let chunks = weights.par_chunks(PANEL_OUTPUTS * input_size).zip(biases.par_chunks(PANEL_OUTPUTS));
        let panels = chunks.map(|(weights, biases)| pack_panel(weights, biases, input_size)).collect();
        Self { output_size: biases.len(), input_size, panels }
    }

    /// Applies `layer`, whose matrix is `self`. `V` must be the operand type that the matrix was created with.
    pub fn apply_linear<S: Simd, V: Operand>(
        &self,
        simd: S,
        scratch: &mut Scratch,
        layer: &Linear<Cpu>,
        input: &Buffer,
        output: &mut Buffer,
    ) {
        let token_count = input.row_count();
        assert!(!layer.epilogue.is_gated(), "a gate needs two projections; a dense matrix has one");
        assert!(!layer.epilogue.accumulates() || output.shape() == (token_count, self.output_size));
        output.reshape(token_count, self.output_size);

        let input_stride = self.input_size.div_ceil(LANES);
        let inputs = grow_scratch(&mut scratch.inputs, token_count * input_stride);
        let input_scales = grow_scratch(&mut scratch.scales, token_count);
        for (token, (row, scale)) in inputs.chunks_mut(input_stride).zip(&mut *input_scales).enumerate() {
            let mut values = &input.row(token)[..self.input_size];
            if let Some(norm) = layer.norm {
                let normalized = grow_scratch(&mut scratch.normalized_row, self.input_size);
                apply_rms_norm(simd.to_base(), norm, values, normalized);
                values = normalized;
            }
            *scale = quantize_row::<_, V>(simd.to_base(), values, row);
        }

        let writer = OutputWriter::new(output, layer.epilogue);
        let sums = &mut [[F32x16::default(); PANEL_VECTORS]; BLOCK_TOKENS];
        for (panel, first_column) in self.panels.iter().zip((0..).step_by(PANEL_OUTPUTS)) {
            let blocks = inputs.chunks(BLOCK_TOKENS * input_stride).zip(input_scales.chunks(BLOCK_TOKENS));
            for ((inputs, input_scales), first_token) in blocks.zip((0..).step_by(BLOCK_TOKENS)) {
                let row_count = input_scales.len();
                let weights = cast_slice(&panel.weights);
                Matmul::<V>::new(row_count, cast_slice(inputs), input_stride * LANES, weights, PANEL_VECTORS)
                    .compute_into(simd, sums.as_flattened_mut());
                panel.apply_scales_and_biases::<_, V>(simd.to_base(), input_scales, sums);

                let region = OutputRegion {
                    row_count,
                    get_target: map_consecutive_rows(first_token, layer.output_scale),
                    columns: first_column..self.output_size.min(first_column + PANEL_OUTPUTS),
                };
                // SAFETY: only this thread has access to `writer`.
                #[allow(unsafe_code)]
                unsafe {
                    writer.write_region(simd.to_base(), sums, &[], &region);
                }
            }
        }
    }
}

/// Maps row `i` of a block to output row `first_row + i`.
fn map_consecutive_rows(first_row: usize, scale: f32) -> impl Fn(usize) -> RowTarget {
    move |index| RowTarget { row: first_row + index, scale }
}

/// [`DensePanel::new`] for one instruction set and operand type.
type PackPanelFn<'a> = dyn Fn(&[f32], &[f32], usize) -> DensePanel + Sync + 'a;
