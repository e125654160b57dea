//! The CPU backend: its state, and its implementation of [`Device`].

mod activation;
mod attention;
pub mod binary;
mod buffer;
mod crew;
mod disjoint;
mod elementwise;
mod encoder;
mod experts;
mod input_transform;
mod isa;
mod layout;
mod linear;
mod matmul;
mod matrix;
mod memory;
mod mla;
mod norm;
mod options;
mod page;
mod pool;
mod projection;
mod recurrent;
mod roofline;
mod rope;
mod simd;
mod step;
mod sync;
#[cfg(test)]
mod tests;
mod vision;

use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use bytemuck::cast_slice_mut;
use lowbit_formats::{Error, Format, InputTransform, Result};

use crate::{
    AllocationKind, Attention, AttentionGroup, Convolution, Device, Experts, KvCacheLayout, LatentAttention,
    LatentInputs, Linear, PAGE_TOKENS, Product, ProductSum, Projection, RecurrentLayout, RecurrentStep, RmsNorm, Scan,
    ScanInputs, Sequence, Step, UnaryFunction,
};
use attention::causal::apply_causal_attention;
use attention::index_cache::compute_index_bytes;
use attention::kv_layout;
use attention::softmax::OnlineSoftmaxState;
use buffer::Buffer;
pub use crew::{Crew, ScratchPool};
use input_transform::apply_transformed_linear;
pub use isa::Isa;
use isa::{with_base_isa, with_isa};
use layout::ActivationStrip;
use linear::{MatmulKernel, Phase, PrefetchConfig, PreparedInputs};
use matmul::{I8x32, I16x32};
use matrix::{Matrix, MatrixStorage};
use memory::{Arena, Region};
use mla::MlaOperands;
pub use options::{CpuOptions, MAX_THREADS};
use page::{F16x16, KvPage};
use pool::ThreadPool;
use projection::PackedProjection;
use recurrent::RecurrentState;
pub use roofline::RooflineBenchmark;
use simd::F32x16;
use step::StepMetadata;
use sync::lock_mutex;

/// Number of vectors in one task of an element-wise operation.
const VECTORS_PER_TASK: usize = 4096;

/// The CPU backend, with its own thread pool. Operations that are called from several threads are serialized.
///
/// Loading weights runs on the current rayon pool instead.
pub struct Cpu {
    isa: Isa,
    precise: bool,
    prefetch: PrefetchConfig,
    arena: Mutex<Arena>,
    workspace: Mutex<Workspace>,
}

/// The thread pool and the scratch memory, which one operation at a time holds exclusively.
struct Workspace {
    pool: ThreadPool,
    /// One element per thread.
    scratch: Vec<ThreadScratch>,
    /// The activations of the current matmul.
    inputs: PreparedInputs,
    /// Number of matmul jobs so far. It identifies a job, so that threads can reuse gathered activations within it.
    matmul_job_count: u64,
    /// The partial results of split-KV attention.
    split_states: Vec<OnlineSoftmaxState>,
    /// An intermediate result within one operation.
    temporary_input: Buffer,
    /// A second intermediate result, computed from `temporary_input`.
    temporary_output: Buffer,
    /// The input of the current matmul, after its [`InputTransform`].
    transformed_input: Buffer,
    /// The packed keys and values of tiled attention.
    packed_kv: Vec<F32x16>,
    prepacked_weights: vision::mlp::PrepackedWeights,
}

/// The scratch memory of one thread, aligned to avoid false sharing.
#[derive(Default)]
#[repr(align(128))]
struct ThreadScratch {
    /// One normalized, zero-padded activation row.
    input_row: Vec<ActivationStrip>,
    softmax: OnlineSoftmaxState,
    linear: linear::grouped::Scratch,
    attention: attention::tile::Scratch,
    #[cfg(target_arch = "x86_64")]
    amx_attention: attention::tiled_amx::Scratch,
    mla: mla::Scratch,
    scan_block: recurrent::Block,
    varlen_attention: attention::varlen::Scratch,
    dense: linear::dense::Scratch,
    mlp: vision::mlp::Scratch,
}

impl Workspace {
    fn new(pool: ThreadPool) -> Self {
        Self {
            scratch: (0..pool.thread_count()).map(|_| ThreadScratch::default()).collect(),
            pool,
            inputs: PreparedInputs::default(),
            matmul_job_count: 0,
            split_states: Vec::new(),
            temporary_input: Buffer::default(),
            temporary_output: Buffer::default(),
            transformed_input: Buffer::default(),
            packed_kv: Vec::new(),
            prepacked_weights: Default::default(),
        }
    }

    /// Calls `process_row(index, values)` for each row of `buffer`, in parallel.
    fn for_each_row(&mut self, buffer: &mut Buffer, process_row: impl Fn(usize, &mut [f32]) + Sync) {
        let column_count = buffer.column_count();
        self.for_each_padded_row(buffer, |row, vectors| process_row(row, &mut cast_slice_mut(vectors)[..column_count]));
    }

    /// Like [`Workspace::for_each_row`], but passes each row as whole vectors, including its padding.
    fn for_each_padded_row(&mut self, buffer: &mut Buffer, process_row: impl Fn(usize, &mut [F32x16]) + Sync) {
        let stride = buffer.stride();
        let rows_per_task = VECTORS_PER_TASK.div_ceil(stride);
        let mut tasks = Vec::from_iter(buffer.vectors_mut().chunks_mut(rows_per_task * stride).enumerate());
        self.pool.for_each(&mut self.scratch, &mut tasks, |_, (task_index, rows)| {
            for (row, vectors) in (*task_index * rows_per_task..).zip(rows.chunks_exact_mut(stride)) {
                process_row(row, vectors);
            }
        });
    }
}

impl Cpu {
    /// Validates `options` and starts the thread pool.
    pub fn new(options: CpuOptions) -> Result<Self> {
        let isa = options.resolve_isa()?;
        let thread_count = options.resolve_thread_count()?;
        let pool = ThreadPool::new(thread_count)
            .map_err(|error| Error::Runtime(format!("cannot start {thread_count} threads: {error}")))?;
        Ok(Self {
            isa,
            precise: options.precise,
            prefetch: PrefetchConfig::detect(),
            arena: Mutex::default(),
            workspace: Mutex::new(Workspace::new(pool)),
        })
    }

    /// Returns the instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Returns the number of threads in use, including the calling thread.
    pub fn thread_count(&self) -> usize {
        self.lock_workspace().pool.thread_count()
    }

    /// Returns the name of the matmul kernel for weights in `format`, in prefill or in decode.
    pub fn get_kernel_name(&self, format: Format, is_prefill: bool) -> &'static str {
        MatmulKernel::select(self, format, if is_prefill { Phase::Prefill } else { Phase::Decode }).name()
    }

    fn lock_workspace(&self) -> MutexGuard<'_, Workspace> {
        lock_mutex(&self.workspace)
    }

    fn compute_page_bytes(&self, layout: KvCacheLayout) -> usize {
        match layout {
            KvCacheLayout::Gqa(shape) if self.precise => {
                kv_layout::compute_page_bytes::<F32x16>(shape) + compute_index_bytes::<F32x16>(shape)
            }
            KvCacheLayout::Gqa(shape) if shape.allows_int8 => {
                kv_layout::compute_page_bytes::<I8x32>(shape) + compute_index_bytes::<I16x32>(shape)
            }
            KvCacheLayout::Gqa(shape) => {
                kv_layout::compute_page_bytes::<I16x32>(shape) + compute_index_bytes::<I16x32>(shape)
            }
            KvCacheLayout::Mla(shape) if self.precise => mla::compute_page_bytes::<F32x16>(shape),
            KvCacheLayout::Mla(shape) => mla::compute_page_bytes::<F16x16>(shape),
        }
    }
}

impl Device for Cpu {
    type Buffer = Buffer;
    type Matrix = Matrix;
    type StackedExperts = Infallible;
    type Page = KvPage;
    type RecurrentState = RecurrentState;
    type StepMetadata = StepMetadata;
    type Selection = mla::Selection;

    const MAX_BATCH_TOKENS: usize = 512;

    fn is_precise(&self) -> bool {
        self.precise
    }

    fn get_free_device_bytes(&self) -> Option<usize> {
        None
    }

    fn get_kv_bytes_per_token(&self, layout: KvCacheLayout) -> usize {
        self.compute_page_bytes(layout) / PAGE_TOKENS
    }

    fn get_recurrent_state_bytes(&self, layout: RecurrentLayout) -> usize {
        recurrent::compute_state_bytes(layout)
    }

    fn load_matrix(&self, projections: &[Projection], allocation: AllocationKind) -> Result<Matrix> {
        let projections = projections.iter().map(|projection| {
            let byte_count = PackedProjection::compute_byte_count(&projection.weights.info());
            let data = match allocation {
                AllocationKind::Arena => lock_mutex(&self.arena).allocate(byte_count)?,
                AllocationKind::Evictable => Region::without_padding(byte_count)?,
            };
            PackedProjection::load(projection, data)
        });
        Ok(Matrix(MatrixStorage::Projections(projections.collect::<Result<_>>()?)))
    }

    fn add_input_transform(&self, matrix: Matrix, transform: &InputTransform) -> Result<Matrix> {
        Ok(Matrix(MatrixStorage::Transformed { matrix: Box::new(matrix), transform: transform.clone() }))
    }

    fn allocate_kv_page(&self, layout: KvCacheLayout, source: Option<&KvPage>) -> Result<KvPage> {
        KvPage::new(self.compute_page_bytes(layout), source)
    }

    fn allocate_recurrent_state(&self, layout: RecurrentLayout) -> Result<RecurrentState> {
        RecurrentState::new(layout)
    }

    fn upload(&self, values: &[f32], column_count: usize, output: &mut Buffer) {
        output.reshape(values.len() / column_count, column_count);
        for (output, row) in output.rows_mut().zip(values.chunks_exact(column_count)) {
            output.copy_from_slice(row);
        }
    }

    fn download(&self, buffer: &Buffer, rows: Range<usize>, output: &mut Vec<f32>) -> Result<()> {
        output.reserve(rows.len() * buffer.column_count());
        rows.for_each(|row| output.extend_from_slice(buffer.row(row)));
        Ok(())
    }

    fn retain_rows(&self, rows: &[usize], buffer: &mut Buffer) {
        buffer.retain_rows(rows);
    }

    fn embed_tokens(&self, table: &Matrix, token_ids: &[u32], scale: f32, output: &mut Buffer) {
        if let MatrixStorage::Transformed { matrix, transform } = &table.0 {
            self.embed_tokens(matrix, token_ids, scale, output);
            return self.lock_workspace().for_each_row(output, |_, row| transform.restore_vector(row));
        }
        let [table] = table.projections() else { panic!("an embedding table must have exactly one projection") };
        output.reshape(token_ids.len(), table.info.column_count);

        let Workspace { pool, scratch, .. } = &mut *self.lock_workspace();
        let mut tasks = Vec::from_iter(token_ids.iter().copied().zip(output.rows_mut()));
        pool.for_each(scratch, &mut tasks, |_, (token_id, row)| {
            with_isa!(self.isa, |simd| table.dequantize_row(simd, *token_id as usize, row));
            row.iter_mut().for_each(|value| *value *= scale);
        });
    }

    fn apply_linear(&self, layer: &Linear<Self>, input: &Buffer, output: &mut Buffer) {
        let workspace = &mut self.lock_workspace();
        match &layer.matrix.0 {
            MatrixStorage::Projections(_) => {
                with_isa!(self.isa, |simd| linear::apply_linear(simd, self, workspace, layer, input, output));
            }
            MatrixStorage::Transformed { matrix, transform } => {
                let layer = &Linear { matrix: matrix.as_ref(), ..*layer };
                with_isa!(self.isa, |simd| apply_transformed_linear(
                    simd, self, workspace, layer, transform, input, output
                ));
            }
            MatrixStorage::Dense(matrix) if self.precise => {
                let scratch = &mut workspace.scratch[0].dense;
                with_base_isa!(self.isa, |simd| matrix.apply_linear::<_, F32x16>(simd, scratch, layer, input, output));
            }
            MatrixStorage::Dense(matrix) => {
                let scratch = &mut workspace.scratch[0].dense;
                with_isa!(self.isa, |simd| matrix.apply_linear::<_, I16x32>(simd, scratch, layer, input, output));
            }
        }
    }

    fn apply_rms_norm(&self, norm: &RmsNorm<Self>, group_size: usize, input: &Buffer, output: &mut Buffer) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| elementwise::apply_rms_norm(simd, workspace, norm, group_size, input, output));
    }

    fn apply_unary(&self, function: UnaryFunction, buffer: &mut Buffer) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| elementwise::apply_unary(simd, workspace, function, buffer));
    }

    fn apply_product(&self, product: &Product<Self>, output: &mut Buffer) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| elementwise::apply_product(simd, workspace, product, output));
    }

    fn sum_products(&self, sum: &ProductSum<Self>, output: &mut Buffer) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| elementwise::sum_products(simd, workspace, sum, output));
    }

    fn concat_columns(&self, left: &Buffer, right: &Buffer, output: &mut Buffer) {
        elementwise::concat_columns(&mut self.lock_workspace(), left, right, output);
    }

    fn add_rms_norm(&self, norm: &RmsNorm<Self>, input: &Buffer, scale: f32, residual: &mut Buffer) {
        assert_eq!(input.shape(), residual.shape());
        self.lock_workspace().for_each_row(residual, |row, residual_row| {
            with_base_isa!(self.isa, |simd| norm::add_rms_norm(simd, norm, input.row(row), scale, residual_row));
        });
    }

    fn apply_moe(&self, layer: &Experts<Self>, output: &mut Buffer) -> Result<()> {
        let workspace = &mut self.lock_workspace();
        with_isa!(self.isa, |simd| experts::apply_moe(simd, self, workspace, layer, output))
    }

    fn prepare_step(&self, _: AttentionGroup, sequences: &[Sequence<Self>], metadata: &mut StepMetadata) {
        metadata.map_sequences(sequences);
    }

    fn apply_attention(&self, layer: &Attention<Self>, qkv: &Buffer, step: &mut Step<Self>, output: &mut Buffer) {
        let workspace = &mut self.lock_workspace();
        if self.precise {
            with_base_isa!(self.isa, |simd| apply_causal_attention::<_, F32x16>(
                simd, workspace, layer, qkv, step, output
            ));
        } else if layer.cache.allows_int8 {
            with_isa!(self.isa, |simd| apply_causal_attention::<_, I8x32>(simd, workspace, layer, qkv, step, output));
        } else {
            with_isa!(self.isa, |simd| apply_causal_attention::<_, I16x32>(simd, workspace, layer, qkv, step, output));
        }
    }

    fn apply_latent_attention(
        &self,
        layer: &LatentAttention<Self>,
        inputs: &LatentInputs<Self>,
        step: &mut Step<Self>,
        selection: &mut mla::Selection,
        output: &mut Buffer,
    ) {
        let workspace = &mut self.lock_workspace();
        let mla = MlaOperands { cpu: self, layer, inputs };
        with_isa!(self.isa, |simd| match self.precise {
            true => mla.apply_attention::<_, F32x16>(simd, workspace, step, selection, output),
            false => mla.apply_attention::<_, F16x16>(simd, workspace, step, selection, output),
        });
    }

    fn apply_convolution(
        &self,
        layer: &Convolution<Self>,
        input: &Buffer,
        step: &mut RecurrentStep<Self>,
        output: &mut Buffer,
    ) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| recurrent::apply_convolution(simd, workspace, layer, input, step, output));
    }

    fn apply_scan(
        &self,
        layer: &Scan<Self>,
        inputs: &ScanInputs<Self>,
        step: &mut RecurrentStep<Self>,
        output: &mut Buffer,
    ) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| recurrent::apply_scan(simd, workspace, layer, inputs, step, output));
    }
}
