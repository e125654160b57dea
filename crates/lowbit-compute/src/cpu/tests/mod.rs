//! The shared device tests and the CPU-specific tests, run on every instruction set that the CPU supports.

mod binary;
#[path = "../../device/tests/mod.rs"]
mod operations;
mod pool;

use lowbit_formats::Format;

use super::isa::with_isa;
use super::linear::PrefetchConfig;
use super::simd::{Simd, math};
use super::{Cpu, CpuOptions, Isa};
use crate::device::*;
use operations::attention::Case;
use operations::vision::AttentionCase;
use operations::{assert_near, create_seeded_rng};

type TestDevice = Cpu;
/// Maximum relative error of dequantization.
const DEQUANTIZATION_ERROR: f32 = 0.0;
/// Maximum error of a weight in the decode kernel, relative to its block's absmax.
const DECODE_WEIGHT_ERROR: f32 = 0.002;
/// Maximum absolute error in the dense-layer test.
const DENSE_LAYER_ERROR: f64 = 0.03;
const SUPPORTS_INT8_KV_CACHE: bool = true;

fn create_devices(precise: bool, thread_count: usize) -> impl Iterator<Item = Cpu> {
    Isa::list_available()
        .map(move |isa| Cpu::new(CpuOptions { threads: Some(thread_count), isa: Some(isa), precise }).unwrap())
}

/// Returns whether `cpu` multiplies weights in `format` without quantizing either operand.
fn is_matmul_exact(cpu: &Cpu, format: Format) -> bool {
    cpu.precise || format.is_float()
}

#[test]
fn exp_is_within_two_ulp() {
    for isa in Isa::list_available() {
        let exp = |x: f32| with_isa!(isa, |simd| math::get_first_lane(simd, math::exp(simd, simd.splat(x))));
        for x in (-8700..8800).map(|step| step as f32 / 100.0) {
            assert!(exp(x).to_bits().abs_diff((f64::from(x).exp() as f32).to_bits()) <= 2, "{isa} at {x}");
        }
        assert_eq!([0.0, -88.0, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0]);
        assert!(exp(f32::MAX).is_finite());
        assert!(exp(f32::NAN).is_nan());
    }
}

#[test]
fn exp_approx_is_within_its_relative_error_bound() {
    for isa in Isa::list_available() {
        let exp_approx =
            |x: f32| with_isa!(isa, |simd| math::get_first_lane(simd, math::exp_approx(simd, simd.splat(x))));
        for x in (-8600..=0).map(|step| step as f32 / 100.0) {
            assert!((exp_approx(x) / x.exp() - 1.0).abs() < 9e-5, "{isa} at {x}");
        }
        assert_eq!([-88.0, f32::NEG_INFINITY].map(exp_approx), [0.0; 2]);
        assert!(exp_approx(f32::NAN).is_nan());
    }
}

#[test]
fn matmul_is_invariant_to_stream_count() {
    for (unbatched_cpu, mut batched_cpu) in create_devices(false, 1).zip(create_devices(false, 5)) {
        for stream_count in 1..=4 {
            batched_cpu.prefetch = PrefetchConfig { stream_count, distance: 1024 };
            operations::linear::assert_batch_invariant(&unbatched_cpu, &batched_cpu);
        }
    }
}

/// Only AMX computes scores in BF16, so the other instruction sets get no allowance for that.
#[test]
fn int16_tiled_attention_needs_no_bf16_tolerance() {
    for case in AttentionCase::generate_all() {
        case.assert_matches_reference(create_devices(false, 2).filter(|cpu| cpu.isa != Isa::Amx), false);
    }
}

#[test]
fn quantized_attention_does_not_overflow_and_propagates_non_finite_values() {
    const TOKEN_COUNT: usize = 260;
    const HEAD_DIM: usize = 128;
    let case = Case::new(TOKEN_COUNT, 1, 1, HEAD_DIM);
    let mut inputs = case.generate_inputs(&mut create_seeded_rng());
    // With the identity as RoPE, the queries and keys are parallel, which maximizes their integer dot product.
    inputs.rope_table = [[1.0; HEAD_DIM / 2], [0.0; HEAD_DIM / 2]].as_flattened().repeat(TOKEN_COUNT);

    for case in [case, case.with_int8_cache()] {
        for cpu in create_devices(false, 1) {
            inputs.qkv = [[1e-6; HEAD_DIM], [1e6; HEAD_DIM], [-1e6; HEAD_DIM]].as_flattened().repeat(TOKEN_COUNT);
            let output = case.run_attention(&cpu, &inputs, TOKEN_COUNT, true);
            assert_near(&output, &[-1e6; TOKEN_COUNT * HEAD_DIM], 5e3, cpu.isa);

            // An infinity in the last token's value must reach that token's output, and no earlier one.
            let last_token = TOKEN_COUNT - 1;
            inputs.qkv[(3 * last_token + 2) * HEAD_DIM + 44] = f32::INFINITY;
            let output = case.run_attention(&cpu, &inputs, TOKEN_COUNT, true);
            assert_eq!(output.iter().position(|value| !value.is_finite()), Some(last_token * HEAD_DIM));
        }
    }
}
