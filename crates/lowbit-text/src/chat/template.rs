//! Loads a model's chat templates, and selects the one for a request.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use lowbit_formats::Result;
use lowbit_formats::gguf::Gguf;
use serde_json::json;

use super::control_tokens::ControlTokens;
use super::jinja::JinjaTemplate;
use super::message::Message;
use super::probe::TemplateProfile;
use super::source::TemplateSources;
use crate::config::TokenizerConfig;
use crate::gguf::read::read_template_tokens;
use crate::tokenizer::Tokenizer;

/// Renders a conversation in the format that a model was trained on, as transformers does.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    default: NamedTemplate,
    tool_use: Option<NamedTemplate>,
    /// Added tokens that are not special, but that the model's configuration forbids in the text of a message.
    extra_control_tokens: Vec<String>,
}

#[derive(Clone, Debug)]
struct NamedTemplate {
    jinja: Arc<JinjaTemplate>,
    /// Cached for the first tokenizer used with this template, which in practice is the only one.
    analysis: OnceLock<Arc<AnalyzedTemplate>>,
}

/// A template, and what is known about it for one tokenizer.
#[derive(Debug)]
pub(super) struct AnalyzedTemplate {
    pub jinja: Arc<JinjaTemplate>,
    pub control_tokens: ControlTokens,
    pub profile: TemplateProfile,
}

impl ChatTemplate {
    /// Reads `chat_template.jinja`, or else the template in `tokenizer_config.json`. Base models have neither.
    pub fn open(model_directory: &Path) -> Result<Option<Self>> {
        let config = TokenizerConfig::open(model_directory)?;
        let Some(sources) = TemplateSources::from_config(&config)? else { return Ok(None) };
        let mut template = Self::new(sources, &Vec::from_iter(config.get_special_tokens()))?;

        let tokens = config.get_setting("chat_control_tokens").and_then(|tokens| tokens.as_array());
        template
            .extra_control_tokens
            .extend(tokens.into_iter().flatten().filter_map(|token| Some(token.as_str()?.into())));
        Ok(Some(template))
    }

    /// Reads the template in a GGUF file's metadata. Base models have none.
    pub fn from_gguf(gguf: &Gguf) -> Result<Option<Self>> {
        TemplateSources::from_gguf(gguf)?.map(|sources| Self::new(sources, &read_template_tokens(gguf)?)).transpose()
    }

    /// Compiles `sources`. `special_tokens` maps variable names, such as `bos_token`, to token texts.
    fn new(sources: TemplateSources, special_tokens: &[(&str, &str)]) -> Result<Self> {
        let compile = |source| -> Result<_> {
            Ok(NamedTemplate {
                jinja: JinjaTemplate::compile(source, special_tokens)?.into(),
                analysis: OnceLock::new(),
            })
        };
        Ok(Self {
            default: compile(sources.default)?,
            tool_use: sources.tool_use.map(compile).transpose()?,
            extra_control_tokens: Vec::new(),
        })
    }

    /// Renders the roles and contents of `messages`, followed by the generation prompt.
    ///
    /// To get token IDs, use [`ChatRequest::prepare`](crate::ChatRequest::prepare), which also escapes control tokens.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let messages = messages.iter().map(|message| json!({ "role": message.role, "content": message.content }));
        self.default.jinja.render(&json!({ "messages": Vec::from_iter(messages) }))
    }

    /// Returns whether the model has delimiters for reasoning.
    pub fn supports_reasoning(&self, tokenizer: &Tokenizer) -> Result<bool> {
        Ok(self.select(false, tokenizer)?.profile.format.reasoning.is_some())
    }

    /// Returns the template for a request with or without tools, probing it on first use.
    pub(super) fn select(&self, has_tools: bool, tokenizer: &Tokenizer) -> Result<Arc<AnalyzedTemplate>> {
        let NamedTemplate { jinja, analysis } = self.tool_use.as_ref().filter(|_| has_tools).unwrap_or(&self.default);
        if let Some(cached) = analysis.get().filter(|cached| cached.control_tokens.is_for_tokenizer(tokenizer)) {
            return Ok(cached.clone());
        }

        let analyzed = Arc::new(AnalyzedTemplate {
            jinja: jinja.clone(),
            control_tokens: ControlTokens::new(jinja.source(), &self.extra_control_tokens, tokenizer)?,
            profile: TemplateProfile::detect(jinja, tokenizer)?,
        });
        analysis.get_or_init(|| analyzed.clone());
        Ok(analyzed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn analysis_is_cached_per_tokenizer() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
        let template = ChatTemplate::open(&fixtures.join("tokenizer")).unwrap().unwrap();
        let tokenizer = Tokenizer::open(&fixtures.join("tokenizer")).unwrap();
        let other_tokenizer = Tokenizer::open(&fixtures.join("tokenizer-sentencepiece")).unwrap();

        let cached = template.select(false, &tokenizer).unwrap();
        assert!(Arc::ptr_eq(&cached, &template.select(true, &tokenizer.clone()).unwrap()));
        assert!(template.select(false, &other_tokenizer).unwrap().control_tokens.is_for_tokenizer(&other_tokenizer));
    }
}
