//! Prevents control-token injection: only the template, never the content of a message, can produce a control token.
//!
//! Before rendering, [`ESCAPE_MARKER`] is inserted into every control token that occurs in the template's variables.
//! After rendering, each span that contains a marker is unescaped and tokenized as plain text.

use std::collections::BTreeSet;

use aho_corasick::{AhoCorasick, MatchKind};
use lowbit_formats::{Error, Result};
use serde_json::{Map, Value};

use crate::tokenizer::{AddedToken, Tokenizer};

/// A Unicode noncharacter that splits a control token during rendering. A literal occurrence is doubled.
const ESCAPE_MARKER: char = '\u{fdd0}';

/// Where [`ControlTokens::escape_value`] inserts markers.
#[derive(Clone, Copy, PartialEq)]
pub enum EscapeMode {
    /// After the first character of each complete control token.
    CompleteTokens,
    /// After every character that can start a control token.
    AllFirstCharacters,
}

/// The special tokens, plus the other added tokens that the template writes, such as DeepSeek's turn delimiters.
#[derive(Debug)]
pub struct ControlTokens {
    tokenizer: Tokenizer,
    matcher: AhoCorasick,
    /// Whether each pattern of `matcher` is a special token.
    is_special: Vec<bool>,
    first_characters: BTreeSet<char>,
}

impl ControlTokens {
    /// `extra_tokens` names further added tokens that are control tokens.
    pub fn new(template_source: &str, extra_tokens: &[String], tokenizer: &Tokenizer) -> Result<Self> {
        // Reasoning tags are not escaped, because templates search for them in previous responses.
        let is_delimiter =
            |text: &str| text.starts_with(['<', '[']) && !text.ends_with("think>") && template_source.contains(text);
        let is_control_token = |token: &AddedToken| {
            token.text.chars().count() > 1
                && (token.is_special || is_delimiter(&token.text) || extra_tokens.contains(&token.text))
        };
        let tokens = Vec::from_iter(tokenizer.get_added_tokens().filter(is_control_token));

        let matcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|token| &token.text))
            .map_err(|error| Error::Runtime(format!("cannot build the control-token matcher: {error}")))?;
        Ok(Self {
            tokenizer: tokenizer.clone(),
            matcher,
            is_special: tokens.iter().map(|token| token.is_special).collect(),
            first_characters: tokens.iter().filter_map(|token| token.text.chars().next()).collect(),
        })
    }

    pub fn is_for_tokenizer(&self, tokenizer: &Tokenizer) -> bool {
        self.tokenizer.is_same_instance(tokenizer)
    }

    /// Returns the number of unescaped control tokens in `text`.
    pub fn count_occurrences(&self, text: &str) -> usize {
        self.matcher.find_iter(text).count()
    }

    /// Returns the byte offset of the last unescaped control token in `text`.
    pub fn find_last_offset(&self, text: &[u8]) -> Option<usize> {
        self.matcher.find_iter(text).last().map(|token| token.start())
    }

    /// Returns a copy of `value` in which every string and object key is escaped.
    pub fn escape_value(&self, value: &Value, mode: EscapeMode) -> Value {
        match value {
            Value::String(text) => self.escape_text(text, mode).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_value(item, mode)).collect(),
            Value::Object(fields) => self.escape_object(fields, mode).into(),
            other => other.clone(),
        }
    }

    pub fn escape_object(&self, fields: &Map<String, Value>, mode: EscapeMode) -> Map<String, Value> {
        fields.iter().map(|(key, item)| (self.escape_text(key, mode), self.escape_value(item, mode))).collect()
    }

    pub fn escape_text(&self, text: &str, mode: EscapeMode) -> String {
        let mut token_offsets = self.matcher.find_iter(text).map(|token| token.start()).peekable();
        let mut escaped = String::with_capacity(text.len());

        for (offset, character) in text.char_indices() {
            let starts_token = token_offsets.next_if_eq(&offset).is_some();
            let may_start_token = mode == EscapeMode::AllFirstCharacters && self.first_characters.contains(&character);
            escaped.push(character);
            if starts_token || may_start_token || character == ESCAPE_MARKER {
                escaped.push(ESCAPE_MARKER);
            }
        }
        escaped
    }

    /// Tokenizes `text`, the output of a template whose variables were escaped.
    ///
    /// Only the spans between control tokens that contain a marker are tokenized separately, so all other text gets
    /// the same IDs as it would without escaping.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        let end_of_text = text.len()..text.len();
        let token_ranges = self.matcher.find_iter(text).map(|token| token.range()).chain([end_of_text]);
        let mut ids = Vec::new();
        let mut encoded_length = 0;
        let mut span_start = 0;

        for token_range in token_ranges {
            let span = &text[span_start..token_range.start];
            if span.contains(ESCAPE_MARKER) {
                ids.extend(self.tokenizer.encode_rendered(&text[encoded_length..span_start])?);
                ids.extend(self.encode_as_plain_text(&unescape_text(span))?);
                encoded_length = token_range.start;
            }
            span_start = token_range.end;
        }

        ids.extend(self.tokenizer.encode_rendered(&text[encoded_length..])?);
        Ok(ids)
    }

    /// Tokenizes `text` so that it produces no control token.
    ///
    /// The tokenizer can only be told to ignore special tokens, so `text` is split inside every other control token,
    /// after its opening bracket.
    fn encode_as_plain_text(&self, text: &str) -> Result<Vec<u32>> {
        let delimiters = self.matcher.find_iter(text).filter(|token| !self.is_special[token.pattern().as_usize()]);
        let mut ids = Vec::new();
        let mut start = 0;

        for end in delimiters.map(|token| token.start() + 1).chain([text.len()]) {
            ids.extend(self.tokenizer.encode_as_plain_text(&text[start..end], false)?);
            start = end;
        }
        Ok(ids)
    }
}

/// Removes each single marker from `text`, and replaces each doubled marker with one.
fn unescape_text(text: &str) -> String {
    let mut characters = text.chars().peekable();
    let mut unescaped = String::with_capacity(text.len());

    while let Some(character) = characters.next() {
        if character != ESCAPE_MARKER || characters.next_if_eq(&ESCAPE_MARKER).is_some() {
            unescaped.push(character);
        }
    }
    unescaped
}
