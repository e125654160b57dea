//! The inner loops of a scan. A tile is 16 columns of a head's state matrix, with one vector for each key channel, so
//! a lane is an output channel and there are no horizontal sums.

use bytemuck::must_cast;

use crate::cpu::simd::streaming::StreamingWriter;
use crate::cpu::simd::{F32x16, Simd, unroll};

/// Number of rows in one iteration of a loop over a tile.
const GROUP_ROWS: usize = 4;

/// One sum for each row of a group, which hides the latency of the multiply-adds.
type PartialSums<S> = [<S as Simd>::F32; GROUP_ROWS];

/// Returns the number of rows in a tile. Keys and queries are padded with zeros to that length.
pub(super) fn compute_tile_rows(key_head_dim: usize) -> usize {
    key_head_dim.next_multiple_of(GROUP_ROWS)
}

/// Where a pass over a tile reads and writes its rows.
pub(super) trait Tile<S: Simd> {
    fn get_rows(&self) -> &[F32x16];

    /// Writes the new value of a row. A pass calls it for each row in order.
    fn store_row(&mut self, simd: S, group: usize, row: usize, value: S::F32);
}

impl<S: Simd> Tile<S> for &mut [F32x16] {
    #[inline(always)]
    fn get_rows(&self) -> &[F32x16] {
        self
    }

    #[inline(always)]
    fn store_row(&mut self, _: S, group: usize, row: usize, value: S::F32) {
        self.as_chunks_mut::<GROUP_ROWS>().0[group][row] = must_cast(value);
    }
}

/// A tile that is read from one state and written to another, which allows only one pass.
pub(super) struct StreamedTile<'a, 'b, S: Simd> {
    pub source: &'a [F32x16],
    pub writer: &'a mut StreamingWriter<'b, S>,
}

impl<S: Simd> Tile<S> for StreamedTile<'_, '_, S> {
    #[inline(always)]
    fn get_rows(&self) -> &[F32x16] {
        self.source
    }

    #[inline(always)]
    fn store_row(&mut self, simd: S, group: usize, row: usize, value: S::F32) {
        // The next tile follows this one in memory.
        simd.prefetch_l2(self.source.as_ptr().wrapping_add(self.source.len() + group * GROUP_ROWS + row).cast());
        self.writer.push(value);
    }
}

/// The operands of [`update_tile`]. Each slice has an element for each row of the tile.
pub(super) struct TileUpdate<'a, S: Simd> {
    pub decay: f32,
    pub key: &'a [f32],
    pub update: S::F32,
    pub query: &'a [f32],
    /// The key of the following token.
    pub next_key: &'a [f32],
}

/// The products of an updated tile with two vectors.
pub(super) struct TileProducts<S: Simd> {
    /// `tile^T * query`
    pub output: S::F32,
    /// `tile^T * next_key`, or zero if that was not requested.
    pub prediction: S::F32,
}

/// Returns `tile^T * key`. The bits equal those of [`TileProducts::prediction`].
#[inline(always)]
pub(super) fn multiply_tile<S: Simd>(simd: S, tile: &[F32x16], key: &[f32]) -> S::F32 {
    let mut sums = [simd.splat(0.0); GROUP_ROWS];
    for (rows, key) in tile.as_chunks::<GROUP_ROWS>().0.iter().zip(key.as_chunks::<GROUP_ROWS>().0) {
        unroll!(GROUP_ROWS, |row| accumulate_row(simd, &mut sums, row, simd.load(&rows[row]), key[row]));
    }
    add_partial_sums(simd, sums)
}

/// Sets `tile` to `decay * tile + key * update^T`, and multiplies the result in the same pass. The prediction is
/// computed only if `PREDICTS` is set.
#[inline(always)]
pub(super) fn update_tile<S: Simd, const PREDICTS: bool>(
    simd: S,
    tile: &mut impl Tile<S>,
    operands: &TileUpdate<S>,
) -> TileProducts<S> {
    let group_count = tile.get_rows().len() / GROUP_ROWS;
    let keys = &operands.key.as_chunks::<GROUP_ROWS>().0[..group_count];
    let queries = &operands.query.as_chunks::<GROUP_ROWS>().0[..group_count];
    let next_keys = &operands.next_key.as_chunks::<GROUP_ROWS>().0[..group_count];
    let decay = simd.splat(operands.decay);

    let mut outputs = [simd.splat(0.0); GROUP_ROWS];
    let mut predictions = [simd.splat(0.0); GROUP_ROWS];
    for group in 0..group_count {
        unroll!(GROUP_ROWS, |row| {
            let previous = simd.load(&tile.get_rows().as_chunks::<GROUP_ROWS>().0[group][row]);
            let state = simd.mul_add(decay, previous, simd.mul(simd.splat(keys[group][row]), operands.update));
            tile.store_row(simd, group, row, state);
            accumulate_row(simd, &mut outputs, row, state, queries[group][row]);
            if PREDICTS {
                accumulate_row(simd, &mut predictions, row, state, next_keys[group][row]);
            }
        });
    }
    TileProducts { output: add_partial_sums(simd, outputs), prediction: add_partial_sums(simd, predictions) }
}

/// Adds `values * factor` to the partial sum of `row`. Without registers for two sets of sums, rows share them.
#[inline(always)]
fn accumulate_row<S: Simd>(simd: S, sums: &mut PartialSums<S>, row: usize, values: S::F32, factor: f32) {
    let sum_count = if S::ACCUMULATOR_COUNT >= 2 * GROUP_ROWS { GROUP_ROWS } else { GROUP_ROWS / 2 };
    sums[row % sum_count] = simd.mul_add(values, simd.splat(factor), sums[row % sum_count]);
}

#[inline(always)]
fn add_partial_sums<S: Simd>(simd: S, sums: PartialSums<S>) -> S::F32 {
    simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]))
}
