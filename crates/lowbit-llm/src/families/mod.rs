//! The supported model families. Each file maps a config to a [`ModelSpec`] and holds the family's tensor names.
//!
//! To add a family, write its file and list it in [`FAMILIES`].

mod bitnet;
mod deepseek_v3;
mod gemma3_text;
mod gemma4;
mod glm4_moe;
mod glm4_moe_lite;
mod glm_moe_dsa;
mod gpt_oss;
mod granite;
mod granitemoe;
mod granitemoehybrid;
mod kimi_k2;
mod lfm2;
mod lfm2_moe;
mod lfm3;
mod llama;
mod minimax_m2;
mod ministral3;
mod mistral;
mod mixtral;
mod muse_glimmer;
mod nemotron_h;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen4;
mod smollm3;

use std::path::Path;

use lowbit_formats::checkpoint::QuantizationConfig;
use lowbit_formats::files::{CONFIG_FILE, read_json};
use lowbit_formats::{ConfigReader, Error, Result};
use serde_json::{Map, Value};

use crate::config::{Family, Wrapper};
use crate::spec::{ModelSpec, TensorId};

pub static FAMILIES: &[&Family] = &[
    &llama::FAMILY,
    &mistral::FAMILY,
    &mixtral::FAMILY,
    &ministral3::FAMILY,
    &muse_glimmer::FAMILY,
    &olmo3::FAMILY,
    &phi3::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &qwen3_moe::FAMILY,
    &qwen3_next::FAMILY,
    &qwen3_5::FAMILY,
    &qwen3_5_moe::FAMILY,
    &qwen4::FAMILY,
    &qwen4::MOE_FAMILY,
    &qwen4::EXP_FAMILY,
    &granite::FAMILY,
    &granitemoe::FAMILY,
    &granitemoehybrid::FAMILY,
    &nemotron_h::FAMILY,
    &lfm2::FAMILY,
    &lfm2_moe::FAMILY,
    &lfm3::FAMILY,
    &deepseek_v3::FAMILY,
    &kimi_k2::FAMILY,
    &gpt_oss::FAMILY,
    &minimax_m2::FAMILY,
    &glm4_moe::FAMILY,
    &glm4_moe_lite::FAMILY,
    &glm_moe_dsa::FAMILY,
    &bitnet::FAMILY,
    &smollm3::FAMILY,
    &gemma3_text::FAMILY,
    &gemma4::FAMILY,
    &gemma4::UNIFIED_FAMILY,
];

/// The multimodal models that open as their text model.
static WRAPPERS: &[&Wrapper] = &[
    &mistral::WRAPPER,
    &muse_glimmer::WRAPPER,
    &gemma3_text::WRAPPER,
    &gemma4::WRAPPER,
    &gemma4::UNIFIED_WRAPPER,
    &kimi_k2::WRAPPER,
    &lfm2::WRAPPER,
    &lfm3::WRAPPER,
    &qwen3_5::WRAPPER,
    &qwen3_5_moe::WRAPPER,
    &qwen4::WRAPPER,
    &qwen4::MOE_WRAPPER,
    &qwen4::EXP_WRAPPER,
    // Each wrapper is defined in the file of its default text family.
];

impl ModelSpec {
    /// Reads and validates the `config.json` in `model_directory`.
    pub fn from_directory(model_directory: &Path) -> Result<Self> {
        let path = model_directory.join(CONFIG_FILE);
        let json: Value = read_json(&path)?;
        let values = json.as_object().ok_or_else(|| Error::file(&path, "the file is not a JSON object"))?;
        let spec = Self::from_config(ConfigReader { path: &path, values })?;
        // An unsupported quantization method is reported before any weights are downloaded.
        QuantizationConfig::read(model_directory)?;
        Ok(spec)
    }

    /// Reads the config in `model_directory` that this spec came from, in the form that describes only the text model.
    pub fn read_export_config(&self, model_directory: &Path) -> Result<Map<String, Value>> {
        let path = model_directory.join(CONFIG_FILE);
        let mut values = read_text_config(ConfigReader { path: &path, values: &read_json(&path)? })?;
        // transformers knows only the first `model_type` of a class, unless it runs the model's own code.
        let class_name = self.get_family().class_name;
        if let Some(family) = FAMILIES.iter().find(|family| family.class_name == class_name) {
            values.insert("model_type".into(), family.model_type.into());
        }
        Ok(values)
    }

    pub(crate) fn from_config(reader: ConfigReader) -> Result<Self> {
        let values = read_text_config(reader)?;
        let reader = ConfigReader { values: &values, ..reader };
        let model_type: String = reader.require("model_type", ConfigReader::get)?;
        let Some(family) = find_family(&model_type) else {
            let family_types = FAMILIES.iter().map(|family| family.model_type);
            let supported = Vec::from_iter(family_types.chain(WRAPPERS.iter().map(|wrapper| wrapper.model_type)));
            return Err(reader.make_error(format!(
                "model_type {model_type:?} is not supported; supported values: {}",
                supported.join(", ")
            )));
        };
        family.read_spec(reader)
    }

    /// Returns whether the model's family can be exported for ModelOpt and compressed-tensors.
    pub fn supports_nvfp4_export(&self) -> bool {
        self.get_family().supports_nvfp4_export
    }

    /// Returns the name of a tensor in transformers.
    ///
    /// # Panics
    ///
    /// Panics if the model's family has no tensor with the role of `id`.
    pub fn get_tensor_name(&self, id: TensorId) -> String {
        self.get_family().tensors.get_name(id)
    }

    pub(crate) fn get_family(&self) -> &'static Family {
        find_family(&self.model_type).expect("a ModelSpec is built by a registered family")
    }
}

/// Returns the config of the text model: that of `reader` itself, unless its `model_type` is a wrapper's.
fn read_text_config(reader: ConfigReader) -> Result<Map<String, Value>> {
    let model_type: String = reader.require("model_type", ConfigReader::get)?;
    match WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type) {
        Some(wrapper) => wrapper.read_text_config(reader),
        None => Ok(reader.values.clone()),
    }
}

fn find_family(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().copied().find(|family| family.model_type == model_type)
}
