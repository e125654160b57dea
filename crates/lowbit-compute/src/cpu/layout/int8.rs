//! The layout of an int8 strip: the F16 scales of its two blocks, then 16 quads of codes.

use bytemuck::must_cast;
use lowbit_formats::Format;

use super::{IntegerLayout, Layout, Scaling, Strip, extract_i8_as_f32, interleave_rows, read_chunk};
use crate::cpu::simd::{LANES, Simd, unroll, unroll_array};

pub struct Int8;

impl Int8 {
    /// Loads the scale and the four quads of the 16-column group `group`.
    #[inline(always)]
    fn load_group<S: Simd>(simd: S, strip: Strip, group: usize) -> (S::F32, [S::Int; 4]) {
        let (scales, codes) = strip.superblock[..Self::SUPERBLOCK_BYTES].split_at(Self::SCALE_BYTES);
        let quads = unroll_array!(4, |quad| simd.load_int(&read_chunk::<64>(codes, 4 * group + quad)));
        (simd.widen_f16(must_cast(read_chunk::<32>(scales, group / 2))), quads)
    }
}

impl Layout for Int8 {
    const FORMAT: Format = Format::Int8;

    #[inline(always)]
    fn pack_scales(rows: [&[u8]; LANES], scales: &mut [u8]) {
        interleave_rows::<2>(rows, scales);
    }

    #[inline(always)]
    fn dequantize<S: Simd>(simd: S, strip: Strip, _: f32, mut emit: impl FnMut(usize, [S::F32; 8])) {
        for group in 0..4 {
            let (scale, quads) = Self::load_group(simd, strip, group);
            for (half, quads) in quads.as_chunks::<2>().0.iter().enumerate() {
                let mut weights = [scale; 8];
                for (column, weight) in weights.iter_mut().enumerate() {
                    *weight = simd.mul(extract_i8_as_f32(simd, quads[column / 4], column % 4), scale);
                }
                emit(2 * group + half, weights);
            }
        }
    }
}

impl IntegerLayout for Int8 {
    const UNIT_SCALE: f32 = 1.0;
    const MAX_ABS: u8 = 128;

    #[inline(always)]
    fn unpack_integers<S: Simd>(
        simd: S,
        strip: Strip,
        zero_point: u8,
        mut emit: impl FnMut(usize, Scaling<S::F32>, [S::Int; 4]),
    ) {
        // `zero_point` is 0 or 128, so adding it is an XOR.
        let zero_point = simd.splat_int(i32::from_le_bytes([zero_point; 4]));
        unroll!(4, |group| {
            let (scale, quads) = Self::load_group(simd, strip, group);
            emit(group, scale.into(), unroll_array!(4, |quad| simd.xor(quads[quad], zero_point)));
        });
    }
}
