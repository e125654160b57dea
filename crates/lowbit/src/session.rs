//! One conversation with a model.

use lowbit_compute::Cpu;
use lowbit_formats::Result;
use lowbit_llm::{Generation, RequestKvCache};
use lowbit_text::{ChatRequest, GenerateOptions, Message, PreparedChat, Prompt};

use crate::{Backend, ChatGeneration, Model};

/// A KV cache that persists between requests, so that a prompt's cached prefix is not prefilled again.
///
/// A clone shares the cache's pages, copy-on-write.
pub struct Session<'m, D: Backend = Cpu> {
    model: &'m Model<D>,
    cache: RequestKvCache<D>,
}

impl<D: Backend> Clone for Session<'_, D> {
    fn clone(&self) -> Self {
        Self { model: self.model, cache: self.cache.clone() }
    }
}

impl<'m, D: Backend> Session<'m, D> {
    pub(crate) fn new(model: &'m Model<D>) -> Self {
        Self { model, cache: RequestKvCache::default() }
    }

    /// Renders `messages`, the whole conversation, with the model's chat template, and generates the next turn.
    ///
    /// The iterator yields the turn's content. [`chat`](Self::chat) also gives its reasoning and tool calls.
    pub fn answer(&mut self, messages: &[Message], options: &GenerateOptions) -> Result<Generation<'_, D>> {
        let prepared = self.prepare_chat(&messages.into(), options)?;
        self.generate(&prepared.prompt, &prepared.options)
    }

    /// Generates the response to `request`, as reasoning, text and tool calls.
    pub fn chat(&mut self, request: &ChatRequest, options: &GenerateOptions) -> Result<ChatGeneration<'_, D>> {
        let PreparedChat { prompt, options, parser } = self.prepare_chat(request, options)?;
        Ok(ChatGeneration::new(self.generate(&prompt, &options)?, parser))
    }

    /// Continues `text` without a chat template. The name of a special token in `text` is encoded as that token.
    pub fn complete(&mut self, text: &str, options: &GenerateOptions) -> Result<Generation<'_, D>> {
        let prompt = Prompt::Text(self.model.tokenizer()?.encode(text)?);
        self.generate(&prompt, options)
    }

    /// Continues a tokenized prompt.
    pub fn generate(&mut self, prompt: &Prompt, options: &GenerateOptions) -> Result<Generation<'_, D>> {
        Generation::new(&self.model.decoder, self.model.tokenizer()?, &mut self.cache, prompt, options)
    }

    fn prepare_chat(&self, request: &ChatRequest, options: &GenerateOptions) -> Result<PreparedChat> {
        request.prepare(self.model.chat_template()?, self.model.tokenizer()?, options.clone())
    }
}
