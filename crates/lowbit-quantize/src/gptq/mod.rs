//! GPTQ: quantizes a matrix so as to minimize the error of its outputs on the calibration inputs.
//!
//! Each column's quantization error is propagated to the columns that are not yet quantized, and each block's scale is
//! searched inside that loop. A *position* is an index into the permuted column order of a [`HessianFactorization`].
//!
//! There is no coordinate descent on the codes afterwards, because it overfits: on SmolLM2-135M in NVFP4 it lowers the
//! calibration loss by 6% and raises the held-out KL divergence by 4%.

mod codebook;
mod factorization;
mod scale_search;
#[cfg(test)]
mod tests;

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, Mat, MatRef, Par};
use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use lowbit_formats::format::grid::BlockQuantType;
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, Result, WeightSource};
use rayon::prelude::*;

use codebook::Codebook;
use factorization::ROWS_PER_TASK;
pub use factorization::{Damping, HessianFactorization};
use scale_search::{LANE_COUNT, MAX_BLOCK_SIZE, search_block_scale};

/// Positions whose targets receive the error feedback of all later positions in one matmul (GPTQ's lazy batch update).
const PANEL_WIDTH: usize = 256;

/// An update of the float weights, applied before quantization, that compensates for the errors of earlier matrices.
pub enum ErrorCorrection {
    /// The weights are quantized as they are.
    None,
    /// A `[columns, columns]` matrix `M` fitted to the error in the inputs: the weights `W` become `W + W M`.
    Inputs(Mat<f32>),
    /// A `[rows, columns]` matrix `Δ` fitted to the error in the outputs: the weights `W` become `W + Δ`.
    Outputs(Mat<f32>),
}

/// Quantizes `weights` to the format and tensor scale of `info`.
pub fn quantize_gptq(
    weights: &dyn WeightSource,
    info: MatrixInfo,
    hessian: &HessianFactorization,
    correction: &ErrorCorrection,
) -> Result<QuantizedRows> {
    let quantize_rows = match info.format {
        Format::Nf3 => quantize_rows::<codebook::Nf3>,
        Format::Nvfp4 => quantize_rows::<codebook::Nvfp4>,
        Format::BlockQuant(BlockQuantType::Iq4Xs) => quantize_rows::<codebook::Iq4Xs>,
        Format::BlockQuant(BlockQuantType::Q5_0) => quantize_rows::<codebook::Q5_0>,
        Format::BlockQuant(BlockQuantType::Q6K) => quantize_rows::<codebook::Q6K>,
        Format::Int8 => quantize_rows::<codebook::Int8>,
        other => panic!("GPTQ has no codebook for the format {other}"),
    };

    let mut output = QuantizedRows::zeroed(info);
    let code_chunks = output.codes.par_chunks_mut(ROWS_PER_TASK * info.row_code_bytes());
    let scale_chunks = output.scales.par_chunks_mut(ROWS_PER_TASK * info.row_scale_bytes());
    code_chunks.zip(scale_chunks).enumerate().try_for_each(|(task_index, (codes, scales))| {
        let rows = task_index * ROWS_PER_TASK..info.row_count.min((task_index + 1) * ROWS_PER_TASK);
        let float_weights = weights.read_rows(rows.clone())?.dequantize();
        let targets = compute_targets(&float_weights, rows.clone(), hessian, correction);
        let quantized = quantize_rows(&float_weights, targets, MatrixInfo { row_count: rows.len(), ..info }, hessian);
        codes.copy_from_slice(&quantized.codes);
        scales.copy_from_slice(&quantized.scales);
        Ok(())
    })?;
    Ok(output)
}

/// Returns the initial GPTQ targets, `Lᵀ w` for each corrected row `w`, as `[rows, positions]`.
///
/// The row count is padded with zero rows to a multiple of [`LANE_COUNT`].
fn compute_targets(
    float_weights: &[f32],
    rows: Range<usize>,
    hessian: &HessianFactorization,
    correction: &ErrorCorrection,
) -> Mat<f32> {
    let column_count = float_weights.len() / rows.len();
    let padded_row_count = rows.len().next_multiple_of(LANE_COUNT);

    // The copy changes the layout from row-major to column-major, so it is tiled.
    let original = MatRef::from_row_major_slice(float_weights, rows.len(), column_count);
    let mut corrected = Mat::zeros(rows.len(), column_count);
    for first_row in (0..rows.len()).step_by(LANE_COUNT) {
        let row_count = LANE_COUNT.min(rows.len() - first_row);
        corrected.subrows_mut(first_row, row_count).copy_from(original.subrows(first_row, row_count));
    }
    match correction {
        ErrorCorrection::None => {}
        ErrorCorrection::Inputs(map) => matmul(&mut corrected, Accum::Add, original, map, 1.0, Par::Seq),
        ErrorCorrection::Outputs(delta) => corrected += delta.subrows(rows.start, rows.len()),
    }

    let mut permuted = Mat::zeros(padded_row_count, hessian.permutation.len());
    for (position, column) in hessian.enumerate_columns(column_count) {
        permuted.col_as_slice_mut(position)[..rows.len()].copy_from_slice(corrected.col_as_slice(column));
    }

    let mut targets = Mat::zeros(padded_row_count, hessian.permutation.len());
    let dense = BlockStructure::Rectangular;
    let unit_lower = BlockStructure::UnitTriangularLower;
    triangular::matmul(&mut targets, dense, Accum::Add, &permuted, dense, &hessian.ldl, unit_lower, 1.0, Par::Seq);
    targets
}

/// Runs GPTQ over the permuted columns from last to first, overwriting each target in `workspace` with its dequantized
/// weight.
fn quantize_rows<C: Codebook>(
    float_weights: &[f32],
    mut workspace: Mat<f32>,
    info: MatrixInfo,
    hessian: &HessianFactorization,
) -> QuantizedRows {
    let super_block_count = info.column_count.div_ceil(C::SUPER_BLOCK_SIZE);
    let super_scales = Mat::from_fn(workspace.nrows(), super_block_count, |row, super_block| {
        let row_weights = float_weights.chunks(info.column_count).nth(row);
        let weights = row_weights.and_then(|weights| weights.chunks(C::SUPER_BLOCK_SIZE).nth(super_block));
        weights.map_or(1.0, |weights| C::compute_super_scale(weights, info.tensor_scale))
    });
    let mut quantizer = RowQuantizer {
        info,
        codes: vec![0; info.row_count * info.padded_column_count()],
        scales: vec![0; info.row_count * info.row_scale_bytes()],
        super_scales,
    };

    // Updates the targets at `pending` with the dequantized weights at `pending.end..end`.
    let apply_feedback = |workspace: &mut Mat<f32>, pending: Range<usize>, end: usize| {
        let columns = workspace.subcols_mut(pending.start, end - pending.start);
        let (targets, dequantized) = columns.split_at_col_mut(pending.len());
        let coefficients = hessian.ldl.submatrix(pending.end, pending.start, end - pending.end, pending.len());
        matmul(targets, Accum::Add, dequantized.as_ref(), coefficients, -1.0, Par::Seq);
    };

    let position_count = hessian.permutation.len();
    for panel_start in (0..position_count).step_by(PANEL_WIDTH).rev() {
        let panel_end = position_count.min(panel_start + PANEL_WIDTH);
        apply_feedback(&mut workspace, panel_start..panel_end, position_count);
        for block_start in (panel_start..panel_end).step_by(C::BLOCK_SIZE).rev() {
            apply_feedback(&mut workspace, block_start..block_start + C::BLOCK_SIZE, panel_end);
            dispatch!(Level::new(), simd => {
                quantizer.quantize_block::<_, C>(simd, &mut workspace, block_start, hessian)
            });
        }
    }
    QuantizedRows::from_codes(info, &quantizer.codes, quantizer.scales)
}

/// The codes and scales of one task's rows, filled in block by block.
struct RowQuantizer {
    info: MatrixInfo,
    /// One unpacked code per weight, as `[rows, padded columns]`.
    codes: Vec<u8>,
    /// The scale bytes of each row, in the format's layout.
    scales: Vec<u8>,
    /// `[padded rows, super-blocks]`
    super_scales: Mat<f32>,
}

impl RowQuantizer {
    /// Quantizes the block at position `block_start` in every row, and writes its dequantized weights to `workspace`.
    #[inline(always)]
    fn quantize_block<S: Simd, C: Codebook>(
        &mut self,
        simd: S,
        workspace: &mut Mat<f32>,
        block_start: usize,
        hessian: &HessianFactorization,
    ) {
        let diagonal_block = hessian.extract_diagonal_block(block_start, C::BLOCK_SIZE);
        let columns = &hessian.permutation[block_start..block_start + C::BLOCK_SIZE];
        let block_index = columns[0] / C::BLOCK_SIZE;
        let first_column = block_index * C::BLOCK_SIZE;
        if first_column >= self.info.column_count {
            // The whole block is padding.
            return;
        }
        let padded_column_count = self.info.padded_column_count();
        let row_scale_bytes = self.info.row_scale_bytes();
        let super_scales = self.super_scales.col_as_slice(first_column / C::SUPER_BLOCK_SIZE);

        let mut block = [f32x16::splat(simd, 0.0); MAX_BLOCK_SIZE];
        for first_row in (0..workspace.nrows()).step_by(LANE_COUNT) {
            let super_scale = f32x16::from_slice(simd, &super_scales[first_row..][..LANE_COUNT]);
            for (k, targets) in block[..C::BLOCK_SIZE].iter_mut().enumerate() {
                *targets =
                    f32x16::from_slice(simd, &workspace.col_as_slice(block_start + k)[first_row..][..LANE_COUNT]);
            }
            let scale = search_block_scale::<S, C>(&diagonal_block, super_scale, &mut block);

            let mut block_codes = [[0; LANE_COUNT]; MAX_BLOCK_SIZE];
            for (k, &levels) in block[..C::BLOCK_SIZE].iter().enumerate() {
                let dequantized = levels * (scale * super_scale);
                dequantized.store_slice(&mut workspace.col_as_slice_mut(block_start + k)[first_row..][..LANE_COUNT]);
                let column_codes = &mut block_codes[columns[k] % C::BLOCK_SIZE];
                for (code, level) in column_codes.iter_mut().zip(<[f32; LANE_COUNT]>::from(levels)) {
                    *code = C::encode_level(level);
                }
            }

            for (lane, row) in (first_row..self.info.row_count.min(first_row + LANE_COUNT)).enumerate() {
                let row_codes = &mut self.codes[row * padded_column_count + first_column..][..C::BLOCK_SIZE];
                row_codes.iter_mut().zip(&block_codes).for_each(|(code, column_codes)| *code = column_codes[lane]);
                C::store_scale(scale[lane], super_scale[lane], block_index, &mut self.scales[row * row_scale_bytes..]);
            }
        }
    }
}
