//! The CUDA driver. From Hopper on, it uses programmatic dependent launch: see
//! [`crate::ptx::wait_for_grid_dependency`].

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cubecl::prelude::KernelDefinition;
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use lowbit_formats::{Error, Result};

use super::nvrtc::{self, KernelSource};
use super::{
    BYTES_PER_WORD, CompiledKernel, DeviceMemory, Driver, downcast_handle, make_allocation_error, make_driver_error,
    to_megabytes,
};

/// CUDA 12.0, as `cuDriverGetVersion` reports it.
const MIN_DRIVER_VERSION: i32 = 12_000;
/// Hopper is the first architecture with programmatic dependent launch.
pub const MIN_PDL_COMPUTE_CAPABILITY: u32 = 90;

pub struct CudaDevice {
    pub ordinal: usize,
    pub name: String,
    /// 90 for `sm_90`.
    pub compute_capability: u32,
}

pub struct CudaDriver {
    stream: Arc<CudaStream>,
    compute_capability: u32,
}

struct Allocation {
    address: sys::CUdeviceptr,
    stream: Arc<CudaStream>,
}

struct CudaKernel {
    module: sys::CUmodule,
    function: sys::CUfunction,
    block_dim: u32,
    shared_memory_bytes: u32,
    stream: Arc<CudaStream>,
}

// SAFETY: module and function handles are valid on any thread to which their context is bound.
unsafe impl Send for CudaKernel {}
// SAFETY: as for `Send`, and the handles are never mutated.
unsafe impl Sync for CudaKernel {}

/// Returns zero if the driver is missing, is older than [`MIN_DRIVER_VERSION`], or fails to initialize.
pub fn get_device_count() -> usize {
    // SAFETY: this only tries to load the library. Every other call panics if the library is missing.
    if !unsafe { sys::is_culib_present() } {
        return 0;
    }

    let mut version = 0;
    // SAFETY: the library is loaded, and the call writes one integer.
    let version_result = unsafe { sys::cuDriverGetVersion(&mut version) }.result();
    if version_result.is_ok() && version < MIN_DRIVER_VERSION {
        tracing::debug!(version, "the CUDA driver is older than CUDA 12");
        return 0;
    }

    let device_count = version_result.and_then(|()| CudaContext::device_count());
    device_count.inspect_err(|error| tracing::debug!(%error, "cannot count CUDA devices")).unwrap_or(0) as usize
}

/// Returns no devices if NVRTC is missing, since no kernel could be compiled.
pub fn list_devices() -> Vec<CudaDevice> {
    let query_device = |ordinal: usize| -> Result<CudaDevice, DriverError> {
        let device = result::device::get(ordinal as i32)?;
        let name = result::device::get_name(device)?;
        Ok(CudaDevice { ordinal, name, compute_capability: get_compute_capability(device)? })
    };
    let ordinals = (0..get_device_count()).filter(|_| nvrtc::is_available());
    Vec::from_iter(ordinals.filter_map(|ordinal| {
        query_device(ordinal).inspect_err(|error| tracing::warn!(ordinal, %error, "cannot query a CUDA device")).ok()
    }))
}

fn get_compute_capability(device: sys::CUdevice) -> Result<u32, DriverError> {
    // SAFETY: `device` was returned by the driver.
    let get_attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
    let major = get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok((10 * major + minor) as u32)
}

fn convert_error(error: DriverError) -> Error {
    let message = error.error_string().map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into());
    match error.0 {
        // Creating a context or loading a module also allocates device memory.
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(format!("the GPU driver failed: {message}")),
        _ => make_driver_error(message),
    }
}

impl CudaDriver {
    pub fn new(ordinal: usize) -> Result<Self> {
        let context = CudaContext::new(ordinal).map_err(convert_error)?;
        let compute_capability = get_compute_capability(context.cu_device()).map_err(convert_error)?;
        Ok(Self { stream: context.new_stream().map_err(convert_error)?, compute_capability })
    }

    /// Binds the context to the calling thread, and then runs `operation` with the stream.
    fn with_stream<T>(&self, operation: impl FnOnce(sys::CUstream) -> Result<T, DriverError>) -> Result<T> {
        self.stream.context().bind_to_thread().and_then(|()| operation(self.stream.cu_stream())).map_err(convert_error)
    }
}

/// Returns the device address of the words `offset..offset + word_count` of `memory`, after a bounds check.
fn get_checked_address(memory: &DeviceMemory, offset: usize, word_count: usize) -> sys::CUdeviceptr {
    assert!(offset + word_count <= memory.word_count);
    memory.get_handle::<Allocation>().address + (BYTES_PER_WORD * offset) as u64
}

impl Driver for CudaDriver {
    fn allocate_words(&self, word_count: usize) -> Result<DeviceMemory> {
        // SAFETY: the stream and its context are alive.
        match self.with_stream(|stream| Ok(unsafe { result::malloc_async(stream, BYTES_PER_WORD * word_count) }))? {
            Ok(address) => Ok(DeviceMemory::new(Allocation { address, stream: self.stream.clone() }, word_count)),
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                let (free_bytes, total_bytes) = self.stream.context().mem_get_info().map_err(convert_error)?;
                let reason = format!("{:.0} of {:.0} MB are free", to_megabytes(free_bytes), to_megabytes(total_bytes));
                Err(make_allocation_error(word_count, reason))
            }
            Err(error) => Err(convert_error(error)),
        }
    }

    fn upload_words(&self, words: &[u32], destination: &DeviceMemory, offset: usize) -> Result<()> {
        let address = get_checked_address(destination, offset, words.len());
        // SAFETY: the range is in bounds, and the driver copies pageable memory to a staging buffer before it returns.
        self.with_stream(|stream| unsafe { result::memcpy_htod_async(address, words, stream) })
    }

    fn download_words(&self, source: &DeviceMemory, offset: usize, output: &mut [u32]) -> Result<()> {
        let address = get_checked_address(source, offset, output.len());
        // SAFETY: the range is in bounds, and the stream is synchronized before the borrow of `output` ends.
        self.with_stream(|stream| unsafe {
            result::memcpy_dtoh_async(output, address, stream).and(result::stream::synchronize(stream))
        })
    }

    fn compile_kernel(&self, definition: KernelDefinition) -> Result<CompiledKernel> {
        let block_dim = definition.settings.cube_dim.num_elems();
        let source = KernelSource::from_definition(definition)?;
        let cubin = source.compile_cubin(self.compute_capability)?;
        let KernelSource { name, shared_memory_bytes, .. } = source;

        // SAFETY: `cubin` is a complete module, and contains a kernel called `name`.
        self.with_stream(|_| unsafe {
            let module = result::module::load_data(cubin.as_ptr().cast())?;
            let function = result::module::get_function(module, name)?;
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            result::function::set_function_attribute(function, attribute, shared_memory_bytes as i32)?;
            let kernel = CudaKernel { module, function, block_dim, shared_memory_bytes, stream: self.stream.clone() };
            Ok(Box::new(kernel) as CompiledKernel)
        })
    }

    fn launch_kernel(
        &self,
        kernel: &CompiledKernel,
        grid_dim: [u32; 3],
        buffers: &[&DeviceMemory],
        scalars: &[u32],
    ) -> Result<()> {
        let kernel = downcast_handle::<CudaKernel>(&**kernel);
        let buffer_args = buffers.iter().map(|memory| ptr::from_ref(&memory.get_handle::<Allocation>().address).cast());
        let mut args: Vec<*const c_void> = buffer_args.chain([scalars.as_ptr().cast()]).collect();
        let mut pdl_attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };

        self.with_stream(|stream| {
            let config = sys::CUlaunchConfig {
                gridDimX: grid_dim[0],
                gridDimY: grid_dim[1],
                gridDimZ: grid_dim[2],
                blockDimX: kernel.block_dim,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: kernel.shared_memory_bytes,
                hStream: stream,
                attrs: &mut pdl_attribute,
                numAttrs: self.supports_pdl().into(),
            };
            // SAFETY: the kernel's signature and `args` are generated from the same `kernel_params!` struct. Each
            // operation checks the shapes of its operands, and its kernels stay within those shapes.
            unsafe { sys::cuLaunchKernelEx(&config, kernel.function, args.as_mut_ptr().cast(), ptr::null_mut()) }
                .result()
        })
    }

    /// CUDA submits each launch immediately, so none is ever pending.
    fn submit_pending(&self) {}

    fn supports_pdl(&self) -> bool {
        self.compute_capability >= MIN_PDL_COMPUTE_CAPABILITY
    }

    fn get_free_bytes(&self) -> Option<usize> {
        match self.stream.context().mem_get_info() {
            Ok((free_bytes, _)) => Some(free_bytes),
            Err(error) => {
                tracing::warn!(%error, "cannot query the GPU's free memory");
                None
            }
        }
    }
}

// cudarc returns an error that is passed to `record_err` from the next call that binds the context.

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the free is ordered after every use, since only this stream uses the allocation.
        let free_allocation = |()| unsafe { result::free_async(self.address, self.stream.cu_stream()) };
        self.stream.context().record_err(self.stream.context().bind_to_thread().and_then(free_allocation));
    }
}

impl Drop for CudaKernel {
    fn drop(&mut self) {
        // SAFETY: the stream is synchronized first, so no launch of the kernel is still running.
        let unload_module = |()| unsafe { result::module::unload(self.module) };
        self.stream.context().record_err(self.stream.synchronize().and_then(unload_module));
    }
}
