//! Tiled bidirectional attention on AMX, in BF16 with f32 accumulation.
//!
//! Each lane holds one query, so the softmax needs no horizontal sums. BF16 has the exponent range of f32, so the
//! numerators are first computed without subtracting a maximum. Only if a denominator then overflows or underflows is
//! the computation repeated with each query's maximum score subtracted.

use std::arch::x86_64::__m512;
use std::f32::consts::LOG2_E;
use std::ops::RangeInclusive;

use bytemuck::{cast_slice, cast_slice_mut, must_cast};

use super::tiled::{QueryTask, run_query_tasks};
use crate::BidirectionalAttention;
use crate::cpu::buffer::{Buffer, copy_padded, grow_scratch};
use crate::cpu::simd::amx::{AccumulatorBlock, Amx, BLOCK_SIZE, TILE_ROW_BYTES, TileOperand, TileRegisters};
use crate::cpu::simd::{F32x16, LANES, Simd, kernel, math};
use crate::cpu::{Cpu, Workspace};

/// Number of 32-key groups whose softmax numerators are buffered at once.
const GROUPS_PER_SPLIT: usize = 8;
/// Softmax denominators in this range have neither overflowed nor lost precision to underflow.
const SAFE_DENOMINATORS: RangeInclusive<f32> = 1e-24..=1e24;
/// Mean ratio of a value truncated to BF16 to the original value. The output is divided by it to remove that bias.
const BF16_TRUNCATION_RATIO: f32 = 0.997_18;
/// Lower clamp on `score - max`, in base 2. It avoids subnormal numerators, which are slow.
const MIN_EXPONENT: f32 = -100.0;

/// Two consecutive AMX tiles, which hold 32 x 32 BF16 values.
type TilePair = [[F32x16; LANES]; 2];
/// One value for each query of a group of 32.
type PerQuery = [F32x16; 2];

/// Per-thread scratch memory.
#[derive(Default)]
pub struct Scratch {
    /// The f32 heads of one group, with shape `[32 tokens, vectors]`.
    rows: Vec<F32x16>,
    /// Shape `[query groups, key_chunk_count]`.
    queries: Vec<TilePair>,
    /// Shape `[query groups, value_chunk_count]`. A block has one row per value channel and one lane per query.
    accumulators: Vec<AccumulatorBlock>,
}

/// The dimensions of the packed keys and values. A head has `[key groups, key_chunk_count + value_chunk_count]`
/// tile pairs, where a group is 32 tokens and a chunk is 32 channels.
#[derive(Clone, Copy)]
struct PackedShape {
    key_count: usize,
    key_chunk_count: usize,
    value_chunk_count: usize,
    /// Added to the base-2 score of the last key.
    last_key_bias: f32,
}

impl PackedShape {
    #[inline(always)]
    fn group_count(self) -> usize {
        self.key_count.div_ceil(BLOCK_SIZE)
    }

    /// Returns the number of tile pairs per key group.
    #[inline(always)]
    fn group_stride(self) -> usize {
        self.key_chunk_count + self.value_chunk_count
    }
}

pub fn apply_tiled_attention(
    amx: Amx,
    workspace: &mut Workspace,
    layer: &BidirectionalAttention<Cpu>,
    output: &mut Buffer,
) {
    let Workspace { pool, scratch, packed_kv, .. } = workspace;
    let simd = amx.simd;
    let shape = PackedShape {
        key_count: layer.keys.buffer.row_count(),
        key_chunk_count: layer.keys.head_dim.div_ceil(BLOCK_SIZE),
        value_chunk_count: layer.values.head_dim.div_ceil(BLOCK_SIZE),
        last_key_bias: (layer.get_last_key_repeat_count() as f32).log2(),
    };
    let PackedShape { key_count, key_chunk_count, value_chunk_count, .. } = shape;
    let group_count = shape.group_count();
    let head_stride = group_count * shape.group_stride();

    // The packing tasks are ordered by token instead of by head, so that each thread reads whole input rows.
    let packed_kv: &mut [TilePair] =
        cast_slice_mut(grow_scratch(packed_kv, layer.head_count * head_stride * BLOCK_SIZE));
    let mut groups = Vec::from_iter(packed_kv.chunks_mut(shape.group_stride()).enumerate());
    groups.sort_by_key(|(index, _)| index % group_count);
    pool.for_each(scratch, &mut groups, |scratch, (index, group)| {
        let head = *index / group_count;
        let first_token = *index % group_count * BLOCK_SIZE;
        let tokens = first_token..key_count.min(first_token + BLOCK_SIZE);
        let (packed_keys, packed_values) = group.split_at_mut(key_chunk_count);
        let rows = &mut scratch.amx_attention.rows;

        let keys = tokens.clone().map(|token| layer.keys.get_head(token, head));
        pack_heads::<_, false>(simd, copy_group(keys, key_chunk_count, rows), 1.0, packed_keys);
        let values = tokens.map(|token| layer.values.get_head(token, head));
        pack_values(simd, copy_group(values, value_chunk_count, rows), packed_values);
    });

    let packed_kv = &*packed_kv;
    run_query_tasks(pool, scratch, layer, output, |scratch, mut task| {
        let Scratch { rows, queries, accumulators } = &mut scratch.amx_attention;
        let query_group_count = task.queries.len().div_ceil(BLOCK_SIZE);
        let queries = grow_scratch(queries, query_group_count * key_chunk_count);
        let accumulators = grow_scratch(accumulators, query_group_count * value_chunk_count);
        for (first_token, group) in task.queries.clone().step_by(BLOCK_SIZE).zip(queries.chunks_mut(key_chunk_count)) {
            let heads = (first_token..task.queries.end).map(|token| layer.queries.get_head(token, task.head));
            pack_heads::<_, true>(simd, copy_group(heads, key_chunk_count, rows), layer.scale * LOG2_E, group);
        }

        let head = PackedKvHead { amx, shape, tile_pairs: &packed_kv[task.head * head_stride..][..head_stride] };
        let mut denominators = head.compute_attention::<false>(queries, &[], accumulators);
        if !cast_slice(&denominators).iter().all(|denominator| SAFE_DENOMINATORS.contains(denominator)) {
            let max_scores = Vec::from_iter(queries.chunks(key_chunk_count).map(|group| head.find_max_scores(group)));
            denominators = head.compute_attention::<true>(queries, &max_scores, accumulators);
        }
        write_normalized(simd, accumulators, &denominators, &mut task);
    });
}

/// Truncates `low` and `high` to BF16, and packs them into the low and high half of each lane.
#[inline(always)]
fn truncate_to_bf16_pairs<S: Simd>(simd: S, low: S::F32, high: S::F32) -> S::F32 {
    must_cast(simd.select(0xFFFF_0000, must_cast(high), simd.shift_right(must_cast(low), 16)))
}

/// Like [`truncate_to_bf16_pairs`], but rounds to nearest.
#[inline(always)]
fn round_to_bf16_pairs<S: Simd>(simd: S, low: S::F32, high: S::F32) -> S::F32 {
    let half_ulp = simd.splat_int(0x8000);
    let low = must_cast(simd.add_int(must_cast(low), half_ulp));
    let high = must_cast(simd.add_int(must_cast(high), half_ulp));
    truncate_to_bf16_pairs(simd, low, high)
}

/// Copies up to 32 `heads` into a zero-padded matrix of shape `[32, 2 * chunk_count]` vectors.
fn copy_group<'a>(heads: impl Iterator<Item = &'a [f32]>, chunk_count: usize, rows: &mut Vec<F32x16>) -> &[F32x16] {
    let rows = grow_scratch(rows, BLOCK_SIZE * 2 * chunk_count);
    for (row, values) in rows.chunks_exact_mut(2 * chunk_count).zip(heads.chain(std::iter::repeat(&[][..]))) {
        copy_padded(values, row);
    }
    rows
}

/// Packs a group of keys or queries, times `scale`, into one tile pair per chunk. Keys get one tile row each. Queries
/// are transposed, and get one lane each.
fn pack_heads<S: Simd, const TRANSPOSE: bool>(simd: S, rows: &[F32x16], scale: f32, output: &mut [TilePair]) {
    let chunk_count = output.len();
    let chunks = rows.as_chunks::<2>().0;
    kernel!(simd, {
        let scale = simd.splat(scale);
        for (chunk, tile_pair) in output.iter_mut().enumerate() {
            for (half, tile) in tile_pair.iter_mut().enumerate() {
                let mut tile_rows = [scale; LANES];
                for (token, row) in tile_rows.iter_mut().enumerate() {
                    let [low, high] = &chunks[(half * LANES + token) * chunk_count + chunk];
                    *row = round_to_bf16_pairs(simd, simd.mul(simd.load(low), scale), simd.mul(simd.load(high), scale));
                }
                *tile = must_cast(if TRANSPOSE { math::transpose(simd, tile_rows) } else { tile_rows });
            }
        }
    });
}

/// Packs a group of values with one tile row per channel. Lane `i` holds the tokens `i` and `i + 16`.
fn pack_values<S: Simd>(simd: S, rows: &[F32x16], output: &mut [TilePair]) {
    let stride = 2 * output.len();
    kernel!(simd, {
        for (vector, tile) in output.as_flattened_mut().iter_mut().enumerate() {
            let mut tile_rows = [simd.splat(0.0); LANES];
            for (token, row) in tile_rows.iter_mut().enumerate() {
                let low = simd.load(&rows[token * stride + vector]);
                let high = simd.load(&rows[(token + LANES) * stride + vector]);
                *row = round_to_bf16_pairs(simd, low, high);
            }
            *tile = must_cast(math::transpose(simd, tile_rows));
        }
    });
}

/// Describes tile pairs that are `step_stride` pairs apart as a matmul operand.
#[inline(always)]
fn as_tile_operand(tile_pairs: &[TilePair], step_stride: usize) -> TileOperand<'_, TilePair> {
    TileOperand {
        data: tile_pairs,
        row_stride: TILE_ROW_BYTES,
        tile_stride: LANES * TILE_ROW_BYTES,
        step_stride: step_stride * size_of::<TilePair>(),
    }
}

/// The packed keys and values of one head.
#[derive(Clone, Copy)]
struct PackedKvHead<'a> {
    amx: Amx,
    shape: PackedShape,
    tile_pairs: &'a [TilePair],
}

impl PackedKvHead<'_> {
    /// Issues the matmul of `key_group` with one group of `queries`. It calls `on_chunk(chunk)` after each step, so
    /// that vector instructions can overlap the AMX ones.
    #[inline(always)]
    fn issue_score_matmul(
        &self,
        tiles: &mut TileRegisters,
        key_group: usize,
        queries: &[TilePair],
        mut on_chunk: impl FnMut(usize),
    ) {
        let keys = as_tile_operand(&self.tile_pairs[key_group * self.shape.group_stride()..], 1);
        let queries = as_tile_operand(queries, 1);
        tiles.zero_accumulators();
        for chunk in 0..self.shape.key_chunk_count {
            tiles.accumulate_bf16(&keys, &queries, chunk);
            on_chunk(chunk);
        }
    }

    /// Stores the result of [`Self::issue_score_matmul`] with one row per key, and masks the rows past the last key.
    #[inline(always)]
    fn store_scores(&self, tiles: &mut TileRegisters, key_group: usize, scores: &mut AccumulatorBlock) {
        tiles.store_accumulators(scores);
        let remaining_key_count = self.shape.key_count - key_group * BLOCK_SIZE;
        if remaining_key_count <= BLOCK_SIZE {
            let last_scores = cast_slice_mut::<_, f32>(&mut scores[remaining_key_count - 1]);
            last_scores.iter_mut().for_each(|score| *score += self.shape.last_key_bias);
            cast_slice_mut(&mut scores[remaining_key_count..]).fill(f32::NEG_INFINITY);
        }
    }

    /// Returns the maximum score of each query in one group.
    fn find_max_scores(self, queries: &[TilePair]) -> PerQuery {
        let simd = self.amx.simd;
        let mut tiles = self.amx.configure_tiles();
        let mut scores = AccumulatorBlock::default();
        kernel!(simd, {
            let mut max_scores = [simd.splat(f32::MIN); 2];
            for key_group in 0..self.shape.group_count() {
                self.issue_score_matmul(&mut tiles, key_group, queries, |_| ());
                self.store_scores(&mut tiles, key_group, &mut scores);
                for [low, high] in &scores {
                    max_scores = [simd.max(max_scores[0], simd.load(low)), simd.max(max_scores[1], simd.load(high))];
                }
            }
            must_cast(max_scores)
        })
    }

    /// Sets `accumulators` to the unnormalized attention outputs, and returns the softmax denominators. `max_scores` is
    /// only read if `SUBTRACT_MAX`.
    fn compute_attention<const SUBTRACT_MAX: bool>(
        self,
        queries: &[TilePair],
        max_scores: &[PerQuery],
        accumulators: &mut [AccumulatorBlock],
    ) -> Vec<PerQuery> {
        let simd = self.amx.simd;
        let mut tiles = self.amx.configure_tiles();
        let PackedShape { key_chunk_count, value_chunk_count, .. } = self.shape;
        let group_count = self.shape.group_count();
        let group_stride = self.shape.group_stride();
        let mut all_denominators = vec![PerQuery::default(); queries.len() / key_chunk_count];
        accumulators.fill(AccumulatorBlock::default());

        kernel!(simd, {
            let mut scores = AccumulatorBlock::default();
            let mut numerators = [[PerQuery::default(); LANES]; GROUPS_PER_SPLIT];
            let pairs_per_chunk = LANES.div_ceil(key_chunk_count);
            for first_group in (0..group_count).step_by(GROUPS_PER_SPLIT) {
                let split_len = GROUPS_PER_SPLIT.min(group_count - first_group);
                for (query_group, denominators) in all_denominators.iter_mut().enumerate() {
                    let queries = &queries[query_group * key_chunk_count..];
                    let mut softmax = SoftmaxAccumulator::<SUBTRACT_MAX> {
                        amx: self.amx,
                        max_scores: if SUBTRACT_MAX {
                            must_cast(max_scores[query_group])
                        } else {
                            [simd.splat(0.0); 2]
                        },
                        denominators: must_cast(*denominators),
                    };

                    // Software pipelining: the vector units exponentiate one key group while AMX scores the next.
                    self.issue_score_matmul(&mut tiles, first_group, queries, |_| ());
                    for (key_group, numerators) in (first_group..).zip(&mut numerators[..split_len]) {
                        self.store_scores(&mut tiles, key_group, &mut scores);
                        if key_group + 1 == first_group + split_len {
                            softmax.compute_numerators(&scores, 0, LANES, numerators);
                            break;
                        }
                        self.issue_score_matmul(
                            &mut tiles,
                            key_group + 1,
                            queries,
                            #[inline(always)]
                            |chunk| {
                                softmax.compute_numerators(
                                    &scores,
                                    chunk * pairs_per_chunk,
                                    pairs_per_chunk,
                                    numerators,
                                )
                            },
                        );
                    }
                    *denominators = must_cast(softmax.denominators);

                    let numerators = TileOperand {
                        data: &numerators,
                        row_stride: 2 * TILE_ROW_BYTES,
                        tile_stride: TILE_ROW_BYTES,
                        step_stride: size_of::<TilePair>(),
                    };
                    let blocks = &mut accumulators[query_group * value_chunk_count..][..value_chunk_count];
                    for (chunk, block) in blocks.iter_mut().enumerate() {
                        let first_pair = first_group * group_stride + key_chunk_count + chunk;
                        let values = as_tile_operand(&self.tile_pairs[first_pair..], group_stride);
                        tiles.load_accumulators(block);
                        for group in 0..split_len {
                            tiles.accumulate_bf16(&values, &numerators, group);
                        }
                        tiles.store_accumulators(block);
                    }
                }
            }
            all_denominators
        })
    }
}

/// The running softmax denominators of 32 queries.
struct SoftmaxAccumulator<const SUBTRACT_MAX: bool> {
    amx: Amx,
    max_scores: [__m512; 2],
    denominators: [__m512; 2],
}

impl<const SUBTRACT_MAX: bool> SoftmaxAccumulator<SUBTRACT_MAX> {
    /// Exponentiates the base-2 `scores` of the first (`half == 0`) or second 16 queries.
    #[inline(always)]
    fn exponentiate_scores(&self, scores: &F32x16, half: usize) -> __m512 {
        let simd = self.amx.simd;
        let shifted = simd.max(simd.splat(MIN_EXPONENT), simd.sub(simd.load(scores), self.max_scores[half]));
        self.amx.exp2_approx(if SUBTRACT_MAX { shifted } else { simd.load(scores) })
    }

    /// Computes the BF16 `numerators` of up to `pair_count` key pairs from `first_pair`, and adds them to the
    /// denominators. Pair `i` is the keys `i` and `i + 16`, as in [`pack_values`].
    #[inline(always)]
    fn compute_numerators(
        &mut self,
        scores: &AccumulatorBlock,
        first_pair: usize,
        pair_count: usize,
        numerators: &mut [PerQuery; LANES],
    ) {
        let simd = self.amx.simd;
        for pair in first_pair..LANES.min(first_pair + pair_count) {
            for half in 0..2 {
                let low = self.exponentiate_scores(&scores[pair][half], half);
                let high = self.exponentiate_scores(&scores[pair + LANES][half], half);
                self.denominators[half] = simd.add(self.denominators[half], simd.add(low, high));
                numerators[pair][half] = must_cast(truncate_to_bf16_pairs(simd, low, high));
            }
        }
    }
}

/// Divides `accumulators` by `denominators`, transposes them to one row per query, and writes them to the task's
/// output.
fn write_normalized<S: Simd>(
    simd: S,
    accumulators: &[AccumulatorBlock],
    denominators: &[PerQuery],
    task: &mut QueryTask,
) {
    let row_count = task.queries.len();
    let chunk_count = accumulators.len() / denominators.len();
    kernel!(simd, {
        for first_row in (0..row_count).step_by(LANES) {
            let group = first_row / BLOCK_SIZE;
            let half = first_row / LANES % 2;
            let scales = simd.div(simd.splat(BF16_TRUNCATION_RATIO.recip()), simd.load(&denominators[group][half]));
            let channels = accumulators[group * chunk_count..][..chunk_count].as_flattened();

            for (vector, channels) in channels.as_chunks::<LANES>().0.iter().enumerate() {
                let mut normalized = [scales; LANES];
                for (normalized, channel) in normalized.iter_mut().zip(channels) {
                    *normalized = simd.mul(scales, simd.load(&channel[half]));
                }
                let rows: [[f32; LANES]; LANES] = must_cast(math::transpose(simd, normalized));
                for (row, values) in (first_row..row_count).zip(&rows) {
                    let Some(output) = task.get_output(row).chunks_mut(LANES).nth(vector) else { break };
                    output.copy_from_slice(&values[..output.len()]);
                }
            }
        }
    });
}
