//! Finds the special tokens in a delimiter.

use lowbit_formats::Result;

use crate::tokenizer::Tokenizer;

/// A part of a delimiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment<'a> {
    /// Non-empty text, which any sequence of ordinary tokens may spell.
    Text(&'a str),
    /// The ID of a special token.
    Special(u32),
}

/// Splits `text` at the names of the special tokens of `tokenizer`.
pub fn split_special_tokens<'a>(text: &'a str, tokenizer: &Tokenizer) -> Result<Vec<Segment<'a>>> {
    let mut segments = Vec::new();
    let mut remainder = text;
    for id in tokenizer.encode_rendered(text)? {
        if tokenizer.decode_token(id, true)?.is_some() {
            continue;
        }
        // The unknown token is special too, but its name does not occur in `text`.
        if let Some((before, after)) = remainder.split_once(&*String::from_utf8_lossy(&tokenizer.get_token_bytes(id)?))
        {
            segments.extend([Segment::Text(before), Segment::Special(id)]);
            remainder = after;
        }
    }
    segments.push(Segment::Text(remainder));
    segments.retain(|&segment| segment != Segment::Text(""));
    Ok(segments)
}
