//! Dequantizes a lane's weights in registers. The tensor scale is left to the matmul epilogue.

use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_formats::format::nf3;

use super::WeightParams;
use super::layout::{PAIRS_PER_TILE, QUARTER_COLUMNS, STRIP_COLUMNS, ScaleDtype, ScaleField, WeightLayout, pack_bytes};
use crate::math::{bits_to_f32, e4m3_to_f32, f16_to_f32, i8_to_f32, subtract_zero_point};
use crate::ptx::{self, WARP_SIZE};

/// The quantized weights that a lane holds for one K tile of one tile. See [`WeightLayout::words_per_lane`].
#[derive(CubeType)]
pub struct LaneWeights {
    words: Array<u32>,
    #[cube(comptime)]
    layout: WeightLayout,
}

#[cube]
fn get_lane_index() -> usize {
    UNIT_POS_X as usize % WARP_SIZE
}

/// Declares the registers for `len` [`LaneWeights`], none of which is loaded yet.
#[cube]
pub fn create_prefetch_ring(#[comptime] len: usize, #[comptime] layout: WeightLayout) -> Sequence<LaneWeights> {
    let mut ring = Sequence::new();
    #[unroll]
    for _ in 0..len {
        ring.push(LaneWeights::new(layout));
    }
    ring
}

#[cube]
impl LaneWeights {
    pub fn new(#[comptime] layout: WeightLayout) -> LaneWeights {
        LaneWeights { words: Array::new(comptime!(layout.words_per_lane())), layout }
    }

    /// Issues the loads of the lane's codes and scales. No loaded value is used here, so this does not stall.
    pub fn load_tile(&mut self, weights: &WeightParams, tile: usize, k_tile: usize) {
        let layout = comptime!(self.layout);
        let words_per_strip = comptime!(layout.bits_per_code());
        let storage_tile = weights.first_tile + tile;
        let offset =
            (storage_tile * weights.k_tile_count + k_tile) * comptime!(words_per_strip * WARP_SIZE) + get_lane_index();
        #[unroll]
        for index in 0..words_per_strip {
            let pair_words = weights.codes[offset + index * WARP_SIZE];
            self.words[2 * index] = pair_words.extract(0usize);
            self.words[2 * index + 1] = pair_words.extract(1usize);
        }

        let strip = 4 * k_tile + get_lane_index() % 4;
        let strips_per_period = comptime!(layout.strips_per_period());
        let bytes_per_period = comptime!(layout.scale_bytes_per_period());
        #[unroll]
        for index in 0..comptime!(layout.list_scale_fields().len()) {
            let field = comptime!(layout.list_scale_fields()[index]);
            let entry = strip % strips_per_period * STRIP_COLUMNS / comptime!(field.group_size);
            let byte_offset = strip / strips_per_period * bytes_per_period
                + comptime!(field.byte_offset)
                + entry * comptime!(field.bytes_per_entry());
            let halfword = storage_tile * weights.scale_halfword_count + byte_offset / 2;
            self.words[2 * words_per_strip + index] = weights.scales[halfword * PAIRS_PER_TILE + get_lane_index() / 4];
        }
    }

    /// Returns the exact values of the eight weights in `quarter` of row `half`.
    pub fn dequantize_f32(&self, #[comptime] half: usize, #[comptime] quarter: usize) -> Array<f32> {
        let layout = comptime!(self.layout);
        let mut scale = 1f32;
        let mut offset = 1f32;
        #[unroll]
        for index in 0..comptime!(layout.list_scale_fields().len()) {
            let field = comptime!(layout.list_scale_fields()[index]);
            let factor = scale_to_f32(self.get_scale_entries(index, quarter) >> comptime!(16 * half as u32), field);
            if comptime!(field.is_offset) {
                offset *= factor;
            } else {
                scale *= factor;
            }
        }

        let mut weights = Array::new(QUARTER_COLUMNS);
        #[unroll]
        for index in 0..QUARTER_COLUMNS {
            let level = code_to_level(self.extract_code(half, comptime!(quarter * QUARTER_COLUMNS + index)), layout);
            if comptime!(layout.list_scale_fields().iter().any(|field| field.is_offset)) {
                weights[index] = fma(level, scale, offset);
            } else {
                weights[index] = level * scale;
            }
        }
        weights
    }

    /// Returns `quarter` of both rows as the `a` fragments of two BF16 MMAs. The values are divided by
    /// [`get_fragment_scale`].
    pub fn dequantize_fragments(&self, #[comptime] quarter: usize) -> Array<u32> {
        let layout = comptime!(self.layout);
        let mut fragments = Array::new(QUARTER_COLUMNS);
        #[unroll]
        for half in 0..2usize {
            let mut packed = Array::<u32>::new(4usize);
            if comptime!(matches!(layout.format, Format::Nvfp4 | Format::Nf3)) {
                let scale = self.get_bf16_scale(half, quarter);
                let levels = self.get_bf16_levels(half, quarter);
                #[unroll]
                for index in 0..4usize {
                    packed[index] = ptx::multiply_bf16x2(levels[index], scale);
                }
            } else if comptime!(layout.format == Format::Bf16) {
                #[unroll]
                for index in 0..4usize {
                    // Multiplying by one forces a copy: a WGMMA may still be reading it when the next load starts.
                    let word = self.get_code_word(half, comptime!(4 * quarter + index));
                    packed[index] = ptx::multiply_bf16x2(word, make_bf16x2_power_of_two(0u32));
                }
            } else {
                let weights = self.dequantize_f32(half, quarter);
                #[unroll]
                for index in 0..4usize {
                    packed[index] = ptx::pack_bf16x2(weights[2 * index], weights[2 * index + 1]);
                }
            }

            #[unroll]
            for index in 0..4usize {
                fragments[2 * index + half] = packed[index];
            }
        }
        fragments
    }

    fn get_code_word(&self, #[comptime] half: usize, #[comptime] index: usize) -> u32 {
        self.words[comptime!(2 * index + half)]
    }

    /// Returns both rows' entries of a scale field for `quarter`, each in the low bits of its 16-bit half of the word.
    fn get_scale_entries(&self, #[comptime] field_index: usize, #[comptime] quarter: usize) -> u32 {
        let layout = comptime!(self.layout);
        let field = comptime!(layout.list_scale_fields()[field_index]);
        let word = self.words[comptime!(2 * layout.bits_per_code() + field_index)];
        if comptime!(field.group_size < STRIP_COLUMNS) {
            word >> comptime!(8 * (quarter as u32 / 2))
        } else if comptime!(field.bytes_per_entry() == 1) {
            word >> (8 * (UNIT_POS_X % 2))
        } else {
            word
        }
    }

    /// Returns the code at `column` of the strip in row `half`.
    fn extract_code(&self, #[comptime] half: usize, #[comptime] column: usize) -> u32 {
        let layout = comptime!(self.layout);
        let low_bits = comptime!(layout.low_plane_bits());
        let high_bits = comptime!(layout.bits_per_code() - low_bits);
        if comptime!(layout.format == Format::Nvfp4) {
            let nibble = comptime!(column / 8 * 8 + column % 8 / 2 + column % 2 * 4);
            self.extract_plane_bits(half, 0usize, low_bits, nibble)
        } else if comptime!(layout.format == Format::Nf3) {
            let nibbles = self.get_nf3_nibbles(half, comptime!(column / QUARTER_COLUMNS));
            nibbles >> comptime!(4 * (column % QUARTER_COLUMNS) as u32) & 7
        } else if comptime!(high_bits == 0) {
            self.extract_plane_bits(half, 0usize, low_bits, column)
        } else {
            self.extract_plane_bits(half, 0usize, low_bits, column)
                | self.extract_plane_bits(half, low_bits, high_bits, column) << comptime!(low_bits as u32)
        }
    }

    /// Returns element `index` of the plane of `bit_count`-bit elements that starts at `first_word`.
    fn extract_plane_bits(
        &self,
        #[comptime] half: usize,
        #[comptime] first_word: usize,
        #[comptime] bit_count: usize,
        #[comptime] index: usize,
    ) -> u32 {
        let word = self.get_code_word(half, comptime!(first_word + index * bit_count / 32));
        word >> comptime!((index * bit_count % 32) as u32) & comptime!(u32::MAX >> (32 - bit_count))
    }

    /// Returns the eight NF3 codes of `quarter`, one per nibble.
    fn get_nf3_nibbles(&self, #[comptime] half: usize, #[comptime] quarter: usize) -> u32 {
        if comptime!(quarter < 3) {
            self.get_code_word(half, quarter) & 0x7777_7777
        } else {
            self.get_code_word(half, 0usize) >> 3 & 0x1111_1111
                | self.get_code_word(half, 1usize) >> 2 & 0x2222_2222
                | self.get_code_word(half, 2usize) >> 1 & 0x4444_4444
        }
    }

    /// Returns the eight levels of `quarter` as four BF16 pairs. NVFP4 levels are scaled by 2^-126.
    fn get_bf16_levels(&self, #[comptime] half: usize, #[comptime] quarter: usize) -> Array<u32> {
        let layout = comptime!(self.layout);
        let mut levels = Array::new(4usize);
        #[unroll]
        for index in 0..2usize {
            if comptime!(layout.format == Format::Nvfp4) {
                // The multiplication makes two copies of each nibble. One supplies the sign bit, and the other supplies
                // the two lowest exponent bits and the top mantissa bit.
                let codes = self.get_code_word(half, quarter) >> comptime!(8 * index as u32);
                levels[2 * index] = ((codes & 0x000F_000F) * 0x1040) & 0x81C0_81C0u32;
                levels[2 * index + 1] = ((codes & 0x00F0_00F0) * 0x0104) & 0x81C0_81C0u32;
            } else {
                let codes = self.get_nf3_nibbles(half, quarter) >> comptime!(16 * index as u32);
                let low_table = comptime!(build_nf3_byte_table(0));
                let high_table = comptime!(build_nf3_byte_table(1));
                let low_bytes = ptx::permute_bytes(comptime!(low_table[0]), comptime!(low_table[1]), codes);
                let high_bytes = ptx::permute_bytes(comptime!(high_table[0]), comptime!(high_table[1]), codes);
                levels[2 * index] = ptx::permute_bytes(low_bytes, high_bytes, 0x5140u32);
                levels[2 * index + 1] = ptx::permute_bytes(low_bytes, high_bytes, 0x7362u32);
            }
        }
        levels
    }

    /// Returns the E4M3 block scale as a pair of equal BF16 values. An NVFP4 scale is multiplied by 2^118, the most
    /// that keeps the largest scale, 448, finite.
    fn get_bf16_scale(&self, #[comptime] half: usize, #[comptime] quarter: usize) -> u32 {
        let layout = comptime!(self.layout);
        let shifted = (self.get_scale_entries(0usize, quarter) & 0x007F_007F) << 4;
        // 120 is the difference between the exponent biases of BF16 and E4M3.
        let mut row_scales = ptx::multiply_bf16x2(shifted, make_bf16x2_power_of_two(120u32));
        if comptime!(layout.format == Format::Nvfp4) {
            row_scales = ptx::multiply_bf16x2(row_scales, make_bf16x2_power_of_two(118u32));
        }
        ptx::permute_bytes(row_scales, row_scales, comptime!(0x1010 + 0x2222 * half as u32))
    }
}

/// Returns the factor by which sums over [`LaneWeights::dequantize_fragments`] must be multiplied. For NVFP4 it is
/// 2^(126 - 118).
pub fn get_fragment_scale(layout: WeightLayout) -> f32 {
    if layout.format == Format::Nvfp4 { 256.0 } else { 1.0 }
}

/// Returns a lookup table, in two words, of byte `byte_index` of each NF3 level after rounding to BF16.
fn build_nf3_byte_table(byte_index: usize) -> Vec<u32> {
    pack_bytes(nf3::LEVELS.iter().map(|level| (level.to_bits() + 0x8000).to_le_bytes()[2 + byte_index]))
}

#[cube]
fn make_bf16x2_power_of_two(#[comptime] exponent: u32) -> u32 {
    comptime!((127 + exponent) * 0x0080_0080).runtime()
}

/// Converts the entry of `field` that is in the low bits of `word`.
#[cube]
fn scale_to_f32(word: u32, #[comptime] field: ScaleField) -> f32 {
    match comptime!(field.dtype) {
        ScaleDtype::F16 => f16_to_f32(word),
        ScaleDtype::E4m3 => e4m3_to_f32(word),
        ScaleDtype::I8 => i8_to_f32(word),
        ScaleDtype::Exponent => bits_to_f32(max((word & 0xFF) << 23, 0x0040_0000u32)) * 0.5f32,
    }
}

/// Returns the unscaled value of `code`.
#[cube]
fn code_to_level(code: u32, #[comptime] layout: WeightLayout) -> f32 {
    match comptime!(layout.format) {
        Format::F32 => bits_to_f32(code),
        Format::F16 => f16_to_f32(code),
        Format::Bf16 => bits_to_f32(code << 16),
        Format::Int8 => i8_to_f32(code),
        Format::Nvfp4 => {
            let magnitude = code & 7;
            let magnitude_bits = select(magnitude < 2, magnitude * 0x3F00_0000, (magnitude << 22) + 0x3F00_0000);
            bits_to_f32(magnitude_bits | (code & 8) << 28)
        }
        Format::Nf3 => {
            let magnitude = select(code < 4, 3 - code, code - 4);
            let small_level = select(magnitude == 0, comptime!(nf3::LEVELS[4]), comptime!(nf3::LEVELS[5]));
            let large_level = select(magnitude == 2, comptime!(nf3::LEVELS[6]), comptime!(nf3::LEVELS[7]));
            bits_to_f32(u32::reinterpret(select(magnitude < 2, small_level, large_level)) | (!code & 4) << 29)
        }
        _ => block_quant_code_to_level(code, layout),
    }
}

#[cube]
fn block_quant_code_to_level(code: u32, #[comptime] layout: WeightLayout) -> f32 {
    if comptime!(layout.get_zero_point().is_some()) {
        subtract_zero_point(code, comptime!(layout.get_zero_point().unwrap_or_default()))
    } else {
        let table = comptime!(layout.get_level_table());
        let mut table_word = comptime!(table[0]).runtime();
        #[unroll]
        for index in 0..comptime!(table.len() - 1) {
            table_word = select(code >= comptime!(4 * index as u32 + 4), comptime!(table[index + 1]), table_word);
        }
        i8_to_f32(table_word >> (8 * (code & 3)))
    }
}
