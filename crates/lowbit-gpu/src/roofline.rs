//! Measures the GPU's peak memory bandwidth and arithmetic throughput, so that a speed can be given as a percentage of
//! the roofline.

use std::time::Instant;

use cubecl::prelude::*;
use lowbit_compute::PeakThroughput;
use lowbit_formats::Result;

use crate::driver::DeviceMemory;
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, kernel_params};
use crate::math::{U32x4, create_zeroed_array};
use crate::ptx;
use crate::{Gpu, GpuIsa};

/// Together the buffers are far larger than any cache.
const BUFFER_COUNT: usize = 8;
/// The largest buffer that every driver supports.
const WORDS_PER_BUFFER: usize = 1 << 25;
/// The 16-byte loads of each thread of the bandwidth kernel.
const LOADS_PER_THREAD: usize = 8;
/// The independent accumulators of each thread of the arithmetic kernel.
const ACCUMULATOR_COUNT: usize = 64;
/// The K dimension of an MMA: the MACs that one instruction adds to each accumulator.
const MMA_K: usize = 16;
/// The duration of a measurement, which makes the launch and download latency negligible.
const TARGET_SECONDS: f64 = 0.03;
const MAX_ITERATIONS: f64 = 4096.0;

/// Measures the peak throughput of a [`Gpu`]. It can be run repeatedly.
pub struct GpuRooflineBenchmark<'a> {
    gpu: &'a Gpu,
    buffers: Vec<DeviceMemory>,
}

kernel_params! {
    struct BenchmarkParams / BenchmarkArgs {
        memory: Box<[U32x4]>,
        iteration_count: usize,
    }
}

impl<'a> GpuRooflineBenchmark<'a> {
    /// Allocates 1 GiB of device memory.
    pub fn new(gpu: &'a Gpu) -> Result<Self> {
        let buffers = (0..BUFFER_COUNT).map(|_| gpu.allocate_memory(WORDS_PER_BUFFER)).collect::<Result<_>>()?;
        Ok(Self { gpu, buffers })
    }

    /// Measures the current peak throughput. MACs are in BF16 if the GPU uses tensor cores, and otherwise in f32.
    pub fn measure_peak_throughput(&self) -> Result<PeakThroughput> {
        let Self { gpu, buffers } = self;
        let block_count = WORDS_PER_BUFFER / (4 * LOADS_PER_THREAD * DEFAULT_BLOCK_DIM);
        let config = LaunchConfig { grid_dim: [block_count, 1, 1], block_dim: DEFAULT_BLOCK_DIM };

        let bytes_per_iteration = size_of::<u32>() * BUFFER_COUNT * WORDS_PER_BUFFER;
        let bandwidth_rate = self.measure_iterations_per_second(|iteration_count| {
            for memory in buffers.iter().cycle().take(iteration_count * BUFFER_COUNT) {
                gpu.launch_kernel(bandwidth_kernel::expand, (), config, BenchmarkArgs { memory, iteration_count })?;
            }
            Ok(())
        })?;

        let isa = if gpu.has_tensor_cores() { gpu.isa() } else { GpuIsa::Portable };
        let macs_per_accumulator = if isa == GpuIsa::Portable { 1 } else { MMA_K };
        let macs_per_iteration = block_count * DEFAULT_BLOCK_DIM * ACCUMULATOR_COUNT * macs_per_accumulator;
        let arithmetic_rate = self.measure_iterations_per_second(|iteration_count| {
            let args = BenchmarkArgs { memory: &buffers[0], iteration_count };
            gpu.launch_kernel(arithmetic_kernel::expand, isa, config, args)
        })?;

        Ok(PeakThroughput {
            bytes_per_second: bandwidth_rate * bytes_per_iteration as f64,
            macs_per_second: arithmetic_rate * macs_per_iteration as f64,
        })
    }

    fn measure_iterations_per_second(&self, launch_iterations: impl Fn(usize) -> Result<()>) -> Result<f64> {
        let measure_seconds = |iteration_count| -> Result<f64> {
            let start = Instant::now();
            launch_iterations(iteration_count)?;
            self.gpu.driver().download_words(&self.buffers[0], 0, &mut [0])?;
            Ok(start.elapsed().as_secs_f64())
        };

        // The warm-up run compiles the kernel.
        measure_seconds(1)?;
        let iteration_count = (TARGET_SECONDS / measure_seconds(1)?).clamp(1.0, MAX_ITERATIONS) as usize;
        Ok(iteration_count as f64 / measure_seconds(iteration_count)?)
    }
}

#[cube]
fn bandwidth_kernel(mut params: BenchmarkParams, #[comptime] _variant: ()) {
    let offset = CUBE_POS_X as usize * comptime!(LOADS_PER_THREAD * DEFAULT_BLOCK_DIM) + UNIT_POS_X as usize;
    let mut checksum = 0u32;
    #[unroll]
    for index in 0..LOADS_PER_THREAD {
        let vector = params.memory[offset + index * DEFAULT_BLOCK_DIM];
        checksum ^= vector.extract(0usize) ^ vector.extract(1usize) ^ vector.extract(2usize) ^ vector.extract(3usize);
    }

    ptx::wait_for_grid_dependency();
    consume_value(&mut params, checksum);
}

#[cube]
fn arithmetic_kernel(mut params: BenchmarkParams, #[comptime] isa: GpuIsa) {
    let mut accumulators = create_zeroed_array(ACCUMULATOR_COUNT);
    let mut operands = Array::<u32>::new(4usize);
    let shared_len = comptime!(if isa == GpuIsa::Wgmma { 2048 } else { DEFAULT_BLOCK_DIM });
    let mut shared = Shared::<[U32x4]>::new_slice(shared_len);
    ptx::wait_for_grid_dependency();

    // The initial values depend on run-time inputs, so that the compiler cannot fold the loop.
    shared[UNIT_POS_X as usize] = U32x4::new(0u32);
    #[unroll]
    for index in 0..4usize {
        operands[index] = 0x3F80_3F80 + UNIT_POS_X;
    }
    #[unroll]
    for index in 0..ACCUMULATOR_COUNT {
        accumulators[index] = f32::cast_from(index + params.iteration_count);
    }

    for _ in 0..params.iteration_count {
        if comptime!(isa == GpuIsa::Wgmma) {
            let token_count = comptime!(2 * ACCUMULATOR_COUNT);
            ptx::wgmma_fence();
            ptx::wgmma_bf16(&mut accumulators, 0usize, &operands, 0usize, &shared, 0usize, token_count);
            ptx::wgmma_commit_and_wait_previous();
        } else if comptime!(isa == GpuIsa::Mma) {
            #[unroll]
            for index in 0..comptime!(ACCUMULATOR_COUNT / 4) {
                ptx::mma_bf16(&mut accumulators, 4 * index, &operands, 0usize, &operands, 0usize);
            }
        } else {
            #[unroll]
            for index in 0..ACCUMULATOR_COUNT {
                accumulators[index] = fma(accumulators[index], 0.5f32, f32::reinterpret(operands[0]));
            }
        }
    }
    if comptime!(isa == GpuIsa::Wgmma) {
        ptx::wgmma_wait_all(&mut accumulators, ACCUMULATOR_COUNT);
    }

    let mut checksum = 0u32;
    #[unroll]
    for index in 0..ACCUMULATOR_COUNT {
        checksum ^= u32::reinterpret(accumulators[index]);
    }
    consume_value(&mut params, checksum);
}

/// Prevents dead-code elimination of the computation of `value`, by a store that almost never executes.
#[cube]
fn consume_value(params: &mut BenchmarkParams, value: u32) {
    if value == 0x1234_5678 {
        params.memory[0] = U32x4::new(value);
    }
}
