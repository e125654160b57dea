//! AVX-512 with VNNI (Cascade Lake, Zen 4 and later). `VBMI` enables the unmasked byte permute and the vector popcount.

use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::{F32x16, Simd, define_primitives, popcount_by_nibbles, sum_bytes};

#[derive(Clone, Copy)]
pub struct Avx512<const VBMI: bool>(());

impl<const VBMI: bool> Avx512<VBMI> {
    pub fn detect() -> Option<Self> {
        let has_base_features = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        (has_base_features
            && (!VBMI || is_x86_feature_detected!("avx512vbmi") && is_x86_feature_detected!("avx512vpopcntdq")))
        .then_some(Self(()))
    }
}

impl<const VBMI: bool> Simd for Avx512<VBMI> {
    type F32 = __m512;
    type Int = __m512i;
    type Base = Avx512<false>;

    const ACCUMULATOR_COUNT: usize = 24;
    const ZERO_POINT: u8 = 128;
    const HAS_LOOKUP_64: bool = VBMI;
    const MAX_POPCOUNT_ACCUMULATIONS: Option<usize> = if VBMI { None } else { Some(31) };

    #[inline(always)]
    fn to_base(self) -> Self::Base {
        Avx512(())
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn run_with_features<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn run_base<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512vpopcntdq")]
        fn run_vbmi<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists, so `detect` found these features.
        unsafe { if VBMI { run_vbmi(body) } else { run_base(body) } }
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    unsafe fn store_non_temporal(self, destination: &mut F32x16, value: __m512) {
        // SAFETY: `self` exists, `destination` is aligned to a cache line, and the caller runs the fence.
        unsafe { _mm512_stream_ps(destination.0.as_mut_ptr(), value) }
    }

    define_primitives! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn swap_lanes(a: __m512, distance: usize) -> __m512 {
            match distance {
                1 => _mm512_permute_ps::<0b10_11_00_01>(a),
                2 => _mm512_permute_ps::<0b01_00_11_10>(a),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
            }
        }
        fn lookup_f32(table: &[f32; 16], indices: __m512i) -> __m512 {
            _mm512_permutexvar_ps(indices, must_cast(*table))
        }

        fn widen_f16(halves: [u16; 16]) -> __m512 { _mm512_cvtph_ps(must_cast(halves)) }
        fn narrow_f16(a: __m512) -> [u16; 16] { must_cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
        fn widen_e4m3(bytes: [u8; 16]) -> __m512 {
            _mm512_cvtph_ps(_mm256_slli_epi16::<7>(_mm256_cvtepu8_epi16(must_cast(bytes))))
        }
        fn widen_i8(bytes: [u8; 16]) -> __m512i { _mm512_cvtepi8_epi32(must_cast(bytes)) }
        fn int_to_f32(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn truncate_to_u8(a: __m512i) -> [u8; 16] { must_cast(_mm512_cvtepi32_epi8(a)) }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn max_int(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: u32) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: __m512i, bits: u32) -> __m512i { _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn lookup_bytes(table: [u8; 16], indices: __m512i) -> __m512i {
            // With the table repeated four times, the two extra bits that `vpermb` reads make no difference.
            let table = _mm512_broadcast_i32x4(must_cast(table));
            match VBMI {
                true => _mm512_permutexvar_epi8(indices, table),
                false => _mm512_shuffle_epi8(table, _mm512_and_si512(indices, _mm512_set1_epi8(15))),
            }
        }
        fn extract_sign_bits(a: __m512i) -> u16 { _mm512_movepi32_mask(a) }
        fn popcount(a: __m512i) -> __m512i {
            if VBMI { _mm512_popcnt_epi32(a) } else { popcount_by_nibbles(Self(()), a) }
        }
        fn reduce_popcounts(counts: __m512i) -> __m512i { if VBMI { counts } else { sum_bytes(Self(()), counts) } }
        fn lookup_64(table: __m512i, indices: __m512i) -> __m512i {
            assert!(VBMI);
            _mm512_permutexvar_epi8(indices, table)
        }

        fn add_i16(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
        fn sub_i16(a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi16(a, b) }
        fn mul_q15(a: __m512i, fraction: __m512i) -> __m512i { _mm512_mulhrs_epi16(a, fraction) }
        fn max_abs_i16(max_abs: __m512i, a: __m512i) -> __m512i { _mm512_max_epi16(max_abs, _mm512_abs_epi16(a)) }
        fn dot_u8_pairs(bytes: __m512i, factors: [i8; 2]) -> __m512i {
            _mm512_maddubs_epi16(bytes, _mm512_set1_epi16(must_cast(factors)))
        }
        fn widen_i8_to_i16(bytes: [i8; 32]) -> __m512i { _mm512_cvtepi8_epi16(must_cast(bytes)) }
        fn truncate_to_u16(a: __m512i) -> [u16; 16] { must_cast(_mm512_cvtepi32_epi16(a)) }
        fn dot_i16(sums: __m512i, a: __m512i, b: i32) -> __m512i {
            // Use the saturating form: LLVM splits the wrapping `vpdpwssd` into two instructions.
            _mm512_dpwssds_epi32(sums, a, _mm512_set1_epi32(b))
        }

        fn dot_i8(sums: __m512i, weights: __m512i, inputs: i32) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(inputs))
        }
        fn fence_stores() { _mm_sfence() }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_l2(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        fn prefetch_for_write(address: *const u8) {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}
