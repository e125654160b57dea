//! The settings of the CPU backend.

use std::num::NonZero;

use lowbit_formats::{Error, Result};

use super::isa::Isa;

/// Maximum number of threads of a [`Cpu`](super::Cpu).
pub const MAX_THREADS: usize = 1024;

/// The thread count, instruction set and precision of the CPU backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuOptions {
    /// Number of threads. The default is one per physical core, limited by the process's CPU affinity and cgroup quota.
    pub threads: Option<usize>,
    /// The instruction set. The default is the fastest that the CPU supports.
    pub isa: Option<Isa>,
    /// Whether to multiply exactly dequantized weights by f32 activations, and to keep the KV cache in f32.
    pub precise: bool,
}

impl CpuOptions {
    /// Returns `isa` or its default. It fails if the CPU does not support the requested instruction set.
    pub fn resolve_isa(&self) -> Result<Isa> {
        let Some(requested) = self.isa else { return Ok(Isa::list_available().next().unwrap_or(Isa::Portable)) };
        if Isa::list_available().any(|isa| isa == requested) {
            return Ok(requested);
        }
        let supported = Vec::from_iter(Isa::list_available().map(Isa::name)).join(", ");
        Err(Error::Input(format!("this CPU does not support {requested}; it supports {supported}")))
    }

    /// Returns `threads` or its default. It fails if `threads` is not in `1..=MAX_THREADS`.
    pub fn resolve_thread_count(&self) -> Result<usize> {
        let get_default = || {
            let available_count = std::thread::available_parallelism().map_or(1, NonZero::get);
            available_count.min(num_cpus::get_physical()).min(MAX_THREADS)
        };
        match self.threads.unwrap_or_else(get_default) {
            thread_count @ 1..=MAX_THREADS => Ok(thread_count),
            thread_count => Err(Error::Input(format!("threads must be from 1 to {MAX_THREADS}, not {thread_count}"))),
        }
    }

    /// Builds a rayon pool of [`CpuOptions::resolve_thread_count`] threads, for coarse-grained work.
    pub fn build_rayon_pool(&self) -> Result<rayon::ThreadPool> {
        let thread_count = self.resolve_thread_count()?;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build();
        pool.map_err(|error| Error::Runtime(format!("cannot start {thread_count} threads: {error}")))
    }
}
