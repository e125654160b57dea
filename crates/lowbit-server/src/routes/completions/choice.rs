//! Formats one sequence's events as an element of a text completion's `choices`.

use std::sync::Arc;

use lowbit_formats::Result;
use lowbit_llm::{GeneratedToken, Logprobs};
use lowbit_text::{FinishReason, Tokenizer};
use serde::Serialize;

use super::prompt::DecodedPrompt;
use crate::generation::CompletedChoice;
use crate::logprobs::{CompletionLogprobs, PromptLogprobs, ScoredToken, TokenLocator};

/// The request fields that determine what a choice contains.
#[derive(Clone, Copy)]
pub struct OutputSettings {
    /// The `echo` field.
    pub echoes_prompt: bool,
    /// The `logprobs` field.
    pub top_logprob_count: Option<usize>,
    /// The `prompt_logprobs` field.
    pub top_prompt_logprob_count: Option<usize>,
}

impl OutputSettings {
    /// Returns the number of most probable tokens to compute at each prompt position, or `None` if the prompt needs no
    /// log-probabilities.
    pub fn count_top_prompt_logprobs(self) -> Option<usize> {
        self.top_logprob_count.filter(|_| self.echoes_prompt).max(self.top_prompt_logprob_count)
    }

    fn echoes_logprobs(self) -> bool {
        self.echoes_prompt && self.top_logprob_count.is_some()
    }
}

/// A whole choice, or the part of one in a chunk of a stream.
#[derive(Serialize)]
pub struct Choice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

pub struct ChoiceBuilder {
    choice_index: usize,
    tokenizer: Tokenizer,
    settings: OutputSettings,
    prompt: Arc<DecodedPrompt>,
    /// The index of the next prompt token to echo. It is 0 until the prompt's text has been echoed.
    next_prompt_index: usize,
    output_locator: TokenLocator,
    /// The length in characters of all text so far, including `pending_text`.
    text_length: usize,
    pending_text: String,
    pending_tokens: Vec<ScoredToken>,
    finish_reason: Option<FinishReason>,
}

impl ChoiceBuilder {
    pub fn new(
        choice_index: usize,
        tokenizer: &Tokenizer,
        settings: OutputSettings,
        prompt: Arc<DecodedPrompt>,
    ) -> Self {
        Self {
            choice_index,
            tokenizer: tokenizer.clone(),
            settings,
            output_locator: prompt.output_locator.clone(),
            prompt,
            next_prompt_index: 0,
            text_length: 0,
            pending_text: String::new(),
            pending_tokens: Vec::new(),
            finish_reason: None,
        }
    }

    /// Returns the whole choice of a response that is not streamed.
    pub fn build_choice(mut self, completed: CompletedChoice) -> Result<Choice> {
        let prompt_logprobs = self.settings.top_prompt_logprob_count.map(|top_count| {
            let all_logprobs = [None].into_iter().chain(completed.prompt_logprobs.iter().cloned().map(Some));
            let tokens =
                self.prompt.tokens.iter().zip(all_logprobs).map(|(&token, logprobs)| ScoredToken { token, logprobs });
            PromptLogprobs(CompletionLogprobs {
                tokenizer: self.tokenizer.clone(),
                tokens: tokens.collect(),
                top_count,
            })
        });

        completed.prompt_logprobs.into_iter().for_each(|logprobs| self.push_prompt_logprobs(logprobs));
        completed.tokens.into_iter().try_for_each(|token| self.push_token(token))?;
        self.finish(completed.finish_reason);
        Ok(Choice { prompt_logprobs, ..self.take_pending() })
    }

    pub fn push_prompt_logprobs(&mut self, logprobs: Logprobs) {
        self.start_output();
        self.echo_prompt_token(Some(logprobs));
    }

    pub fn push_token(&mut self, token: GeneratedToken) -> Result<()> {
        self.start_output();
        self.text_length += token.text.chars().count();
        self.pending_text += &token.text;

        // Evaluation harnesses echo a prompt, generate one token and drop the last entry, so EOS needs an entry too.
        if token.logprobs.is_some() && (self.settings.echoes_prompt || !token.is_eos) {
            let (located_token, _) = self.output_locator.push_token(&self.tokenizer, token.id, false)?;
            self.pending_tokens.push(ScoredToken { token: located_token, logprobs: token.logprobs });
        }
        Ok(())
    }

    pub fn finish(&mut self, reason: FinishReason) {
        self.start_output();
        self.finish_reason = Some(reason);
        // The tokens of a stop string are not in the text.
        for ScoredToken { token, .. } in &mut self.pending_tokens {
            token.text_offset = token.text_offset.min(self.text_length);
        }
    }

    pub fn has_pending_text(&self) -> bool {
        !self.pending_text.is_empty()
    }

    /// Removes and returns the output that is final. A token that starts beyond the text so far stays pending, because
    /// a stop string may yet change its offset.
    pub fn take_pending(&mut self) -> Choice {
        let final_count =
            self.pending_tokens.iter().take_while(|scored| scored.token.text_offset <= self.text_length).count();
        let tokens = Vec::from_iter(self.pending_tokens.drain(..final_count));
        let top_count = self.settings.top_logprob_count.filter(|_| !tokens.is_empty());
        Choice {
            index: self.choice_index,
            text: std::mem::take(&mut self.pending_text),
            logprobs: top_count.map(|top_count| CompletionLogprobs {
                tokenizer: self.tokenizer.clone(),
                tokens,
                top_count,
            }),
            finish_reason: self.finish_reason.map(FinishReason::as_openai_str),
            prompt_logprobs: None,
        }
    }

    /// Echoes the prompt's text and its first token, unless that has been done.
    fn start_output(&mut self) {
        if self.next_prompt_index == 0 {
            self.pending_text.clone_from(&self.prompt.echoed_text);
            self.text_length = self.pending_text.chars().count();
            self.echo_prompt_token(None);
        }
    }

    fn echo_prompt_token(&mut self, logprobs: Option<Logprobs>) {
        if self.settings.echoes_logprobs() {
            self.pending_tokens.push(ScoredToken { token: self.prompt.tokens[self.next_prompt_index], logprobs });
        }
        self.next_prompt_index += 1;
    }
}
