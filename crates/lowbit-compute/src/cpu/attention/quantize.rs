//! Quantizes attention operands to integers, with scales chosen so that no i32 accumulator can overflow.
//!
//! An int16 query, key or value is scaled to an L2 norm of 2^15, so the dot product of two is at most 2^30. A query's
//! softmax numerators over a KV split are scaled to an L1 norm of 2^15, which gives the same bound. The precision is
//! about that of F16.
//!
//! In an int8 cache, keys and values are scaled to an absmax of 127 instead.

use bytemuck::{cast_slice_mut, must_cast};

use crate::cpu::linear::hadamard;
use crate::cpu::simd::math::{self, ROUNDING_MAGIC};
use crate::cpu::simd::{F32x16, LANES, Simd};

/// Target norm of int16 values. It is slightly below 2^15 to leave headroom for rounding.
const I16_TARGET_NORM: f32 = 32700.0;
/// Target absmax of int8 values.
const I8_TARGET_ABSMAX: f32 = 127.0;
/// Initial value of norm accumulators, which keeps a scale and its reciprocal normal floats.
pub const MIN_NORM: f32 = 1e-30;

/// Quantizes `head` in place, leaving each integer in the low 16 bits of its lane, and returns the scale.
#[inline(always)]
pub fn quantize_to_i16<S: Simd>(simd: S, head: &mut [F32x16]) -> f32 {
    let mut squares = simd.splat(MIN_NORM);
    for values in &*head {
        squares = simd.mul_add(simd.load(values), simd.load(values), squares);
    }
    quantize_in_place(simd, head, math::sum_lanes(simd, squares).sqrt(), I16_TARGET_NORM)
}

/// Quantizes `head` in place, leaving each integer in the low 8 bits of its lane, and returns the scale.
#[inline(always)]
pub fn quantize_to_i8<S: Simd>(simd: S, head: &mut [F32x16]) -> f32 {
    let mut absmax = simd.splat(MIN_NORM);
    for values in &*head {
        absmax = math::max_abs(simd, absmax, simd.load(values));
    }
    quantize_in_place(simd, head, math::get_first_lane(simd, math::reduce_max_abs(simd, absmax)), I8_TARGET_ABSMAX)
}

/// Applies an orthonormal Hadamard rotation to each whole group of 64 channels, which spreads outlier channels. The dot
/// product of a rotated key with a rotated query is unchanged.
#[inline(always)]
pub fn apply_hadamard_rotation<S: Simd>(simd: S, head: &mut [F32x16]) {
    let normalization = simd.splat((hadamard::TRANSFORM_SIZE as f32).sqrt().recip());
    for strip in head.as_chunks_mut().0 {
        *strip = hadamard::transform_activations(simd, strip);
        for vector in strip {
            *vector = must_cast(simd.mul(simd.load(vector), normalization));
        }
    }
}

/// Quantizes `vectors`, whose L1 norm is `l1_norm`, packs them as [`pack_i16`] does, and returns the scale.
#[inline(always)]
pub fn quantize_and_pack_i16<S: Simd>(simd: S, vectors: &mut [F32x16], l1_norm: f32) -> f32 {
    for index in 0..vectors.len() {
        let rounded = scale_and_round(simd, &vectors[index], I16_TARGET_NORM / l1_norm);
        cast_slice_mut::<_, [u16; LANES]>(vectors)[index] = simd.truncate_to_u16(rounded);
    }
    l1_norm * (1.0 / I16_TARGET_NORM)
}

#[inline(always)]
fn quantize_in_place<S: Simd>(simd: S, vectors: &mut [F32x16], norm: f32, target_norm: f32) -> f32 {
    for vector in vectors {
        *vector = must_cast(scale_and_round(simd, vector, target_norm / norm));
    }
    norm * (1.0 / target_norm)
}

/// Returns `round(vector * inverse_scale)` in the low bits of each lane.
#[inline(always)]
fn scale_and_round<S: Simd>(simd: S, vector: &F32x16, inverse_scale: f32) -> S::Int {
    must_cast(simd.mul_add(simd.load(vector), simd.splat(inverse_scale), simd.splat(ROUNDING_MAGIC)))
}

/// Packs the low 16 bits of every lane into the first half of `vectors`.
#[inline(always)]
pub fn pack_i16<S: Simd>(simd: S, vectors: &mut [F32x16]) {
    for index in 0..vectors.len() {
        cast_slice_mut::<_, [u16; LANES]>(vectors)[index] = simd.truncate_to_u16(simd.load_int(&vectors[index]));
    }
}

/// Converts i32 `sums` to f32 in place, multiplying by `scale` and element-wise by `lane_scales`.
#[inline(always)]
pub fn dequantize_sums<S: Simd>(simd: S, sums: &mut [F32x16], scale: f32, lane_scales: Option<&[F32x16]>) {
    for (index, sums) in sums.iter_mut().enumerate() {
        let mut values = simd.mul(simd.int_to_f32(simd.load_int(sums)), simd.splat(scale));
        if let Some(lane_scales) = lane_scales {
            values = simd.mul(values, simd.load(&lane_scales[index]));
        }
        *sums = must_cast(values);
    }
}
