//! Repacks one stored row, on the host, into the device [`layout`](super::layout).

use bytemuck::{cast_slice, cast_slice_mut};
use lowbit_formats::format::grid::{BlockQuantSpec, CODES_PER_PLANE};
use lowbit_formats::{Format, QuantizedRows};

use super::layout::{PAIRS_PER_TILE, STRIP_COLUMNS, TILE_K, WeightLayout};
use crate::ptx::WARP_SIZE;

/// The position of a row within its tile.
#[derive(Clone, Copy)]
pub struct TileRow {
    pub pair: usize,
    /// 0 for the pair's low row, and 1 for its high row.
    pub half: usize,
}

/// Writes the block scales of `row` to `tile`, which must start zeroed.
pub fn repack_scales(rows: &QuantizedRows, row: usize, target: TileRow, tile: &mut [u32]) {
    let row_bytes = rows.info.row_scale_bytes();
    let stored = &rows.scales[row * row_bytes..][..row_bytes];
    for (bytes, pair_words) in stored.chunks(2).zip(tile.as_chunks_mut::<PAIRS_PER_TILE>().0) {
        let halfword = u16::from_le_bytes([bytes[0], bytes.get(1).copied().unwrap_or(0)]);
        pair_words[target.pair] |= u32::from(halfword) << (16 * target.half);
    }
}

/// Writes the codes of `row` to `tile`.
pub fn repack_codes(rows: &QuantizedRows, row: usize, target: TileRow, tile: &mut [u32]) {
    let format = rows.info.format;
    let words_per_strip = WeightLayout { format }.bits_per_code();
    let row_bytes = rows.info.row_code_bytes();
    let mut words = vec![0u32; row_bytes.div_ceil(4).next_multiple_of(words_per_strip)];
    cast_slice_mut(&mut words)[..row_bytes].copy_from_slice(&rows.codes[row * row_bytes..][..row_bytes]);

    match format {
        Format::Nvfp4 => words.iter_mut().for_each(|word| *word = deinterleave_nibbles(*word)),
        Format::Nf3 => words.as_chunks_mut().0.iter_mut().for_each(|strip| *strip = expand_nf3_to_nibbles(*strip)),
        Format::BlockQuant(quant_type) => {
            for strips in words.chunks_exact_mut(2 * words_per_strip) {
                reorder_bit_planes(quant_type.spec(), strips);
            }
        }
        Format::F32 | Format::F16 | Format::Bf16 | Format::Int8 => {}
    }

    let k_tiles = tile.chunks_exact_mut(words_per_strip * 2 * WARP_SIZE);
    for (k_tile, k_tile_words) in k_tiles.zip(words.chunks(words_per_strip * TILE_K / STRIP_COLUMNS)) {
        for (strip, strip_words) in k_tile_words.chunks_exact(words_per_strip).enumerate() {
            let lane = 4 * target.pair + strip;
            for (warp_words, &word) in k_tile.as_chunks_mut::<{ 2 * WARP_SIZE }>().0.iter_mut().zip(strip_words) {
                warp_words[2 * lane + target.half] = word;
            }
        }
    }
}

/// Moves the even nibbles of `word` to its low 16 bits, and the odd nibbles to its high 16 bits.
fn deinterleave_nibbles(word: u32) -> u32 {
    let delta_swap = |word: u32, mask: u32, shift: u32| {
        let difference = (word ^ word >> shift) & mask;
        word ^ difference ^ difference << shift
    };
    delta_swap(delta_swap(word, 0x00F0_00F0, 4), 0x0000_FF00, 8)
}

/// Converts an NF3 block from its stored packing, which has eight 3-bit codes in every three bytes.
fn expand_nf3_to_nibbles(words: [u32; 3]) -> [u32; 3] {
    // Spreads the eight codes in the low 24 bits of `packed`, one to a nibble.
    let spread_codes = |packed: u32| {
        let halfwords = packed & 0xFFF | packed << 4 & 0x0FFF_0000;
        let bytes = halfwords & 0x003F_003F | halfwords << 2 & 0x3F00_3F00;
        bytes & 0x0707_0707 | bytes << 1 & 0x7070_7070
    };
    let first_quarters = [words[0], words[0] >> 24 | words[1] << 8, words[1] >> 16 | words[2] << 16].map(spread_codes);
    let last_quarter = spread_codes(words[2] >> 8);
    std::array::from_fn(|index| first_quarters[index] | last_quarter << (3 - index) & 0x8888_8888)
}

/// Converts the stored bit planes of two strips, in place, to planes in column order.
fn reorder_bit_planes(spec: BlockQuantSpec, strips: &mut [u32]) {
    let codes = spec.unpack_codes(cast_slice(strips));
    for (strip_codes, strip) in codes.chunks(CODES_PER_PLANE / 2).zip(strips.chunks_exact_mut(spec.bits)) {
        let (low_plane, high_plane) = strip.split_at_mut(spec.low_bits());
        pack_bit_plane(strip_codes, 0, low_plane);
        pack_bit_plane(strip_codes, spec.low_bits(), high_plane);
    }
}

/// Fills `plane` with `plane.len()` bits of each of a strip's `codes`, starting at bit `first_bit`.
fn pack_bit_plane(codes: &[u8], first_bit: usize, plane: &mut [u32]) {
    let bit_count = plane.len();
    let mask = (1 << bit_count) - 1;
    for (word, codes) in plane.iter_mut().zip(codes.chunks(STRIP_COLUMNS / bit_count.max(1))) {
        *word = codes.iter().rfold(0, |word, &code| word << bit_count | u32::from(code) >> first_bit & mask);
    }
}
