//! The finish reason of a generation request.

/// The reason that generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The model generated an EOS token or a stop string.
    Stop,
    /// The output reached [`GenerateOptions::max_tokens`](crate::GenerateOptions::max_tokens).
    MaxTokens,
    /// The sequence reached the model's context length.
    ContextFull,
}

impl FinishReason {
    /// Returns the corresponding `finish_reason` of the OpenAI API.
    pub fn as_openai_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::MaxTokens | Self::ContextFull => "length",
        }
    }
}
