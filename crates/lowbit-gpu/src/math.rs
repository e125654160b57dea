//! Device functions shared by the kernels: number conversions, block reductions and scalar math.
//!
//! Conversions use integer arithmetic, which every GPU supports. None passes through a subnormal f32, because some GPUs
//! flush those to zero.

use cubecl::prelude::*;
use lowbit_compute::Activation;

pub type F32x2 = Vector<f32, Const<2>>;
pub type F32x4 = Vector<f32, Const<4>>;
pub type U32x2 = Vector<u32, Const<2>>;
/// A 16-byte vector: the unit of `cp.async`, `ldmatrix` and shared-memory addressing in the tensor-core kernels.
pub type U32x4 = Vector<u32, Const<4>>;

/// Partial sums in the first stage of [`block_reduce_sum`].
const PARTIAL_SUM_COUNT: usize = 16;
/// The first omitted term of [`softplus`] is below 2e-8 of the sum.
const SOFTPLUS_TERM_COUNT: usize = 7;

#[cube]
pub fn bits_to_f32(bits: u32) -> f32 {
    f32::reinterpret(bits)
}

/// Converts the F16 in the low 16 bits of `word`.
#[cube]
pub fn f16_to_f32(word: u32) -> f32 {
    let magnitude = word & 0x7FFF;
    let normal = (magnitude << 13) + select(magnitude >= 0x7C00, 0x7000_0000u32, 0x3800_0000u32);
    let subnormal = u32::reinterpret(f32::cast_from(magnitude) * (1.0f32 / 16_777_216.0f32));
    bits_to_f32(select(magnitude < 0x400, subnormal, normal) | (word & 0x8000) << 16)
}

/// Rounds `value` to the nearest F16, with ties to even. Overflow and NaN become infinity.
#[cube]
pub fn f32_to_f16(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let magnitude = min(bits & 0x7FFF_FFFF, 0x4780_0000u32);
    let normal = (magnitude + 0xFFF + (magnitude >> 13 & 1) - 0x3800_0000) >> 13;
    // The ULP of 0.5 in f32 equals the ULP of a subnormal F16, so the addition does the rounding.
    let subnormal = u32::reinterpret(bits_to_f32(magnitude) + 0.5f32) - 0x3F00_0000;
    select(magnitude < 0x3880_0000, subnormal, normal) | bits >> 16 & 0x8000
}

/// Converts the E4M3 in the low byte of `word`, which must be neither negative nor NaN.
#[cube]
pub fn e4m3_to_f32(word: u32) -> f32 {
    let byte = word & 0x7F;
    select(byte < 8, f32::cast_from(byte) * (1.0f32 / 512.0f32), bits_to_f32((byte << 20) + 0x3C00_0000))
}

/// Converts the signed integer in the low byte of `word`.
#[cube]
pub fn i8_to_f32(word: u32) -> f32 {
    subtract_zero_point(word & 0xFF ^ 0x80, 128u32)
}

#[cube]
pub fn subtract_zero_point(code: u32, #[comptime] zero_point: u32) -> f32 {
    f32::cast_from(i32::cast_from(code) - comptime!(zero_point as i32))
}

/// Sums `value` over the threads of a block. `block_dim` must be a multiple of [`PARTIAL_SUM_COUNT`]. The order of
/// summation is fixed, so every thread gets a bit-identical result.
#[cube]
pub fn block_reduce_sum<N: Numeric>(value: N, #[comptime] block_dim: usize) -> N {
    let mut shared = Shared::<[N]>::new_slice(block_dim + PARTIAL_SUM_COUNT);
    let thread = UNIT_POS_X as usize;
    shared[thread] = value;
    sync_cube();

    if thread < PARTIAL_SUM_COUNT {
        let mut partial_sum = shared[thread];
        #[unroll]
        for index in 1..block_dim / PARTIAL_SUM_COUNT {
            partial_sum += shared[index * PARTIAL_SUM_COUNT + thread];
        }
        shared[block_dim + thread] = partial_sum;
    }
    sync_cube();

    let mut sum = shared[block_dim];
    #[unroll]
    for index in 1..PARTIAL_SUM_COUNT {
        sum += shared[block_dim + index];
    }
    sum
}

#[cube]
pub fn create_zeroed_array(#[comptime] len: usize) -> Array<f32> {
    let mut array = Array::<f32>::new(len);
    #[unroll]
    for index in 0..len {
        array[index] = 0.0;
    }
    array
}

/// Returns `1 / sqrt(mean_square)`. An infinite `mean_square` gives infinity, because zero would hide the overflow.
#[cube]
pub fn compute_inverse_rms(mean_square: f32) -> f32 {
    select(mean_square > f32::MAX, mean_square, 1.0f32 / mean_square.sqrt())
}

/// Returns `2^exponent` for `exponent <= 0`. The result is exactly 1 at zero.
#[cube]
pub fn exp2(exponent: f32) -> f32 {
    select(exponent == 0.0f32, 1.0f32, (exponent * std::f32::consts::LN_2).exp())
}

#[cube]
pub fn sigmoid(x: f32) -> f32 {
    // The clamp keeps the divisor in the range where division is accurate on every GPU.
    1.0f32 / (1.0f32 + select(x < -80.0f32, 80.0f32, -x).exp())
}

/// Returns `ln(1 + exp(x))`. A GPU's logarithm has a large relative error near 1, so this sums the series of
/// `ln(1 + y) = 2 atanh(y / (2 + y))`, whose terms shrink by a factor of at least 9.
#[cube]
pub fn softplus(x: f32) -> f32 {
    let exponential = (-x.abs()).exp();
    let ratio = exponential / (2.0f32 + exponential);
    let mut series = 0f32;
    #[unroll]
    for term in 0..SOFTPLUS_TERM_COUNT {
        series = fma(series, ratio * ratio, comptime!(2.0f32 / (2 * (SOFTPLUS_TERM_COUNT - term) - 1) as f32));
    }
    fma(series, ratio, max(x, 0f32))
}

#[cube]
pub fn apply_activation(x: f32, #[comptime] activation: Activation) -> f32 {
    match comptime!(activation) {
        Activation::Relu => select(x < 0.0f32, 0.0f32, x),
        Activation::SquaredRelu => {
            let rectified = select(x < 0.0f32, 0.0f32, x);
            rectified * rectified
        }
        Activation::Sigmoid => sigmoid(x),
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => 0.5f32 * x * (1.0f32 + Erf::erf(x * std::f32::consts::FRAC_1_SQRT_2)),
        Activation::GeluTanh => {
            let slope = comptime!(std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2);
            x * sigmoid(x * fma(x * x, 0.044_715f32, 1.0f32) * slope)
        }
    }
}

/// Returns `x` unchanged if `activation` is `None`.
#[cube]
pub fn apply_optional_activation(x: f32, #[comptime] activation: Option<Activation>) -> f32 {
    if comptime!(activation.is_some()) { apply_activation(x, comptime!(activation.unwrap())) } else { x }
}

/// Returns an unsigned integer that has the same ordering as `value`. Positive and negative zero get the same key.
#[cube]
pub fn to_sort_key(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(bits > 0x8000_0000u32, !bits, bits | 0x8000_0000u32)
}
