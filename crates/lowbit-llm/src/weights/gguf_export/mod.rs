//! Describes a model as a GGUF file. A setting that llama.cpp would reject or ignore is an error.
//!
//! An architecture's import defines its export. Of all the keys that could describe the model, those that the import
//! reads and llama.cpp implements are kept, and importing them must give the model's spec again.

mod compare;
mod metadata;
mod rope;
mod tensors;

use lowbit_formats::files::CONFIG_FILE;
use lowbit_formats::gguf::{Gguf, TensorEntry};
use lowbit_formats::{Error, Result};
use lowbit_text::{GenerationConfig, Tokenizer};
use serde_json::{Map, Value};

use super::export_layout::{ExportedTensor, group_tensors};
use super::files::ModelFiles;
use super::gguf_import;
use super::tensor::Tensor;
use crate::config::{GgufExport, GgufFeature};
use crate::spec::{ModelSpec, RecurrentSpec, TensorRole as Role, TokenMixer};
use compare::find_changed_setting;
use tensors::{list_qk_norm_tensors, reorder_tensor, split_kv_up_projections};

/// A model's config, tokenizer, chat template and sampling defaults, as a GGUF file stores them.
pub struct GgufDescription {
    /// The metadata keys and values.
    pub metadata: Map<String, Value>,
    /// The vectors that hold settings instead of weights.
    pub setting_tensors: Vec<SettingTensor>,
    /// The spec of the source checkpoint.
    source_spec: ModelSpec,
    /// The spec of the file, whose orders of RoPE channels and of value heads may differ.
    file_spec: ModelSpec,
}

/// A vector that holds settings, such as RoPE frequency divisors.
pub struct SettingTensor {
    /// The full tensor name.
    pub name: String,
    /// The elements.
    pub values: Vec<f32>,
}

impl GgufDescription {
    /// Converts the model's `tensors` to the names, shapes, orders and values that llama.cpp's converter writes.
    pub fn arrange_tensors(&self, tensors: &[Tensor]) -> Result<Vec<ExportedTensor>> {
        let reordered = tensors.iter().map(|tensor| reorder_tensor(tensor, &self.source_spec, &self.file_spec));
        let tensors = split_kv_up_projections(reordered.collect::<Result<_>>()?, &self.source_spec);
        Ok(group_tensors(&self.source_spec, tensors, true))
    }
}

impl ModelFiles {
    /// Describes a model that was opened from a directory. It fails if llama.cpp would run the model differently.
    pub fn describe_for_gguf(&self) -> Result<GgufDescription> {
        let spec = &self.config;
        let architectures = spec.get_family().gguf_architectures.iter();
        let candidates = architectures.filter_map(|architecture| Some((architecture.name, architecture.export?)));
        let Some((name, export)) =
            candidates.min_by_key(|(_, export)| (export.find_unsupported_setting)(spec).is_some())
        else {
            return Err(self.make_config_error(format!("model_type {:?} cannot be written as GGUF", spec.model_type)));
        };

        let mut description = self.describe_as_architecture(name, export)?;
        description.metadata.extend(GenerationConfig::build_gguf_metadata(&self.path)?);
        let tokenizer_directory = self.get_tokenizer_directory();
        description.metadata.extend(Tokenizer::build_gguf_metadata_for_model(
            tokenizer_directory,
            &self.path,
            spec.vocab_size,
        )?);
        Ok(description)
    }

    fn describe_as_architecture(&self, name: &str, export: GgufExport) -> Result<GgufDescription> {
        let make_error = |setting: &str| self.make_config_error(format!("llama.cpp's {name} cannot run {setting}"));
        let spec = remove_unreached_windows(&self.config);
        if let Some(setting) =
            find_unsupported_setting(&spec, export).or_else(|| (export.find_unsupported_setting)(&spec))
        {
            return Err(make_error(setting));
        }
        let tensors = self.list_tensors(None, true)?;
        if let Some(bias) = tensors.iter().find(|tensor| is_optional_bias(tensor))
            && !export.has_feature(GgufFeature::Biases)
        {
            return Err(make_error(&format!("the bias {}", bias.name)));
        }

        let mut setting_tensors = rope::list_tensors(&spec, export);
        setting_tensors.extend(list_qk_norm_tensors(&spec, export));
        let exported_tensors = group_tensors(&spec, split_kv_up_projections(tensors, &spec), true);
        let entries =
            metadata::list_entries(&spec, export).into_iter().map(|(key, value)| (format!("{name}.{key}"), value));
        let mut header = Gguf {
            path: self.path.join(CONFIG_FILE),
            metadata: [("general.architecture".into(), name.into())].into_iter().chain(entries).collect(),
            tensors: list_header_entries(&exported_tensors, &setting_tensors),
            ..Gguf::default()
        };

        gguf_import::remove_unread_keys(&mut header)?;
        let read_tensor = |tensor_name: &str| {
            Ok(setting_tensors.iter().find(|tensor| tensor.name == tensor_name).map(|tensor| tensor.values.clone()))
        };
        let file_spec = gguf_import::read_spec(&header, &read_tensor)?;
        if let Some(setting) = find_changed_setting(&spec, &file_spec, export) {
            return Err(make_error(&setting));
        }
        Ok(GgufDescription { metadata: header.metadata, setting_tensors, source_spec: spec, file_spec })
    }

    fn make_config_error(&self, message: String) -> Error {
        Error::file(self.path.join(CONFIG_FILE), message)
    }
}

/// Returns `spec` with full attention instead of each sliding window that covers the whole context.
fn remove_unreached_windows(spec: &ModelSpec) -> ModelSpec {
    let mut spec = spec.clone();
    let context_length = spec.max_context_length;
    // With layers of both types, the type also selects the RoPE and the head sizes.
    if spec.iter_token_mixers().all(|mixer| mixer.get_sliding_window().is_some_and(|window| window >= context_length)) {
        spec.iter_gqa_layers_mut().for_each(|gqa| gqa.sliding_window = None);
    }
    spec
}

/// Returns a setting that lowbit would read from the file, but that llama.cpp does not implement.
fn find_unsupported_setting(spec: &ModelSpec, export: GgufExport) -> Option<&'static str> {
    if spec.iter_token_mixers().all(TokenMixer::is_recurrent) {
        return Some("a model without attention");
    }
    spec.iter_token_mixers().find_map(|mixer| match mixer {
        TokenMixer::Gqa(gqa) if gqa.has_output_bias && !export.has_feature(GgufFeature::Biases) => {
            Some("attention_bias")
        }
        TokenMixer::Mla(mla) if mla.has_bias => Some("attention_bias"),
        TokenMixer::Recurrent(RecurrentSpec::GatedDelta(delta))
            if delta.shape.key_head_dim != delta.shape.value_head_dim =>
        {
            Some("a linear_value_head_dim other than linear_key_head_dim")
        }
        TokenMixer::Recurrent(RecurrentSpec::Mamba2(mamba))
            if mamba.shape.compute_value_size() != 2 * spec.hidden_size
                && !export.has_feature(GgufFeature::AnyMambaExpansion) =>
        {
            Some("a mamba_expand other than 2")
        }
        TokenMixer::Recurrent(recurrent) if recurrent.has_projection_bias() => {
            Some("biases in a recurrent layer's projections")
        }
        _ => None,
    })
}

/// Returns whether `tensor` is a bias that llama.cpp loads only for some architectures.
fn is_optional_bias(tensor: &Tensor) -> bool {
    tensor.id.is_bias && !matches!(tensor.id.role, Role::Query | Role::Key | Role::Value)
}

fn list_header_entries(tensors: &[ExportedTensor], setting_tensors: &[SettingTensor]) -> Vec<TensorEntry> {
    let build_entry = |name, shape| TensorEntry { name, shape, ..TensorEntry::default() };
    let entries = tensors.iter().map(|tensor| build_entry(tensor.get_gguf_tensor_name(), tensor.shape.clone()));
    entries
        .chain(setting_tensors.iter().map(|tensor| build_entry(tensor.name.clone(), vec![tensor.values.len()])))
        .collect()
}
