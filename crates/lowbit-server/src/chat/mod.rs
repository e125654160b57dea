//! What the chat protocols share. Each is a [`ChatAdapter`], which converts its request to a `ChatRequest` and
//! formats the resulting [`ChatEvent`]s.

mod blocks;
mod decoder;
mod job;

use std::sync::Arc;
use std::time::Instant;

use axum::response::Response;
use lowbit_formats::Result;
use lowbit_llm::{GeneratedToken, Usage};
use lowbit_text::{ChatEvent, ChatFinish, FinishReason, Message};
use serde::Serialize;

use crate::blocking::run_blocking;
use crate::client::Client;
use crate::error::ApiError;
use crate::generation::{CompletedGeneration, GenerationRequest, StreamEncoder, StreamFormat, StreamWriter};
use crate::request::RequestFields;
use crate::state::{ServerState, SharedState};
pub use blocks::{BlockEvent, BlockKind, BlockSequence, ContentBlock, parse_arguments};
use decoder::ChoiceDecoder;
pub use job::{ChatJob, prepare_chat};

/// One protocol's view of one chat request.
pub trait ChatAdapter: Sized + Send + 'static {
    const FORMAT: StreamFormat;

    /// Parses all of `fields`, and renders the prompt. It does not run on the connection thread.
    fn parse_request(
        state: &Arc<ServerState>,
        client: &Client,
        fields: RequestFields,
    ) -> Result<(Self, ChatJob), ApiError>;

    /// Receives each generated token before its events, whether or not the response is streamed.
    fn observe_token(&mut self, _choice_index: usize, _token: &GeneratedToken) -> Result<()> {
        Ok(())
    }

    /// Returns the body of a response that is not streamed. `outputs` has one element for each choice.
    fn build_body(
        self,
        outputs: Vec<ChatOutput>,
        summary: &ChatSummary,
    ) -> Result<impl Serialize + use<Self>, ApiError>;

    fn start_stream(&mut self, _writer: &mut StreamWriter) -> Result<(), ApiError> {
        Ok(())
    }

    fn write_event(&mut self, choice_index: usize, event: ChatEvent, writer: &mut StreamWriter)
    -> Result<(), ApiError>;

    /// Ends the stream after every choice's [`ChatEvent::Finish`].
    fn finish_stream(&mut self, summary: &ChatSummary, writer: &mut StreamWriter) -> Result<(), ApiError>;

    /// Ends the stream with `error`.
    fn fail_stream(&mut self, error: &ApiError, writer: &mut StreamWriter) -> Result<(), ApiError>;
}

/// The whole output of one choice.
pub struct ChatOutput {
    pub message: Message,
    pub finish: ChatFinish,
}

/// The totals of a response, over all of its choices.
#[derive(Default)]
pub struct ChatSummary {
    pub usage: Usage,
    pub reasoning_token_count: usize,
    /// It is `None` if no token was generated.
    pub first_token_time: Option<Instant>,
}

/// Passes a generation's tokens through each choice's decoder to an adapter.
struct ChatResponder<A> {
    adapter: A,
    decoders: Vec<ChoiceDecoder>,
    summary: ChatSummary,
}

/// The handler for the chat route of the protocol `A`.
pub async fn respond_to_chat<A: ChatAdapter>(
    state: SharedState,
    client: Client,
    fields: RequestFields,
) -> Result<Response, ApiError> {
    let submit_request = move || {
        let (adapter, job) = A::parse_request(&state, &client, fields)?;
        let request = GenerationRequest {
            prompts: vec![job.prompt],
            options: job.options,
            choices_per_prompt: job.choice_count,
            cache_scope: job.cache_scope,
            prompt_logprobs: None,
        };
        let generation = state.submit_generation(&client, request)?;
        let decoders = vec![ChoiceDecoder::new(job.parser, job.includes_reasoning); generation.choice_count()];
        Ok((generation, ChatResponder { adapter, decoders, summary: ChatSummary::default() }, job.is_streaming))
    };

    let (generation, responder, is_streaming) = run_blocking(submit_request).await?;
    if is_streaming {
        Ok(generation.into_stream_response(responder))
    } else {
        generation.into_json_response(|completed| responder.build_body(completed)).await
    }
}

/// Returns a random ID, as 32 hexadecimal digits after `prefix`.
pub fn generate_id(prefix: &str) -> String {
    format!("{prefix}{}", uuid::Uuid::new_v4().simple())
}

impl<A: ChatAdapter> ChatResponder<A> {
    fn decode_token(&mut self, choice_index: usize, token: GeneratedToken) -> Result<Vec<ChatEvent>> {
        self.adapter.observe_token(choice_index, &token)?;
        self.decoders[choice_index].push_token(token)
    }

    fn decode_finish(&mut self, choice_index: usize, reason: FinishReason) -> Result<(Vec<ChatEvent>, ChatFinish)> {
        let (events, finish) = self.decoders[choice_index].finish(reason)?;
        self.summary.reasoning_token_count += finish.reasoning_token_count;
        Ok((events, finish))
    }

    fn build_body(mut self, completed: CompletedGeneration) -> Result<impl Serialize, ApiError> {
        let mut outputs = Vec::new();
        for (choice_index, choice) in completed.choices.into_iter().enumerate() {
            let mut message = Message::assistant("");
            for token in choice.tokens {
                self.decode_token(choice_index, token)?.iter().for_each(|event| message.apply_event(event));
            }
            let (events, finish) = self.decode_finish(choice_index, choice.finish_reason)?;
            events.iter().for_each(|event| message.apply_event(event));
            outputs.push(ChatOutput { message, finish });
        }

        self.summary.usage = completed.usage;
        self.summary.first_token_time = completed.first_token_time;
        self.adapter.build_body(outputs, &self.summary)
    }
}

impl<A: ChatAdapter> StreamEncoder for ChatResponder<A> {
    const FORMAT: StreamFormat = A::FORMAT;

    fn start(&mut self, writer: &mut StreamWriter) -> Result<(), ApiError> {
        self.adapter.start_stream(writer)
    }

    fn push_token(
        &mut self,
        choice_index: usize,
        token: GeneratedToken,
        writer: &mut StreamWriter,
    ) -> Result<(), ApiError> {
        self.summary.first_token_time.get_or_insert_with(Instant::now);
        let events = self.decode_token(choice_index, token)?;
        events.into_iter().try_for_each(|event| self.adapter.write_event(choice_index, event, writer))
    }

    fn finish_choice(
        &mut self,
        choice_index: usize,
        reason: FinishReason,
        writer: &mut StreamWriter,
    ) -> Result<(), ApiError> {
        let (mut events, finish) = self.decode_finish(choice_index, reason)?;
        events.push(ChatEvent::Finish(finish));
        events.into_iter().try_for_each(|event| self.adapter.write_event(choice_index, event, writer))
    }

    fn finish(&mut self, usage: Usage, writer: &mut StreamWriter) -> Result<(), ApiError> {
        self.summary.usage = usage;
        self.adapter.finish_stream(&self.summary, writer)
    }

    fn fail(&mut self, error: ApiError, writer: &mut StreamWriter) -> Result<(), ApiError> {
        self.adapter.fail_stream(&error, writer)
    }
}
