//! BIT1: a byte-level language model with 1-bit weights and activations.
//!
//! ```no_run
//! use lowbit::{CpuOptions, GenerateOptions, bit1};
//!
//! let model = bit1::Model::load("model.bin", &CpuOptions::default())?;
//! let chunks: Vec<Vec<u8>> = model.generate(b"ROMEO:", &GenerateOptions::default())?.collect::<Result<_, _>>()?;
//! # Ok::<(), lowbit::Error>(())
//! ```

use std::time::{Duration, Instant};

pub use lowbit_bit1::*;
#[cfg(feature = "train")]
pub use lowbit_train::bit1::*;

use crate::bench::{TOKEN_STRIDE, compute_median};
use crate::{BenchOptions, Result, SamplingParams, Throughput};

/// One prefill or decode call can take microseconds, so each timed run repeats it for at least this long.
const MIN_RUN_DURATION: Duration = Duration::from_millis(100);

/// The result of [`run_benchmark`]. Each roofline counts only XOR and popcount, on the threads that the batch uses.
#[derive(Clone, Copy, Debug)]
pub struct BenchmarkResult {
    /// The prefill throughput, or `None` if the prompt length is zero.
    pub prefill: Option<Throughput>,
    /// The greedy decoding throughput, or `None` if the number of generated tokens is zero.
    pub decode: Option<Throughput>,
    /// The number of threads that the batch used.
    pub thread_count: usize,
    /// The peak binary multiply-accumulates per second of those threads.
    pub peak_macs_per_second: f64,
}

/// Measures prefill and decoding throughput. Each sequence starts with a different synthetic text of `options.depth`
/// bytes, or of one byte if that is zero.
pub fn run_benchmark(model: &Model, options: &BenchOptions) -> Result<BenchmarkResult> {
    options.validate()?;
    let BenchOptions { prefill_length, decode_length, depth, batch_size, run_count } = *options;
    let context_length = depth.max(1);
    model.check_length(context_length, prefill_length.max(decode_length))?;

    let byte_value_count = model.shape().vocab_size.min(256);
    let text_length = context_length.max(prefill_length) + batch_size;
    let text = Vec::from_iter((0..text_length).map(|position| (position * TOKEN_STRIDE % byte_value_count) as u8));
    let get_texts = |length: usize| Vec::from_iter((0..batch_size).map(|offset| &text[offset..][..length]));

    let thread_count = model.thread_count().min(batch_size);
    let peak_macs_per_second = thread_count as f64 * model.kernels().measure_macs_per_second();
    let measure_throughput = |length: usize, includes_lm_head: bool, operation: &dyn Fn(&mut Batch) -> Result<()>| {
        if length == 0 {
            return Ok(None);
        }

        let contexts = get_texts(context_length);
        let measure_run = || measure_calls_per_second(model, &contexts, operation);
        // The first run is a warm-up.
        measure_run()?;
        let call_rates = (0..run_count).map(|_| measure_run()).collect::<Result<_>>()?;
        Result::<_>::Ok(Some(Throughput {
            measured: compute_median(call_rates) * (batch_size * length) as f64,
            roofline: peak_macs_per_second / model.count_macs_per_token(includes_lm_head) as f64,
        }))
    };

    Ok(BenchmarkResult {
        prefill: measure_throughput(prefill_length, false, &|batch| batch.prefill(&get_texts(prefill_length)))?,
        decode: measure_throughput(decode_length, true, &|batch| batch.generate(decode_length).map(drop))?,
        thread_count,
        peak_macs_per_second,
    })
}

/// Calls `operation` repeatedly, each time on a new batch of `contexts`. Creating the batch is not timed.
fn measure_calls_per_second(
    model: &Model,
    contexts: &[&[u8]],
    operation: &dyn Fn(&mut Batch) -> Result<()>,
) -> Result<f64> {
    let run_start = Instant::now();
    let mut timed_duration = Duration::ZERO;
    let mut call_count = 0u64;
    while run_start.elapsed() < MIN_RUN_DURATION {
        let mut batch = model.batch(contexts, &SamplingParams::default())?;
        let call_start = Instant::now();
        operation(&mut batch)?;
        timed_duration += call_start.elapsed();
        call_count += 1;
    }
    Ok(call_count as f64 / timed_duration.as_secs_f64())
}
