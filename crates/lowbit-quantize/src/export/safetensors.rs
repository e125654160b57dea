//! Exports the safetensors layouts of ModelOpt and compressed-tensors.

use std::path::Path;

use lowbit_formats::checkpoint::dialect::{MODELOPT_FILE, Nvfp4Scheme, Producer};
use lowbit_formats::checkpoint::{CheckpointEntry, CheckpointWriter, WEIGHTS_FILE};
use lowbit_formats::files::CONFIG_FILE;
use lowbit_formats::{Error, Format, Result};
use lowbit_llm::{ModelFiles, Tensor, TensorId, TensorKind, TensorRole};

use super::input_scale::compute_input_scale;
use crate::dialect::Dialect;
use crate::metadata_files::{write_metadata_files, write_synced_file};
use crate::tensors::{InputAbsmaxMap, is_embedding_or_lm_head};
use crate::weights_writer::make_checkpoint_entry;

/// The families for which transformers 5.27 reads only stacked experts, and initializes them randomly if there are none.
const MODEL_TYPES_WITHOUT_SEPARATE_EXPERTS: [&str; 1] = ["gemma4_text"];

/// Returns an error if `dialect` cannot represent the family or the expert shapes of `source`.
pub fn check_model(dialect: Dialect, source: &ModelFiles) -> Result<()> {
    let config = &source.config;
    let config_path = source.path.join(CONFIG_FILE);
    if !config.supports_nvfp4_export() {
        let message = format!("model_type {:?} cannot be written as {dialect}", config.model_type);
        return Err(Error::file(config_path, message));
    }

    let has_misread_experts =
        config.find_moe().is_some() && MODEL_TYPES_WITHOUT_SEPARATE_EXPERTS.contains(&&config.model_type[..]);
    if dialect == Dialect::CompressedTensors && has_misread_experts {
        let message = format!(
            "the experts of {:?} cannot be written as {dialect}: transformers would not load them",
            config.model_type
        );
        return Err(Error::file(config_path, message));
    }

    if config.layers.iter().any(|layer| layer.ngram_embedding.is_some()) {
        let message = format!("n-gram embeddings (ple_layer_ids) cannot be written as {dialect}");
        return Err(Error::file(config_path, message));
    }

    // Other engines run an expert's three matrices as one fused module, so none of them can stay unquantized.
    for column_count in config.find_moe().into_iter().flat_map(|moe| [config.hidden_size, moe.intermediate_size]) {
        if let Some(reason) = dialect.find_width_violation(column_count) {
            let message =
                format!("an expert with rows of {column_count} weights cannot be written as {dialect}: {reason}");
            return Err(Error::file(config_path, message));
        }
    }
    Ok(())
}

/// Writes the quantized `tensors` of `source`, with the config and tokenizer files, in the layout of `producer`.
pub fn export_model(
    producer: Producer,
    source: &ModelFiles,
    mut tensors: Vec<Tensor>,
    input_absmax: Option<&InputAbsmaxMap>,
    output_directory: &Path,
) -> Result<()> {
    // Other engines do not read lowbit's Int8 format, so the embeddings and the LM head are copied from the source.
    tensors.retain(|tensor| !is_token_table(tensor));
    tensors.extend(source.list_tensors(None, true)?.into_iter().filter(is_token_table));
    for tensor in &mut tensors {
        if !tensor.kind.is_layer_matrix() && !tensor.info.format.is_float() {
            tensor.info.format = Format::F32;
            tensor.info.tensor_scale = 1.0;
        }
    }
    let exported_tensors = source.config.arrange_published_tensors(tensors);
    let mut tensors = Vec::new();
    let mut entries = Vec::new();
    for exported in exported_tensors {
        let name = exported.name.clone();
        let tensor = exported.into_parts()?.remove(0);
        entries.push(CheckpointEntry { name, ..make_checkpoint_entry(&tensor) });
        tensors.push(tensor);
    }

    let scheme = Nvfp4Scheme { producer, has_input_scales: input_absmax.is_some() };
    let lm_head_name = source.config.get_tensor_name(TensorId::global(TensorRole::LmHead));
    let ignored_modules = list_ignored_modules(producer, &lm_head_name, &tensors, &entries);
    // The vision and audio encoders are not exported, and other engines would not load a multimodal model without them.
    let config = source.config.read_export_config(&source.path)?;
    write_metadata_files(
        source,
        config,
        &tensors,
        scheme.build_quantization_config(&ignored_modules),
        output_directory,
    )?;
    if let Some(modelopt_config) = scheme.build_modelopt_config(&ignored_modules) {
        write_synced_file(&output_directory.join(MODELOPT_FILE), format!("{modelopt_config:#}\n").as_bytes())?;
    }

    let writer = CheckpointWriter::open_with_scheme(&output_directory.join(WEIGHTS_FILE), &entries, scheme)?;
    for (tensor, entry) in tensors.iter().zip(&entries) {
        writer.write_matrix(entry, &tensor.open()?)?;
        if let Some(input_scale) = compute_input_scale(tensor, input_absmax)? {
            writer.write_input_scale(entry, input_scale)?;
        }
    }
    writer.sync()
}

/// Returns whether `tensor` is the LM head, the token embeddings or a further table of embeddings.
fn is_token_table(tensor: &Tensor) -> bool {
    is_embedding_or_lm_head(tensor) || tensor.kind == TensorKind::LookupTable
}

/// Returns the sorted names of the unquantized matrices, for the config's `ignore` list.
fn list_ignored_modules<'a>(
    producer: Producer,
    lm_head_name: &'a str,
    tensors: &[Tensor],
    entries: &'a [CheckpointEntry],
) -> Vec<&'a str> {
    // Other engines construct the LM head module even when its weights are tied to the embeddings.
    let mut modules = vec![lm_head_name];
    for (tensor, entry) in tensors.iter().zip(entries) {
        // compressed-tensors lists only linear layers, whereas ModelOpt also lists the embeddings.
        let is_listed =
            tensor.kind != TensorKind::Vector && (producer == Producer::ModelOpt || !is_token_table(tensor));
        if is_listed && tensor.info.format.is_float() {
            modules.push(&entry.name);
        }
    }
    modules.sort_unstable();
    modules.dedup();
    modules
}
