//! A streaming parser that splits a response into reasoning, text and tool calls.
//!
//! The events do not depend on how the response is split into tokens. The parser assumes that tool calls follow their
//! format, which the grammar guarantees.

mod blocks;
mod events;
mod header;
mod input;
mod literal;
mod syntax;
mod tagged;

use std::sync::Arc;

use lowbit_formats::{Error, Result};
use rand::TryRng;
use rand::rngs::SysRng;

use crate::finish::FinishReason;
use crate::format::{ResponseSpec, ResponseStart};
use crate::options::GenerateOptions;
use crate::stop::StopStringMatcher;
use crate::tokenizer::Tokenizer;
use crate::utf8::Utf8Decoder;
use blocks::BlockReader;
pub use events::{ChatEvent, ChatFinish};
use input::{Input, Symbol};
use syntax::Syntax;

/// Converts the tokens of one response to [`ChatEvent`]s. Clone an unused parser for each further response.
#[derive(Clone)]
pub struct ChatParser {
    tokenizer: Tokenizer,
    syntax: Arc<Syntax>,
    utf8_decoder: Utf8Decoder,
    has_preceding_text: bool,
    input: Input,
    reader: BlockReader,
    stop_matcher: StopStringMatcher,
    /// The tokens that end a response without being part of it.
    stop_token_ids: Vec<u32>,
    reasoning_token_count: usize,
}

impl ChatParser {
    /// Creates a parser for a response to `spec`. `stop_strings` apply to the content only.
    pub fn new(spec: &Arc<ResponseSpec>, tokenizer: &Tokenizer, stop_strings: &[String]) -> Result<Self> {
        Ok(Self {
            tokenizer: tokenizer.clone(),
            syntax: Arc::new(Syntax::compile(spec, tokenizer)?),
            utf8_decoder: Utf8Decoder::default(),
            has_preceding_text: spec.start == ResponseStart::InContent,
            input: Input::default(),
            reader: BlockReader::new(spec.start),
            stop_matcher: StopStringMatcher::new(stop_strings)?,
            stop_token_ids: tokenizer.eos_token_ids().into(),
            reasoning_token_count: 0,
        })
    }

    /// Creates a parser for a response to `spec` that is generated with `options`.
    pub(crate) fn from_options(
        spec: &Arc<ResponseSpec>,
        tokenizer: &Tokenizer,
        options: &GenerateOptions,
    ) -> Result<Self> {
        let mut parser = Self::new(spec, tokenizer, &options.list_stop_strings(tokenizer)?)?;
        parser.stop_token_ids.extend(&options.stop_token_ids);
        Ok(parser)
    }

    /// Appends the token `id`, and returns the events that have become final.
    pub fn push_token(&mut self, id: u32) -> Result<Vec<ChatEvent>> {
        if self.stop_token_ids.contains(&id) {
            return Ok(Vec::new());
        }
        match self.tokenizer.decode_token(id, self.has_preceding_text)? {
            Some(bytes) => {
                self.has_preceding_text = true;
                self.input.extend(self.utf8_decoder.push(&bytes).chars().map(Symbol::Character));
            }
            None => self.input.extend([Symbol::Special(id)]),
        }

        let was_in_reasoning = self.reader.is_in_reasoning();
        let events = self.read_events()?;
        self.reasoning_token_count += usize::from(was_in_reasoning || self.reader.is_in_reasoning());
        Ok(events)
    }

    /// Appends `text` as if ordinary tokens had spelled it, and returns the events that have become final.
    pub fn push_text(&mut self, text: &str) -> Result<Vec<ChatEvent>> {
        self.input.extend(text.chars().map(Symbol::Character));
        self.read_events()
    }

    /// Returns the remaining events after the last token. The last one is [`ChatEvent::Finish`].
    pub fn finish(&mut self, reason: FinishReason) -> Result<Vec<ChatEvent>> {
        self.input.extend(self.utf8_decoder.finish().chars().map(Symbol::Character));
        // The rest of a truncated call stays unread, so that it neither looks complete nor becomes text.
        self.input.is_closed = reason == FinishReason::Stop || !self.reader.is_in_tool_call(&self.syntax, &self.input);
        let mut events = self.read_events()?;

        events.extend(create_text_event(&self.stop_matcher.finish()));
        events.push(ChatEvent::Finish(ChatFinish {
            reason,
            has_tool_calls: self.reader.has_tool_calls() && !self.stop_matcher.is_stopped(),
            stop_string: self.stop_string().map(Into::into),
            reasoning_token_count: self.reasoning_token_count,
        }));
        Ok(events)
    }

    /// Returns whether the tokens so far have opened the reasoning and not closed it.
    pub(crate) fn is_in_reasoning(&self) -> bool {
        self.reader.is_in_reasoning()
    }

    /// Returns the stop string that has ended the content. Later tokens produce no events.
    pub(crate) fn stop_string(&self) -> Option<&str> {
        self.stop_matcher.stop_string()
    }

    /// Reads the buffered input, applies the stop strings to its text, and gives each new tool call an ID.
    fn read_events(&mut self) -> Result<Vec<ChatEvent>> {
        let mut events = Vec::new();
        for event in self.reader.read(&self.syntax, &mut self.input) {
            match event {
                _ if self.stop_matcher.is_stopped() => break,
                ChatEvent::Text(text) => events.extend(create_text_event(&self.stop_matcher.push(text.as_bytes()))),
                ChatEvent::ToolCallStart { index, name, .. } => {
                    events.extend(create_text_event(&self.stop_matcher.finish()));
                    events.push(ChatEvent::ToolCallStart { index, id: generate_call_id()?, name });
                }
                event => events.push(event),
            }
        }
        Ok(events)
    }
}

fn create_text_event(bytes: &[u8]) -> Option<ChatEvent> {
    (!bytes.is_empty()).then(|| ChatEvent::Text(String::from_utf8_lossy(bytes).into_owned()))
}

fn generate_call_id() -> Result<String> {
    let mut bytes = [0; size_of::<u128>()];
    SysRng
        .try_fill_bytes(&mut bytes)
        .map_err(|error| Error::Runtime(format!("cannot get a random tool call ID from the system: {error}")))?;
    Ok(format!("call_{:032x}", u128::from_le_bytes(bytes)))
}
