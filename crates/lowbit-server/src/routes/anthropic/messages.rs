//! Parses a request's `system` and `messages`.

use lowbit_text::{Message, ToolCall};
use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;
use crate::request::{RequestFields, Role, TextContent};

/// Claude Code sends this header as a system block. It can differ between requests, which would defeat the prefix cache.
const BILLING_HEADER_PREFIX: &str = "x-anthropic-billing-header:";
/// Chat templates have no equivalent of `is_error`, so it becomes part of a tool result's text.
const TOOL_ERROR_PREFIX: &str = "Error: ";

#[derive(Deserialize)]
struct RequestMessage {
    role: Role,
    /// A string or an array of blocks. It is parsed separately, so that an error can name the block's type.
    content: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text {
        text: String,
    },
    Document {
        source: DocumentSource,
    },
    Thinking {
        thinking: String,
    },
    /// Reasoning that Anthropic's servers encrypted.
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<TextContent>,
        is_error: Option<bool>,
    },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum DocumentSource {
    Text { data: String },
    Content { content: TextContent },
}

pub fn take_messages(fields: &mut RequestFields) -> Result<Vec<Message>, ApiError> {
    let system: Option<TextContent> = fields.take_optional("system")?;
    let system = system.map(|content| content.join_parts(|text| !text.starts_with(BILLING_HEADER_PREFIX)));
    let mut messages = Vec::from_iter(system.filter(|text| !text.is_empty()).map(Message::system));

    for (index, message) in fields.take_required::<Vec<RequestMessage>>("messages")?.into_iter().enumerate() {
        let blocks = match message.content {
            Value::String(text) => vec![Block::Text { text }],
            content => serde_path_to_error::deserialize(content)
                .map_err(|error| ApiError::from_invalid_field("messages", format!("[{index}].content: {error}")))?,
        };
        append_messages(message.role, blocks, &mut messages);
    }
    Ok(messages)
}

/// Appends one message for each tool result in `blocks`, and then one for the other blocks.
fn append_messages(role: Role, blocks: Vec<Block>, messages: &mut Vec<Message>) {
    let mut texts = Vec::new();
    let mut reasoning_texts = Vec::new();
    let mut tool_calls = Vec::new();
    let mut has_tool_results = false;

    for block in blocks {
        match block {
            Block::Text { text } | Block::Document { source: DocumentSource::Text { data: text } } => texts.push(text),
            Block::Document { source: DocumentSource::Content { content } } => texts.push(content.into_text()),
            Block::Thinking { thinking } => reasoning_texts.push(thinking),
            Block::RedactedThinking => {}
            Block::ToolUse { id, name, input } => tool_calls.push(ToolCall { id, name, arguments: input.to_string() }),
            Block::ToolResult { tool_use_id, content, is_error } => {
                let prefix = if is_error == Some(true) { TOOL_ERROR_PREFIX } else { "" };
                let text = content.map(TextContent::into_text).unwrap_or_default();
                messages.push(Message::tool(tool_use_id, format!("{prefix}{text}")));
                has_tool_results = true;
            }
        }
    }

    if !has_tool_results || !texts.is_empty() || !tool_calls.is_empty() {
        let reasoning = (!reasoning_texts.is_empty()).then(|| reasoning_texts.join("\n"));
        messages.push(Message { reasoning, tool_calls, ..Message::new(role.as_str(), texts.join("\n")) });
    }
}
