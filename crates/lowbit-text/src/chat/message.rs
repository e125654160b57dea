//! The messages of a conversation.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::parser::ChatEvent;

/// One turn of a conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// The author of the message: usually `system`, `developer`, `user`, `assistant` or `tool`.
    pub role: String,
    /// The text of the message.
    pub content: String,
    /// The reasoning that preceded an assistant's content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The tools that an assistant called.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The ID of the call whose result this is. Without one, results match calls by `name`, or else in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// The name of the author, or of the function whose result this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Further fields, which the template receives unchanged.
    #[serde(flatten)]
    pub extra_fields: Map<String, Value>,
}

/// An assistant's call of a function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// The ID by which the result refers to the call. It may be empty.
    pub id: String,
    /// The name of the function.
    pub name: String,
    /// The arguments, as the text of a JSON object. Empty text means no arguments.
    pub arguments: String,
}

impl Message {
    /// Creates a message that has only a role and content.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Creates a system message, which holds instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// Creates a user message.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// Creates an assistant message, which is a previous response of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// Creates the result of the tool call whose ID is `tool_call_id`.
    pub fn tool(tool_call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(tool_call_id.into()), ..Self::new("tool", content) }
    }

    /// Appends `event` to this message, which accumulates a response.
    pub fn apply_event(&mut self, event: &ChatEvent) {
        match event {
            ChatEvent::Reasoning(delta) => *self.reasoning.get_or_insert_default() += delta,
            ChatEvent::Text(delta) => self.content += delta,
            ChatEvent::ToolCallStart { id, name, .. } => {
                self.tool_calls.push(ToolCall { id: id.clone(), name: name.clone(), arguments: String::new() });
            }
            ChatEvent::ToolCallArguments { index, delta } => {
                if let Some(call) = self.tool_calls.get_mut(*index) {
                    call.arguments += delta;
                }
            }
            ChatEvent::Finish(_) => {}
        }
    }
}
