//! The layout of weights in device memory.
//!
//! A **tile** is 16 rows, and a **K tile** is 128 columns. Within both, lane `4 g + t` of a warp owns **strip** `t`,
//! which is 32 consecutive columns, of row **pair** `g`. A dot product does not depend on the order of its columns, so
//! the lane passes its strips directly to the tensor core as its MMA fragments, and each strip needs few scales.
//! Kernels dequantize a strip in four **quarters**.
//!
//! Pair `p` consists of the **low** row `p` and the **high** row `p + pair_count`, so one lane holds both a gate row
//! and its up row. The index `half` is 0 for the low row and 1 for the high row.
//!
//! | Buffer | Shape |
//! |---|---|
//! | `codes` | `[tiles, K tiles, bits per code, 32 lanes, 2 rows]` of words |
//! | `scales` | `[tiles, halfwords of a row's stored block scales, 8 pairs, 2 rows]` of 16-bit halfwords |
//! | `scale_bias` | `[pairs, 2 rows]` of a tensor scale and a bias |
//!
//! The codes of a strip take one word per bit of a code. They form a plane of the low bits, whose count is a power of
//! two, followed by a plane of any remaining bits. Each plane is in column order, from the least significant bit. Two
//! formats differ, so that they dequantize faster:
//!
//! - An NVFP4 word has its even columns in its low 16 bits, and its odd columns in its high 16 bits.
//! - NF3 has a nibble for each of its first 24 codes. The top bits of the nibbles of those three words hold the last 8.

use lowbit_formats::Format;
use lowbit_formats::format::grid::{LevelMapping, ScaleType};

pub const PAIRS_PER_TILE: usize = 8;
pub const TILE_K: usize = 128;
pub const STRIP_COLUMNS: usize = 32;
pub const QUARTER_COLUMNS: usize = STRIP_COLUMNS / 4;

/// Describes where the codes and scales of a strip are for one format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightLayout {
    pub format: Format,
}

/// An array of scales or offsets within a block's stored scale bytes. A strip needs at most 16 bits of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScaleField {
    pub byte_offset: usize,
    /// The number of consecutive weights that share one entry.
    pub group_size: usize,
    pub dtype: ScaleDtype,
    /// Whether the entries are factors of the additive offset instead of the scale.
    pub is_offset: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScaleDtype {
    F16,
    E4m3,
    /// See [`ScaleType::Exponent`].
    Exponent,
    I8,
}

impl ScaleField {
    pub fn bytes_per_entry(&self) -> usize {
        if self.dtype == ScaleDtype::F16 { 2 } else { 1 }
    }
}

impl WeightLayout {
    pub fn bits_per_code(self) -> usize {
        let block = self.format.block_layout();
        8 * block.code_bytes / block.weight_count
    }

    pub fn low_plane_bits(self) -> usize {
        1 << self.bits_per_code().ilog2()
    }

    /// A weight is its level times the product of the scale fields, plus the product of any offset fields.
    pub fn list_scale_fields(self) -> Vec<ScaleField> {
        let create_field = |group_size, dtype| ScaleField { byte_offset: 0, group_size, dtype, is_offset: false };
        let block_size = self.format.block_layout().weight_count;
        let spec = match self.format {
            Format::F32 | Format::F16 | Format::Bf16 => return Vec::new(),
            Format::Int8 => return vec![create_field(block_size, ScaleDtype::F16)],
            Format::Nvfp4 | Format::Nf3 => return vec![create_field(block_size, ScaleDtype::E4m3)],
            Format::BlockQuant(quant_type) => quant_type.spec(),
        };

        let scale_layout = spec.scale_layout();
        let block_dtype = if spec.scale_type == ScaleType::Exponent { ScaleDtype::Exponent } else { ScaleDtype::F16 };
        let block_scale = create_field(spec.block_size, block_dtype);
        let group_scale = spec.group_size.map(|group_size| ScaleField {
            byte_offset: scale_layout.group_scales_start,
            ..create_field(group_size, ScaleDtype::I8)
        });

        let mut fields = vec![block_scale];
        fields.extend(group_scale);
        if spec.scale_type == ScaleType::F16WithOffset {
            fields.push(ScaleField { byte_offset: scale_layout.block_offsets_start, is_offset: true, ..block_scale });
            fields.extend(group_scale.map(|scale| ScaleField {
                byte_offset: scale_layout.group_offsets_start,
                is_offset: true,
                ..scale
            }));
        }
        fields
    }

    /// The words that a lane holds for one K tile: the interleaved codes of its two rows, then one word per scale
    /// field.
    pub fn words_per_lane(self) -> usize {
        2 * self.bits_per_code() + self.list_scale_fields().len()
    }

    /// The number of strips after which the scale fields repeat.
    pub fn strips_per_period(self) -> usize {
        self.format.block_layout().weight_count.div_ceil(STRIP_COLUMNS)
    }

    /// The stored scale bytes of [`Self::strips_per_period`] strips.
    pub fn scale_bytes_per_period(self) -> usize {
        let block = self.format.block_layout();
        block.scale_bytes * STRIP_COLUMNS.div_ceil(block.weight_count)
    }

    /// Returns the size, in 16-bit units, of the block scales of a row that has `k_tile_count` K tiles.
    pub fn count_scale_halfwords(self, k_tile_count: usize) -> usize {
        let period_count = (k_tile_count * TILE_K / STRIP_COLUMNS).div_ceil(self.strips_per_period());
        (period_count * self.scale_bytes_per_period()).div_ceil(2)
    }

    /// Returns the zero point of a block-quantized format whose levels are evenly spaced.
    pub fn get_zero_point(self) -> Option<u32> {
        match self.get_level_mapping() {
            LevelMapping::ZeroPoint(zero_point) => Some(zero_point.into()),
            LevelMapping::Table(_) => None,
        }
    }

    /// Returns the lookup table of a block-quantized format, as four signed bytes per word. It is empty if the format
    /// has a zero point instead.
    pub fn get_level_table(self) -> Vec<u32> {
        match self.get_level_mapping() {
            LevelMapping::ZeroPoint(_) => Vec::new(),
            LevelMapping::Table(levels) => pack_bytes(levels.iter().map(|level| level.cast_unsigned())),
        }
    }

    fn get_level_mapping(self) -> LevelMapping {
        let Format::BlockQuant(quant_type) = self.format else {
            unreachable!("{} is not a block-quantized format", self.format)
        };
        quant_type.spec().levels
    }
}

/// Packs `bytes` into little-endian words, padding the last with zeros.
pub fn pack_bytes(bytes: impl Iterator<Item = u8>) -> Vec<u32> {
    let pack_word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
    Vec::from_iter(bytes).chunks(4).map(pack_word).collect()
}
