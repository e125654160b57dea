//! Benchmarks GPU matmuls on random weights, and prints one line of JSON per case for `scripts/check_gpu.py`.
//!
//! Arguments such as `4096x14336x16` (weight rows, weight columns and tokens) replace the default cases.

use std::time::Instant;

use lowbit::{Error, Gpu, GpuOptions, Result};
use lowbit_compute::{AllocationKind, Device, Linear, Projection};
use lowbit_formats::{Format, MatrixInfo, QuantizedRows};
use lowbit_gpu::GpuRooflineBenchmark;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

const DEFAULT_CASES: [Case; 4] = [
    Case { row_count: 8192, column_count: 28672, token_count: 1 },
    Case { row_count: 8192, column_count: 28672, token_count: 16 },
    Case { row_count: 8192, column_count: 28672, token_count: 512 },
    Case { row_count: 8192, column_count: 28672, token_count: 4096 },
];
/// The benchmark cycles through copies of a matrix that total at least this size, which far exceeds the L2 cache.
const WORKING_SET_BYTES: usize = 400 << 20;
const SECONDS_PER_SAMPLE: f64 = 0.05;
const SAMPLE_COUNT: usize = 5;
/// A case with more tokens than this runs as prefill.
const MAX_DECODE_TOKENS: usize = 16;

struct Case {
    row_count: usize,
    column_count: usize,
    token_count: usize,
}

fn parse_case(argument: &str) -> Result<Case> {
    let sizes = argument.split('x').map(str::parse).collect::<Result<Vec<usize>, _>>();
    match sizes.as_deref() {
        Ok(&[row_count @ 1..=usize::MAX, column_count @ 1..=usize::MAX, token_count @ 1..=usize::MAX]) => {
            Ok(Case { row_count, column_count, token_count })
        }
        _ => Err(Error::Input(format!("expected ROWSxCOLUMNSxTOKENS with positive integers, but got {argument}"))),
    }
}

fn main() -> Result<()> {
    let requested_cases = std::env::args().skip(1).map(|argument| parse_case(&argument)).collect::<Result<Vec<_>>>()?;
    let cases = if requested_cases.is_empty() { &DEFAULT_CASES[..] } else { &requested_cases };

    let gpu = &Gpu::new(GpuOptions::default())?;
    let peak = GpuRooflineBenchmark::new(gpu)?.measure_peak_throughput()?;
    let rng = &mut ChaCha8Rng::seed_from_u64(0);

    for format in [Format::Nvfp4, Format::Nf3] {
        for same_shape_cases in cases.chunk_by(|a, b| a.row_count == b.row_count && a.column_count == b.column_count) {
            let Case { row_count, column_count, .. } = same_shape_cases[0];
            let mut weights = QuantizedRows::zeroed(MatrixInfo { format, row_count, column_count, tensor_scale: 1.0 });
            rng.fill(&mut weights.codes[..]);
            weights.scales.fill_with(|| rng.random_range(0x20..0x40));

            let byte_count = weights.codes.len() + weights.scales.len();
            let matrices = (0..WORKING_SET_BYTES.div_ceil(byte_count))
                .map(|_| gpu.load_matrix(&[Projection::new(&weights)], AllocationKind::Evictable))
                .collect::<Result<Vec<_>>>()?;

            for &Case { token_count, .. } in same_shape_cases {
                let values = Vec::from_iter((0..token_count * column_count).map(|_| rng.random_range(-1.0..1.0)));
                let seconds = measure_matmul_seconds(gpu, &matrices, &values, token_count)?;
                let result = json!({
                    "format": format.to_string(),
                    "rows": row_count,
                    "cols": column_count,
                    "tokens": token_count,
                    "microseconds": 1e6 * seconds,
                    "gbps": byte_count as f64 / seconds / 1e9,
                    "limit_gbps": peak.bytes_per_second / 1e9,
                    "gmacs": (row_count * column_count * token_count) as f64 / seconds / 1e9,
                    "limit_gmacs": peak.macs_per_second / 1e9,
                });
                println!("{result}");
            }
        }
    }
    Ok(())
}

/// Returns the median time of one matmul, from f32 inputs to f32 outputs.
fn measure_matmul_seconds(
    gpu: &Gpu,
    matrices: &[<Gpu as Device>::Matrix],
    input_values: &[f32],
    token_count: usize,
) -> Result<f64> {
    let mut input = Default::default();
    let mut output = Default::default();
    gpu.upload(input_values, input_values.len() / token_count, &mut input);
    let prefill_row_count = if token_count > MAX_DECODE_TOKENS { token_count } else { 0 };

    let mut measure_sample = |iteration_count: usize| -> Result<f64> {
        let start = Instant::now();
        for matrix in matrices.iter().cycle().take(iteration_count) {
            gpu.apply_linear(&Linear { prefill_row_count, ..Linear::new(matrix) }, &input, &mut output);
        }
        gpu.download(&output, 0..1, &mut Vec::new())?;
        Ok(start.elapsed().as_secs_f64() / iteration_count as f64)
    };

    // The warm-up run compiles the kernels.
    measure_sample(1)?;
    let iteration_count = (SECONDS_PER_SAMPLE / measure_sample(4)?) as usize + 1;
    let mut samples = (0..SAMPLE_COUNT).map(|_| measure_sample(iteration_count)).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[SAMPLE_COUNT / 2])
}
