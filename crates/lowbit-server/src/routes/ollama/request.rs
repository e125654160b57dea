//! Converts the requests of `/api/chat` and `/api/generate` to chat jobs.

use lowbit_llm::CacheScope;
use lowbit_text::{GenerateOptions, Message, OpenAiToolCall, Prompt, ReasoningEffort, ResponseSchema, ToolCall};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::chat::{ChatJob, prepare_chat};
use crate::error::ApiError;
use crate::models::ServedLanguageModel;
use crate::request::{
    ChatSettings, RequestFields, Role, build_completion_grammar, convert_reasoning_switch, is_prefill,
    take_function_tools,
};

/// What differs between `/api/chat` and `/api/generate`.
pub trait Route: Send + 'static {
    /// Whether a response has a `message`. Otherwise it has a `response` and a `context`.
    const HAS_MESSAGE: bool;

    /// Removes the fields that determine the prompt, and renders it.
    fn take_job(
        model: &ServedLanguageModel,
        fields: &mut RequestFields,
        options: GenerateOptions,
        cache_scope: CacheScope,
    ) -> Result<ChatJob, ApiError>;
}

pub struct ChatRoute;
pub struct GenerateRoute;

#[derive(Deserialize)]
struct RequestMessage {
    role: Role,
    content: Option<String>,
    thinking: Option<String>,
    images: Option<Vec<Value>>,
    tool_calls: Option<Vec<OpenAiToolCall>>,
    tool_name: Option<String>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected a boolean or a level such as "low", "medium" or "high""#)]
enum Think {
    Switch(bool),
    Level(ReasoningEffort),
}

impl Route for ChatRoute {
    const HAS_MESSAGE: bool = true;

    fn take_job(
        model: &ServedLanguageModel,
        fields: &mut RequestFields,
        options: GenerateOptions,
        cache_scope: CacheScope,
    ) -> Result<ChatJob, ApiError> {
        let ChatSettings { mut request, includes_reasoning } = take_settings(fields)?;
        let messages: Vec<RequestMessage> = fields.take_required("messages")?;
        request.messages = messages.into_iter().map(convert_message).collect::<Result<_, _>>()?;
        request.continue_final_message |= is_prefill(&request.messages);
        request.tools = take_function_tools(fields)?;
        request.tools.iter_mut().for_each(remove_unset_keywords);
        Ok(ChatJob { includes_reasoning, ..ChatJob::new(prepare_chat(model, &request, options)?, cache_scope) })
    }
}

impl Route for GenerateRoute {
    const HAS_MESSAGE: bool = false;

    fn take_job(
        model: &ServedLanguageModel,
        fields: &mut RequestFields,
        mut options: GenerateOptions,
        cache_scope: CacheScope,
    ) -> Result<ChatJob, ApiError> {
        let tokenizer = model.engine.tokenizer();
        let ChatSettings { mut request, includes_reasoning } = take_settings(fields)?;
        let text: String = fields.take_required("prompt")?;
        let system = fields.take_optional::<String>("system")?.filter(|system| !system.is_empty());
        let context: Vec<u32> = fields.take_optional("context")?.unwrap_or_default();
        let is_raw = fields.take_optional("raw")?.unwrap_or(false);

        let mut job = if is_raw || model.chat_template.is_none() {
            if system.is_some() {
                return Err(ApiError::from_invalid_field("system", "this field requires a chat template, and no raw"));
            }
            options.grammar = request.response_schema.map(build_completion_grammar);
            ChatJob::without_parser(Prompt::Text(tokenizer.encode(&text)?), options, cache_scope)
        } else {
            request.messages = system.map(Message::system).into_iter().chain([Message::user(text)]).collect();
            ChatJob { includes_reasoning, ..ChatJob::new(prepare_chat(model, &request, options)?, cache_scope) }
        };

        if !context.is_empty() {
            // The context holds the previous turns, and already starts with any BOS token.
            let bos_token_ids = tokenizer.encode("")?;
            let (Prompt::Text(token_ids) | Prompt::Chat(token_ids)) = &mut job.prompt;
            *token_ids = [&context, token_ids.strip_prefix(&bos_token_ids[..]).unwrap_or(token_ids)].concat();
        }
        Ok(job)
    }
}

/// Removes `think`, `format`, and the settings that every chat route accepts.
fn take_settings(fields: &mut RequestFields) -> Result<ChatSettings, ApiError> {
    let mut settings = ChatSettings::take_from(fields)?;
    if let Some(think) = fields.take_optional("think")? {
        settings.request.reasoning_effort = Some(match think {
            Think::Switch(is_enabled) => convert_reasoning_switch(is_enabled),
            Think::Level(effort) => effort,
        });
    }

    let schema = match fields.take_optional("format")? {
        None => return Ok(settings),
        Some(Value::String(name)) if name.is_empty() => return Ok(settings),
        Some(Value::String(name)) if name == "json" => json!({ "type": "object" }),
        Some(schema @ Value::Object(_)) => schema,
        Some(_) => return Err(ApiError::from_invalid_field("format", r#"expected "json" or a JSON schema"#)),
    };
    settings.request.response_schema = Some(ResponseSchema { schema, is_strict: false });
    Ok(settings)
}

fn convert_message(message: RequestMessage) -> Result<Message, ApiError> {
    if message.images.is_some_and(|images| !images.is_empty()) {
        return Err(ApiError::from_invalid_field("messages", "images are not supported"));
    }
    Ok(Message {
        role: message.role.as_str().into(),
        content: message.content.unwrap_or_default(),
        reasoning: message.thinking,
        tool_calls: message.tool_calls.into_iter().flatten().map(ToolCall::from).collect(),
        tool_call_id: message.tool_call_id,
        name: message.tool_name,
        ..Message::default()
    })
}

/// Removes the `"type": ""` and `"properties": null` that ollama's Go client sends for a function without parameters.
fn remove_unset_keywords(tool: &mut Value) {
    if let Some(Value::Object(schema)) = tool.pointer_mut("/function/parameters") {
        schema.retain(|keyword, value| !value.is_null() && (keyword != "type" || *value != ""));
    }
}
