//! Renders probe conversations. Each text in them is a sentinel that occurs in no template.

use serde_json::{Value, json};

use crate::chat::jinja::JinjaTemplate;
use crate::chat::message::{Message, ToolCall};
use crate::chat::message_style::MessageStyle;

pub const SYSTEM_TEXT: &str = "ProbeSystem";
pub const USER_TEXT: &str = "ProbeUser";
pub const REASONING_TEXT: &str = "ProbeReasoning";
pub const CONTENT_TEXT: &str = "ProbeContent";
pub const RESULT_TEXT: &str = "ProbeResult";
pub const FUNCTION_NAME: &str = "probe_function";
/// Nine characters long, which every template accepts.
pub const CALL_ID: &str = "probeCall";
/// In alphabetical order, because some templates sort arguments.
pub const ARGUMENT_KEYS: [&str; 2] = ["probe_key_a", "probe_key_b"];
pub const ARGUMENT_VALUES: [&str; 2] = ["ProbeValueA", "ProbeValueB"];

#[derive(Clone)]
pub struct Prober<'a> {
    pub template: &'a JinjaTemplate,
    pub style: MessageStyle,
    /// An object with every template variable except the messages.
    variables: Value,
}

impl<'a> Prober<'a> {
    /// Creates a prober that enables thinking, since some templates render reasoning only then.
    pub fn new(template: &'a JinjaTemplate) -> Self {
        Self {
            template,
            style: MessageStyle::default(),
            variables: json!({ "enable_thinking": true, "thinking": true }),
        }
    }

    pub fn with_style(&self, style: MessageStyle) -> Self {
        Self { style, ..self.clone() }
    }

    pub fn with_variable(&self, name: &str, value: impl Into<Value>) -> Self {
        let mut prober = self.clone();
        prober.variables[name] = value.into();
        prober
    }

    /// Renders `messages`. A failure is the result of the probe and not an error, so it gives `None`.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Option<String> {
        let mut variables = self.variables.clone();
        variables["messages"] = messages.iter().map(|message| self.style.convert_message(message)).collect();
        variables["add_generation_prompt"] = add_generation_prompt.into();
        self.template.render(&variables).ok()
    }

    /// Returns whether the prompt for `messages` contains `text`.
    pub fn is_in_prompt(&self, messages: &[Message], text: &str) -> bool {
        self.render(messages, true).is_some_and(|prompt| prompt.contains(text))
    }

    /// Returns what follows a user's message in a prompt.
    pub fn render_generation_prompt(&self) -> Option<String> {
        strip_through_user_text(&self.render(&[Message::user(USER_TEXT)], true)?)
    }

    /// Returns what follows a user's message if `response` ends the conversation.
    pub fn render_response(&self, response: Message) -> Option<String> {
        strip_through_user_text(&self.render(&[Message::user(USER_TEXT), response], false)?)
    }
}

fn strip_through_user_text(rendering: &str) -> Option<String> {
    rendering.rsplit_once(USER_TEXT).map(|(_, remainder)| remainder.into())
}

pub fn create_tools() -> Value {
    let property = json!({ "type": "string", "description": "A value" });
    let properties = json!({ ARGUMENT_KEYS[0]: property, ARGUMENT_KEYS[1]: property });
    let parameters = json!({ "type": "object", "properties": properties, "required": ARGUMENT_KEYS });
    json!([{ "type": "function", "function": { "name": FUNCTION_NAME, "description": "A tool", "parameters": parameters } }])
}

pub fn create_arguments() -> Value {
    json!({ ARGUMENT_KEYS[0]: ARGUMENT_VALUES[0], ARGUMENT_KEYS[1]: ARGUMENT_VALUES[1] })
}

/// Returns an assistant's message with one call for each of `call_ids`.
pub fn create_calls(call_ids: &[&str], arguments: &Value) -> Message {
    let create_call =
        |&id: &&str| ToolCall { id: id.into(), name: FUNCTION_NAME.into(), arguments: arguments.to_string() };
    Message { tool_calls: call_ids.iter().map(create_call).collect(), ..Message::assistant("") }
}

pub fn add_reasoning(message: Message) -> Message {
    Message { reasoning: Some(REASONING_TEXT.into()), ..message }
}
