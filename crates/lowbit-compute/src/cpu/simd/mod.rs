//! The SIMD primitives that all kernels are written in, with one implementation file per instruction set.
//!
//! A vector always has sixteen 32-bit lanes, in as many registers as that requires, so one memory layout serves every
//! instruction set. A value of a [`Simd`] type can only be constructed after run-time feature detection succeeds.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
pub mod streaming;

use bytemuck::{Pod, Zeroable, must_cast};

/// Number of 32-bit lanes in a vector.
pub const LANES: usize = 16;

/// Size of a cache line, which is also the size of a vector.
pub const CACHE_LINE_BYTES: usize = 64;

/// A vector in memory, aligned to a cache line. Kernels also use it as storage for 64 bytes of integers.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct F32x16(pub [f32; LANES]);

/// Maximum magnitude of the signed weights that [`Simd::dot4_small_i8`] accepts.
pub const MAX_SMALL_WEIGHT: u8 = 12;

/// An instruction set. Its primitives are only fast when inlined into a [`kernel!`] block.
pub trait Simd: Copy + Send + Sync {
    /// Sixteen f32 values.
    type F32: Pod;
    /// Sixteen i32, 32 i16 or 64 byte values.
    type Int: Pod;
    /// This instruction set without its optional integer extensions (AVX-VNNI, VBMI). Kernels that use none of them
    /// are instantiated for the base type only, which saves build time.
    type Base: Simd<Base = Self::Base>;

    /// Number of vectors that can stay in registers while a loop loads its operands.
    const ACCUMULATOR_COUNT: usize;
    /// Number of activation rows in a register tile of the int8 GEMM.
    const GEMM_TILE_ROWS: usize = 6;
    /// Offset that [`Simd::dot_i8`] requires on each weight, because x86 multiplies unsigned by signed bytes.
    const ZERO_POINT: u8;
    /// Offset that [`Simd::dot4_small_i8`] requires on each weight. `ZERO_POINT` is either this value or zero.
    const SMALL_ZERO_POINT: u8 = Self::ZERO_POINT;

    /// Whether [`Simd::dot4_small_i8`] needs about half as many instructions as [`Simd::dot4_i8`].
    const HAS_SMALL_DOT: bool = false;
    /// Whether [`Simd::lookup_64`] is a single instruction.
    const HAS_LOOKUP_64: bool = false;

    /// Number of [`Simd::popcount`] results that can be summed before a per-byte count overflows. It is `None` if
    /// `popcount` counts whole lanes.
    const MAX_POPCOUNT_ACCUMULATIONS: Option<usize> = Some(31);

    /// Converts to [`Simd::Base`].
    fn to_base(self) -> Self::Base;

    /// Runs `body` in a function that is compiled with this instruction set's target features.
    fn run_with_features<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F32;
    fn add(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn sub(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn mul(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn div(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// Computes `a * b + c`.
    fn mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    /// Lane-wise maximum. A NaN in `b` propagates.
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// Lane-wise minimum. A NaN in `b` propagates.
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// Moves lane `i ^ distance` to lane `i`. `distance` must be 1, 2, 4 or 8.
    fn swap_lanes(self, a: Self::F32, distance: usize) -> Self::F32;
    /// Returns `table[index % 16]` for each lane of `indices`.
    fn lookup_f32(self, table: &[f32; 16], indices: Self::Int) -> Self::F32;

    fn widen_f16(self, halves: [u16; LANES]) -> Self::F32;
    fn narrow_f16(self, a: Self::F32) -> [u16; LANES];
    /// Converts the F16 values with bits `byte << 7`, which equal the non-negative E4M3 values divided by 256.
    fn widen_e4m3(self, bytes: [u8; LANES]) -> Self::F32;
    fn widen_i8(self, bytes: [u8; LANES]) -> Self::Int;
    fn int_to_f32(self, a: Self::Int) -> Self::F32;
    /// Returns the low 8 bits of each lane.
    fn truncate_to_u8(self, a: Self::Int) -> [u8; LANES];

    fn splat_int(self, value: i32) -> Self::Int;
    /// Wrapping i32 addition.
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn max_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, a: Self::Int, bits: u32) -> Self::Int;
    /// Arithmetic (sign-extending) right shift.
    fn shift_right(self, a: Self::Int, bits: u32) -> Self::Int;
    /// Returns `table[byte % 16]` for each of the 64 bytes of `indices`.
    fn lookup_bytes(self, table: [u8; 16], indices: Self::Int) -> Self::Int;

    /// Returns a mask whose bit `i` is the sign bit of lane `i`.
    fn extract_sign_bits(self, a: Self::Int) -> u16;
    /// Counts the set bits per byte, or per lane if [`Simd::MAX_POPCOUNT_ACCUMULATIONS`] is `None`.
    fn popcount(self, a: Self::Int) -> Self::Int;
    /// Reduces a sum of [`Simd::popcount`] results to one count per lane.
    fn reduce_popcounts(self, counts: Self::Int) -> Self::Int;

    /// Returns `table[byte % 64]` for each of the 64 bytes of `indices`.
    #[inline(always)]
    fn lookup_64(self, table: Self::Int, indices: Self::Int) -> Self::Int {
        let table: [u8; 64] = must_cast(table);
        let indices: [u8; 64] = must_cast(indices);
        must_cast(indices.map(|index| table[usize::from(index % 64)]))
    }

    /// Wrapping i16 addition.
    fn add_i16(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Wrapping i16 subtraction.
    fn sub_i16(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// Q15 fixed-point multiplication: `round(a * fraction / 32768)` per i16. Neither operand may be -32768.
    fn mul_q15(self, a: Self::Int, fraction: Self::Int) -> Self::Int;
    /// Computes `max(max_abs, |a|)` per i16. `a` must not be -32768.
    fn max_abs_i16(self, max_abs: Self::Int, a: Self::Int) -> Self::Int;
    /// Computes `factors[0] * low + factors[1] * high` for each pair of unsigned bytes. The result must fit an i16.
    fn dot_u8_pairs(self, bytes: Self::Int, factors: [i8; 2]) -> Self::Int;
    fn widen_i8_to_i16(self, bytes: [i8; 2 * LANES]) -> Self::Int;
    /// Returns the low 16 bits of each lane.
    fn truncate_to_u16(self, a: Self::Int) -> [u16; LANES];
    /// Adds to each lane of `sums` the dot product of that lane's two i16 of `a` with the two i16 of `b`. The sums
    /// must not overflow.
    fn dot_i16(self, sums: Self::Int, a: Self::Int, b: i32) -> Self::Int;

    /// Adds to each lane of `sums` the exact dot product of that lane's four bytes of `weights` with the four signed
    /// bytes of `inputs`. `weights` includes [`Simd::ZERO_POINT`], and no input may be -128.
    fn dot_i8(self, sums: Self::Int, weights: Self::Int, inputs: i32) -> Self::Int;

    /// Accumulates four [`Simd::dot_i8`] products.
    #[inline(always)]
    fn dot4_i8(self, mut sums: Self::Int, weights: [Self::Int; 4], inputs: &[i32; 4]) -> Self::Int {
        for quad in 0..4 {
            sums = self.dot_i8(sums, weights[quad], inputs[quad]);
        }
        sums
    }

    /// [`Simd::dot4_i8`] for small weights: either of magnitude at most [`MAX_SMALL_WEIGHT`] and offset by
    /// [`Simd::SMALL_ZERO_POINT`], or in `0..=31` with no offset.
    #[inline(always)]
    fn dot4_small_i8(self, sums: Self::Int, weights: [Self::Int; 4], inputs: &[i32; 4]) -> Self::Int {
        self.dot4_i8(sums, weights, inputs)
    }

    /// [`Simd::dot4_i8`] for weights in `0..=63` with no offset.
    #[inline(always)]
    fn dot4_six_bit(self, sums: Self::Int, weights: [Self::Int; 4], inputs: &[i32; 4]) -> Self::Int {
        self.dot4_i8(sums, weights, inputs)
    }

    /// [`Simd::dot4_i8`] for weights in `0..=15` with no offset. `partial_sums` is zero, or the result of one call that
    /// started from zero. [`Simd::reduce_nibble_sums`] converts the result to one sum per lane.
    #[inline(always)]
    fn dot4_nibbles(self, partial_sums: Self::Int, weights: [Self::Int; 4], inputs: &[i32; 4]) -> Self::Int {
        self.dot4_i8(partial_sums, weights, inputs)
    }

    /// Reduces a result of [`Simd::dot4_nibbles`] to one i32 per lane.
    #[inline(always)]
    fn reduce_nibble_sums(self, partial_sums: Self::Int) -> Self::Int {
        partial_sums
    }

    /// Prefetches the cache line at `address` into L1. The address need not be valid.
    fn prefetch(self, address: *const u8);

    /// Prefetches the cache line at `address` with exclusive ownership, for a later write.
    #[inline(always)]
    fn prefetch_for_write(self, address: *const u8) {
        self.prefetch(address);
    }

    /// Prefetches the cache line at `address` into L2, where the instruction set distinguishes that from L1.
    #[inline(always)]
    fn prefetch_l2(self, address: *const u8) {
        self.prefetch(address);
    }

    /// Prefetches chunk `chunk_index` of `value` into L2, where a chunk is `lines_per_chunk` cache lines.
    #[inline(always)]
    fn prefetch_chunk<T>(self, value: &T, chunk_index: usize, lines_per_chunk: usize) {
        for line in chunk_index * lines_per_chunk..(chunk_index + 1) * lines_per_chunk {
            self.prefetch_l2(std::ptr::from_ref(value).cast::<F32x16>().wrapping_add(line).cast());
        }
    }

    /// Stores `value` without reading its cache line first, if the instruction set needs to be told that.
    ///
    /// # Safety
    ///
    /// This thread must call [`Simd::fence_stores`] before anything accesses `destination` again.
    #[inline(always)]
    #[allow(unsafe_code)]
    unsafe fn store_non_temporal(self, destination: &mut F32x16, value: Self::F32) {
        *destination = must_cast(value);
    }

    /// Orders this thread's non-temporal stores before its later memory accesses.
    #[inline(always)]
    fn fence_stores(self) {}

    /// Loads 64 bytes as floats.
    #[inline(always)]
    fn load<T: Pod>(self, value: &T) -> Self::F32 {
        must_cast(*value)
    }

    /// Loads 64 bytes as integers.
    #[inline(always)]
    fn load_int<T: Pod>(self, value: &T) -> Self::Int {
        must_cast(*value)
    }

    /// Bitwise select: takes the bits of `a` where `mask` is set, and those of `b` elsewhere.
    #[inline(always)]
    fn select(self, mask: u32, a: Self::Int, b: Self::Int) -> Self::Int {
        self.xor(self.and(self.xor(a, b), self.splat_int(mask.cast_signed())), b)
    }
}

/// Counts the set bits of each byte with a lookup table, for CPUs without a vector popcount.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn popcount_by_nibbles<S: Simd>(simd: S, a: S::Int) -> S::Int {
    const NIBBLE_POPCOUNTS: [u8; 16] = [0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4];
    simd.add_int(simd.lookup_bytes(NIBBLE_POPCOUNTS, a), simd.lookup_bytes(NIBBLE_POPCOUNTS, simd.shift_right(a, 4)))
}

/// Sums the four unsigned bytes of each lane.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn sum_bytes<S: Simd>(simd: S, a: S::Int) -> S::Int {
    simd.dot_i16(simd.splat_int(0), simd.dot_u8_pairs(a, [1, 1]), 0x0001_0001)
}

/// Compiles `$body` with the target features of `$simd`. Every function and closure that it calls must be
/// `#[inline(always)]`. Captured variables are not constant-propagated into the body.
macro_rules! kernel {
    ($simd:expr, $body:expr) => {
        $simd.run_with_features(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use kernel;

/// Defines methods of [`Simd`] whose bodies call intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! define_primitives {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unsafe_code, unused_unsafe)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists, so the CPU supports these instructions. None of them reads or writes memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use define_primitives;

/// Builds an array of 2 or 4 elements by evaluating `$value` for each index: `array::from_fn` without a closure.
macro_rules! unroll_array {
    (2, |$i:ident| $value:expr) => { unroll_array!([0 1] $i $value) };
    (4, |$i:ident| $value:expr) => { unroll_array!([0 1 2 3] $i $value) };
    ([$($index:literal)*] $i:ident $value:expr) => { [$({ let $i: usize = $index; $value }),*] };
}
pub(crate) use unroll_array;

/// Fully unrolls `for $i in 0..$count`, where `$count` is the literal 8 or a constant of at most 6. An array stays in
/// registers only if every index into it is a constant, and the compiler does not unroll long loop bodies by itself.
macro_rules! unroll {
    (2, |$i:ident| $body:expr) => { unroll!([0 1] 2, $i, $body) };
    (4, |$i:ident| $body:expr) => { unroll!([0 1 2 3] 4, $i, $body) };
    (8, |$i:ident| $body:expr) => { unroll!([0 1 2 3 4 5 6 7] 8, $i, $body) };
    ([$($index:literal)*] $count:expr, $i:ident, $body:expr) => {{
        const { assert!($count <= [$($index),*].len()) };
        // The condition is constant, so no code is generated for iterations past `$count`.
        $(#[allow(unconditional_panic)]
        if const { $index < $count } {
            let $i: usize = $index;
            $body;
        })*
    }};
    ($count:expr, |$i:ident| $body:expr) => { unroll!([0 1 2 3 4 5] $count, $i, $body) };
}
pub(crate) use unroll;
