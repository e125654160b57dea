//! The parsed response to a chat request.

use std::collections::VecDeque;

use lowbit_compute::Cpu;
use lowbit_formats::Result;
use lowbit_llm::Generation;
use lowbit_text::{ChatEvent, ChatParser, Message};

use crate::Backend;

/// An iterator over the events of a response. Tokens are computed on demand, so dropping it stops generation.
pub struct ChatGeneration<'a, D: Backend = Cpu> {
    generation: Generation<'a, D>,
    /// `None` once the response has finished.
    parser: Option<ChatParser>,
    pending_events: VecDeque<ChatEvent>,
}

impl<'a, D: Backend> ChatGeneration<'a, D> {
    pub(crate) fn new(generation: Generation<'a, D>, parser: ChatParser) -> Self {
        Self { generation, parser: Some(parser), pending_events: VecDeque::new() }
    }

    /// Returns the underlying generation, which has the token counts.
    pub fn generation(&self) -> &Generation<'a, D> {
        &self.generation
    }

    /// Generates the rest of the response, and returns it as a message that can be appended to the conversation.
    pub fn collect_message(self) -> Result<Message> {
        let mut message = Message::assistant("");
        for event in self {
            message.apply_event(&event?);
        }
        Ok(message)
    }

    /// Generates one token and returns its events, of which there may be none.
    pub(crate) fn parse_next_token(&mut self) -> Option<Result<Vec<ChatEvent>>> {
        match self.generation.next_token() {
            Some(token) => self.parser.as_mut().map(|parser| parser.push_token(token?.id)),
            None => Some(self.parser.take()?.finish(self.generation.finish_reason()?)),
        }
    }
}

impl<D: Backend> Iterator for ChatGeneration<'_, D> {
    type Item = Result<ChatEvent>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.pending_events.is_empty() {
            match self.parse_next_token()? {
                Ok(events) => self.pending_events.extend(events),
                Err(error) => return Some(Err(error)),
            }
        }
        self.pending_events.pop_front().map(Ok)
    }
}
