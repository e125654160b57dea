//! The log-probabilities of a response. They are stored as token IDs, and expanded to text only while being serialized:
//! as JSON they take about ten times the memory, and as a [`serde_json::Value`] a hundred times.

mod chat;
mod completion;
mod locator;

pub use chat::ChatLogprobs;
pub use completion::{CompletionLogprobs, PromptLogprobs, ScoredToken};
pub use locator::{LocatedToken, TokenLocator};

/// Returns the text of a token's `bytes`. Bytes that are not valid UTF-8 by themselves are written in OpenAI's notation,
/// such as `bytes:\xe2\x80`, which keeps different tokens distinct.
pub fn format_token_text(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}
