//! Reads a PEFT adapter's settings, and merges the adapter into a model's checkpoint.

use std::path::{Path, PathBuf};

use lowbit_formats::checkpoint::SafetensorsFile;
use lowbit_formats::files::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, read_json};
use lowbit_formats::{ConfigReader, Error, Result};
use regex::Regex;
use serde_json::{Map, Value, json};

use super::files::ModelFiles;
use crate::spec::{TensorId, TensorRole};

const DEFAULT_ALPHA: f64 = 8.0;

/// The keys that [`Adapter::open`] reads.
const APPLIED_KEYS: [&str; 7] = [
    "peft_type",
    "base_model_name_or_path",
    "revision",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "init_lora_weights",
];
/// The keys that only affect training, or that describe which tensors the adapter has. Any other key must be disabled.
const INERT_KEYS: [&str; 22] = [
    "auto_mapping",
    "bias",
    "corda_config",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "modules_to_save",
    "modules_to_tie",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_dora",
];
/// The initializations that leave the base model's weights unchanged. PiSSA, OLoRA, CorDA and LoftQ do not.
const SUPPORTED_INITIALIZATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// A LoRA or DoRA adapter in PEFT's layout.
pub struct Adapter {
    /// The directory with the adapter's files.
    pub directory: PathBuf,
    /// The model that the adapter was trained on: a path, or `owner/name[@revision]`.
    pub base_model: Option<String>,
    alpha: f64,
    /// The first match overrides `alpha`.
    alpha_overrides: Vec<AlphaOverride>,
    /// Whether `alpha` is divided by the square root of the rank, instead of by the rank.
    is_rank_stabilized: bool,
}

struct AlphaOverride {
    module_pattern: Regex,
    alpha: f64,
}

impl Adapter {
    /// Reads and validates the `adapter_config.json` in `directory`.
    pub fn open(directory: &Path) -> Result<Self> {
        let path = directory.join(ADAPTER_CONFIG_FILE);
        let reader = ConfigReader { path: &path, values: &read_json(&path)? };
        reject_unsupported_settings(reader)?;

        let patterns = reader.get::<Map<String, Value>>("alpha_pattern")?.unwrap_or_default();
        let read_override = |(pattern, alpha): (&String, &Value)| {
            let make_error = |message: String| reader.make_error(format!("alpha_pattern {pattern:?}: {message}"));
            // As in PEFT, a pattern matches any number of trailing components of a module's name.
            let module_pattern = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            Ok(AlphaOverride {
                module_pattern: module_pattern.map_err(|error| make_error(error.to_string()))?,
                alpha: alpha.as_f64().ok_or_else(|| make_error(format!("{alpha} is not a number")))?,
            })
        };

        let revision = reader.get::<String>("revision")?;
        let base_model = reader.get::<String>("base_model_name_or_path")?.filter(|name| !name.is_empty());
        Ok(Self {
            directory: directory.into(),
            base_model: base_model.map(|name| match revision {
                Some(revision) if !Path::new(&name).exists() => format!("{name}@{revision}"),
                _ => name,
            }),
            alpha: reader.get("lora_alpha")?.unwrap_or(DEFAULT_ALPHA),
            alpha_overrides: patterns.iter().map(read_override).collect::<Result<_>>()?,
            is_rank_stabilized: reader.get_flag("use_rslora")?,
        })
    }

    /// Returns the multiplier of the low-rank update of `module`.
    fn compute_scale(&self, module: &str, rank: usize) -> f32 {
        let alpha_override = self.alpha_overrides.iter().find(|entry| entry.module_pattern.is_match(module));
        let alpha = alpha_override.map_or(self.alpha, |entry| entry.alpha);
        let divisor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        (alpha / divisor) as f32
    }
}

fn reject_unsupported_settings(reader: ConfigReader) -> Result<()> {
    reader.require_default("peft_type", "LORA")?;
    let initialization = reader.values.get("init_lora_weights").and_then(Value::as_str);
    if initialization.is_some_and(|name| !SUPPORTED_INITIALIZATIONS.contains(&name)) {
        return Err(reader.make_unsupported_error("init_lora_weights"));
    }

    let disabled_values = [json!(null), json!(false), json!({}), json!([])];
    let is_known = |key: &str| APPLIED_KEYS.contains(&key) || INERT_KEYS.contains(&key);
    match reader.values.iter().find(|(key, value)| !is_known(key) && !disabled_values.contains(value)) {
        Some((key, _)) => Err(reader.make_unsupported_error(key)),
        None => Ok(()),
    }
}

impl ModelFiles {
    /// Returns the model with `adapter` merged into its weights as they are read. The model must be a directory.
    pub fn with_adapter(mut self, adapter: &Adapter) -> Result<Self> {
        if self.is_gguf() {
            let message = "an adapter cannot be merged into a GGUF file; use the safetensors model";
            return Err(Error::file(&self.path, message));
        }
        if self.adapter_directory.is_some() {
            return Err(Error::file(&adapter.directory, "the model already has an adapter, and cannot have two"));
        }

        let weights_path = adapter.directory.join(ADAPTER_WEIGHTS_FILE);
        let table = self.config.get_family().tensors;
        let [embedding, lm_head] =
            [TensorRole::Embedding, TensorRole::LmHead].map(|role| table.get_name(TensorId::global(role)));
        let is_tied_module = |tensor_name: &str| {
            tensor_name.split('.').any(|component| {
                [&embedding, &lm_head].iter().any(|module| module.rsplit('.').next() == Some(component))
            })
        };
        // PEFT adapts each of two tied modules alone.
        if self.config.has_tied_embeddings && SafetensorsFile::open(&weights_path)?.tensor_names().any(is_tied_module) {
            let stored_embedding = self.prefixes.to_stored_name(&embedding);
            self.checkpoint.copy_missing_module(&stored_embedding, &self.prefixes.to_stored_name(&lm_head));
        }

        self.checkpoint.merge_adapter(&weights_path, |module, rank| adapter.compute_scale(module, rank))?;
        self.adapter_directory = Some(adapter.directory.clone());
        Ok(self)
    }
}
