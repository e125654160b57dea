//! The GPU backend of [`Device`](lowbit_compute::Device): CUDA for NVIDIA GPUs, and Vulkan, Metal or DirectX for any
//! GPU.
//!
//! Kernels are written in Rust, and CubeCL compiles each on its first launch, so building needs no CUDA toolkit. The
//! code uses CUDA's terms. CubeCL's built-ins correspond to them as follows:
//!
//! | CubeCL | CUDA |
//! |---|---|
//! | `CUBE_POS_X`, `CUBE_COUNT_X` | `blockIdx.x`, `gridDim.x` |
//! | `UNIT_POS_X`, `CUBE_DIM_X` | `threadIdx.x`, `blockDim.x` |
//! | `ABSOLUTE_POS_X` | `blockIdx.x * blockDim.x + threadIdx.x` |
//! | `sync_cube`, `plane_shuffle_xor` | `__syncthreads`, `__shfl_xor_sync` |
//! | `#[comptime]` | a template parameter |
//!
//! A **word** is 32 bits. Sizes and offsets in device memory count words unless their name says otherwise.

mod attention;
mod buffer;
mod context;
mod copy;
mod deferred_errors;
mod device;
mod driver;
mod elementwise;
mod encoder;
mod launch;
mod linear;
mod math;
mod matrix_view;
mod moe;
mod norm;
mod page_pool;
mod product_sum;
mod ptx;
mod recurrent;
mod roofline;
mod self_test;
mod submission;
mod top_k;
mod unary;
mod vision;
mod weights;

use std::fmt::{self, Display};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lowbit_formats::{Error, Format, Result};

use attention::AttentionWorkspace;
use buffer::{Buffer, CachedIndexBuffer, ScratchBuffer};
use context::Context;
use deferred_errors::DeferredErrors;
pub use driver::adapter::Adapter;
use driver::{DeviceMemory, Driver};
use linear::{LinearWorkspace, MatmulKernel};
use page_pool::PagePools;
pub use roofline::GpuRooflineBenchmark;

/// Allocations are padded to whole 16-byte vectors, because drivers reject an empty buffer or a partial vector.
const ALLOCATION_GRANULARITY_WORDS: usize = 4;

/// The instruction set that matmul and attention kernels use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GpuIsa {
    /// Warpgroup tensor-core instructions, on Hopper.
    Wgmma,
    /// Warp-level tensor-core instructions, on NVIDIA GPUs from Ampere on.
    Mma,
    /// f32 arithmetic, on any GPU.
    Portable,
}

impl GpuIsa {
    /// Every instruction set, fastest first.
    pub const ALL: [Self; 3] = [Self::Wgmma, Self::Mma, Self::Portable];

    /// The lowercase name that users select it by.
    pub fn name(self) -> &'static str {
        match self {
            Self::Wgmma => "wgmma",
            Self::Mma => "mma",
            Self::Portable => "portable",
        }
    }
}

impl Display for GpuIsa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Selects a GPU and configures its kernels.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuOptions {
    /// The GPU's index in [`Adapter::all`].
    pub adapter_index: usize,
    /// The instruction set. The default is the fastest one that passes [`Gpu::verify_kernels`].
    pub isa: Option<GpuIsa>,
    /// Whether to multiply exactly dequantized weights by f32 activations, and keep the KV cache in f32.
    pub precise: bool,
    /// The maximum number of multiply-accumulates in one queue submission. The default suits the slowest GPU of the
    /// adapter's class.
    pub submission_products: Option<u64>,
}

/// An open GPU. Operations are asynchronous, and those from different threads are serialized.
///
/// If an operation that returns no `Result` fails to allocate memory, the calling thread's next download returns that
/// error, and the device stays usable. Any other error is sticky, as in CUDA: every later download returns it.
pub struct Gpu {
    context: Arc<Context>,
    isa: GpuIsa,
    is_precise: bool,
    /// Bound to each buffer parameter that a kernel variant never accesses.
    placeholder_buffer: DeviceMemory,
    workspace: Mutex<Workspace>,
    deferred_errors: DeferredErrors,
    max_submission_macs: u64,
}

/// Device memory that operations reuse.
#[derive(Default)]
struct Workspace {
    linear: LinearWorkspace,
    attention: AttentionWorkspace,
    pools: PagePools,
    index_buffer: CachedIndexBuffer,
    recurrent_metadata: CachedIndexBuffer,
    /// The output of the MoE router: an expert ID and a routing weight for each assignment.
    expert_assignments: ScratchBuffer,
    temporaries: TemporaryBuffers,
}

/// Buffers whose contents are valid only within one operation. Each is named for its usual role in that operation.
#[derive(Default)]
struct TemporaryBuffers {
    input: Buffer,
    intermediate: Buffer,
    output: Buffer,
}

impl Gpu {
    /// Opens a GPU, and checks that it runs a test kernel correctly. It shares its queue and its compiled kernels with
    /// any other open `Gpu` of the same adapter.
    pub fn new(options: GpuOptions) -> Result<Self> {
        let context = Context::open_shared(options.adapter_index)?;
        let adapter = &context.adapter;
        let gpu = match options.isa {
            None => Self::select_verified_isa(&context, options)?,
            Some(isa) if adapter.isas.contains(&isa) => Self::from_context(context.clone(), isa, options)?,
            Some(isa) => {
                let supported = Vec::from_iter(adapter.isas.iter().map(|isa| isa.name())).join(", ");
                return Err(Error::Input(format!("{adapter} does not support {isa}; it supports {supported}")));
            }
        };
        gpu.verify_copy()?;
        Ok(gpu)
    }

    fn from_context(context: Arc<Context>, isa: GpuIsa, options: GpuOptions) -> Result<Self> {
        let mut gpu = Self {
            placeholder_buffer: context.driver.allocate_words(ALLOCATION_GRANULARITY_WORDS)?,
            context,
            isa,
            is_precise: options.precise,
            workspace: Mutex::default(),
            deferred_errors: DeferredErrors::default(),
            max_submission_macs: 0,
        };
        gpu.max_submission_macs = options.submission_products.unwrap_or_else(|| gpu.get_default_submission_macs());
        Ok(gpu)
    }

    fn driver(&self) -> &dyn Driver {
        &*self.context.driver
    }

    /// The adapter in use.
    pub fn adapter(&self) -> &Adapter {
        &self.context.adapter
    }

    /// The instruction set in use.
    pub fn isa(&self) -> GpuIsa {
        self.isa
    }

    /// Returns the name of the matmul kernel for weights in `format`, in the prefill or the decode phase.
    pub fn get_kernel_name(&self, format: Format, is_prefill: bool) -> &'static str {
        MatmulKernel::select_kernel(self, format, is_prefill).get_name(self.isa)
    }

    /// Whether kernels use tensor cores, which round their operands to 16 bits.
    pub fn has_tensor_cores(&self) -> bool {
        self.isa != GpuIsa::Portable && !self.is_precise
    }

    /// Allocates at least `word_count` uninitialized words. Kernels index with `u32`, which limits the size.
    fn allocate_memory(&self, word_count: usize) -> Result<DeviceMemory> {
        if word_count > u32::MAX as usize {
            return Err(driver::make_size_limit_error(word_count, u32::MAX as usize));
        }
        self.driver().allocate_words(word_count.max(1).next_multiple_of(ALLOCATION_GRANULARITY_WORDS))
    }

    fn upload_to_new_memory(&self, words: &[u32]) -> Result<DeviceMemory> {
        let memory = self.allocate_memory(words.len())?;
        self.driver().upload_words(words, &memory, 0)?;
        Ok(memory)
    }

    /// Returns the error of any earlier operation that could not return it.
    fn check_error(&self) -> Result<()> {
        self.deferred_errors.report_error()
    }

    /// Runs an operation that cannot return an error, and defers any error. Until that is reported, later operations are
    /// skipped, because their input buffers may have the wrong shapes.
    fn enqueue_operation(&self, operation: impl FnOnce(&mut Workspace) -> Result<()>) {
        let workspace = &mut lock(&self.workspace);
        if !self.deferred_errors.has_error()
            && let Err(error) = operation(workspace)
        {
            self.deferred_errors.record_error(error);
        }
    }
}

/// Locks `mutex`, ignoring poisoning: a panic leaves none of this crate's guarded data unusable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
