//! NF3: `weight = LEVELS[code] * block scale`.
//!
//! Each weight is a 3-bit code, and each block of 32 weights has an E4M3 scale. There is no zero level and no tensor
//! scale. A block's codes take 12 bytes in either of two layouts:
//!
//! - The **837 pack** is the on-disk layout: a little-endian bit stream in which code `k` occupies bits `3k..3k + 3`.
//! - The **2+1 [`Planes`]** layout is for kernels that dequantize with byte permutes.

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::block::BlockLayout;
use super::e4m3;
use super::scale_search::{Codebook, ScaleSearch};

/// The sizes of one block.
pub const BLOCK: BlockLayout = BlockLayout { weight_count: 32, code_bytes: 12, scale_bytes: 1 };
/// The value of each code.
pub const LEVELS: [f32; 8] = [-1.0, -0.6047, -0.3563, -0.1275, 0.1275, 0.3563, 0.6047, 1.0];

const FIRST_POSITIVE_CODE: usize = 4;
/// `BOUNDARIES[code]` is the midpoint between the levels of `code` and `code + 1`.
const BOUNDARIES: [f32; 7] = {
    let mut boundaries = [0.0; 7];
    let mut code = 0;
    while code < boundaries.len() {
        boundaries[code] = LEVELS[code].midpoint(LEVELS[code + 1]);
        code += 1;
    }
    boundaries
};

/// Packs a block's `codes`, each less than 8, into the 837 layout.
#[inline]
pub fn pack_codes(codes: &[u8; 32]) -> [u8; 12] {
    let mut packed = [0; 12];
    for (bytes, codes) in packed.as_chunks_mut::<3>().0.iter_mut().zip(codes.as_chunks::<8>().0) {
        let word = codes.iter().rfold(0, |word, &code| word << 3 | u32::from(code));
        bytes.copy_from_slice(&word.to_le_bytes()[..3]);
    }
    packed
}

/// Unpacks a block's codes from the 837 layout.
pub fn unpack_codes(packed: &[u8; 12]) -> [u8; 32] {
    let bit_stream = packed.iter().rfold(0, |bit_stream, &byte| bit_stream << 8 | u128::from(byte));
    std::array::from_fn(|index| (bit_stream >> (3 * index)) as u8 & 7)
}

/// Dequantizes whole blocks into `weights`.
pub fn dequantize(codes: &[u8], scales: &[u8], weights: &mut [f32]) {
    for ((block, packed), &scale) in weights.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0).zip(scales) {
        *block = unpack_codes(packed).map(|code| LEVELS[usize::from(code)] * e4m3::decode(scale));
    }
}

/// Quantizes rows of `column_count` weights, with a search for the scale that minimizes each block's squared error.
///
/// Each row of `weights` is already padded to a whole number of blocks.
pub fn quantize(weights: &[f32], column_count: usize, codes: &mut [u8], scales: &mut [u8]) {
    let search = ScaleSearch::new(1.0);
    // The search excludes the padding. Since no level is zero, padding zeros would bias the scale downward.
    let block_starts = (0..column_count).step_by(BLOCK.weight_count);
    let unpadded_lengths = block_starts.map(|start| BLOCK.weight_count.min(column_count - start)).cycle();
    let blocks = weights.as_chunks::<32>().0.iter().zip(unpadded_lengths).zip(codes.as_chunks_mut().0).zip(scales);

    dispatch!(Level::new(), simd => {
        for (((block, unpadded_length), packed), scale_byte) in blocks {
            let scale = search.find_best_scale::<Nf3, _>(simd, &block[..unpadded_length]);
            *scale_byte = scale.byte;
            let mut codes = [0; 32];
            for (code, weight) in codes.iter_mut().zip(block) {
                *code = find_nearest_code(weight * scale.reciprocal);
            }
            *packed = pack_codes(&codes);
        }
    })
}

/// Returns the code of the level nearest to `value`.
#[inline(always)]
pub fn find_nearest_code(value: f32) -> u8 {
    BOUNDARIES.iter().map(|&boundary| u8::from(value > boundary)).sum()
}

/// The NF3 codebook, whose values are [`LEVELS`].
pub struct Nf3;

impl Codebook for Nf3 {
    const MAX_LEVEL: f32 = 1.0;
    const CANDIDATES_BELOW: usize = 8;

    #[inline(always)]
    fn round_to_nearest<S: Simd>(magnitudes: f32x16<S>) -> f32x16<S> {
        let mut levels = f32x16::splat(magnitudes.simd, LEVELS[FIRST_POSITIVE_CODE]);
        for code in FIRST_POSITIVE_CODE..BOUNDARIES.len() {
            let next_level = f32x16::splat(magnitudes.simd, LEVELS[code + 1]);
            levels = magnitudes.simd_gt(BOUNDARIES[code]).select(next_level, levels);
        }
        levels
    }
}

/// The order in which a kernel consumes a block's codes: field `j` of the planes holds code `order[j]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodeOrder([u8; 32]);

impl CodeOrder {
    /// Returns `None` unless `order` is a permutation of `0..32`.
    pub fn new(order: [u8; 32]) -> Option<Self> {
        (0..32).all(|code_index| order.contains(&code_index)).then_some(Self(order))
    }
}

impl Default for CodeOrder {
    /// The identity permutation.
    fn default() -> Self {
        Self(std::array::from_fn(|field_index| field_index as u8))
    }
}

/// A block's codes as bit planes. The first two words, read as one `u64`, hold the low two bits of field `j` at bit
/// `2j`. The third word holds its high bit at bit `j`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Planes(pub [u32; 3]);

impl Planes {
    /// Repacks a block from the 837 layout.
    pub fn from_837(packed: &[u8; 12], order: &CodeOrder) -> Self {
        let codes = unpack_codes(packed);
        let mut words = [0; 3];
        for (field_index, &code_index) in order.0.iter().enumerate() {
            let code = u32::from(codes[usize::from(code_index)]);
            words[field_index / 16] |= (code & 3) << (2 * (field_index % 16));
            words[2] |= code >> 2 << field_index;
        }
        Self(words)
    }

    /// The inverse of [`Planes::from_837`].
    pub fn to_837(self, order: &CodeOrder) -> [u8; 12] {
        let mut codes = [0; 32];
        for (field_index, &code_index) in order.0.iter().enumerate() {
            let low_bits = self.0[field_index / 16] >> (2 * (field_index % 16)) & 3;
            let high_bit = self.0[2] >> field_index & 1;
            codes[usize::from(code_index)] = (low_bits | high_bit << 2) as u8;
        }
        pack_codes(&codes)
    }
}
