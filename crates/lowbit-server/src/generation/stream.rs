//! Streams a generation's events as server-sent events or as lines of JSON.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use lowbit_llm::{Event, GeneratedToken, Logprobs, Usage};
use lowbit_text::FinishReason;
use serde::Serialize;

use super::PendingGeneration;
use crate::blocking::spawn_response_job;
use crate::error::ApiError;
use crate::json_body::convert_serialization_error;

pub enum StreamFormat {
    ServerSentEvents,
    JsonLines,
}

/// Translates a generation's events to the messages of one protocol.
///
/// Every method but [`finish`](Self::finish) runs on the connection thread, so its work must be proportional to one
/// token. Events are encoded only as fast as the client reads them.
pub trait StreamEncoder: Send + 'static {
    const FORMAT: StreamFormat;

    fn start(&mut self, _writer: &mut StreamWriter) -> Result<(), ApiError> {
        Ok(())
    }

    /// Receives the log-probabilities of a choice's next prompt token, if the request asked for them.
    fn push_prompt_logprobs(
        &mut self,
        _choice_index: usize,
        _logprobs: Logprobs,
        _writer: &mut StreamWriter,
    ) -> Result<(), ApiError> {
        Ok(())
    }

    fn push_token(
        &mut self,
        choice_index: usize,
        token: GeneratedToken,
        writer: &mut StreamWriter,
    ) -> Result<(), ApiError>;

    fn finish_choice(
        &mut self,
        choice_index: usize,
        reason: FinishReason,
        writer: &mut StreamWriter,
    ) -> Result<(), ApiError>;

    /// Ends the stream after its last choice has finished.
    fn finish(&mut self, usage: Usage, writer: &mut StreamWriter) -> Result<(), ApiError>;

    /// Ends the stream after an error of the engine or of another method. The response's status has already been sent.
    fn fail(&mut self, error: ApiError, writer: &mut StreamWriter) -> Result<(), ApiError>;
}

/// Collects the messages that a [`StreamEncoder`] writes for one event.
#[derive(Default)]
pub struct StreamWriter {
    messages: Vec<StreamMessage>,
}

struct StreamMessage {
    /// The name of a server-sent event.
    event_name: Option<String>,
    data: String,
}

impl StreamWriter {
    pub fn write_json(&mut self, data: &impl Serialize) -> Result<(), ApiError> {
        self.push_json(None, data)
    }

    pub fn write_named_json(&mut self, event_name: &str, data: &impl Serialize) -> Result<(), ApiError> {
        self.push_json(Some(event_name.into()), data)
    }

    pub fn write_text(&mut self, data: &'static str) {
        self.messages.push(StreamMessage { event_name: None, data: data.into() });
    }

    fn push_json(&mut self, event_name: Option<String>, data: &impl Serialize) -> Result<(), ApiError> {
        let data = serde_json::to_string(data).map_err(convert_serialization_error)?;
        self.messages.push(StreamMessage { event_name, data });
        Ok(())
    }
}

impl StreamMessage {
    fn into_server_sent_event(self) -> sse::Event {
        match self.event_name {
            Some(event_name) => sse::Event::default().event(event_name).data(self.data),
            None => sse::Event::default().data(self.data),
        }
    }
}

impl PendingGeneration {
    pub fn into_stream_response<E: StreamEncoder>(self, encoder: E) -> Response {
        let initial_stream = EventStream { generation: self, encoder, has_started: false };
        let writers = stream::unfold(Some(initial_stream), |stream| async { Some(stream?.encode_next_event().await) });
        let messages = writers.flat_map(|writer| stream::iter(writer.messages));

        match E::FORMAT {
            StreamFormat::ServerSentEvents => {
                let events = messages.map(|message| Ok::<_, Infallible>(message.into_server_sent_event()));
                Sse::new(events).keep_alive(KeepAlive::default()).into_response()
            }
            StreamFormat::JsonLines => {
                let lines = messages.map(|message| Ok::<_, Infallible>(message.data + "\n"));
                ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
            }
        }
    }
}

struct EventStream<E> {
    generation: PendingGeneration,
    encoder: E,
    has_started: bool,
}

impl<E: StreamEncoder> EventStream<E> {
    /// Returns the messages for the next event, and the stream unless it has ended.
    async fn encode_next_event(mut self) -> (StreamWriter, Option<Self>) {
        // A backlog of events must not keep other connections from running.
        tokio::task::yield_now().await;

        let mut writer = StreamWriter::default();
        let encoder = &mut self.encoder;
        let result = if std::mem::replace(&mut self.has_started, true) {
            match self.generation.wait_for_event().await {
                Ok(Some((index, Event::PromptLogprobs(logprobs)))) => {
                    encoder.push_prompt_logprobs(index, logprobs, &mut writer)
                }
                Ok(Some((index, Event::Token(token)))) => encoder.push_token(index, token, &mut writer),
                Ok(Some((index, Event::Finished(reason, _)))) => encoder.finish_choice(index, reason, &mut writer),
                Ok(None) => return (self.finish().await, None),
                Err(error) => Err(error),
            }
        } else {
            encoder.start(&mut writer)
        };

        match result {
            Ok(()) => (writer, Some(self)),
            Err(error) => (self.fail(error, writer), None),
        }
    }

    /// Returns the last messages. They are encoded on another thread, because they may repeat the whole output.
    async fn finish(mut self) -> StreamWriter {
        let encode_last_messages = move || {
            let mut writer = StreamWriter::default();
            Ok(match self.encoder.finish(self.generation.usage, &mut writer) {
                Ok(()) => writer,
                Err(error) => self.fail(error, writer),
            })
        };
        // An error here has been logged, and the encoder that could report it to the client is gone.
        async { spawn_response_job(encode_last_messages)?.await }.await.unwrap_or_default()
    }

    /// Appends the messages that report `error` to `writer`.
    fn fail(mut self, error: ApiError, mut writer: StreamWriter) -> StreamWriter {
        if self.encoder.fail(error, &mut writer).is_err() {
            tracing::error!("cannot encode the error of a stream");
        }
        writer
    }
}
