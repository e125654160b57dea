//! Vector math (reductions, activations, norms), written once on top of the [`Simd`] primitives.

use std::f32::consts::{FRAC_2_SQRT_PI, FRAC_PI_2, LOG2_E, SQRT_2};

use bytemuck::must_cast;

use super::{LANES, Simd, unroll};

/// Adding this to a float of magnitude below 2^22 leaves the nearest integer in the low mantissa bits of the sum.
pub const ROUNDING_MAGIC: f32 = 1.5 * (1 << 23) as f32;

/// [`ROUNDING_MAGIC`] plus the f32 exponent bias. Shifting the rounded sum left by 23 bits gives a power of two.
const EXPONENT_MAGIC: f32 = ROUNDING_MAGIC + 127.0;

/// Returns lane 0.
#[inline(always)]
pub fn get_first_lane<S: Simd>(_: S, a: S::F32) -> f32 {
    must_cast::<_, [f32; LANES]>(a)[0]
}

/// Returns the horizontal sum, broadcast to every lane.
#[inline(always)]
pub fn reduce_sum<S: Simd>(simd: S, mut a: S::F32) -> S::F32 {
    for distance in [8, 4, 2, 1] {
        a = simd.add(a, simd.swap_lanes(a, distance));
    }
    a
}

/// Returns the horizontal sum as a scalar.
#[inline(always)]
pub fn sum_lanes<S: Simd>(simd: S, a: S::F32) -> f32 {
    get_first_lane(simd, reduce_sum(simd, a))
}

/// Returns the horizontal maximum, broadcast to every lane.
#[inline(always)]
pub fn reduce_max<S: Simd>(simd: S, mut a: S::F32) -> S::F32 {
    for distance in [8, 4, 2, 1] {
        a = simd.max(a, simd.swap_lanes(a, distance));
    }
    a
}

/// Computes `max(absmax, |a|)` for non-negative `absmax`. The comparison is on the integer bit patterns, where NaN is
/// the largest value, so a NaN in either operand propagates.
#[inline(always)]
pub fn max_abs<S: Simd>(simd: S, absmax: S::F32, a: S::F32) -> S::F32 {
    must_cast(simd.max_int(must_cast(absmax), simd.and(must_cast(a), simd.splat_int(i32::MAX))))
}

/// Returns the horizontal maximum of the non-negative `magnitudes`, broadcast to every lane. NaN propagates.
#[inline(always)]
pub fn reduce_max_abs<S: Simd>(simd: S, mut magnitudes: S::F32) -> S::F32 {
    for distance in [8, 4, 2, 1] {
        magnitudes = must_cast(simd.max_int(must_cast(magnitudes), must_cast(simd.swap_lanes(magnitudes, distance))));
    }
    magnitudes
}

/// Computes `e^x` to within 2 ULP. The result is exactly 1 at 0, exactly 0 for `x <= -88`, and never infinite.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    // Cody-Waite range reduction, x = n ln 2 + r. `LN_2_HIGH` has so few bits that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let x = simd.min(simd.splat(88.0), simd.max(simd.splat(-88.0), x));
    let exponent = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(EXPONENT_MAGIC));
    let n = simd.sub(exponent, simd.splat(EXPONENT_MAGIC));
    let r = simd.mul_add(n, simd.splat(-LN_2_LOW), simd.mul_add(n, simd.splat(-LN_2_HIGH), x));

    let mut polynomial = simd.splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        polynomial = simd.mul_add(polynomial, r, simd.splat(1.0 / factorial));
    }
    simd.mul(polynomial, must_cast(simd.shift_left(must_cast(exponent), 23)))
}

/// Computes `e^x` for `x <= 0` with a cubic polynomial, to a relative error of 8e-5. It is exactly 0 for `x <= -88`.
#[inline(always)]
pub fn exp_approx<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    let x = simd.max(simd.splat(-88.0), x);
    let log2_e = simd.splat(LOG2_E);
    let magic = simd.splat(EXPONENT_MAGIC);
    let exponent = simd.mul_add(x, log2_e, magic);
    let fraction = simd.mul_add(x, log2_e, simd.sub(magic, exponent));

    let mut polynomial = simd.splat(0.055_171_67);
    for coefficient in [0.242_611_12, 0.693_261, 0.999_928_1] {
        polynomial = simd.mul_add(polynomial, fraction, simd.splat(coefficient));
    }
    simd.mul(polynomial, must_cast(simd.shift_left(must_cast(exponent), 23)))
}

/// Computes `factor * sigmoid(x)`.
#[inline(always)]
pub fn mul_sigmoid<S: Simd>(simd: S, factor: S::F32, x: S::F32) -> S::F32 {
    simd.div(factor, simd.add(simd.splat(1.0), exp(simd, simd.sub(simd.splat(0.0), x))))
}

/// Computes `x * sigmoid(x)`.
#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    mul_sigmoid(simd, x, x)
}

/// Computes the tanh approximation of GELU, using `(1 + tanh(y)) / 2 = sigmoid(2 y)`.
#[inline(always)]
pub fn tanh_gelu<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    const SLOPE: f32 = FRAC_2_SQRT_PI * SQRT_2;
    let argument = simd.mul(x, simd.mul_add(simd.mul(x, x), simd.splat(0.044_715 * SLOPE), simd.splat(SLOPE)));
    // The clamp avoids subnormal results, which are slow.
    mul_sigmoid(simd, x, simd.max(simd.splat(-60.0), argument))
}

/// Returns `(sin(pi x), cos(pi x))` to within 1e-6, for `|x| < 2^23`.
#[inline(always)]
pub fn sin_cos_pi<S: Simd>(simd: S, x: S::F32) -> (S::F32, S::F32) {
    let periods = simd.sub(simd.mul_add(x, simd.splat(0.5), simd.splat(ROUNDING_MAGIC)), simd.splat(ROUNDING_MAGIC));
    let half_angle = simd.mul(simd.mul_add(periods, simd.splat(-2.0), x), simd.splat(FRAC_PI_2));

    // Evaluate the Taylor series of the half angle by Horner's method, then apply the double-angle identities.
    let square = simd.mul(half_angle, half_angle);
    let one = simd.splat(1.0);
    let mut sin = one;
    let mut cos = one;
    for n in [12.0, 10.0, 8.0, 6.0, 4.0, 2.0] {
        sin = simd.mul_add(simd.mul(square, simd.splat(-1.0 / (n * (n + 1.0)))), sin, one);
        cos = simd.mul_add(simd.mul(square, simd.splat(-1.0 / (n * (n - 1.0)))), cos, one);
    }
    sin = simd.mul(sin, half_angle);
    (simd.mul(simd.add(sin, sin), cos), simd.mul(simd.add(cos, sin), simd.sub(cos, sin)))
}

/// Computes `max(x, 0)^2`.
#[inline(always)]
pub fn squared_relu<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    let positive = simd.max(simd.splat(0.0), x);
    simd.mul(positive, positive)
}

/// Computes GELU as `x` times the normal CDF, which is approximated to within 1e-7 (Abramowitz and Stegun, 26.2.17).
#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    let one = simd.splat(1.0);
    let magnitude = max_abs(simd, simd.splat(0.0), x);
    let t = simd.div(one, simd.mul_add(magnitude, simd.splat(0.231_641_9), one));
    let mut polynomial = simd.splat(0.0);
    for coefficient in [1.330_274_429, -1.821_255_978, 1.781_477_937, -0.356_563_782, 0.319_381_530] {
        polynomial = simd.mul_add(polynomial, t, simd.splat((coefficient / std::f64::consts::TAU.sqrt()) as f32));
    }

    // The clamp avoids subnormal results, which are slow.
    let density = exp(simd, simd.max(simd.splat(-40.0), simd.mul(simd.mul(x, x), simd.splat(-0.5))));
    simd.sub(simd.max(simd.splat(0.0), x), simd.mul(simd.mul(polynomial, t), simd.mul(density, magnitude)))
}

/// Transposes a 16 x 16 matrix.
#[inline(always)]
pub fn transpose<S: Simd>(simd: S, mut rows: [S::F32; LANES]) -> [S::F32; LANES] {
    unroll!(4, |step| {
        let distance = 1 << step;
        let mut upper_mask = [0i32; LANES];
        for (lane, mask) in upper_mask.iter_mut().enumerate() {
            *mask = if lane & distance == 0 { 0 } else { -1 };
        }
        unroll!(8, |pair| {
            // Swap the upper lanes of row `low` with the lower lanes of row `low + distance`.
            let low = pair / distance * 2 * distance + pair % distance;
            let a: S::Int = must_cast(rows[low]);
            let b: S::Int = must_cast(simd.swap_lanes(rows[low + distance], distance));
            let difference = simd.and(simd.xor(a, b), simd.load_int(&upper_mask));
            rows[low] = must_cast(simd.xor(a, difference));
            rows[low + distance] = simd.swap_lanes(must_cast(simd.xor(b, difference)), distance);
        });
    });
    rows
}

/// Returns the mean of `value - center`, or of its square if `IS_SQUARED`.
#[inline(always)]
fn compute_moment<S: Simd, const IS_SQUARED: bool>(simd: S, values: &[f32], center: f32) -> f32 {
    let (chunks, remainder) = values.as_chunks::<{ 4 * LANES }>();
    let mut sums = [simd.splat(0.0); 4];
    for chunk in chunks {
        for (sum, value) in sums.iter_mut().zip(chunk.as_chunks::<LANES>().0) {
            let value = simd.sub(simd.load(value), simd.splat(center));
            *sum = if IS_SQUARED { simd.mul_add(value, value, *sum) } else { simd.add(value, *sum) };
        }
    }

    let mut total = sum_lanes(simd, simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3])));
    for value in remainder {
        total += (value - center) * if IS_SQUARED { value - center } else { 1.0 };
    }
    total / values.len() as f32
}

/// Returns `mean(values^2)`.
#[inline(always)]
pub fn compute_mean_square<S: Simd>(simd: S, values: &[f32]) -> f32 {
    compute_moment::<S, true>(simd, values, 0.0)
}

/// Returns `1 / sqrt(mean(values^2) + epsilon)`.
#[inline(always)]
fn compute_inverse_rms<S: Simd>(simd: S, values: &[f32], epsilon: f32) -> f32 {
    (compute_mean_square(simd, values) + epsilon).sqrt().recip()
}

/// RMSNorm: sets `output` to `values / sqrt(mean(values^2) + epsilon) * weight`.
#[inline(always)]
pub fn apply_rms_norm<S: Simd>(simd: S, values: &[f32], weight: &[f32], epsilon: f32, output: &mut [f32]) {
    let inverse_rms = compute_inverse_rms(simd, values, epsilon);
    for ((output, value), weight) in output.iter_mut().zip(values).zip(weight) {
        *output = value * inverse_rms * weight;
    }
}

/// Computes `residual += scale * rms_norm(values)`.
#[inline(always)]
pub fn add_rms_norm<S: Simd>(simd: S, values: &[f32], weight: &[f32], epsilon: f32, scale: f32, residual: &mut [f32]) {
    let inverse_rms = compute_inverse_rms(simd, values, epsilon);
    for ((residual, value), weight) in residual.iter_mut().zip(values).zip(weight) {
        *residual += value * inverse_rms * weight * scale;
    }
}

/// LayerNorm in place: sets `values` to `(values - mean) / sqrt(variance + epsilon) * weight + bias`.
#[inline(always)]
pub fn apply_layer_norm<S: Simd>(simd: S, values: &mut [f32], weight: &[f32], bias: &[f32], epsilon: f32) {
    let mean = compute_moment::<S, false>(simd, values, 0.0);
    let inverse_std = (compute_moment::<S, true>(simd, values, mean) + epsilon).sqrt().recip();
    for ((value, weight), bias) in values.iter_mut().zip(weight).zip(bias) {
        *value = (*value - mean) * inverse_std * weight + bias;
    }
}
