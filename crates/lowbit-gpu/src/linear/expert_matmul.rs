//! The matmul of decode tokens with the experts that they are routed to.

use lowbit_compute::{Epilogue, RmsNorm};
use lowbit_formats::Result;

use super::activations::Activations;
use super::epilogue::{EpilogueTarget, MatmulOutput};
use super::expert_dispatch::ExpertDispatchArgs;
use super::gemv_f32::HeadPartition;
use super::operands::MatmulOperands;
use super::{LinearWorkspace, MatmulKernel, gemv_f32, gemv_mma};
use crate::Gpu;
use crate::buffer::{Buffer, ScratchBuffer};
use crate::driver::DeviceMemory;
use crate::weights::{Matrix, Segment};

/// The experts whose weights share one allocation, and which one launch can therefore cover.
pub struct ExpertGroupWeights<'a> {
    /// The segment of the expert at the start of the allocation.
    pub first_segment: &'a Segment,
    /// See [`ExpertDispatchArgs::tile_offsets`].
    pub tile_offsets: &'a DeviceMemory,
}

/// Multiplies decode tokens by the experts that they are routed to, without reading the routing back to the host.
pub struct ExpertMatmul<'a> {
    pub groups: &'a [ExpertGroupWeights<'a>],
    /// That of any expert. All have the same shape.
    pub matrix: &'a Matrix,
    /// Has one row per token, or one row per assignment.
    pub input: &'a Buffer,
    pub norm: Option<&'a RmsNorm<Gpu>>,
    /// See [`ExpertDispatchArgs::assignments`].
    pub assignments: &'a DeviceMemory,
    pub epilogue: Epilogue<'a, Gpu>,
}

impl ExpertMatmul<'_> {
    /// Computes `output`, which must already have one row per assignment.
    pub fn compute_rows(&self, gpu: &Gpu, workspace: &mut LinearWorkspace, output: &Buffer) -> Result<()> {
        let LinearWorkspace { packed_activations, unfused_results, .. } = workspace;
        let &Self { matrix, epilogue, .. } = self;
        let target = EpilogueTarget { matrix, epilogue, output_scale: 1.0, output, rows: 0..output.row_count };
        target.compute_rows(gpu, unfused_results, |output| self.multiply_groups(gpu, packed_activations, output))
    }

    fn multiply_groups(&self, gpu: &Gpu, scratch: &mut ScratchBuffer, output: &MatmulOutput) -> Result<()> {
        let &Self { groups, input, norm, assignments, .. } = self;
        let assignment_count = output.buffer.row_count;
        let activations = Activations { input, rows: 0..input.row_count, column_count: input.column_count, norm };
        let select_kernel =
            |group: &ExpertGroupWeights| MatmulKernel::select_kernel(gpu, group.first_segment.layout.format, false);

        for groups in groups.chunk_by(|a, b| select_kernel(a) == select_kernel(b)) {
            let kernel = select_kernel(&groups[0]);
            let packed = activations.pack_rows(gpu, kernel.get_activation_layout(), None, scratch)?;

            for &ExpertGroupWeights { first_segment, tile_offsets } in groups {
                let assignments_per_input = assignment_count / input.row_count;
                let dispatch = Some(ExpertDispatchArgs { assignments, tile_offsets, assignments_per_input });
                let operands = MatmulOperands::new(gpu, first_segment, packed, output, 0..assignment_count);

                // There are few assignments, so the whole launch counts as one item.
                let mac_count = assignment_count * first_segment.row_count * input.column_count;
                gpu.split_into_submissions(0..1, mac_count, |_| {
                    if kernel == MatmulKernel::GemvMma {
                        gemv_mma::launch_gemv(gpu, operands, dispatch)
                    } else {
                        gemv_f32::launch_gemv(gpu, operands, HeadPartition::SINGLE_HEAD, dispatch)
                    }
                })?;
            }
        }
        Ok(())
    }
}
