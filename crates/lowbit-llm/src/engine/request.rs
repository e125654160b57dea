//! A request inside the engine, with the channel to its caller.

use lowbit_formats::Result;

use super::events::Event;
use super::submission::Submission;
use crate::generation::RequestState;

pub struct Request {
    pub state: RequestState,
    pub submission: Submission,
    pub event_sender: flume::Sender<Result<Event>>,
    /// Whether the request is queued until a running request has computed their common prefix.
    pub is_deferred: bool,
}

impl Request {
    pub fn is_cancelled(&self) -> bool {
        self.event_sender.is_disconnected()
    }

    /// Returns whether the caller has so many events to read that the request must leave the batch.
    pub fn should_pause(&self) -> bool {
        self.event_sender.len() >= self.submission.max_unread_events
    }

    /// Returns whether the caller has read enough events for the request to run. The threshold is half of that of
    /// [`should_pause`](Self::should_pause), so that a slow reader does not cause a preemption for every token.
    pub fn can_resume(&self) -> bool {
        self.event_sender.len() <= self.submission.max_unread_events / 2
    }

    /// Sends the outputs of the latest step.
    pub fn send_outputs(&mut self) {
        for logprobs in self.state.take_prompt_logprobs() {
            self.send_event(Ok(Event::PromptLogprobs(logprobs)));
        }
        while let Some(output) = self.state.pending_outputs.pop_front() {
            self.send_event(output.map(Event::Token));
        }
    }

    /// Sends `event` unless the request is cancelled. An error that cannot be sent is logged.
    pub fn send_event(&self, event: Result<Event>) {
        if let Err(flume::SendError(Err(error))) = self.event_sender.send(event) {
            tracing::warn!(%error, "a cancelled request failed");
        }
    }
}
