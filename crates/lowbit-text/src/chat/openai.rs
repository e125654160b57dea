//! Messages in the format of OpenAI's chat completions, which the server and the Python package both accept.

use lowbit_formats::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::message::{Message, ToolCall};

/// A message in OpenAI's format. `Role` and `Content` determine which roles and forms of content are accepted.
#[derive(Deserialize)]
pub struct OpenAiMessage<Role = String, Content = String> {
    role: Role,
    content: Option<Content>,
    /// The reasoning under DeepSeek's and llama.cpp's name.
    reasoning_content: Option<String>,
    /// The reasoning under vLLM's name. A response has both fields, so they are not aliases.
    reasoning: Option<String>,
    tool_calls: Option<Vec<OpenAiToolCall>>,
    tool_call_id: Option<String>,
    name: Option<String>,
    #[serde(flatten)]
    extra_fields: Map<String, Value>,
}

/// A previous tool call, in the format that OpenAI, ollama and transformers share.
#[derive(Deserialize)]
pub struct OpenAiToolCall {
    id: Option<String>,
    function: FunctionCall,
}

#[derive(Deserialize)]
struct FunctionCall {
    name: String,
    /// OpenAI's clients send the text of a JSON object, and the others send the object.
    #[serde(default)]
    arguments: Value,
}

impl<Role: Into<String>, Content: Into<String>> OpenAiMessage<Role, Content> {
    /// Converts the messages of a conversation. Only an assistant's message may lack content.
    pub fn convert_all(messages: Vec<Self>) -> Result<Vec<Message>> {
        messages.into_iter().enumerate().map(|(index, message)| message.convert(index)).collect()
    }

    fn convert(self, index: usize) -> Result<Message> {
        let role = self.role.into();
        if self.content.is_none() && role != "assistant" {
            let message = format!("message {index} must have a role and content, unless its role is assistant");
            return Err(Error::Input(message));
        }
        Ok(Message {
            role,
            content: self.content.map(Into::into).unwrap_or_default(),
            reasoning: [self.reasoning_content, self.reasoning].into_iter().flatten().find(|text| !text.is_empty()),
            tool_calls: self.tool_calls.into_iter().flatten().map(ToolCall::from).collect(),
            tool_call_id: self.tool_call_id,
            name: self.name,
            extra_fields: self.extra_fields,
        })
    }
}

impl From<OpenAiToolCall> for ToolCall {
    fn from(call: OpenAiToolCall) -> Self {
        let arguments = match call.function.arguments {
            Value::Null => String::new(),
            Value::String(json) => json,
            arguments => arguments.to_string(),
        };
        Self { id: call.id.unwrap_or_default(), name: call.function.name, arguments }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn empty_reasoning_content_does_not_hide_reasoning() {
        let json = json!([{ "role": "assistant", "reasoning_content": "", "reasoning": "Two and two." }]);
        let messages: Vec<OpenAiMessage> = serde_json::from_value(json).unwrap();
        assert_eq!(OpenAiMessage::convert_all(messages).unwrap()[0].reasoning.as_deref(), Some("Two and two."));
    }
}
