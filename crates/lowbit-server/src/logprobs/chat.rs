//! Log-probabilities in the format of chat completions, which the Responses and ollama protocols share.

use lowbit_formats::Result;
use lowbit_llm::{GeneratedToken, Logprobs};
use lowbit_text::Tokenizer;
use serde::{Serialize, Serializer};

use super::format_token_text;
use super::locator::{LocatedToken, TokenLocator};
use crate::json_body::LazyArray;

/// Serializes as an array with one `{token, logprob, bytes, top_logprobs}` for each token of a response.
#[derive(Clone)]
pub struct ChatLogprobs {
    tokenizer: Tokenizer,
    locator: TokenLocator,
    entries: Vec<(LocatedToken, Logprobs)>,
}

#[derive(Serialize)]
struct TokenLogprob {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Self>>,
}

impl ChatLogprobs {
    pub fn new(tokenizer: Tokenizer) -> Self {
        Self { tokenizer, locator: TokenLocator::default(), entries: Vec::new() }
    }

    /// Appends the log-probabilities of the response's next `token`, unless it has none or is the EOS token.
    pub fn push(&mut self, token: &GeneratedToken) -> Result<()> {
        if let Some(logprobs) = token.logprobs.as_ref().filter(|_| !token.is_eos) {
            let (located_token, _) = self.locator.push_token(&self.tokenizer, token.id, false)?;
            self.entries.push((located_token, logprobs.clone()));
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Removes and returns the entries so far.
    pub fn take(&mut self) -> Self {
        let entries = std::mem::take(&mut self.entries);
        Self { entries, ..self.clone() }
    }

    fn format_entry(&self, token: &LocatedToken, logprobs: &Logprobs) -> Result<TokenLogprob> {
        let format_candidate = |id: u32, logprob: f32| {
            let bytes = token.decode_candidate(&self.tokenizer, id)?;
            Ok(TokenLogprob { token: format_token_text(&bytes), logprob: logprob.into(), bytes, top_logprobs: None })
        };
        let top_logprobs = logprobs.top.iter().map(|&(id, logprob)| format_candidate(id, logprob));
        let top_logprobs = Some(top_logprobs.collect::<Result<_>>()?);
        Ok(TokenLogprob { top_logprobs, ..format_candidate(token.id, logprobs.sampled)? })
    }
}

impl Serialize for ChatLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        LazyArray(|| self.entries.iter().map(|(token, logprobs)| self.format_entry(token, logprobs)))
            .serialize(serializer)
    }
}
