//! GPU tests: the `Device` operation tests that the CPU also runs, and the fixture models.
//!
//! They run on GPU 0, or on the GPU whose index is in `LOWBIT_TEST_GPU`. Mesa's software Vulkan driver is sufficient.

mod block_shapes;
mod device_failure;
mod families;
#[path = "../engine/fixtures.rs"]
#[expect(dead_code)]
mod fixtures;
mod models;
#[path = "../../../lowbit-compute/src/device/tests/mod.rs"]
mod operations;
mod quantized;
#[path = "../engine/support.rs"]
#[expect(dead_code)]
mod support;

use std::sync::LazyLock;

use lowbit::{Gpu, GpuIsa, GpuOptions};
use lowbit_compute::*;
use lowbit_formats::Format;

static ADAPTER_INDEX: LazyLock<usize> =
    LazyLock::new(|| std::env::var("LOWBIT_TEST_GPU").map_or(0, |index| index.parse().unwrap()));

/// While this is open, the devices of all tests share its compiled kernels. Mesa takes up to a second to compile each
/// one.
static OPEN_GPU: LazyLock<Gpu> = LazyLock::new(|| {
    let options = GpuOptions { adapter_index: *ADAPTER_INDEX, precise: true, ..GpuOptions::default() };
    Gpu::new(options).expect("these tests need a GPU, or Mesa's software driver")
});

/// Returns the options for each instruction set of the GPU under test. The instruction set has no effect in precise
/// mode, so only one is returned then.
fn list_gpu_options(precise: bool) -> impl Iterator<Item = GpuOptions> {
    let adapter_index = *ADAPTER_INDEX;
    let isas = OPEN_GPU.adapter().isas.iter().copied().filter(move |&isa| !precise || isa == GpuIsa::Portable);
    isas.map(move |isa| GpuOptions { adapter_index, isa: Some(isa), precise, submission_products: None })
}

fn get_precise_options() -> GpuOptions {
    list_gpu_options(true).next().unwrap()
}

// The `operations` module requires the following items from its parent.

type TestDevice = Gpu;
/// The GPU applies the tensor scale last, so its rounding differs from that of the scalar reference.
const DEQUANTIZATION_ERROR: f32 = 2.0 * f32::EPSILON;
/// On tensor cores, both a level and its product with the block scale are rounded to BF16.
const DECODE_WEIGHT_ERROR: f32 = 0.005;
/// On tensor cores, a dense layer's weights and inputs are rounded to BF16, and one test input is as large as 30.
const DENSE_LAYER_ERROR: f64 = 0.4;
const SUPPORTS_INT8_KV_CACHE: bool = false;

fn create_devices(precise: bool, _thread_count: usize) -> impl Iterator<Item = Gpu> {
    list_gpu_options(precise).map(|options| Gpu::new(options).unwrap())
}

fn is_matmul_exact(gpu: &Gpu, format: Format) -> bool {
    !gpu.has_tensor_cores() || format == Format::F32
}
