//! Exports a GGUF file with the same layout as llama.cpp's converter produces.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lowbit_formats::gguf::{self, OutputTensor};
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, QuantizedView, Result, WeightSource};
use lowbit_llm::{ModelFiles, Tensor, TensorKind};
use serde_json::json;

use super::input_scale::compute_input_scale;
use crate::tensors::InputAbsmaxMap;

const FILE_NAME: &str = "model.gguf";
/// llama.cpp's `general.file_type` for a file that is mostly NVFP4.
const NVFP4_FILE_TYPE: u32 = 39;
const QUANTIZATION_VERSION: u32 = 2;
/// The suffix of the vector that scales a matrix, or each matrix of a stack.
const SCALE_SUFFIX: &str = ".scale";

/// Writes the quantized `tensors` of `source` as a GGUF file in `output_directory`, and returns its path.
pub fn export_model(
    source: &ModelFiles,
    tensors: &[Tensor],
    input_absmax: Option<&InputAbsmaxMap>,
    output_directory: &Path,
) -> Result<PathBuf> {
    let description = source.describe_for_gguf()?;
    let settings = description.setting_tensors.iter();
    let mut output_tensors =
        Vec::from_iter(settings.map(|tensor| make_f32_vector(tensor.name.clone(), &tensor.values)));
    let mut scale_vectors = BTreeMap::new();
    let mut nvfp4_names = Vec::new();
    for exported in description.arrange_tensors(tensors)? {
        let name = exported.get_gguf_tensor_name();
        let module = exported.name.clone();
        let shape = exported.shape.clone();
        let parts = exported.into_parts()?;
        if name.ends_with(SCALE_SUFFIX) {
            multiply_scales(&mut scale_vectors, name, read_vector(&parts[0])?);
            continue;
        }

        let weights = parts.iter().map(open_weights).collect::<Result<Vec<_>>>()?;
        if parts[0].info.format == Format::Nvfp4 {
            nvfp4_names.push(name.clone());
        }
        if parts[0].info.format == Format::Nvfp4 && source.config.has_gguf_tensor_scale(&parts[0]) {
            let tensor_scales = weights.iter().map(|part| part.info().tensor_scale).collect();
            multiply_scales(&mut scale_vectors, format!("{module}{SCALE_SUFFIX}"), tensor_scales);
            let input_scales = parts.iter().map(|part| compute_input_scale(part, input_absmax));
            if let Some(input_scales) = input_scales.collect::<Result<Option<Vec<_>>>>()? {
                output_tensors.push(make_f32_vector(format!("{module}.input_scale"), &input_scales));
            }
        }
        output_tensors.push(OutputTensor { name, shape, parts: weights });
    }
    output_tensors.extend(scale_vectors.into_iter().map(|(name, scales)| make_f32_vector(name, &scales)));

    let mut metadata = description.metadata;
    metadata.insert("general.type".into(), json!("model"));
    metadata.insert("general.file_type".into(), json!(NVFP4_FILE_TYPE));
    metadata.insert("general.quantization_version".into(), json!(QUANTIZATION_VERSION));
    // llama.cpp quantizes activations to 4 bits on GPUs that support it, unless `prec_a4` is false.
    if input_absmax.is_none() && !nvfp4_names.is_empty() {
        metadata.insert("general.tensor_extra.name".into(), json!(nvfp4_names));
        metadata.insert("general.tensor_extra.prec_a4".into(), json!(vec![false; nvfp4_names.len()]));
    }

    let path = output_directory.join(FILE_NAME);
    gguf::write_file(&path, &metadata, &output_tensors)?;
    Ok(path)
}

/// Sets the vector `name` to `scales`, times any that it has already. Gemma 4's learned scale of each expert has the
/// same name as the tensor scales of the experts' down projections.
fn multiply_scales(vectors: &mut BTreeMap<String, Vec<f32>>, name: String, scales: Vec<f32>) {
    let products = vectors.entry(name).or_insert_with(|| vec![1.0; scales.len()]);
    products.iter_mut().zip(scales).for_each(|(product, scale)| *product *= scale);
}

/// Returns the rows of `tensor` in a format that llama.cpp expects. A vector has one row per element.
fn open_weights(tensor: &Tensor) -> Result<Box<dyn WeightSource>> {
    let is_writable = gguf::is_writable(tensor.info.format, tensor.info.column_count);
    Ok(match tensor.kind {
        TensorKind::Vector => Box::new(make_f32_column(&read_vector(tensor)?)),
        kind if kind != TensorKind::Router && is_writable => Box::new(tensor.open()?),
        _ => Box::new(QuantizedView::new(tensor.stored.clone(), Format::F32)?),
    })
}

/// Reads the values that GGUF stores for the vector `tensor`.
fn read_vector(tensor: &Tensor) -> Result<Vec<f32>> {
    let values = tensor.stored.read_rows(0..1)?.dequantize().into_iter();
    Ok(values.map(|value| tensor.gguf_transform.map_or(value, |transform| transform.apply(value))).collect())
}

fn make_f32_vector(name: String, values: &[f32]) -> OutputTensor {
    OutputTensor { name, shape: vec![values.len()], parts: vec![Box::new(make_f32_column(values))] }
}

fn make_f32_column(values: &[f32]) -> QuantizedRows {
    let info = MatrixInfo { format: Format::F32, row_count: values.len(), column_count: 1, tensor_scale: 1.0 };
    QuantizedRows::quantize(info, values)
}
