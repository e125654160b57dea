//! Multiplies the output of attention by the sigmoid of gates in its input.

use cubecl::prelude::*;
use lowbit_compute::HeadColumns;
use lowbit_formats::Result;

use super::merge::{AttentionOutput, AttentionOutputArgs};
use super::metadata::{AttentionBatch, AttentionMetadata, AttentionMetadataArgs};
use crate::Gpu;
use crate::buffer::Buffer;
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::sigmoid;
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

kernel_params! {
    struct GateParams / GateArgs {
        metadata: AttentionMetadata / AttentionMetadataArgs,
        /// Starts at the first gate of the first head.
        gates: MatrixView / MatrixViewArgs,
        /// The number of tokens, which exceeds that of the rows of `gates` if those are the output rows.
        token_count: usize,
        head_stride: usize,
        /// The number of gates per head: its `head_dim`, or 1.
        gate_count: usize,
        output: AttentionOutput / AttentionOutputArgs,
    }
}

/// `input` has one row per token of `batch`, or one per output row.
pub fn apply_output_gate(
    gpu: &Gpu,
    batch: &AttentionBatch,
    input: &Buffer,
    gates: HeadColumns,
    output: AttentionOutputArgs,
) -> Result<()> {
    let args = GateArgs {
        metadata: batch.to_kernel_args(gpu),
        gates: input.as_view(gpu).slice_columns(gates.start..gates.get_range(output.head_count - 1).end),
        token_count: batch.row_count,
        head_stride: gates.stride,
        gate_count: gates.width,
        output,
    };
    let config = LaunchConfig::from_matrix_shape(batch.row_count, output.head_count * output.head_dim);
    gpu.launch_kernel(gate_output_kernel::expand, (), config, args)
}

#[cube]
fn gate_output_kernel(mut params: GateParams, #[comptime] _variant: ()) {
    let row = CUBE_POS_Y as usize;
    let column = ABSOLUTE_POS_X as usize;
    let head = column / params.output.head_dim;
    let token = params.metadata.load_token(row);
    wait_for_grid_dependency();

    if token.split_count > 0 && head < params.output.head_count {
        let gate_row = select(params.gates.row_count == params.token_count, row, token.output_row);
        let gate_column = head * params.head_stride + min(column % params.output.head_dim, params.gate_count - 1);
        let index = token.output_row * params.output.row_stride + column;
        params.output.values[index] *= sigmoid(params.gates.get(gate_row, gate_column));
    }
}
