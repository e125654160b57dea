//! The activations of a linear layer, normalized and then converted to the representation that each kernel requires.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::gemv::{self, GemvActivationStrip};
use super::kernel_selection::{MatmulKernel, Phase};
use super::lut::{self, LutBlock};
use super::quantize::{GEMM_BLOCK_STRIPS, GemmActivationBlock, GemvBlockSize, quantize_for_gemm, quantize_for_gemv};
use crate::RmsNorm;
use crate::cpu::buffer::{Buffer, grow_scratch};
use crate::cpu::disjoint::DisjointSlice;
use crate::cpu::layout::{ActivationStrip, STRIP_COLUMNS};
use crate::cpu::norm::apply_rms_norm;
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::Simd;
use crate::cpu::{Cpu, Workspace};

/// Number of activations that one task quantizes. Smaller tasks do not amortize the scheduling overhead.
const VALUES_PER_TASK: usize = 1 << 14;

/// For each kernel, the range of activation rows that it reads.
#[derive(Clone, Default)]
pub struct KernelRows {
    f32: Range<usize>,
    gemm: Range<usize>,
    /// Indexed by [`GemvBlockSize`].
    gemv: [Range<usize>; 2],
    lut: Range<usize>,
}

impl KernelRows {
    /// Extends the range of each kernel that `projections` use in `phase` to include `rows`.
    pub(in crate::cpu) fn include_rows(
        &mut self,
        cpu: &Cpu,
        projections: &[PackedProjection],
        phase: Phase,
        rows: &Range<usize>,
    ) {
        for projection in projections {
            let range = self.get_mut(MatmulKernel::select_for_projection(cpu, projection, phase));
            *range = if range.end == 0 { rows.clone() } else { range.start.min(rows.start)..range.end.max(rows.end) };
        }
    }

    fn get_mut(&mut self, kernel: MatmulKernel) -> &mut Range<usize> {
        match kernel {
            MatmulKernel::F32 => &mut self.f32,
            MatmulKernel::PackedGemm => &mut self.gemm,
            MatmulKernel::Gemv(block_size) => &mut self.gemv[block_size as usize],
            MatmulKernel::Lut => &mut self.lut,
        }
    }
}

/// The activations in each kernel's representation. Each holds only its range of `rows`, with zero-padded columns.
#[derive(Default)]
pub struct PreparedInputs {
    /// Shape `[strips, rows]`.
    f32: Vec<ActivationStrip>,
    /// Shape `[blocks, rows]`, after a Hadamard transform of each strip.
    gemm: Vec<GemmActivationBlock>,
    /// Shape `[rows, gemv::compute_row_stride(strips)]`, for each [`GemvBlockSize`].
    gemv: [Vec<GemvActivationStrip>; 2],
    /// Shape `[rows, blocks]`.
    lut: Vec<LutBlock>,
    rows: KernelRows,
    strip_count: usize,
}

impl Workspace {
    /// Applies `norm` to the first `column_count` columns of `input`, and stores them in `self.inputs` for the kernels
    /// and rows that `kernel_rows` lists.
    #[allow(unsafe_code)]
    pub fn prepare_inputs<S: Simd>(
        &mut self,
        simd: S,
        input: &Buffer,
        column_count: usize,
        norm: Option<&RmsNorm<Cpu>>,
        kernel_rows: KernelRows,
    ) {
        let strip_count = column_count.div_ceil(STRIP_COLUMNS);
        let gemm_block_count = strip_count.div_ceil(GEMM_BLOCK_STRIPS);
        let gemv_stride = gemv::compute_row_stride(strip_count);
        let lut_block_count = strip_count.div_ceil(lut::BLOCK_STRIPS);

        let inputs = &mut self.inputs;
        inputs.rows = kernel_rows;
        inputs.strip_count = strip_count;
        let rows = &inputs.rows;
        let f32_strips = DisjointSlice::new(grow_scratch(&mut inputs.f32, strip_count * rows.f32.len()));
        let gemm_blocks = DisjointSlice::new(grow_scratch(&mut inputs.gemm, gemm_block_count * rows.gemm.len()));
        for (strips, rows) in inputs.gemv.iter_mut().zip(&rows.gemv) {
            grow_scratch(strips, rows.len() * gemv_stride);
        }
        let gemv_strips = inputs.gemv.each_mut().map(|strips| DisjointSlice::new(strips));
        let lut_blocks = DisjointSlice::new(grow_scratch(&mut inputs.lut, rows.lut.len() * lut_block_count));

        let rows_per_task = VALUES_PER_TASK.div_ceil(column_count);
        self.pool.run_tasks(&mut self.scratch, input.row_count().div_ceil(rows_per_task), |scratch, task_index| {
            for row in task_index * rows_per_task..input.row_count().min((task_index + 1) * rows_per_task) {
                let padded = grow_scratch(&mut scratch.input_row, lut_block_count * lut::BLOCK_STRIPS);
                normalize_and_pad(simd.to_base(), &input.row(row)[..column_count], norm, cast_slice_mut(padded));
                if const { S::HAS_LOOKUP_64 } && rows.lut.contains(&row) {
                    // SAFETY: the range belongs to `row`, and each row belongs to exactly one task.
                    let output =
                        unsafe { lut_blocks.get_mut((row - rows.lut.start) * lut_block_count, lut_block_count) };
                    lut::build_tables(simd, padded, output);
                }

                let strips = &mut padded[..strip_count];
                if rows.f32.contains(&row) {
                    for (strip_index, strip) in strips.iter().enumerate() {
                        // SAFETY: as above.
                        let output =
                            unsafe { f32_strips.get_mut(strip_index * rows.f32.len() + row - rows.f32.start, 1) };
                        output[0] = *strip;
                    }
                }
                for ((block_size, rows), output) in GemvBlockSize::ALL.into_iter().zip(&rows.gemv).zip(&gemv_strips) {
                    if rows.contains(&row) {
                        // SAFETY: as above.
                        let output = unsafe { output.get_mut((row - rows.start) * gemv_stride, gemv_stride) };
                        quantize_for_gemv(simd, block_size, strips.as_flattened(), output.as_flattened_mut());
                    }
                }
                // This comes last, because it transforms `strips` in place.
                if rows.gemm.contains(&row) {
                    for (block, strips) in strips.chunks_mut(GEMM_BLOCK_STRIPS).enumerate() {
                        // SAFETY: as above.
                        let output = unsafe { gemm_blocks.get_mut(block * rows.gemm.len() + row - rows.gemm.start, 1) };
                        quantize_for_gemm(simd, strips, &mut output[0]);
                    }
                }
            }
        });
    }
}

impl PreparedInputs {
    /// Replaces the representation for `kernel` with copies of the `source_rows` of `source`, renumbered as `rows`.
    pub(super) fn gather_rows(
        &mut self,
        source: &Self,
        kernel: MatmulKernel,
        source_rows: &[usize],
        rows: Range<usize>,
    ) {
        *self.rows.get_mut(kernel) = rows;
        self.strip_count = source.strip_count;
        let source_rows = source_rows.iter().map(|&row| row..row + 1);
        match kernel {
            MatmulKernel::F32 => {
                let gather_strip = |strip| source_rows.clone().map(move |row| source.get_f32_strips(strip, &row));
                concat_into(&mut self.f32, (0..source.strip_count).flat_map(gather_strip));
            }
            MatmulKernel::PackedGemm => {
                let gather_block = |block| source_rows.clone().map(move |row| source.get_gemm_blocks(block, &row));
                concat_into(&mut self.gemm, (0..source.strip_count.div_ceil(GEMM_BLOCK_STRIPS)).flat_map(gather_block));
            }
            MatmulKernel::Gemv(block_size) => {
                let strips = source_rows.map(|row| source.get_gemv_rows(block_size, &row));
                concat_into(&mut self.gemv[block_size as usize], strips);
            }
            MatmulKernel::Lut => concat_into(&mut self.lut, source_rows.map(|row| source.get_lut_rows(&row))),
        }
    }

    /// Returns strip `strip_index` of each of `rows`.
    pub(super) fn get_f32_strips(&self, strip_index: usize, rows: &Range<usize>) -> &[ActivationStrip] {
        &self.f32[strip_index * self.rows.f32.len() + rows.start - self.rows.f32.start..][..rows.len()]
    }

    /// Returns block `block_index` of each of `rows`.
    pub(super) fn get_gemm_blocks(&self, block_index: usize, rows: &Range<usize>) -> &[GemmActivationBlock] {
        &self.gemm[block_index * self.rows.gemm.len() + rows.start - self.rows.gemm.start..][..rows.len()]
    }

    pub(super) fn get_gemv_rows(&self, block_size: GemvBlockSize, rows: &Range<usize>) -> &[GemvActivationStrip] {
        let stride = gemv::compute_row_stride(self.strip_count);
        let first_row = self.rows.gemv[block_size as usize].start;
        &self.gemv[block_size as usize][(rows.start - first_row) * stride..][..rows.len() * stride]
    }

    pub(super) fn get_lut_rows(&self, rows: &Range<usize>) -> &[LutBlock] {
        let block_count = self.strip_count.div_ceil(lut::BLOCK_STRIPS);
        &self.lut[(rows.start - self.rows.lut.start) * block_count..][..rows.len() * block_count]
    }
}

fn concat_into<'a, T: Copy + 'a>(output: &mut Vec<T>, slices: impl Iterator<Item = &'a [T]>) {
    output.clear();
    slices.for_each(|slice| output.extend_from_slice(slice));
}

fn normalize_and_pad<S: Simd>(simd: S, values: &[f32], norm: Option<&RmsNorm<Cpu>>, output: &mut [f32]) {
    let (output, padding) = output.split_at_mut(values.len());
    padding.fill(0.0);
    match norm {
        Some(norm) => apply_rms_norm(simd, norm, values, output),
        None => output.copy_from_slice(values),
    }
}
