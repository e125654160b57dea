//! The state machine that splits a response into reasoning, content and tool calls.

use super::events::ChatEvent;
use super::input::{Incomplete, Input, Step};
use super::literal::LiteralTranscoder;
use super::syntax::{ArgumentSyntax, Syntax};
use super::tagged::TaggedTranscoder;
use crate::format::ResponseStart;

#[derive(Clone)]
pub struct BlockReader {
    state: State,
    /// Whitespace that is only emitted if more text follows it in the same block.
    whitespace: String,
    /// Whether whitespace is discarded, because only delimiters precede it in its block.
    is_after_delimiter: bool,
    call_count: usize,
    events: Vec<ChatEvent>,
}

#[derive(Clone)]
enum State {
    /// Between blocks. `next` is the earliest block that may follow.
    Boundary {
        next: Block,
    },
    Reasoning,
    Commentary,
    /// In the content. It has no end delimiter if the model omitted the start delimiter.
    Content {
        is_delimited: bool,
    },
    Arguments {
        function_index: usize,
        transcoder: Transcoder,
    },
    AfterArguments,
    /// Only the format's closing text and the end of the turn remain.
    Closed,
}

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Reasoning,
    Content,
    ToolCalls,
}

#[derive(Clone)]
enum Transcoder {
    Literal(LiteralTranscoder),
    Tagged(TaggedTranscoder),
}

impl BlockReader {
    pub fn new(start: ResponseStart) -> Self {
        let state = match start {
            ResponseStart::BeforeReasoning => State::Boundary { next: Block::Reasoning },
            ResponseStart::InReasoning => State::Reasoning,
            ResponseStart::AfterReasoning => State::Boundary { next: Block::Content },
            ResponseStart::InContent => State::Content { is_delimited: true },
        };
        let is_after_delimiter = matches!(start, ResponseStart::InReasoning | ResponseStart::AfterReasoning);
        Self { state, whitespace: String::new(), is_after_delimiter, call_count: 0, events: Vec::new() }
    }

    pub fn is_in_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning)
    }

    /// Returns whether the unread `input` belongs to a tool call.
    pub fn is_in_tool_call(&self, syntax: &Syntax, input: &Input) -> bool {
        let has_trigger = syntax.triggers.iter().any(|trigger| matches!(input.matches_at(0, trigger), Ok(true)));
        has_trigger || self.has_tool_calls()
    }

    pub fn has_tool_calls(&self) -> bool {
        self.call_count > 0
    }

    /// Consumes as much of `input` as can be classified, and returns its events. Calls have no ID yet.
    pub fn read(&mut self, syntax: &Syntax, input: &mut Input) -> Vec<ChatEvent> {
        while self.step(syntax, input).is_ok() {}
        if input.is_closed && matches!(self.state, State::Boundary { .. } | State::Content { .. }) {
            self.emit_text(None);
        }
        std::mem::take(&mut self.events)
    }

    fn step(&mut self, syntax: &Syntax, input: &mut Input) -> Step {
        // The end of the response gives no further events, so every step has at least one symbol to look at.
        input.peek_at(0)?.ok_or(Incomplete)?;
        match &mut self.state {
            &mut State::Boundary { next } => self.read_boundary(next, syntax, input)?,
            State::Reasoning if input.take_delimiter(&syntax.reasoning_end)? => {
                self.enter(State::Boundary { next: Block::Content });
            }
            State::Commentary if input.take_delimiter(&syntax.commentary_end)? => {
                self.enter(State::Boundary { next: Block::Content });
            }
            State::Reasoning | State::Commentary => self.read_text(input)?,
            State::Content { is_delimited: true } if input.take_delimiter(&syntax.content_end)? => {
                self.enter(State::Boundary { next: Block::ToolCalls });
            }
            State::Content { .. } if syntax.allows_calls_in_content => {
                if !self.take_opening(syntax, input)? {
                    self.read_text(input)?;
                }
            }
            State::Content { .. } => {
                self.read_text(input)?;
                self.emit_text(None);
            }
            State::Arguments { function_index, transcoder } => {
                let parameters = &syntax.functions()[*function_index].parameters;
                let mut json = String::new();
                let is_complete = match (transcoder, &syntax.arguments) {
                    (Transcoder::Tagged(transcoder), ArgumentSyntax::Tagged(tags)) => {
                        transcoder.step(tags, parameters, input, &mut json)?
                    }
                    (Transcoder::Literal(transcoder), _) => transcoder.step(input, &mut json)?,
                    (Transcoder::Tagged(_), _) => unreachable!("start_call selects the transcoder from the syntax"),
                };
                self.emit_arguments(json);
                if is_complete {
                    self.enter(State::AfterArguments);
                }
            }
            State::AfterArguments if input.take_whitespace()?.is_some() => {}
            State::AfterArguments => {
                let separator = syntax.separator.as_ref();
                match separator.map(|separator| separator.take(input, syntax.functions())).transpose()?.flatten() {
                    Some(function_index) => self.start_call(function_index, syntax),
                    None => self.enter(State::Closed),
                }
            }
            State::Closed => _ = input.take_character()?,
        }
        Ok(())
    }

    fn read_boundary(&mut self, next: Block, syntax: &Syntax, input: &mut Input) -> Step {
        if input.peek_character_at(0)?.is_some_and(char::is_whitespace) {
            return self.read_text(input);
        }

        if next == Block::Reasoning && input.take_delimiter(&syntax.reasoning_start)? {
            self.enter(State::Reasoning);
        } else if input.take_delimiter(&syntax.content_start)? {
            self.enter(State::Content { is_delimited: true });
        } else if input.take_delimiter(&syntax.commentary_start)? {
            self.enter(State::Commentary);
        } else if self.take_opening(syntax, input)? {
            // `take_opening` has started the call.
        } else if input.peek_character_at(0)?.is_none() {
            input.advance(1);
        } else if next == Block::ToolCalls {
            self.enter(State::Closed);
        } else {
            self.state = State::Content { is_delimited: false };
        }
        Ok(())
    }

    /// Consumes one symbol of the reasoning or the content.
    fn read_text(&mut self, input: &mut Input) -> Step {
        match input.take_character()? {
            Some(character) if !character.is_whitespace() => {
                self.is_after_delimiter = false;
                self.emit_text(Some(character));
            }
            whitespace => self.whitespace.extend(whitespace.filter(|_| !self.is_after_delimiter)),
        }
        Ok(())
    }

    /// Starts the first tool call if its opening is next, and returns whether it was.
    fn take_opening(&mut self, syntax: &Syntax, input: &mut Input) -> Step<bool> {
        for opening in &syntax.openings {
            if let Some(function_index) = opening.take(input, syntax.functions())? {
                self.start_call(function_index, syntax);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn start_call(&mut self, function_index: usize, syntax: &Syntax) {
        let name = syntax.functions()[function_index].name.clone();
        self.events.push(ChatEvent::ToolCallStart { index: self.call_count, id: String::new(), name });
        self.call_count += 1;

        let mut json = String::new();
        let transcoder = match &syntax.arguments {
            ArgumentSyntax::Object { raw_quote } => Transcoder::Literal(LiteralTranscoder::with_raw_quote(raw_quote)),
            ArgumentSyntax::KeywordList => Transcoder::Literal(LiteralTranscoder::start_keyword_list(&mut json)),
            ArgumentSyntax::Tagged(_) => Transcoder::Tagged(TaggedTranscoder::start(&mut json)),
        };
        self.emit_arguments(json);
        self.enter(State::Arguments { function_index, transcoder });
    }

    /// Changes the state after a delimiter, and discards the whitespace on both sides of that delimiter.
    fn enter(&mut self, state: State) {
        self.state = state;
        self.whitespace.clear();
        self.is_after_delimiter = true;
    }

    /// Emits the buffered whitespace, followed by `character`.
    fn emit_text(&mut self, character: Option<char>) {
        let mut delta = std::mem::take(&mut self.whitespace);
        delta.extend(character);
        let is_reasoning = self.is_in_reasoning();
        match self.events.last_mut() {
            _ if delta.is_empty() => {}
            Some(ChatEvent::Reasoning(text)) if is_reasoning => *text += &delta,
            Some(ChatEvent::Text(text)) => *text += &delta,
            _ if is_reasoning => self.events.push(ChatEvent::Reasoning(delta)),
            _ => self.events.push(ChatEvent::Text(delta)),
        }
    }

    fn emit_arguments(&mut self, json: String) {
        match self.events.last_mut() {
            _ if json.is_empty() => {}
            Some(ChatEvent::ToolCallArguments { delta, .. }) => *delta += &json,
            _ => self.events.push(ChatEvent::ToolCallArguments { index: self.call_count - 1, delta: json }),
        }
    }
}
