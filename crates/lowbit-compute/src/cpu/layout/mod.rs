//! The repacked in-memory layout of each weight format and its SIMD unpacking, with one file per format.
//!
//! A matrix is split into **tiles** of 16 rows, with one row per vector lane, so that a matmul needs no horizontal
//! sums. A tile is a sequence of **strips** of 64 columns. A **superblock** is one strip or, if the format's blocks are
//! wider than that, the strips that share their scales. A **quad** is four consecutive columns, one byte each, in a
//! 32-bit lane. Rows and columns past the edge of the matrix hold finite padding.

pub mod block_quant;
pub mod float;
pub mod int8;
pub mod nf3;
pub mod nvfp4;

use bytemuck::must_cast;
use lowbit_formats::Format;

use super::simd::{CACHE_LINE_BYTES, F32x16, LANES, Simd, kernel};

/// Number of columns in a strip.
pub const STRIP_COLUMNS: usize = 64;

/// The 64 f32 values of one activation row that multiply one strip.
pub type ActivationStrip = [F32x16; STRIP_COLUMNS / LANES];

/// One dequantized strip of each of four tiles, with shape `[column, tile]`.
pub type DequantizedStrips = [[F32x16; 4]; STRIP_COLUMNS];

/// A view of one strip of a tile.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    /// The bytes of the superblock that contains the strip.
    pub superblock: &'a [u8],
    /// The strip's index within `superblock`.
    pub index: usize,
}

/// The layout of one format's superblock: the scales, then the codes, so that a kernel reads it sequentially. Both
/// have the same size as in the stored format.
pub trait Layout {
    const FORMAT: Format;
    /// Number of strips in a superblock.
    const STRIP_COUNT: usize = Self::FORMAT.block_layout().weight_count.div_ceil(STRIP_COLUMNS);
    /// Number of the format's blocks in a superblock.
    const BLOCK_COUNT: usize = LANES * STRIP_COLUMNS * Self::STRIP_COUNT / Self::FORMAT.block_layout().weight_count;
    const SCALE_BYTES: usize = Self::BLOCK_COUNT * Self::FORMAT.block_layout().scale_bytes;
    const CODE_BYTES: usize = Self::BLOCK_COUNT * Self::FORMAT.block_layout().code_bytes;
    const SUPERBLOCK_BYTES: usize = Self::SCALE_BYTES + Self::CODE_BYTES;
    const STRIP_BYTES: usize = Self::SUPERBLOCK_BYTES / Self::STRIP_COUNT;

    /// Returns strip `index` of consecutive `superblocks`.
    #[inline(always)]
    fn get_strip(superblocks: &[u8], index: usize) -> Strip<'_> {
        let superblock = &superblocks[index / Self::STRIP_COUNT * Self::SUPERBLOCK_BYTES..][..Self::SUPERBLOCK_BYTES];
        Strip { superblock, index: index % Self::STRIP_COUNT }
    }

    /// Repacks the stored codes of 16 `rows` into the `codes` of a superblock.
    #[inline(always)]
    fn pack_codes(rows: [&[u8]; LANES], codes: &mut [u8]) {
        interleave_rows::<4>(rows, codes);
    }

    /// Repacks the stored scales of 16 `rows` into the `scales` of a superblock.
    #[inline(always)]
    fn pack_scales(rows: [&[u8]; LANES], scales: &mut [u8]) {
        interleave_rows::<1>(rows, scales);
    }

    /// Calls `emit(group, weights)` for each group of eight columns of `strip`. The weights equal those of the format's
    /// scalar dequantization exactly.
    fn dequantize<S: Simd>(simd: S, strip: Strip, tensor_scale: f32, emit: impl FnMut(usize, [S::F32; 8]));
}

/// A layout whose weights equal `(integer * scale + offset) * UNIT_SCALE * tensor_scale`, with int8 integers.
pub trait IntegerLayout: Layout {
    const UNIT_SCALE: f32;
    /// Maximum magnitude of the integers.
    const MAX_ABS: u8;
    /// Maximum value of [`Self::unpack_raw_codes`], or `None` if the format's levels are not evenly spaced.
    const MAX_RAW_CODE: Option<u8> = None;
    /// Added to each integer of [`Self::unpack_raw_codes`] before it is scaled. If it is not 0, there is no other offset.
    const RAW_CODE_OFFSET: i8 = 0;
    /// Whether the first two groups of a strip have the same [`Scaling`], and so do the last two.
    const HAS_PAIRED_GROUPS: bool = false;

    /// Calls `emit(group, scaling, quads)` for each group of 16 columns of `strip`, where `quads` holds the integers
    /// plus `zero_point`. `zero_point` is 0, 128, [`Self::MAX_ABS`], or [`super::simd::MAX_SMALL_WEIGHT`] if that is
    /// at least `MAX_ABS`.
    fn unpack_integers<S: Simd>(
        simd: S,
        strip: Strip,
        zero_point: u8,
        emit: impl FnMut(usize, Scaling<S::F32>, [S::Int; 4]),
    );

    /// Like [`Self::unpack_integers`], but the integers are unsigned multiples of the stored codes with no zero point,
    /// so unpacking needs only a mask and no table lookup.
    #[inline(always)]
    fn unpack_raw_codes<S: Simd>(_: S, _: Strip, _: impl FnMut(usize, Scaling<S::F32>, [S::Int; 4])) {
        unreachable!("the levels of {} are not evenly spaced", Self::FORMAT);
    }
}

/// The affine map from integers to weights: `integer * scale + offset`.
#[derive(Clone, Copy)]
pub struct Scaling<F> {
    pub scale: F,
    pub offset: Option<F>,
}

impl<F> From<F> for Scaling<F> {
    #[inline(always)]
    fn from(scale: F) -> Self {
        Self { scale, offset: None }
    }
}

/// Evaluates `$body` with the type `$layout` set to the [`Layout`] of `$format`. With the prefix `integer`, `$format`
/// must not be a float format, and `$layout` is an [`IntegerLayout`]. With `float`, it must be one.
macro_rules! with_layout {
    (float $format:expr, |$layout:ident| $body:expr) => {
        with_layout!(@match $format, $layout, $body, F32 float F16 float Bf16 float,)
    };
    (integer $format:expr, |$layout:ident| $body:expr) => { with_layout!(@all $format, $layout, $body,) };
    (@all $format:expr, $layout:ident, $body:expr, $($float:ident)*) => {
        with_layout!(@match $format, $layout, $body, $($float float)* Int8 int8 Nvfp4 nvfp4 Nf3 nf3,
            Q1_0 Q2_0 Ternary Q2K Q3K Mxfp4 Q4_0 Q4_1 Iq4Nl Iq4Xs Q4K Q5_0 Q5_1 Q5K Q6K Iq1S Iq1M Iq2 Iq3Xxs Iq3S)
    };
    (@match $format:expr, $layout:ident, $body:expr, $($name:ident $module:ident)*, $($quant:ident)*) => {{
        use lowbit_formats::Format;
        match $format {
            $(Format::$name => {
                type $layout = $crate::cpu::layout::$module::$name;
                $body
            })*
            $(Format::BlockQuant(lowbit_formats::format::grid::BlockQuantType::$quant) => {
                use lowbit_formats::format::grid::BlockQuantType;
                type $layout = $crate::cpu::layout::block_quant::BlockQuant<{ BlockQuantType::$quant as usize }>;
                $body
            })*
            #[allow(unreachable_patterns)]
            other => unreachable!("{other} is not a format of the expected kind"),
        }
    }};
    ($format:expr, |$layout:ident| $body:expr) => { with_layout!(@all $format, $layout, $body, F32 F16 Bf16) };
}
pub(crate) use with_layout;

/// Dequantizes `strip` into tile `tile_slot` of `output`, and prefetches the next superblock.
#[inline(never)]
pub fn dequantize_strip<S: Simd, L: Layout>(
    simd: S,
    strip: Strip,
    tensor_scale: f32,
    tile_slot: usize,
    output: &mut DequantizedStrips,
) {
    kernel!(simd, {
        L::dequantize(
            simd,
            strip,
            tensor_scale,
            #[inline(always)]
            |group, weights| {
                prefetch_strip::<S, L, 8>(simd, strip, L::SUPERBLOCK_BYTES, group);
                for (column, weights) in output[8 * group..].iter_mut().zip(weights) {
                    column[tile_slot] = must_cast(weights);
                }
            },
        );
    });
}

/// Prefetches chunk `chunk_index` of `CHUNK_COUNT` of the strip that is `distance` bytes past `strip`. Prefetches that
/// are interleaved with the computation reach a higher memory bandwidth than a burst.
#[inline(always)]
pub fn prefetch_strip<S: Simd, L: Layout, const CHUNK_COUNT: usize>(
    simd: S,
    strip: Strip,
    distance: usize,
    chunk_index: usize,
) {
    let line_count = L::STRIP_BYTES.div_ceil(CACHE_LINE_BYTES);
    for index in 0..line_count.div_ceil(CHUNK_COUNT) {
        let line = chunk_index * line_count / CHUNK_COUNT + index;
        if line < (chunk_index + 1) * line_count / CHUNK_COUNT {
            let offset = strip.index * L::STRIP_BYTES + distance + CACHE_LINE_BYTES * line;
            simd.prefetch(strip.superblock.as_ptr().wrapping_add(offset));
        }
    }
}

/// Returns `bytes[N * index..][..N]`.
#[inline(always)]
fn read_chunk<const N: usize>(bytes: &[u8], index: usize) -> [u8; N] {
    bytes.as_chunks().0[index]
}

/// Transposes `rows` of `N`-byte elements into `output`, which gets the shape `[element, row]`.
#[inline(always)]
fn interleave_rows<const N: usize>(rows: [&[u8]; LANES], output: &mut [u8]) {
    let vectors = output.as_chunks_mut::<N>().0.as_chunks_mut::<LANES>().0;
    for (lane, row) in rows.into_iter().enumerate() {
        for (vector, element) in vectors.iter_mut().zip(row.as_chunks().0) {
            vector[lane] = *element;
        }
    }
}

/// Reorders eight consecutive 4-bit codes into **split-nibble order**: codes 0 to 3 in the low nibbles of the four
/// bytes, and codes 4 to 7 in the high nibbles.
#[inline(always)]
fn split_nibbles(codes: u32) -> u32 {
    let swap_bits = |word: u32, mask: u32, distance: u32| {
        let difference = (word ^ word >> distance) & mask;
        word ^ difference ^ difference << distance
    };
    swap_bits(swap_bits(codes, 0x0000_FF00, 8), 0x00F0_00F0, 4)
}

/// Returns `levels[code] * scale` for the eight columns of `codes`, which is in split-nibble order.
#[inline(always)]
fn dequantize_nibbles<S: Simd>(simd: S, codes: S::Int, levels: &[f32; 16], scale: S::F32) -> [S::F32; 8] {
    let mut weights = [scale; 8];
    for (column, weight) in (0..8).zip(&mut weights) {
        *weight = simd.mul(simd.lookup_f32(levels, simd.shift_right(codes, column % 4 * 8 + column / 4 * 4)), scale);
    }
    weights
}

/// Converts the signed byte `index` of each lane to f32.
#[inline(always)]
fn extract_i8_as_f32<S: Simd>(simd: S, bytes: S::Int, index: usize) -> S::F32 {
    simd.int_to_f32(simd.shift_right(simd.shift_left(bytes, 24 - 8 * index as u32), 24))
}

#[inline(always)]
fn add_zero_point(integers: [i8; 16], zero_point: u8) -> [u8; 16] {
    let mut table = [zero_point; 16];
    for (entry, integer) in table.iter_mut().zip(integers) {
        *entry = entry.wrapping_add_signed(integer);
    }
    table
}

/// Returns `integers[code] + zero_point`, as four quads, for the 16 columns of `codes` in split-nibble order.
#[inline(always)]
fn lookup_nibbles<S: Simd>(simd: S, codes: [S::Int; 2], integers: [i8; 16], zero_point: u8) -> [S::Int; 4] {
    let table = add_zero_point(integers, zero_point);
    [
        simd.lookup_bytes(table, codes[0]),
        simd.lookup_bytes(table, simd.shift_right(codes[0], 4)),
        simd.lookup_bytes(table, codes[1]),
        simd.lookup_bytes(table, simd.shift_right(codes[1], 4)),
    ]
}
