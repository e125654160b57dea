//! A parsed chat request that is ready to be submitted.

use lowbit_llm::CacheScope;
use lowbit_text::{ChatParser, ChatRequest, GenerateOptions, PreparedChat, Prompt};

use crate::error::ApiError;
use crate::models::ServedLanguageModel;

pub struct ChatJob {
    pub prompt: Prompt,
    pub options: GenerateOptions,
    /// Without a parser, the whole output is text.
    pub parser: Option<ChatParser>,
    pub cache_scope: CacheScope,
    pub choice_count: usize,
    /// Whether the adapter receives the model's reasoning.
    pub includes_reasoning: bool,
    pub is_streaming: bool,
}

impl ChatJob {
    /// Creates a job for one choice, which includes its reasoning and is not streamed.
    pub fn new(chat: PreparedChat, cache_scope: CacheScope) -> Self {
        let PreparedChat { prompt, options, parser } = chat;
        Self { parser: Some(parser), ..Self::without_parser(prompt, options, cache_scope) }
    }

    /// Creates a job for a `prompt` that no chat template rendered.
    pub fn without_parser(prompt: Prompt, options: GenerateOptions, cache_scope: CacheScope) -> Self {
        Self {
            prompt,
            options,
            parser: None,
            cache_scope,
            choice_count: 1,
            includes_reasoning: true,
            is_streaming: false,
        }
    }
}

/// Renders `request` with the chat template of `model`.
pub fn prepare_chat(
    model: &ServedLanguageModel,
    request: &ChatRequest,
    options: GenerateOptions,
) -> Result<PreparedChat, ApiError> {
    let template = model.chat_template.as_ref().ok_or_else(|| {
        ApiError::from_invalid_field("messages", "the model has no chat template; use /v1/completions")
    })?;
    Ok(request.prepare(template, model.engine.tokenizer(), options)?)
}
