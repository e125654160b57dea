//! The layouts of F32, F16 and BF16: one vector per column, except that BF16 packs two columns into each 32-bit lane.

use bytemuck::must_cast;
use lowbit_formats::Format;

use super::{Layout, Strip, interleave_rows, read_chunk};
use crate::cpu::simd::{LANES, Simd};

/// Implements [`Layout::dequantize`] with a function that loads one column.
#[inline(always)]
fn emit_columns<F: Copy>(load_column: impl Fn(usize) -> F, mut emit: impl FnMut(usize, [F; 8])) {
    for group in 0..8 {
        let mut weights = [load_column(8 * group); 8];
        for (index, weight) in weights.iter_mut().enumerate() {
            *weight = load_column(8 * group + index);
        }
        emit(group, weights);
    }
}

pub struct F32;

impl Layout for F32 {
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn dequantize<S: Simd>(simd: S, strip: Strip, _: f32, emit: impl FnMut(usize, [S::F32; 8])) {
        let bytes = &strip.superblock[..Self::SUPERBLOCK_BYTES];
        emit_columns(
            #[inline(always)]
            |column| simd.load(&read_chunk::<64>(bytes, column)),
            emit,
        );
    }
}

pub struct F16;

impl Layout for F16 {
    const FORMAT: Format = Format::F16;

    #[inline(always)]
    fn pack_codes(rows: [&[u8]; LANES], codes: &mut [u8]) {
        interleave_rows::<2>(rows, codes);
    }

    #[inline(always)]
    fn dequantize<S: Simd>(simd: S, strip: Strip, _: f32, emit: impl FnMut(usize, [S::F32; 8])) {
        let bytes = &strip.superblock[..Self::SUPERBLOCK_BYTES];
        emit_columns(
            #[inline(always)]
            |column| simd.widen_f16(must_cast(read_chunk::<32>(bytes, column))),
            emit,
        );
    }
}

pub struct Bf16;

impl Layout for Bf16 {
    const FORMAT: Format = Format::Bf16;

    #[inline(always)]
    fn dequantize<S: Simd>(simd: S, strip: Strip, _: f32, emit: impl FnMut(usize, [S::F32; 8])) {
        let bytes = &strip.superblock[..Self::SUPERBLOCK_BYTES];
        emit_columns(
            #[inline(always)]
            |column| {
                let pair = simd.load_int(&read_chunk::<64>(bytes, column / 2));
                let bits = match column % 2 {
                    0 => simd.shift_left(pair, 16),
                    _ => simd.and(pair, simd.splat_int(-1 << 16)),
                };
                must_cast(bits)
            },
            emit,
        );
    }
}
