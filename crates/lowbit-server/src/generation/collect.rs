//! Collects a generation's events for a response that is not streamed.

use std::time::Instant;

use axum::response::Response;
use lowbit_llm::{Event, GeneratedToken, Logprobs, Usage};
use lowbit_text::FinishReason;
use serde::Serialize;

use super::PendingGeneration;
use crate::error::ApiError;
use crate::json_body::respond_with_json;

/// The maximum memory for the events of one response. It holds about 1.5 million tokens, or half a million with 20
/// log-probabilities each.
const MAX_COLLECTED_BYTES: usize = 128 << 20;

pub struct CompletedGeneration {
    pub choices: Vec<CompletedChoice>,
    pub usage: Usage,
    /// It is `None` if no token was generated.
    pub first_token_time: Option<Instant>,
}

#[derive(Clone)]
pub struct CompletedChoice {
    /// One element for each prompt token after the first, if they were requested.
    pub prompt_logprobs: Vec<Logprobs>,
    pub tokens: Vec<GeneratedToken>,
    pub finish_reason: FinishReason,
}

impl PendingGeneration {
    /// Waits for every choice, and responds with the JSON of the value that `build_body` returns. `build_body` does not
    /// run on the connection thread.
    pub async fn into_json_response<B: Serialize>(
        self,
        build_body: impl FnOnce(CompletedGeneration) -> Result<B, ApiError> + Send + 'static,
    ) -> Result<Response, ApiError> {
        let completed = self.collect_events(MAX_COLLECTED_BYTES).await?;
        respond_with_json(move || build_body(completed)).await
    }

    async fn collect_events(mut self, max_bytes: usize) -> Result<CompletedGeneration, ApiError> {
        let empty_choice =
            CompletedChoice { prompt_logprobs: Vec::new(), tokens: Vec::new(), finish_reason: FinishReason::Stop };
        let mut choices = vec![empty_choice; self.choice_count()];
        let mut collected_bytes = 0;
        let mut first_token_time = None;

        while let Some((choice_index, event)) = self.wait_for_event().await? {
            collected_bytes += compute_event_bytes(&event);
            if collected_bytes > max_bytes {
                let message = format!(
                    "the tokens of a response that is not streamed are limited to {} MiB; stream it, or request fewer \
                     choices, tokens or log-probabilities",
                    max_bytes >> 20
                );
                return Err(ApiError::from_invalid_field("stream", message).with_code("response_too_large"));
            }

            let choice = &mut choices[choice_index];
            match event {
                Event::PromptLogprobs(logprobs) => choice.prompt_logprobs.push(logprobs),
                Event::Token(token) => {
                    first_token_time.get_or_insert_with(Instant::now);
                    choice.tokens.push(token);
                }
                Event::Finished(reason, _) => choice.finish_reason = reason,
            }
        }
        Ok(CompletedGeneration { choices, usage: self.usage, first_token_time })
    }
}

fn compute_event_bytes(event: &Event) -> usize {
    let compute_top_bytes = |logprobs: &Logprobs| size_of_val(&logprobs.top[..]);
    let heap_bytes = match event {
        Event::PromptLogprobs(logprobs) => compute_top_bytes(logprobs),
        Event::Token(token) => token.text.len() + token.logprobs.as_ref().map_or(0, compute_top_bytes),
        Event::Finished(..) => 0,
    };
    size_of::<Event>() + heap_bytes
}

#[cfg(test)]
mod tests {
    use futures_util::stream::{self, StreamExt};

    use super::*;
    use crate::metrics::Metrics;
    use crate::protocol::Protocol;

    #[tokio::test]
    async fn endless_generation_fails_at_the_memory_limit() {
        let token = GeneratedToken { id: 0, text: "a".repeat(1000), is_eos: false, logprobs: None };
        let events = stream::repeat_with(move || (0, Ok(Event::Token(token.clone()))));
        let generation = PendingGeneration {
            events: stream::select_all([events.take(2000).boxed()]),
            latency_recorders: vec![Metrics::new().create_latency_recorder(Instant::now())],
            choices_per_prompt: 1,
            unfinished_count: 1,
            usage: Usage::default(),
        };

        let Err(error) = generation.collect_events(1 << 20).await else { panic!("expected an error") };
        assert_eq!(error.format_body(Protocol::OpenAi)["error"]["code"], "response_too_large");
    }
}
