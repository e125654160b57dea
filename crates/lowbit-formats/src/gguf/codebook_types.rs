//! ggml's IQ1, IQ2 and IQ3 types, which store each vector of four or eight weights as an index into a codebook.
//!
//! Every codebook uses a few scalar levels, so looking the vectors up at load time gives an ordinary block quantization
//! type without loss. In the codes that this produces, the top bit is the sign and the other bits select a magnitude.
//!
//! The codebooks are those of ggml (MIT license), and `scripts/make_codebooks.py` extracts them from its `gguf`
//! package. An entry is a little-endian `u16` of level indices, from the least significant bits: eight of two bits for
//! IQ1 and IQ2, and four of four bits for IQ3.

use crate::format::grid::{spread_bits, unpack_bit_fields};
use crate::repack::RowScales;

const IQ1_CODEBOOK: &[u8; 2 * 2048] = include_bytes!("codebooks/iq1_s.bin");
const IQ2_XXS_CODEBOOK: &[u8; 2 * 256] = include_bytes!("codebooks/iq2_xxs.bin");
const IQ2_XS_CODEBOOK: &[u8; 2 * 512] = include_bytes!("codebooks/iq2_xs.bin");
const IQ2_S_CODEBOOK: &[u8; 2 * 1024] = include_bytes!("codebooks/iq2_s.bin");
const IQ3_XXS_CODEBOOK: &[u8; 2 * 256] = include_bytes!("codebooks/iq3_xxs.bin");
const IQ3_S_CODEBOOK: &[u8; 2 * 512] = include_bytes!("codebooks/iq3_s.bin");

/// A `u64` with 1 in each byte.
const BYTE_ONES: u64 = 0x0101_0101_0101_0101;

#[inline(always)]
fn read_u16(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes(bytes.as_chunks().0[index])
}

#[inline(always)]
fn read_u32(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

/// Returns the eight 2-bit level indices of entry `index`, one per byte.
#[inline(always)]
fn lookup_entry(codebook: &[u8], index: usize) -> u64 {
    let entry = u64::from(read_u16(codebook, index));
    let halves = (entry | entry << 24) & 0x0000_00FF_0000_00FF;
    let quarters = (halves | halves << 12) & 0x000F_000F_000F_000F;
    (quarters | quarters << 6) & (3 * BYTE_ONES)
}

/// Returns the four 4-bit level indices of each of two entries, one per byte.
#[inline(always)]
fn lookup_entry_pair(codebook: &[u8], indices: [usize; 2]) -> u64 {
    let halves = u64::from(read_u16(codebook, indices[0])) | u64::from(read_u16(codebook, indices[1])) << 32;
    let quarters = (halves | halves << 8) & 0x00FF_00FF_00FF_00FF;
    (quarters | quarters << 4) & (15 * BYTE_ONES)
}

/// Returns the eight signs that the low seven bits of `bits` encode, one per byte. The number of set signs is even.
#[inline(always)]
fn spread_even_signs(bits: u32) -> u64 {
    let signs = bits as u8 & 0x7F;
    spread_bits(signs | (signs.count_ones() as u8 & 1) << 7)
}

/// Returns the group scale that a stored field encodes. Group scales are odd.
#[inline(always)]
fn decode_group_scale(field: u8) -> u8 {
    2 * field + 1
}

/// Appends the group scales that are stored as the nibbles of `bytes`, low nibble first.
#[inline(always)]
fn unpack_nibble_scales(bytes: &[u8], scales: &mut RowScales) {
    let mut fields = [0; 16];
    unpack_bit_fields::<4, 1>(bytes, 0, &mut fields);
    scales.group_scales.extend(fields[..2 * bytes.len()].iter().copied().map(decode_group_scale));
}

/// Sets each eight `codes` to the bytes of `get_vector(vector_index)`.
#[inline(always)]
fn fill_vectors(codes: &mut [u8], get_vector: impl Fn(usize) -> u64) {
    for (vector_index, vector) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        *vector = get_vector(vector_index).to_le_bytes();
    }
}

/// A block has a scale, 32 low index bytes, and a `u16` per group of 32 weights: four 3-bit high indices, a 3-bit scale
/// and the sign of the 1/8 that is added to each ternary value.
///
/// `t - 1/8` equals `-(-t + 1/8)`, so a group with a negative shift becomes its mirror image with a negative scale.
#[inline(always)]
pub(super) fn unpack_iq1_s(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&block[..2]);
    for (group, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let fields = read_u16(&block[34..], group);
        let is_mirrored = fields >> 15 == 1;
        let scale = decode_group_scale((fields >> 12 & 7) as u8);
        scales.group_scales.push(if is_mirrored { scale.wrapping_neg() } else { scale });
        fill_vectors(codes, |vector| {
            let index = usize::from(block[2 + 4 * group + vector]) | usize::from(fields >> (3 * vector) & 7) << 8;
            let levels = lookup_entry(IQ1_CODEBOOK, index);
            if is_mirrored { 2 * BYTE_ONES - levels } else { levels }
        });
    }
}

/// A block has 32 low index bytes, a nibble per vector with its high index bits and the sign of its shift, and four
/// `u16`. Each of those has four 3-bit group scales, and one nibble of the F16 block scale.
#[inline(always)]
pub(super) fn unpack_iq1_m(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    let mut block_scale = 0u16;
    for word_index in 0..4 {
        let fields = read_u16(&block[48..], word_index);
        block_scale |= fields >> 12 << (4 * word_index);
        scales.group_scales.extend([0, 3, 6, 9].map(|shift| decode_group_scale((fields >> shift & 7) as u8)));
    }
    scales.block_scales.extend(block_scale.to_le_bytes());

    fill_vectors(codes, |vector| {
        let nibble = block[32 + vector / 2] >> (vector % 2 * 4);
        let index = usize::from(block[vector]) | usize::from(nibble & 7) << 8;
        lookup_entry(IQ1_CODEBOOK, index) | (u64::from(nibble >> 3 & 1) * BYTE_ONES) << 2
    });
}

/// A block has a scale, and for each 32 weights four index bytes and a `u32` of four 7-bit signs and a 4-bit scale.
#[inline(always)]
pub(super) fn unpack_iq2_xxs(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&block[..2]);
    for (group, codes) in block[2..].as_chunks::<8>().0.iter().zip(codes.as_chunks_mut::<32>().0) {
        let fields = read_u32(group, 1);
        scales.group_scales.extend([decode_group_scale((fields >> 28) as u8); 2]);
        fill_vectors(codes, |vector| {
            lookup_entry(IQ2_XXS_CODEBOOK, group[vector].into()) | spread_even_signs(fields >> (7 * vector)) << 2
        });
    }
}

/// A block has a scale, a `u16` per vector with a 9-bit index and 7-bit signs, and 16 scale nibbles.
#[inline(always)]
pub(super) fn unpack_iq2_xs(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&block[..2]);
    unpack_nibble_scales(&block[66..], scales);
    fill_vectors(codes, |vector| {
        let fields = read_u16(&block[2..], vector);
        lookup_entry(IQ2_XS_CODEBOOK, usize::from(fields & 511)) | spread_even_signs(u32::from(fields >> 9)) << 2
    });
}

/// A block has a scale, 32 low index bytes, 32 sign bytes, two high index bits per vector, and 16 scale nibbles.
#[inline(always)]
pub(super) fn unpack_iq2_s(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&block[..2]);
    unpack_nibble_scales(&block[74..], scales);
    fill_vectors(codes, |vector| {
        let high_bits = block[66 + vector / 4] >> (vector % 4 * 2) & 3;
        let index = usize::from(block[2 + vector]) | usize::from(high_bits) << 8;
        lookup_entry(IQ2_S_CODEBOOK, index) | spread_bits(block[34 + vector]) << 2
    });
}

/// A block has a scale, 64 index bytes, and for each 32 weights a `u32` of four 7-bit signs and a 4-bit scale.
#[inline(always)]
pub(super) fn unpack_iq3_xxs(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&block[..2]);
    for (group, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let fields = read_u32(&block[66..], group);
        scales.group_scales.push(decode_group_scale((fields >> 28) as u8));
        fill_vectors(codes, |vector| {
            let indices = [0, 1].map(|half| usize::from(block[2 + 8 * group + 2 * vector + half]));
            lookup_entry_pair(IQ3_XXS_CODEBOOK, indices) | spread_even_signs(fields >> (7 * vector)) << 3
        });
    }
}

/// A block has a scale, 64 low index bytes, one high bit per index, 32 sign bytes, and eight scale nibbles.
#[inline(always)]
pub(super) fn unpack_iq3_s(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&block[..2]);
    unpack_nibble_scales(&block[106..], scales);
    fill_vectors(codes, |vector| {
        let read_index = |position: usize| {
            usize::from(block[2 + position]) | usize::from(block[66 + position / 8] >> (position % 8) & 1) << 8
        };
        let indices = [read_index(2 * vector), read_index(2 * vector + 1)];
        lookup_entry_pair(IQ3_S_CODEBOOK, indices) | spread_bits(block[74 + vector]) << 3
    });
}
