//! Infers the syntax of a call's arguments from the text around the probe's keys and values.

use std::ops::Range;

use serde_json::{Value, json};

use super::prober::{ARGUMENT_KEYS, ARGUMENT_VALUES, CALL_ID, Prober, create_arguments, create_calls};
use super::text::count_common_prefix;
use crate::format::{ArgumentFormat, JsonType, TaggedArguments};

/// The text around two string arguments: `head KEY assignment VALUE gap KEY assignment VALUE tail`.
struct Surroundings<'a> {
    head: &'a str,
    assignment: &'a str,
    gap: &'a str,
    tail: &'a str,
}

/// Returns the syntax of the first arguments in `text`, and their byte range.
pub fn locate_arguments(prober: &Prober, text: &str) -> Option<(ArgumentFormat, Range<usize>)> {
    if let Some(range) = locate_json(text) {
        return Some((ArgumentFormat::Json, range));
    }

    let Surroundings { head, assignment, gap, tail } = split_surroundings(text)?;
    let widen = |before: usize, after: usize| head.len() - before..text.len() - tail.len() + after;
    if let Some(quote @ ("'" | "\"")) = assignment.strip_prefix('=') {
        return tail.strip_prefix(quote)?.starts_with(')').then(|| (ArgumentFormat::Python, widen(0, quote.len())));
    }
    if let Some(quote) = assignment.strip_prefix(':').filter(|quote| !quote.is_empty() && head.ends_with('{')) {
        let format = ArgumentFormat::Unquoted { quote: quote.into() };
        return tail.strip_prefix(quote)?.starts_with('}').then(|| (format, widen(1, quote.len() + 1)));
    }

    // The gap is the end of a value, which the tail has too, a separator, and the start of a key, as the head has.
    let (value_end, remainder) = gap.split_at(count_common_prefix(gap, tail));
    let (key_offset, _) = remainder.char_indices().find(|&(offset, _)| head.ends_with(&remainder[offset..]))?;
    let (separator, key_start) = remainder.split_at(key_offset);
    if value_end.is_empty() || assignment.is_empty() || gap.contains(ARGUMENT_KEYS[0]) {
        return None;
    }

    let detect_start =
        |json_type| (json_type, detect_value_start(prober, json_type, value_end).unwrap_or(assignment.into()));
    let tags = TaggedArguments {
        key_start: key_start.into(),
        value_starts: JsonType::ALL.map(detect_start).into(),
        value_end: value_end.into(),
        separator: separator.into(),
        has_cdata: render_argument(prober, json!("<")).is_some_and(|text| text.contains("<![CDATA[<]]>")),
    };
    Some((ArgumentFormat::Tagged(tags), widen(key_start.len(), value_end.len())))
}

fn locate_json(text: &str) -> Option<Range<usize>> {
    let start = text[..text.find(ARGUMENT_KEYS[0])?].rfind('{')?;
    let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
    (values.next()?.ok()? == create_arguments()).then(|| start..start + values.byte_offset())
}

fn split_surroundings(text: &str) -> Option<Surroundings<'_>> {
    let (head, remainder) = text.split_once(ARGUMENT_KEYS[0])?;
    let (assignment, remainder) = remainder.split_once(ARGUMENT_VALUES[0])?;
    let (gap, remainder) = remainder.split_once(ARGUMENT_KEYS[1])?;
    let tail = remainder.strip_prefix(assignment)?.strip_prefix(ARGUMENT_VALUES[1])?;
    Some(Surroundings { head, assignment, gap, tail })
}

/// Returns the text between a key and a value of `json_type`.
fn detect_value_start(prober: &Prober, json_type: JsonType, value_end: &str) -> Option<String> {
    let (value, spellings): (Value, &[&str]) = match json_type {
        JsonType::String => (json!("text"), &["text"]),
        JsonType::Number => (json!(7), &["7"]),
        JsonType::Boolean => (json!(true), &["true", "True"]),
        JsonType::Null => (Value::Null, &["null", "None"]),
        JsonType::Array => (json!([]), &["[]"]),
        JsonType::Object => (json!({}), &["{}"]),
    };
    let text = render_argument(prober, value)?;
    spellings.iter().find_map(|spelling| Some(text.split_once(&format!("{spelling}{value_end}"))?.0.into()))
}

/// Returns what follows the key in a call whose only argument is `value`.
fn render_argument(prober: &Prober, value: Value) -> Option<String> {
    let rendering = prober.render_response(create_calls(&[CALL_ID], &json!({ ARGUMENT_KEYS[0]: value })))?;
    rendering.split_once(ARGUMENT_KEYS[0]).map(|(_, remainder)| remainder.into())
}
