//! Tests that use a mock driver, and so need no GPU. The `gpu` test of the `lowbit` crate checks the kernels' results.

mod compilation;
mod faults;
mod isa_selection;
mod kv_pools;
mod step;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use cubecl::prelude::KernelDefinition;
use lowbit_compute::*;
use lowbit_formats::{Error, Format, MatrixInfo, QuantizedRows, Result};

use crate::buffer::Buffer;
use crate::context::Context;
use crate::driver::cuda::{CudaDevice, MIN_PDL_COMPUTE_CAPABILITY};
use crate::driver::nvrtc::KernelSource;
use crate::driver::{CompiledKernel, DeviceMemory, Driver};
use crate::weights::Matrix;
use crate::{Adapter, Gpu, GpuIsa, GpuOptions, lock};

/// The calls that a [`MockDriver`] has received.
#[derive(Debug, Default, PartialEq)]
struct DriverCalls {
    allocation_count: usize,
    upload_count: usize,
    /// The ID of each buffer argument of each launch. A buffer's ID stands for its device address.
    launch_buffer_ids: Vec<Vec<usize>>,
}

/// Records its calls and the source of each kernel that it compiles, and runs nothing.
#[derive(Clone, Default)]
struct MockDriver {
    sources: Arc<Mutex<Vec<KernelSource>>>,
    calls: Arc<Mutex<DriverCalls>>,
    next_buffer_id: Arc<AtomicUsize>,
    compute_capability: u32,
    /// The allocation that would get this ID fails.
    failing_buffer_id: Arc<Mutex<Option<usize>>>,
    fails_uploads: bool,
    /// Downloads give ones, or twos if a kernel that contains this instruction was launched since the last download.
    broken_instruction: Option<&'static str>,
    has_wrong_results: Arc<AtomicBool>,
}

impl Driver for MockDriver {
    fn allocate_words(&self, word_count: usize) -> Result<DeviceMemory> {
        let buffer_id = self.next_buffer_id.fetch_add(1, Ordering::Relaxed);
        if *lock(&self.failing_buffer_id) == Some(buffer_id) {
            return Err(Error::OutOfMemory("mock allocation failure".into()));
        }
        lock(&self.calls).allocation_count += 1;
        Ok(DeviceMemory::new(buffer_id, word_count))
    }

    fn upload_words(&self, _: &[u32], _: &DeviceMemory, _: usize) -> Result<()> {
        lock(&self.calls).upload_count += 1;
        if self.fails_uploads { Err(Error::DeviceLost("mock upload failure".into())) } else { Ok(()) }
    }

    fn download_words(&self, _: &DeviceMemory, _: usize, output: &mut [u32]) -> Result<()> {
        let value = if self.has_wrong_results.swap(false, Ordering::Relaxed) { 2f32 } else { 1f32 };
        output.fill(value.to_bits());
        Ok(())
    }

    fn compile_kernel(&self, definition: KernelDefinition) -> Result<CompiledKernel> {
        let source = KernelSource::from_definition(definition)?;
        let is_broken =
            self.broken_instruction.is_some_and(|instruction| source.code.to_str().unwrap().contains(instruction));
        lock(&self.sources).push(source);
        Ok(Box::new(is_broken))
    }

    fn launch_kernel(&self, kernel: &CompiledKernel, _: [u32; 3], buffers: &[&DeviceMemory], _: &[u32]) -> Result<()> {
        let is_broken = *kernel.downcast_ref::<bool>().unwrap();
        self.has_wrong_results.fetch_or(is_broken, Ordering::Relaxed);
        let buffer_ids = buffers.iter().map(|buffer| *buffer.get_handle::<usize>());
        lock(&self.calls).launch_buffer_ids.push(buffer_ids.collect());
        Ok(())
    }

    fn submit_pending(&self) {}

    fn supports_pdl(&self) -> bool {
        self.compute_capability >= MIN_PDL_COMPUTE_CAPABILITY
    }

    fn get_free_bytes(&self) -> Option<usize> {
        None
    }
}

fn create_context(driver: MockDriver) -> Arc<Context> {
    let device = CudaDevice { ordinal: 0, name: "mock".into(), compute_capability: driver.compute_capability };
    Context::new(Adapter::from_cuda_device(device), Box::new(driver))
}

fn create_gpu(driver: MockDriver, isa: GpuIsa) -> Gpu {
    Gpu::from_context(create_context(driver), isa, GpuOptions::default()).unwrap()
}

fn create_buffer(gpu: &Gpu, row_count: usize, column_count: usize) -> Buffer {
    let mut buffer = Buffer::default();
    buffer.set_shape(gpu, row_count, column_count).unwrap();
    buffer
}

fn create_weights(format: Format, row_count: usize, column_count: usize) -> QuantizedRows {
    QuantizedRows::zeroed(MatrixInfo { format, row_count, column_count, tensor_scale: 1.0 })
}

/// Creates a matrix with one projection of the given shape for each of `formats`.
fn create_matrix(gpu: &Gpu, formats: &[Format], row_count: usize, column_count: usize) -> Matrix {
    let weights = Vec::from_iter(formats.iter().map(|&format| create_weights(format, row_count, column_count)));
    let projections = Vec::from_iter(weights.iter().map(|weights| Projection::new(weights)));
    gpu.load_matrix(&projections, AllocationKind::Arena).unwrap()
}

/// Allocates enough pages for [`create_decode_sequence`].
fn allocate_pages(gpu: &Gpu, layout: KvCacheLayout) -> Vec<Arc<<Gpu as Device>::Page>> {
    (0..9).map(|_| Arc::new(gpu.allocate_kv_page(layout, None).unwrap())).collect()
}

/// Creates one decode token whose context has several KV splits.
fn create_decode_sequence(pages: &mut [Arc<<Gpu as Device>::Page>]) -> Sequence<'_, Gpu> {
    Sequence { pages, cached_token_count: 520, new_token_count: 1, output_count: 1, is_prefill: false }
}
