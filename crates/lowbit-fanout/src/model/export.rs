//! Converts a safetensors training checkpoint to a B1FO file.

use std::path::Path;

use lowbit_formats::checkpoint::{SafetensorsFile, TensorRef};
use lowbit_formats::{InFile, Result};
use lowbit_storage::OutputPolicy;
use safetensors::Dtype;

use super::output::ModelOutput;
use super::settings::ModelSettings;
use super::shape::{BITS_PER_WORD, Shape, TensorSpec};
use super::weights::{Weights, encode_tensor};

/// The end of the error message for a checkpoint whose head count is unknown. The CLI appends its flag.
pub const HEAD_COUNT_HINT: &str = "specify the number of heads";
/// Trained weights cluster around zero. Offset-binary int4 codes that are read as two's complement cluster at both ends
/// of the range instead, so their mean magnitude exceeds this.
const MAX_MEAN_INT4_MAGNITUDE: usize = 5;

impl Weights {
    /// The prefix of a checkpoint's tensor names, before the [`TensorSpec::name`].
    pub const TENSOR_PREFIX: &str = "backbone.";
    /// The metadata key of the head count, the only dimension that no tensor shape determines.
    pub const HEAD_COUNT_KEY: &str = "heads";

    /// Reads and binarizes the checkpoint at `path`. `head_count` is required unless the metadata has it.
    pub fn from_checkpoint(path: &Path, head_count: Option<usize>) -> Result<Self> {
        let checkpoint = CheckpointReader { file: SafetensorsFile::open(path)? };
        Self::new(checkpoint.infer_shape(head_count)?, path, |spec| checkpoint.read_words(spec))
    }
}

/// Writes a checkpoint as a B1FO file, and returns the file's size in bytes. If the checkpoint's metadata has
/// [`ModelSettings`], they are written to the sidecar file. `policy` decides which existing file may be replaced, and
/// the checkpoint never is.
pub fn export_checkpoint(
    checkpoint_path: &Path,
    head_count: Option<usize>,
    output_path: &Path,
    policy: OutputPolicy,
) -> Result<usize> {
    let policy = policy.with_inputs([checkpoint_path]);
    let output = ModelOutput::new(policy.plan_file(output_path, Weights::FILE_KIND)?, policy)?;
    let weights = Weights::from_checkpoint(checkpoint_path, head_count)?;
    let checkpoint = SafetensorsFile::open(checkpoint_path)?;
    let settings = checkpoint.get_metadata(ModelSettings::METADATA_KEY).map(serde_json::from_str);

    output.write(&weights, settings.transpose().in_file(checkpoint_path)?.as_ref())?;
    Ok(weights.shape().file_bytes() as usize)
}

/// Looks up a checkpoint's tensors by their names without [`Weights::TENSOR_PREFIX`].
struct CheckpointReader {
    file: SafetensorsFile,
}

impl CheckpointReader {
    fn find_tensor(&self, name: &str) -> Option<TensorRef<'_>> {
        self.file.find_tensor(&format!("{}{name}", Weights::TENSOR_PREFIX))
    }

    fn get_tensor(&self, name: &str) -> Result<TensorRef<'_>> {
        self.file.get_tensor(&format!("{}{name}", Weights::TENSOR_PREFIX))
    }

    /// Returns the bit-packed form of the weight `name`, if the checkpoint has one.
    fn find_packed_weight(&self, name: &str) -> Option<TensorRef<'_>> {
        self.find_tensor(&format!("{}packed_weight", name.strip_suffix("weight")?))
    }

    fn get_row_count(&self, name: &str) -> Result<usize> {
        let tensor = self.find_packed_weight(name).map_or_else(|| self.get_tensor(name), Ok)?;
        Ok(tensor.shape().first().copied().unwrap_or(0))
    }

    fn infer_shape(&self, requested_head_count: Option<usize>) -> Result<Shape> {
        let position = self.get_tensor("position")?;
        let &[.., direction_count, hidden_size] = position.shape() else {
            return Err(position.make_error("must have the shape [direction_count, hidden_size]"));
        };

        let parse_layer_index = |name: &str| {
            name.strip_prefix(Weights::TENSOR_PREFIX)?.strip_prefix("layers.")?.split('.').next()?.parse::<usize>().ok()
        };
        let last_layer_index = self.file.tensor_names().filter_map(parse_layer_index).max();
        Ok(Shape {
            hidden_size,
            embedding_size: self.get_row_count("output_projection.bias")?,
            layer_count: last_layer_index.map_or(0, |index| index.saturating_add(1)),
            head_count: self.resolve_head_count(requested_head_count)?,
            intermediate_size: self.get_row_count("layers.0.mlp.fc1.linear.weight")?,
            direction_count,
        })
    }

    fn resolve_head_count(&self, requested: Option<usize>) -> Result<usize> {
        let stored = self.file.get_metadata(Weights::HEAD_COUNT_KEY).and_then(|text| text.trim().parse().ok());
        match (requested, stored) {
            (Some(requested), Some(stored)) if requested != stored => {
                Err(self.file.make_error(format!("its metadata has {stored} heads, not {requested}")))
            }
            (Some(head_count), _) | (None, Some(head_count)) => Ok(head_count),
            (None, None) => {
                Err(self.file.make_error(format!("its metadata has no valid head count; {HEAD_COUNT_HINT}")))
            }
        }
    }

    /// Reads one tensor, in any of the supported encodings, as the words that a B1FO file stores.
    fn read_words(&self, spec: &TensorSpec) -> Result<Vec<u32>> {
        let TensorSpec { name, shape, is_binary } = spec;
        if *is_binary && let Some(packed) = self.find_packed_weight(name) {
            return packed.require_shape(&[shape[0], shape[1] / BITS_PER_WORD])?.read_values(&[Dtype::U32, Dtype::I32]);
        }

        let values = match self.find_tensor(&format!("{name}.packed")) {
            Some(packed) => dequantize_int4(packed, self.get_tensor(&format!("{name}.scale"))?, shape)?,
            // The bias of a binary layer is optional.
            None if name.ends_with(".linear.bias") && self.find_tensor(name).is_none() => vec![0.0; shape[0]],
            None => self.get_tensor(name)?.require_shape(shape)?.read_floats()?,
        };
        if values.iter().any(|value| value.is_nan()) {
            return Err(self.file.make_error(format!("{name} has a value that is NaN")));
        }
        Ok(encode_tensor(spec, &values))
    }
}

/// Dequantizes two's-complement int4 codes, low nibble first. The scales are per tensor, per row, or per equal-sized
/// group within a row.
fn dequantize_int4(packed_tensor: TensorRef, scale_tensor: TensorRef, shape: &[usize]) -> Result<Vec<f32>> {
    let bytes = packed_tensor.read_values::<i8>(&[Dtype::U8, Dtype::I8])?;
    let scales = scale_tensor.read_floats()?;
    let weight_count: usize = shape.iter().product();
    if 2 * bytes.len() != weight_count {
        return Err(packed_tensor.make_error(format!("has {} bytes for {weight_count} 4-bit weights", bytes.len())));
    }
    if !weight_count.is_multiple_of(scales.len()) || scales.len() > 1 && !scales.len().is_multiple_of(shape[0]) {
        let message = format!("has {} scales, which do not fit the shape {shape:?}", scales.len());
        return Err(scale_tensor.make_error(message));
    }

    let codes = Vec::from_iter(bytes.iter().flat_map(|byte| [byte << 4 >> 4, byte >> 4]));
    let total_magnitude = codes.iter().map(|code| usize::from(code.unsigned_abs())).sum::<usize>();
    if total_magnitude > MAX_MEAN_INT4_MAGNITUDE * weight_count {
        return Err(packed_tensor.make_error("appears to be offset by 8; lowbit reads int4 in two's complement"));
    }

    let groups = codes.chunks(weight_count / scales.len()).zip(scales);
    Ok(groups.flat_map(|(codes, scale)| codes.iter().map(move |&code| f32::from(code) * scale)).collect())
}
