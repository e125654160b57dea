//! Converts lowbit's NVFP4 checkpoint to another engine's [`Dialect`], without changing any code or block scale.

mod gguf;
mod input_scale;
mod safetensors;

use std::path::{Path, PathBuf};

use lowbit_formats::checkpoint::dialect::Producer;
use lowbit_formats::{Error, Format, Result, WeightSource};
use lowbit_llm::ModelFiles;

use crate::dialect::Dialect;
use crate::tensors::InputAbsmaxMap;

impl Dialect {
    /// Returns an error that gives the reason if this dialect cannot represent `source`. No weights are read.
    pub fn check_model(self, source: &ModelFiles) -> Result<()> {
        if source.is_gguf() {
            let message = format!("a GGUF file cannot be exported as {self}; use the safetensors model");
            return Err(Error::file(&source.path, message));
        }
        match self {
            Self::ModelOpt | Self::CompressedTensors => safetensors::check_model(self, source),
            Self::Gguf => source.describe_for_gguf().map(drop),
        }
    }

    /// Writes the model into the empty `output_directory`, syncs it to disk, and returns the path that loads it.
    ///
    /// `quantized` is `source` with each decoder matrix either in NVFP4 or unquantized, and with a tensor scale of 1
    /// [where that is required](Self::requires_unit_tensor_scale). `input_absmax` maps each NVFP4 matrix's module name
    /// to its largest input magnitude. If it is given, the output specifies NVFP4 activations.
    pub fn export_model(
        self,
        source: &ModelFiles,
        quantized: &ModelFiles,
        input_absmax: Option<&InputAbsmaxMap>,
        output_directory: &Path,
    ) -> Result<PathBuf> {
        self.check_model(source)?;
        let tensors = quantized.list_tensors(None, true)?;
        for tensor in tensors.iter().filter(|tensor| tensor.kind.is_layer_matrix()) {
            let format = tensor.info.format;
            let has_ignored_scale =
                self.requires_unit_tensor_scale(&source.config, tensor) && tensor.stored.info().tensor_scale != 1.0;
            let violation = match format {
                Format::Nvfp4 if has_ignored_scale => {
                    Some("its tensor scale is not 1, and other engines would ignore it")
                }
                Format::Nvfp4 => self.find_width_violation(tensor.info.column_count),
                _ => (!format.is_float()).then_some("only NVFP4 and float formats are supported"),
            };
            if let Some(reason) = violation {
                return Err(tensor.stored.make_error(format!("cannot be {format} in {self}: {reason}")));
            }
        }

        let producer = match self {
            Self::ModelOpt => Producer::ModelOpt,
            Self::CompressedTensors => Producer::CompressedTensors,
            Self::Gguf => return gguf::export_model(source, &tensors, input_absmax, output_directory),
        };
        safetensors::export_model(producer, source, tensors, input_absmax, output_directory)?;
        Ok(output_directory.to_owned())
    }
}
