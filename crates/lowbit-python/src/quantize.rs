//! `lowbit.quantize`

use std::path::PathBuf;

use lowbit::{Budget, Calibration, LoadOptions, Recipe};
use pyo3::prelude::*;

use crate::convert::{build_load_options, parse_quant, to_model_name};
use crate::worker::run_interruptible;

/// Writes a quantized copy of a float model to the new directory `output`, and returns its size and quality.
///
/// After Ctrl-C, the same call resumes the run.
#[pyfunction]
#[pyo3(signature = (model, output, *, lora=None, format=None, calibrate=None, bits=None, threads=None))]
#[expect(clippy::too_many_arguments)]
pub fn quantize<'py>(
    py: Python<'py>,
    model: PathBuf,
    output: PathBuf,
    lora: Option<PathBuf>,
    format: Option<&str>,
    calibrate: Option<PathBuf>,
    bits: Option<f64>,
    threads: Option<usize>,
) -> PyResult<Bound<'py, PyAny>> {
    let quant = format.map(parse_quant).transpose()?;
    let calibration = calibrate.map(Calibration::from_argument).unwrap_or_default();
    let recipe = Recipe::with_budget(quant, bits.map(Budget::Bits), calibration);
    let name = to_model_name(model)?;
    let lora = lora.map(to_model_name).transpose()?;

    let report = run_interruptible(py, move |token| {
        let options =
            LoadOptions { lora, progress: Some(token.into_progress_callback()), ..build_load_options(threads, false) };
        lowbit::quantize(&name, &output, &recipe, &options)
    })?;
    let metrics = serde_json::json!({
        "bits_per_weight": report.summary.bits_per_weight(),
        "file_bytes": report.file_bytes,
        "kl": report.reference_metrics.kl_divergence,
        "top1": report.reference_metrics.top1_agreement,
    });
    Ok(pythonize::pythonize(py, &metrics)?)
}
