//! The implementation of [`Device`].

use std::ops::Range;

use lowbit_compute::{
    AllocationKind, Attention, AttentionGroup, Convolution, Device, ExpertProjections, Experts, KvCacheLayout,
    LatentAttention, LatentInputs, Linear, PAGE_TOKENS, Product, ProductSum, Projection, RecurrentLayout,
    RecurrentStep, RmsNorm, Scan, ScanInputs, Sequence, Step, TopKLogits, UnaryFunction,
};
use lowbit_formats::{InputTransform, Result};

use crate::attention::gqa;
use crate::attention::indexer::Selection;
use crate::attention::metadata::AttentionBatch;
use crate::attention::mla;
use crate::buffer::Buffer;
use crate::elementwise::{self, ElementwiseOp};
use crate::linear::Matmul;
use crate::moe::stacked_experts::StackedExperts;
use crate::page_pool::{Page, PageLayout};
use crate::recurrent::{convolution, scan};
use crate::weights::input_transform::DeviceTransform;
use crate::weights::{Matrix, embedding, upload};
use crate::{Gpu, Workspace, copy, lock, moe, norm, product_sum, top_k, unary};

impl Device for Gpu {
    type Buffer = Buffer;
    type Matrix = Matrix;
    type StackedExperts = StackedExperts;
    type Page = Page;
    type RecurrentState = Page;
    type StepMetadata = AttentionBatch;
    type Selection = Selection;

    const MAX_BATCH_TOKENS: usize = 2048;
    const SUPPORTS_STACKED_EXPERTS: bool = true;

    fn is_precise(&self) -> bool {
        self.is_precise
    }

    fn get_free_device_bytes(&self) -> Option<usize> {
        self.driver().get_free_bytes()
    }

    fn get_kv_bytes_per_token(&self, layout: KvCacheLayout) -> usize {
        PageLayout::Kv(layout).get_page_bytes(self) / PAGE_TOKENS
    }

    fn get_recurrent_state_bytes(&self, layout: RecurrentLayout) -> usize {
        PageLayout::Recurrent(layout).get_page_bytes(self)
    }

    fn load_matrix(&self, projections: &[Projection], _: AllocationKind) -> Result<Matrix> {
        upload::upload_matrix(self, projections)
    }

    fn add_input_transform(&self, matrix: Matrix, transform: &InputTransform) -> Result<Matrix> {
        Ok(Matrix { input_transform: Some(DeviceTransform::upload_transform(self, transform)?), ..matrix })
    }

    fn load_stacked_experts(&self, experts: &[ExpertProjections]) -> Result<Option<StackedExperts>> {
        StackedExperts::upload_experts(self, experts)
    }

    fn allocate_kv_page(&self, layout: KvCacheLayout, source: Option<&Page>) -> Result<Page> {
        lock(&self.workspace).pools.allocate_page(self, PageLayout::Kv(layout), source)
    }

    fn allocate_recurrent_state(&self, layout: RecurrentLayout) -> Result<Page> {
        lock(&self.workspace).pools.allocate_page(self, PageLayout::Recurrent(layout), None)
    }

    fn upload(&self, values: &[f32], column_count: usize, output: &mut Buffer) {
        // An upload has no device inputs, and `output` may hold weights, so it runs even after an error.
        if let Err(error) = output.upload_rows(self, values, column_count) {
            self.deferred_errors.record_error(error);
        }
    }

    fn download(&self, buffer: &Buffer, rows: Range<usize>, output: &mut Vec<f32>) -> Result<()> {
        self.check_error()?;
        buffer.download_rows(self, rows, output)
    }

    fn select_top_k_logits(&self, logits: &Buffer, top_k: usize) -> Result<Option<Vec<TopKLogits>>> {
        let workspace = &mut lock(&self.workspace);
        self.check_error()?;
        top_k::select_top_k(self, logits, top_k, &mut workspace.temporaries.input).map(Some)
    }

    fn retain_rows(&self, rows: &[usize], buffer: &mut Buffer) {
        if rows.len() < buffer.row_count {
            self.enqueue_operation(|Workspace { index_buffer, temporaries, .. }| {
                let retained = &mut temporaries.input;
                copy::gather_rows(self, index_buffer, buffer, rows.iter().copied().map(Some), 1, retained)?;

                // Copying the rows back, instead of swapping the two buffers, keeps the address of each.
                let word_count = retained.row_count * retained.row_stride();
                buffer.row_count = retained.row_count;
                copy::copy_words(self, retained.get_memory(self), 0..word_count, buffer.get_memory(self), 0)
            });
        }
    }

    fn embed_tokens(&self, table: &Matrix, token_ids: &[u32], scale: f32, output: &mut Buffer) {
        self.enqueue_operation(|Workspace { index_buffer, temporaries, .. }| {
            let Some(transform) = &table.input_transform else {
                return embedding::embed_tokens(self, index_buffer, table, token_ids, scale, output);
            };
            let stored_rows = &mut temporaries.input;
            embedding::embed_tokens(self, index_buffer, table, token_ids, scale, stored_rows)?;
            output.set_shape(self, stored_rows.row_count, stored_rows.column_count)?;
            transform.restore_rows(self, stored_rows.as_view(self), output.as_view(self))
        });
    }

    fn apply_linear(&self, layer: &Linear<Self>, input: &Buffer, output: &mut Buffer) {
        self.enqueue_operation(|workspace| {
            Matmul::new(layer, input).compute_output(self, &mut workspace.linear, output)
        });
    }

    fn apply_rms_norm(&self, norm: &RmsNorm<Self>, group_size: usize, input: &Buffer, output: &mut Buffer) {
        self.enqueue_operation(|_| {
            output.set_shape(self, input.row_count, input.column_count)?;
            norm::apply_rms_norm(self, norm, group_size, input.as_view(self), output.as_view(self))
        });
    }

    fn apply_unary(&self, function: UnaryFunction, buffer: &mut Buffer) {
        self.enqueue_operation(|_| unary::apply_unary(self, function, buffer.as_view(self)));
    }

    fn apply_product(&self, product: &Product<Self>, output: &mut Buffer) {
        self.enqueue_operation(|_| elementwise::apply_product(self, product, output));
    }

    fn sum_products(&self, sum: &ProductSum<Self>, output: &mut Buffer) {
        self.enqueue_operation(|_| product_sum::sum_products(self, sum, output));
    }

    fn concat_columns(&self, left: &Buffer, right: &Buffer, output: &mut Buffer) {
        self.enqueue_operation(|_| {
            assert_eq!(left.row_count, right.row_count);
            output.set_shape(self, left.row_count, left.column_count + right.column_count)?;
            let left_part = output.as_view(self).slice_columns(0..left.column_count);
            let right_part = output.as_view(self).slice_columns(left.column_count..output.column_count);
            ElementwiseOp::default().apply_to_rows(self, left.as_view(self), left_part)?;
            ElementwiseOp::default().apply_to_rows(self, right.as_view(self), right_part)
        });
    }

    fn add_rms_norm(&self, norm: &RmsNorm<Self>, input: &Buffer, scale: f32, residual: &mut Buffer) {
        self.enqueue_operation(|_| norm::add_rms_norm(self, norm, input.as_view(self), scale, residual.as_view(self)));
    }

    fn apply_moe(&self, layer: &Experts<Self>, residual: &mut Buffer) -> Result<()> {
        let workspace = &mut lock(&self.workspace);
        self.check_error()?;
        moe::apply_moe(self, workspace, layer, residual)
    }

    fn prepare_step(&self, group: AttentionGroup, sequences: &[Sequence<Self>], metadata: &mut AttentionBatch) {
        self.enqueue_operation(|workspace| upload_step_metadata(self, workspace, group, sequences, metadata));
    }

    fn apply_attention(&self, layer: &Attention<Self>, qkv: &Buffer, step: &mut Step<Self>, output: &mut Buffer) {
        self.enqueue_operation(|workspace| {
            refresh_step_metadata(self, workspace, step)?;
            gqa::apply_attention(self, workspace, layer, qkv, step, output)
        });
    }

    fn apply_latent_attention(
        &self,
        layer: &LatentAttention<Self>,
        inputs: &LatentInputs<Self>,
        step: &mut Step<Self>,
        selection: &mut Selection,
        output: &mut Buffer,
    ) {
        self.enqueue_operation(|workspace| {
            refresh_step_metadata(self, workspace, step)?;
            mla::apply_attention(self, workspace, layer, inputs, step, selection, output)
        });
    }

    fn apply_convolution(
        &self,
        layer: &Convolution<Self>,
        input: &Buffer,
        step: &mut RecurrentStep<Self>,
        output: &mut Buffer,
    ) {
        self.enqueue_operation(|workspace| convolution::apply_convolution(self, workspace, layer, input, step, output));
    }

    fn apply_scan(
        &self,
        layer: &Scan<Self>,
        inputs: &ScanInputs<Self>,
        step: &mut RecurrentStep<Self>,
        output: &mut Buffer,
    ) {
        self.enqueue_operation(|workspace| scan::apply_scan(self, workspace, layer, inputs, step, output));
    }
}

fn upload_step_metadata(
    gpu: &Gpu,
    workspace: &Workspace,
    group: AttentionGroup,
    sequences: &[Sequence<Gpu>],
    metadata: &mut AttentionBatch,
) -> Result<()> {
    let tiling = match group.layout {
        KvCacheLayout::Gqa(shape) => gqa::select_query_tiling(shape, group.head_count, group.index_top_k),
        KvCacheLayout::Mla(_) => mla::select_query_tiling(group.head_count, group.index_top_k),
    };
    metadata.upload_causal(gpu, workspace.pools.get_pool(PageLayout::Kv(group.layout)), sequences, tiling)
}

/// Uploads the metadata of `step` again if an allocation on another thread has compacted its KV pool.
fn refresh_step_metadata(gpu: &Gpu, workspace: &Workspace, step: &mut Step<Gpu>) -> Result<()> {
    if step.metadata.relocation_count == workspace.pools.get_pool(PageLayout::Kv(step.group.layout)).relocation_count {
        return Ok(());
    }
    upload_step_metadata(gpu, workspace, step.group, &step.sequences, step.metadata)
}
