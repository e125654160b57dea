//! Converts the Responses API's tools, whose functions can be grouped in namespaces.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;
use crate::request::{FunctionTool, has_tool_type, qualify_function_name};

/// Each of its functions holds a copy of a namespace's name.
const MAX_NAMESPACE_BYTES: usize = 128;

/// A function's name as the client knows it.
pub struct NamespacedName {
    pub namespace: String,
    pub name: String,
}

#[derive(Deserialize)]
struct Namespace {
    name: String,
    tools: Vec<Value>,
}

#[derive(Default)]
pub struct ToolSet {
    /// Every function, in the format of chat completions.
    pub chat_tools: Vec<Value>,
    /// The tools that the model can call, as the response lists them.
    pub accepted_tools: Vec<Value>,
    /// The functions in namespaces, by the names that the model calls them by.
    pub namespaced_names: BTreeMap<String, NamespacedName>,
}

impl ToolSet {
    pub fn from_tools(tools: impl IntoIterator<Item = Value>) -> Result<Self, ApiError> {
        let mut tool_set = Self::default();
        for mut tool in tools {
            if tool["type"] == "namespace" {
                tool_set.add_namespace(&tool)?;
            } else if has_tool_type(&tool, "function") {
                tool_set.chat_tools.push(FunctionTool::from_json(&tool)?.to_chat_tool());
                // A response must have these keys, although a request may omit them.
                tool["type"] = "function".into();
                tool["parameters"] = tool["parameters"].take();
                tool["strict"] = (tool["strict"] == true).into();
            } else {
                continue;
            }
            tool_set.accepted_tools.push(tool);
        }
        Ok(tool_set)
    }

    fn add_namespace(&mut self, tool: &Value) -> Result<(), ApiError> {
        let namespace: Namespace =
            serde_path_to_error::deserialize(tool).map_err(|error| ApiError::from_invalid_field("tools", error))?;
        if namespace.name.len() > MAX_NAMESPACE_BYTES {
            let message = format!("the name of a namespace is limited to {MAX_NAMESPACE_BYTES} bytes");
            return Err(ApiError::from_invalid_field("tools", message));
        }

        for tool in namespace.tools.iter().filter(|tool| has_tool_type(tool, "function")) {
            let mut function = FunctionTool::from_json(tool)?;
            let qualified_name = qualify_function_name(Some(&namespace.name), &function.name);
            let name = std::mem::replace(&mut function.name, qualified_name.clone());
            self.chat_tools.push(function.to_chat_tool());
            self.namespaced_names.insert(qualified_name, NamespacedName { namespace: namespace.name.clone(), name });
        }
        Ok(())
    }
}
