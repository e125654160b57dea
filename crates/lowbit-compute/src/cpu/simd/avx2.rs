//! AVX2 with FMA and F16C (Haswell, Zen and later). `VNNI` enables the single-instruction dot products of AVX-VNNI.

use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::{F32x16, LANES, MAX_SMALL_WEIGHT, Simd, define_primitives, popcount_by_nibbles, sum_bytes, unroll_array};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

type F32 = [__m256; 2];
type Int = [__m256i; 2];

/// Two i16 of 1, with which [`Simd::dot_i16`] adds the halves of each lane.
const I16_ONES: i32 = 0x0001_0001;

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let has_base_features =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (has_base_features && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F32 = F32;
    type Int = Int;
    type Base = Avx2<false>;

    const ACCUMULATOR_COUNT: usize = 6;
    const GEMM_TILE_ROWS: usize = if VNNI { 6 } else { 4 };
    // Without VNNI, pairs of products saturate at 16 bits, so only small weights can use a zero point.
    const ZERO_POINT: u8 = if VNNI { 128 } else { 0 };
    const SMALL_ZERO_POINT: u8 = if VNNI { 128 } else { MAX_SMALL_WEIGHT };
    const HAS_SMALL_DOT: bool = !VNNI;

    #[inline(always)]
    fn to_base(self) -> Self::Base {
        Avx2(())
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn run_with_features<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run_base<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn run_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists, so `detect` found these features.
        unsafe { if VNNI { run_vnni(body) } else { run_base(body) } }
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    unsafe fn store_non_temporal(self, destination: &mut F32x16, value: F32) {
        // SAFETY: `self` exists, `destination` is aligned to a cache line, and the caller runs the fence.
        unsafe {
            _mm256_stream_ps(destination.0.as_mut_ptr(), value[0]);
            _mm256_stream_ps(destination.0.as_mut_ptr().add(LANES / 2), value[1]);
        }
    }

    define_primitives! {
        fn splat(value: f32) -> F32 { [_mm256_set1_ps(value); 2] }
        fn add(a: F32, b: F32) -> F32 { unroll_array!(2, |i| _mm256_add_ps(a[i], b[i])) }
        fn sub(a: F32, b: F32) -> F32 { unroll_array!(2, |i| _mm256_sub_ps(a[i], b[i])) }
        fn mul(a: F32, b: F32) -> F32 { unroll_array!(2, |i| _mm256_mul_ps(a[i], b[i])) }
        fn div(a: F32, b: F32) -> F32 { unroll_array!(2, |i| _mm256_div_ps(a[i], b[i])) }
        fn mul_add(a: F32, b: F32, c: F32) -> F32 { unroll_array!(2, |i| _mm256_fmadd_ps(a[i], b[i], c[i])) }
        fn max(a: F32, b: F32) -> F32 { unroll_array!(2, |i| _mm256_max_ps(a[i], b[i])) }
        fn min(a: F32, b: F32) -> F32 { unroll_array!(2, |i| _mm256_min_ps(a[i], b[i])) }
        fn swap_lanes(a: F32, distance: usize) -> F32 {
            unroll_array!(2, |i| match distance {
                1 => _mm256_permute_ps::<0b10_11_00_01>(a[i]),
                2 => _mm256_permute_ps::<0b01_00_11_10>(a[i]),
                4 => _mm256_permute2f128_ps::<1>(a[i], a[i]),
                _ => a[i ^ 1],
            })
        }
        fn lookup_f32(table: &[f32; 16], indices: Int) -> F32 {
            let [low, high]: F32 = must_cast(*table);
            unroll_array!(2, |i| _mm256_blendv_ps(
                _mm256_permutevar8x32_ps(low, indices[i]),
                _mm256_permutevar8x32_ps(high, indices[i]),
                _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices[i])),
            ))
        }

        fn widen_f16(halves: [u16; 16]) -> F32 {
            let halves: [__m128i; 2] = must_cast(halves);
            unroll_array!(2, |i| _mm256_cvtph_ps(halves[i]))
        }
        fn narrow_f16(a: F32) -> [u16; 16] {
            must_cast(unroll_array!(2, |i| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[i])))
        }
        fn widen_e4m3(bytes: [u8; 16]) -> F32 {
            let halves = _mm256_slli_epi16::<7>(_mm256_cvtepu8_epi16(must_cast(bytes)));
            [_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))]
        }
        fn widen_i8(bytes: [u8; 16]) -> Int {
            let halves: [i64; 2] = must_cast(bytes);
            unroll_array!(2, |i| _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[i])))
        }
        fn int_to_f32(a: Int) -> F32 { unroll_array!(2, |i| _mm256_cvtepi32_ps(a[i])) }
        fn truncate_to_u8(a: Int) -> [u8; 16] {
            let [low, high] = unroll_array!(2, |i| _mm256_and_si256(a[i], _mm256_set1_epi32(0xFF)));
            let packed = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high));
            must_cast(_mm_packus_epi16(_mm256_castsi256_si128(packed), _mm256_extracti128_si256::<1>(packed)))
        }

        fn splat_int(value: i32) -> Int { [_mm256_set1_epi32(value); 2] }
        fn add_int(a: Int, b: Int) -> Int { unroll_array!(2, |i| _mm256_add_epi32(a[i], b[i])) }
        fn max_int(a: Int, b: Int) -> Int { unroll_array!(2, |i| _mm256_max_epi32(a[i], b[i])) }
        fn and(a: Int, b: Int) -> Int { unroll_array!(2, |i| _mm256_and_si256(a[i], b[i])) }
        fn xor(a: Int, b: Int) -> Int { unroll_array!(2, |i| _mm256_xor_si256(a[i], b[i])) }
        fn shift_left(a: Int, bits: u32) -> Int {
            unroll_array!(2, |i| _mm256_sll_epi32(a[i], _mm_cvtsi32_si128(bits as i32)))
        }
        fn shift_right(a: Int, bits: u32) -> Int {
            unroll_array!(2, |i| _mm256_sra_epi32(a[i], _mm_cvtsi32_si128(bits as i32)))
        }
        fn lookup_bytes(table: [u8; 16], indices: Int) -> Int {
            let table = _mm256_broadcastsi128_si256(must_cast(table));
            unroll_array!(2, |i| _mm256_shuffle_epi8(table, _mm256_and_si256(indices[i], _mm256_set1_epi8(15))))
        }
        fn extract_sign_bits(a: Int) -> u16 {
            let [low, high] = unroll_array!(2, |i| _mm256_movemask_ps(_mm256_castsi256_ps(a[i])));
            (low | high << 8) as u16
        }
        fn popcount(a: Int) -> Int { popcount_by_nibbles(Self(()), a) }
        fn reduce_popcounts(counts: Int) -> Int { sum_bytes(Self(()), counts) }

        fn add_i16(a: Int, b: Int) -> Int { unroll_array!(2, |i| _mm256_add_epi16(a[i], b[i])) }
        fn sub_i16(a: Int, b: Int) -> Int { unroll_array!(2, |i| _mm256_sub_epi16(a[i], b[i])) }
        fn mul_q15(a: Int, fraction: Int) -> Int { unroll_array!(2, |i| _mm256_mulhrs_epi16(a[i], fraction[i])) }
        fn max_abs_i16(max_abs: Int, a: Int) -> Int {
            unroll_array!(2, |i| _mm256_max_epi16(max_abs[i], _mm256_abs_epi16(a[i])))
        }
        fn dot_u8_pairs(bytes: Int, factors: [i8; 2]) -> Int {
            unroll_array!(2, |i| _mm256_maddubs_epi16(bytes[i], _mm256_set1_epi16(must_cast(factors))))
        }
        fn widen_i8_to_i16(bytes: [i8; 32]) -> Int {
            let halves: [__m128i; 2] = must_cast(bytes);
            unroll_array!(2, |i| _mm256_cvtepi8_epi16(halves[i]))
        }
        fn truncate_to_u16(a: Int) -> [u16; 16] {
            let [low, high] = unroll_array!(2, |i| _mm256_and_si256(a[i], _mm256_set1_epi32(0xFFFF)));
            must_cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high)))
        }
        fn dot_i16(sums: Int, a: Int, b: i32) -> Int {
            unroll_array!(2, |i| match VNNI {
                true => _mm256_dpwssds_avx_epi32(sums[i], a[i], _mm256_set1_epi32(b)),
                false => _mm256_add_epi32(sums[i], _mm256_madd_epi16(a[i], _mm256_set1_epi32(b))),
            })
        }

        fn dot_i8(sums: Int, weights: Int, inputs: i32) -> Int {
            let inputs = _mm256_set1_epi32(inputs);
            unroll_array!(2, |i| if VNNI {
                _mm256_dpbusd_avx_epi32(sums[i], weights[i], inputs)
            } else {
                // With the weights' signs moved to the inputs, a pair is at most 2 * 128 * 127.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights[i]), _mm256_sign_epi8(inputs, weights[i]));
                _mm256_add_epi32(sums[i], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            })
        }
        fn dot4_small_i8(sums: Int, weights: [Int; 4], inputs: &[i32; 4]) -> Int {
            if VNNI {
                return Self(()).dot4_i8(sums, weights, inputs);
            }
            // Eight products are at most 8 * 31 * 127, so they can be added in 16 bits.
            let [a, b] = multiply_quad_pairs(Self(()), weights, inputs);
            Self(()).dot_i16(sums, Self(()).add_i16(a, b), I16_ONES)
        }
        fn dot4_six_bit(sums: Int, weights: [Int; 4], inputs: &[i32; 4]) -> Int {
            if VNNI {
                return Self(()).dot4_i8(sums, weights, inputs);
            }
            let [a, b] = multiply_quad_pairs(Self(()), weights, inputs);
            Self(()).dot_i16(Self(()).dot_i16(sums, a, I16_ONES), b, I16_ONES)
        }
        fn dot4_nibbles(partial_sums: Int, weights: [Int; 4], inputs: &[i32; 4]) -> Int {
            if VNNI {
                return Self(()).dot4_i8(partial_sums, weights, inputs);
            }
            // The sixteen products of two calls are at most 16 * 15 * 127, so they can be added in 16 bits.
            let [a, b] = multiply_quad_pairs(Self(()), weights, inputs);
            Self(()).add_i16(partial_sums, Self(()).add_i16(a, b))
        }
        fn reduce_nibble_sums(partial_sums: Int) -> Int {
            if VNNI { partial_sums } else { Self(()).dot_i16(Self(()).splat_int(0), partial_sums, I16_ONES) }
        }
        fn fence_stores() { _mm_sfence() }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_for_write(address: *const u8) {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}

/// Multiplies four quads of unsigned `weights` by signed `inputs`, and adds the first two and the last two. Each i16 of
/// the result is the sum of four products, which cannot overflow for weights of up to 63.
#[inline(always)]
#[allow(unsafe_code)]
fn multiply_quad_pairs<const VNNI: bool>(simd: Avx2<VNNI>, weights: [Int; 4], inputs: &[i32; 4]) -> [Int; 2] {
    // SAFETY: `simd` exists, so the CPU supports AVX2.
    let products = unroll_array!(4, |quad| unsafe {
        unroll_array!(2, |i| _mm256_maddubs_epi16(weights[quad][i], _mm256_set1_epi32(inputs[quad])))
    });
    unroll_array!(2, |pair| simd.add_i16(products[2 * pair], products[2 * pair + 1]))
}
