//! Formats the responses of `/api/chat` and `/api/generate`.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowbit_formats::Result;
use lowbit_llm::GeneratedToken;
use lowbit_text::{ChatEvent, FinishReason, Message, ToolCall};
use serde::Serialize;
use serde_json::{Value, json};

use super::request::Route;
use crate::chat::{ChatAdapter, ChatJob, ChatOutput, ChatSummary, parse_arguments};
use crate::client::Client;
use crate::error::ApiError;
use crate::generation::{StreamFormat, StreamWriter};
use crate::logprobs::ChatLogprobs;
use crate::protocol::Protocol;
use crate::request::{RequestFields, take_generate_options, take_top_logprob_count};
use crate::state::ServerState;

pub struct OllamaAdapter<R> {
    model_name: String,
    arrival_time: Instant,
    /// The token IDs of the prompt and the output, if the response returns them.
    context: Option<Vec<u32>>,
    /// The log-probabilities that have not been sent yet.
    logprobs: ChatLogprobs,
    /// A stream's tool calls. They are sent after the last one is complete, because their arguments are JSON objects.
    tool_calls: Message,
    finish_reason: FinishReason,
    route: PhantomData<R>,
}

/// A response, or one line of a stream.
#[derive(Serialize)]
pub struct Chunk {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "ChatLogprobs::is_empty")]
    logprobs: ChatLogprobs,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Vec<u32>>,
}

impl<R: Route> ChatAdapter for OllamaAdapter<R> {
    const FORMAT: StreamFormat = StreamFormat::JsonLines;

    fn parse_request(
        state: &Arc<ServerState>,
        client: &Client,
        mut fields: RequestFields,
    ) -> Result<(Self, ChatJob), ApiError> {
        let model = state.get_language_model()?;
        let mut option_fields = fields.take_object("options")?;
        let mut options = take_generate_options(&mut option_fields, model)?;
        option_fields.finish()?;
        options.logprobs = take_top_logprob_count(&mut fields)?;

        let cache_scope = client.take_cache_scope(&mut fields)?;
        let is_streaming = fields.take_optional("stream")?.unwrap_or(true);
        let job = R::take_job(model, &mut fields, options, cache_scope)?;
        fields.finish()?;

        let adapter = Self {
            model_name: model.name.clone(),
            arrival_time: client.arrival_time,
            context: (!R::HAS_MESSAGE).then(|| job.prompt.token_ids().to_vec()),
            logprobs: ChatLogprobs::new(model.engine.tokenizer().clone()),
            tool_calls: Message::assistant(""),
            finish_reason: FinishReason::Stop,
            route: PhantomData,
        };
        Ok((adapter, ChatJob { is_streaming, ..job }))
    }

    fn observe_token(&mut self, _: usize, token: &GeneratedToken) -> Result<()> {
        if let Some(context) = &mut self.context {
            context.push(token.id);
        }
        self.logprobs.push(token)
    }

    fn build_body(
        mut self,
        mut outputs: Vec<ChatOutput>,
        summary: &ChatSummary,
    ) -> Result<impl Serialize + use<R>, ApiError> {
        let ChatOutput { message, finish } = outputs.swap_remove(0);
        self.finish_reason = finish.reason;
        self.format_last_chunk(message, summary)
    }

    fn write_event(&mut self, _: usize, event: ChatEvent, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let mut message = Message::assistant("");
        match event {
            ChatEvent::Reasoning(_) | ChatEvent::Text(_) => message.apply_event(&event),
            ChatEvent::ToolCallStart { .. } | ChatEvent::ToolCallArguments { .. } => {
                self.tool_calls.apply_event(&event);
                return Ok(());
            }
            ChatEvent::Finish(finish) => {
                self.finish_reason = finish.reason;
                if !finish.has_tool_calls {
                    return Ok(());
                }
                message.tool_calls = std::mem::take(&mut self.tool_calls.tool_calls);
            }
        }
        writer.write_json(&self.format_chunk(message)?)
    }

    fn finish_stream(&mut self, summary: &ChatSummary, writer: &mut StreamWriter) -> Result<(), ApiError> {
        writer.write_json(&self.format_last_chunk(Message::assistant(""), summary)?)
    }

    fn fail_stream(&mut self, error: &ApiError, writer: &mut StreamWriter) -> Result<(), ApiError> {
        writer.write_json(&error.format_body(Protocol::Ollama))
    }
}

impl<R: Route> OllamaAdapter<R> {
    fn format_chunk(&mut self, message: Message) -> Result<Chunk, ApiError> {
        let mut fields = format_text_fields::<R>(&self.model_name, message.content, message.reasoning);
        let tool_calls = format_tool_calls(message.tool_calls, self.finish_reason)?;
        if !tool_calls.is_empty() {
            fields["message"]["tool_calls"] = tool_calls.into();
        }
        Ok(Chunk { fields, logprobs: self.logprobs.take(), context: None })
    }

    fn format_last_chunk(&mut self, message: Message, summary: &ChatSummary) -> Result<Chunk, ApiError> {
        let end_time = Instant::now();
        let first_token_time = summary.first_token_time.unwrap_or(end_time);

        let Chunk { mut fields, logprobs, .. } = self.format_chunk(message)?;
        fields["done"] = true.into();
        fields["done_reason"] = self.finish_reason.as_openai_str().into();
        fields["total_duration"] = count_nanoseconds(end_time - self.arrival_time).into();
        fields["load_duration"] = 0.into();
        fields["prompt_eval_count"] = summary.usage.prompt_token_count.into();
        fields["prompt_eval_cached_count"] = summary.usage.cached_token_count.into();
        fields["prompt_eval_duration"] = count_nanoseconds(first_token_time - self.arrival_time).into();
        fields["eval_count"] = summary.usage.generated_token_count.into();
        fields["eval_duration"] = count_nanoseconds(end_time - first_token_time).into();
        Ok(Chunk { fields, logprobs, context: self.context.take() })
    }
}

/// Returns the response to a request that only loads the model.
pub fn format_load_response<R: Route>(model_name: &str) -> Value {
    let mut fields = format_text_fields::<R>(model_name, String::new(), None);
    fields["done"] = true.into();
    fields["done_reason"] = "load".into();
    fields
}

pub fn count_nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Returns a chunk that holds `content` and `reasoning`, and is not the last.
fn format_text_fields<R: Route>(model_name: &str, content: String, reasoning: Option<String>) -> Value {
    let mut fields = json!({ "model": model_name, "created_at": jiff::Timestamp::now().to_string(), "done": false });
    let output = if R::HAS_MESSAGE {
        fields["message"] = json!({ "role": "assistant", "content": content });
        &mut fields["message"]
    } else {
        fields["response"] = content.into();
        &mut fields
    };
    if let Some(reasoning) = reasoning {
        output["thinking"] = reasoning.into();
    }
    fields
}

/// Formats `calls`, omitting one whose arguments were truncated.
fn format_tool_calls(calls: Vec<ToolCall>, finish_reason: FinishReason) -> Result<Vec<Value>> {
    let mut formatted = Vec::new();
    for (index, ToolCall { id, name, arguments }) in calls.into_iter().enumerate() {
        if let Some(arguments) = parse_arguments(&arguments, finish_reason)? {
            formatted.push(json!({ "id": id, "function": { "index": index, "name": name, "arguments": arguments } }));
        }
    }
    Ok(formatted)
}
