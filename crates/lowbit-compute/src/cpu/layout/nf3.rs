//! The layout of an NF3 strip: the E4M3 scales of its two blocks, then three vectors of codes per block.
//!
//! The three vectors hold the 3-bit codes of a block's first 24 columns, in split-nibble order. The top bits of the
//! nibbles hold the last eight columns: vector `i` has bit `i` of their codes. The lookup tables repeat their eight
//! entries, so lookups ignore the top bit.

use bytemuck::must_cast;
use lowbit_formats::Format;
use lowbit_formats::format::nf3;

use super::{IntegerLayout, Layout, Scaling, Strip, dequantize_nibbles, lookup_nibbles, read_chunk, split_nibbles};
use crate::cpu::simd::{LANES, Simd, unroll};

const FLOAT_LEVELS: [f32; 16] = must_cast([nf3::LEVELS; 2]);
/// The levels times 101. Of all int8 denominators, 101 gives the smallest error: at most 0.0013.
const INTEGER_LEVELS: [i8; 16] = must_cast([[-101i8, -61, -36, -13, 13, 36, 61, 101]; 2]);
/// The lowest bit of each nibble.
const NIBBLE_LSB_MASK: u32 = 0x1111_1111;

pub struct Nf3;

impl Nf3 {
    /// Loads a block's scale divided by 256, and its codes as four vectors in split-nibble order.
    #[inline(always)]
    fn load_block<S: Simd>(simd: S, strip: Strip, block: usize) -> (S::F32, [S::Int; 4]) {
        let (scales, codes) = strip.superblock[..Self::SUPERBLOCK_BYTES].split_at(Self::SCALE_BYTES);
        let [first, second, third]: [S::Int; 3] = must_cast(read_chunk::<192>(codes, block));
        let low_bits = simd.select(NIBBLE_LSB_MASK, simd.shift_right(first, 3), simd.shift_right(second, 2));
        let fourth = simd.select(3 * NIBBLE_LSB_MASK, low_bits, simd.shift_right(third, 1));
        (simd.widen_e4m3(read_chunk(scales, block)), [first, second, third, fourth])
    }
}

/// Expands eight consecutive 3-bit codes to one nibble each.
#[inline(always)]
fn expand_to_nibbles(codes: u32) -> u32 {
    let groups_of_four = codes & 0x0FFF | codes << 4 & 0x0FFF_0000;
    let groups_of_two = groups_of_four & 0x003F_003F | groups_of_four << 2 & 0x3F00_3F00;
    groups_of_two & 0x0707_0707 | groups_of_two << 1 & 0x7070_7070
}

impl Layout for Nf3 {
    const FORMAT: Format = Format::Nf3;

    #[inline(always)]
    fn pack_codes(rows: [&[u8]; LANES], codes: &mut [u8]) {
        // words: [groups of eight columns, rows]
        let mut words = [[0; LANES]; 8];
        for (lane, row) in rows.into_iter().enumerate() {
            for (words, &[low, middle, high]) in words.iter_mut().zip(row.as_chunks().0) {
                words[lane] = u32::from_le_bytes([low, middle, high, 0]);
            }
        }
        for word in words.as_flattened_mut() {
            *word = split_nibbles(expand_to_nibbles(*word));
        }

        for (vector, codes) in bytemuck::cast_slice_mut::<_, [u32; LANES]>(codes).iter_mut().enumerate() {
            let block = &words.as_chunks::<4>().0[vector / 3];
            let bit = vector % 3;
            for (lane, codes) in codes.iter_mut().enumerate() {
                *codes = block[bit][lane] | (block[3][lane] >> bit & NIBBLE_LSB_MASK) << 3;
            }
        }
    }

    #[inline(always)]
    fn dequantize<S: Simd>(simd: S, strip: Strip, _: f32, mut emit: impl FnMut(usize, [S::F32; 8])) {
        unroll!(2, |block| {
            let (scale, codes) = Self::load_block(simd, strip, block);
            let scale = simd.mul(scale, simd.splat(256.0));
            unroll!(4, |index| emit(4 * block + index, dequantize_nibbles(simd, codes[index], &FLOAT_LEVELS, scale)));
        });
    }
}

impl IntegerLayout for Nf3 {
    const UNIT_SCALE: f32 = 256.0 / Self::MAX_ABS as f32;
    const MAX_ABS: u8 = 101;

    #[inline(always)]
    fn unpack_integers<S: Simd>(
        simd: S,
        strip: Strip,
        zero_point: u8,
        mut emit: impl FnMut(usize, Scaling<S::F32>, [S::Int; 4]),
    ) {
        unroll!(2, |block| {
            let (scale, codes) = Self::load_block(simd, strip, block);
            emit(2 * block, scale.into(), lookup_nibbles(simd, [codes[0], codes[1]], INTEGER_LEVELS, zero_point));
            emit(2 * block + 1, scale.into(), lookup_nibbles(simd, [codes[2], codes[3]], INTEGER_LEVELS, zero_point));
        });
    }
}
