//! Tests of every device operation against a scalar reference. Each backend's test suite includes this module, and
//! must define in the parent module:
//!
//! - the items of the device interface, and the backend's type as `TestDevice`;
//! - `create_devices(precise, thread_count)`, which yields one device per supported instruction set;
//! - `is_matmul_exact(device, format)`, `DEQUANTIZATION_ERROR`, `DECODE_WEIGHT_ERROR` and `DENSE_LAYER_ERROR`, which
//!   describe its rounding errors;
//! - `SUPPORTS_INT8_KV_CACHE`, which is false if it ignores [`GqaCacheShape::allows_int8`].

pub mod attention;
mod elementwise;
mod encoder;
mod epilogue;
mod experts;
mod gqa_case;
mod gqa_reference;
mod input_transform;
pub mod linear;
mod recurrent;
mod recurrent_reference;
pub mod vision;

use std::fmt::Debug;

use lowbit_formats::format::e4m3;
use lowbit_formats::format::grid::{BlockQuantSpec, BlockQuantType, ScaleType};
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, Result};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

type Buffer = <TestDevice as Device>::Buffer;

pub fn create_seeded_rng() -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(0)
}

/// Returns the fast devices followed by the precise devices.
fn create_all_devices(thread_count: usize) -> impl Iterator<Item = TestDevice> {
    create_devices(false, thread_count).chain(create_devices(true, thread_count))
}

/// Returns `len` values that are uniformly distributed in `-1.0..1.0`.
pub fn generate_values(rng: &mut impl RngExt, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// Returns a matrix whose codes, including padding, are random bytes, so that it covers codes that lowbit's quantizers
/// never produce.
pub fn generate_matrix(rng: &mut impl RngExt, format: Format, row_count: usize, column_count: usize) -> QuantizedRows {
    let tensor_scale = if format == Format::Nvfp4 { rng.random_range(0.01..0.2) } else { 1.0 };
    let info = MatrixInfo { format, row_count, column_count, tensor_scale };
    let mut matrix = match format {
        Format::BlockQuant(quant_type) => generate_block_scales(rng, quant_type.spec(), info),
        _ => QuantizedRows::quantize(info, &generate_values(rng, row_count * column_count)),
    };
    if !format.is_float() {
        rng.fill(&mut matrix.codes[..]);
    }
    matrix
}

/// Returns a matrix with zero codes and random block scales of either sign, within a factor of four of one another.
fn generate_block_scales(rng: &mut impl RngExt, spec: BlockQuantSpec, info: MatrixInfo) -> QuantizedRows {
    let mut matrix = QuantizedRows::zeroed(MatrixInfo { tensor_scale: 0.75, ..info });
    rng.fill(&mut matrix.scales[..]);
    let group_scales_start = spec.scale_layout().group_scales_start;
    for scales in matrix.scales.chunks_exact_mut(spec.storage_layout().scale_bytes) {
        match spec.scale_type {
            ScaleType::Exponent => scales.iter_mut().for_each(|byte| *byte = 120 + *byte % 3),
            _ => scales[1..group_scales_start].iter_mut().step_by(2).for_each(|byte| *byte = *byte & 0x87 | 0x20),
        }
        // Keep group scales away from zero. Otherwise the norm of a short row, which tolerances scale with, could
        // vanish.
        scales[group_scales_start..].iter_mut().for_each(|byte| *byte = *byte & 0x9F | 0x20);
    }
    matrix
}

pub fn load_projections(device: &TestDevice, weights: &[&QuantizedRows]) -> <TestDevice as Device>::Matrix {
    let projections = Vec::from_iter(weights.iter().map(|&weights| Projection::new(weights)));
    device.load_matrix(&projections, AllocationKind::Evictable).unwrap()
}

pub fn upload_buffer(device: &TestDevice, values: &[f32], column_count: usize) -> Buffer {
    let mut buffer = Buffer::default();
    device.upload(values, column_count, &mut buffer);
    buffer
}

pub fn download_buffer(device: &TestDevice, buffer: &Buffer) -> Vec<f32> {
    let mut values = Vec::new();
    device.download(buffer, 0..buffer.row_count(), &mut values).unwrap();
    values
}

pub fn to_bit_patterns(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn compute_dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Returns the L2 norm of `actual - expected`, divided by that of `expected`.
fn compute_relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let errors = Vec::from_iter(actual.iter().zip(expected).map(|(actual, expected)| actual - expected));
    (compute_dot(&errors, &errors) / compute_dot(expected, expected)).sqrt()
}

fn compute_rms_norm(values: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    let rms = (compute_dot(values, values) / values.len() as f64 + f64::from(epsilon)).sqrt() as f32;
    values.iter().zip(weight).map(|(value, weight)| value / rms * weight).collect()
}

/// Returns `input * weights^T`, accumulated in f64.
fn compute_reference_matmul(weights: &QuantizedRows, input: &[f32]) -> Vec<f32> {
    let dequantized = weights.dequantize();
    let column_count = weights.info.column_count;
    let multiply_row = |input| dequantized.chunks(column_count).map(move |row| compute_dot(row, input) as f32);
    input.chunks(column_count).flat_map(multiply_row).collect()
}

#[track_caller]
pub fn assert_near(actual: &[f32], expected: &[f32], tolerance: f32, context: impl Debug) {
    assert_eq!(actual.len(), expected.len(), "{context:?}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance,
            "{context:?}: element {index} is {actual}, expected {expected}"
        );
    }
}

#[test]
fn embedding_matches_scalar_dequantization() {
    const HIDDEN_SIZE: usize = 300;
    let rng = &mut create_seeded_rng();
    let token_ids = [36, 0, 17, 17];
    for device in create_devices(false, 2) {
        for format in Format::all() {
            let weights = generate_matrix(rng, format, 37, HIDDEN_SIZE);
            let dequantized = weights.dequantize();
            let expected = token_ids.map(|id| &dequantized[id as usize * HIDDEN_SIZE..][..HIDDEN_SIZE]).concat();

            let mut output = Buffer::default();
            device.embed_tokens(&load_projections(&device, &[&weights]), &token_ids, 1.0, &mut output);
            let actual = download_buffer(&device, &output);
            assert_eq!(actual.len(), expected.len());
            for (actual, expected) in actual.into_iter().zip(expected) {
                assert_near(&[actual], &[expected], DEQUANTIZATION_ERROR * expected.abs(), (device.isa(), format));
            }
        }
    }
}

#[test]
fn add_rms_norm_matches_reference() {
    const EPSILON: f32 = 0.1;
    const SCALE: f32 = 0.5;
    let rng = &mut create_seeded_rng();
    for column_count in [1, 23, 64, 1100] {
        let weight = generate_values(rng, column_count);
        let input = generate_values(rng, 3 * column_count);
        let residual = generate_values(rng, 3 * column_count);
        let normalized = input.chunks(column_count).flat_map(|row| compute_rms_norm(row, &weight, EPSILON));
        let expected =
            Vec::from_iter(residual.iter().zip(normalized).map(|(residual, value)| residual + SCALE * value));

        for device in create_devices(false, 2) {
            let norm = RmsNorm { weight: upload_buffer(&device, &weight, column_count), epsilon: EPSILON };
            let mut output = upload_buffer(&device, &residual, column_count);
            device.add_rms_norm(&norm, &upload_buffer(&device, &input, column_count), SCALE, &mut output);
            assert_near(&download_buffer(&device, &output), &expected, 1e-5, (device.isa(), column_count));
        }
    }
}
