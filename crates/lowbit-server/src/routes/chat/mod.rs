//! The adapter for `/v1/chat/completions`.

mod messages;

use std::sync::Arc;

use lowbit_formats::Result;
use lowbit_llm::GeneratedToken;
use lowbit_text::{ChatEvent, Message};
use serde::Serialize;
use serde_json::{Value, json};

use super::openai::{OpenAiEnvelope, OpenAiOptions, format_usage, write_stream_error};
use crate::chat::{ChatAdapter, ChatJob, ChatOutput, ChatSummary, prepare_chat};
use crate::client::Client;
use crate::error::ApiError;
use crate::generation::{MAX_CHOICE_COUNT, StreamFormat, StreamWriter};
use crate::logprobs::ChatLogprobs;
use crate::request::{ChatSettings, RequestFields, apply_tool_choice, take_function_tools, take_top_logprob_count};
use crate::state::ServerState;

pub struct ChatCompletionAdapter {
    envelope: OpenAiEnvelope,
    choices: Vec<ChoiceState>,
    includes_usage_chunk: bool,
}

#[derive(Clone)]
struct ChoiceState {
    /// The log-probabilities that have not been sent yet.
    logprobs: ChatLogprobs,
    has_sent_role: bool,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    output: ChoiceOutput,
    logprobs: Option<ChoiceLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum ChoiceOutput {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct ChoiceLogprobs {
    content: ChatLogprobs,
    refusal: (),
}

/// Removes the messages, the tools and the other settings that determine a chat completion's prompt.
pub fn take_conversation(fields: &mut RequestFields) -> Result<ChatSettings, ApiError> {
    let mut settings = ChatSettings::take_from(fields)?;
    settings.request.messages = messages::take_messages(fields)?;
    settings.request.tools = take_function_tools(fields)?;
    if let Some(tool_choice) = fields.take_optional("tool_choice")? {
        apply_tool_choice(&tool_choice, &mut settings.request)?;
    }
    Ok(settings)
}

impl ChatAdapter for ChatCompletionAdapter {
    const FORMAT: StreamFormat = StreamFormat::ServerSentEvents;

    fn parse_request(
        state: &Arc<ServerState>,
        client: &Client,
        mut fields: RequestFields,
    ) -> Result<(Self, ChatJob), ApiError> {
        let model = state.get_language_model()?;
        let ChatSettings { request, includes_reasoning } = take_conversation(&mut fields)?;
        let cache_scope = client.take_cache_scope(&mut fields)?;
        let top_logprob_count = take_top_logprob_count(&mut fields)?;
        let OpenAiOptions { mut options, choices_per_prompt, is_streaming, includes_usage_chunk } =
            OpenAiOptions::from_fields(fields, model)?;
        options.logprobs = top_logprob_count;

        let job = ChatJob::new(prepare_chat(model, &request, options)?, cache_scope);
        let object = if is_streaming { "chat.completion.chunk" } else { "chat.completion" };
        let choice =
            ChoiceState { logprobs: ChatLogprobs::new(model.engine.tokenizer().clone()), has_sent_role: false };
        let adapter = Self {
            envelope: OpenAiEnvelope::new("chatcmpl-", object, model),
            // A larger count is rejected when the job is submitted.
            choices: vec![choice; choices_per_prompt.min(MAX_CHOICE_COUNT)],
            includes_usage_chunk,
        };
        Ok((adapter, ChatJob { choice_count: choices_per_prompt, includes_reasoning, is_streaming, ..job }))
    }

    fn observe_token(&mut self, choice_index: usize, token: &GeneratedToken) -> Result<()> {
        self.choices[choice_index].logprobs.push(token)
    }

    fn build_body(
        mut self,
        outputs: Vec<ChatOutput>,
        summary: &ChatSummary,
    ) -> Result<impl Serialize + use<>, ApiError> {
        let choices = outputs.into_iter().enumerate().map(|(index, ChatOutput { message, finish })| Choice {
            index,
            output: ChoiceOutput::Message(format_message(message)),
            logprobs: self.choices[index].take_logprobs(),
            finish_reason: Some(finish.as_openai_str()),
        });
        Ok(self.envelope.build_body(choices.collect(), Some(format_chat_usage(summary))))
    }

    fn write_event(&mut self, index: usize, event: ChatEvent, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let finish_reason = if let ChatEvent::Finish(finish) = &event { Some(finish.as_openai_str()) } else { None };
        let mut delta = format_delta(event);
        let state = &mut self.choices[index];
        if !std::mem::replace(&mut state.has_sent_role, true) {
            delta["role"] = "assistant".into();
            if finish_reason.is_some() {
                delta["content"] = "".into();
            }
        }

        let choice =
            Choice { index, output: ChoiceOutput::Delta(delta), logprobs: state.take_logprobs(), finish_reason };
        writer.write_json(&self.envelope.build_body(vec![choice], None))
    }

    fn finish_stream(&mut self, summary: &ChatSummary, writer: &mut StreamWriter) -> Result<(), ApiError> {
        self.envelope.write_last_chunks(self.includes_usage_chunk.then(|| format_chat_usage(summary)), writer)
    }

    fn fail_stream(&mut self, error: &ApiError, writer: &mut StreamWriter) -> Result<(), ApiError> {
        write_stream_error(error, writer)
    }
}

impl ChoiceState {
    fn take_logprobs(&mut self) -> Option<ChoiceLogprobs> {
        (!self.logprobs.is_empty()).then(|| ChoiceLogprobs { content: self.logprobs.take(), refusal: () })
    }
}

fn format_message(message: Message) -> Value {
    let has_only_tool_calls = message.content.is_empty() && !message.tool_calls.is_empty();
    let mut formatted = json!({ "role": message.role, "content": (!has_only_tool_calls).then_some(message.content) });
    if let Some(reasoning) = message.reasoning {
        formatted["reasoning_content"] = reasoning.clone().into();
        formatted["reasoning"] = reasoning.into();
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().map(|call| format_tool_call(&call.id, &call.name, &call.arguments));
        formatted["tool_calls"] = calls.collect();
    }
    formatted
}

fn format_delta(event: ChatEvent) -> Value {
    match event {
        ChatEvent::Reasoning(delta) => json!({ "reasoning_content": delta, "reasoning": delta }),
        ChatEvent::Text(delta) => json!({ "content": delta }),
        ChatEvent::ToolCallStart { index, id, name } => {
            let mut call = format_tool_call(&id, &name, "");
            call["index"] = index.into();
            json!({ "tool_calls": [call] })
        }
        ChatEvent::ToolCallArguments { index, delta } => {
            json!({ "tool_calls": [{ "index": index, "function": { "arguments": delta } }] })
        }
        ChatEvent::Finish(_) => json!({}),
    }
}

fn format_tool_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn format_chat_usage(summary: &ChatSummary) -> Value {
    let mut usage = format_usage(summary.usage);
    usage["completion_tokens_details"] = json!({ "reasoning_tokens": summary.reasoning_token_count });
    usage
}
