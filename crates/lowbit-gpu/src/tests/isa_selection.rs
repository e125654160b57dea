//! Tests that the default instruction set is the fastest one whose kernels agree with the portable kernels.

use super::*;

fn create_hopper_context(broken_instruction: Option<&'static str>) -> Arc<Context> {
    create_context(MockDriver { compute_capability: 90, broken_instruction, ..MockDriver::default() })
}

fn select_isa(context: &Arc<Context>, precise: bool) -> GpuIsa {
    Gpu::select_verified_isa(context, GpuOptions { precise, ..GpuOptions::default() }).unwrap().isa()
}

#[test]
fn default_is_the_fastest_isa_unless_precise() {
    let context = create_hopper_context(None);
    assert_eq!(select_isa(&context, false), GpuIsa::Wgmma);
    assert_eq!(select_isa(&context, true), GpuIsa::Portable);
}

#[test]
fn wrong_warpgroup_matmul_selects_mma() {
    assert_eq!(select_isa(&create_hopper_context(Some("wgmma.mma_async")), false), GpuIsa::Mma);
}

#[test]
fn wrong_attention_selects_portable_and_is_named() {
    // Only attention multiplies in F16.
    let context = create_hopper_context(Some("f32.f16.f16"));
    assert_eq!(select_isa(&context, false), GpuIsa::Portable);

    let gpu = Gpu::from_context(context, GpuIsa::Mma, GpuOptions::default()).unwrap();
    let message = gpu.verify_kernels().unwrap_err().to_string();
    assert!(message.contains("the mma kernel for attention differs from the portable kernel"), "{message}");
}
