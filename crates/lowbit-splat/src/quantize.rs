//! Writes a copy of a model whose transformer blocks are quantized.

use std::io::Write;
use std::path::Path;

use lowbit_formats::checkpoint::{CheckpointEntry, CheckpointWriter};
use lowbit_formats::files::{CONFIG_FILE, MODEL_CARD_FILE};
use lowbit_formats::{Format, QuantizedView, Result, WeightSource};
use lowbit_storage::{check_output_directory, write_atomically};

use crate::component::Component;
use crate::config::Config;
use crate::model::Model;
use crate::networks::loader::is_block_projection;

/// The prefixes of the VAE's decoder, which lowbit never runs.
const UNUSED_VAE_PREFIXES: [&str; 2] = ["decoder.", "post_quant_conv."];

struct OutputTensor {
    entry: CheckpointEntry,
    weights: QuantizedView,
}

impl Model {
    /// Writes a quantized copy into the empty `output_directory`, in the format of [`Model::with_quant`] or else int8.
    ///
    /// Convolutions, small layers and the LoRA keep their stored format, because loading folds them into other layers.
    pub fn write_quantized(&self, output_directory: &Path) -> Result<()> {
        check_output_directory(output_directory)?;
        let format = self.quant.unwrap_or(Format::Int8);
        for &component in self.files.keys() {
            let tensors = self.list_output_tensors(component, format)?;
            let entries = Vec::from_iter(tensors.iter().map(|tensor| tensor.entry.clone()));
            let writer = CheckpointWriter::open(&output_directory.join(component.file_name()), &entries)?;
            tensors.iter().try_for_each(|tensor| writer.write_matrix(&tensor.entry, &tensor.weights))?;
            writer.sync()?;
        }

        let config = Config { variant: Some(self.variant), ..self.config };
        write_atomically(&output_directory.join(CONFIG_FILE), |file| Ok(serde_json::to_writer_pretty(file, &config)?))?;

        let licenses = String::from_iter(self.variant.list_licenses().map(|license| format!("- {license}\n")));
        let model_card = format!(
            "# {} in {format}\n\nQuantized by lowbit. Include these licenses when redistributing it:\n\n{licenses}",
            self.variant
        );
        write_atomically(&output_directory.join(MODEL_CARD_FILE), |mut file| file.write_all(model_card.as_bytes()))
    }

    fn list_output_tensors(&self, component: Component, format: Format) -> Result<Vec<OutputTensor>> {
        let checkpoint = &self.files[&component].checkpoint;
        let prefix = self.get_tensor_prefix(component).map(|prefix| format!("{prefix}.")).unwrap_or_default();

        let mut tensors = Vec::new();
        for full_name in checkpoint.tensor_names() {
            let Some(name) = full_name.strip_prefix(&prefix) else { continue };
            let module = name.rsplit_once('.').map_or("", |(module, _)| module);
            let tensor = checkpoint.get_tensor(full_name)?;
            if is_block_projection(module) && !tensor.is_float() {
                return Err(tensor.make_error("is already quantized; quantize the float model instead"));
            }
            let is_unused =
                component == Component::Vae && UNUSED_VAE_PREFIXES.iter().any(|unused| name.starts_with(unused));
            if is_unused || !tensor.is_float() || tensor.shape().contains(&0) {
                continue;
            }

            let stored = checkpoint.get_flattened_matrix(full_name, 1)?;
            let is_quantized = is_block_projection(module) && name.ends_with(".weight");
            let output_format = if is_quantized { format } else { stored.info().format };
            let weights = QuantizedView::new(stored, output_format)?;
            let entry = CheckpointEntry {
                name: if is_quantized { module } else { name }.into(),
                info: weights.info(),
                shape: (!is_quantized).then(|| tensor.shape().to_vec()),
            };
            tensors.push(OutputTensor { entry, weights });
        }
        Ok(tensors)
    }
}
