//! The matmul epilogue: applies the tensor scale and bias, and then stores, accumulates or gates the result.

use std::ops::Range;

use cubecl::prelude::*;
use lowbit_compute::{Activation, Epilogue};
use lowbit_formats::Result;

use super::clamped_swiglu::apply_clamped_swiglu;
use crate::Gpu;
use crate::buffer::Buffer;
use crate::elementwise::ElementwiseOp;
use crate::launch::kernel_params;
use crate::math::{F32x4, apply_activation};
use crate::matrix_view::MatrixViewArgs;
use crate::ptx;
use crate::weights::Matrix;
use crate::weights::layout::PAIRS_PER_TILE;

/// The tensor scale and bias of the low row of a pair, followed by those of the high row.
pub type ScaleBias = F32x4;

/// The forms of [`Epilogue`] that are fused into the matmul kernels. The others use [`apply_unfused_epilogue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EpilogueKind {
    Store,
    Add,
    /// Requires both projections to be in one segment, whose row pairs are then a gate row and an up row.
    Gate(Activation),
}

/// The destination of a matmul.
pub struct MatmulOutput<'a> {
    pub buffer: &'a Buffer,
    pub epilogue_kind: EpilogueKind,
    /// Multiplies each value that is stored or accumulated.
    pub scale: f32,
}

kernel_params! {
    pub struct EpilogueParams / EpilogueArgs {
        output: Box<[f32]>,
        /// The index in `output` of the first token's first result.
        output_offset: usize,
        output_stride: usize,
        token_count: usize,
        weight_row_count: usize,
        pair_count: usize,
        scale_bias: Box<[ScaleBias]>,
        first_tile: usize,
        output_scale: f32,
    }
}

/// The compile-time part of an epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EpilogueVariant {
    pub kind: EpilogueKind,
    /// Whether the kernel is CUDA-only, and may therefore use [`ptx`].
    pub allows_ptx: bool,
}

#[cube]
impl EpilogueParams {
    /// Loads the scales and biases of row pair `pair`, in the segment that starts `tile_offset` tiles after this one.
    pub fn load_scale_bias(&self, tile_offset: usize, pair: usize) -> ScaleBias {
        self.scale_bias[(self.first_tile + tile_offset) * PAIRS_PER_TILE + min(pair, self.pair_count - 1)]
    }

    /// Applies the epilogue to one token's sums for the two rows of `pair`. Padding tokens and rows are skipped.
    pub fn store_pair(
        &mut self,
        token: usize,
        pair: usize,
        scale_bias: ScaleBias,
        low_sum: f32,
        high_sum: f32,
        #[comptime] variant: EpilogueVariant,
    ) {
        if token < self.token_count && pair < self.pair_count {
            let low = fma(low_sum, scale_bias.extract(0usize), scale_bias.extract(1usize));
            let high = fma(high_sum, scale_bias.extract(2usize), scale_bias.extract(3usize));
            let index = self.output_offset + token * self.output_stride + pair;
            match comptime!(variant.kind) {
                EpilogueKind::Gate(activation) => {
                    self.output[index] = apply_activation(low, activation) * high * self.output_scale;
                }
                EpilogueKind::Store | EpilogueKind::Add => {
                    self.store_value(index, low, variant);
                    if pair + self.pair_count < self.weight_row_count {
                        self.store_value(index + self.pair_count, high, variant);
                    }
                }
            }
        }
    }

    fn store_value(&mut self, index: usize, value: f32, #[comptime] variant: EpilogueVariant) {
        if comptime!(variant.kind == EpilogueKind::Store) {
            self.output[index] = value * self.output_scale;
        } else if comptime!(variant.allows_ptx) {
            ptx::atomic_add(&mut self.output, index, value * self.output_scale);
        } else {
            self.output[index] = fma(value, self.output_scale, self.output[index]);
        }
    }
}

/// The rows of an output, and the epilogue that produces them from the results of a matmul with `matrix`.
pub struct EpilogueTarget<'a> {
    pub matrix: &'a Matrix,
    pub epilogue: Epilogue<'a, Gpu>,
    pub output_scale: f32,
    pub output: &'a Buffer,
    pub rows: Range<usize>,
}

impl EpilogueTarget<'_> {
    /// Calls `multiply` with the fused epilogue if there is one. Otherwise, it has `multiply` store its results in
    /// `scratch`, and runs the epilogue in a separate kernel.
    pub fn compute_rows(
        &self,
        gpu: &Gpu,
        scratch: &mut Buffer,
        multiply: impl FnOnce(&MatmulOutput) -> Result<()>,
    ) -> Result<()> {
        let &Self { matrix, epilogue, output_scale, output, ref rows } = self;
        let fused_kind = match epilogue {
            Epilogue::Store => Some(EpilogueKind::Store),
            Epilogue::Add { channel_scales: None } => Some(EpilogueKind::Add),
            Epilogue::Gate(activation) if matrix.segments.len() == 1 => Some(EpilogueKind::Gate(activation)),
            Epilogue::Add { channel_scales: Some(_) }
            | Epilogue::Activation(_)
            | Epilogue::Gate(_)
            | Epilogue::ClampedSwiglu(_) => None,
        };
        if let Some(epilogue_kind) = fused_kind {
            return multiply(&MatmulOutput { buffer: output, epilogue_kind, scale: output_scale });
        }

        scratch.set_shape(gpu, output.row_count, matrix.row_count)?;
        multiply(&MatmulOutput { buffer: scratch, epilogue_kind: EpilogueKind::Store, scale: 1.0 })?;
        let results = scratch.as_view(gpu).slice_rows(rows.clone());
        apply_unfused_epilogue(gpu, epilogue, Some(output_scale), results, output.as_view(gpu).slice_rows(rows.clone()))
    }
}

/// Applies `epilogue` in a separate kernel, to the `results` that a matmul has stored. `output_scale` multiplies each
/// value that is stored or accumulated.
pub fn apply_unfused_epilogue(
    gpu: &Gpu,
    epilogue: Epilogue<Gpu>,
    output_scale: Option<f32>,
    results: MatrixViewArgs,
    output: MatrixViewArgs,
) -> Result<()> {
    let width = output.column_count;
    let store = ElementwiseOp { scale: output_scale, ..ElementwiseOp::default() };
    let operation = match epilogue {
        Epilogue::Store => store,
        Epilogue::Add { channel_scales } => {
            ElementwiseOp { multiplier: channel_scales.map(|scales| scales.as_view(gpu)), accumulates: true, ..store }
        }
        Epilogue::Activation(activation) => ElementwiseOp { activation: Some(activation), ..store },
        Epilogue::Gate(activation) => {
            let up_results = results.slice_columns(width..2 * width);
            ElementwiseOp { activation: Some(activation), multiplier: Some(up_results), ..store }
        }
        Epilogue::ClampedSwiglu(swiglu) => {
            return apply_clamped_swiglu(gpu, swiglu, output_scale.unwrap_or(1.0), results, output);
        }
    };
    operation.apply_to_rows(gpu, results.slice_columns(0..width), output)
}
