//! Finds the source of a model's chat templates in its directory or its GGUF file.

use std::path::PathBuf;

use lowbit_formats::files::{read_optional_json, read_text};
use lowbit_formats::gguf::Gguf;
use lowbit_formats::{Error, Result};
use serde_json::Value;

use crate::config::{TOKENIZER_CONFIG_FILE, TokenizerConfig};
use crate::gguf::read::read_chat_template;

const DEFAULT_TEMPLATE_FILE: &str = "chat_template.jinja";
const TOOL_USE_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
/// Where transformers' processors once kept the template.
const PROCESSOR_TEMPLATE_FILE: &str = "chat_template.json";
pub const TOOL_USE_TEMPLATE_NAME: &str = "tool_use";
pub const GGUF_TOOL_USE_TEMPLATE_KEY: &str = "tokenizer.chat_template.tool_use";

/// The Jinja source of a chat template.
#[derive(Debug)]
pub struct TemplateSource {
    pub text: String,
    /// The file that contains the template, for error messages.
    pub path: PathBuf,
}

/// The templates that transformers selects between: `tool_use` if a request has tools, and otherwise `default`.
pub struct TemplateSources {
    pub default: TemplateSource,
    pub tool_use: Option<TemplateSource>,
}

impl TemplateSources {
    /// Reads the Jinja files, or else the `chat_template` of a JSON file. Base models have neither.
    pub fn from_config(config: &TokenizerConfig) -> Result<Option<Self>> {
        let read_file = |name| -> Result<_> {
            let path = config.model_directory().join(name);
            let text = path.symlink_metadata().is_ok().then(|| read_text(&path)).transpose()?;
            Ok(text.map(|text| TemplateSource { text, path }))
        };
        if let Some(default) = read_file(DEFAULT_TEMPLATE_FILE)? {
            return Ok(Some(Self { default, tool_use: read_file(TOOL_USE_TEMPLATE_FILE)? }));
        }
        if let Some(templates) = config.get_setting("chat_template") {
            return Self::from_json(templates, config.model_directory().join(TOKENIZER_CONFIG_FILE)).map(Some);
        }

        let path = config.model_directory().join(PROCESSOR_TEMPLATE_FILE);
        read_optional_json::<Value>(&path)?.map(|file| Self::from_json(&file["chat_template"], path)).transpose()
    }

    /// Reads a GGUF file's metadata. Base models have no template.
    pub fn from_gguf(gguf: &Gguf) -> Result<Option<Self>> {
        let create_source = |text: &str| TemplateSource { text: text.into(), path: gguf.path.clone() };
        let tool_use = gguf.get::<&str>(GGUF_TOOL_USE_TEMPLATE_KEY)?.map(create_source);
        Ok(read_chat_template(gguf)?.map(|text| Self { default: create_source(text), tool_use }))
    }

    /// Converts `templates`, which is one template or a list of named ones, from the file at `path`.
    fn from_json(templates: &Value, path: PathBuf) -> Result<Self> {
        let find_named =
            |name: &str| templates.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
        let create_source = |text: &str| TemplateSource { text: text.into(), path: path.clone() };

        let message = "chat_template must be a string, or a list with a template named \"default\"";
        let default = templates.as_str().or(find_named("default")).ok_or_else(|| Error::file(&path, message))?;
        Ok(Self { default: create_source(default), tool_use: find_named(TOOL_USE_TEMPLATE_NAME).map(create_source) })
    }
}
