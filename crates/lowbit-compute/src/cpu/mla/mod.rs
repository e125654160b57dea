//! Multi-head latent attention (MLA) with weight absorption. The cache holds only each token's latent and its RoPE key,
//! which all heads share. Each query head is projected into the latent space and attends there, and its result is
//! projected to the value space.

mod attention;
mod cache;
mod indexer;
mod step;

use std::mem::take;

use super::buffer::Buffer;
use super::linear::grouped::{GroupedMatmul, MatmulProblem};
use super::linear::{OutputWriter, Phase};
use super::matrix::Matrix;
use super::page::CacheVector;
use super::simd::Simd;
use super::{Cpu, Workspace};
use crate::{Epilogue, LatentAttention, LatentInputs, Step};
use attention::AbsorbedAttention;
pub use cache::compute_page_bytes;
use step::QueryToken;
pub use step::{Scratch, Selection};

/// The operands of one MLA layer in one step.
pub struct MlaOperands<'a> {
    pub cpu: &'a Cpu,
    pub layer: &'a LatentAttention<'a, Cpu>,
    pub inputs: &'a LatentInputs<'a, Cpu>,
}

/// The distance in an output buffer between the results of consecutive heads.
struct HeadStride {
    row_stride: usize,
    column_stride: usize,
}

impl MlaOperands<'_> {
    /// Appends the new tokens to the cache, whose element type is `V`, and then computes attention.
    pub fn apply_attention<S: Simd, V: CacheVector>(
        &self,
        simd: S,
        workspace: &mut Workspace,
        step: &mut Step<Cpu>,
        selection: &mut Selection,
        output: &mut Buffer,
    ) {
        let Self { layer, inputs, .. } = *self;
        let head_count = layer.key_projection.projections().len();
        assert!(step.group.contains_mla_layer(layer, head_count));
        assert_eq!(inputs.compressed.row_count(), step.metadata.token_count);

        cache::write_new_tokens::<_, V>(simd.to_base(), workspace, layer, inputs.compressed, step);
        let tokens = QueryToken::collect_from_step(step);
        if let Some(indexer) = &layer.indexer {
            indexer::update_selection::<_, V>(simd.to_base(), workspace, layer, indexer, inputs, &tokens, selection);
        }

        // q_nope: [heads * tokens, qk_nope_head_dim]
        let nope_dim = layer.key_projection.projections()[0].info.column_count;
        let mut q_nope = take(&mut workspace.temporary_input);
        q_nope.reshape(head_count * tokens.len(), nope_dim);
        for (index, row) in q_nope.rows_mut().enumerate() {
            let head = index / tokens.len();
            let queries = inputs.queries.row(tokens[index % tokens.len()].input_row);
            row.copy_from_slice(&queries[head * (nope_dim + layer.cache.qk_rope_head_dim)..][..nope_dim]);
        }

        // absorbed_queries: [heads * tokens, kv_lora_rank]
        let mut absorbed_queries = take(&mut workspace.temporary_output);
        absorbed_queries.reshape(head_count * tokens.len(), layer.cache.kv_lora_rank);
        let head_stride = HeadStride { row_stride: tokens.len(), column_stride: 0 };
        self.project_heads(simd, workspace, layer.key_projection, &q_nope, head_stride, &mut absorbed_queries);

        // latent_outputs: [heads * tokens, kv_lora_rank], which reuses the memory of `q_nope`.
        let mut latent_outputs = q_nope;
        let attention = AbsorbedAttention {
            layer,
            queries: inputs.queries,
            absorbed_queries: &absorbed_queries,
            tokens: &tokens,
            selection,
        };
        attention.compute_into::<_, V>(simd.to_base(), workspace, &mut latent_outputs);

        // output: [tokens, heads * value_dim]
        let value_dim = layer.value_projection.projections()[0].info.row_count;
        output.reshape(tokens.len(), head_count * value_dim);
        let head_stride = HeadStride { row_stride: 0, column_stride: value_dim };
        self.project_heads(simd, workspace, layer.value_projection, &latent_outputs, head_stride, output);

        workspace.temporary_input = latent_outputs;
        workspace.temporary_output = absorbed_queries;
    }

    /// Multiplies each head's rows of `input`, whose rows are `[heads, tokens]`, by that head's projection in `matrix`.
    fn project_heads<S: Simd>(
        &self,
        simd: S,
        workspace: &mut Workspace,
        matrix: &Matrix,
        input: &Buffer,
        head_stride: HeadStride,
        output: &mut Buffer,
    ) {
        let token_count = input.row_count() / matrix.projections().len();
        let mut problems = Vec::new();
        for (phase, tokens) in Phase::split_rows(self.layer.prefill_row_count, token_count) {
            for (head, projections) in matrix.projections().chunks(1).enumerate() {
                problems.push(MatmulProblem {
                    projections,
                    phase,
                    rows: head * token_count + tokens.start..head * token_count + tokens.end,
                    output_row: head * head_stride.row_stride + tokens.start,
                    output_column: head * head_stride.column_stride,
                });
            }
        }

        let matmul = GroupedMatmul { cpu: self.cpu, problems: &problems };
        workspace.prepare_inputs(simd, input, input.column_count(), None, matmul.collect_kernel_rows());
        matmul.compute_into(simd, workspace, None, &OutputWriter::new(output, Epilogue::Store), 1.0);
    }
}
