//! The events that the engine sends for a request.

use lowbit_formats::Result;
use lowbit_text::FinishReason;

use crate::generation::{GeneratedToken, Logprobs, Usage};

/// An output of a request. No event follows [`Event::Finished`] or an error.
#[derive(Clone, Debug)]
pub enum Event {
    /// The log-probabilities of the next prompt token, starting with the second. They precede all other events, and
    /// are sent only for [`SubmissionOptions::prompt_logprobs`](crate::SubmissionOptions::prompt_logprobs).
    PromptLogprobs(Logprobs),
    /// The next generated token.
    Token(GeneratedToken),
    /// The request finished for this reason, with these token counts.
    Finished(FinishReason, Usage),
}

/// Receives the events of one request, blocking or asynchronously. Dropping it cancels the request within one step.
pub type EventReceiver = flume::Receiver<Result<Event>>;
