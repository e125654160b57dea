//! Conversion of lowbit's errors to Python exceptions.

use pyo3::PyErr;
use pyo3::exceptions::{PyException, PyValueError};

pyo3::create_exception!(lowbit, Error, PyException, "A file, a download or the device failed.");

/// Converts errors in the caller's arguments to `ValueError`, and all others to `lowbit.Error`.
pub fn to_python_error(error: lowbit::Error) -> PyErr {
    match &error {
        lowbit::Error::Input(_) | lowbit::Error::ContextExceeded { .. } => PyValueError::new_err(error.to_string()),
        lowbit::Error::File { message, .. } if message.ends_with(lowbit::FORCE_HINT) => {
            Error::new_err(format!("{error} with force=True"))
        }
        _ => Error::new_err(error.to_string()),
    }
}
