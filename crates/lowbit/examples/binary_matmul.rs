//! Benchmarks the binary matmul of two square matrices on one thread, and prints the result as JSON for
//! `scripts/compare_fanout.py`. The only argument is the matrix size in bits.

use std::hint::black_box;
use std::time::{Duration, Instant};

use lowbit::{CpuOptions, Result};
use lowbit_compute::binary::{Kernels, Row, WORD_BITS};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

const MIN_DURATION: Duration = Duration::from_millis(300);

fn main() -> Result<()> {
    let size_argument = std::env::args().nth(1).and_then(|size| size.parse().ok());
    let size: usize = size_argument.expect("the first argument must be a matrix size, such as 256");
    let word_count = size / WORD_BITS;

    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut generate_matrix = || Vec::from_iter((0..size * word_count).map(|_| rng.random::<u64>()));
    let weights = generate_matrix();
    let inputs = generate_matrix();

    let kernels = Kernels::new(&CpuOptions::default())?;
    let rows = Vec::from_iter(weights.chunks(word_count).map(|bits| Row { bits, offset: 0 }));
    let matrix = kernels.load_matrix(&[&rows])?;

    let mut sums = Vec::new();
    let mut iteration_count = 0;
    let start = Instant::now();
    while start.elapsed() < MIN_DURATION {
        kernels.compute_sums(&matrix, &inputs, black_box(&mut sums));
        iteration_count += 1;
    }
    let macs_per_second = (iteration_count * size.pow(3)) as f64 / start.elapsed().as_secs_f64();

    println!("{}", json!({ "gbits": macs_per_second / 1e9, "limit_gbits": kernels.measure_macs_per_second() / 1e9 }));
    Ok(())
}
