//! Converts Python's messages and chat settings, which have OpenAI's format, to lowbit's types and back.

use lowbit::{ChatRequest, Message, OpenAiMessage, ReasoningEffort, Result, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The keyword arguments that apply to messages only.
#[derive(Default, Deserialize)]
pub struct ChatSettings {
    tools: Option<Vec<Value>>,
    tool_choice: Option<ToolChoiceInput>,
    parallel_tool_calls: Option<bool>,
    reasoning_effort: Option<ReasoningEffort>,
    reasoning_budget: Option<usize>,
    chat_template_kwargs: Option<Map<String, Value>>,
    /// All other keyword arguments.
    #[serde(flatten)]
    pub generation_settings: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", expecting = "tool_choice must be auto, none, required or a function")]
enum ToolChoiceInput {
    Auto,
    None,
    Required,
    #[serde(untagged)]
    Function {
        function: FunctionName,
    },
}

#[derive(Deserialize)]
struct FunctionName {
    name: String,
}

impl ChatSettings {
    pub fn is_empty(&self) -> bool {
        let Self {
            tools,
            tool_choice,
            parallel_tool_calls,
            reasoning_effort,
            reasoning_budget,
            chat_template_kwargs,
            ..
        } = self;
        let has_tool_setting = tools.is_some() || tool_choice.is_some() || parallel_tool_calls.is_some();
        !has_tool_setting && reasoning_effort.is_none() && reasoning_budget.is_none() && chat_template_kwargs.is_none()
    }

    pub fn build_request(&self, messages: Vec<OpenAiMessage>) -> Result<ChatRequest> {
        Ok(ChatRequest {
            messages: OpenAiMessage::convert_all(messages)?,
            tools: self.tools.clone().unwrap_or_default(),
            tool_choice: match &self.tool_choice {
                None | Some(ToolChoiceInput::Auto) => ToolChoice::Auto,
                Some(ToolChoiceInput::None) => ToolChoice::None,
                Some(ToolChoiceInput::Required) => ToolChoice::Required,
                Some(ToolChoiceInput::Function { function }) => ToolChoice::Function(function.name.clone()),
            },
            parallel_tool_calls: self.parallel_tool_calls,
            reasoning_effort: self.reasoning_effort,
            reasoning_budget: self.reasoning_budget,
            template_variables: self.chat_template_kwargs.clone().unwrap_or_default(),
            ..ChatRequest::default()
        })
    }
}

/// Returns an assistant's `message` in OpenAI's format.
pub fn format_message(message: &Message) -> Value {
    let format_call = |call: &ToolCall| {
        let function = json!({ "name": call.name, "arguments": call.arguments });
        json!({ "id": call.id, "type": "function", "function": function })
    };
    json!({
        "role": message.role,
        "content": message.content,
        "reasoning_content": message.reasoning,
        "tool_calls": Vec::from_iter(message.tool_calls.iter().map(format_call)),
    })
}
