//! Renders a request's messages, tools and variables through a template, with their control tokens escaped.

use lowbit_formats::{Error, Result};
use serde_json::{Map, Value, json};

use super::control_tokens::{ControlTokens, EscapeMode};
use super::history::adapt_history;
use super::message::{Message, ToolCall};
use super::message_style::parse_arguments;
use super::template::AnalyzedTemplate;

/// Marks the end of a message that the response continues. It starts with a Unicode noncharacter.
const CONTINUATION_MARKER: &str = "\u{fdd1}continue";

/// The inputs of a chat template.
pub struct Conversation<'a> {
    pub messages: &'a [Message],
    pub tools: &'a [Value],
    pub variables: Map<String, Value>,
    /// Whether the prompt ends inside the last message, instead of with the generation prompt.
    pub continues_final_message: bool,
}

impl Conversation<'_> {
    /// Returns the prompt, for [`ControlTokens::encode_rendered`].
    pub fn render(&self, template: &AnalyzedTemplate) -> Result<String> {
        let escaped = self.build_variables(template, EscapeMode::CompleteTokens)?;
        let mut text = template.jinja.render(&escaped)?;

        // A template that edits a message, for example by deleting "/think", can join two fragments into a control
        // token. Stricter escaping prevents that, so its rendering is used when it has fewer control tokens.
        let strictly_escaped = self.build_variables(template, EscapeMode::AllFirstCharacters)?;
        if strictly_escaped != escaped {
            let strict_text = template.jinja.render(&strictly_escaped)?;
            if template.control_tokens.count_occurrences(&strict_text)
                < template.control_tokens.count_occurrences(&text)
            {
                text = strict_text;
            }
        }

        if self.continues_final_message {
            let message = "the model's chat template does not render the message that is to be continued";
            text.truncate(text.rfind(CONTINUATION_MARKER).ok_or_else(|| Error::Input(message.into()))?);
        }
        Ok(text)
    }

    /// Builds the template's context. The request's text is escaped first, so that lowbit's own tags are not.
    fn build_variables(&self, template: &AnalyzedTemplate, mode: EscapeMode) -> Result<Value> {
        let AnalyzedTemplate { control_tokens, profile, .. } = template;
        let mut variables = Value::Object(control_tokens.escape_object(&self.variables, mode));
        let mut tools = Vec::from_iter(self.tools.iter().map(|tool| control_tokens.escape_value(tool, mode)));
        let messages = self.messages.iter().map(|message| escape_message(message, control_tokens, mode));
        let mut messages = messages.collect::<Vec<_>>();

        if self.continues_final_message {
            let last = messages.last_mut().filter(|last| last.role == "assistant" && last.tool_calls.is_empty());
            let message = "messages: to be continued, the last message must be the assistant's and have no tool calls";
            last.ok_or_else(|| Error::Input(message.into()))?.content += CONTINUATION_MARKER;
            variables["add_generation_prompt"] = false.into();
        }

        let messages = adapt_history(messages, &tools, profile);
        variables["messages"] = messages.iter().map(|message| profile.style.convert_message(message)).collect();
        variables["tools"] = Value::Null;
        if let Some(name) = profile.tools.list_variable.filter(|_| !tools.is_empty()) {
            if profile.tools.requires_complete_definitions {
                tools.iter_mut().for_each(complete_definition);
            }
            variables[name] = tools.into();
        }
        Ok(variables)
    }
}

fn escape_message(message: &Message, control_tokens: &ControlTokens, mode: EscapeMode) -> Message {
    let escape = |text: &String| control_tokens.escape_text(text, mode);
    let escape_call = |call: &ToolCall| {
        let arguments = control_tokens.escape_value(&parse_arguments(call), mode).to_string();
        ToolCall { id: escape(&call.id), name: escape(&call.name), arguments }
    };
    Message {
        role: escape(&message.role),
        content: escape(&message.content),
        reasoning: message.reasoning.as_ref().map(escape),
        tool_calls: message.tool_calls.iter().map(escape_call).collect(),
        tool_call_id: message.tool_call_id.as_ref().map(escape),
        name: message.name.as_ref().map(escape),
        extra_fields: control_tokens.escape_object(&message.extra_fields, mode),
    }
}

/// Fills in the optional parts of a function's definition.
fn complete_definition(tool: &mut Value) {
    let set_default = |object: &mut Value, key: &str, default: Value| {
        if let Some(members) = object.as_object_mut().filter(|members| members.get(key).is_none_or(Value::is_null)) {
            members.insert(key.into(), default);
        }
    };
    let Some(function) = tool.get_mut("function") else { return };
    set_default(function, "description", json!(""));
    set_default(function, "parameters", json!({ "type": "object" }));

    let Some(parameters) = function.get_mut("parameters") else { return };
    set_default(parameters, "properties", json!({}));
    set_default(parameters, "required", json!([]));
    for property in parameters["properties"].as_object_mut().into_iter().flat_map(Map::values_mut) {
        set_default(property, "description", json!(""));
    }
}
