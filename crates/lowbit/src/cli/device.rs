//! The arguments that select a device.

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};

#[cfg(feature = "gpu")]
use crate::{Adapter, GpuIsa, cli::terminal};
use crate::{CpuOptions, Error, Isa, LoadOptions, Result};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DeviceKind {
    Cpu,
    #[cfg(feature = "gpu")]
    Gpu,
}

/// Evaluates `$body` with `$device` as an alias of the backend type that `$arguments` selects.
macro_rules! on_device {
    ($arguments:expr, |$device:ident| $body:expr) => {
        match $arguments.kind() {
            $crate::cli::device::DeviceKind::Cpu => {
                type $device = $crate::Cpu;
                $body
            }
            #[cfg(feature = "gpu")]
            $crate::cli::device::DeviceKind::Gpu => {
                type $device = $crate::Gpu;
                $body
            }
        }
    };
}
pub(crate) use on_device;

#[derive(Args)]
pub struct DeviceArguments {
    /// The device to run on [default: cpu]
    #[arg(long = "device", value_name = "DEVICE", ignore_case = true, help_heading = "Device")]
    kind: Option<DeviceKind>,
    /// The index of the GPU, as listed by `lowbit inspect` [default: 0]
    #[cfg(feature = "gpu")]
    #[arg(long, value_name = "N", help_heading = "Device")]
    gpu: Option<usize>,
    /// The number of CPU threads [default: the physical cores that this process may use]
    #[arg(long, value_name = "N", value_parser = create_count_parser(), help_heading = "Device")]
    threads: Option<usize>,
    /// Force an instruction set [default: the device's fastest]
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = create_isa_parser(), help_heading = "Device")]
    isa: Option<String>,
}

/// The device and precision, for a model that has no other loading options.
#[derive(Args)]
pub struct BackendArguments {
    /// Use float32 instead of 8-bit and 16-bit matmuls
    #[arg(long, help_heading = "Device")]
    precise: bool,
    #[command(flatten)]
    pub device: DeviceArguments,
}

impl BackendArguments {
    pub fn build_load_options(&self) -> Result<LoadOptions> {
        Ok(self.device.build_load_options()?.with_precise(self.precise))
    }
}

/// The CPU settings, for a command that cannot use a GPU.
#[derive(Args)]
pub struct CpuArguments {
    /// Use float32 instead of 8-bit and 16-bit matmuls
    #[arg(long, help_heading = "Device")]
    precise: bool,
    /// The number of CPU threads [default: the physical cores that this process may use]
    #[arg(long, value_name = "N", value_parser = create_count_parser(), help_heading = "Device")]
    threads: Option<usize>,
    /// Force an instruction set [default: the fastest]
    #[arg(long, value_name = "NAME", ignore_case = true, help_heading = "Device")]
    #[arg(value_parser = PossibleValuesParser::new(Isa::ALL.map(Isa::name)).try_map(|name| name.parse::<Isa>()))]
    isa: Option<Isa>,
}

impl CpuArguments {
    pub fn build_cpu_options(&self) -> CpuOptions {
        CpuOptions { threads: self.threads, isa: self.isa, precise: self.precise }
    }
}

/// Creates a parser of integers from 1 up.
pub fn create_count_parser() -> RangedU64ValueParser<usize> {
    (1..).into()
}

fn create_isa_parser() -> PossibleValuesParser {
    let names = Isa::ALL.map(Isa::name).into_iter();
    #[cfg(feature = "gpu")]
    let names = names.chain([GpuIsa::Wgmma, GpuIsa::Mma].map(GpuIsa::name));
    PossibleValuesParser::new(names)
}

impl DeviceArguments {
    pub fn kind(&self) -> DeviceKind {
        self.kind.unwrap_or(DeviceKind::Cpu)
    }

    /// Prints a note if the machine has a GPU, and the CPU is in use only because it is the default.
    pub fn print_unused_gpu_note(&self) {
        #[cfg(feature = "gpu")]
        if self.kind.is_none() && Adapter::is_hardware_present() {
            terminal::print_note("note: running on the CPU; pass --device gpu to use this machine's GPU");
        }
    }

    /// Builds default load options for the selected device.
    pub fn build_load_options(&self) -> Result<LoadOptions> {
        let mut options = LoadOptions::default();
        options.cpu.threads = self.threads;
        match self.kind() {
            #[cfg(feature = "gpu")]
            DeviceKind::Gpu => {
                options.gpu.isa = self.resolve_isa(GpuIsa::ALL, GpuIsa::name, "GPU")?;
                options.gpu.adapter_index = self.gpu.unwrap_or(0);
                if self.gpu.is_none() {
                    warn_if_default_gpu_is_slow();
                }
            }
            #[cfg(feature = "gpu")]
            DeviceKind::Cpu if self.gpu.is_some() => return Err(Error::Input("--gpu needs --device gpu".into())),
            DeviceKind::Cpu => options.cpu.isa = self.resolve_isa(Isa::ALL, Isa::name, "CPU")?,
        }
        Ok(options)
    }

    /// Finds the `--isa` value among one device's instruction sets, `candidates`.
    fn resolve_isa<T: Copy>(
        &self,
        candidates: impl IntoIterator<Item = T>,
        get_name: fn(T) -> &'static str,
        device_name: &str,
    ) -> Result<Option<T>> {
        let Some(requested) = &self.isa else { return Ok(None) };
        match candidates.into_iter().find(|&isa| get_name(isa).eq_ignore_ascii_case(requested)) {
            Some(isa) => Ok(Some(isa)),
            None => Err(Error::Input(format!("{requested} is not an instruction set of a {device_name}"))),
        }
    }
}

/// Prints a note, once, if the default GPU is a software driver or an NVIDIA GPU that cannot use CUDA.
#[cfg(feature = "gpu")]
fn warn_if_default_gpu_is_slow() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let Some(adapter) = Adapter::all().next() else { return };
        let software_reason = adapter.is_software.then_some("no hardware GPU was found");
        if let Some(reason) = Adapter::get_cuda_unavailable_reason().or(software_reason) {
            terminal::print_note(format_args!("note: using {adapter}, since {reason}"));
        }
    });
}
