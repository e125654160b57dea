//! `lowbit.Bit1`: a binary language model.

use std::path::PathBuf;
use std::sync::Arc;

use lowbit::{SamplingParams, bit1};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::convert::{build_cpu_options, parse_generate_options};
use crate::worker::run_interruptible;

/// A byte-level language model that uses no floating point.
#[pyclass(frozen, module = "lowbit")]
pub struct Bit1(Arc<bit1::Model>);

#[pymethods]
impl Bit1 {
    #[new]
    #[pyo3(signature = (path, *, threads=None))]
    fn new(py: Python, path: PathBuf, threads: Option<usize>) -> PyResult<Self> {
        let options = build_cpu_options(threads, false);
        run_interruptible(py, move |_| Ok(Self(bit1::Model::load(path, &options)?.into())))
    }

    /// Returns the bytes that follow `prompt`. Decoding is greedy unless a temperature or a filter is given.
    #[pyo3(signature = (prompt, **settings))]
    fn generate(&self, py: Python, prompt: &[u8], settings: Option<&Bound<PyDict>>) -> PyResult<Vec<u8>> {
        let model = self.0.clone();
        let prompt = prompt.to_vec();
        let options = parse_generate_options(settings, &SamplingParams::default())?;
        run_interruptible(py, move |token| {
            let mut bytes = Vec::new();
            for chunk in model.generate(&prompt, &options)?.take_while(|_| !token.is_cancelled()) {
                bytes.extend(chunk?);
            }
            Ok(bytes)
        })
    }

    /// Returns the model's cross-entropy on `text`, in bits per byte.
    fn bits_per_byte(&self, py: Python, text: &[u8]) -> PyResult<f64> {
        let model = self.0.clone();
        let text = text.to_vec();
        run_interruptible(py, move |_| model.bits_per_byte(&text))
    }
}
