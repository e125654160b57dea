//! Converts one choice's tokens to chat events.

use lowbit_formats::{Error, Result};
use lowbit_llm::GeneratedToken;
use lowbit_text::{ChatEvent, ChatFinish, ChatParser, FinishReason};

#[derive(Clone)]
pub struct ChoiceDecoder {
    /// Without a parser, the whole output is text.
    parser: Option<ChatParser>,
    includes_reasoning: bool,
}

impl ChoiceDecoder {
    pub fn new(parser: Option<ChatParser>, includes_reasoning: bool) -> Self {
        Self { parser, includes_reasoning }
    }

    pub fn push_token(&mut self, token: GeneratedToken) -> Result<Vec<ChatEvent>> {
        let events = match &mut self.parser {
            Some(parser) => parser.push_token(token.id)?,
            None if token.text.is_empty() => Vec::new(),
            None => vec![ChatEvent::Text(token.text)],
        };
        Ok(self.filter_events(events))
    }

    /// Returns the events that were held back, and separately how the choice ended.
    pub fn finish(&mut self, reason: FinishReason) -> Result<(Vec<ChatEvent>, ChatFinish)> {
        let Some(parser) = &mut self.parser else {
            let finish = ChatFinish { reason, has_tool_calls: false, stop_string: None, reasoning_token_count: 0 };
            return Ok((Vec::new(), finish));
        };

        let mut events = parser.finish(reason)?;
        match events.pop() {
            Some(ChatEvent::Finish(finish)) => Ok((self.filter_events(events), finish)),
            _ => Err(Error::Runtime("the chat parser did not end with a finish event".into())),
        }
    }

    fn filter_events(&self, mut events: Vec<ChatEvent>) -> Vec<ChatEvent> {
        events.retain(|event| self.includes_reasoning || !matches!(event, ChatEvent::Reasoning(_)));
        events
    }
}
