//! The Hadamard rotation that keeps int8 quantization accurate with 512 columns per scale.
//!
//! A few activation channels are outliers that would determine the scale of a whole block. A Walsh-Hadamard transform
//! spreads each channel over 32 columns. Applying it to both activations and weights multiplies their dot product by
//! 32 and changes nothing else.
//!
//! Within a strip, the transform mixes the columns whose indices have the same bit 1. Weights can therefore be
//! transformed as two independent i16 values per lane, which halves the number of additions.

use bytemuck::must_cast;

use crate::cpu::layout::{ActivationStrip, IntegerLayout, STRIP_COLUMNS, Scaling, Strip, prefetch_strip};
use crate::cpu::simd::math::ROUNDING_MAGIC;
use crate::cpu::simd::{F32x16, LANES, Simd, unroll, unroll_array};

/// The value 1 in the Q15 fixed-point format of [`Simd::mul_q15`].
pub const Q15_ONE: f32 = 32768.0;
/// Number of columns that are mixed with one another.
pub const TRANSFORM_SIZE: usize = STRIP_COLUMNS / 2;

/// A transformed strip of a weight tile, as i16. Each quad has two vectors: one for its columns 0 and 2, and one for
/// its columns 1 and 3.
pub type TransformedStrip = [[F32x16; 2]; STRIP_COLUMNS / 4];

/// Computes the 4-point Hadamard transform. `butterfly(a, b)` returns `(a + b, a - b)`.
#[inline(always)]
fn transform_4<T: Copy>(values: [T; 4], butterfly: impl Fn(T, T) -> (T, T)) -> [T; 4] {
    let (low_sum, low_difference) = butterfly(values[0], values[1]);
    let (high_sum, high_difference) = butterfly(values[2], values[3]);
    let (output_0, output_2) = butterfly(low_sum, high_sum);
    let (output_1, output_3) = butterfly(low_difference, high_difference);
    [output_0, output_1, output_2, output_3]
}

#[inline(always)]
fn transform_4_i16<S: Simd>(simd: S, vectors: [S::Int; 4]) -> [S::Int; 4] {
    transform_4(
        vectors,
        #[inline(always)]
        |a, b| (simd.add_i16(a, b), simd.sub_i16(a, b)),
    )
}

/// Applies the unnormalized transform to one strip of activations.
#[inline(always)]
pub fn transform_activations<S: Simd>(simd: S, strip: &ActivationStrip) -> ActivationStrip {
    let mut vectors: [S::F32; 4] = must_cast(*strip);
    for distance in [1, 4, 8] {
        let mut signs = [1.0f32; LANES];
        for (lane, sign) in signs.iter_mut().enumerate() {
            *sign = if lane & distance == 0 { 1.0 } else { -1.0 };
        }
        let signs = simd.load(&signs);
        vectors = unroll_array!(4, |i| simd.mul_add(vectors[i], signs, simd.swap_lanes(vectors[i], distance)));
    }
    must_cast(transform_4(
        vectors,
        #[inline(always)]
        |a, b| (simd.add(a, b), simd.sub(a, b)),
    ))
}

/// Returns the factor that [`transform_weights`] applies to the integers of `L`: the largest int8 value for which a sum
/// of [`TRANSFORM_SIZE`] of them fits an i16.
pub const fn get_weight_gain<L: IntegerLayout>() -> i8 {
    let gain = i16::MAX as usize / (TRANSFORM_SIZE * L::MAX_ABS as usize);
    if gain > 127 { 127 } else { gain as i8 }
}

/// Copies the integer that adding [`ROUNDING_MAGIC`] left in each lane of `rounded` to both i16 halves of that lane.
#[inline(always)]
pub fn duplicate_low_i16<S: Simd>(simd: S, rounded: S::F32) -> S::Int {
    simd.select(0xFFFF, must_cast(rounded), simd.shift_left(must_cast(rounded), 16))
}

/// Transforms one strip of weights into `output`, and updates the running per-i16 `absmax` of the results.
///
/// Multiplying a block scale by `scale_to_q15` must give a Q15 value below 1.
#[inline(always)]
pub fn transform_weights<S: Simd, L: IntegerLayout>(
    simd: S,
    strip: Strip,
    prefetch_distance: usize,
    scale_to_q15: S::F32,
    output: &mut TransformedStrip,
    absmax: &mut S::Int,
) {
    let gain = const { get_weight_gain::<L>() };
    let zero_point_sum = simd.splat_int(must_cast([8 * i16::from(L::MAX_ABS) * i16::from(gain); 2]));

    // First transform within each group of 16 columns, which shares a scale, in exact integer arithmetic.
    // groups: [group, sum or difference of adjacent columns, quad]
    let mut groups = [[[zero_point_sum; 4]; 2]; 4];
    L::unpack_integers(
        simd,
        strip,
        L::MAX_ABS,
        #[inline(always)]
        |group, Scaling { scale, offset }, quads| {
            prefetch_strip::<S, L, 4>(simd, strip, prefetch_distance, group);
            let q15_scale = duplicate_low_i16(simd, simd.mul_add(scale, scale_to_q15, simd.splat(ROUNDING_MAGIC)));
            let mut sums = transform_4_i16(simd, unroll_array!(4, |i| simd.dot_u8_pairs(quads[i], [gain, gain])));
            sums[0] = simd.sub_i16(sums[0], zero_point_sum);
            let differences = transform_4_i16(simd, unroll_array!(4, |i| simd.dot_u8_pairs(quads[i], [gain, -gain])));
            groups[group][0] = unroll_array!(4, |i| simd.mul_q15(sums[i], q15_scale));
            groups[group][1] = unroll_array!(4, |i| simd.mul_q15(differences[i], q15_scale));

            if let Some(offset) = offset {
                // A constant offset cancels in every output except the sum of all eight columns.
                let offset_to_i16 = simd.mul(scale_to_q15, simd.splat(8.0 * f32::from(gain) / Q15_ONE));
                let offset_sum = simd.mul_add(offset, offset_to_i16, simd.splat(ROUNDING_MAGIC));
                groups[group][0][0] = simd.add_i16(groups[group][0][0], duplicate_low_i16(simd, offset_sum));
            }
        },
    );

    // Then transform across the four groups.
    unroll!(8, |index| {
        let quad = index / 2;
        let half = index % 2;
        let transformed = transform_4_i16(simd, unroll_array!(4, |group| groups[group][half][quad]));
        unroll!(4, |group| {
            *absmax = simd.max_abs_i16(*absmax, transformed[group]);
            output[4 * group + quad][half] = must_cast(transformed[group]);
        });
    });
}
