//! The events of a parsed response.

use crate::finish::FinishReason;

/// A part of a response. Reasoning comes first, then text, then tool calls, and [`Finish`](Self::Finish) comes last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChatEvent {
    /// The next part of the reasoning.
    Reasoning(String),
    /// The next part of the content.
    Text(String),
    /// A tool call starts, and any previous call is complete.
    ToolCallStart {
        /// The position of the call in the response, from 0.
        index: usize,
        /// A unique ID, by which the call's result refers to it.
        id: String,
        /// The name of the function.
        name: String,
    },
    /// The next part of a call's arguments. The parts form a JSON object, whatever syntax the model writes.
    ToolCallArguments {
        /// The position of the call in the response, from 0.
        index: usize,
        /// The JSON text.
        delta: String,
    },
    /// The response is complete.
    Finish(ChatFinish),
}

/// How a response ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChatFinish {
    /// The reason that generation ended.
    pub reason: FinishReason,
    /// Whether a tool call started. The last call may be incomplete unless `reason` is [`FinishReason::Stop`].
    pub has_tool_calls: bool,
    /// The stop string that ended the content, if one did.
    pub stop_string: Option<String>,
    /// The number of generated tokens in the reasoning block, including its delimiters.
    pub reasoning_token_count: usize,
}

impl ChatFinish {
    /// Returns the corresponding `finish_reason` of the OpenAI API.
    pub fn as_openai_str(&self) -> &'static str {
        match self.reason {
            FinishReason::Stop if self.has_tool_calls => "tool_calls",
            reason => reason.as_openai_str(),
        }
    }
}
