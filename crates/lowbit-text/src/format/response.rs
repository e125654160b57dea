//! What one request allows its response to contain.

use serde_json::Value;

use super::ChatFormat;
use crate::tools::ToolConfig;

/// The syntax and the constraints of one response.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResponseSpec {
    /// The model's format.
    pub format: ChatFormat,
    /// The position in the format at which the prompt ends.
    pub start: ResponseStart,
    /// The functions that the model may call, if there are any.
    pub tools: Option<ToolConfig>,
    /// The schema of the content. `None` allows any text.
    pub schema: Option<ResponseSchema>,
    /// The number of reasoning tokens after which the reasoning is closed.
    pub reasoning_budget: Option<usize>,
    /// The number of tokens at the end of the prompt that the template renders differently in the next turn, for
    /// example because it drops the reasoning. The KV cache takes a snapshot before them.
    pub rewritten_token_count: usize,
}

impl ResponseSpec {
    /// Returns whether the response needs a grammar.
    pub fn is_constrained(&self) -> bool {
        self.tools.is_some() || self.schema.is_some() || self.reasoning_budget.is_some()
    }
}

/// The position in a [`ChatFormat`] at which generation starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ResponseStart {
    /// The model may open a reasoning block.
    #[default]
    BeforeReasoning,
    /// The prompt has opened a reasoning block.
    InReasoning,
    /// The prompt has closed the reasoning block.
    AfterReasoning,
    /// The prompt has opened the content.
    InContent,
}

/// A JSON schema that a response's content must satisfy.
#[derive(Clone, Debug, PartialEq)]
pub struct ResponseSchema {
    /// The schema.
    pub schema: Value,
    /// Whether a keyword that cannot be enforced is an error. Otherwise it is ignored.
    pub is_strict: bool,
}
