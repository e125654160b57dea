//! The interface between a forward pass and a compute backend.

mod attention;
mod bidirectional_attention;
mod elementwise;
mod encoder;
mod experts;
mod gqa;
mod linear;
mod recurrent;
mod step;
mod vision;

use std::ops::Range;

use lowbit_formats::{InputTransform, Result};

pub use attention::*;
pub use bidirectional_attention::*;
pub use elementwise::*;
pub use encoder::*;
pub use experts::*;
pub use gqa::*;
pub use linear::*;
pub use recurrent::*;
pub use step::*;
pub use vision::*;

/// Maximum number of f32 elements in a buffer when work is split into GPU batches. It is half of the buffer size that
/// every GPU driver can bind.
pub const MAX_GPU_BUFFER_ELEMENTS: usize = 1 << 24;

/// A backend that holds weights and activations, and runs coarse-grained operations on them.
///
/// Operations are batch-invariant: an output row depends only on the same input row, on its phase (prefill or decode)
/// and on its sequence's state, never on other rows or on the thread count. Each operation sets the shape of its
/// output buffer, which keeps its address unless it has to grow.
///
/// # Panics
///
/// Operations panic if the shapes of their operands are inconsistent. The caller must validate user input.
pub trait Device: Sized + Send + Sync {
    /// A matrix of f32 activations.
    type Buffer: Default + Send + Sync;
    /// The weights of one or more fused [`Projection`]s of the same input, still quantized. The backend selects a
    /// matmul kernel from how they were loaded.
    type Matrix: Send + Sync;
    /// All routed experts of a layer, stored so that the device can run the selected ones without a host round trip.
    type StackedExperts: Send + Sync;
    /// The KV cache entries of [`PAGE_TOKENS`] consecutive tokens, for every layer.
    type Page: Send + Sync;
    /// One sequence's state at one position, for every layer of a recurrent group.
    type RecurrentState: Send + Sync;
    /// The positions, block tables and slot mapping of a [`Step`], in the form that the attention kernels read.
    type StepMetadata: Default + Send + Sync;
    /// For each token of a step, the positions that an [`Indexer`] has selected for attention.
    type Selection: Default + Send + Sync;

    /// Number of tokens per forward pass beyond which throughput no longer improves.
    const MAX_BATCH_TOKENS: usize;

    /// Whether [`Device::load_stacked_experts`] can return `Some`.
    const SUPPORTS_STACKED_EXPERTS: bool = false;

    /// Returns whether matmuls use exactly dequantized weights and unquantized activations.
    fn is_precise(&self) -> bool;

    /// Returns the free device memory, or `None` if the device uses host memory or cannot report it.
    fn get_free_device_bytes(&self) -> Option<usize>;

    /// Returns the size of one token's entries in a KV cache with `layout`.
    fn get_kv_bytes_per_token(&self, layout: KvCacheLayout) -> usize;

    /// Returns the size of a recurrent state with `layout`.
    fn get_recurrent_state_bytes(&self, layout: RecurrentLayout) -> usize;

    /// Loads `projections` as one fused matrix. Its output is bitwise equal to their separate outputs, concatenated.
    fn load_matrix(&self, projections: &[Projection], allocation: AllocationKind) -> Result<Self::Matrix>;

    /// Returns `matrix` for weights whose rows are stored with `transform` applied. [`Device::apply_linear`] applies it
    /// to each input row after the norm, and [`Device::embed_tokens`] inverts it. No other operation accepts the result.
    fn add_input_transform(&self, matrix: Self::Matrix, transform: &InputTransform) -> Result<Self::Matrix>;

    /// Loads all `experts` of a layer together. It returns `None` if stacking them has no benefit on this device.
    fn load_stacked_experts(&self, _experts: &[ExpertProjections]) -> Result<Option<Self::StackedExperts>> {
        Ok(None)
    }

    /// Allocates a KV cache page that is empty, or a copy of `source`.
    fn allocate_kv_page(&self, layout: KvCacheLayout, source: Option<&Self::Page>) -> Result<Self::Page>;

    /// Allocates a recurrent state whose contents are unspecified.
    fn allocate_recurrent_state(&self, layout: RecurrentLayout) -> Result<Self::RecurrentState>;

    /// Copies `values`, a row-major matrix with `column_count` columns, to `output`.
    fn upload(&self, values: &[f32], column_count: usize, output: &mut Self::Buffer);

    /// Appends `rows` of `buffer` to `output`. It also reports the failure of any earlier asynchronous operation.
    fn download(&self, buffer: &Self::Buffer, rows: Range<usize>, output: &mut Vec<f32>) -> Result<()>;

    /// Selects the top `k` logits of each row of `logits`. It returns `None` if downloading all logits is as fast.
    fn select_top_k_logits(&self, _logits: &Self::Buffer, _k: usize) -> Result<Option<Vec<TopKLogits>>> {
        Ok(None)
    }

    /// Removes all rows of `buffer` except `rows`, which must be in ascending order.
    fn retain_rows(&self, rows: &[usize], buffer: &mut Self::Buffer);

    /// Sets `output` to the rows `token_ids` of `table`, times `scale`. `table` must have exactly one projection.
    fn embed_tokens(&self, table: &Self::Matrix, token_ids: &[u32], scale: f32, output: &mut Self::Buffer);

    /// Applies `layer` to every row of `input`. Columns of `input` beyond the layer's input size are ignored.
    fn apply_linear(&self, layer: &Linear<Self>, input: &Self::Buffer, output: &mut Self::Buffer);

    /// Sets `output` to the RMSNorm of each group of `group_size` consecutive columns of `input`. The weight of `norm`
    /// has the width of one group or of a whole row.
    fn apply_rms_norm(&self, norm: &RmsNorm<Self>, group_size: usize, input: &Self::Buffer, output: &mut Self::Buffer);

    /// Applies `function` to every element of `buffer` in place.
    fn apply_unary(&self, function: UnaryFunction, buffer: &mut Self::Buffer);

    /// Stores `product` in `output`, or adds it.
    fn apply_product(&self, product: &Product<Self>, output: &mut Self::Buffer);

    /// Sets `output` to `sum`.
    fn sum_products(&self, sum: &ProductSum<Self>, output: &mut Self::Buffer);

    /// Sets each row of `output` to that row of `left`, followed by that row of `right`.
    fn concat_columns(&self, left: &Self::Buffer, right: &Self::Buffer, output: &mut Self::Buffer);

    /// Computes `residual += scale * rms_norm(input)` for each row. This is a sublayer's post-norm.
    fn add_rms_norm(&self, norm: &RmsNorm<Self>, input: &Self::Buffer, scale: f32, residual: &mut Self::Buffer);

    /// Adds to each row of `output` the weighted outputs of the experts that it is routed to. If the expert store or the
    /// device fails, the contents of `output` are unspecified.
    fn apply_moe(&self, layer: &Experts<Self>, output: &mut Self::Buffer) -> Result<()>;

    /// Overwrites `metadata` with that of `sequences`, for the layers of `group`. [`Step`] calls this.
    fn prepare_step(&self, group: AttentionGroup, sequences: &[Sequence<Self>], metadata: &mut Self::StepMetadata);

    /// Appends the new tokens' keys and values to the KV caches of `step`, and then computes causal attention.
    ///
    /// A row of `qkv` holds the [`QkvColumns`] of one token, and the sequences' tokens are concatenated. `output`
    /// gets [`Sequence::output_count`] rows for each sequence.
    fn apply_attention(
        &self,
        layer: &Attention<Self>,
        qkv: &Self::Buffer,
        step: &mut Step<Self>,
        output: &mut Self::Buffer,
    );

    /// Like [`Device::apply_attention`], for multi-head latent attention. A layer with an indexer overwrites
    /// `selection`, and a layer without one reuses it.
    fn apply_latent_attention(
        &self,
        layer: &LatentAttention<Self>,
        inputs: &LatentInputs<Self>,
        step: &mut Step<Self>,
        selection: &mut Self::Selection,
        output: &mut Self::Buffer,
    );

    /// Applies `layer` to the tokens of `step`, which are the rows of `input`, and writes the layer's convolution
    /// history to the state of each segment. `output` is `[tokens, channel_count]`.
    fn apply_convolution(
        &self,
        layer: &Convolution<Self>,
        input: &Self::Buffer,
        step: &mut RecurrentStep<Self>,
        output: &mut Self::Buffer,
    );

    /// Applies `layer` to the tokens of `step`, and writes the layer's state matrices to the state of each segment.
    /// `output` is `[tokens, value_head_count * value_head_dim]`.
    fn apply_scan(
        &self,
        layer: &Scan<Self>,
        inputs: &ScanInputs<Self>,
        step: &mut RecurrentStep<Self>,
        output: &mut Self::Buffer,
    );
}

/// A subset of one row of logits, in order of token ID. It contains at least the `k` largest logits, every logit that
/// ties with one of those, and every non-finite logit.
#[derive(Clone, Debug)]
pub struct TopKLogits {
    /// The token IDs.
    pub ids: Vec<u32>,
    /// The logit of each element of `ids`.
    pub logits: Vec<f32>,
}

impl TopKLogits {
    /// The largest `k` for which selecting on the device is worthwhile.
    pub const MAX_K: usize = 64;
}

/// The roofline of a device.
#[derive(Clone, Copy, Debug)]
pub struct PeakThroughput {
    /// Peak memory read bandwidth.
    pub bytes_per_second: f64,
    /// Peak rate of multiply-accumulates in the data type of the prefill kernel, with all operands in registers.
    pub macs_per_second: f64,
}

/// How the memory of a matrix is allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllocationKind {
    /// The matrix lives as long as its model, so it may share an allocation with other matrices.
    Arena,
    /// The matrix has its own allocation, which is freed when it is dropped.
    Evictable,
}
