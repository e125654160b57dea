//! Linear layers. One kernel packs the activations, and one of four matmul kernels multiplies them by each
//! [`Segment`](crate::weights::Segment).

mod activations;
mod clamped_swiglu;
pub mod epilogue;
pub mod expert_dispatch;
pub mod expert_matmul;
mod gemm_f32;
mod gemm_mma;
mod gemv_f32;
mod gemv_mma;
mod operands;

use std::ops::Range;

use lowbit_compute::{Epilogue, Linear};
use lowbit_formats::{Format, Result};

use crate::buffer::{Buffer, ScratchBuffer};
use crate::norm::apply_rms_norm;
use crate::weights::Matrix;
use crate::{Gpu, GpuIsa};
use activations::{ActivationLayout, Activations};
use epilogue::{EpilogueKind, EpilogueTarget, MatmulOutput};
use gemv_f32::HeadPartition;
use operands::MatmulOperands;

/// Scratch memory for matmuls.
#[derive(Default)]
pub struct LinearWorkspace {
    packed_activations: ScratchBuffer,
    /// The results of a matmul whose epilogue runs as a separate kernel.
    unfused_results: Buffer,
    /// The input of a matrix with an input transform, before and after that transform.
    normalized_input: Buffer,
    transformed_input: Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatmulKernel {
    /// Exactly dequantized weights times f32 activations, for decode.
    GemvF32,
    /// Exactly dequantized weights times f32 activations, for prefill.
    GemmF32,
    /// BF16 on tensor cores, for decode.
    GemvMma,
    /// BF16 on tensor cores, for prefill.
    GemmMma,
}

impl MatmulKernel {
    /// Selects a kernel by phase and never by token count, so that results are batch-invariant.
    pub fn select_kernel(gpu: &Gpu, format: Format, is_prefill: bool) -> Self {
        let uses_tensor_cores = gpu.has_tensor_cores() && format != Format::F32;
        match (uses_tensor_cores, is_prefill) {
            (false, false) => Self::GemvF32,
            (false, true) => Self::GemmF32,
            (true, false) => Self::GemvMma,
            (true, true) => Self::GemmMma,
        }
    }

    /// Returns the name that is reported to users.
    pub fn get_name(self, isa: GpuIsa) -> &'static str {
        match self {
            Self::GemvF32 => "f32",
            Self::GemmF32 => "f32 tiles",
            Self::GemvMma => "bf16 direct",
            Self::GemmMma if isa == GpuIsa::Wgmma => "bf16 warpgroup panels",
            Self::GemmMma => "bf16 panels",
        }
    }

    fn get_activation_layout(self) -> ActivationLayout {
        match self {
            Self::GemvF32 | Self::GemmF32 => ActivationLayout::RowMajorF32,
            Self::GemvMma => ActivationLayout::MmaFragments,
            Self::GemmMma => ActivationLayout::SwizzledTiles,
        }
    }

    fn launch_matmul(self, gpu: &Gpu, operands: MatmulOperands) -> Result<()> {
        match self {
            Self::GemvF32 => gemv_f32::launch_gemv(gpu, operands, HeadPartition::SINGLE_HEAD, None),
            Self::GemmF32 => gemm_f32::launch_gemm(gpu, operands),
            Self::GemvMma => gemv_mma::launch_gemv(gpu, operands, None),
            Self::GemmMma => gemm_mma::launch_gemm(gpu, operands),
        }
    }
}

/// Returns the number of output columns of a layer with `matrix` and `epilogue`.
pub fn get_output_width(matrix: &Matrix, epilogue: Epilogue<Gpu>) -> usize {
    match epilogue {
        Epilogue::Store | Epilogue::Add { .. } | Epilogue::Activation(_) => matrix.row_count,
        Epilogue::Gate(_) | Epilogue::ClampedSwiglu(_) => {
            assert!(matrix.projection_count == 2 && matrix.row_count.is_multiple_of(2));
            matrix.row_count / 2
        }
    }
}

/// A linear layer applied to a range of input rows. The results go to the same rows of the output.
pub struct Matmul<'a> {
    /// Its `prefill_row_count` counts from `rows.start`.
    pub layer: &'a Linear<'a, Gpu>,
    pub input: &'a Buffer,
    pub rows: Range<usize>,
    /// Forces [`MatmulKernel::GemvF32`], even if the GPU has tensor cores.
    pub is_exact: bool,
}

impl<'a> Matmul<'a> {
    /// Covers every row of `input`.
    pub fn new(layer: &'a Linear<'a, Gpu>, input: &'a Buffer) -> Self {
        Self { layer, input, rows: 0..input.row_count, is_exact: false }
    }

    /// Sets the shape of `output`, unless the layer accumulates into it, and then computes it.
    pub fn compute_output(&self, gpu: &Gpu, workspace: &mut LinearWorkspace, output: &mut Buffer) -> Result<()> {
        if !self.layer.epilogue.accumulates() {
            output.set_shape(gpu, self.input.row_count, get_output_width(self.layer.matrix, self.layer.epilogue))?;
        }
        self.compute_rows(gpu, workspace, output)
    }

    /// Computes `self.rows` of `output`, which must already have its shape.
    pub fn compute_rows(&self, gpu: &Gpu, workspace: &mut LinearWorkspace, output: &Buffer) -> Result<()> {
        let Self { layer, input, rows, .. } = self;
        assert!(input.column_count >= layer.matrix.column_count && rows.end <= input.row_count);
        assert_eq!(output.row_count, input.row_count);
        assert_eq!(output.column_count, get_output_width(layer.matrix, layer.epilogue));

        let LinearWorkspace { packed_activations, unfused_results, normalized_input, transformed_input } = workspace;
        let activations = self.transform_input(gpu, normalized_input, transformed_input)?;
        let &Linear { matrix, epilogue, output_scale, .. } = self.layer;
        let target = EpilogueTarget { matrix, epilogue, output_scale, output, rows: rows.clone() };
        target.compute_rows(gpu, unfused_results, |output| {
            self.multiply_segments(gpu, &activations, packed_activations, output)
        })
    }

    /// Returns the activations to multiply. If the matrix has an input transform, they are written to `transformed`.
    fn transform_input<'b>(
        &'b self,
        gpu: &Gpu,
        normalized: &mut Buffer,
        transformed: &'b mut Buffer,
    ) -> Result<Activations<'b>> {
        let &Linear { norm, matrix, .. } = self.layer;
        let column_count = matrix.column_count;
        let activations = Activations { input: self.input, rows: self.rows.clone(), column_count, norm };
        let Some(transform) = &matrix.input_transform else { return Ok(activations) };

        let mut source = self.input.as_view(gpu).slice_rows(self.rows.clone()).slice_columns(0..column_count);
        if let Some(norm) = norm {
            normalized.set_shape(gpu, self.rows.len(), column_count)?;
            apply_rms_norm(gpu, norm, column_count, source, normalized.as_view(gpu))?;
            source = normalized.as_view(gpu);
        }
        transformed.set_shape(gpu, self.input.row_count, column_count)?;
        transform.transform_rows(gpu, source, transformed.as_view(gpu).slice_rows(self.rows.clone()))?;
        Ok(Activations { input: transformed, norm: None, ..activations })
    }

    fn multiply_segments(
        &self,
        gpu: &Gpu,
        activations: &Activations,
        scratch: &mut ScratchBuffer,
        output: &MatmulOutput,
    ) -> Result<()> {
        let &Linear { matrix, prefill_row_count, .. } = self.layer;
        let column_count = matrix.column_count;
        let prefill_end = self.rows.end.min(self.rows.start + prefill_row_count);

        for is_prefill in [true, false] {
            let phase_rows = if is_prefill { self.rows.start..prefill_end } else { prefill_end..self.rows.end };
            for segment in &matrix.segments {
                let kernel = if self.is_exact || segment.input_scale.is_some() {
                    MatmulKernel::GemvF32
                } else {
                    MatmulKernel::select_kernel(gpu, segment.layout.format, is_prefill)
                };
                gpu.split_into_submissions(phase_rows.clone(), segment.row_count * column_count, |rows| {
                    let activations = Activations { rows: rows.clone(), ..*activations };
                    let packed =
                        activations.pack_rows(gpu, kernel.get_activation_layout(), segment.input_scale, scratch)?;
                    kernel.launch_matmul(gpu, MatmulOperands::new(gpu, segment, packed, output, rows))
                })?;
            }
        }
        Ok(())
    }
}

/// A batched matmul: each of the equally sized projections of `matrix` is one head, with its own input row.
///
/// `input` is `[token_count * head_count, matrix.column_count]`, and `output` becomes
/// `[token_count, matrix.row_count]`.
pub fn multiply_per_head(
    gpu: &Gpu,
    workspace: &mut LinearWorkspace,
    matrix: &Matrix,
    input: &Buffer,
    output: &mut Buffer,
) -> Result<()> {
    let head_count = matrix.projection_count;
    let column_count = matrix.column_count;
    let token_count = input.row_count / head_count;
    assert!(matrix.input_transform.is_none());
    assert!(input.column_count == column_count && matrix.row_count.is_multiple_of(head_count));

    output.set_shape(gpu, token_count, matrix.row_count)?;
    let output = MatmulOutput { buffer: output, epilogue_kind: EpilogueKind::Store, scale: 1.0 };
    let partition = HeadPartition { head_count, rows_per_head: matrix.row_count / head_count };

    gpu.split_into_submissions(0..token_count, matrix.row_count * column_count, |tokens| {
        let rows = tokens.start * head_count..tokens.end * head_count;
        let activations = Activations { input, rows, column_count, norm: None };
        let packed =
            activations.pack_rows(gpu, ActivationLayout::RowMajorF32, None, &mut workspace.packed_activations)?;
        for segment in &matrix.segments {
            let operands = MatmulOperands::new(gpu, segment, packed, &output, tokens.clone());
            gemv_f32::launch_gemv(gpu, operands, partition, None)?;
        }
        Ok(())
    })
}
