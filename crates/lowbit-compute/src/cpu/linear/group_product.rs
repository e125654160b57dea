//! The arithmetic of the GEMV kernel: the product of one group of 16 columns, and its scaling to f32.
//!
//! Two cores cannot unpack weights as fast as memory supplies them, so every instruction here counts. Each format gets
//! the cheapest integer dot product that its range allows. If two groups share their scales, their activations are
//! quantized together, and the pair is converted to f32 once.

use super::quantize::GemvActivationBlock;
use crate::cpu::layout::{IntegerLayout, Scaling, Strip};
use crate::cpu::simd::{MAX_SMALL_WEIGHT, Simd};

/// The integer dot products of [`Simd`], from the narrowest range of weights to the widest.
#[derive(Clone, Copy)]
enum DotProduct {
    Nibble,
    Small,
    SixBit,
    Full,
}

impl DotProduct {
    const fn select<L: IntegerLayout>() -> Self {
        match (L::MAX_RAW_CODE, L::MAX_ABS) {
            (Some(..=15), _) => Self::Nibble,
            (Some(..=31), _) | (None, ..=MAX_SMALL_WEIGHT) => Self::Small,
            (Some(..=63), _) => Self::SixBit,
            _ => Self::Full,
        }
    }
}

/// Returns whether the integers of `L` are in the range that [`Simd::dot4_small_i8`] accepts.
pub const fn has_small_weights<L: IntegerLayout>() -> bool {
    matches!(DotProduct::select::<L>(), DotProduct::Nibble | DotProduct::Small)
}

/// Returns the zero point that [`unpack_strip`] adds to the integers of `L`.
const fn get_zero_point<S: Simd, L: IntegerLayout>() -> u8 {
    match L::MAX_RAW_CODE {
        Some(_) => 0,
        None if L::MAX_ABS <= MAX_SMALL_WEIGHT => S::SMALL_ZERO_POINT,
        None => S::ZERO_POINT,
    }
}

/// The unpacked weights of 16 columns.
#[derive(Clone, Copy)]
pub struct WeightGroup<S: Simd> {
    /// The group's index within its strip.
    pub index: usize,
    scaling: Scaling<S::F32>,
    quads: [S::Int; 4],
}

/// Calls `emit` for each group of `strip`, in order.
#[inline(always)]
pub fn unpack_strip<S: Simd, L: IntegerLayout>(simd: S, strip: Strip, mut emit: impl FnMut(WeightGroup<S>)) {
    if const { L::MAX_RAW_CODE.is_some() } {
        L::unpack_raw_codes(
            simd,
            strip,
            #[inline(always)]
            |index, scaling, quads| emit(WeightGroup { index, scaling, quads }),
        )
    } else {
        L::unpack_integers(
            simd,
            strip,
            const { get_zero_point::<S, L>() },
            #[inline(always)]
            |index, scaling, quads| emit(WeightGroup { index, scaling, quads }),
        )
    }
}

impl<S: Simd> WeightGroup<S> {
    /// Multiplies the group by `activations`. The first group of a pair leaves its integer sums in `carry`, and any other
    /// group adds to `sum`.
    #[inline(always)]
    pub fn accumulate<L: IntegerLayout>(
        &self,
        simd: S,
        activations: &GemvActivationBlock,
        carry: &mut S::Int,
        sum: &mut S::F32,
    ) {
        let initial_sums = if L::HAS_PAIRED_GROUPS && self.index % 2 == 1 {
            *carry
        } else if const { get_zero_point::<S, L>() == 0 } {
            simd.splat_int(0)
        } else {
            simd.splat_int(activations.zero_point_correction)
        };
        let inputs = &activations.quads[0];
        let integer_sums = match const { DotProduct::select::<L>() } {
            DotProduct::Nibble => simd.dot4_nibbles(initial_sums, self.quads, inputs),
            DotProduct::Small => simd.dot4_small_i8(initial_sums, self.quads, inputs),
            DotProduct::SixBit => simd.dot4_six_bit(initial_sums, self.quads, inputs),
            DotProduct::Full => simd.dot4_i8(initial_sums, self.quads, inputs),
        };
        if L::HAS_PAIRED_GROUPS && self.index.is_multiple_of(2) {
            *carry = integer_sums;
            return;
        }

        let dot = simd.int_to_f32(match const { DotProduct::select::<L>() } {
            DotProduct::Nibble => simd.reduce_nibble_sums(integer_sums),
            DotProduct::Small | DotProduct::SixBit | DotProduct::Full => integer_sums,
        });
        *sum = self.add_scaled::<L>(simd, dot, activations, *sum);
    }

    /// Returns `sum` plus the integer dot product `dot`, with the scales and offsets of both operands applied.
    #[inline(always)]
    fn add_scaled<L: IntegerLayout>(
        &self,
        simd: S,
        dot: S::F32,
        activations: &GemvActivationBlock,
        sum: S::F32,
    ) -> S::F32 {
        let Scaling { scale, offset } = self.scaling;
        let activation_scale = simd.splat(activations.scale);
        let activation_sum = simd.splat(activations.sum);
        if const { L::RAW_CODE_OFFSET != 0 } {
            let correction = simd.mul(activation_sum, simd.splat(L::RAW_CODE_OFFSET.into()));
            return simd.mul_add(simd.mul_add(dot, activation_scale, correction), scale, sum);
        }

        let scale = simd.mul(scale, activation_scale);
        match offset {
            None => simd.mul_add(dot, scale, sum),
            Some(offset) if L::HAS_PAIRED_GROUPS => simd.mul_add(dot, scale, simd.mul_add(offset, activation_sum, sum)),
            // A single group is too short to hide the latency of two dependent multiply-adds.
            Some(offset) => simd.add(simd.mul_add(dot, scale, simd.mul(offset, activation_sum)), sum),
        }
    }
}
