//! The parser's input: a queue of characters and special tokens, with lookahead.

use lowbit_formats::Result;

use crate::format::{Segment, split_special_tokens};
use crate::tokenizer::Tokenizer;

/// A unit of input. A special token is distinct from the characters of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symbol {
    Character(char),
    Special(u32),
}

impl Symbol {
    pub fn to_character(self) -> Option<char> {
        match self {
            Self::Character(character) => Some(character),
            Self::Special(_) => None,
        }
    }
}

/// Converts the delimiter `text` to symbols.
pub fn compile_delimiter(text: &str, tokenizer: &Tokenizer) -> Result<Vec<Symbol>> {
    let mut symbols = Vec::new();
    for segment in split_special_tokens(text, tokenizer)? {
        match segment {
            Segment::Text(text) => symbols.extend(text.chars().map(Symbol::Character)),
            Segment::Special(id) => symbols.push(Symbol::Special(id)),
        }
    }
    Ok(symbols)
}

/// The next step depends on input that has not arrived. The step consumed nothing, and runs again with more input.
pub struct Incomplete;

pub type Step<T = ()> = Result<T, Incomplete>;

/// The symbols that have arrived and have not been consumed.
#[derive(Clone, Default)]
pub struct Input {
    symbols: Vec<Symbol>,
    consumed_count: usize,
    /// Whether the response has ended, so that a partial match is a mismatch.
    pub is_closed: bool,
}

impl Input {
    pub fn extend(&mut self, symbols: impl IntoIterator<Item = Symbol>) {
        self.symbols.drain(..std::mem::take(&mut self.consumed_count));
        self.symbols.extend(symbols);
    }

    /// Returns the symbol `offset` positions ahead, or `None` if the response ends before it.
    pub fn peek_at(&self, offset: usize) -> Step<Option<Symbol>> {
        match self.symbols.get(self.consumed_count + offset) {
            None if !self.is_closed => Err(Incomplete),
            symbol => Ok(symbol.copied()),
        }
    }

    /// Returns the symbol `offset` positions ahead, if it is a character.
    pub fn peek_character_at(&self, offset: usize) -> Step<Option<char>> {
        Ok(self.peek_at(offset)?.and_then(Symbol::to_character))
    }

    /// Returns the characters from `offset` that satisfy `predicate`, up to `max_length` of them.
    pub fn peek_while(&self, offset: usize, max_length: usize, predicate: impl Fn(char) -> bool) -> Step<String> {
        let mut text = String::new();
        for offset in offset..offset + max_length {
            match self.peek_character_at(offset)? {
                Some(character) if predicate(character) => text.push(character),
                _ => break,
            }
        }
        Ok(text)
    }

    /// Returns whether `delimiter` occurs `offset` positions ahead.
    pub fn matches_at(&self, offset: usize, delimiter: &[Symbol]) -> Step<bool> {
        for (offset, &symbol) in (offset..).zip(delimiter) {
            if self.peek_at(offset)? != Some(symbol) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn advance(&mut self, symbol_count: usize) {
        self.consumed_count += symbol_count;
    }

    /// Consumes `delimiter` if it is next, and returns whether it was. An empty delimiter never matches.
    pub fn take_delimiter(&mut self, delimiter: &[Symbol]) -> Step<bool> {
        let is_match = !delimiter.is_empty() && self.matches_at(0, delimiter)?;
        self.advance(if is_match { delimiter.len() } else { 0 });
        Ok(is_match)
    }

    /// Consumes the next symbol. A special token gives `None`: outside a delimiter, it stands for no text.
    pub fn take_character(&mut self) -> Step<Option<char>> {
        let symbol = self.peek_at(0)?.ok_or(Incomplete)?;
        self.advance(1);
        Ok(symbol.to_character())
    }

    /// Consumes the next symbol if it is whitespace.
    pub fn take_whitespace(&mut self) -> Step<Option<char>> {
        let whitespace = self.peek_character_at(0)?.filter(|character| character.is_whitespace());
        self.advance(usize::from(whitespace.is_some()));
        Ok(whitespace)
    }
}
