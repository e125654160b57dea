//! What every generation protocol shares: submitting a request to the engine, and responding with its events.

mod collect;
mod stream;

use std::time::Instant;

use futures_util::stream::{BoxStream, SelectAll, StreamExt};
use lowbit_formats::Result;
use lowbit_llm::{CacheScope, Engine, Event, SubmissionOptions, Usage};
use lowbit_text::{GenerateOptions, Prompt};

use crate::client::Client;
use crate::error::ApiError;
use crate::metrics::TokenLatencyRecorder;
use crate::state::ServerState;
pub use collect::{CompletedChoice, CompletedGeneration};
pub use stream::{StreamEncoder, StreamFormat, StreamWriter};

/// The maximum number of choices in a request, summed over all of its prompts.
pub const MAX_CHOICE_COUNT: usize = 128;
/// The engine pauses a choice with this many unread events, which bounds the memory of a client that reads slowly.
const MAX_UNREAD_EVENTS: usize = 256;

/// A request for the language model. Sample `s` of prompt `p` has the choice index `p * choices_per_prompt + s`.
pub struct GenerationRequest {
    pub prompts: Vec<Prompt>,
    pub options: GenerateOptions,
    pub choices_per_prompt: usize,
    pub cache_scope: CacheScope,
    /// See [`SubmissionOptions::prompt_logprobs`].
    pub prompt_logprobs: Option<usize>,
}

/// A request whose choices are running. Dropping it, which happens when the client disconnects, cancels them.
pub struct PendingGeneration {
    /// The merged events of all choices, each paired with its choice index.
    events: SelectAll<BoxStream<'static, (usize, Result<Event>)>>,
    latency_recorders: Vec<TokenLatencyRecorder>,
    choices_per_prompt: usize,
    unfinished_count: usize,
    /// The token counts of all prompts, and of the choices that have finished.
    usage: Usage,
}

impl ServerState {
    /// Submits one sequence for each choice of `request`. It blocks while a grammar compiles.
    pub fn submit_generation(
        &self,
        client: &Client,
        request: GenerationRequest,
    ) -> Result<PendingGeneration, ApiError> {
        let GenerationRequest { prompts, mut options, choices_per_prompt, cache_scope, prompt_logprobs } = request;
        let model = self.get_language_model()?;
        let choice_count = choices_per_prompt.saturating_mul(prompts.len());
        if !(1..=MAX_CHOICE_COUNT).contains(&choice_count) {
            let message =
                format!("n times the number of prompts must be from 1 to {MAX_CHOICE_COUNT}, not {choice_count}");
            return Err(ApiError::from_invalid_field("n", message));
        }

        options.no_speculation = model.no_speculation;
        let submission_options = SubmissionOptions {
            sample_count: choices_per_prompt,
            cache_scope,
            prompt_logprobs,
            max_unread_events: Some(MAX_UNREAD_EVENTS),
        };
        let receivers = model.engine.submit_with_options(&prompts, &options, submission_options)?;
        let events = receivers
            .into_iter()
            .enumerate()
            .map(|(choice_index, receiver)| receiver.into_stream().map(move |event| (choice_index, event)).boxed());

        let prompt_token_count = prompts.iter().map(|prompt| prompt.token_ids().len()).sum();
        Ok(PendingGeneration {
            events: events.collect(),
            latency_recorders: vec![self.metrics.create_latency_recorder(client.arrival_time); choice_count],
            choices_per_prompt,
            unfinished_count: choice_count,
            usage: Usage { prompt_token_count, ..Usage::default() },
        })
    }
}

impl PendingGeneration {
    pub fn choice_count(&self) -> usize {
        self.latency_recorders.len()
    }

    /// Returns the next event with its choice index, or `None` once every choice has finished.
    async fn wait_for_event(&mut self) -> Result<Option<(usize, Event)>, ApiError> {
        if self.unfinished_count == 0 {
            return Ok(None);
        }
        let (choice_index, event) = self.events.next().await.ok_or_else(Engine::make_stopped_error)?;
        let event = event?;
        match &event {
            Event::PromptLogprobs(_) => {}
            Event::Token(_) => self.latency_recorders[choice_index].record_token(Instant::now()),
            Event::Finished(reason, usage) => {
                tracing::debug!(choice_index, ?reason, ?usage, "sequence finished");
                self.unfinished_count -= 1;
                self.usage.generated_token_count += usage.generated_token_count;
                // A prompt is counted once, for the first of its choices.
                if choice_index.is_multiple_of(self.choices_per_prompt) {
                    self.usage.cached_token_count += usage.cached_token_count;
                }
            }
        }
        Ok(Some((choice_index, event)))
    }
}
