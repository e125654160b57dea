//! Writes tool calls as a model would, for templates that leave them to the content of a message.

use serde_json::Value;

use super::message::ToolCall;
use super::message_style::parse_arguments;
use super::tojson::format_default_json;
use crate::format::{ArgumentFormat, JsonType, PatternPart, ToolCallFormat};

/// Returns `calls`, of which there is at least one, in `format`.
pub fn format_calls(calls: &[ToolCall], format: &ToolCallFormat) -> String {
    let mut text = String::new();
    for (index, call) in calls.iter().enumerate() {
        let header = format.separator.as_ref().filter(|_| index > 0).unwrap_or(&format.openings[0]);
        text += &format_pattern(header, call, index);
        text += &format_arguments(&parse_arguments(call), &format.arguments);
        if index + 1 == calls.len() {
            text += &format_pattern(&format.closing, call, index);
        }
    }
    text
}

fn format_pattern(pattern: &[PatternPart], call: &ToolCall, index: usize) -> String {
    let format_part = |part: &PatternPart| match part {
        PatternPart::Literal(text) => text.clone(),
        PatternPart::Name => call.name.clone(),
        PatternPart::Id => call.id.clone(),
        PatternPart::Index => index.to_string(),
    };
    pattern.iter().map(format_part).collect()
}

fn format_arguments(arguments: &Value, format: &ArgumentFormat) -> String {
    let members = arguments.as_object().into_iter().flatten();
    match format {
        ArgumentFormat::Json => format_default_json(arguments),
        ArgumentFormat::Unquoted { quote } => format_unquoted(arguments, quote),
        ArgumentFormat::Python => {
            Vec::from_iter(members.map(|(key, value)| format!("{key}={}", format_python_value(value)))).join(", ")
        }
        ArgumentFormat::Tagged(tags) => {
            let format_member = |(key, value): (&String, &Value)| {
                let value_start = tags.get_value_start(JsonType::from_value(value));
                let value = value.as_str().map_or_else(|| format_default_json(value), Into::into);
                format!("{}{key}{value_start}{value}{}", tags.key_start, tags.value_end)
            };
            Vec::from_iter(members.map(format_member)).join(&tags.separator)
        }
    }
}

/// LFM writes a constant as Python does, and any other value as JSON.
fn format_python_value(value: &Value) -> String {
    match value {
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Null => "None".into(),
        _ => format_default_json(value),
    }
}

fn format_unquoted(value: &Value, quote: &str) -> String {
    match value {
        Value::String(text) => format!("{quote}{text}{quote}"),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| format_unquoted(item, quote))).join(","))
        }
        Value::Object(members) => {
            let members = members.iter().map(|(key, member)| format!("{key}:{}", format_unquoted(member, quote)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        _ => value.to_string(),
    }
}
