//! The parsing of request bodies that the protocols share.

mod chat_settings;
mod content;
mod fields;
mod options;
mod schema;
mod tools;
mod unread_fields;

pub use chat_settings::{ChatSettings, convert_reasoning_switch, is_prefill};
pub use content::{Role, TextContent};
pub use fields::RequestFields;
pub use options::{take_generate_options, take_top_logprob_count};
pub use schema::{ResponseFormat, build_completion_grammar, take_response_schema};
pub use tools::{FunctionTool, apply_tool_choice, has_tool_type, qualify_function_name, take_function_tools};
