//! A projection in the CPU's [layout](super::layout): repacking at load time, and dequantization of strips and rows.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use lowbit_formats::{MatrixInfo, QuantizedRows, Result};
use rayon::prelude::*;

use super::layout::{self, DequantizedStrips, Layout, STRIP_COLUMNS, with_layout};
use super::memory::Region;
use super::simd::{F32x16, LANES, Simd};
use crate::Projection;

/// Number of tiles that a loader thread reads from the weight source at once.
const TILES_PER_READ: usize = 4;

/// The repacked weights and the bias of one [`Projection`].
pub(super) struct PackedProjection {
    pub info: MatrixInfo,
    /// One vector per tile.
    pub bias: Option<Vec<F32x16>>,
    /// See [`Projection::input_scale`].
    pub input_scale: Option<f32>,
    /// Shape `[tiles, superblocks, superblock bytes]`.
    data: Region,
}

impl PackedProjection {
    /// Returns the size of a matrix after repacking.
    pub fn compute_byte_count(info: &MatrixInfo) -> usize {
        info.row_count.div_ceil(LANES) * compute_tile_bytes(info)
    }

    /// Reads `projection` and repacks it into `data`, which has at least [`Self::compute_byte_count`] bytes.
    pub fn load(projection: &Projection, mut data: Region) -> Result<Self> {
        let info = projection.weights.info();
        let chunks = data[..Self::compute_byte_count(&info)].par_chunks_mut(TILES_PER_READ * compute_tile_bytes(&info));
        chunks.enumerate().try_for_each(|(index, tiles)| -> Result<()> {
            let first_row = index * TILES_PER_READ * LANES;
            let rows =
                projection.weights.read_rows(first_row..info.row_count.min(first_row + TILES_PER_READ * LANES))?;
            with_layout!(info.format, |L| pack_tiles::<L>(rows, tiles));
            Ok(())
        })?;

        let bias = projection.bias.map(|bias| {
            let mut vectors = vec![F32x16::default(); info.row_count.div_ceil(LANES)];
            cast_slice_mut(&mut vectors)[..info.row_count].copy_from_slice(bias);
            vectors
        });
        Ok(Self { info, bias, input_scale: projection.input_scale, data })
    }

    pub fn tile_count(&self) -> usize {
        self.info.row_count.div_ceil(LANES)
    }

    /// Returns the number of strips in a tile.
    pub fn strip_count(&self) -> usize {
        self.info.column_count.div_ceil(STRIP_COLUMNS)
    }

    /// Returns the superblocks of `tiles`, which are contiguous.
    #[inline(always)]
    pub fn get_tile_data<L: Layout>(&self, tiles: Range<usize>) -> &[u8] {
        let tile_bytes = self.strip_count().div_ceil(L::STRIP_COUNT) * L::SUPERBLOCK_BYTES;
        &self.data[tiles.start * tile_bytes..tiles.end * tile_bytes]
    }

    /// Dequantizes strip `strip_index` of up to four `tiles`.
    #[inline(never)]
    pub fn dequantize_strips<S: Simd>(
        &self,
        simd: S,
        tiles: Range<usize>,
        strip_index: usize,
        output: &mut DequantizedStrips,
    ) {
        for (tile_slot, tile) in tiles.enumerate() {
            with_layout!(self.info.format, |L| {
                let strip = L::get_strip(self.get_tile_data::<L>(tile..tile + 1), strip_index);
                layout::dequantize_strip::<S, L>(simd, strip, self.info.tensor_scale, tile_slot, output);
            });
        }
    }

    pub fn dequantize_row<S: Simd>(&self, simd: S, row: usize, output: &mut [f32]) {
        assert!(row < self.info.row_count);
        let tile = row / LANES;
        let lane = row % LANES;
        let mut columns = [[F32x16::default(); 4]; STRIP_COLUMNS];
        for (strip_index, output) in output.chunks_mut(STRIP_COLUMNS).enumerate() {
            self.dequantize_strips(simd, tile..tile + 1, strip_index, &mut columns);
            output.iter_mut().zip(&columns).for_each(|(output, column)| *output = column[0].0[lane]);
        }
    }
}

fn compute_tile_bytes(info: &MatrixInfo) -> usize {
    with_layout!(info.format, |L| info.column_count.div_ceil(L::STRIP_COUNT * STRIP_COLUMNS) * L::SUPERBLOCK_BYTES)
}

/// Repacks stored `rows` into whole `tiles`.
fn pack_tiles<L: Layout>(rows: QuantizedRows, tiles: &mut [u8]) {
    let QuantizedRows { info, codes, scales } = rows;
    let superblock_count = info.column_count.div_ceil(L::STRIP_COUNT * STRIP_COLUMNS);
    let code_bytes = L::CODE_BYTES / LANES;
    let scale_bytes = L::SCALE_BYTES / LANES;
    let codes = pad_rows(codes, info.row_count, superblock_count * code_bytes);
    let scales = pad_rows(scales, info.row_count, superblock_count * scale_bytes);

    for (index, superblock) in tiles.chunks_exact_mut(L::SUPERBLOCK_BYTES).enumerate() {
        let first_chunk = index / superblock_count * LANES * superblock_count + index % superblock_count;
        let (packed_scales, packed_codes) = superblock.split_at_mut(L::SCALE_BYTES);
        L::pack_codes(gather_chunks(&codes, first_chunk, superblock_count, code_bytes), packed_codes);
        L::pack_scales(gather_chunks(&scales, first_chunk, superblock_count, scale_bytes), packed_scales);
    }
}

/// Splits `bytes` into chunks of `chunk_bytes` and returns the 16 chunks `first_chunk + i * chunk_stride`.
#[inline(always)]
fn gather_chunks(bytes: &[u8], first_chunk: usize, chunk_stride: usize, chunk_bytes: usize) -> [&[u8]; LANES] {
    let mut chunks = [bytes; LANES];
    for (lane, chunk) in chunks.iter_mut().enumerate() {
        *chunk = &bytes[(first_chunk + lane * chunk_stride) * chunk_bytes..][..chunk_bytes];
    }
    chunks
}

/// Zero-pads each of the `row_count` rows of `bytes` to `row_bytes`, and the number of rows to whole tiles.
fn pad_rows(bytes: Vec<u8>, row_count: usize, row_bytes: usize) -> Vec<u8> {
    let padded_len = row_count.next_multiple_of(LANES) * row_bytes;
    if bytes.len() == padded_len {
        return bytes;
    }
    let mut padded = vec![0; padded_len];
    for (padded_row, row) in padded.chunks_exact_mut(row_bytes).zip(bytes.chunks_exact(bytes.len() / row_count)) {
        padded_row[..row.len()].copy_from_slice(row);
    }
    padded
}
