//! The scalar fallback for any CPU. It relies on the compiler's auto-vectorization.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

type F32 = [f32; LANES];
type Int = [i32; LANES];

impl Portable {
    pub fn detect() -> Option<Self> {
        Some(Self)
    }
}

/// Applies `operation` to the low i16 halves of `a` and `b`, and separately to their high halves.
#[inline(always)]
fn map_i16_pairs(a: i32, b: i32, operation: impl Fn(i16, i16) -> i16) -> i32 {
    i32::from(operation((a >> 16) as i16, (b >> 16) as i16)) << 16 | i32::from(operation(a as i16, b as i16)) & 0xFFFF
}

/// Defines methods of [`Simd`] from an expression for lane `i` of the result.
macro_rules! define_lanewise {
    ($i:ident, $inline:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $lane:block)*) => {$(
        #[inline($inline)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|#[allow(unused_variables)] $i| $lane)
        }
    )*};
}

impl Simd for Portable {
    type F32 = F32;
    type Int = Int;
    type Base = Self;

    const ACCUMULATOR_COUNT: usize = 2;
    const GEMM_TILE_ROWS: usize = 2;
    const ZERO_POINT: u8 = 0;
    const MAX_POPCOUNT_ACCUMULATIONS: Option<usize> = None;

    fn to_base(self) -> Self {
        self
    }

    fn run_with_features<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn extract_sign_bits(self, a: Int) -> u16 {
        (0..LANES).fold(0, |bits, lane| bits | u16::from(a[lane] < 0) << lane)
    }

    define_lanewise! {
        i, always;
        fn splat(value: f32) -> F32 { value }
        fn add(a: F32, b: F32) -> F32 { a[i] + b[i] }
        fn sub(a: F32, b: F32) -> F32 { a[i] - b[i] }
        fn mul(a: F32, b: F32) -> F32 { a[i] * b[i] }
        fn div(a: F32, b: F32) -> F32 { a[i] / b[i] }
        fn mul_add(a: F32, b: F32, c: F32) -> F32 { a[i] * b[i] + c[i] }
        fn max(a: F32, b: F32) -> F32 { if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: F32, b: F32) -> F32 { if a[i] < b[i] { a[i] } else { b[i] } }
        fn swap_lanes(a: F32, distance: usize) -> F32 { a[i ^ distance] }

        fn widen_i8(bytes: [u8; LANES]) -> Int { bytes[i].cast_signed().into() }
        fn int_to_f32(a: Int) -> F32 { a[i] as f32 }
        fn truncate_to_u8(a: Int) -> [u8; LANES] { a[i] as u8 }

        fn splat_int(value: i32) -> Int { value }
        fn add_int(a: Int, b: Int) -> Int { a[i].wrapping_add(b[i]) }
        fn max_int(a: Int, b: Int) -> Int { a[i].max(b[i]) }
        fn and(a: Int, b: Int) -> Int { a[i] & b[i] }
        fn xor(a: Int, b: Int) -> Int { a[i] ^ b[i] }
        fn shift_left(a: Int, bits: u32) -> Int { a[i] << bits }
        fn shift_right(a: Int, bits: u32) -> Int { a[i] >> bits }
        fn popcount(a: Int) -> Int { a[i].count_ones().cast_signed() }
        fn reduce_popcounts(counts: Int) -> Int { counts[i] }

        fn widen_i8_to_i16(bytes: [i8; 32]) -> Int {
            i32::from(bytes[2 * i]) & 0xFFFF | i32::from(bytes[2 * i + 1]) << 16
        }
        fn truncate_to_u16(a: Int) -> [u16; LANES] { a[i] as u16 }
        fn dot_i16(sums: Int, a: Int, b: i32) -> Int {
            sums[i].wrapping_add(i32::from(a[i] as i16) * i32::from(b as i16)).wrapping_add((a[i] >> 16) * (b >> 16))
        }

        fn dot_i8(sums: Int, weights: Int, inputs: i32) -> Int {
            let get_byte = |lane: i32, index: u32| i16::from((lane >> (8 * index)) as i8);
            let multiply_bytes = |index: u32| i32::from(get_byte(weights[i], index) * get_byte(inputs, index));
            sums[i].wrapping_add(multiply_bytes(0) + multiply_bytes(1) + multiply_bytes(2) + multiply_bytes(3))
        }
    }

    // These expand to long code. Inlining them into every kernel would double the crate's build time.
    define_lanewise! {
        i, never;
        fn lookup_f32(table: &[f32; 16], indices: Int) -> F32 { table[indices[i] as usize % 16] }
        fn widen_f16(halves: [u16; LANES]) -> F32 { f16::from_bits(halves[i]).to_f32_const() }
        fn narrow_f16(a: F32) -> [u16; LANES] { f16::from_f32(a[i]).to_bits() }
        fn widen_e4m3(bytes: [u8; LANES]) -> F32 { f16::from_bits(u16::from(bytes[i]) << 7).to_f32_const() }
        fn lookup_bytes(table: [u8; 16], indices: Int) -> Int {
            i32::from_le_bytes(indices[i].to_le_bytes().map(|byte| table[usize::from(byte % 16)]))
        }
        fn add_i16(a: Int, b: Int) -> Int { map_i16_pairs(a[i], b[i], i16::wrapping_add) }
        fn sub_i16(a: Int, b: Int) -> Int { map_i16_pairs(a[i], b[i], i16::wrapping_sub) }
        fn mul_q15(a: Int, fraction: Int) -> Int {
            map_i16_pairs(a[i], fraction[i], |a, b| ((i32::from(a) * i32::from(b) + (1 << 14)) >> 15) as i16)
        }
        fn max_abs_i16(max_abs: Int, a: Int) -> Int {
            map_i16_pairs(max_abs[i], a[i], |max_abs, a| max_abs.max(a.abs()))
        }
        fn dot_u8_pairs(bytes: Int, factors: [i8; 2]) -> Int {
            let low = i16::from(factors[0]);
            let high = i16::from(factors[1]);
            map_i16_pairs(bytes[i], bytes[i] >> 8, |a, b| (a & 0xFF) * low + (b & 0xFF) * high)
        }
    }
}
