//! Reads and writes a model's tensors: one safetensors file, the shards that an index lists, or GGUF files.

mod detect_format;
mod detect_integer;
pub mod dialect;
mod encoding;
mod gguf_tensor;
mod hadamard;
mod integer;
mod lora;
mod matrix_module;
mod quantization_config;
mod runtime_format;
mod safetensors_file;
mod shard_index;
mod stored_matrix;
mod tensor;
mod writer;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::gguf::Gguf;
use crate::{Error, MatrixInfo, Result};
use encoding::{Encoding, Operation};
pub use gguf_tensor::check_gguf_tensor_types;
use gguf_tensor::resolve_gguf_tensor;
pub use hadamard::HADAMARD_KEY_PREFIX;
use hadamard::HadamardDeclaration;
use matrix_module::{MatrixModule, StackPosition, find_codes};
pub use quantization_config::QuantizationConfig;
pub use runtime_format::QuantizedForm;
pub use safetensors_file::SafetensorsFile;
use safetensors_file::read_header;
pub use shard_index::{INDEX_FILE, ShardIndex, is_media_tensor};
pub use stored_matrix::StoredMatrix;
pub use tensor::TensorRef;
use tensor::{DataFile, Tensor, TensorMap};
pub use writer::{CheckpointEntry, CheckpointWriter};

/// The weight file of an unsharded checkpoint.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The suffixes of scales that only engines that statically quantize activations or the KV cache need.
const ACTIVATION_SCALE_SUFFIXES: [&str; 7] =
    ["input_scale", "input_global_scale", "activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"];

/// An open checkpoint. Opening it reads only the file headers.
pub struct Checkpoint {
    /// The path that errors name: the shard index, or else the first file.
    path: PathBuf,
    tensors: TensorMap,
    quantization_config: QuantizationConfig,
    hadamard: Option<HadamardDeclaration>,
    /// The multiplier of the low-rank update of each module that an adapter changes.
    lora_scales: HashMap<String, f32>,
    file_bytes: u64,
}

impl Checkpoint {
    /// Opens the checkpoint in `model_directory`. If it has a shard index, unlisted files and tensors are ignored.
    pub fn open(model_directory: &Path) -> Result<Self> {
        Self::open_shards(model_directory)?.with_hadamard(HadamardDeclaration::from_directory(model_directory)?)
    }

    fn open_shards(model_directory: &Path) -> Result<Self> {
        let quantization_config = QuantizationConfig::read(model_directory)?;
        let Some(ShardIndex { weight_map }) = ShardIndex::read(model_directory)? else {
            return Ok(Self { quantization_config, ..Self::open_file(&model_directory.join(WEIGHTS_FILE))? });
        };

        let mut tensors = Vec::new();
        let mut file_bytes = 0;
        for shard_name in BTreeSet::from_iter(weight_map.values()) {
            let path = model_directory.join(shard_name);
            if !path.exists() {
                return Err(Error::file(path, format!("this shard is missing, though {INDEX_FILE} lists it")));
            }
            let file = DataFile::open(&path)?;
            file_bytes += file.byte_count;
            let shard_tensors = read_header(&file)?.tensors.into_iter();
            tensors.extend(shard_tensors.filter(|tensor| weight_map.get(&tensor.name) == Some(shard_name)));
        }

        let checkpoint = Self::new(model_directory.join(INDEX_FILE), tensors, quantization_config, file_bytes);
        match weight_map.iter().find(|(name, _)| !checkpoint.has_tensor(name)) {
            Some((name, shard_name)) => Err(Error::file(
                model_directory.join(shard_name),
                format!("tensor {name} is missing, though {INDEX_FILE} maps it to this shard"),
            )),
            None => Ok(checkpoint),
        }
    }

    /// Opens a single safetensors file, without a config.
    pub fn open_file(path: &Path) -> Result<Self> {
        let file = DataFile::open(path)?;
        Ok(Self::new(path.into(), read_header(&file)?.tensors, QuantizationConfig::default(), file.byte_count))
    }

    /// Opens the tensors of a GGUF model, under their GGUF names.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let files = gguf.files.iter().map(|path| DataFile::open(path)).collect::<Result<Vec<_>>>()?;
        let tensors = gguf.tensors.iter().map(|entry| resolve_gguf_tensor(&files[entry.file_index], entry));
        let tensors = tensors.collect::<Result<_>>()?;
        let file_bytes = files.iter().map(|file| file.byte_count).sum();
        let checkpoint = Self::new(gguf.path.clone(), tensors, QuantizationConfig::default(), file_bytes);
        checkpoint.with_hadamard(HadamardDeclaration::from_gguf(gguf)?)
    }

    fn new(path: PathBuf, tensors: Vec<Tensor>, quantization_config: QuantizationConfig, file_bytes: u64) -> Self {
        let tensors = tensors.into_iter().map(|tensor| (tensor.name.clone(), Arc::new(tensor))).collect();
        Self { path, tensors, quantization_config, hadamard: None, lora_scales: HashMap::new(), file_bytes }
    }

    fn with_hadamard(self, hadamard: Option<HadamardDeclaration>) -> Result<Self> {
        if let Some(name) =
            hadamard.iter().flat_map(|hadamard| &hadamard.tensor_names).find(|name| !self.has_tensor(name))
        {
            return Err(
                self.make_error(format!("tensor {name} is missing, though a Hadamard transform is declared for it"))
            );
        }
        Ok(Self { hadamard, ..self })
    }

    /// The total size of the weight files.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    /// The quantization settings from the checkpoint's config files.
    pub fn quantization_config(&self) -> &QuantizationConfig {
        &self.quantization_config
    }

    /// Whether the checkpoint has the tensor `name`.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The tensor names, in sorted order.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Returns the tensor `name`, or an error if it is missing.
    pub fn get_tensor(&self, name: &str) -> Result<TensorRef<'_>> {
        self.require_tensor(name).map(|tensor| TensorRef(tensor))
    }

    /// Returns the tensor with one row per output feature of `module`: its packed codes, or else its `weight`.
    pub fn get_weight_tensor(&self, module: &str) -> Result<TensorRef<'_>> {
        match self.tensors.get(&format!("{module}.{}", dialect::WEIGHT_PACKED)) {
            Some(tensor) => Ok(TensorRef(tensor)),
            None => self.get_tensor(&format!("{module}.{}", dialect::WEIGHT)),
        }
    }

    /// Whether `module`, such as `lm_head`, has a weight tensor.
    pub fn has_matrix(&self, module: &str) -> bool {
        find_codes(&self.tensors, module).is_some()
    }

    /// Returns the `[row_count, column_count]` matrix of `module`. Its format is detected from its tensors.
    pub fn get_matrix(&self, module: &str, row_count: usize, column_count: usize) -> Result<StoredMatrix> {
        let module = self.describe_module(module, row_count, column_count);
        self.apply_weight_changes(&module, module.open_matrix()?)
    }

    /// Returns matrix `index` of a `module` that stacks its experts, with `shape` `[expert_count, rows, columns]`.
    pub fn get_stacked_matrix(&self, module: &str, index: usize, shape: [usize; 3]) -> Result<StoredMatrix> {
        let module = self.describe_stacked_module(module, index, shape);
        self.apply_weight_changes(&module, module.open_matrix()?)
    }

    /// Returns all matrices of a `module` with `shape` `[count, rows, columns]` as one matrix of `count * rows` rows.
    /// They must share one tensor scale.
    pub fn get_whole_stack(&self, module: &str, shape: [usize; 3]) -> Result<StoredMatrix> {
        let first = self.describe_stacked_module(module, 0, shape).open_matrix()?;
        if first.tensor_scale.as_ref().is_some_and(|scale| scale.tensor.element_count() > 1) {
            return Err(first.make_error("has a tensor scale for each of its matrices, which is not supported"));
        }
        Ok(StoredMatrix { info: MatrixInfo { row_count: shape[0] * shape[1], ..first.info }, ..first })
    }

    /// Like [`Self::get_stacked_matrix`], for gpt-oss's experts. They are either MXFP4 blocks, or floats that are stored
    /// as `[expert_count, columns, rows]`.
    pub fn get_input_major_matrix(&self, module: &str, index: usize, shape: [usize; 3]) -> Result<StoredMatrix> {
        let module = self.describe_stacked_module(module, index, shape);
        self.apply_weight_changes(&module, module.open_input_major_matrix()?)
    }

    /// Returns the float tensor `name`, whose shape must be `[length]`, as a matrix with one row.
    pub fn get_vector(&self, name: &str, length: usize) -> Result<StoredMatrix> {
        let vector = self.get_flattened_matrix(name, 0)?;
        if vector.codes.shape != [length] {
            return Err(vector.codes.make_shape_error(&[length]));
        }
        Ok(vector)
    }

    /// Returns the float tensor `name` as a matrix. Its first `row_axis_count` axes are flattened into the rows, and
    /// the remaining axes into the columns.
    pub fn get_flattened_matrix(&self, name: &str, row_axis_count: usize) -> Result<StoredMatrix> {
        let tensor = self.require_tensor(name)?;
        let (row_axes, column_axes) = tensor.shape.split_at(row_axis_count.min(tensor.shape.len()));
        let info = MatrixInfo {
            format: tensor.require_float_format()?,
            row_count: row_axes.iter().product(),
            column_count: column_axes.iter().product(),
            tensor_scale: 1.0,
        };
        self.invert_hadamard(StoredMatrix::new(info, tensor.clone(), Encoding::Native { scales: None }))
    }

    /// Returns an error for any tensor that is neither part of `used_matrices` nor accepted by `is_ignorable`, since
    /// skipping it could change the model's output.
    pub fn reject_unused_tensors<'a>(
        &self,
        used_matrices: impl Iterator<Item = &'a StoredMatrix>,
        is_ignorable: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let used_names: HashSet<&str> =
            used_matrices.flat_map(StoredMatrix::list_tensors).map(|tensor| tensor.name.as_str()).collect();
        for (name, tensor) in &self.tensors {
            if used_names.contains(name.as_str()) || is_ignorable(name) || self.has_no_effect(tensor)? {
                continue;
            }
            let message = match name.rsplit('.').next().unwrap_or_default() {
                "pre_quant_scale" => "is an AWQ input scale, which is not supported",
                "svdquant_lora_a" | "svdquant_lora_b" => "is an SVD side matrix, which is not supported",
                _ => "is not used by the model that its config describes",
            };
            return Err(tensor.make_error(message));
        }
        Ok(())
    }

    /// Creates an error that names the shard index, or else the first file.
    pub fn make_error(&self, message: impl Display) -> Error {
        Error::file(&self.path, message)
    }

    /// Whether the unused `tensor` is an activation scale, or the zero bias that AutoGPTQ gives every packed matrix.
    fn has_no_effect(&self, tensor: &Tensor) -> Result<bool> {
        match tensor.name.strip_suffix(".bias") {
            Some(module) if self.has_tensor(&format!("{module}.{}", dialect::QWEIGHT)) => {
                Ok(TensorRef(tensor).read_floats()?.iter().all(|&bias| bias == 0.0))
            }
            _ => Ok(ACTIVATION_SCALE_SUFFIXES.iter().any(|suffix| tensor.name.ends_with(suffix))),
        }
    }

    /// Returns the weights of `module`, given the `matrix` that its codes encode.
    fn apply_weight_changes(&self, module: &MatrixModule, matrix: StoredMatrix) -> Result<StoredMatrix> {
        let matrix = self.invert_hadamard(matrix)?;
        Ok(match self.lora_scales.get(module.name) {
            Some(&scale) => matrix.derive_matrix(Operation::MergeLora(module.open_lora_update(scale)?)),
            None => matrix,
        })
    }

    fn invert_hadamard(&self, matrix: StoredMatrix) -> Result<StoredMatrix> {
        match &self.hadamard {
            Some(hadamard) if hadamard.tensor_names.contains(&matrix.codes.name) => {
                let transform = hadamard.get_transform(matrix.info.column_count);
                Ok(matrix.restore_rows(transform.map_err(|message| matrix.make_error(message))?))
            }
            _ => Ok(matrix),
        }
    }

    fn require_tensor(&self, name: &str) -> Result<&Arc<Tensor>> {
        self.tensors.get(name).ok_or_else(|| self.make_error(format!("tensor {name} is missing")))
    }

    fn describe_module<'a>(&'a self, name: &'a str, row_count: usize, column_count: usize) -> MatrixModule<'a> {
        MatrixModule {
            checkpoint_path: &self.path,
            tensors: &self.tensors,
            quantization_config: &self.quantization_config,
            name,
            row_count,
            column_count,
            stack: None,
        }
    }

    fn describe_stacked_module<'a>(&'a self, name: &'a str, index: usize, shape: [usize; 3]) -> MatrixModule<'a> {
        let [expert_count, row_count, column_count] = shape;
        assert!(index < expert_count);
        let stack = Some(StackPosition { index, expert_count });
        MatrixModule { stack, ..self.describe_module(name, row_count, column_count) }
    }
}
