//! Compiles a kernel to a CUDA binary (cubin). This needs NVRTC, but neither a GPU nor the toolkit's headers.

use std::ffi::CString;

use cubecl::Compiler;
use cubecl::prelude::KernelDefinition;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::Cuda;
use lowbit_formats::Result;

use super::make_compile_error;
use super::nvrtc_library::Nvrtc;
use crate::ptx;

/// A kernel in CUDA C++.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelSource {
    pub name: CString,
    pub shared_memory_bytes: u32,
    pub code: CString,
}

pub fn is_available() -> bool {
    Nvrtc::find_library().is_some()
}

impl KernelSource {
    pub fn from_definition(definition: KernelDefinition) -> Result<Self> {
        let name = CString::new(&*definition.settings.kernel_name).map_err(make_compile_error)?;
        let supports_features = CppSupportedFeatures { grid_constants: true, ..Default::default() };
        let options = CompilationOptions { supports_features, ..Default::default() };
        let kernel = CppCompiler::<Cuda>::default().compile(definition, &options).map_err(make_compile_error)?;

        // Buffers may alias, and NVRTC could hoist a load from a restricted pointer above `wait_for_grid_dependency`.
        let code = ptx::tie_operands(&kernel.source.replace(" __restrict__", ""));
        let code = CString::new(code).map_err(make_compile_error)?;
        Ok(Self { name, shared_memory_bytes: kernel.shared_memory_size as u32, code })
    }

    /// `compute_capability` is 90 for `sm_90`.
    pub fn compile_cubin(&self, compute_capability: u32) -> Result<Vec<u8>> {
        // WGMMA is available only in the architecture-specific target `sm_90a`.
        let suffix = if compute_capability == 90 { "a" } else { "" };
        let target = format!("--gpu-architecture=sm_{compute_capability}{suffix}");
        let target = CString::new(target).map_err(make_compile_error)?;
        let options = [&target, c"--std=c++17", c"--prec-div=false", c"--prec-sqrt=false"];

        let nvrtc = Nvrtc::find_library().ok_or_else(|| make_compile_error("NVRTC is not on the library path"))?;
        let cubin = nvrtc.compile_cubin(&self.code, &options);
        cubin.map_err(|message| make_compile_error(format_args!("{}: {message}", self.name.to_string_lossy())))
    }
}
