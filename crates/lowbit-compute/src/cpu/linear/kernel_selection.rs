//! Selects the matmul kernel from the weight format, the instruction set and the phase.

use std::ops::Range;

use lowbit_formats::Format;

use super::quantize::GemvBlockSize;
use super::{gemv, lut};
use crate::cpu::Cpu;
use crate::cpu::isa::with_isa;
use crate::cpu::projection::PackedProjection;

/// Whether an activation row belongs to a prompt token or to a generated token.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Prefill,
    Decode,
}

impl Phase {
    /// Splits `0..row_count` into its non-empty prefill and decode ranges. The prefill rows come first.
    pub fn split_rows(prefill_row_count: usize, row_count: usize) -> impl Iterator<Item = (Self, Range<usize>)> {
        assert!(prefill_row_count <= row_count);
        let ranges = [(Self::Prefill, 0..prefill_row_count), (Self::Decode, prefill_row_count..row_count)];
        ranges.into_iter().filter(|(_, rows)| !rows.is_empty())
    }
}

/// A matmul kernel. Each requires its own representation of the activations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MatmulKernel {
    /// See [`super::gemm_f32`] and [`super::gemv_f32`].
    F32,
    /// See [`super::gemm`].
    PackedGemm,
    /// See [`gemv`].
    Gemv(GemvBlockSize),
    /// See [`lut`].
    Lut,
}

impl MatmulKernel {
    /// The phase selects the kernel and with it the activation quantization. The batch size never does, so results are
    /// batch-invariant.
    pub fn select(cpu: &Cpu, format: Format, phase: Phase) -> Self {
        if cpu.precise || format.is_float() {
            Self::F32
        } else if with_isa!(cpu.isa, |simd| lut::supports_format(simd, format)) {
            Self::Lut
        } else if phase == Phase::Decode || with_isa!(cpu.isa, |simd| gemv::is_faster_for_prefill(simd, format)) {
            Self::Gemv(gemv::get_block_size(format))
        } else {
            Self::PackedGemm
        }
    }

    /// [`MatmulKernel::select`], except that a projection with an `input_scale` requires the f32 kernel.
    pub(super) fn select_for_projection(cpu: &Cpu, projection: &PackedProjection, phase: Phase) -> Self {
        if projection.input_scale.is_some() { Self::F32 } else { Self::select(cpu, projection.info.format, phase) }
    }

    /// Returns the name that is reported to users.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::PackedGemm => "int8 panels",
            Self::Gemv(_) => "int8 direct",
            Self::Lut => "tables",
        }
    }
}
