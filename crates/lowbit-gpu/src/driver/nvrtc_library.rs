//! Loads NVRTC at run time, and calls it.
//!
//! cudarc's loader is not used, because it derives the Windows file name from the one CUDA version that it was built for.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use libloading::Library;

/// NVRTC 13 and 12. Every minor version has the file name of version `.0`.
const LIBRARY_NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"]
};
const NVRTC_SUCCESS: Status = 0;

/// `nvrtcResult`
type Status = c_int;
/// `nvrtcProgram`
type Program = *mut c_void;
type StringArray = *const *const c_char;

/// The functions of `nvrtc.h` that compile a program.
pub struct Nvrtc {
    create_program:
        unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, StringArray, StringArray) -> Status,
    compile_program: unsafe extern "C" fn(Program, c_int, StringArray) -> Status,
    destroy_program: unsafe extern "C" fn(*mut Program) -> Status,
    get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
    cubin: OutputGetter,
    log: OutputGetter,
    /// Keeps the function pointers valid.
    _library: Library,
}

/// The two functions that read one output of a program.
struct OutputGetter {
    get_size: unsafe extern "C" fn(Program, *mut usize) -> Status,
    get_bytes: unsafe extern "C" fn(Program, *mut c_char) -> Status,
}

impl Nvrtc {
    /// Returns the library, which is loaded on the first call, or `None` if it is not on the library path.
    pub fn find_library() -> Option<&'static Self> {
        static LIBRARY: LazyLock<Option<Nvrtc>> = LazyLock::new(|| {
            LIBRARY_NAMES.iter().find_map(|name| {
                Nvrtc::load_library(name).inspect_err(|error| tracing::debug!(name, ?error, "cannot load NVRTC")).ok()
            })
        });
        LIBRARY.as_ref()
    }

    fn load_library(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: NVRTC's initializers have no preconditions, and each field has its symbol's type in `nvrtc.h`.
        unsafe {
            let library = Library::new(name)?;
            Ok(Self {
                create_program: *library.get("nvrtcCreateProgram")?,
                compile_program: *library.get("nvrtcCompileProgram")?,
                destroy_program: *library.get("nvrtcDestroyProgram")?,
                get_error_string: *library.get("nvrtcGetErrorString")?,
                cubin: OutputGetter {
                    get_size: *library.get("nvrtcGetCUBINSize")?,
                    get_bytes: *library.get("nvrtcGetCUBIN")?,
                },
                log: OutputGetter {
                    get_size: *library.get("nvrtcGetProgramLogSize")?,
                    get_bytes: *library.get("nvrtcGetProgramLog")?,
                },
                _library: library,
            })
        }
    }

    /// Compiles `code` to a cubin. An error has NVRTC's status and the compiler's log.
    pub fn compile_cubin(&self, code: &CStr, options: &[&CStr]) -> Result<Vec<u8>, String> {
        let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let mut program = ptr::null_mut();

        // SAFETY: the strings outlive every call, the name and the empty header lists may be null, and `program` is
        // used only between its creation and its destruction.
        unsafe {
            let status = (self.create_program)(&mut program, code.as_ptr(), ptr::null(), 0, ptr::null(), ptr::null());
            self.check_status(status)?;

            let status = (self.compile_program)(program, options.len() as c_int, options.as_ptr());
            let cubin = self.check_status(status).and_then(|()| self.read_output(program, &self.cubin));
            let cubin = cubin.map_err(|error| match self.read_output(program, &self.log) {
                Ok(log) => format!("{error}: {}", String::from_utf8_lossy(&log).trim_end_matches('\0')),
                Err(log_error) => format!("{error}; the log is unavailable: {log_error}"),
            });
            self.check_status((self.destroy_program)(&mut program))?;
            cubin
        }
    }

    /// # Safety
    ///
    /// `program` must have been created by this library, and not destroyed.
    unsafe fn read_output(&self, program: Program, getter: &OutputGetter) -> Result<Vec<u8>, String> {
        let mut byte_count = 0;
        // SAFETY: the caller guarantees `program`, and `bytes` has the size that NVRTC reports.
        unsafe {
            self.check_status((getter.get_size)(program, &mut byte_count))?;
            let mut bytes = vec![0u8; byte_count];
            self.check_status((getter.get_bytes)(program, bytes.as_mut_ptr().cast()))?;
            Ok(bytes)
        }
    }

    fn check_status(&self, status: Status) -> Result<(), String> {
        if status == NVRTC_SUCCESS {
            return Ok(());
        }
        // SAFETY: the function returns a static string for every status.
        let name = unsafe { CStr::from_ptr((self.get_error_string)(status)) };
        Err(format!("NVRTC returned {}", name.to_string_lossy()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC on the library path"]
    fn nvrtc_returns_a_cubin_or_the_compiler_log() {
        let compile_code = |code| Nvrtc::find_library().unwrap().compile_cubin(code, &[c"--gpu-architecture=sm_80"]);
        assert!(compile_code(c"__global__ void kernel() {}").unwrap().starts_with(b"\x7fELF"));

        let message = compile_code(c"__global__ void kernel() { undeclared_name; }").unwrap_err();
        assert!(message.contains("NVRTC_ERROR_COMPILATION") && message.contains("undeclared_name"), "{message}");
    }
}
