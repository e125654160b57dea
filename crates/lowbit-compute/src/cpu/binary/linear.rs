//! The binary matmul. Matrix rows are grouped into blocks of 64 with one row per lane, so that a block yields one
//! output word and needs no horizontal sums.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, must_cast};
use lowbit_formats::Result;

use crate::cpu::memory::{Arena, Region};
use crate::cpu::simd::{LANES, Simd, kernel, unroll, unroll_array};

/// Number of bits in a word.
pub const WORD_BITS: usize = 64;

/// Number of vectors that hold one 32-bit value per row of a block.
const BLOCK_VECTORS: usize = WORD_BITS / LANES;
/// Number of tokens that share one load of the weights, if there are enough registers.
const TILE_TOKENS: usize = 4;
const PEAK_LOOP_ITERATIONS: usize = 1 << 16;

/// One 32-bit value from each row of a block.
type BlockColumn = [i32; WORD_BITS];

/// The weights of one output.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// The packed weights. Padding bits also count toward the Hamming distance.
    pub bits: &'a [u64],
    /// Added to the Hamming distance. The sum must fit an `i32`.
    pub offset: i32,
}

/// A binary weight matrix, repacked for the kernels.
pub struct BitMatrix {
    input_word_count: usize,
    output_word_count: usize,
    /// For each block: a [`BlockColumn`] of offsets, then one [`BlockColumn`] per 32 input bits.
    columns: Region,
}

impl BitMatrix {
    pub(in crate::cpu) fn new(matrices: &[&[Row]], arena: &mut Arena) -> Result<Self> {
        let blocks = Vec::from_iter(matrices.iter().flat_map(|rows| rows.chunks(WORD_BITS)));
        let input_word_count = blocks[0][0].bits.len();
        let columns_per_block = 1 + 2 * input_word_count;
        let mut columns = arena.allocate(blocks.len() * columns_per_block * size_of::<BlockColumn>())?;

        let packed_blocks = cast_slice_mut::<_, BlockColumn>(&mut columns).chunks_mut(columns_per_block);
        for (rows, packed_block) in blocks.iter().zip(packed_blocks) {
            for (lane, row) in rows.iter().enumerate() {
                assert_eq!(row.bits.len(), input_word_count);
                packed_block[0][lane] = row.offset;
                for (column, &half_word) in packed_block[1..].iter_mut().zip(cast_slice(row.bits)) {
                    column[lane] = half_word;
                }
            }
        }
        Ok(Self { input_word_count, output_word_count: blocks.len(), columns })
    }

    /// Returns the number of words of output signs per token.
    pub fn output_word_count(&self) -> usize {
        self.output_word_count
    }

    /// Returns the number of 1-bit multiply-accumulates per token.
    pub fn mac_count(&self) -> usize {
        self.input_word_count * self.output_word_count * WORD_BITS * WORD_BITS
    }

    pub(in crate::cpu) fn count_tokens(&self, inputs: &[u64]) -> usize {
        assert!(inputs.len().is_multiple_of(self.input_word_count));
        inputs.len() / self.input_word_count
    }

    pub(super) fn compute_sums<S: Simd>(&self, simd: S, inputs: &[u64], output: &mut Vec<i32>) {
        let block_count = self.output_word_count;
        output.resize(self.count_tokens(inputs) * block_count * WORD_BITS, 0);
        let output: &mut [BlockColumn] = output.as_chunks_mut().0;
        self.compute_with_epilogue(
            simd,
            inputs,
            #[inline(always)]
            move |token, block, sums| output[token * block_count + block] = must_cast(sums),
        );
    }

    pub(in crate::cpu) fn compute_signs<S: Simd>(&self, simd: S, inputs: &[u64], output: &mut Vec<u64>) {
        let block_count = self.output_word_count;
        output.resize(self.count_tokens(inputs) * block_count, 0);
        let output = &mut output[..];
        self.compute_with_epilogue(
            simd,
            inputs,
            #[inline(always)]
            move |token, block, sums| {
                output[token * block_count + block] = must_cast(unroll_array!(4, |i| simd.extract_sign_bits(sums[i])));
            },
        );
    }

    /// Calls `epilogue(token, block, sums)` for each token of `inputs` and each block of 64 rows.
    pub(in crate::cpu) fn compute_with_epilogue<S: Simd>(
        &self,
        simd: S,
        inputs: &[u64],
        mut epilogue: impl FnMut(usize, usize, [S::Int; BLOCK_VECTORS]),
    ) {
        let half_word_count = 2 * self.input_word_count;
        let block_count = self.output_word_count;
        let token_count = self.count_tokens(inputs);
        let columns: &[BlockColumn] = cast_slice(&self.columns);
        let inputs: &[i32] = cast_slice(inputs);
        kernel!(simd, {
            let tiled_token_count =
                if const { get_tile_tokens::<S>() > 1 } { token_count / TILE_TOKENS * TILE_TOKENS } else { 0 };
            for block in 0..block_count {
                let columns = &columns[block * (1 + half_word_count)..][..1 + half_word_count];
                if const { get_tile_tokens::<S>() > 1 } {
                    for first_token in (0..tiled_token_count).step_by(TILE_TOKENS) {
                        let sums =
                            compute_tile::<S, TILE_TOKENS>(simd, columns, &inputs[first_token * half_word_count..]);
                        unroll!(TILE_TOKENS, |token| epilogue(first_token + token, block, sums[token]));
                    }
                }
                for token in tiled_token_count..token_count {
                    let [sums] = compute_tile(simd, columns, &inputs[token * half_word_count..]);
                    epilogue(token, block, sums);
                }
            }
        });
    }
}

const fn get_tile_tokens<S: Simd>() -> usize {
    if S::ACCUMULATOR_COUNT > TILE_TOKENS * BLOCK_VECTORS { TILE_TOKENS } else { 1 }
}

/// Returns the sums of one `block` for the first `TOKENS` tokens of `inputs`.
#[inline(always)]
fn compute_tile<S: Simd, const TOKENS: usize>(
    simd: S,
    block: &[BlockColumn],
    inputs: &[i32],
) -> [[S::Int; BLOCK_VECTORS]; TOKENS] {
    let mut sums = [must_cast(block[0]); TOKENS];
    let weights = &block[1..];
    let Some(chunk_len) = S::MAX_POPCOUNT_ACCUMULATIONS else {
        return accumulate_popcounts(simd, sums, weights, inputs, 0..weights.len());
    };

    for start in (0..weights.len()).step_by(chunk_len) {
        let zeros = [[simd.splat_int(0); BLOCK_VECTORS]; TOKENS];
        let counts = accumulate_popcounts(simd, zeros, weights, inputs, start..weights.len().min(start + chunk_len));
        unroll!(TOKENS, |token| {
            sums[token] = unroll_array!(4, |i| simd.add_int(sums[token][i], simd.reduce_popcounts(counts[token][i])));
        });
    }
    sums
}

/// Adds `popcount(weights ^ inputs)` over the range `half_words` to `counts`.
#[inline(always)]
fn accumulate_popcounts<S: Simd, const TOKENS: usize>(
    simd: S,
    mut counts: [[S::Int; BLOCK_VECTORS]; TOKENS],
    weights: &[BlockColumn],
    inputs: &[i32],
    half_words: Range<usize>,
) -> [[S::Int; BLOCK_VECTORS]; TOKENS] {
    let mut rows = [inputs; TOKENS];
    unroll!(TOKENS, |token| rows[token] = &inputs[token * weights.len()..][half_words.clone()]);
    for (index, column) in weights[half_words].iter().enumerate() {
        let column: [S::Int; BLOCK_VECTORS] = must_cast(*column);
        unroll!(TOKENS, |token| {
            let input = simd.splat_int(rows[token][index]);
            counts[token] =
                unroll_array!(4, |i| simd.add_int(counts[token][i], simd.popcount(simd.xor(column[i], input))));
        });
    }
    counts
}

/// Runs only the kernel's XOR, popcount and addition, and returns the number of 1-bit multiply-accumulates.
pub fn run_peak_loop<S: Simd>(simd: S) -> usize {
    const INPUT_COUNT: usize = 64;
    kernel!(simd, {
        // `black_box` keeps the compiler from merging or hoisting the operations.
        let weights = black_box([simd.splat_int(1); BLOCK_VECTORS]);
        let inputs = black_box([[1; TILE_TOKENS]; INPUT_COUNT]);
        let mut counts = [[simd.splat_int(0); BLOCK_VECTORS]; TILE_TOKENS];
        for iteration in 0..PEAK_LOOP_ITERATIONS {
            unroll!(get_tile_tokens::<S>(), |token| {
                let input = simd.splat_int(inputs[iteration % INPUT_COUNT][token]);
                counts[token] =
                    unroll_array!(4, |i| simd.add_int(counts[token][i], simd.popcount(simd.xor(weights[i], input))));
            });
        }
        black_box(counts);
        PEAK_LOOP_ITERATIONS * get_tile_tokens::<S>() * WORD_BITS * u32::BITS as usize
    })
}
