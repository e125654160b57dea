//! Element-wise activation functions.

use bytemuck::must_cast;

use super::simd::{F32x16, Simd, kernel, math};
use crate::{Activation, ClampedSwiglu};

/// Applies `activation` to one vector.
#[inline(always)]
fn apply_activation<S: Simd>(simd: S, activation: Activation, x: S::F32) -> S::F32 {
    match activation {
        Activation::Relu => simd.max(simd.splat(0.0), x),
        Activation::SquaredRelu => math::squared_relu(simd, x),
        Activation::Sigmoid => math::mul_sigmoid(simd, simd.splat(1.0), x),
        Activation::Silu => math::silu(simd, x),
        Activation::Gelu => math::gelu(simd, x),
        Activation::GeluTanh => math::tanh_gelu(simd, x),
    }
}

/// Applies `activation` to each of `vectors`.
pub fn apply_activation_in_place<S: Simd>(simd: S, activation: Activation, vectors: &mut [F32x16]) {
    // The match is outside the loop, so that each loop is compiled for one activation.
    macro_rules! dispatch {
        ($($variant:ident)*) => {
            match activation {
                $(Activation::$variant => kernel!(simd, {
                    for vector in vectors {
                        *vector = must_cast(apply_activation(simd, Activation::$variant, simd.load(vector)));
                    }
                }),)*
            }
        };
    }
    dispatch!(Relu SquaredRelu Sigmoid Silu Gelu GeluTanh);
}

/// Replaces each of `gates` with `swiglu` of it and of the same element of `ups`.
pub fn apply_clamped_swiglu<S: Simd>(simd: S, swiglu: ClampedSwiglu, gates: &mut [F32x16], ups: &[F32x16]) {
    kernel!(simd, {
        let limit = simd.splat(swiglu.limit);
        for (vector, up) in gates.iter_mut().zip(ups) {
            let gate = simd.min(limit, simd.load(vector));
            let up = simd.max(simd.splat(-swiglu.limit), simd.min(limit, simd.load(up)));
            let factor = simd.mul(gate, simd.add(up, simd.splat(1.0)));
            *vector = must_cast(math::mul_sigmoid(simd, factor, simd.mul(gate, simd.splat(swiglu.alpha))));
        }
    });
}
