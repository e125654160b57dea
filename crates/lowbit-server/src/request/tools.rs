//! Parses tool definitions and `tool_choice`.

use std::collections::BTreeSet;

use lowbit_text::{ChatRequest, ToolChoice};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::RequestFields;
use super::unread_fields::log_ignored_once;
use crate::error::ApiError;

/// A function as the Responses API and Anthropic define it.
#[derive(Deserialize, Serialize)]
pub struct FunctionTool {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    #[serde(alias = "input_schema", skip_serializing_if = "Option::is_none")]
    parameters: Option<Map<String, Value>>,
    /// A false value is omitted, because templates copy the definition into the prompt.
    #[serde(skip_serializing_if = "is_not_strict")]
    strict: Option<bool>,
}

impl FunctionTool {
    /// Parses an element of `tools`.
    pub fn from_json(tool: &Value) -> Result<Self, ApiError> {
        // serde would also read the fields from an array.
        if !tool.is_object() {
            return Err(ApiError::from_invalid_field("tools", "each tool must be a JSON object"));
        }
        serde_path_to_error::deserialize(tool).map_err(|error| ApiError::from_invalid_field("tools", error))
    }

    /// Returns the definition in the format of chat completions, which chat templates expect.
    pub fn to_chat_tool(&self) -> Value {
        json!({ "type": "function", "function": self })
    }
}

fn is_not_strict(strict: &Option<bool>) -> bool {
    *strict != Some(true)
}

/// Returns whether the `type` of `tool` is absent or is `expected_type`. Any other type, such as a web search that the
/// provider would run, is logged.
pub fn has_tool_type(tool: &Value, expected_type: &str) -> bool {
    let other_type = tool["type"].as_str().filter(|&tool_type| tool_type != expected_type && !tool_type.is_empty());
    other_type.inspect(|tool_type| log_ignored_once("tool type", tool_type)).is_none()
}

/// Removes `tools`, which is in the format of chat completions, and returns its functions as the client defined them.
pub fn take_function_tools(fields: &mut RequestFields) -> Result<Vec<Value>, ApiError> {
    let tools: Vec<Value> = fields.take_optional("tools")?.unwrap_or_default();
    let functions = tools.into_iter().filter(|tool| has_tool_type(tool, "function"));
    // Other keys, such as `cache_control`, must not reach the prompt.
    Ok(functions.map(|tool| json!({ "type": "function", "function": tool["function"] })).collect())
}

/// Returns the name by which the model calls the function `name` of `namespace`.
pub fn qualify_function_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}

/// Applies the `tool_choice` of chat completions or of the Responses API to `request`, whose tools are already set.
/// The two differ only in that chat completions nest the details in a field that is named after the `type`.
pub fn apply_tool_choice(choice: &Value, request: &mut ChatRequest) -> Result<(), ApiError> {
    let tool_choice = match choice["type"].as_str() {
        None => parse_tool_mode(choice),
        Some("function") => find_function_name(choice).map(ToolChoice::Function),
        Some("allowed_tools") => {
            let details = choice.get("allowed_tools").unwrap_or(choice);
            details["tools"].as_array().and_then(|allowed_tools| {
                let names = BTreeSet::from_iter(allowed_tools.iter().map(find_function_name));
                request.tools.retain(|tool| names.contains(&find_function_name(tool)));
                parse_tool_mode(&details["mode"])
            })
        }
        Some(_) => None,
    };

    let message = r#"expected "none", "auto", "required", a named function, or allowed_tools with a mode and tools"#;
    request.tool_choice = tool_choice.ok_or_else(|| ApiError::from_invalid_field("tool_choice", message))?;
    Ok(())
}

fn parse_tool_mode(mode: &Value) -> Option<ToolChoice> {
    match mode.as_str()? {
        "none" => Some(ToolChoice::None),
        "auto" => Some(ToolChoice::Auto),
        "required" => Some(ToolChoice::Required),
        _ => None,
    }
}

fn find_function_name(reference: &Value) -> Option<String> {
    let function = reference.get("function").unwrap_or(reference);
    Some(qualify_function_name(function["namespace"].as_str(), function["name"].as_str()?))
}
