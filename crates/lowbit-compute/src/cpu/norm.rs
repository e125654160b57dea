//! RMSNorm and LayerNorm of single rows.

use super::Cpu;
use super::simd::{Simd, kernel, math};
use crate::{LayerNorm, RmsNorm};

/// Sets `output` to the RMSNorm of `values`.
pub fn apply_rms_norm<S: Simd>(simd: S, norm: &RmsNorm<Cpu>, values: &[f32], output: &mut [f32]) {
    kernel!(simd, math::apply_rms_norm(simd, values, norm.weight.row(0), norm.epsilon, output));
}

/// Applies LayerNorm to `values` in place.
pub fn apply_layer_norm<S: Simd>(simd: S, norm: &LayerNorm<Cpu>, values: &mut [f32]) {
    assert_eq!(norm.affine.column_count(), values.len());
    let weight = norm.affine.row(0);
    let bias = norm.affine.row(1);
    let epsilon = norm.epsilon;
    kernel!(simd, math::apply_layer_norm(simd, values, weight, bias, epsilon));
}

/// Computes `residual += scale * rms_norm(values)`.
pub fn add_rms_norm<S: Simd>(simd: S, norm: &RmsNorm<Cpu>, values: &[f32], scale: f32, residual: &mut [f32]) {
    kernel!(simd, math::add_rms_norm(simd, values, norm.weight.row(0), norm.epsilon, scale, residual));
}
