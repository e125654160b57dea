//! Writes quantized copies of a model, to a directory that the caller names or to the model cache.

use std::path::Path;

use lowbit_compute::Cpu;
use lowbit_formats::{Error, Result, WeightSource};
use lowbit_llm::ModelFiles;
use lowbit_quantize::{QuantizationJob, Recipe, Report};
use lowbit_storage::{check_output_directory, ensure_cache_entry};

use crate::model::resolve_model_files;
use crate::model_cache::locate_cache_entry;
use crate::{Backend, LoadOptions};

/// Quantizes `model` on the CPU, and atomically creates `output_directory` with the result.
///
/// Only the adapter, the thread count, the instruction set and the progress callback of `options` are used. If the job
/// is cancelled or its process is killed, the same call resumes it and writes identical bytes. The interrupted calibration of
/// another job with the same `output_directory` is kept, and is an error.
pub fn quantize(model: &str, output_directory: &Path, recipe: &Recipe, options: &LoadOptions) -> Result<Report> {
    quantize_on::<Cpu>(model, output_directory, recipe, options)
}

/// Like [`quantize`], but runs the forward passes on the device `D`. GPTQ itself always runs on the CPU.
pub fn quantize_on<D: Backend>(
    model: &str,
    output_directory: &Path,
    recipe: &Recipe,
    options: &LoadOptions,
) -> Result<Report> {
    // These checks precede the download of the model.
    recipe.validate_settings()?;
    check_output_directory(output_directory)?;

    let source = resolve_model_files(model, options)?;
    run_quantization_job::<D>(model, &source, output_directory, recipe, options)
}

fn run_quantization_job<D: Backend>(
    model: &str,
    source: &ModelFiles,
    output_directory: &Path,
    recipe: &Recipe,
    options: &LoadOptions,
) -> Result<Report> {
    // A model that is not a local path has the form `repo_id[@revision]`.
    let repo_id = if Path::new(model).exists() { None } else { model.split('@').next() };
    let open_device = &|is_precise| D::open(&options.clone().with_precise(is_precise));
    let progress = &options.progress.clone().unwrap_or_default();
    let job = QuantizationJob { source, repo_id, recipe, open_device, progress };
    options.cpu.build_rayon_pool()?.install(|| job.run(output_directory))
}

/// Opens the calibrated copy of `source` in the model cache, creating it first if it is missing.
///
/// Returns `None` if `options` require no calibration, or if `source` is already in the requested format.
pub(crate) fn open_calibrated_copy<D: Backend>(
    model: &str,
    source: &ModelFiles,
    options: &LoadOptions,
) -> Result<Option<ModelFiles>> {
    let Some(recipe) = options.build_recipe() else { return Ok(None) };
    recipe.validate_settings()?;
    if !recipe.is_calibrated() {
        return Ok(None);
    }

    // Listing the tensors fails if the model is already quantized to a different format.
    let tensors = source.list_tensors(options.quant, true)?;
    let mut matrices = tensors.iter().filter(|tensor| tensor.kind.is_layer_matrix());
    if matrices.all(|matrix| matrix.stored.info().format == matrix.info.format) {
        return Ok(None);
    }
    if source.is_gguf() {
        let message = "a GGUF file cannot be calibrated; use the safetensors model, or set calibration to none";
        return Err(Error::file(&source.path, message));
    }

    let model_directory = locate_cache_entry(source, &recipe, options)?;
    ensure_cache_entry(&model_directory, &options.progress.clone().unwrap_or_default(), || {
        run_quantization_job::<D>(model, source, &model_directory, &recipe, options).map(drop)
    })?;

    ModelFiles::open(&model_directory).map(Some).map_err(|error| Error::File {
        path: model_directory,
        message: format!("the cached model is corrupt, and is safe to delete: {error}"),
        source: Some(error.into()),
    })
}
