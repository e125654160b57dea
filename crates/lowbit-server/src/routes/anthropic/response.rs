//! Formats a response as one of Anthropic's messages, or as the events that stream it.

use std::sync::Arc;

use lowbit_llm::Usage;
use lowbit_text::{ChatEvent, ChatFinish, FinishReason};
use serde::Serialize;
use serde_json::{Value, json};

use super::request::parse_job;
use crate::chat::{
    BlockEvent, BlockKind, BlockSequence, ChatAdapter, ChatJob, ChatOutput, ChatSummary, generate_id, parse_arguments,
};
use crate::client::Client;
use crate::error::ApiError;
use crate::generation::{StreamFormat, StreamWriter};
use crate::protocol::Protocol;
use crate::request::RequestFields;
use crate::state::ServerState;

/// Clients send a thinking block back only if it has a signature. The server does not verify it.
const THINKING_SIGNATURE: &str = "lowbit";

pub struct MessageAdapter {
    id: String,
    model_name: String,
    prompt_token_count: usize,
    streamed_blocks: BlockSequence,
    /// It is set when a stream's choice has finished.
    finish: Option<ChatFinish>,
}

impl ChatAdapter for MessageAdapter {
    const FORMAT: StreamFormat = StreamFormat::ServerSentEvents;

    fn parse_request(
        state: &Arc<ServerState>,
        client: &Client,
        fields: RequestFields,
    ) -> Result<(Self, ChatJob), ApiError> {
        let model = state.get_language_model()?;
        let job = parse_job(model, client, fields)?;
        let adapter = Self {
            id: generate_id("msg_"),
            model_name: model.name.clone(),
            prompt_token_count: job.prompt.token_ids().len(),
            streamed_blocks: BlockSequence::default(),
            finish: None,
        };
        Ok((adapter, job))
    }

    fn build_body(
        mut self,
        mut outputs: Vec<ChatOutput>,
        summary: &ChatSummary,
    ) -> Result<impl Serialize + use<>, ApiError> {
        let ChatOutput { message, finish } = outputs.swap_remove(0);
        let mut content = Vec::new();
        for block in BlockSequence::from_message(message).blocks {
            let mut formatted = format_empty_block(&block.kind);
            match block.kind {
                BlockKind::Reasoning => {
                    formatted["thinking"] = block.text.into();
                    formatted["signature"] = THINKING_SIGNATURE.into();
                }
                BlockKind::Text => formatted["text"] = block.text.into(),
                // As in Anthropic's API, a call that `max_tokens` truncates remains, without its arguments.
                BlockKind::ToolCall { .. } => {
                    formatted["input"] = parse_arguments(&block.text, finish.reason)?.unwrap_or_default().into();
                }
            }
            content.push(formatted);
        }

        self.finish = Some(finish);
        Ok(self.format_message(content, summary))
    }

    fn start_stream(&mut self, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let usage = Usage { prompt_token_count: self.prompt_token_count, ..Usage::default() };
        let message = self.format_message(Vec::new(), &ChatSummary { usage, ..ChatSummary::default() });
        write_typed_event("message_start", json!({ "message": message }), writer)
    }

    fn write_event(&mut self, _: usize, event: ChatEvent, writer: &mut StreamWriter) -> Result<(), ApiError> {
        if let ChatEvent::Finish(finish) = &event {
            self.finish = Some(finish.clone());
        }
        let changes = self.streamed_blocks.push_event(event);
        changes.into_iter().try_for_each(|change| self.write_block_event(change, writer))
    }

    fn finish_stream(&mut self, summary: &ChatSummary, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let delta = json!({ "stop_reason": self.get_stop_reason(), "stop_sequence": self.get_stop_sequence() });
        write_typed_event("message_delta", json!({ "delta": delta, "usage": format_usage(summary) }), writer)?;
        write_typed_event("message_stop", json!({}), writer)
    }

    fn fail_stream(&mut self, error: &ApiError, writer: &mut StreamWriter) -> Result<(), ApiError> {
        writer.write_named_json("error", &error.format_body(Protocol::Anthropic))
    }
}

impl MessageAdapter {
    fn format_message(&self, content: Vec<Value>, summary: &ChatSummary) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            "stop_reason": self.get_stop_reason(),
            "stop_sequence": self.get_stop_sequence(),
            "usage": format_usage(summary),
        })
    }

    fn get_stop_reason(&self) -> Option<&'static str> {
        self.finish.as_ref().map(|finish| match finish.reason {
            FinishReason::MaxTokens => "max_tokens",
            FinishReason::ContextFull => "model_context_window_exceeded",
            FinishReason::Stop if finish.has_tool_calls => "tool_use",
            FinishReason::Stop if finish.stop_string.is_some() => "stop_sequence",
            FinishReason::Stop => "end_turn",
        })
    }

    fn get_stop_sequence(&self) -> Option<&str> {
        self.finish.as_ref()?.stop_string.as_deref()
    }

    fn write_block_event(&self, event: BlockEvent, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let get_kind = |index: usize| &self.streamed_blocks.blocks[index].kind;
        match event {
            BlockEvent::Start { index } => {
                let fields = json!({ "index": index, "content_block": format_empty_block(get_kind(index)) });
                write_typed_event("content_block_start", fields, writer)
            }
            BlockEvent::Delta { index, delta } => {
                let delta = match get_kind(index) {
                    BlockKind::Reasoning => json!({ "type": "thinking_delta", "thinking": delta }),
                    BlockKind::Text => json!({ "type": "text_delta", "text": delta }),
                    BlockKind::ToolCall { .. } => json!({ "type": "input_json_delta", "partial_json": delta }),
                };
                write_typed_event("content_block_delta", json!({ "index": index, "delta": delta }), writer)
            }
            BlockEvent::Stop { index } => {
                if *get_kind(index) == BlockKind::Reasoning {
                    let delta = json!({ "type": "signature_delta", "signature": THINKING_SIGNATURE });
                    write_typed_event("content_block_delta", json!({ "index": index, "delta": delta }), writer)?;
                }
                write_typed_event("content_block_stop", json!({ "index": index }), writer)
            }
        }
    }
}

/// Writes the JSON object `fields` as an event, whose name is also its `type`.
fn write_typed_event(event_type: &str, mut fields: Value, writer: &mut StreamWriter) -> Result<(), ApiError> {
    fields["type"] = event_type.into();
    writer.write_named_json(event_type, &fields)
}

fn format_empty_block(kind: &BlockKind) -> Value {
    match kind {
        BlockKind::Reasoning => json!({ "type": "thinking", "thinking": "", "signature": "" }),
        BlockKind::Text => json!({ "type": "text", "text": "" }),
        BlockKind::ToolCall { id, name } => json!({ "type": "tool_use", "id": id, "name": name, "input": {} }),
    }
}

/// Unlike OpenAI's prompt count, `input_tokens` excludes the cached tokens.
fn format_usage(summary: &ChatSummary) -> Value {
    let usage = summary.usage;
    json!({
        "input_tokens": usage.prompt_token_count - usage.cached_token_count,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_token_count,
        "output_tokens": usage.generated_token_count,
        "output_tokens_details": { "thinking_tokens": summary.reasoning_token_count },
    })
}
