//! The interface to a GPU driver: memory, a kernel compiler, and one in-order queue.

pub mod adapter;
pub mod cuda;
pub mod nvrtc;
mod nvrtc_library;
mod webgpu;

use std::any::Any;
use std::fmt::Display;
use std::sync::LazyLock;

use cubecl::prelude::KernelDefinition;
use lowbit_formats::{Error, Result};

const BYTES_PER_WORD: usize = size_of::<u32>();

/// An allocation on the device. Dropping it does not block, and work that is already queued can still use it.
pub struct DeviceMemory {
    handle: Box<dyn Any + Send + Sync>,
    pub word_count: usize,
}

impl DeviceMemory {
    pub fn new(handle: impl Any + Send + Sync, word_count: usize) -> Self {
        Self { handle: Box::new(handle), word_count }
    }

    /// Returns the stand-in for an allocation that has failed. Any real allocation has at least one word.
    pub fn get_unallocated() -> &'static Self {
        static UNALLOCATED: LazyLock<DeviceMemory> = LazyLock::new(|| DeviceMemory::new((), 0));
        &UNALLOCATED
    }

    /// Returns an error if this is [`DeviceMemory::get_unallocated`].
    pub fn check_allocated(&self) -> Result<()> {
        if self.word_count == 0 {
            return Err(Error::OutOfMemory("an operand could not be allocated on the GPU".into()));
        }
        Ok(())
    }

    /// Returns the handle that the driver passed to [`DeviceMemory::new`].
    pub fn get_handle<T: Any>(&self) -> &T {
        downcast_handle(&*self.handle)
    }
}

/// A driver's handle to a compiled kernel.
pub type CompiledKernel = Box<dyn Any + Send + Sync>;

pub trait Driver: Send + Sync {
    /// Returns the maximum size of one allocation.
    fn get_max_allocation_words(&self) -> usize {
        u32::MAX as usize
    }

    /// Allocates uninitialized memory.
    fn allocate_words(&self, word_count: usize) -> Result<DeviceMemory>;

    /// Enqueues a copy of `words` to `destination`, starting at word `offset`.
    fn upload_words(&self, words: &[u32], destination: &DeviceMemory, offset: usize) -> Result<()>;

    /// Waits for all queued work, and then fills `output` from `source`, starting at word `offset`.
    fn download_words(&self, source: &DeviceMemory, offset: usize, output: &mut [u32]) -> Result<()>;

    fn compile_kernel(&self, definition: KernelDefinition) -> Result<CompiledKernel>;

    /// Enqueues a launch. `scalars` holds the scalar arguments, and then space for the buffer lengths, which CubeCL
    /// declares but no kernel reads. Each of the two parts is padded to an even length.
    fn launch_kernel(
        &self,
        kernel: &CompiledKernel,
        grid_dim: [u32; 3],
        buffers: &[&DeviceMemory],
        scalars: &[u32],
    ) -> Result<()>;

    /// Submits the pending launches, so that later ones start a new submission.
    fn submit_pending(&self);

    /// Whether launches use programmatic dependent launch. See [`crate::ptx::wait_for_grid_dependency`].
    fn supports_pdl(&self) -> bool;

    /// Whether the device has failed, so that only a newly opened driver can work.
    fn is_lost(&self) -> bool {
        false
    }

    /// Returns the free device memory, or `None` if the driver does not report it.
    fn get_free_bytes(&self) -> Option<usize>;
}

fn make_driver_error(message: impl Display) -> Error {
    Error::DeviceLost(format!("the GPU driver failed: {message}"))
}

fn make_compile_error(message: impl Display) -> Error {
    Error::Runtime(format!("cannot compile a GPU kernel: {message}"))
}

fn make_allocation_error(word_count: usize, reason: impl Display) -> Error {
    Error::OutOfMemory(format!(
        "cannot allocate {:.1} MB on the GPU: {reason}",
        to_megabytes(BYTES_PER_WORD * word_count)
    ))
}

pub fn make_size_limit_error(word_count: usize, max_word_count: usize) -> Error {
    let max_megabytes = to_megabytes(BYTES_PER_WORD * max_word_count);
    make_allocation_error(word_count, format_args!("the maximum size of one buffer is {max_megabytes:.1} MB"))
}

fn to_megabytes(byte_count: usize) -> f64 {
    byte_count as f64 / 1e6
}

fn downcast_handle<T: 'static>(handle: &(dyn Any + Send + Sync)) -> &T {
    handle.downcast_ref().expect("memory and kernels are only passed to the driver that created them")
}
