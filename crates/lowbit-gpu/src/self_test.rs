//! The checks that run when a GPU is opened: that it runs kernels at all, and that its tensor-core kernels are correct.

use std::sync::Arc;

use lowbit_compute::{
    AllocationKind, Attention, AttentionGroup, Device, GqaCacheShape, KvCacheLayout, Linear, PAGE_TOKENS, Projection,
    Sequence, Step,
};
use lowbit_formats::{Error, Format, MatrixInfo, QuantizedRows, Result};

use crate::buffer::Buffer;
use crate::context::Context;
use crate::{Gpu, GpuIsa, GpuOptions, copy};

/// Rounding both operands to BF16 causes a relative error of about 0.003. A misplaced operand causes one near 1.
const MAX_RELATIVE_ERROR: f32 = 0.02;

/// Kernels that have one implementation for each instruction set.
#[derive(Clone, Copy)]
enum KernelFamily {
    DecodeMatmul,
    PrefillMatmul,
    Attention,
}

impl KernelFamily {
    const ALL: [Self; 3] = [Self::DecodeMatmul, Self::PrefillMatmul, Self::Attention];

    fn name(self) -> &'static str {
        match self {
            Self::DecodeMatmul => "decode matmul",
            Self::PrefillMatmul => "prefill matmul",
            Self::Attention => "attention",
        }
    }

    /// Runs a small problem with fixed inputs, and returns its output.
    fn run_problem(self, gpu: &Gpu) -> Result<Vec<f32>> {
        let output = match self {
            Self::DecodeMatmul => run_matmul(gpu, 1, false)?,
            Self::PrefillMatmul => run_matmul(gpu, 150, true)?,
            Self::Attention => run_attention(gpu)?,
        };
        let mut values = Vec::new();
        gpu.download(&output, 0..output.row_count, &mut values)?;
        Ok(values)
    }
}

impl Gpu {
    /// Runs a small problem on each family of kernels that has a tensor-core version, and returns an error unless the
    /// results agree with those of the portable kernels in precise mode.
    pub fn verify_kernels(&self) -> Result<()> {
        let precise_options = GpuOptions { precise: true, ..GpuOptions::default() };
        let reference = Self::from_context(self.context.clone(), GpuIsa::Portable, precise_options)?;
        for family in KernelFamily::ALL {
            let error = compute_relative_error(&family.run_problem(self)?, &family.run_problem(&reference)?);
            if error.is_nan() || error > MAX_RELATIVE_ERROR {
                return Err(Error::Runtime(format!(
                    "the {} kernel for {} differs from the portable kernel by a relative error of {error:.3}",
                    self.isa,
                    family.name()
                )));
            }
        }
        Ok(())
    }

    /// Returns a device with the fastest instruction set that passes [`Gpu::verify_kernels`].
    pub(crate) fn select_verified_isa(context: &Arc<Context>, options: GpuOptions) -> Result<Self> {
        let adapter = &context.adapter;
        for &isa in adapter.isas.iter().filter(|&&isa| isa != GpuIsa::Portable && !options.precise) {
            let gpu = Self::from_context(context.clone(), isa, options)?;
            match gpu.verify_kernels() {
                Ok(()) => return Ok(gpu),
                Err(Error::DeviceLost(message)) => {
                    return Err(Error::DeviceLost(format!(
                        "{adapter} failed in the test of its {isa} kernels, which selecting the portable instruction set \
                         avoids: {message}"
                    )));
                }
                Err(error) => tracing::warn!("not using {isa} on {adapter}: {error}"),
            }
        }
        Self::from_context(context.clone(), GpuIsa::Portable, options)
    }

    /// Copies a known pattern with a kernel. Some drivers accept launches, run nothing, and read back zeros.
    pub(crate) fn verify_copy(&self) -> Result<()> {
        const WORD_COUNT: usize = 1000;
        let expected = Vec::from_iter((1..=WORD_COUNT).map(hash_index));
        let mut actual = [0; WORD_COUNT];

        let source = self.upload_to_new_memory(&expected)?;
        let destination = self.upload_to_new_memory(&actual)?;
        copy::copy_words(self, &source, 0..WORD_COUNT, &destination, 0)?;
        self.driver().download_words(&destination, 0, &mut actual)?;

        if expected != actual {
            return Err(Error::DeviceLost(format!("{} returned wrong results from a test kernel", self.adapter())));
        }
        Ok(())
    }
}

fn hash_index(index: usize) -> u32 {
    let product = (index as u32).wrapping_mul(0x9E37_79B9);
    (product ^ product >> 16).wrapping_mul(0x85EB_CA6B)
}

/// Returns `len` pseudo-random values in `-1.0..=1.0`.
fn generate_values(len: usize) -> Vec<f32> {
    Vec::from_iter((1..=len).map(|index| hash_index(index).cast_signed() as f32 / i32::MAX as f32))
}

fn create_input(gpu: &Gpu, row_count: usize, column_count: usize) -> Buffer {
    let mut buffer = Buffer::default();
    gpu.upload(&generate_values(row_count * column_count), column_count, &mut buffer);
    buffer
}

fn run_matmul(gpu: &Gpu, token_count: usize, is_prefill: bool) -> Result<Buffer> {
    const ROW_COUNT: usize = 150;
    /// Gives more K tiles than the GEMV has warps, and than the GEMM has pipeline stages.
    const COLUMN_COUNT: usize = 1280;

    let info =
        MatrixInfo { format: Format::Nvfp4, row_count: ROW_COUNT, column_count: COLUMN_COUNT, tensor_scale: 0.01 };
    let weights = QuantizedRows::quantize(info, &generate_values(ROW_COUNT * COLUMN_COUNT));
    let matrix = gpu.load_matrix(&[Projection::new(&weights)], AllocationKind::Evictable)?;
    let layer = Linear { prefill_row_count: if is_prefill { token_count } else { 0 }, ..Linear::new(&matrix) };
    let mut output = Buffer::default();
    gpu.apply_linear(&layer, &create_input(gpu, token_count, COLUMN_COUNT), &mut output);
    Ok(output)
}

fn run_attention(gpu: &Gpu) -> Result<Buffer> {
    const CACHE: GqaCacheShape = GqaCacheShape::new(1, 2, 64);
    const HEAD_COUNT: usize = 4;
    const TOKEN_COUNT: usize = 100;

    let group = AttentionGroup { layout: KvCacheLayout::Gqa(CACHE), head_count: HEAD_COUNT, index_top_k: None };
    let pages = (0..TOKEN_COUNT.div_ceil(PAGE_TOKENS)).map(|_| gpu.allocate_kv_page(group.layout, None).map(Arc::new));
    let mut pages = pages.collect::<Result<Vec<_>>>()?;
    let sequence = Sequence {
        pages: &mut pages,
        cached_token_count: 0,
        new_token_count: TOKEN_COUNT,
        output_count: TOKEN_COUNT,
        is_prefill: true,
    };
    let mut metadata = Default::default();
    let mut step = Step::begin(gpu, group, vec![sequence], &mut metadata);

    let layer = Attention::new(CACHE, 0, HEAD_COUNT);
    let qkv = create_input(gpu, TOKEN_COUNT, layer.compute_columns().column_count);
    let mut output = Buffer::default();
    gpu.apply_attention(&layer, &qkv, &mut step, &mut output);
    Ok(output)
}

/// Returns the L2 norm of `actual - expected`, divided by that of `expected`. It is NaN if both are all zeros.
fn compute_relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let square_error: f32 = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
    (square_error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}
