//! Extracts the config of the text model from the config of a multimodal model.

use lowbit_formats::files::TEXT_CONFIG_KEY;
use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value};

use super::family::Family;

const TIE_KEY: &str = "tie_word_embeddings";
/// The keys that a wrapper may set on behalf of its text model.
const INHERITED_KEYS: [&str; 5] = ["bos_token_id", "eos_token_id", "pad_token_id", "dtype", "transformers_version"];

/// A multimodal model whose logits for text are those of the model in its `text_config`.
pub struct Wrapper {
    /// The top-level `model_type` in `config.json`.
    pub model_type: &'static str,
    /// The transformers classes that `architectures` may name, besides that of the text model.
    pub class_names: &'static [&'static str],
    /// The families that `text_config` may name. The first is the default.
    pub text_families: &'static [&'static Family],
    /// The sizes that published checkpoints omit from `text_config`, with transformers' defaults.
    pub default_sizes: &'static [(&'static str, usize)],
    /// The default of the top-level `tie_word_embeddings`.
    pub has_tied_embeddings: bool,
}

impl Wrapper {
    /// Returns the config of the equivalent text-only model.
    pub fn read_text_config(&self, reader: ConfigReader) -> Result<Map<String, Value>> {
        let mut values: Map<String, Value> = reader.require(TEXT_CONFIG_KEY, ConfigReader::get)?;
        let text_reader = ConfigReader { values: &values, ..reader };
        let family = self.find_text_family(text_reader)?;

        let is_known = |name: &String| name == family.class_name || self.class_names.contains(&name.as_str());
        if !reader.get::<Vec<String>>("architectures")?.unwrap_or_default().iter().all(is_known) {
            return Err(reader.make_unsupported_error("architectures"));
        }
        // transformers reads this key from the wrapper, and vLLM from the text model. A stored LM head is always used.
        let is_tied = reader.get(TIE_KEY)?.unwrap_or(self.has_tied_embeddings) || text_reader.get_flag(TIE_KEY)?;

        values.insert("model_type".into(), family.model_type.into());
        values.insert("architectures".into(), [family.class_name].into());
        values.insert(TIE_KEY.into(), is_tied.into());
        for key in INHERITED_KEYS {
            if let Some(value) = reader.values.get(key).filter(|_| values.get(key).is_none_or(Value::is_null)) {
                values.insert(key.into(), value.clone());
            }
        }
        for &(key, size) in self.default_sizes {
            values.entry(key).or_insert(size.into());
        }
        Ok(values)
    }

    fn find_text_family(&self, text_reader: ConfigReader) -> Result<&'static Family> {
        let model_type = text_reader.get::<String>("model_type")?.filter(|model_type| model_type != self.model_type);
        let Some(model_type) = model_type else { return Ok(self.text_families[0]) };
        self.text_families.iter().copied().find(|family| family.model_type == model_type).ok_or_else(|| {
            text_reader.make_error(format!(
                "model_type {model_type:?} is not supported in the {TEXT_CONFIG_KEY} of {}",
                self.model_type
            ))
        })
    }
}
