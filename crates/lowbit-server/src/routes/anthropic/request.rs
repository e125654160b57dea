//! Converts a request of the Messages API to a chat job.

use lowbit_text::{ChatRequest, ReasoningEffort, ResponseSchema, ToolChoice};
use serde::Deserialize;
use serde_json::Value;

use super::messages::take_messages;
use crate::chat::{ChatJob, prepare_chat};
use crate::client::{CacheLabels, Client};
use crate::error::ApiError;
use crate::models::ServedLanguageModel;
use crate::request::{
    ChatSettings, FunctionTool, RequestFields, ResponseFormat, has_tool_type, is_prefill, take_generate_options,
};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Disabled,
    Enabled {
        budget_tokens: Option<usize>,
    },
    #[serde(alias = "between_tools")]
    Adaptive,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<ReasoningEffort>,
    format: Option<ResponseFormat>,
}

#[derive(Deserialize)]
struct RequestToolChoice {
    #[serde(flatten)]
    mode: ToolMode,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ToolMode {
    Auto,
    Any,
    None,
    Tool { name: String },
}

pub fn parse_job(model: &ServedLanguageModel, client: &Client, mut fields: RequestFields) -> Result<ChatJob, ApiError> {
    let ChatSettings { mut request, includes_reasoning } = ChatSettings::take_from(&mut fields)?;
    request.messages = take_messages(&mut fields)?;
    request.continue_final_message |= is_prefill(&request.messages);
    take_tools(&mut fields, &mut request)?;
    take_output_config(&mut fields, &mut request)?;

    let mut labels = CacheLabels::take_from(&mut fields)?;
    labels.user = fields.take_object("metadata")?.take_optional("user_id")?.or(labels.user);
    let is_streaming = fields.take_optional("stream")?.unwrap_or(false);
    let options = take_generate_options(&mut fields, model)?;
    fields.finish()?;

    // Some models always reason. A client that did not ask for that expects its first block to be text.
    let includes_reasoning = includes_reasoning && request.reasoning_effort != Some(ReasoningEffort::None);
    let job = ChatJob::new(prepare_chat(model, &request, options)?, client.create_cache_scope(labels));
    Ok(ChatJob { includes_reasoning, is_streaming, ..job })
}

fn take_tools(fields: &mut RequestFields, request: &mut ChatRequest) -> Result<(), ApiError> {
    let tools: Vec<Value> = fields.take_optional("tools")?.unwrap_or_default();
    for tool in tools.iter().filter(|tool| has_tool_type(tool, "custom")) {
        request.tools.push(FunctionTool::from_json(tool)?.to_chat_tool());
    }

    if let Some(RequestToolChoice { mode, disable_parallel_tool_use }) = fields.take_optional("tool_choice")? {
        request.tool_choice = match mode {
            ToolMode::Auto => ToolChoice::Auto,
            ToolMode::Any => ToolChoice::Required,
            ToolMode::None => ToolChoice::None,
            ToolMode::Tool { name } => ToolChoice::Function(name),
        };
        if disable_parallel_tool_use == Some(true) {
            request.parallel_tool_calls = Some(false);
        }
    }
    Ok(())
}

/// Applies `thinking` and `output_config`. As in Anthropic's API, reasoning is off unless the request enables it.
fn take_output_config(fields: &mut RequestFields, request: &mut ChatRequest) -> Result<(), ApiError> {
    let OutputConfig { effort, format } = fields.take_optional("output_config")?.unwrap_or_default();
    if let Some(schema) = format.or(fields.take_optional("output_format")?).and_then(ResponseFormat::into_schema) {
        request.response_schema = Some(ResponseSchema { is_strict: true, ..schema });
    }

    let enabled_effort = effort.or(request.reasoning_effort).unwrap_or(ReasoningEffort::Medium);
    request.reasoning_effort = Some(match fields.take_optional("thinking")? {
        None => request.reasoning_effort.unwrap_or(ReasoningEffort::None),
        Some(Thinking::Disabled) => ReasoningEffort::None,
        Some(Thinking::Adaptive) => enabled_effort,
        Some(Thinking::Enabled { budget_tokens }) => {
            request.reasoning_budget = budget_tokens.or(request.reasoning_budget);
            enabled_effort
        }
    });
    Ok(())
}
