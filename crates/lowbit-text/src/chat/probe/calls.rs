//! Infers a model's tool-call format from a rendered response that has two calls.

use super::arguments::locate_arguments;
use super::prober::{CALL_ID, CONTENT_TEXT, FUNCTION_NAME, Prober, create_arguments, create_calls};
use super::text::{count_common_prefix, find_leading_tag};
use crate::chat::call_ids::CallIdStyle;
use crate::chat::message::Message;
use crate::format::known::list_alternative_openings;
use crate::format::{ChatFormat, Pattern, PatternPart, ToolCallFormat};

/// Infers the format in which the template renders calls, if it does. `blocks` has the other delimiters.
pub fn infer_call_format(
    prober: &Prober,
    id_style: CallIdStyle,
    blocks: &ChatFormat,
    eos_tokens: &[String],
) -> Option<ToolCallFormat> {
    let call_ids = [0, 1].map(|index| match id_style {
        CallIdStyle::NameAndIndex => format!("functions.{FUNCTION_NAME}:{index}"),
        CallIdStyle::Any | CallIdStyle::NineCharacters => CALL_ID.into(),
    });
    let render_calls = |call_ids: &[&str]| prober.render_response(create_calls(call_ids, &create_arguments()));
    let rendering = render_calls(&[&call_ids[0], &call_ids[1]]).or_else(|| render_calls(&[&call_ids[0]]))?;

    let answer = prober.render_response(Message::assistant(CONTENT_TEXT)).unwrap_or_default();
    let (answer_start, answer_end) = answer.split_once(CONTENT_TEXT).unwrap_or_default();
    let turn_starts = [&prober.render_generation_prompt()?, answer_start.trim_end_matches(&blocks.content.start)];
    let turn_offset = turn_starts.iter().map(|turn_start| count_common_prefix(&rendering, turn_start)).max()?;
    let turn = strip_empty_blocks(&rendering[turn_offset..], blocks);

    let (arguments, first_range) = locate_arguments(prober, turn)?;
    let opening = &turn[..first_range.start];
    let remainder = &turn[first_range.end..];
    let (separator, remainder) = match locate_arguments(prober, remainder) {
        Some((_, second_range)) => (Some(&remainder[..second_range.start]), &remainder[second_range.end..]),
        None => (None, remainder),
    };

    // Generation stops at an EOS token, so a model cannot produce a header that contains one.
    let is_usable =
        |header: &&str| header.contains(FUNCTION_NAME) && !eos_tokens.iter().any(|eos| header.contains(eos));
    let opening = parse_pattern(Some(opening).filter(is_usable)?, 0);
    let alternative_openings = list_alternative_openings(&opening);
    Some(ToolCallFormat {
        triggers: Vec::from_iter(select_trigger(&opening).filter(|_| blocks.content.start.is_empty())),
        openings: [opening].into_iter().chain(alternative_openings).collect(),
        arguments,
        separator: separator.filter(is_usable).map(|separator| parse_pattern(separator, 1)),
        closing: parse_pattern(strip_turn_end(remainder, answer_end, eos_tokens), 1),
    })
}

/// Removes the delimiters of the empty reasoning and content at the start of `turn`.
fn strip_empty_blocks<'a>(turn: &'a str, blocks: &ChatFormat) -> &'a str {
    let delimiters = blocks.reasoning.iter().chain([&blocks.content]).flat_map(|block| [&block.start, &block.end]);
    delimiters.fold(turn.trim_start(), |turn, delimiter| turn.strip_prefix(delimiter).unwrap_or(turn).trim_start())
}

/// Truncates `closing` at the first EOS token, or at the tag that ends `answer_end`, the text after an answer.
fn strip_turn_end<'a>(closing: &'a str, answer_end: &str, eos_tokens: &[String]) -> &'a str {
    let last_tag = answer_end.rfind('<').and_then(|offset| find_leading_tag(&answer_end[offset..]));
    let terminators = eos_tokens.iter().map(String::as_str).chain([last_tag.unwrap_or(answer_end.trim())]);
    let offsets =
        terminators.filter(|terminator| !terminator.is_empty()).filter_map(|terminator| closing.find(terminator));
    closing[..offsets.min().unwrap_or(closing.len())].trim_end()
}

/// Returns the start of `opening`, unless it is JSON or a bare name, which ordinary content may contain.
fn select_trigger(opening: &[PatternPart]) -> Option<String> {
    let Some(PatternPart::Literal(prefix)) = opening.first() else { return None };
    let plain_text = (!prefix.starts_with(['{', '['])).then_some(prefix.trim_end());
    find_leading_tag(prefix).or(plain_text).map(Into::into)
}

/// Replaces the probe's name and ID in `text` with placeholders, and `call_index`, counted from 0 or from 1.
fn parse_pattern(text: &str, call_index: u32) -> Pattern {
    let mut pattern = Pattern::new();
    for word in text.split_inclusive(|character: char| !character.is_alphanumeric() && character != '_') {
        let stem = word.trim_end_matches(|character: char| !character.is_alphanumeric());
        let placeholder = match stem {
            FUNCTION_NAME => Some(PatternPart::Name),
            CALL_ID => Some(PatternPart::Id),
            _ if stem.parse().is_ok_and(|number| (call_index..=call_index + 1).contains(&number)) => {
                Some(PatternPart::Index)
            }
            _ => None,
        };

        let literal = if placeholder.is_some() { &word[stem.len()..] } else { word };
        pattern.extend(placeholder);
        match pattern.last_mut() {
            _ if literal.is_empty() => {}
            Some(PatternPart::Literal(previous)) => *previous += literal,
            _ => pattern.push(PatternPart::Literal(literal.into())),
        }
    }
    pattern
}
