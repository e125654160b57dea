//! Runs one matmul task on the kernel that is selected for each of its projections.

use super::inputs::PreparedInputs;
use super::kernel_selection::{MatmulKernel, Phase};
use super::task::{MatmulTask, RowSums, add_bias};
use super::{gemm, gemm_f32, gemv, gemv_f32, lut};
use crate::cpu::Cpu;
use crate::cpu::buffer::grow_scratch;
use crate::cpu::layout::with_layout;
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::Simd;

/// A thread's scratch memory for the kernels, and the results of its last task.
#[derive(Default)]
pub(super) struct TaskRunner {
    pub gemm: gemm::Scratch,
    gemm_f32: gemm_f32::Scratch,
    /// The results of the task's only projection, or of its gate projection.
    pub sums: Vec<RowSums>,
    /// The results of the task's up projection, if it has one.
    pub up_sums: Vec<RowSums>,
}

impl TaskRunner {
    /// Computes `task` for one projection, or for a gate and an up projection, including their biases.
    #[inline(never)]
    pub fn run_task<S: Simd>(
        &mut self,
        simd: S,
        cpu: &Cpu,
        projections: &[PackedProjection],
        phase: Phase,
        task: &MatmulTask,
        inputs: &PreparedInputs,
    ) {
        for (projection, sums) in projections.iter().zip([&mut self.sums, &mut self.up_sums]) {
            let sums = grow_scratch(sums, task.rows.len());
            match MatmulKernel::select_for_projection(cpu, projection, phase) {
                MatmulKernel::F32 if gemv_f32::supports_task(projection, task) => {
                    with_layout!(float projection.info.format, |L| {
                        gemv_f32::compute_task::<_, L>(simd.to_base(), projection, task, inputs, cpu.prefetch, sums)
                    });
                }
                MatmulKernel::F32 => gemm_f32::compute_task(simd, projection, task, inputs, &mut self.gemm_f32, sums),
                MatmulKernel::PackedGemm => {
                    gemm::compute_task(simd, cpu.isa, projection, task, inputs, &mut self.gemm, sums);
                }
                MatmulKernel::Gemv(block_size) => {
                    let activations = inputs.get_gemv_rows(block_size, &task.rows);
                    with_layout!(integer projection.info.format, |L| {
                        gemv::compute_task::<S, L>(simd, projection, task, activations, cpu.prefetch, sums)
                    });
                }
                MatmulKernel::Lut if const { S::HAS_LOOKUP_64 } => {
                    lut::compute_task(simd, projection, task, inputs.get_lut_rows(&task.rows), cpu.prefetch, sums);
                }
                MatmulKernel::Lut => unreachable!("the LUT kernel requires a 64-byte table lookup instruction"),
            }
            if let Some(bias) = &projection.bias {
                add_bias(simd.to_base(), &bias[task.tiles.clone()], sums);
            }
        }
    }
}
