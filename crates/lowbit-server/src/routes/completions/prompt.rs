//! Tokenizes a completion's prompt, and decodes it again for `echo` and for log-probabilities.

use std::ops::Range;

use lowbit_formats::Result;
use lowbit_text::Tokenizer;
use serde::Deserialize;

use super::choice::OutputSettings;
use crate::logprobs::{LocatedToken, TokenLocator};

#[derive(Deserialize)]
#[serde(untagged)]
pub enum PromptInput {
    Text(String),
    TokenIds(Vec<u32>),
}

pub struct EncodedPrompt {
    pub token_ids: Vec<u32>,
    /// The prompt as the client sent it, unless it sent token IDs.
    text: Option<String>,
}

/// What a response needs of its prompt.
pub struct DecodedPrompt {
    /// The start of each choice's text. It is empty without `echo`.
    pub echoed_text: String,
    /// It is empty unless the prompt's log-probabilities or its text are needed.
    pub tokens: Vec<LocatedToken>,
    /// The locator for the generated tokens.
    pub output_locator: TokenLocator,
}

impl EncodedPrompt {
    /// Tokenizes `input`. A string is a rendered prompt, so the special tokens in it are parsed.
    pub fn new(input: PromptInput, tokenizer: &Tokenizer, adds_special_tokens: bool) -> Result<Self> {
        Ok(match input {
            PromptInput::Text(text) if adds_special_tokens => {
                Self { token_ids: tokenizer.encode(&text)?, text: Some(text) }
            }
            PromptInput::Text(text) => Self { token_ids: tokenizer.encode_rendered(&text)?, text: Some(text) },
            PromptInput::TokenIds(token_ids) => Self { token_ids, text: None },
        })
    }

    pub fn decode(self, tokenizer: &Tokenizer, settings: OutputSettings) -> Result<DecodedPrompt> {
        let mut tokens = Vec::new();
        let mut bytes = Vec::new();
        if settings.count_top_prompt_logprobs().is_some() || settings.echoes_prompt && self.text.is_none() {
            let sent_range = self.find_sent_tokens(tokenizer)?;
            let mut locator = TokenLocator::default();
            for (index, &id) in self.token_ids.iter().enumerate() {
                let (token, token_bytes) = locator.push_token(tokenizer, id, sent_range.contains(&index))?;
                tokens.push(token);
                bytes.extend(token_bytes);
            }
        }

        // Offsets refer to the tokens' text, which differs from the client's if the tokenizer normalizes it.
        let echoed_text = match self.text {
            _ if !settings.echoes_prompt => String::new(),
            Some(text) if settings.top_logprob_count.is_none() => text,
            _ => String::from_utf8_lossy(&bytes).into_owned(),
        };
        let output_locator = TokenLocator::after_prompt(tokenizer, &self.token_ids, echoed_text.chars().count())?;
        Ok(DecodedPrompt { echoed_text, tokens, output_locator })
    }

    /// Returns the indices of the tokens that the client sent, as opposed to a BOS or EOS that the tokenizer added.
    fn find_sent_tokens(&self, tokenizer: &Tokenizer) -> Result<Range<usize>> {
        let Some(text) = &self.text else { return Ok(0..self.token_ids.len()) };
        let sent_ids = tokenizer.encode_rendered(text)?;
        let start = (0..=self.token_ids.len()).rfind(|&start| self.token_ids[start..].starts_with(&sent_ids));
        Ok(start.map_or(0..self.token_ids.len(), |start| start..start + sent_ids.len()))
    }
}
