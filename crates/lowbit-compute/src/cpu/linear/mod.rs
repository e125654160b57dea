//! Linear layers: quantize the activations once, split the matmul into tasks, and run each on the selected kernel.

pub mod dense;
mod dispatch;
mod gemm;
#[cfg(target_arch = "x86_64")]
mod gemm_amx;
mod gemm_f32;
mod gemv;
mod gemv_f32;
mod group_product;
pub mod grouped;
pub mod hadamard;
mod inputs;
mod kernel_selection;
mod lut;
mod output;
pub mod panel;
mod prefetch;
pub mod prepacked;
mod quantize;
pub mod task;

use super::buffer::Buffer;
use super::simd::Simd;
use super::{Cpu, Workspace};
use crate::{Epilogue, Linear};
use grouped::{GroupedMatmul, MatmulProblem};
pub use inputs::{KernelRows, PreparedInputs};
pub use kernel_selection::{MatmulKernel, Phase};
pub use output::OutputWriter;
pub use prefetch::PrefetchConfig;

/// Applies a layer whose matrix holds projections, in parallel.
pub fn apply_linear<S: Simd>(
    simd: S,
    cpu: &Cpu,
    workspace: &mut Workspace,
    layer: &Linear<Cpu>,
    input: &Buffer,
    output: &mut Buffer,
) {
    let projections = layer.matrix.projections();
    let input_size = projections[0].info.column_count;
    assert!(projections.iter().all(|projection| projection.info.column_count == input_size));

    // Each section produces a range of output columns: either one projection, or a gate and an up projection.
    let sections = match layer.epilogue {
        Epilogue::Gate(_) | Epilogue::ClampedSwiglu(_) => {
            assert!(matches!(projections, [gate, up] if gate.info.row_count == up.info.row_count));
            projections.chunks(2)
        }
        Epilogue::Store | Epilogue::Add { .. } | Epilogue::Activation(_) => projections.chunks(1),
    };
    let output_size = sections.clone().map(|section| section[0].info.row_count).sum();
    assert!(!layer.epilogue.accumulates() || output.shape() == (input.row_count(), output_size));
    output.reshape(input.row_count(), output_size);

    let mut problems = Vec::new();
    for (phase, rows) in Phase::split_rows(layer.prefill_row_count, input.row_count()) {
        let mut output_column = 0;
        for projections in sections.clone() {
            problems.push(MatmulProblem {
                projections,
                phase,
                rows: rows.clone(),
                output_row: rows.start,
                output_column,
            });
            output_column += projections[0].info.row_count;
        }
    }

    let matmul = GroupedMatmul { cpu, problems: &problems };
    workspace.prepare_inputs(simd, input, input_size, layer.norm, matmul.collect_kernel_rows());
    matmul.compute_into(simd, workspace, None, &OutputWriter::new(output, layer.epilogue), layer.output_scale);
}
