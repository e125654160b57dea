//! XOR-popcount kernels for binary networks, whose weights and activations are single bits.
//!
//! Bits are packed into `u64` words, least significant bit first. A call takes microseconds, so it runs on the calling
//! thread, and callers parallelize over tokens or sequences.

mod attention;
mod linear;

use std::sync::Mutex;

use lowbit_formats::Result;

use super::isa::{Isa, with_isa};
use super::memory::Arena;
use super::options::CpuOptions;
use super::roofline::measure_min_seconds;
use super::sync::lock_mutex;
pub use attention::{Cache, Heads, MAX_HEAD_DIM};
pub use linear::{BitMatrix, Row, WORD_BITS};

/// Number of timed repetitions in [`Kernels::measure_macs_per_second`].
const BENCHMARK_REPETITIONS: usize = 8;

/// The binary kernels for one instruction set.
pub struct Kernels {
    isa: Isa,
    arena: Mutex<Arena>,
}

impl Kernels {
    /// Selects the instruction set from `options`, and ignores its other fields.
    pub fn new(options: &CpuOptions) -> Result<Self> {
        Ok(Self { isa: options.resolve_isa()?, arena: Mutex::default() })
    }

    /// Returns the instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Concatenates `matrices`, whose rows must all have the same length. Each matrix starts at a new word of the
    /// output, and is padded to whole words with rows whose sums are non-negative.
    pub fn load_matrix(&self, matrices: &[&[Row]]) -> Result<BitMatrix> {
        BitMatrix::new(matrices, &mut lock_mutex(&self.arena))
    }

    /// Computes, for each token and matrix row, the row's offset plus their Hamming distance.
    ///
    /// `inputs` has shape `[tokens, input words]`, and `output` is resized to `[tokens, 64 * output words]`.
    pub fn compute_sums(&self, matrix: &BitMatrix, inputs: &[u64], output: &mut Vec<i32>) {
        with_isa!(self.isa, |simd| matrix.compute_sums(simd, inputs, output));
    }

    /// Computes the sign bits of [`Kernels::compute_sums`], where 1 means negative. `output` is resized to
    /// `[tokens, output words]`.
    pub fn compute_signs(&self, matrix: &BitMatrix, inputs: &[u64], output: &mut Vec<u64>) {
        with_isa!(self.isa, |simd| matrix.compute_signs(simd, inputs, output));
    }

    /// Appends one token to `cache` and computes hard attention: each head outputs the value of its highest-scoring
    /// key, and a tie goes to the oldest key.
    ///
    /// A key's score is its ±1 dot product with the query, minus the head's ALiBi slope times its distance. `qkv`
    /// starts with the query, the key and the value, each of the same length as `output`.
    pub fn apply_attention(&self, heads: &Heads, cache: &mut Cache, qkv: &[u64], output: &mut [u64]) {
        with_isa!(self.isa, |simd| attention::apply_attention(simd, heads, cache, qkv, output));
    }

    /// Measures one thread's peak rate of 1-bit multiply-accumulates, with all operands in registers.
    pub fn measure_macs_per_second(&self) -> f64 {
        let mut mac_count = 0;
        let seconds = measure_min_seconds(0..BENCHMARK_REPETITIONS, |_| {
            mac_count = with_isa!(self.isa, |simd| linear::run_peak_loop(simd));
        });
        mac_count as f64 / seconds
    }
}
