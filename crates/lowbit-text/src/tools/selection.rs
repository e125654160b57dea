//! Validates a request's tools, and selects the functions that the model may call.

use lowbit_formats::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::{FunctionDefinition, ToolConfig};

const MAX_TOOL_COUNT: usize = 512;
const MAX_FUNCTION_NAME_BYTES: usize = 128;

/// Keywords whose subschemas can declare properties, which a top-level `additionalProperties: false` would forbid.
const COMPOSITION_KEYWORDS: [&str; 7] = ["allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "dependencies"];

/// Whether the model calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is not told about the tools, and calls none.
    None,
    /// The model calls at least one tool.
    Required,
    /// The model calls the function with this name, once.
    Function(String),
}

#[derive(Deserialize)]
struct Tool {
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

/// Returns the configuration for `tools`, which are in OpenAI's format, or `None` if no tool may be called.
pub fn select_tools(tools: &[Value], choice: &ToolChoice, allows_parallel_calls: bool) -> Result<Option<ToolConfig>> {
    let mut functions = parse_functions(tools)?;
    match choice {
        ToolChoice::None => return Ok(None),
        ToolChoice::Auto if functions.is_empty() => return Ok(None),
        ToolChoice::Auto | ToolChoice::Required => {}
        ToolChoice::Function(name) => functions.retain(|function| function.name == *name),
    }
    if functions.is_empty() {
        return Err(Error::Input("tool_choice: the requested function is not listed in tools".into()));
    }

    Ok(Some(ToolConfig {
        functions,
        is_required: *choice != ToolChoice::Auto,
        allows_parallel_calls: allows_parallel_calls && !matches!(choice, ToolChoice::Function(_)),
    }))
}

/// Returns whether `character` may occur in a function's name.
pub fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(character)
}

fn parse_functions(tools: &[Value]) -> Result<Vec<FunctionDefinition>> {
    if tools.len() > MAX_TOOL_COUNT {
        return Err(Error::Input(format!("tools: expected at most {MAX_TOOL_COUNT} tools, not {}", tools.len())));
    }

    let mut functions = Vec::<FunctionDefinition>::new();
    for (index, tool) in tools.iter().enumerate() {
        let Tool { function } =
            serde_path_to_error::deserialize(tool).map_err(|error| Error::Input(format!("tools[{index}]: {error}")))?;
        let name = function.name;
        let is_valid = (1..=MAX_FUNCTION_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_character);
        if !is_valid || functions.iter().any(|other| other.name == name) {
            return Err(Error::Input(format!(
                "tools[{index}]: each function needs a unique name of 1 to {MAX_FUNCTION_NAME_BYTES} letters, digits, \
                 '_', '-' or '.'"
            )));
        }
        let parameters = add_schema_defaults(function.parameters.unwrap_or_default());
        functions.push(FunctionDefinition { name, parameters, is_strict: function.strict == Some(true) });
    }
    Ok(functions)
}

/// Defaults `schema` to an object. If it lists its arguments, or is empty, the model cannot add others by default.
fn add_schema_defaults(mut schema: Map<String, Value>) -> Value {
    let declares_all_properties = |properties: &Value| {
        let mut required_names = schema.get("required").and_then(Value::as_array).into_iter().flatten();
        required_names.all(|name| name.as_str().is_some_and(|name| properties.get(name).is_some()))
            && !COMPOSITION_KEYWORDS.iter().any(|&keyword| schema.contains_key(keyword))
    };
    if schema.is_empty() || schema.get("properties").is_some_and(declares_all_properties) {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema.entry("type").or_insert("object".into());
    schema.into()
}
