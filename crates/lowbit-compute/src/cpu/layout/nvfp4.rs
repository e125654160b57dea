//! The layout of an NVFP4 strip: the E4M3 scales of its four blocks, then eight vectors of codes in split-nibble order.

use lowbit_formats::Format;
use lowbit_formats::format::nvfp4::{DOUBLED_LEVELS, LEVELS};

use super::{
    IntegerLayout, Layout, Scaling, Strip, dequantize_nibbles, interleave_rows, lookup_nibbles, read_chunk,
    split_nibbles,
};
use crate::cpu::simd::{LANES, Simd, unroll, unroll_array};

pub struct Nvfp4;

impl Nvfp4 {
    /// Loads a block's scale divided by 256, and its codes.
    #[inline(always)]
    fn load_block<S: Simd>(simd: S, strip: Strip, block: usize) -> (S::F32, [S::Int; 2]) {
        let (scales, codes) = strip.superblock[..Self::SUPERBLOCK_BYTES].split_at(Self::SCALE_BYTES);
        let codes = unroll_array!(2, |half| simd.load_int(&read_chunk::<64>(codes, 2 * block + half)));
        (simd.widen_e4m3(read_chunk(scales, block)), codes)
    }
}

impl Layout for Nvfp4 {
    const FORMAT: Format = Format::Nvfp4;

    #[inline(always)]
    fn pack_codes(rows: [&[u8]; LANES], codes: &mut [u8]) {
        interleave_rows::<4>(rows, codes);
        for word in bytemuck::cast_slice_mut(codes) {
            *word = split_nibbles(*word);
        }
    }

    #[inline(always)]
    fn dequantize<S: Simd>(simd: S, strip: Strip, tensor_scale: f32, mut emit: impl FnMut(usize, [S::F32; 8])) {
        unroll!(4, |block| {
            let (scale, codes) = Self::load_block(simd, strip, block);
            let scale = simd.mul(scale, simd.splat(256.0 * tensor_scale));
            emit(2 * block, dequantize_nibbles(simd, codes[0], &LEVELS, scale));
            emit(2 * block + 1, dequantize_nibbles(simd, codes[1], &LEVELS, scale));
        });
    }
}

impl IntegerLayout for Nvfp4 {
    const UNIT_SCALE: f32 = 256.0 / 2.0;
    const MAX_ABS: u8 = 12;

    #[inline(always)]
    fn unpack_integers<S: Simd>(
        simd: S,
        strip: Strip,
        zero_point: u8,
        mut emit: impl FnMut(usize, Scaling<S::F32>, [S::Int; 4]),
    ) {
        unroll!(4, |block| {
            let (scale, codes) = Self::load_block(simd, strip, block);
            emit(block, scale.into(), lookup_nibbles(simd, codes, DOUBLED_LEVELS, zero_point));
        });
    }
}
