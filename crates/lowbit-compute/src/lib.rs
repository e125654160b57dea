//! The [`Device`] interface that forward passes are written against, and its [`Cpu`] backend.

mod cpu;
mod device;

pub use cpu::{Cpu, CpuOptions, Crew, Isa, MAX_THREADS, RooflineBenchmark, ScratchPool, binary};
pub use device::*;
