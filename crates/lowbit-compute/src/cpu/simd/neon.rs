//! NEON with the dot-product extension: Apple silicon, Graviton 2, Cortex-A76 and later.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::must_cast;

use super::{Simd, define_primitives, unroll_array};

#[derive(Clone, Copy)]
pub struct Neon(());

type F32 = [float32x4_t; 4];
type Int = [int32x4_t; 4];

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// [`Simd::dot_i8`] for one register, with the inputs in one lane of another. Stable Rust has no intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
#[allow(unsafe_code)]
fn sdot<const LANE: usize>(mut sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sums, in(vreg) weights, in(vreg) inputs, const LANE,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Neon {
    type F32 = F32;
    type Int = Int;
    type Base = Self;

    const ACCUMULATOR_COUNT: usize = 6;
    // One row fewer than `ACCUMULATOR_COUNT`, because each row's activations also occupy a register.
    const GEMM_TILE_ROWS: usize = 5;
    const ZERO_POINT: u8 = 0;

    #[inline(always)]
    fn to_base(self) -> Self {
        self
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn run_with_features<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn run_dotprod<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists, so `detect` found the feature.
        unsafe { run_dotprod(body) }
    }

    define_primitives! {
        fn splat(value: f32) -> F32 { [vdupq_n_f32(value); 4] }
        fn add(a: F32, b: F32) -> F32 { unroll_array!(4, |i| vaddq_f32(a[i], b[i])) }
        fn sub(a: F32, b: F32) -> F32 { unroll_array!(4, |i| vsubq_f32(a[i], b[i])) }
        fn mul(a: F32, b: F32) -> F32 { unroll_array!(4, |i| vmulq_f32(a[i], b[i])) }
        fn div(a: F32, b: F32) -> F32 { unroll_array!(4, |i| vdivq_f32(a[i], b[i])) }
        fn mul_add(a: F32, b: F32, c: F32) -> F32 { unroll_array!(4, |i| vfmaq_f32(c[i], a[i], b[i])) }
        fn max(a: F32, b: F32) -> F32 { unroll_array!(4, |i| vmaxq_f32(a[i], b[i])) }
        fn min(a: F32, b: F32) -> F32 { unroll_array!(4, |i| vminq_f32(a[i], b[i])) }
        fn swap_lanes(a: F32, distance: usize) -> F32 {
            unroll_array!(4, |i| match distance {
                1 => vrev64q_f32(a[i]),
                2 => vextq_f32::<2>(a[i], a[i]),
                _ => a[i ^ (distance / 4)],
            })
        }
        fn lookup_f32(table: &[f32; 16], indices: Int) -> F32 {
            let table: uint8x16x4_t = must_cast(*table);
            unroll_array!(4, |i| {
                // Entry n is bytes 4n to 4n + 3.
                let entries = vandq_s32(indices[i], vdupq_n_s32(15));
                let bytes = vmlaq_n_s32(vdupq_n_s32(0x0302_0100), entries, 0x0404_0404);
                vreinterpretq_f32_u8(vqtbl4q_u8(table, vreinterpretq_u8_s32(bytes)))
            })
        }

        fn widen_f16(halves: [u16; 16]) -> F32 {
            let halves: [uint16x4_t; 4] = must_cast(halves);
            unroll_array!(4, |i| vcvt_f32_f16(vreinterpret_f16_u16(halves[i])))
        }
        fn narrow_f16(a: F32) -> [u16; 16] { must_cast(unroll_array!(4, |i| vreinterpret_u16_f16(vcvt_f16_f32(a[i])))) }
        fn widen_e4m3(bytes: [u8; 16]) -> F32 {
            let bytes: [uint8x8_t; 2] = must_cast(bytes);
            Self(()).widen_f16(must_cast(unroll_array!(2, |i| vshll_n_u8::<7>(bytes[i]))))
        }
        fn widen_i8(bytes: [u8; 16]) -> Int {
            let halves: [int8x8_t; 2] = must_cast(bytes);
            let widened: [int16x4_t; 4] = must_cast(unroll_array!(2, |i| vmovl_s8(halves[i])));
            unroll_array!(4, |i| vmovl_s16(widened[i]))
        }
        fn int_to_f32(a: Int) -> F32 { unroll_array!(4, |i| vcvtq_f32_s32(a[i])) }
        fn truncate_to_u8(a: Int) -> [u8; 16] {
            let [a, b, c, d]: [uint8x16_t; 4] = must_cast(a);
            must_cast(vuzp1q_u8(vuzp1q_u8(a, b), vuzp1q_u8(c, d)))
        }

        fn splat_int(value: i32) -> Int { [vdupq_n_s32(value); 4] }
        fn add_int(a: Int, b: Int) -> Int { unroll_array!(4, |i| vaddq_s32(a[i], b[i])) }
        fn max_int(a: Int, b: Int) -> Int { unroll_array!(4, |i| vmaxq_s32(a[i], b[i])) }
        fn and(a: Int, b: Int) -> Int { unroll_array!(4, |i| vandq_s32(a[i], b[i])) }
        fn xor(a: Int, b: Int) -> Int { unroll_array!(4, |i| veorq_s32(a[i], b[i])) }
        fn shift_left(a: Int, bits: u32) -> Int { unroll_array!(4, |i| vshlq_s32(a[i], vdupq_n_s32(bits as i32))) }
        fn shift_right(a: Int, bits: u32) -> Int { unroll_array!(4, |i| vshlq_s32(a[i], vdupq_n_s32(-(bits as i32)))) }
        fn lookup_bytes(table: [u8; 16], indices: Int) -> Int {
            let indices: [uint8x16_t; 4] = must_cast(indices);
            must_cast(unroll_array!(4, |i| vqtbl1q_u8(must_cast(table), vandq_u8(indices[i], vdupq_n_u8(15)))))
        }
        fn extract_sign_bits(a: Int) -> u16 {
            let [a, b, c, d]: [int8x16_t; 4] = must_cast(a);
            let signs = vcltzq_s8(vuzp2q_s8(vuzp2q_s8(a, b), vuzp2q_s8(c, d)));
            let bits = vandq_u8(signs, vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201)));
            u16::from_le_bytes([vaddv_u8(vget_low_u8(bits)), vaddv_u8(vget_high_u8(bits))])
        }
        fn popcount(a: Int) -> Int { must_cast(unroll_array!(4, |i| vcntq_u8(must_cast(a[i])))) }
        fn reduce_popcounts(counts: Int) -> Int {
            must_cast(unroll_array!(4, |i| vpaddlq_u16(vpaddlq_u8(must_cast(counts[i])))))
        }

        fn add_i16(a: Int, b: Int) -> Int {
            must_cast(unroll_array!(4, |i| vaddq_s16(must_cast(a[i]), must_cast(b[i]))))
        }
        fn sub_i16(a: Int, b: Int) -> Int {
            must_cast(unroll_array!(4, |i| vsubq_s16(must_cast(a[i]), must_cast(b[i]))))
        }
        fn mul_q15(a: Int, fraction: Int) -> Int {
            must_cast(unroll_array!(4, |i| vqrdmulhq_s16(must_cast(a[i]), must_cast(fraction[i]))))
        }
        fn max_abs_i16(max_abs: Int, a: Int) -> Int {
            must_cast(unroll_array!(4, |i| vmaxq_s16(must_cast(max_abs[i]), vabsq_s16(must_cast(a[i])))))
        }
        fn dot_u8_pairs(bytes: Int, factors: [i8; 2]) -> Int {
            // An i16 equals `low_byte + 256 * high_byte`, so subtract `256 * factors[0]` from the high byte's factor.
            let low = i16::from(factors[0]);
            let high = i16::from(factors[1]);
            must_cast(unroll_array!(4, |i| {
                let high_bytes = vreinterpretq_s16_u16(vshrq_n_u16::<8>(must_cast(bytes[i])));
                vmlaq_n_s16(vmulq_n_s16(must_cast(bytes[i]), low), high_bytes, high.wrapping_sub(low << 8))
            }))
        }
        fn widen_i8_to_i16(bytes: [i8; 32]) -> Int {
            let chunks: [int8x8_t; 4] = must_cast(bytes);
            must_cast(unroll_array!(4, |i| vmovl_s8(chunks[i])))
        }
        fn truncate_to_u16(a: Int) -> [u16; 16] { must_cast(unroll_array!(4, |i| vmovn_s32(a[i]))) }
        fn dot_i16(sums: Int, a: Int, b: i32) -> Int {
            let b = vreinterpret_s16_s32(vdup_n_s32(b));
            unroll_array!(4, |i| {
                vmlal_lane_s16::<1>(vmlal_lane_s16::<0>(sums[i], vmovn_s32(a[i]), b), vshrn_n_s32::<16>(a[i]), b)
            })
        }

        fn dot_i8(sums: Int, weights: Int, inputs: i32) -> Int {
            unroll_array!(4, |i| sdot::<0>(sums[i], weights[i], vdupq_n_s32(inputs)))
        }
        fn dot4_i8(sums: Int, weights: [Int; 4], inputs: &[i32; 4]) -> Int {
            let inputs: int32x4_t = must_cast(*inputs);
            unroll_array!(4, |i| {
                let partial_sums = sdot::<1>(sdot::<0>(sums[i], weights[0][i], inputs), weights[1][i], inputs);
                sdot::<3>(sdot::<2>(partial_sums, weights[2][i], inputs), weights[3][i], inputs)
            })
        }
        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}
