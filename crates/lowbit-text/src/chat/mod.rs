//! Chat templates: converts a conversation to prompt text and token IDs.

mod call_ids;
mod call_text;
mod control_tokens;
mod conversation;
mod effort;
mod history;
mod jinja;
mod message;
mod message_style;
mod namespace;
mod next_turn;
mod openai;
mod probe;
mod request;
pub(crate) mod source;
mod template;
mod tojson;

pub use effort::ReasoningEffort;
pub use message::{Message, ToolCall};
pub use openai::{OpenAiMessage, OpenAiToolCall};
pub use request::{ChatRequest, PreparedChat};
pub use template::ChatTemplate;
