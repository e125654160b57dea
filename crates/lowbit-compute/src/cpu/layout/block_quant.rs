//! The layout of every [`BlockQuantType`]: the stored superblock, with each element interleaved across 16 rows.
//!
//! Codes are interleaved four bytes at a time, so a bit plane of `b` bits takes `2 * b` vectors per strip, and one
//! shift extracts a quad.

use bytemuck::must_cast;
use lowbit_formats::Format;
use lowbit_formats::format::grid::{BlockQuantSpec, BlockQuantType, LevelMapping, ScaleType};

use super::{
    IntegerLayout, Layout, STRIP_COLUMNS, Scaling, Strip, add_zero_point, extract_i8_as_f32, interleave_rows,
    read_chunk,
};
use crate::cpu::simd::{LANES, Simd, unroll, unroll_array};

/// The layout of `BlockQuantType::ALL[TYPE]`.
pub struct BlockQuant<const TYPE: usize>;

impl<const TYPE: usize> BlockQuant<TYPE> {
    pub const SPEC: BlockQuantSpec = BlockQuantType::ALL[TYPE].spec();

    // Byte positions within the stored scales of one row of a superblock. The block scales come first.
    const BLOCK_OFFSETS_START: usize = Self::SPEC.scale_layout().block_offsets_start;
    const GROUP_SCALES_START: usize = Self::SPEC.scale_layout().group_scales_start;
    const GROUP_OFFSETS_START: usize = Self::SPEC.scale_layout().group_offsets_start;

    /// In formats with an offset, this is moved from each level into the offset, which centers the integers on zero.
    const CENTER: i8 =
        if matches!(Self::SPEC.scale_type, ScaleType::F16WithOffset) { 1 << (Self::SPEC.bits - 1) } else { 0 };

    /// Maps a nibble to its integer, for codes of up to four bits. Bits above the code are ignored.
    const NIBBLE_TABLE: [i8; 16] = {
        let mut table = [0; 16];
        let mut nibble = 0;
        while nibble < 16 {
            table[nibble] = Self::SPEC.get_level(nibble % (1 << Self::SPEC.bits)) - Self::CENTER;
            nibble += 1;
        }
        table
    };

    /// Loads vector `index` of the packed codes of `strip`.
    #[inline(always)]
    pub fn load_codes<S: Simd>(simd: S, strip: Strip, index: usize) -> S::Int {
        let codes = &strip.superblock[Self::SCALE_BYTES..Self::SUPERBLOCK_BYTES];
        simd.load_int(&read_chunk::<64>(codes, strip.index * 2 * Self::SPEC.bits + index))
    }

    /// Loads the scale and offset of the 16-column group `group` of `strip`, as the format defines them.
    #[inline(always)]
    pub fn load_scaling<S: Simd>(simd: S, strip: Strip, group: usize) -> Scaling<S::F32> {
        let column = strip.index * STRIP_COLUMNS + 16 * group;
        match Self::SPEC.scale_type {
            ScaleType::Exponent => {
                let bytes = read_chunk(strip.superblock, column / Self::SPEC.block_size);
                let exponents = simd.and(simd.widen_i8(bytes), simd.splat_int(0xFF));
                let powers = simd.max_int(simd.shift_left(exponents, 23), simd.splat_int(1 << 22));
                simd.mul(must_cast(powers), simd.splat(0.5)).into()
            }
            ScaleType::F16 => Self::load_scale_or_offset(simd, strip, 0, Self::GROUP_SCALES_START, column).into(),
            ScaleType::F16WithOffset => {
                let scale = Self::load_scale_or_offset(simd, strip, 0, Self::GROUP_SCALES_START, column);
                let offset = Self::load_scale_or_offset(
                    simd,
                    strip,
                    Self::BLOCK_OFFSETS_START,
                    Self::GROUP_OFFSETS_START,
                    column,
                );
                Scaling { scale, offset: Some(offset) }
            }
        }
    }

    /// Loads a two-level scale or offset for `column`: its block's F16 value times its group's int8 value, if any.
    /// `block_start` and `group_start` are the byte positions of those two arrays in the stored scales of a row.
    #[inline(always)]
    fn load_scale_or_offset<S: Simd>(
        simd: S,
        strip: Strip,
        block_start: usize,
        group_start: usize,
        column: usize,
    ) -> S::F32 {
        let block_bytes = read_chunk::<32>(strip.superblock, block_start / 2 + column / Self::SPEC.block_size);
        let block_factor = simd.widen_f16(must_cast(block_bytes));
        match Self::SPEC.group_size {
            Some(group_size) => {
                let group_bytes = read_chunk(strip.superblock, group_start + column / group_size);
                simd.mul(block_factor, simd.int_to_f32(simd.widen_i8(group_bytes)))
            }
            None => block_factor,
        }
    }

    /// Extracts the codes of quad `quad` of `strip`. In each byte, the bits above the code are unspecified.
    #[inline(always)]
    fn extract_quad_codes<S: Simd>(simd: S, strip: Strip, quad: usize) -> S::Int {
        let bits = const { Self::SPEC.bits };
        let low_bits = const { Self::SPEC.low_bits() };
        let low_plane = Self::load_codes(simd, strip, quad % (2 * low_bits));
        let mut codes = simd.shift_right(low_plane, (quad / (2 * low_bits) * low_bits) as u32);
        if bits > low_bits {
            let vector_count = 2 * (bits - low_bits);
            let high_plane = Self::load_codes(simd, strip, 2 * low_bits + quad % vector_count);
            let bit_position = quad / vector_count * vector_count / 2;
            let high_codes = match bit_position.checked_sub(low_bits) {
                Some(shift) => simd.shift_right(high_plane, shift as u32),
                None => simd.shift_left(high_plane, (low_bits - bit_position) as u32),
            };
            let low_mask: i32 = 0x0101_0101 * ((1 << low_bits) - 1);
            codes = if bits > 4 {
                // The caller's mask then has no effect, and the compiler removes it.
                let high_mask = (0x0101_0101 * ((1 << bits) - 1)) ^ low_mask;
                simd.xor(simd.and(codes, simd.splat_int(low_mask)), simd.and(high_codes, simd.splat_int(high_mask)))
            } else {
                simd.select(low_mask.cast_unsigned(), codes, high_codes)
            };
        }
        codes
    }

    /// Returns the integers of quad `quad` of `strip`, plus `zero_point`.
    #[inline(always)]
    fn unpack_quad<S: Simd>(simd: S, strip: Strip, quad: usize, zero_point: u8) -> S::Int {
        let codes = Self::extract_quad_codes(simd, strip, quad);
        if const { Self::SPEC.bits <= 4 } {
            return simd.lookup_bytes(add_zero_point(Self::NIBBLE_TABLE, zero_point), codes);
        }

        // Wider codes have evenly spaced levels, so an addition replaces the lookup. For signed output, it adds 128 and
        // then flips the sign bit, so that no byte carries into the next.
        let repeat_byte = |byte: u8| must_cast([byte; 4]);
        let sign_bit = if zero_point == 0 { 128 } else { 0 };
        let codes = simd.and(codes, simd.splat_int(repeat_byte((1 << Self::SPEC.bits) - 1)));
        let min_level = (zero_point + sign_bit).wrapping_add_signed(Self::NIBBLE_TABLE[0]);
        simd.xor(simd.add_i16(codes, simd.splat_int(repeat_byte(min_level))), simd.splat_int(repeat_byte(sign_bit)))
    }
}

impl<const TYPE: usize> Layout for BlockQuant<TYPE> {
    const FORMAT: Format = Format::BlockQuant(BlockQuantType::ALL[TYPE]);

    #[inline(always)]
    fn pack_scales(mut rows: [&[u8]; LANES], scales: &mut [u8]) {
        let f16_bytes = if Self::SPEC.scale_type == ScaleType::Exponent { 0 } else { Self::GROUP_SCALES_START };
        let (f16_scales, byte_scales) = scales.split_at_mut(LANES * f16_bytes);
        interleave_rows::<2>(rows, f16_scales);
        rows.iter_mut().for_each(|row| *row = &row[f16_bytes..]);
        interleave_rows::<1>(rows, byte_scales);
    }

    #[inline(always)]
    fn dequantize<S: Simd>(simd: S, strip: Strip, tensor_scale: f32, mut emit: impl FnMut(usize, [S::F32; 8])) {
        for group in 0..8 {
            let Scaling { scale, offset } = Self::load_scaling(simd, strip, group / 2);
            let quads = unroll_array!(2, |quad| Self::unpack_quad(simd, strip, 2 * group + quad, 0));
            let mut weights = [scale; 8];
            for (column, weight) in weights.iter_mut().enumerate() {
                let integer = extract_i8_as_f32(simd, quads[column / 4], column % 4);
                let level = simd.add(integer, simd.splat(Self::CENTER.into()));
                let value = simd.add(simd.mul(level, scale), offset.unwrap_or(simd.splat(0.0)));
                *weight = simd.mul(value, simd.splat(tensor_scale));
            }
            emit(group, weights);
        }
    }
}

impl<const TYPE: usize> IntegerLayout for BlockQuant<TYPE> {
    const UNIT_SCALE: f32 = 1.0;
    const MAX_ABS: u8 = {
        let mut max_abs = 0;
        let mut code = 0;
        while code < 1 << Self::SPEC.bits {
            let magnitude = (Self::SPEC.get_level(code) - Self::CENTER).unsigned_abs();
            max_abs = if magnitude > max_abs { magnitude } else { max_abs };
            code += 1;
        }
        max_abs
    };
    const MAX_RAW_CODE: Option<u8> = match (Self::SPEC.bits, Self::SPEC.levels) {
        (1 | 2, _) => Some(0b11 << 2),
        (bits, LevelMapping::ZeroPoint(_)) => Some((1 << bits) - 1),
        (_, LevelMapping::Table(_)) => None,
    };
    // With one or two bits, the raw codes of odd groups have another scale, which rules out both of these.
    const RAW_CODE_OFFSET: i8 = match (Self::SPEC.bits, Self::SPEC.levels) {
        (3.., LevelMapping::ZeroPoint(_)) => Self::SPEC.get_level(0),
        _ => 0,
    };
    const HAS_PAIRED_GROUPS: bool = Self::SPEC.bits > 2 && !matches!(Self::SPEC.group_size, Some(16));

    #[inline(always)]
    fn unpack_integers<S: Simd>(
        simd: S,
        strip: Strip,
        zero_point: u8,
        mut emit: impl FnMut(usize, Scaling<S::F32>, [S::Int; 4]),
    ) {
        unroll!(4, |group| {
            let mut scaling = Self::load_scaling(simd, strip, group);
            if let Some(offset) = &mut scaling.offset {
                *offset = simd.mul_add(scaling.scale, simd.splat(Self::CENTER.into()), *offset);
            }
            emit(group, scaling, unroll_array!(4, |quad| Self::unpack_quad(simd, strip, 4 * group + quad, zero_point)));
        });
    }

    #[inline(always)]
    fn unpack_raw_codes<S: Simd>(simd: S, strip: Strip, mut emit: impl FnMut(usize, Scaling<S::F32>, [S::Int; 4])) {
        let bits = const { Self::SPEC.bits };
        let min_level = const { Self::SPEC.get_level(0) };
        let level_step = const { Self::SPEC.get_level(1) - Self::SPEC.get_level(0) };
        unroll!(4, |group| {
            // With 1-bit and 2-bit codes, an odd group lies two bits above the preceding group. It is masked without
            // a shift, and its scale is divided by four instead.
            let source_group = if bits <= 2 { group / 2 * 2 } else { group };
            let shift = if bits <= 2 { group % 2 * 2 } else { 0 };
            let mask = simd.splat_int((0x0101_0101 * ((1 << bits) - 1)) << shift);

            let Scaling { scale, offset } = Self::load_scaling(simd, strip, group);
            let offset =
                if bits <= 2 { Some(offset.unwrap_or(simd.mul(scale, simd.splat(min_level.into())))) } else { offset };
            let scale = simd.mul(scale, simd.splat(f32::from(level_step) / (1 << shift) as f32));
            let quads =
                unroll_array!(4, |quad| simd.and(Self::extract_quad_codes(simd, strip, 4 * source_group + quad), mask));
            emit(group, Scaling { scale, offset }, quads);
        });
    }
}
