//! The native module of the Python package. It converts arguments and results, and has no logic of its own.

mod bit1;
mod chat;
mod convert;
mod error;
mod model;
mod quantize;
mod search;
mod splats;
mod stream;
mod worker;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::bit1::Bit1;
    #[pymodule_export]
    use crate::error::Error;
    #[pymodule_export]
    use crate::model::Model;
    #[pymodule_export]
    use crate::quantize::quantize;
    #[pymodule_export]
    use crate::search::{Encoder, Fanout, Search};
    #[pymodule_export]
    use crate::splats::{Splats, splat};
    #[pymodule_export]
    use crate::stream::Stream;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn initialize_module(_module: &Bound<PyModule>) -> PyResult<()> {
        lowbit::cli::initialize_logging();
        Ok(())
    }

    /// Runs a `lowbit` command line, and returns its exit status.
    #[pyfunction]
    fn run_command(py: Python, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| lowbit::cli::main(arguments))
    }
}
