//! The MoE layer: route each token, group the tokens by expert, and run all groups as grouped matmuls.

use std::mem::take;
use std::sync::Arc;

use lowbit_formats::Result;

use super::buffer::Buffer;
use super::linear::grouped::{GroupedMatmul, MatmulProblem, RowTarget};
use super::linear::{self, KernelRows, OutputWriter, Phase};
use super::matrix::Matrix;
use super::simd::Simd;
use super::{Cpu, Workspace};
use crate::{Epilogue, Expert, Experts, Linear, Router};

/// Number of tokens that one task routes.
const TOKENS_PER_TASK: usize = 32;

/// The assignment of one token to one expert.
#[derive(Clone, Copy, Default)]
struct Assignment {
    expert_id: usize,
    token: usize,
    weight: f32,
}

impl Assignment {
    fn get_phase(&self, layer: &Experts<Cpu>) -> Phase {
        if self.token < layer.prefill_row_count { Phase::Prefill } else { Phase::Decode }
    }
}

pub fn apply_moe<S: Simd>(
    simd: S,
    cpu: &Cpu,
    workspace: &mut Workspace,
    layer: &Experts<Cpu>,
    output: &mut Buffer,
) -> Result<()> {
    let router_input = layer.router.input.unwrap_or(output);
    assert_eq!(router_input.row_count(), output.row_count());
    assert!(layer.input.is_none_or(|input| input.shape() == output.shape()));

    let mut logits = take(&mut workspace.temporary_input);
    let Router { norm, matrix, .. } = layer.router;
    let router = Linear { norm, prefill_row_count: layer.prefill_row_count, ..Linear::new(matrix) };
    linear::apply_linear(simd, cpu, workspace, &router, router_input, &mut logits);
    let mut assignments = route_tokens(workspace, &layer.router, &logits);
    workspace.temporary_input = logits;

    // The store may return only some of the experts at a time. Each token's results are added in order of expert ID
    // regardless, so the sum does not depend on that.
    let expert_ids =
        Vec::from_iter(assignments.chunk_by(|a, b| a.expert_id == b.expert_id).map(|run| run[0].expert_id));
    let mut pending_ids = &expert_ids[..];
    let mut pending_assignments = &mut assignments[..];
    let mut original_input = None;
    while !pending_ids.is_empty() {
        let experts = layer.store.fetch_experts(pending_ids)?;
        let (expert_ids, remaining_ids) = pending_ids.split_at(experts.len());
        if layer.input.is_none() && !remaining_ids.is_empty() {
            // This batch modifies `output`, which the later batches still need as their input.
            original_input.get_or_insert_with(|| output.clone());
        }
        let last_id = expert_ids[expert_ids.len() - 1];
        let assignment_count = pending_assignments.partition_point(|assignment| assignment.expert_id <= last_id);
        let (assignments, remaining_assignments) = pending_assignments.split_at_mut(assignment_count);
        assignments.sort_by_key(|assignment| assignment.get_phase(layer));

        let batch = ExpertBatch { cpu, layer, expert_ids, experts: &experts, assignments };
        let mut hidden = take(&mut workspace.temporary_input);
        batch.apply_gate_up(simd, workspace, layer.input.or(original_input.as_ref()).unwrap_or(output), &mut hidden);
        batch.add_down_projection(simd, workspace, &hidden, output);
        workspace.temporary_input = hidden;

        pending_ids = remaining_ids;
        pending_assignments = remaining_assignments;
    }
    Ok(())
}

/// Selects each token's experts from the router's `logits`. The result is sorted by expert ID, then by token.
fn route_tokens(workspace: &mut Workspace, router: &Router<Cpu>, logits: &Buffer) -> Vec<Assignment> {
    let experts_per_token = router.routing.experts_per_token;
    let bias = router.selection_bias.map(|bias| bias.row(0));
    let expert_scales = router.expert_scales.map(|scales| scales.row(0));
    let mut assignments = vec![Assignment::default(); logits.row_count() * experts_per_token];

    let mut tasks = Vec::from_iter(assignments.chunks_mut(TOKENS_PER_TASK * experts_per_token).enumerate());
    workspace.pool.for_each(&mut workspace.scratch, &mut tasks, |_, (task_index, assignments)| {
        for (assignments, token) in assignments.chunks_mut(experts_per_token).zip(*task_index * TOKENS_PER_TASK..) {
            let selected = router.routing.select_experts(logits.row(token), bias);
            for (assignment, (expert_id, weight)) in assignments.iter_mut().zip(selected) {
                let weight = weight * expert_scales.map_or(1.0, |scales| scales[expert_id]);
                *assignment = Assignment { expert_id, token, weight };
            }
        }
    });
    assignments.sort_by_key(|assignment| assignment.expert_id);
    assignments
}

/// Experts that are resident in memory at the same time, and their tokens.
struct ExpertBatch<'a> {
    cpu: &'a Cpu,
    layer: &'a Experts<'a, Cpu>,
    expert_ids: &'a [usize],
    experts: &'a [Arc<Expert<Cpu>>],
    /// Sorted by phase, then by expert ID.
    assignments: &'a [Assignment],
}

impl ExpertBatch<'_> {
    /// Returns one matmul per phase and expert. Its rows are indices into `assignments`.
    fn create_problems(&self, get_matrix: fn(&Expert<Cpu>) -> &Matrix) -> Vec<MatmulProblem<'_>> {
        let is_same_group = |a: &Assignment, b: &Assignment| {
            a.expert_id == b.expert_id && a.get_phase(self.layer) == b.get_phase(self.layer)
        };
        let mut problems = Vec::new();
        let mut first_row = 0;
        for group in self.assignments.chunk_by(is_same_group) {
            let expert = &self.experts[self.expert_ids.partition_point(|&id| id < group[0].expert_id)];
            problems.push(MatmulProblem {
                projections: get_matrix(expert).projections(),
                phase: group[0].get_phase(self.layer),
                rows: first_row..first_row + group.len(),
                output_row: first_row,
                output_column: 0,
            });
            first_row += group.len();
        }
        problems
    }

    /// Sets `output` to the input of the down projection, with one row per assignment.
    fn apply_gate_up<S: Simd>(&self, simd: S, workspace: &mut Workspace, input: &Buffer, output: &mut Buffer) {
        let problems = self.create_problems(|expert| &expert.gate_up);
        let tokens = Vec::from_iter(self.assignments.iter().map(|assignment| assignment.token));
        let mut kernel_rows = KernelRows::default();
        for problem in &problems {
            let input_rows = tokens[problem.rows.start]..tokens[problem.rows.end - 1] + 1;
            kernel_rows.include_rows(self.cpu, problem.projections, problem.phase, &input_rows);
        }
        workspace.prepare_inputs(simd, input, input.column_count(), self.layer.norm, kernel_rows);

        output.reshape(tokens.len(), problems[0].projections[0].info.row_count);
        let writer = OutputWriter::new(output, self.layer.activation.to_epilogue());
        GroupedMatmul { cpu: self.cpu, problems: &problems }.compute_into(simd, workspace, Some(&tokens), &writer, 1.0);
    }

    /// Adds each assignment's weighted down projection of `hidden` to its token's row of `output`.
    fn add_down_projection<S: Simd>(&self, simd: S, workspace: &mut Workspace, hidden: &Buffer, output: &mut Buffer) {
        let problems = self.create_problems(|expert| &expert.down);
        let targets =
            Vec::from_iter(self.assignments.iter().map(|assignment| RowTarget {
                row: assignment.token,
                scale: assignment.weight * self.layer.output_scale,
            }));

        let matmul = GroupedMatmul { cpu: self.cpu, problems: &problems };
        workspace.prepare_inputs(simd, hidden, hidden.column_count(), None, matmul.collect_kernel_rows());
        let writer = OutputWriter::new(output, Epilogue::Add { channel_scales: None });
        matmul.scatter_add_into(simd, workspace, &targets, &writer);
    }
}
