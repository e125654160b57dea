//! Parses the fields that every chat route accepts, apart from its messages, its tools and its generation options.

use lowbit_text::{ChatRequest, Message, ReasoningEffort};
use serde::Deserialize;
use serde_json::Map;

use super::{RequestFields, Role, take_response_schema};
use crate::error::ApiError;

/// The names of the reasoning budget in llama.cpp and vLLM.
const REASONING_BUDGET_ALIASES: [&str; 3] =
    ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"];

pub struct ChatSettings {
    /// A request without messages or tools.
    pub request: ChatRequest,
    /// Whether the response contains the model's reasoning.
    pub includes_reasoning: bool,
}

/// The `reasoning` field of the Responses API, with OpenRouter's extensions.
#[derive(Default, Deserialize)]
struct ReasoningConfig {
    effort: Option<ReasoningEffort>,
    max_tokens: Option<i64>,
    enabled: Option<bool>,
}

impl ChatSettings {
    pub fn take_from(fields: &mut RequestFields) -> Result<Self, ApiError> {
        for alias in REASONING_BUDGET_ALIASES {
            fields.rename(alias, "reasoning_budget")?;
        }
        let reasoning: ReasoningConfig = fields.take_optional("reasoning")?.unwrap_or_default();
        let effort = reasoning.effort.or(reasoning.enabled.map(convert_reasoning_switch));
        let budget = fields.take_optional("reasoning_budget")?.or(reasoning.max_tokens);

        let continue_final_message = fields.take_optional("continue_final_message")?.unwrap_or(false);
        let mut template_variables: Map<_, _> = fields.take_optional("chat_template_kwargs")?.unwrap_or_default();
        if continue_final_message {
            fields.require_default("add_generation_prompt", false)?;
        } else if fields.take_optional("add_generation_prompt")? == Some(false) {
            template_variables.insert("add_generation_prompt".into(), false.into());
        }
        fields.require_default("add_special_tokens", false)?;

        let request = ChatRequest {
            parallel_tool_calls: fields.take_optional("parallel_tool_calls")?,
            response_schema: take_response_schema(fields)?,
            reasoning_effort: fields.take_optional("reasoning_effort")?.or(effort),
            // A negative budget means no limit.
            reasoning_budget: budget.and_then(|budget| budget.try_into().ok()),
            continue_final_message,
            template_variables,
            ..ChatRequest::default()
        };
        Ok(Self { request, includes_reasoning: fields.take_optional("include_reasoning")?.unwrap_or(true) })
    }
}

/// Returns the effort for a protocol that only turns reasoning on or off.
pub fn convert_reasoning_switch(is_enabled: bool) -> ReasoningEffort {
    if is_enabled { ReasoningEffort::Medium } else { ReasoningEffort::None }
}

/// Returns whether `messages` end with the start of the assistant's response, which Anthropic and ollama continue.
pub fn is_prefill(messages: &[Message]) -> bool {
    messages.last().is_some_and(|message| message.role == Role::Assistant.as_str() && message.tool_calls.is_empty())
}
