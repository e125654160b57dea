//! Converts a request of the Responses API to a chat job.

use std::collections::BTreeMap;

use lowbit_text::Message;
use serde_json::{Value, json};

use super::input::{Conversation, take_items};
use super::store::StoredItem;
use super::tools::{NamespacedName, ToolSet};
use crate::chat::{ChatJob, prepare_chat};
use crate::client::Client;
use crate::error::ApiError;
use crate::request::{ChatSettings, RequestFields, ResponseFormat, apply_tool_choice, take_generate_options};
use crate::state::ServerState;

/// The element of `include` that requests log-probabilities.
const INCLUDE_LOGPROBS: &str = "message.output_text.logprobs";

pub struct ParsedRequest {
    pub job: ChatJob,
    /// A JSON object with the settings that the response repeats.
    pub echoed_fields: Value,
    pub namespaced_names: BTreeMap<String, NamespacedName>,
    /// The conversation's items, if the response is to be stored.
    pub items_to_store: Option<Vec<StoredItem>>,
}

impl ParsedRequest {
    pub fn from_fields(state: &ServerState, client: &Client, mut fields: RequestFields) -> Result<Self, ApiError> {
        let model = state.get_language_model()?;
        if fields.get("prompt").is_some() {
            return Err(ApiError::from_invalid_field("prompt", "stored prompts are not supported; use instructions"));
        }
        let mut echoed_fields = copy_echoed_fields(&fields);

        let ChatSettings { mut request, includes_reasoning } = ChatSettings::take_from(&mut fields)?;
        let items = take_items(&mut fields, &state.response_store, client.api_key_index)?;
        let conversation = Conversation::from_items(&items)?;
        let instructions = fields.take_optional::<String>("instructions")?.filter(|text| !text.is_empty());
        request.messages = instructions.map(Message::system).into_iter().chain(conversation.messages).collect();

        let tools: Vec<Value> = fields.take_optional("tools")?.unwrap_or_default();
        let tool_set = ToolSet::from_tools(tools.into_iter().chain(conversation.additional_tools))?;
        request.tools = tool_set.chat_tools;
        if let Some(tool_choice) = fields.take_optional("tool_choice")? {
            apply_tool_choice(&tool_choice, &mut request)?;
        }

        let mut text_config = fields.take_object("text")?;
        let schema = text_config.take_optional("format")?.and_then(ResponseFormat::into_schema);
        request.response_schema = schema.or(request.response_schema);
        text_config.finish()?;

        let mut options = take_generate_options(&mut fields, model)?;
        options.logprobs = take_top_logprob_count(&mut fields)?;
        let cache_scope = client.take_cache_scope(&mut fields)?;
        let is_stored = fields.take_optional("store")?.unwrap_or(true);
        let is_streaming = fields.take_optional("stream")?.unwrap_or(false);
        fields.take_object("stream_options")?.finish()?;
        fields.finish()?;

        echoed_fields["model"] = model.name.clone().into();
        echoed_fields["tools"] = tool_set.accepted_tools.into();
        for (name, default) in [("temperature", options.sampling.temperature), ("top_p", options.sampling.top_p)] {
            if echoed_fields[name].is_null() {
                echoed_fields[name] = default.into();
            }
        }

        let job = ChatJob::new(prepare_chat(model, &request, options)?, cache_scope);
        Ok(Self {
            job: ChatJob { includes_reasoning, is_streaming, ..job },
            echoed_fields,
            namespaced_names: tool_set.namespaced_names,
            items_to_store: is_stored.then_some(items),
        })
    }
}

/// Returns the fields that a response repeats from its request, with defaults for those that are absent.
fn copy_echoed_fields(fields: &RequestFields) -> Value {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", true.into()),
        ("previous_response_id", Value::Null),
        ("reasoning", Value::Null),
        ("temperature", Value::Null),
        ("text", json!({ "format": { "type": "text" } })),
        ("tool_choice", "auto".into()),
        ("top_p", Value::Null),
    ];
    defaults.into_iter().map(|(name, default)| (name, fields.get(name).cloned().unwrap_or(default))).collect()
}

/// Returns `top_logprobs` if it is positive or if `include` lists log-probabilities, and otherwise `None`.
fn take_top_logprob_count(fields: &mut RequestFields) -> Result<Option<usize>, ApiError> {
    let included: Vec<String> = fields.take_optional("include")?.unwrap_or_default();
    let count = fields.take_optional("top_logprobs")?.unwrap_or(0);
    Ok((count > 0 || included.iter().any(|name| name == INCLUDE_LOGPROBS)).then_some(count))
}
