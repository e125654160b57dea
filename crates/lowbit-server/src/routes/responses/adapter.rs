//! Builds, streams and stores one response.

use std::sync::Arc;

use lowbit_formats::Result;
use lowbit_llm::GeneratedToken;
use lowbit_text::ChatEvent;
use serde::Serialize;
use serde_json::{Value, json};

use super::output::{ResponseFormatter, ResponseObject, Status};
use super::request::ParsedRequest;
use super::store::{StoredItem, StoredResponse, serialize_for_store};
use crate::chat::{BlockEvent, BlockKind, BlockSequence, ChatAdapter, ChatJob, ChatOutput, ChatSummary};
use crate::client::Client;
use crate::error::ApiError;
use crate::generation::{StreamFormat, StreamWriter};
use crate::logprobs::ChatLogprobs;
use crate::request::RequestFields;
use crate::state::ServerState;

pub struct ResponseAdapter {
    state: Arc<ServerState>,
    api_key_index: Option<usize>,
    items_to_store: Option<Vec<StoredItem>>,
    formatter: ResponseFormatter,
    output: BlockSequence,
    status: Status,
    logprobs: ChatLogprobs,
    /// The log-probabilities since the last text delta. It is `None` unless the response is streamed.
    pending_logprobs: Option<ChatLogprobs>,
    next_sequence_number: usize,
}

#[derive(Serialize)]
struct StreamEvent<'a, F> {
    #[serde(rename = "type")]
    event_type: &'a str,
    sequence_number: usize,
    #[serde(flatten)]
    fields: F,
}

/// The fields of an event about the whole response.
#[derive(Serialize)]
struct ResponseFields<'a> {
    response: &'a ResponseObject,
}

#[derive(Serialize)]
struct TextDeltaFields {
    #[serde(flatten)]
    other_fields: Value,
    logprobs: Option<ChatLogprobs>,
}

impl ChatAdapter for ResponseAdapter {
    const FORMAT: StreamFormat = StreamFormat::ServerSentEvents;

    fn parse_request(
        state: &Arc<ServerState>,
        client: &Client,
        fields: RequestFields,
    ) -> Result<(Self, ChatJob), ApiError> {
        let request = ParsedRequest::from_fields(state, client, fields)?;
        let logprobs = ChatLogprobs::new(state.get_language_model()?.engine.tokenizer().clone());
        let adapter = Self {
            state: state.clone(),
            api_key_index: client.api_key_index,
            items_to_store: request.items_to_store,
            formatter: ResponseFormatter::new(request.echoed_fields, request.namespaced_names, logprobs.clone()),
            output: BlockSequence::default(),
            status: Status::InProgress,
            pending_logprobs: request.job.is_streaming.then(|| logprobs.clone()),
            logprobs,
            next_sequence_number: 0,
        };
        Ok((adapter, request.job))
    }

    fn observe_token(&mut self, _: usize, token: &GeneratedToken) -> Result<()> {
        self.pending_logprobs.iter_mut().chain([&mut self.logprobs]).try_for_each(|logprobs| logprobs.push(token))
    }

    fn build_body(
        mut self,
        mut outputs: Vec<ChatOutput>,
        summary: &ChatSummary,
    ) -> Result<impl Serialize + use<>, ApiError> {
        let ChatOutput { message, finish } = outputs.swap_remove(0);
        self.output = BlockSequence::from_message(message);
        self.status = Status::from_finish_reason(finish.reason);
        self.complete_response(summary)
    }

    fn start_stream(&mut self, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let response = self.formatter.format_response(Status::InProgress, &[], None);
        self.write_stream_event("response.created", ResponseFields { response: &response }, writer)?;
        self.write_stream_event("response.in_progress", ResponseFields { response: &response }, writer)
    }

    fn write_event(&mut self, _: usize, event: ChatEvent, writer: &mut StreamWriter) -> Result<(), ApiError> {
        if let ChatEvent::Finish(finish) = &event {
            self.status = Status::from_finish_reason(finish.reason);
        }
        self.output.push_event(event).into_iter().try_for_each(|change| match change {
            BlockEvent::Start { index } => self.write_item_start(index, writer),
            BlockEvent::Delta { index, delta } => self.write_item_delta(index, delta, writer),
            BlockEvent::Stop { index } => self.write_item_end(index, writer),
        })
    }

    fn finish_stream(&mut self, summary: &ChatSummary, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let response = self.complete_response(summary)?;
        let event_type = if self.status == Status::Completed { "response.completed" } else { "response.incomplete" };
        self.write_stream_event(event_type, ResponseFields { response: &response }, writer)
    }

    fn fail_stream(&mut self, error: &ApiError, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let mut response = self.formatter.format_response(Status::Failed, &self.output.blocks, None);
        response.error = Some(json!({ "code": "server_error", "message": error.message() }));
        self.write_stream_event("response.failed", ResponseFields { response: &response }, writer)
    }
}

impl ResponseAdapter {
    /// Returns the final response, after storing it if the request asked for that.
    fn complete_response(&mut self, summary: &ChatSummary) -> Result<ResponseObject, ApiError> {
        let mut response = self.formatter.format_response(self.status, &self.output.blocks, Some(summary));
        if let Some(input_items) = self.items_to_store.take() {
            let output_items = response.output.iter().map(serialize_for_store).collect::<Result<_, _>>()?;
            let stored = StoredResponse { body: serialize_for_store(&response)?, input_items, output_items };
            self.state.response_store.insert_response(self.api_key_index, self.formatter.format_response_id(), stored);
        }
        response.set_logprobs(self.logprobs.take());
        Ok(response)
    }

    fn write_item_start(&mut self, index: usize, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let block = &self.output.blocks[index];
        let item = self.formatter.format_item(index, block, Status::InProgress);
        let part = self.formatter.format_part(&block.kind, "");

        self.write_stream_event("response.output_item.added", json!({ "output_index": index, "item": item }), writer)?;
        if let Some(part) = part {
            let fields = self.format_item_fields(index, "part", json!(part));
            self.write_stream_event("response.content_part.added", fields, writer)?;
        }
        Ok(())
    }

    fn write_item_delta(&mut self, index: usize, delta: String, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let fields = self.format_item_fields(index, "delta", delta.into());
        match self.output.blocks[index].kind {
            BlockKind::Reasoning => self.write_stream_event("response.reasoning_text.delta", fields, writer),
            BlockKind::Text => {
                let logprobs = self.pending_logprobs.as_mut().map(ChatLogprobs::take);
                let fields = TextDeltaFields { other_fields: fields, logprobs };
                self.write_stream_event("response.output_text.delta", fields, writer)
            }
            BlockKind::ToolCall { .. } => {
                self.write_stream_event("response.function_call_arguments.delta", fields, writer)
            }
        }
    }

    /// Writes the events that repeat a whole item. They omit its log-probabilities, which can take megabytes.
    fn write_item_end(&mut self, index: usize, writer: &mut StreamWriter) -> Result<(), ApiError> {
        let block = &self.output.blocks[index];
        let status = if self.status == Status::InProgress { Status::Completed } else { self.status };
        let item = self.formatter.format_item(index, block, status);
        let part = self.formatter.format_part(&block.kind, &block.text);

        let (event_type, text_field) = match block.kind {
            BlockKind::Reasoning => ("response.reasoning_text.done", "text"),
            BlockKind::Text => ("response.output_text.done", "text"),
            BlockKind::ToolCall { .. } => ("response.function_call_arguments.done", "arguments"),
        };
        let mut fields = self.format_item_fields(index, text_field, block.text.clone().into());
        if block.kind == BlockKind::Text {
            fields["logprobs"] = json!([]);
        }
        self.write_stream_event(event_type, fields, writer)?;

        if let Some(part) = part {
            let fields = self.format_item_fields(index, "part", json!(part));
            self.write_stream_event("response.content_part.done", fields, writer)?;
        }
        self.write_stream_event("response.output_item.done", json!({ "output_index": index, "item": item }), writer)
    }

    /// Returns the fields that locate the content of the item at `index`, and the field `name`.
    fn format_item_fields(&self, index: usize, name: &str, value: Value) -> Value {
        let kind = &self.output.blocks[index].kind;
        let item_id = self.formatter.format_item_id(index, kind);
        let mut fields = json!({ "item_id": item_id, "output_index": index, name: value });
        if !matches!(kind, BlockKind::ToolCall { .. }) {
            fields["content_index"] = 0.into();
        }
        fields
    }

    fn write_stream_event(
        &mut self,
        event_type: &str,
        fields: impl Serialize,
        writer: &mut StreamWriter,
    ) -> Result<(), ApiError> {
        let event = StreamEvent { event_type, sequence_number: self.next_sequence_number, fields };
        self.next_sequence_number += 1;
        writer.write_named_json(event_type, &event)
    }
}
