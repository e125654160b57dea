//! Detects how a template reads reasoning, and the delimiters of the model's reasoning and content.

use super::prober::{CALL_ID, CONTENT_TEXT, Prober, REASONING_TEXT, add_reasoning, create_arguments, create_calls};
use super::text::find_leading_tag;
use crate::chat::message::Message;
use crate::chat::message_style::{MessageStyle, ReasoningField};
use crate::format::known::{BLOCK_LAYOUTS, BlockLayout, find_commentary_delimiters};
use crate::format::{ChatFormat, Delimiters};

const REASONING_FIELDS: [ReasoningField; 4] = [
    ReasoningField::Named("reasoning_content"),
    ReasoningField::Named("reasoning"),
    ReasoningField::Named("thinking"),
    ReasoningField::ContentPart,
];

/// Returns the style in which the template renders reasoning.
pub fn detect_reasoning_style(prober: &Prober) -> MessageStyle {
    let mut styles =
        REASONING_FIELDS.into_iter().map(|field| MessageStyle { reasoning_field: Some(field), ..prober.style });
    // A template that prints a list of parts, instead of reading it, shows the parts' keys.
    let is_read = |style: &MessageStyle| {
        render_reasoning(&prober.with_style(*style))
            .is_some_and(|text| !text.contains("'type'") && !text.contains("\"type\""))
    };
    let Some(style) = styles.find(is_read) else { return prober.style };
    MessageStyle { requires_reasoning: prober.render_response(Message::assistant(CONTENT_TEXT)).is_none(), ..style }
}

/// Returns a format with the model's reasoning and content delimiters.
///
/// Some templates never render reasoning. Its delimiters are then looked for in `mentions`: the template's source and
/// the names of the added tokens.
pub fn detect_blocks(prober: &Prober, mentions: &str) -> ChatFormat {
    let answer = prober.render_response(Message::assistant(CONTENT_TEXT)).unwrap_or_default();
    let reasoning = render_reasoning(prober).unwrap_or_default();
    let generation_prompt = prober.render_generation_prompt().unwrap_or_default();
    let renderings = format!("{generation_prompt}{reasoning}");

    let find_known_format = |text: &str| {
        let is_match = |layout: &&BlockLayout| {
            let has_content_start = answer.contains(&format!("{}{CONTENT_TEXT}", layout.content[0]));
            let repeats_prompt =
                find_leading_tag(layout.content[0]).is_some_and(|tag| generation_prompt.ends_with(tag));
            !repeats_prompt
                && (has_content_start || layout.content[0].is_empty())
                && layout.reasoning.iter().all(|tag| text.contains(tag))
        };
        let BlockLayout { reasoning: [start, end], content } = BLOCK_LAYOUTS.iter().find(is_match)?;
        let reasoning = (!start.is_empty()).then(|| Delimiters::new(start, end));
        Some(ChatFormat {
            reasoning,
            content: Delimiters::new(content[0], content[1]),
            commentary: find_commentary_delimiters(content[0]),
            ..ChatFormat::default()
        })
    };
    find_known_format(&renderings)
        .or_else(|| Some(ChatFormat { reasoning: Some(find_enclosing_tags(&reasoning)?), ..ChatFormat::default() }))
        .or_else(|| find_known_format(mentions))
        .unwrap_or_default()
}

/// Returns whether earlier reasoning belongs in the content: the template neither reads it nor writes its delimiters.
pub fn expects_inline_reasoning(prober: &Prober, format: &ChatFormat) -> bool {
    let answer = prober.render_response(Message::assistant(CONTENT_TEXT)).unwrap_or_default();
    prober.style.reasoning_field.is_none()
        && format.reasoning.as_ref().is_some_and(|block| !answer.contains(&block.start) && !answer.contains(&block.end))
}

/// Returns a rendered response that shows its reasoning. Some templates only show it before a tool call.
fn render_reasoning(prober: &Prober) -> Option<String> {
    let responses = [Message::assistant(CONTENT_TEXT), create_calls(&[CALL_ID], &create_arguments())];
    let mut renderings = responses.into_iter().filter_map(|response| prober.render_response(add_reasoning(response)));
    renderings.find(|rendering| rendering.contains(REASONING_TEXT))
}

/// Returns the tags of `<tag>REASONING</tag>` in `rendering`.
fn find_enclosing_tags(rendering: &str) -> Option<Delimiters> {
    let (before, after) = rendering.split_once(REASONING_TEXT)?;
    let end = find_leading_tag(after.trim_start())?;
    let start = format!("<{}", end.strip_prefix("</")?);
    before.trim_end().ends_with(&start).then(|| Delimiters::new(&start, end))
}
