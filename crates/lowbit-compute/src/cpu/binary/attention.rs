//! Hard (argmax) attention on bits: each head outputs the value of its highest-scoring key. One vector scores a block
//! of 16 keys.
//!
//! Within a chunk of [`CHUNK_KEYS`] keys, a key's **rank** is `score * CHUNK_KEYS - index`, so one integer maximum
//! finds the oldest of the highest-scoring keys.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, must_cast};

use crate::cpu::simd::{F32x16, LANES, Simd, kernel, unroll};

/// Maximum number of bits in a head. It keeps the magnitude of every rank below 2^30.
pub const MAX_HEAD_DIM: usize = 1 << 15;

const CHUNK_KEYS: usize = 256;
/// Added to the ranks of positions past the last key.
const MASKED_RANK: i32 = -1 << 30;
/// The 16 elements from index `n` of this table, flattened, mask the last `n` lanes.
const TAIL_MASKS: [[i32; LANES]; 2] = [[0; LANES], [MASKED_RANK; LANES]];

/// The attention heads of one layer.
pub struct Heads {
    heads: Vec<Head>,
    /// The bit fields of all heads, in order.
    fields: Vec<BitField>,
    max_lookback: Option<usize>,
}

/// The bits of one head within one 32-bit half word.
#[derive(Clone, Copy)]
struct BitField {
    half_word: usize,
    mask: u32,
}

struct Head {
    /// The slope and index terms of the ranks of a chunk's first 16 keys.
    rank_bias: [i32; LANES],
    slope: i32,
    /// A key cannot have the highest score if it is further than this from the newest key or, for a negative slope,
    /// from the oldest key.
    max_distance: usize,
    /// Indices into `Heads::fields`.
    fields: Range<usize>,
}

impl Heads {
    /// Creates one head of `head_dim` bits for each ALiBi slope. The heads' bits are concatenated without padding.
    pub fn new(head_dim: usize, slopes: &[i32]) -> Self {
        assert!((1..=MAX_HEAD_DIM).contains(&head_dim));
        let mut heads = Vec::new();
        let mut fields = Vec::new();
        for (index, &slope) in slopes.iter().enumerate() {
            let start = index * head_dim;
            let end = start + head_dim;
            let first_field = fields.len();
            fields.extend((start / 32..end.div_ceil(32)).map(|half_word| {
                let mask_below = |bit: usize| ((1u64 << bit.saturating_sub(32 * half_word).min(32)) - 1) as u32;
                BitField { half_word, mask: mask_below(end) & !mask_below(start) }
            }));

            // Two dot products differ by at most `2 * head_dim`, so all steeper slopes select the same key.
            let max_slope = 2 * head_dim as i32 + 1;
            let slope = slope.clamp(-max_slope, max_slope);
            heads.push(Head {
                rank_bias: from_fn(|lane| lane as i32 * (slope * CHUNK_KEYS as i32 - 1)),
                slope,
                max_distance: (2 * head_dim).checked_div(slope.unsigned_abs() as usize).unwrap_or(usize::MAX),
                fields: first_field..fields.len(),
            });
        }

        let max_lookback = heads.iter().try_fold(0, |max, head| (head.slope > 0).then_some(head.max_distance.max(max)));
        Self { heads, fields, max_lookback }
    }

    /// Returns the maximum distance at which a key can be selected. It is `None` unless every slope is positive.
    pub fn max_lookback(&self) -> Option<usize> {
        self.max_lookback
    }
}

/// The KV cache of one sequence in one layer. It grows until it covers [`Heads::max_lookback`], and then acts as a ring
/// buffer.
#[derive(Clone, Default)]
pub struct Cache {
    token_count: usize,
    /// Shape `[blocks, half words]`, with one position per lane.
    keys: Vec<F32x16>,
    /// Shape `[blocks * LANES, half words]`.
    values: Vec<u32>,
}

impl Cache {
    /// Writes a token to the slot `position & ring_mask`.
    #[inline(always)]
    fn append_token(&mut self, key: &[u32], value: &[u32], ring_mask: usize) {
        let slot = self.token_count & ring_mask;
        let half_word_count = key.len();
        if slot * half_word_count == self.values.len() {
            self.append_block(half_word_count);
        }
        for (vector, &half_word) in self.keys[slot / LANES * half_word_count..].iter_mut().zip(key) {
            vector.0[slot % LANES] = f32::from_bits(half_word);
        }
        self.values[slot * half_word_count..][..half_word_count].copy_from_slice(value);
        self.token_count += 1;
    }

    #[cold]
    fn append_block(&mut self, half_word_count: usize) {
        self.keys.resize(self.keys.len() + half_word_count, F32x16::default());
        self.values.resize(self.values.len() + LANES * half_word_count, 0);
    }
}

pub fn apply_attention<S: Simd>(simd: S, heads: &Heads, cache: &mut Cache, qkv: &[u64], output: &mut [u64]) {
    let qkv: &[u32] = cast_slice(qkv);
    let output: &mut [u32] = cast_slice_mut(output);
    let half_word_count = output.len();
    let position = cache.token_count;
    // Whole blocks are scored, so the ring also needs space for a partial block at each end.
    let ring_mask = heads.max_lookback.map_or(usize::MAX, |lookback| (lookback + 2 * LANES).next_power_of_two() - 1);

    kernel!(simd, {
        let query = &qkv[..half_word_count];
        let key = &qkv[half_word_count..2 * half_word_count];
        let value = &qkv[2 * half_word_count..3 * half_word_count];
        cache.append_token(key, value, ring_mask);

        let scorer = KeyScorer { keys: &cache.keys, half_word_count, ring_mask, query };
        for head in &heads.heads {
            let fields = &heads.fields[head.fields.clone()];
            let candidates = match head.slope {
                0.. => position.saturating_sub(head.max_distance) / LANES * LANES..position + 1,
                _ => 0..position.min(head.max_distance) + 1,
            };
            let best_slot = scorer.find_best_position(simd, head, fields, candidates) & ring_mask;
            let best_value = &cache.values[best_slot * half_word_count..];
            for &BitField { half_word, mask } in fields {
                output[half_word] = output[half_word] & !mask | best_value[half_word] & mask;
            }
        }
    });
}

/// Scores the cached keys against one query.
struct KeyScorer<'a> {
    keys: &'a [F32x16],
    half_word_count: usize,
    ring_mask: usize,
    query: &'a [u32],
}

impl KeyScorer<'_> {
    /// Returns the oldest highest-scoring position in `positions`, which must start at a block boundary.
    #[inline(always)]
    fn find_best_position<S: Simd>(&self, simd: S, head: &Head, fields: &[BitField], positions: Range<usize>) -> usize {
        let mut best_position = 0;
        let mut best_score = i32::MIN;
        let mut start = positions.start;
        while start < positions.end {
            let rank = self.find_max_rank(simd, head, fields, start..positions.end.min(start + CHUNK_KEYS));
            let index = rank.wrapping_neg() & (CHUNK_KEYS as i32 - 1);
            let score = (rank + index) / CHUNK_KEYS as i32 + head.slope * (start - positions.start) as i32;
            if score > best_score {
                best_position = start + index as usize;
                best_score = score;
            }
            start += CHUNK_KEYS;
        }
        best_position
    }

    /// Returns the maximum rank in `chunk`. It uses `2 * matching bits + slope * index` as the score, which differs
    /// from the true score by a constant.
    #[inline(always)]
    fn find_max_rank<S: Simd>(&self, simd: S, head: &Head, fields: &[BitField], chunk: Range<usize>) -> i32 {
        let bias_increment = simd.splat_int(head.rank_bias[1] * LANES as i32);
        let mut rank_bias = simd.load_int(&head.rank_bias);
        let mut max_ranks = simd.splat_int(i32::MIN);
        let mut start = chunk.start;
        loop {
            let block = &self.keys[(start & self.ring_mask) / LANES * self.half_word_count..];
            let mut match_counts = simd.splat_int(0);
            for &BitField { half_word, mask } in fields {
                let inverted_query = simd.splat_int((!self.query[half_word]).cast_signed());
                let matches = simd.xor(simd.load_int(&block[half_word]), inverted_query);
                let counts = simd.popcount(simd.and(matches, simd.splat_int(mask.cast_signed())));
                match_counts = simd.add_int(match_counts, simd.reduce_popcounts(counts));
            }
            let ranks = simd.add_int(simd.shift_left(match_counts, (2 * CHUNK_KEYS).ilog2()), rank_bias);

            start += LANES;
            if start >= chunk.end {
                let tail_mask = &TAIL_MASKS.as_flattened()[start - chunk.end..][..LANES];
                let tail_mask = simd.load_int(&tail_mask.as_chunks::<LANES>().0[0]);
                max_ranks = simd.max_int(max_ranks, simd.add_int(ranks, tail_mask));
                break;
            }
            max_ranks = simd.max_int(max_ranks, ranks);
            rank_bias = simd.add_int(rank_bias, bias_increment);
        }

        unroll!(4, |step| {
            max_ranks = simd.max_int(max_ranks, must_cast(simd.swap_lanes(must_cast(max_ranks), 1 << step)));
        });
        must_cast::<_, [i32; LANES]>(max_ranks)[0]
    }
}
