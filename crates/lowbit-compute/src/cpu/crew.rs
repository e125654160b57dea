//! Data parallelism for small networks: each thread runs whole sequences, with no synchronization between layers.

use std::sync::{Arc, Mutex};

use lowbit_formats::Result;

use super::Cpu;
use super::options::CpuOptions;
use super::sync::lock_mutex;
use crate::MAX_GPU_BUFFER_ELEMENTS;

/// GPU batch size as a multiple of the per-core CPU batch size. Smaller batches underutilize the GPU.
const GPU_BATCH_SIZE_MULTIPLIER: usize = 64;
/// Maximum number of host threads that submit to one GPU. This many saturate it, and each needs its own GPU buffers.
const MAX_GPU_THREADS: usize = 4;

/// A rayon pool and a device for each of its threads. Weights that one of the devices loads can be used on all of them.
pub struct Crew<D = Cpu> {
    pool: Arc<rayon::ThreadPool>,
    devices: Vec<D>,
    batch_size_multiplier: usize,
}

impl Crew {
    /// Creates a pool in which each thread has its own single-threaded [`Cpu`].
    pub fn new(options: &CpuOptions) -> Result<Self> {
        let pool = options.build_rayon_pool()?;
        let device_options = CpuOptions { threads: Some(1), ..*options };
        let devices = (0..pool.current_num_threads()).map(|_| Cpu::new(device_options)).collect::<Result<_>>()?;
        Ok(Self { pool: pool.into(), devices, batch_size_multiplier: 1 })
    }
}

impl<D> Crew<D> {
    /// Creates a pool whose threads share `gpu`. One thread's host work overlaps another thread's GPU work.
    pub fn sharing(gpu: D, options: &CpuOptions) -> Result<Self> {
        let thread_count = options.resolve_thread_count()?.min(MAX_GPU_THREADS);
        let pool = CpuOptions { threads: Some(thread_count), ..*options }.build_rayon_pool()?;
        Ok(Self { pool: pool.into(), devices: vec![gpu], batch_size_multiplier: GPU_BATCH_SIZE_MULTIPLIER })
    }

    /// Returns the calling thread's device.
    pub fn device(&self) -> &D {
        &self.devices[self.pool.current_thread_index().unwrap_or(0) % self.devices.len()]
    }

    /// Returns the thread pool.
    pub fn pool(&self) -> &Arc<rayon::ThreadPool> {
        &self.pool
    }

    /// Returns the number of items that a thread should process at once. `cpu_batch_size` is the number that fits a
    /// core's cache, and `elements_per_item` is the size of one item's largest activation.
    pub fn compute_batch_size(&self, cpu_batch_size: usize, elements_per_item: usize) -> usize {
        let max_batch_size = MAX_GPU_BUFFER_ELEMENTS / elements_per_item;
        (cpu_batch_size * self.batch_size_multiplier).min(max_batch_size).max(cpu_batch_size)
    }
}

/// A pool of reusable scratch objects.
#[derive(Default)]
pub struct ScratchPool<T>(Mutex<Vec<T>>);

impl<T: Default> ScratchPool<T> {
    /// Calls `operation` with exclusive access to a scratch object, which is created if none is free.
    pub fn with_scratch<R>(&self, operation: impl FnOnce(&mut T) -> R) -> R {
        let mut scratch = lock_mutex(&self.0).pop().unwrap_or_default();
        let result = operation(&mut scratch);
        lock_mutex(&self.0).push(scratch);
        result
    }
}
