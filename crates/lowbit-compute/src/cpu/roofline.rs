//! Measures the CPU's peak memory bandwidth and int8 throughput, so that speeds can be reported as a % of roofline.

use std::hint::black_box;
use std::time::Instant;

use bytemuck::cast_slice;
use lowbit_formats::Result;

use super::Cpu;
use super::isa::{Isa, with_base_isa, with_isa};
use super::linear::PrefetchConfig;
use super::matmul::{MAX_TILE_ROWS, get_tile_width};
use super::memory::Region;
use super::simd::{F32x16, LANES, Simd, kernel};
use super::sync::lock_mutex;
use crate::PeakThroughput;

/// Size of the buffer that the bandwidth test reads. It is far larger than any cache.
const BUFFER_BYTES: usize = 1 << 30;
const READ_TASK_BYTES: usize = 1 << 20;
/// The access patterns that the bandwidth test tries, because the fastest depends on the microarchitecture. A distance
/// of 0 disables software prefetch.
const READ_PATTERNS: [PrefetchConfig; 8] = [
    PrefetchConfig { stream_count: 1, distance: 0 },
    PrefetchConfig { stream_count: 2, distance: 0 },
    PrefetchConfig { stream_count: 4, distance: 0 },
    PrefetchConfig { stream_count: 8, distance: 0 },
    PrefetchConfig { stream_count: 1, distance: 2048 },
    PrefetchConfig { stream_count: 1, distance: 8192 },
    PrefetchConfig { stream_count: 2, distance: 4096 },
    PrefetchConfig { stream_count: 4, distance: 1024 },
];
const DOT_ITERATIONS: usize = 1 << 15;
const DOT_TASKS_PER_THREAD: usize = 64;
const DOT_REPETITIONS: usize = 4;

/// Measures the roofline of a [`Cpu`]. It can be run repeatedly, because on a shared machine the results vary over
/// time.
pub struct RooflineBenchmark<'a> {
    cpu: &'a Cpu,
    buffer: Region,
}

impl<'a> RooflineBenchmark<'a> {
    /// Allocates a buffer of 1 GiB.
    pub fn new(cpu: &'a Cpu) -> Result<Self> {
        let mut buffer = Region::new(BUFFER_BYTES)?;
        buffer.fill(1);
        Ok(Self { cpu, buffer })
    }

    /// Measures the peak throughput with the device's threads and instruction set. Multiply-accumulates are int8.
    pub fn measure_peak_throughput(&self) -> PeakThroughput {
        let isa = self.cpu.isa;
        let pool = &mut lock_mutex(&self.cpu.workspace).pool;
        let thread_count = pool.thread_count();

        let chunks = Vec::from_iter(self.buffer.chunks(READ_TASK_BYTES).map(cast_slice));
        let read_seconds = measure_min_seconds(READ_PATTERNS, |pattern| {
            pool.run_tasks(&mut vec![(); thread_count], chunks.len(), |(), index| {
                with_base_isa!(isa, |simd| read_memory(simd, chunks[index], pattern));
            });
        });

        let mut mac_counts = vec![0; thread_count];
        let dot_seconds = measure_min_seconds(0..DOT_REPETITIONS, |_| {
            mac_counts.fill(0);
            pool.run_tasks(&mut mac_counts, DOT_TASKS_PER_THREAD * thread_count, |mac_count, _| {
                *mac_count += run_peak_loop(isa);
            });
        });

        PeakThroughput {
            bytes_per_second: BUFFER_BYTES as f64 / read_seconds,
            macs_per_second: mac_counts.iter().sum::<usize>() as f64 / dot_seconds,
        }
    }
}

/// Times `run_trial` on each of `trials`, and returns the shortest duration in seconds.
pub(super) fn measure_min_seconds<T>(trials: impl IntoIterator<Item = T>, mut run_trial: impl FnMut(T)) -> f64 {
    let durations = trials.into_iter().map(|trial| {
        let start = Instant::now();
        run_trial(trial);
        start.elapsed().as_secs_f64()
    });
    durations.fold(f64::INFINITY, f64::min)
}

fn read_memory<S: Simd>(simd: S, blocks: &[[F32x16; 4]], pattern: PrefetchConfig) {
    let PrefetchConfig { stream_count, distance } = pattern;
    let stream_len = blocks.len() / stream_count;
    kernel!(simd, {
        let mut checksum = simd.splat_int(0);
        for index in 0..stream_len {
            for stream in 0..stream_count {
                for vector in &blocks[stream * stream_len + index] {
                    if distance > 0 {
                        simd.prefetch(std::ptr::from_ref(vector).cast::<u8>().wrapping_add(distance));
                    }
                    checksum = simd.xor(checksum, simd.load_int(vector));
                }
            }
        }
        black_box(checksum);
    });
}

/// Runs only the multiplications of the GEMM microkernel, and returns the number of multiply-accumulates.
fn run_peak_loop(isa: Isa) -> usize {
    #[cfg(target_arch = "x86_64")]
    if let Some(amx) = isa.detect_amx() {
        use super::simd::amx::{BLOCK_SIZE, TILE_ROW_BYTES};

        let iteration_count = DOT_ITERATIONS / 4;
        let mut tiles = amx.configure_tiles();
        (0..iteration_count).for_each(|_| tiles.accumulate_i8_without_loads());
        return iteration_count * BLOCK_SIZE * BLOCK_SIZE * TILE_ROW_BYTES;
    }
    with_isa!(isa, |simd| run_simd_peak_loop(simd))
}

fn run_simd_peak_loop<S: Simd>(simd: S) -> usize {
    const INPUT_COUNT: usize = 64;
    kernel!(simd, {
        let row_count = S::GEMM_TILE_ROWS;
        let width = const { get_tile_width::<S>(S::GEMM_TILE_ROWS) };
        // `black_box` keeps the compiler from merging or hoisting the operations.
        let weights = black_box([simd.splat_int(1); 4]);
        let inputs = black_box([[1; MAX_TILE_ROWS]; INPUT_COUNT]);
        let mut sums = [[simd.splat_int(0); 4]; MAX_TILE_ROWS];
        for iteration in 0..DOT_ITERATIONS {
            for row in 0..row_count {
                for tile in 0..width {
                    sums[row][tile] = simd.dot_i8(sums[row][tile], weights[tile], inputs[iteration % INPUT_COUNT][row]);
                }
            }
        }
        black_box(sums);
        DOT_ITERATIONS * row_count * width * LANES * 4
    })
}
