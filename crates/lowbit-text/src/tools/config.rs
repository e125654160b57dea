//! The tools that are available to a request.

use serde_json::Value;

/// The functions that the model may call in its next turn, and the constraints on calling them.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolConfig {
    /// The available functions. There must be at least one.
    pub functions: Vec<FunctionDefinition>,
    /// Whether the turn must contain a tool call.
    pub is_required: bool,
    /// Whether the turn may contain more than one tool call.
    pub allows_parallel_calls: bool,
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct FunctionDefinition {
    /// The name by which a tool call refers to the function.
    pub name: String,
    /// The JSON schema of the function's arguments.
    pub parameters: Value,
    /// Whether a keyword of `parameters` that cannot be enforced is an error. Otherwise it is ignored.
    pub is_strict: bool,
}
