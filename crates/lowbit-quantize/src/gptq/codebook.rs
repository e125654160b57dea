//! Each format's candidate scales, quantization levels and scale layout, as the scale search needs them.
//!
//! A dequantized weight is `level * (scale * super_scale)`. The search chooses the block's `scale`. The `super_scale`
//! is fixed beforehand, and is either the tensor scale or the scale of a super-block.

use fearless_simd::{f32x16, prelude::*};
use half::f16;
use lowbit_formats::format::grid::{BlockQuantSpec, BlockQuantType};
use lowbit_formats::format::{self, Codebook as _, compute_absmax, e4m3, nf3, nvfp4};

const F32_MANTISSA_BITS: u32 = 23;
const F32_EXPONENT_MASK: u32 = 0x7F80_0000;
const F16_MANTISSA_BITS: u32 = 10;
const E4M3_MANTISSA_BITS: u32 = 3;
const E4M3_MIN_NORMAL: f32 = 1.0 / 64.0;
/// The int8 block scale of the largest weight in a super-block. The range up to 127 is headroom for the scale search
/// and for error feedback.
const NOMINAL_INT8_SCALE: f32 = 96.0;

/// A quantization format. Each SIMD lane holds a value from a different row.
pub trait Codebook {
    /// Weights that share a block scale.
    const BLOCK_SIZE: usize;
    /// Scales that are evaluated for each block. It must be a multiple of 4.
    const CANDIDATE_COUNT: usize = 16;
    /// Columns that share a super-scale. By default the whole row does.
    const SUPER_BLOCK_SIZE: usize = usize::MAX;

    /// Returns the super-scale for one row's super-block.
    fn compute_super_scale(_weights: &[f32], tensor_scale: f32) -> f32 {
        tensor_scale
    }

    /// Returns candidate scale number `index`. `signed_absmax` is the block's weight of largest magnitude, divided by
    /// the super-scale.
    fn compute_candidate_scale<S: Simd>(signed_absmax: f32x16<S>, index: usize) -> f32x16<S>;

    /// Rounds each value to the nearest quantization level.
    fn round_to_level<S: Simd>(values: f32x16<S>) -> f32x16<S>;

    /// Returns the stored code of `level`.
    fn encode_level(level: f32) -> u8;

    /// Writes the scale of block `block_index` into the scale bytes of its row.
    fn store_scale(scale: f32, super_scale: f32, block_index: usize, row_scales: &mut [u8]);
}

/// Rounds `magnitudes` to a float type with `mantissa_bits`, clamping them between its smallest subnormal and `max`.
#[inline(always)]
fn round_to_float_type<S: Simd>(magnitudes: f32x16<S>, mantissa_bits: u32, min_normal: f32, max: f32) -> f32x16<S> {
    let clamped = magnitudes.max(min_normal / (1 << mantissa_bits) as f32).min(max);
    // Adding and subtracting this power of two rounds away the mantissa bits that the type lacks.
    let exponent = clamped.max(min_normal).to_bits() & F32_EXPONENT_MASK;
    let rounding_bias = f32x16::from_bits(exponent + ((F32_MANTISSA_BITS - mantissa_bits) << F32_MANTISSA_BITS));
    (clamped + rounding_bias) - rounding_bias
}

/// Returns candidate `index` of the consecutive E4M3 scales around the one that maps `signed_absmax` to the top level.
#[inline(always)]
fn compute_e4m3_scale<S: Simd, L: format::Codebook>(signed_absmax: f32x16<S>, index: usize) -> f32x16<S> {
    const ULP_SHIFT: u32 = F32_MANTISSA_BITS - E4M3_MANTISSA_BITS;
    let exact_scale = signed_absmax.abs() * L::MAX_LEVEL.recip();
    let absmax_scale = round_to_float_type(exact_scale, E4M3_MANTISSA_BITS, E4M3_MIN_NORMAL, e4m3::MAX);
    let bits = absmax_scale.to_bits() + ((index as u32) << ULP_SHIFT) - ((L::CANDIDATES_BELOW as u32) << ULP_SHIFT);
    round_to_float_type(f32x16::from_bits(bits), E4M3_MANTISSA_BITS, E4M3_MIN_NORMAL, e4m3::MAX)
}

/// Returns the F16 scale that maps `signed_absmax` to `level`.
#[inline(always)]
fn compute_f16_scale<S: Simd>(signed_absmax: f32x16<S>, level: f32) -> f32x16<S> {
    let scale = signed_absmax * level.recip();
    round_to_float_type(scale.abs(), F16_MANTISSA_BITS, f16::MIN_POSITIVE.to_f32_const(), f16::MAX.to_f32_const())
        .copysign(scale)
}

/// Returns the int8 scale that maps `signed_absmax` to `level`.
#[inline(always)]
fn compute_int8_scale<S: Simd>(signed_absmax: f32x16<S>, level: f32) -> f32x16<S> {
    let scale = signed_absmax * level.recip();
    round_to_integer(scale.abs(), 1.0, 127.0).copysign(scale)
}

#[inline(always)]
fn round_to_integer<S: Simd>(values: f32x16<S>, min: f32, max: f32) -> f32x16<S> {
    values.max(min).min(max).round_ties_even()
}

/// Returns the F16 super-scale with which a block scale of [`NOMINAL_INT8_SCALE`] maps the absmax to `max_level`.
fn compute_f16_super_scale(weights: &[f32], max_level: f32) -> f32 {
    f16::from_f32(compute_absmax(weights) / (max_level * NOMINAL_INT8_SCALE)).max(f16::MIN_POSITIVE_SUBNORMAL).to_f32()
}

fn store_f16(value: f32, bytes: &mut [u8]) {
    bytes[..size_of::<f16>()].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

/// Writes into the layout in which each super-block has an F16 super-scale followed by an int8 scale per block.
fn store_super_block_scale<C: Codebook>(scale: f32, super_scale: f32, block_index: usize, row_scales: &mut [u8]) {
    let block_count = C::SUPER_BLOCK_SIZE / C::BLOCK_SIZE;
    let super_block = &mut row_scales[block_index / block_count * (size_of::<f16>() + block_count)..];
    store_f16(super_scale, super_block);
    super_block[size_of::<f16>() + block_index % block_count] = (scale as i8).cast_unsigned();
}

/// E2M1 levels, with an E4M3 scale per block and an F32 scale per tensor.
pub struct Nvfp4;

impl Codebook for Nvfp4 {
    const BLOCK_SIZE: usize = nvfp4::BLOCK.weight_count;

    #[inline(always)]
    fn compute_candidate_scale<S: Simd>(signed_absmax: f32x16<S>, index: usize) -> f32x16<S> {
        compute_e4m3_scale::<S, nvfp4::E2m1>(signed_absmax, index)
    }

    #[inline(always)]
    fn round_to_level<S: Simd>(values: f32x16<S>) -> f32x16<S> {
        nvfp4::E2m1::round_to_nearest(values.abs()).copysign(values)
    }

    #[inline(always)]
    fn encode_level(level: f32) -> u8 {
        let magnitude: u8 = nvfp4::LEVELS[..7].iter().map(|&lower| u8::from(level.abs() > lower)).sum();
        magnitude | u8::from(level < 0.0) << 3
    }

    fn store_scale(scale: f32, _super_scale: f32, block_index: usize, row_scales: &mut [u8]) {
        row_scales[block_index] = e4m3::encode(scale);
    }
}

/// Eight normal-float levels, with an E4M3 scale per block.
pub struct Nf3;

impl Codebook for Nf3 {
    const BLOCK_SIZE: usize = nf3::BLOCK.weight_count;

    #[inline(always)]
    fn compute_candidate_scale<S: Simd>(signed_absmax: f32x16<S>, index: usize) -> f32x16<S> {
        compute_e4m3_scale::<S, nf3::Nf3>(signed_absmax, index)
    }

    #[inline(always)]
    fn round_to_level<S: Simd>(values: f32x16<S>) -> f32x16<S> {
        nf3::Nf3::round_to_nearest(values.abs()).copysign(values)
    }

    #[inline(always)]
    fn encode_level(level: f32) -> u8 {
        nf3::find_nearest_code(level)
    }

    fn store_scale(scale: f32, _super_scale: f32, block_index: usize, row_scales: &mut [u8]) {
        row_scales[block_index] = e4m3::encode(scale);
    }
}

/// Sixteen non-uniform levels from -127 to 113, with an int8 scale per block and an F16 scale per super-block.
pub struct Iq4Xs;

impl Iq4Xs {
    const LEVELS: [f32; 16] = {
        const SPEC: BlockQuantSpec = BlockQuantType::Iq4Xs.spec();
        let mut levels = [0.0; 16];
        let mut code = 0;
        while code < levels.len() {
            levels[code] = SPEC.get_level(code) as f32;
            code += 1;
        }
        levels
    };
}

impl Codebook for Iq4Xs {
    const BLOCK_SIZE: usize = 32;
    const SUPER_BLOCK_SIZE: usize = 256;

    fn compute_super_scale(weights: &[f32], _tensor_scale: f32) -> f32 {
        compute_f16_super_scale(weights, 127.0)
    }

    /// The levels are asymmetric, so candidates map the absmax to both ends of their range.
    #[inline(always)]
    fn compute_candidate_scale<S: Simd>(signed_absmax: f32x16<S>, index: usize) -> f32x16<S> {
        const ABSMAX_LEVELS: [f32; 16] = [
            -104.0, -110.0, -115.0, -119.0, -123.0, -127.0, -131.0, -135.0, -140.0, -146.0, //
            103.0, 108.0, 113.0, 117.0, 122.0, 128.0,
        ];
        compute_int8_scale(signed_absmax, ABSMAX_LEVELS[index])
    }

    #[inline(always)]
    fn round_to_level<S: Simd>(values: f32x16<S>) -> f32x16<S> {
        let mut nearest = f32x16::splat(values.simd, Self::LEVELS[0]);
        for &[lower, upper] in Self::LEVELS.array_windows() {
            nearest = values.simd_gt(lower.midpoint(upper)).select(f32x16::splat(values.simd, upper), nearest);
        }
        nearest
    }

    #[inline(always)]
    fn encode_level(level: f32) -> u8 {
        Self::LEVELS.iter().map(|&lower| u8::from(level > lower)).sum()
    }

    fn store_scale(scale: f32, super_scale: f32, block_index: usize, row_scales: &mut [u8]) {
        store_super_block_scale::<Self>(scale, super_scale, block_index, row_scales);
    }
}

/// Levels from -16 to 15, with an F16 scale per block. Its sign maps the absmax to the wider, negative side.
pub struct Q5_0;

impl Codebook for Q5_0 {
    const BLOCK_SIZE: usize = 32;

    #[inline(always)]
    fn compute_candidate_scale<S: Simd>(signed_absmax: f32x16<S>, index: usize) -> f32x16<S> {
        compute_f16_scale(signed_absmax, -14.3 - 0.2 * index as f32)
    }

    #[inline(always)]
    fn round_to_level<S: Simd>(values: f32x16<S>) -> f32x16<S> {
        round_to_integer(values, -16.0, 15.0)
    }

    #[inline(always)]
    fn encode_level(level: f32) -> u8 {
        (level + 16.0) as u8
    }

    fn store_scale(scale: f32, _super_scale: f32, block_index: usize, row_scales: &mut [u8]) {
        store_f16(scale, &mut row_scales[size_of::<f16>() * block_index..]);
    }
}

/// Levels from -32 to 31, with an int8 scale per block and an F16 scale per super-block.
pub struct Q6K;

impl Codebook for Q6K {
    const BLOCK_SIZE: usize = 16;
    const SUPER_BLOCK_SIZE: usize = 256;

    fn compute_super_scale(weights: &[f32], _tensor_scale: f32) -> f32 {
        compute_f16_super_scale(weights, 32.0)
    }

    #[inline(always)]
    fn compute_candidate_scale<S: Simd>(signed_absmax: f32x16<S>, index: usize) -> f32x16<S> {
        compute_int8_scale(signed_absmax, -25.5 - 0.5 * index as f32)
    }

    #[inline(always)]
    fn round_to_level<S: Simd>(values: f32x16<S>) -> f32x16<S> {
        round_to_integer(values, -32.0, 31.0)
    }

    #[inline(always)]
    fn encode_level(level: f32) -> u8 {
        (level + 32.0) as u8
    }

    fn store_scale(scale: f32, super_scale: f32, block_index: usize, row_scales: &mut [u8]) {
        store_super_block_scale::<Self>(scale, super_scale, block_index, row_scales);
    }
}

/// Levels from -127 to 127, with an F16 scale per block.
pub struct Int8;

impl Codebook for Int8 {
    const BLOCK_SIZE: usize = 32;
    const CANDIDATE_COUNT: usize = 4;

    #[inline(always)]
    fn compute_candidate_scale<S: Simd>(signed_absmax: f32x16<S>, index: usize) -> f32x16<S> {
        compute_f16_scale(signed_absmax.abs(), 127.0 - 2.0 * index as f32)
    }

    #[inline(always)]
    fn round_to_level<S: Simd>(values: f32x16<S>) -> f32x16<S> {
        round_to_integer(values, -127.0, 127.0)
    }

    #[inline(always)]
    fn encode_level(level: f32) -> u8 {
        (level as i8).cast_unsigned()
    }

    fn store_scale(scale: f32, _super_scale: f32, block_index: usize, row_scales: &mut [u8]) {
        store_f16(scale, &mut row_scales[size_of::<f16>() * block_index..]);
    }
}
