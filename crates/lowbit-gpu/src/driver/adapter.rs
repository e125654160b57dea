//! GPU enumeration.

use std::fmt::{self, Display};
use std::path::Path;

use lowbit_formats::Result;
use wgpu::DeviceType;

use super::cuda::{self, CudaDevice, CudaDriver};
use super::webgpu::{self, WebGpuDriver};
use super::{Driver, nvrtc};
use crate::GpuIsa;

/// A GPU, accessed through one API.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The device name that the driver reports.
    pub name: String,
    /// `cuda`, `vulkan`, `metal` or `dx12`.
    pub api: &'static str,
    /// Whether it is a software implementation that runs on the CPU.
    pub is_software: bool,
    /// The instruction sets that it supports, fastest first.
    pub isas: Vec<GpuIsa>,
    handle: AdapterHandle,
}

#[derive(Clone, Debug)]
enum AdapterHandle {
    Cuda { ordinal: usize },
    WebGpu(wgpu::Adapter),
}

impl Adapter {
    /// Iterates over every adapter, fastest class first. Each API is enumerated lazily, since that loads its drivers.
    pub fn all() -> impl Iterator<Item = Self> {
        let cuda_adapters = std::iter::once_with(cuda::list_devices).flatten().map(Self::from_cuda_device);
        let wgpu_adapters = std::iter::once_with(webgpu::list_adapters).flatten().map(Self::from_wgpu_adapter);
        cuda_adapters.chain(wgpu_adapters)
    }

    pub(crate) fn from_cuda_device(device: CudaDevice) -> Self {
        let CudaDevice { ordinal, name, compute_capability } = device;
        let isas = match compute_capability {
            90 => vec![GpuIsa::Wgmma, GpuIsa::Mma, GpuIsa::Portable],
            80.. => vec![GpuIsa::Mma, GpuIsa::Portable],
            _ => vec![GpuIsa::Portable],
        };
        Self { name, api: "cuda", is_software: false, isas, handle: AdapterHandle::Cuda { ordinal } }
    }

    fn from_wgpu_adapter(adapter: wgpu::Adapter) -> Self {
        let wgpu::AdapterInfo { name, backend, device_type, .. } = adapter.get_info();
        Self {
            name,
            api: backend.to_str(),
            is_software: device_type == DeviceType::Cpu,
            isas: vec![GpuIsa::Portable],
            handle: AdapterHandle::WebGpu(adapter),
        }
    }

    /// Returns whether the machine evidently has a GPU. Unlike [`Adapter::all`], this loads no driver, so it detects only
    /// Apple silicon, NVIDIA's driver on Windows, and the compute drivers of NVIDIA, AMD and WSL on Linux.
    pub fn is_hardware_present() -> bool {
        const DRIVER_PATHS: [&str; 4] = ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg", r"C:\Windows\System32\nvcuda.dll"];
        cfg!(all(target_os = "macos", target_arch = "aarch64"))
            || DRIVER_PATHS.iter().any(|path| Path::new(path).exists())
    }

    /// Returns the reason that CUDA cannot be used, if an NVIDIA GPU is present but CUDA is unavailable.
    pub fn get_cuda_unavailable_reason() -> Option<&'static str> {
        let reason = "CUDA needs NVRTC 12 or 13 on the library path (the CUDA toolkit, or nvidia-cuda-nvrtc on PyPI)";
        (cuda::get_device_count() > 0 && !nvrtc::is_available()).then_some(reason)
    }

    /// Whether it is a discrete GPU, as opposed to an integrated one.
    pub(crate) fn is_discrete(&self) -> bool {
        match &self.handle {
            AdapterHandle::Cuda { .. } => true,
            AdapterHandle::WebGpu(adapter) => adapter.get_info().device_type == DeviceType::DiscreteGpu,
        }
    }

    pub(crate) fn open_driver(&self) -> Result<Box<dyn Driver>> {
        match &self.handle {
            AdapterHandle::Cuda { ordinal } => Ok(Box::new(CudaDriver::new(*ordinal)?)),
            AdapterHandle::WebGpu(adapter) => Ok(Box::new(WebGpuDriver::new(adapter)?)),
        }
    }
}

impl Display for Adapter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.is_software { ", in software" } else { "" };
        write!(formatter, "{} through {}{suffix}", self.name, self.api)
    }
}
