//! Conversion of Python arguments to lowbit's types, and of results to NumPy arrays.

use std::path::PathBuf;

use lowbit::{CpuOptions, GenerateOptions, GenerateOverrides, LoadOptions, Quant, SamplingParams};
use numpy::{PyArray1, PyArrayDyn, PyArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::de::DeserializeOwned;

use crate::error::to_python_error;

/// Converts a repository name or a path to a string.
pub fn to_model_name(model: PathBuf) -> PyResult<String> {
    model.into_os_string().into_string().map_err(|_| PyValueError::new_err("the model path must be valid UTF-8"))
}

pub fn build_cpu_options(threads: Option<usize>, precise: bool) -> CpuOptions {
    CpuOptions { threads, precise, isa: None }
}

/// Builds default load options with a CPU thread count, and a precision for every kind of device.
pub fn build_load_options(threads: Option<usize>, precise: bool) -> LoadOptions {
    LoadOptions { cpu: build_cpu_options(threads, precise), ..LoadOptions::default() }.with_precise(precise)
}

#[derive(Clone, Copy)]
pub enum DeviceKind {
    Cpu,
    Gpu,
}

impl DeviceKind {
    pub fn from_name(name: &str) -> PyResult<Self> {
        match name.to_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu),
            _ => Err(PyValueError::new_err(format!("device must be cpu or gpu, not {name}"))),
        }
    }
}

pub fn parse_quant(name: &str) -> PyResult<Quant> {
    let formats = [Quant::Nvfp4, Quant::Nf3, Quant::Int8, Quant::Hybrid];
    let quant = formats.into_iter().find(|quant| quant.to_string().eq_ignore_ascii_case(name));
    quant.ok_or_else(|| PyValueError::new_err(format!("the format must be nvfp4, nf3, int8 or hybrid, not {name}")))
}

/// Deserializes `value` through `json.dumps`, so that integer keys and NumPy values are accepted and NaN is rejected.
pub fn deserialize_value<T: DeserializeOwned>(value: &Bound<PyAny>) -> PyResult<T> {
    let py = value.py();
    let keywords = PyDict::new(py);
    keywords.set_item("allow_nan", false)?;
    keywords.set_item("default", py.import("operator")?.call_method1("methodcaller", ("tolist",))?)?;
    let json: String = py
        .import("json")?
        .call_method("dumps", (value,), Some(&keywords))
        .map_err(|error| PyValueError::new_err(format!("an argument is not JSON-serializable: {error}")))?
        .extract()?;
    serde_json::from_str(&json).map_err(|error| PyValueError::new_err(error.to_string()))
}

/// Applies the keyword arguments `settings` to a model's `defaults`.
pub fn parse_generate_options(
    settings: Option<&Bound<PyDict>>,
    defaults: &SamplingParams,
) -> PyResult<GenerateOptions> {
    let settings = settings.map(|settings| deserialize_value(settings)).transpose()?.unwrap_or_default();
    let overrides = GenerateOverrides::from_json(settings).map_err(to_python_error)?;
    Ok(overrides.apply_to_defaults(defaults))
}

pub type FloatArray<'py> = Bound<'py, PyArrayDyn<f32>>;

pub fn to_numpy<'py>(py: Python<'py>, values: Vec<f32>, shape: &[usize]) -> PyResult<FloatArray<'py>> {
    PyArray1::from_vec(py, values).reshape(shape)
}
