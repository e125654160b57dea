//! Builds the rules for a response's blocks, its tool calls and their values, in the syntax of a model's format.

mod arguments;
mod atoms;
mod calls;
mod members;
mod numbers;
mod response;
mod strings;
mod values;

pub use atoms::{Atom, split_delimiter};
pub use response::build_response_rule;
pub use values::build_json_rule;
