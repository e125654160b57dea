//! A request's tools: their validation, the functions that the model may call, and the types of their arguments.

mod argument_types;
mod config;
mod selection;

pub(crate) use argument_types::find_argument_types;
pub use config::{FunctionDefinition, ToolConfig};
pub use selection::ToolChoice;
pub(crate) use selection::{is_name_character, select_tools};
