//! The devices that a model can be loaded on.

use lowbit_compute::{Cpu, Crew, Device, PeakThroughput, RooflineBenchmark};
use lowbit_formats::{Format, Result};
use lowbit_llm::Phase;
use serde_json::{Value, json};

use crate::LoadOptions;

/// A [`Device`] that can be opened from [`LoadOptions`], described and benchmarked.
///
/// Language models need nothing more. Encoders, fan-out models and splat models each require a further trait of
/// operations, which a backend may leave unimplemented.
pub trait Backend: Device + 'static {
    /// Opens the device with its part of `options`.
    fn open(options: &LoadOptions) -> Result<Self>;

    /// Opens the worker devices of an encoder or a fan-out model.
    fn open_crew(options: &LoadOptions) -> Result<Crew<Self>>;

    /// Describes the hardware and its settings.
    fn describe_device(&self) -> DeviceDescription;

    /// Returns the name of the matmul kernel that runs weights of `format` in `phase`.
    fn get_kernel_name(&self, format: Format, phase: Phase) -> &'static str;

    /// Returns the operand type of the multiply-accumulates that [`PeakThroughput`] counts, such as `int8`.
    fn get_compute_dtype(&self) -> &'static str;

    /// Returns a function that measures the roofline at each call. It holds 1 GiB of device memory.
    fn create_roofline_benchmark(&self) -> Result<impl Fn() -> Result<PeakThroughput>>;
}

/// A device's hardware and settings.
#[derive(Clone, Debug)]
pub struct DeviceDescription {
    /// One line of text, such as `avx2 on 8 threads`.
    pub text: String,
    /// The same information as a JSON object.
    pub json: Value,
}

impl Backend for Cpu {
    fn open(options: &LoadOptions) -> Result<Self> {
        Self::new(options.cpu)
    }

    fn open_crew(options: &LoadOptions) -> Result<Crew<Self>> {
        Crew::new(&options.cpu)
    }

    fn describe_device(&self) -> DeviceDescription {
        let isa = self.isa();
        let thread_count = self.thread_count();
        DeviceDescription {
            text: format!("{isa} on {thread_count} threads"),
            json: json!({ "device": "cpu", "isa": isa.name(), "threads": thread_count }),
        }
    }

    fn get_kernel_name(&self, format: Format, phase: Phase) -> &'static str {
        Cpu::get_kernel_name(self, format, phase == Phase::Prefill)
    }

    fn get_compute_dtype(&self) -> &'static str {
        "int8"
    }

    fn create_roofline_benchmark(&self) -> Result<impl Fn() -> Result<PeakThroughput>> {
        let benchmark = RooflineBenchmark::new(self)?;
        Ok(move || Ok(benchmark.measure_peak_throughput()))
    }
}

#[cfg(feature = "gpu")]
impl Backend for crate::Gpu {
    fn open(options: &LoadOptions) -> Result<Self> {
        Self::new(options.gpu)
    }

    fn open_crew(options: &LoadOptions) -> Result<Crew<Self>> {
        Crew::sharing(Self::open(options)?, &options.cpu)
    }

    fn describe_device(&self) -> DeviceDescription {
        let isa = self.isa();
        let adapter = self.adapter();
        DeviceDescription {
            text: format!("{isa} on {adapter}"),
            json: json!({ "device": "gpu", "isa": isa.name(), "gpu": adapter.name, "api": adapter.api }),
        }
    }

    fn get_kernel_name(&self, format: Format, phase: Phase) -> &'static str {
        crate::Gpu::get_kernel_name(self, format, phase == Phase::Prefill)
    }

    fn get_compute_dtype(&self) -> &'static str {
        if self.has_tensor_cores() { "bf16" } else { "f32" }
    }

    fn create_roofline_benchmark(&self) -> Result<impl Fn() -> Result<PeakThroughput>> {
        let benchmark = lowbit_gpu::GpuRooflineBenchmark::new(self)?;
        Ok(move || benchmark.measure_peak_throughput())
    }
}
