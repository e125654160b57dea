//! Converts messages to the objects that one template reads. Templates disagree on the fields' names and types.

use serde_json::{Value, json};

use super::message::{Message, ToolCall};
use super::tojson::format_default_json;

/// How a template expects an assistant's reasoning and tool calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageStyle {
    /// Where the template reads reasoning, if it does.
    pub reasoning_field: Option<ReasoningField>,
    /// Whether an assistant's message without reasoning needs the field too.
    pub requires_reasoning: bool,
    /// Whether a call's arguments are JSON text instead of an object.
    pub has_text_arguments: bool,
    pub call_content: CallContent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReasoningField {
    Named(&'static str),
    /// The content is a list of parts, one of which has the type `thinking`.
    ContentPart,
}

/// The `content` of a message that has tool calls.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CallContent {
    #[default]
    Text,
    /// The template fails, or omits the calls, unless the content is empty.
    Empty,
    /// The template omits the calls unless the content is null.
    Null,
}

impl MessageStyle {
    pub fn convert_message(&self, message: &Message) -> Value {
        let mut object = json!({ "role": message.role, "content": message.content });
        for (key, value) in [("name", &message.name), ("tool_call_id", &message.tool_call_id)] {
            if let Some(value) = value {
                object[key] = value.as_str().into();
            }
        }

        if !message.tool_calls.is_empty() {
            object["tool_calls"] = message.tool_calls.iter().map(|call| self.convert_call(call)).collect();
            match self.call_content {
                CallContent::Text => {}
                CallContent::Empty => object["content"] = "".into(),
                CallContent::Null => object["content"] = Value::Null,
            }
        }

        let default_reasoning = (self.requires_reasoning && message.role == "assistant").then_some("");
        match message.reasoning.as_deref().or(default_reasoning).zip(self.reasoning_field) {
            Some((reasoning, ReasoningField::Named(key))) => object[key] = reasoning.into(),
            Some((reasoning, ReasoningField::ContentPart)) => {
                let text_part = json!({ "type": "text", "text": message.content });
                object["content"] = json!([{ "type": "thinking", "thinking": reasoning }, text_part]);
            }
            None => {}
        }

        for (key, value) in &message.extra_fields {
            object[key] = value.clone();
        }
        object
    }

    fn convert_call(&self, call: &ToolCall) -> Value {
        let arguments = parse_arguments(call);
        let arguments = if self.has_text_arguments { format_default_json(&arguments).into() } else { arguments };
        json!({ "id": call.id, "type": "function", "function": { "name": call.name, "arguments": arguments } })
    }
}

/// Returns the arguments of `call` as an object.
///
/// A call that `max_tokens` truncated stays in its client's history, so invalid JSON is shown to the model as a string.
pub fn parse_arguments(call: &ToolCall) -> Value {
    match serde_json::from_str(&call.arguments) {
        Ok(members) => Value::Object(members),
        Err(_) if call.arguments.trim().is_empty() => json!({}),
        Err(_) => json!({ "invalid_json": call.arguments }),
    }
}
