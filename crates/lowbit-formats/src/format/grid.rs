//! ggml-style block quantization types, MXFP4 and ternary weights, in one parameterized layout.
//!
//! Every type is a uniform or table-defined grid of integer levels: `weight = level[code] * scale + offset`. Each
//! block has a float scale and optionally a float offset. If the block is divided into groups (the sub-blocks of ggml's
//! K-quants), each group multiplies the scale and the offset by signed bytes of its own.
//!
//! A row is a sequence of **storage blocks**. Each is one block, or 64 weights if blocks are smaller than that.
//!
//! - A storage block's scale bytes are its block scales, block offsets, group scales and group offsets, in that order.
//! - Every 64 codes are stored as a plane of their low bits, followed by a plane of any high bits. In a plane of `n`
//!   bytes, byte `j` holds columns `j`, `j + n`, `j + 2n` and so on, starting from its least significant bits.

use half::f16;

use super::block::BlockLayout;
use super::float::{F16_EXPONENT_MASK, are_all_finite};
use super::nvfp4;

/// The number of codes that are bit-packed together.
pub const CODES_PER_PLANE: usize = 64;
/// The size of a plane with one bit per code.
const PLANE_BYTES_PER_BIT: usize = CODES_PER_PLANE / 8;
/// The largest [`ScaleType::Exponent`] byte that keeps every weight finite, given that levels are below 2^4.
const MAX_EXPONENT_BYTE: u8 = 252;
/// ggml's `kvalues_iq4nl`.
const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Eight times a ternary value, plus 1. The last level is unused, but kernels require 2-bit levels to be evenly spaced.
const IQ1_S_LEVELS: [i8; 4] = [-7, 1, 9, 17];
/// Eight times a ternary value, plus 1 and then minus 1. The zeros are unused.
const IQ1_M_LEVELS: [i8; 8] = [-7, 1, 9, 0, -9, -1, 7, 0];
/// The values in the IQ2 codebooks, and their negations. The zeros are unused.
const IQ2_LEVELS: [i8; 8] = [8, 25, 43, 0, -8, -25, -43, 0];
/// Half of each value in the IQ3_XXS codebook, and their negations.
const IQ3_XXS_LEVELS: [i8; 16] = [2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31];
/// The values in the IQ3_S codebook, and their negations.
const IQ3_S_LEVELS: [i8; 16] = [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15];

/// A block quantization type. Most variants are named after the GGUF type that they represent losslessly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs)]
pub enum BlockQuantType {
    Q1_0,
    Q2_0,
    /// TQ1_0, TQ2_0, I2_S and BitNet's safetensors layout.
    Ternary,
    Q2K,
    Q3K,
    Mxfp4,
    Q4_0,
    Q4_1,
    Iq4Nl,
    Iq4Xs,
    Q4K,
    Q5_0,
    Q5_1,
    Q5K,
    Q6K,
    Iq1S,
    Iq1M,
    /// IQ2_XXS, IQ2_XS and IQ2_S.
    Iq2,
    Iq3Xxs,
    Iq3S,
}

/// The mapping from a code to its integer level.
#[derive(Clone, Copy, Debug)]
pub enum LevelMapping {
    /// `level = code - zero_point`.
    ZeroPoint(u8),
    /// `level = table[code]`.
    Table(&'static [i8]),
}

/// The encoding of a block's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleType {
    /// An F16 scale.
    F16,
    /// An F16 scale and an F16 offset.
    F16WithOffset,
    /// A byte `b` that encodes `2^(b - 128)`. This is half the E8M0 value, because MXFP4's levels are doubled.
    Exponent,
}

/// The parameters of a [`BlockQuantType`].
#[derive(Clone, Copy, Debug)]
pub struct BlockQuantSpec {
    /// The lowercase name, which is displayed and is also part of stored tensor names.
    pub name: &'static str,
    /// The number of bits per code.
    pub bits: usize,
    /// The mapping from codes to levels.
    pub levels: LevelMapping,
    /// The number of weights that share a block scale.
    pub block_size: usize,
    /// The encoding of the block scale.
    pub scale_type: ScaleType,
    /// The number of weights that share a group scale, if blocks are divided into groups.
    pub group_size: Option<usize>,
}

/// The byte offset of each section of a storage block's scale bytes. The block scales start at 0.
///
/// A section that the type lacks is empty, so it starts where the next section does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScaleLayout {
    /// The start of the block offsets, which is also the end of the block scales.
    pub block_offsets_start: usize,
    /// The start of the group scales, which is also the end of the float sections.
    pub group_scales_start: usize,
    /// The start of the group offsets.
    pub group_offsets_start: usize,
    /// The total size of all sections.
    pub byte_count: usize,
}

impl BlockQuantType {
    /// Every variant, in discriminant order.
    pub const ALL: [Self; 20] = {
        use BlockQuantType::*;
        [
            Q1_0, Q2_0, Ternary, Q2K, Q3K, Mxfp4, Q4_0, Q4_1, Iq4Nl, Iq4Xs, Q4K, Q5_0, Q5_1, Q5K, Q6K, Iq1S, Iq1M, Iq2,
            Iq3Xxs, Iq3S,
        ]
    };

    /// The type's parameters.
    pub const fn spec(self) -> BlockQuantSpec {
        use {LevelMapping::*, ScaleType::*};
        let (name, bits, levels, block_size, scale_type, group_size) = match self {
            Self::Q1_0 => ("q1_0", 1, Table(&[-1, 1]), 128, F16, None),
            Self::Q2_0 => ("q2_0", 2, ZeroPoint(1), 64, F16, None),
            Self::Ternary => ("ternary", 2, ZeroPoint(1), 256, F16, None),
            Self::Q2K => ("q2_k", 2, ZeroPoint(0), 256, F16WithOffset, Some(16)),
            Self::Q3K => ("q3_k", 3, ZeroPoint(4), 256, F16, Some(16)),
            Self::Mxfp4 => ("mxfp4", 4, Table(&nvfp4::DOUBLED_LEVELS), 32, Exponent, None),
            Self::Q4_0 => ("q4_0", 4, ZeroPoint(8), 32, F16, None),
            Self::Q4_1 => ("q4_1", 4, ZeroPoint(0), 32, F16WithOffset, None),
            Self::Iq4Nl => ("iq4_nl", 4, Table(&IQ4_LEVELS), 32, F16, None),
            Self::Iq4Xs => ("iq4_xs", 4, Table(&IQ4_LEVELS), 256, F16, Some(32)),
            Self::Q4K => ("q4_k", 4, ZeroPoint(0), 256, F16WithOffset, Some(32)),
            Self::Q5_0 => ("q5_0", 5, ZeroPoint(16), 32, F16, None),
            Self::Q5_1 => ("q5_1", 5, ZeroPoint(0), 32, F16WithOffset, None),
            Self::Q5K => ("q5_k", 5, ZeroPoint(0), 256, F16WithOffset, Some(32)),
            Self::Q6K => ("q6_k", 6, ZeroPoint(32), 256, F16, Some(16)),
            Self::Iq1S => ("iq1_s", 2, Table(&IQ1_S_LEVELS), 256, F16, Some(32)),
            Self::Iq1M => ("iq1_m", 3, Table(&IQ1_M_LEVELS), 256, F16, Some(16)),
            Self::Iq2 => ("iq2", 3, Table(&IQ2_LEVELS), 256, F16, Some(16)),
            Self::Iq3Xxs => ("iq3_xxs", 4, Table(&IQ3_XXS_LEVELS), 256, F16, Some(32)),
            Self::Iq3S => ("iq3_s", 4, Table(&IQ3_S_LEVELS), 256, F16, Some(32)),
        };
        BlockQuantSpec { name, bits, levels, block_size, scale_type, group_size }
    }
}

impl BlockQuantSpec {
    /// Returns the integer level of `code`.
    pub const fn get_level(&self, code: usize) -> i8 {
        match self.levels {
            LevelMapping::ZeroPoint(zero_point) => code as i8 - zero_point as i8,
            LevelMapping::Table(table) => table[code],
        }
    }

    /// The number of bits per code in the low plane.
    pub const fn low_bits(&self) -> usize {
        1 << self.bits.ilog2()
    }

    /// The layout of a storage block's scale bytes.
    pub const fn scale_layout(&self) -> ScaleLayout {
        let block_count = CODES_PER_PLANE.div_ceil(self.block_size);
        let group_count = if let Some(group_size) = self.group_size { self.block_size / group_size } else { 0 };
        let bytes_per_scale = if matches!(self.scale_type, ScaleType::Exponent) { 1 } else { size_of::<f16>() };
        let has_offsets = matches!(self.scale_type, ScaleType::F16WithOffset);

        let block_offsets_start = block_count * bytes_per_scale;
        let group_scales_start = block_offsets_start + if has_offsets { block_count * bytes_per_scale } else { 0 };
        let group_offsets_start = group_scales_start + group_count;
        let byte_count = group_offsets_start + if has_offsets { group_count } else { 0 };
        ScaleLayout { block_offsets_start, group_scales_start, group_offsets_start, byte_count }
    }

    /// The sizes of one storage block.
    pub const fn storage_layout(&self) -> BlockLayout {
        let weight_count = self.block_size.next_multiple_of(CODES_PER_PLANE);
        BlockLayout {
            weight_count,
            code_bytes: weight_count * self.bits / 8,
            scale_bytes: self.scale_layout().byte_count,
        }
    }

    /// Dequantizes whole storage blocks into `weights`, with the same floating-point rounding as ggml.
    pub fn dequantize(&self, codes: &[u8], scales: &[u8], tensor_scale: f32, weights: &mut [f32]) {
        let storage = self.storage_layout();
        let layout = self.scale_layout();
        let low_bits = self.low_bits();
        for (index, weight) in weights.iter_mut().enumerate() {
            let planes = &codes[index / CODES_PER_PLANE * PLANE_BYTES_PER_BIT * self.bits..];
            let column = index % CODES_PER_PLANE;
            let read_bit_field = |plane: &[u8], bits: usize| match PLANE_BYTES_PER_BIT * bits {
                0 => 0,
                plane_bytes => {
                    usize::from(plane[column % plane_bytes]) >> (column / plane_bytes * bits) & ((1 << bits) - 1)
                }
            };
            let high_field = read_bit_field(&planes[PLANE_BYTES_PER_BIT * low_bits..], self.bits - low_bits);
            let code = read_bit_field(planes, low_bits) | high_field << low_bits;

            let scales = &scales[index / storage.weight_count * storage.scale_bytes..];
            let column = index % storage.weight_count;
            let block_index = column / self.block_size;
            let read_block_value =
                |start: usize| f16::from_le_bytes(scales[start..].as_chunks().0[block_index]).to_f32();
            let read_group_value =
                |start: usize| self.group_size.map_or(1.0, |size| f32::from(scales[start + column / size] as i8));
            let scale = match self.scale_type {
                ScaleType::Exponent => 2f64.powi(i32::from(scales[block_index]) - 128) as f32,
                _ => read_block_value(0) * read_group_value(layout.group_scales_start),
            };
            let offset = match self.scale_type {
                ScaleType::F16WithOffset => {
                    read_block_value(layout.block_offsets_start) * read_group_value(layout.group_offsets_start)
                }
                _ => 0.0,
            };

            *weight = (f32::from(self.get_level(code)) * scale + offset) * tensor_scale;
        }
    }

    /// Packs `codes`, one per byte, into bit planes. `codes` covers whole storage blocks.
    #[inline(always)]
    pub(crate) fn pack_codes(&self, codes: &[u8], planes: &mut [u8]) {
        match self.bits {
            1 => pack_planes::<1, 0>(codes, planes),
            2 => pack_planes::<2, 0>(codes, planes),
            3 => pack_planes::<2, 1>(codes, planes),
            4 => pack_planes::<4, 0>(codes, planes),
            5 => pack_planes::<4, 1>(codes, planes),
            _ => pack_planes::<4, 2>(codes, planes),
        }
    }

    /// Unpacks the bit planes of [`CODES_PER_PLANE`] codes to one code per byte.
    pub fn unpack_codes(&self, planes: &[u8]) -> [u8; CODES_PER_PLANE] {
        let mut codes = [0; CODES_PER_PLANE];
        let (low_plane, high_plane) = planes.split_at(PLANE_BYTES_PER_BIT * self.low_bits());
        for (plane, shift) in [(low_plane, 0), (high_plane, self.low_bits() as u32)] {
            match plane.len() {
                8 => unpack_bit_fields::<1, 8>(plane, shift, &mut codes),
                16 => unpack_bit_fields::<2, 16>(plane, shift, &mut codes),
                _ => unpack_bit_fields::<4, 32>(plane, shift, &mut codes),
            }
        }
        codes
    }

    /// Whether `scales`, which covers whole storage blocks, keeps every dequantized weight finite.
    pub(crate) fn has_finite_scales(&self, scales: &[u8]) -> bool {
        let layout = self.scale_layout();
        match self.scale_type {
            ScaleType::Exponent => scales.iter().fold(0, |max_byte, &byte| byte.max(max_byte)) <= MAX_EXPONENT_BYTE,
            _ => scales
                .chunks_exact(layout.byte_count)
                .all(|block| are_all_finite::<2>(&block[..layout.group_scales_start], F16_EXPONENT_MASK)),
        }
    }
}

#[inline(always)]
fn pack_planes<const LOW_BITS: usize, const HIGH_BITS: usize>(codes: &[u8], planes: &mut [u8]) {
    let plane_pairs = planes.chunks_exact_mut(PLANE_BYTES_PER_BIT * (LOW_BITS + HIGH_BITS));
    for (codes, planes) in codes.as_chunks::<CODES_PER_PLANE>().0.iter().zip(plane_pairs) {
        // Eight bytes are processed at a time, as one `u64` word.
        let code_words = codes.as_chunks::<8>().0;
        let (low_plane, high_plane) = planes.as_chunks_mut::<8>().0.split_at_mut(LOW_BITS);
        for (plane, bits, shift) in [(low_plane, LOW_BITS, 0), (high_plane, HIGH_BITS, LOW_BITS)] {
            let mask = u64::from_le_bytes([(1 << bits) - 1; 8]);
            for (word_index, bytes) in plane.iter_mut().enumerate() {
                let extract_field = |field_index: usize| {
                    let code_word = u64::from_le_bytes(code_words[word_index + field_index * bits]);
                    (code_word >> shift & mask) << (field_index * bits)
                };
                *bytes = (0..8 / bits).fold(0, |word, field_index| word | extract_field(field_index)).to_le_bytes();
            }
        }
    }
}

/// Returns a word whose byte `j` is bit `j` of `bits`.
#[inline(always)]
pub(crate) fn spread_bits(bits: u8) -> u64 {
    // Broadcasts the byte to eight lanes and masks one bit in each. The addition carries that bit to bit 7.
    let masked = (u64::from(bits) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
    (masked + 0x7F7F_7F7F_7F7F_7F7F) >> 7 & 0x0101_0101_0101_0101
}

/// Extracts `BITS`-bit fields from `bytes`, shifts them left by `shift`, and ORs them into `codes`.
///
/// In every `STRIDE` bytes, byte `j` holds the fields of codes `j`, `j + STRIDE` and so on, starting from its least
/// significant bits.
#[inline(always)]
pub(crate) fn unpack_bit_fields<const BITS: usize, const STRIDE: usize>(bytes: &[u8], shift: u32, codes: &mut [u8]) {
    let code_chunks = codes.as_chunks_mut::<STRIDE>().0.chunks_exact_mut(8 / BITS);
    for (bytes, codes) in bytes.as_chunks::<STRIDE>().0.iter().zip(code_chunks) {
        for (field_index, codes) in codes.iter_mut().enumerate() {
            for (code, byte) in codes.iter_mut().zip(*bytes) {
                *code |= (byte >> (BITS * field_index) & ((1 << BITS) - 1)) << shift;
            }
        }
    }
}
