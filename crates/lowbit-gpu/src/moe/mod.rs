//! Mixture-of-experts (MoE) layers. Routing runs on the device, and produces one **assignment** per token and expert.
//!
//! A small decode batch then runs on [`StackedExperts`] without synchronizing with the host. Otherwise the host
//! downloads the assignments, fetches the experts, and runs each expert on all of its tokens. Both paths give
//! bit-identical results.

mod routing;
pub mod stacked_experts;

use cubecl::prelude::*;
use lowbit_compute::{Epilogue, ExpertStore, Experts, Linear};
use lowbit_formats::Result;

use crate::buffer::Buffer;
use crate::copy::gather_rows;
use crate::launch::{LaunchConfig, MAX_GRID_DIM, kernel_params};
use crate::linear::expert_matmul::ExpertMatmul;
use crate::linear::{Matmul, get_output_width};
use crate::math::U32x2;
use crate::ptx::wait_for_grid_dependency;
use crate::{Gpu, TemporaryBuffers, Workspace};
use routing::WORDS_PER_ASSIGNMENT;
use stacked_experts::StackedExperts;

/// Device dispatch reads an expert's weights once per assignment. Above this average number of assignments per expert,
/// that costs more than synchronizing with the host.
const MAX_ASSIGNMENTS_PER_EXPERT: usize = 2;

/// Implements [`Device::apply_moe`](lowbit_compute::Device::apply_moe).
pub fn apply_moe(gpu: &Gpu, workspace: &mut Workspace, layer: &Experts<Gpu>, residual: &mut Buffer) -> Result<()> {
    let experts_per_token = layer.router.routing.experts_per_token;
    let assignment_count = residual.row_count * experts_per_token;
    if assignment_count == 0 {
        return Ok(());
    }

    // The router's matmul is exact, because near ties between experts are common and the router is small.
    let router = Linear { norm: layer.router.norm, ..Linear::new(layer.router.matrix) };
    let router_matmul = Matmul { is_exact: true, ..Matmul::new(&router, layer.router.input.unwrap_or(residual)) };
    let logits = &mut workspace.temporaries.input;
    router_matmul.compute_output(gpu, &mut workspace.linear, logits)?;
    let assignments = workspace.expert_assignments.reserve(gpu, WORDS_PER_ASSIGNMENT * assignment_count)?;
    routing::route_tokens(gpu, &layer.router, layer.output_scale, logits, assignments)?;

    let max_assignment_count = MAX_GRID_DIM.min(MAX_ASSIGNMENTS_PER_EXPERT * logits.column_count);
    let is_small_decode = layer.prefill_row_count == 0 && assignment_count <= max_assignment_count;
    workspace.temporaries.output.set_shape(gpu, assignment_count, residual.column_count)?;
    let input = layer.input.unwrap_or(residual);
    let sorted_rows = match layer.stacked_experts {
        Some(experts) if is_small_decode => {
            dispatch_on_device(gpu, workspace, layer, experts, input)?;
            None
        }
        Some(experts) => Some(dispatch_on_host(gpu, workspace, layer, experts, input)?),
        None => Some(dispatch_on_host(gpu, workspace, layer, layer.store, input)?),
    };

    let args = CombineArgs {
        assignments: workspace.expert_assignments.get_memory(gpu),
        sorted_rows: match &sorted_rows {
            Some(rows) => workspace.index_buffer.upload_indices(gpu, rows)?,
            None => &gpu.placeholder_buffer,
        },
        experts_per_token,
        expert_outputs: workspace.temporaries.output.get_memory(gpu),
        residual: residual.get_memory(gpu),
        row_stride: residual.row_stride(),
    };
    let config = LaunchConfig::from_matrix_shape(residual.row_count, args.row_stride);
    gpu.launch_kernel(combine_experts_kernel::expand, sorted_rows.is_some(), config, args)
}

/// Writes the expert outputs to `workspace.temporaries.output`, in assignment order.
fn dispatch_on_device(
    gpu: &Gpu,
    workspace: &mut Workspace,
    layer: &Experts<Gpu>,
    experts: &StackedExperts,
    input: &Buffer,
) -> Result<()> {
    let TemporaryBuffers { intermediate, output, .. } = &mut workspace.temporaries;
    let assignments = workspace.expert_assignments.get_memory(gpu);
    let first_expert = experts.get_first_expert();
    intermediate.set_shape(gpu, output.row_count, first_expert.down.column_count)?;

    let gate_up = ExpertMatmul {
        groups: &experts.list_gate_up_groups(),
        matrix: &first_expert.gate_up,
        input,
        norm: layer.norm,
        assignments,
        epilogue: layer.activation.to_epilogue(),
    };
    gate_up.compute_rows(gpu, &mut workspace.linear, intermediate)?;

    let down = ExpertMatmul {
        groups: &experts.list_down_groups(),
        matrix: &first_expert.down,
        input: intermediate,
        norm: None,
        assignments,
        epilogue: Epilogue::Store,
    };
    down.compute_rows(gpu, &mut workspace.linear, output)
}

/// Writes the expert outputs to `workspace.temporaries.output`, sorted by expert, and returns each assignment's row in
/// it.
fn dispatch_on_host(
    gpu: &Gpu,
    workspace: &mut Workspace,
    layer: &Experts<Gpu>,
    store: &dyn ExpertStore<Gpu>,
    input: &Buffer,
) -> Result<Vec<u32>> {
    let TemporaryBuffers { input: sorted_input, intermediate, output } = &mut workspace.temporaries;
    let assignment_count = output.row_count;
    let mut words = vec![0; WORDS_PER_ASSIGNMENT * assignment_count];
    gpu.driver().download_words(workspace.expert_assignments.get_memory(gpu), 0, &mut words)?;
    let get_expert_id = |assignment: usize| words[WORDS_PER_ASSIGNMENT * assignment] as usize;
    let get_token = |assignment: usize| assignment / layer.router.routing.experts_per_token;

    // The sort is stable, so each expert's prefill tokens still come before its decode tokens.
    let mut sorted_assignments = Vec::from_iter(0..assignment_count);
    sorted_assignments.sort_by_key(|&assignment| get_expert_id(assignment));
    let token_rows = sorted_assignments.iter().map(|&assignment| Some(get_token(assignment)));
    gather_rows(gpu, &mut workspace.index_buffer, input, token_rows, 1, sorted_input)?;

    let mut groups = sorted_assignments.chunk_by(|&a, &b| get_expert_id(a) == get_expert_id(b));
    let expert_ids = Vec::from_iter(groups.clone().map(|group| get_expert_id(group[0])));
    let mut finished_count = 0;
    let mut first_row = 0;
    while finished_count < expert_ids.len() {
        for (expert, group) in store.fetch_experts(&expert_ids[finished_count..])?.iter().zip(&mut groups) {
            let rows = first_row..first_row + group.len();
            let prefill_row_count =
                group.partition_point(|&assignment| get_token(assignment) < layer.prefill_row_count);

            let epilogue = layer.activation.to_epilogue();
            let gate_up = Linear { norm: layer.norm, epilogue, prefill_row_count, ..Linear::new(&expert.gate_up) };
            intermediate.set_shape(gpu, assignment_count, get_output_width(&expert.gate_up, epilogue))?;
            let matmul = Matmul { rows: rows.clone(), ..Matmul::new(&gate_up, sorted_input) };
            matmul.compute_rows(gpu, &mut workspace.linear, intermediate)?;

            let down = Linear { prefill_row_count, ..Linear::new(&expert.down) };
            let matmul = Matmul { rows: rows.clone(), ..Matmul::new(&down, intermediate) };
            matmul.compute_rows(gpu, &mut workspace.linear, output)?;

            finished_count += 1;
            first_row = rows.end;
        }
    }

    let mut sorted_rows = vec![0; assignment_count];
    for (row, assignment) in (0..).zip(sorted_assignments) {
        sorted_rows[assignment] = row;
    }
    Ok(sorted_rows)
}

kernel_params! {
    struct CombineParams / CombineArgs {
        /// `[tokens, experts_per_token]` of an expert ID and the bits of its routing weight.
        assignments: Box<[U32x2]>,
        /// Each assignment's row of `expert_outputs`. It is read only if the outputs are sorted by expert.
        sorted_rows: Box<[u32]>,
        experts_per_token: usize,
        expert_outputs: Box<[f32]>,
        residual: Box<[f32]>,
        row_stride: usize,
    }
}

/// Adds the weighted outputs of each token's experts to its residual, in rank order.
#[cube]
fn combine_experts_kernel(mut params: CombineParams, #[comptime] is_sorted: bool) {
    let token = CUBE_POS_Y as usize;
    let column = ABSOLUTE_POS_X as usize;
    wait_for_grid_dependency();

    if column < params.row_stride {
        let mut sum = params.residual[token * params.row_stride + column];
        for rank in 0..params.experts_per_token {
            let assignment = token * params.experts_per_token + rank;
            let row = if is_sorted { params.sorted_rows[assignment] as usize } else { assignment };
            let weight = f32::reinterpret(params.assignments[assignment].extract(1usize));
            sum = fma(weight, params.expert_outputs[row * params.row_stride + column], sum);
        }
        params.residual[token * params.row_stride + column] = sum;
    }
}
