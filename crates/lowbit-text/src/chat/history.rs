//! Rewrites a conversation so that a template renders all of it: what the template omits or rejects becomes text.
//!
//! The messages are already escaped, so the tags that are added here stay control tokens.

use serde_json::Value;

use super::call_ids::link_results_to_calls;
use super::call_text::format_calls;
use super::message::{Message, ToolCall};
use super::probe::{RoleSupport, TemplateProfile};
use crate::format::{Delimiters, ToolCallFormat};

/// Returns `messages` in a form that the template of `profile` renders, with a description of any unlisted `tools`.
pub fn adapt_history(mut messages: Vec<Message>, tools: &[Value], profile: &TemplateProfile) -> Vec<Message> {
    let call_format = &profile.format.tool_calls;
    link_results_to_calls(&mut messages, profile.tools.id_style);
    if call_format.separator.is_none() {
        messages = split_parallel_calls(&messages);
    }

    for message in &mut messages {
        if message.role == "developer" {
            message.role = "system".into();
        }
        message.reasoning.take_if(|reasoning| reasoning.is_empty());
        if !profile.tools.renders_calls && !message.tool_calls.is_empty() {
            let calls = format_calls(&std::mem::take(&mut message.tool_calls), call_format);
            append_text(&mut message.content, "\n", &calls);
        }
        if let Some(delimiters) = profile.format.reasoning.as_ref().filter(|_| profile.inlines_reasoning) {
            inline_reasoning(message, delimiters);
        }
    }

    if !profile.tools.renders_results {
        messages = convert_results_to_user_messages(&messages);
    }
    if profile.tools.list_variable.is_none() && !tools.is_empty() {
        describe_tools(&mut messages, tools, call_format);
    }

    let mut roles = profile.roles;
    if profile.tools.omits_system_after_results && messages.last().is_some_and(|last| last.role == "tool") {
        roles.renders_system = false;
    }
    adapt_roles(messages, roles)
}

/// Gives each call its own assistant's message, followed by its result.
fn split_parallel_calls(messages: &[Message]) -> Vec<Message> {
    let mut split = Vec::new();
    for turn in messages.chunk_by(|_, next| next.role == "tool") {
        let mut results = turn[1..].to_vec();
        let mut first = turn[0].clone();
        let calls = std::mem::take(&mut first.tool_calls);
        let mut first = Some(first);

        for call in calls {
            let result_index = results.iter().position(|result| result.tool_call_id.as_ref() == Some(&call.id));
            split.push(Message { tool_calls: vec![call], ..first.take().unwrap_or_else(|| Message::assistant("")) });
            split.extend(result_index.map(|index| results.remove(index)));
        }
        split.extend(first.into_iter().chain(results));
    }
    split
}

/// Puts the reasoning where the model wrote it. The template may then keep or remove it, as it would in transformers.
fn inline_reasoning(message: &mut Message, delimiters: &Delimiters) {
    if let Some(reasoning) = message.reasoning.take() {
        message.content = format!("{}\n{reasoning}\n{}\n{}", delimiters.start, delimiters.end, message.content);
    }
}

/// Consecutive results become one message, because many templates require users and assistants to alternate.
fn convert_results_to_user_messages(messages: &[Message]) -> Vec<Message> {
    let format_result = |result: &Message| format!("<tool_response>\n{}\n</tool_response>", result.content);
    let convert_group = |group: &[Message]| match group[0].role.as_str() {
        "tool" => Message::user(Vec::from_iter(group.iter().map(format_result)).join("\n")),
        _ => group[0].clone(),
    };
    messages.chunk_by(|previous, next| previous.role == "tool" && next.role == "tool").map(convert_group).collect()
}

/// Appends the definitions of `tools` and an example call to the system message, which is created if it is absent.
fn describe_tools(messages: &mut Vec<Message>, tools: &[Value], format: &ToolCallFormat) {
    let example = ToolCall {
        id: "call00000".into(),
        name: "its name".into(),
        arguments: r#"{"a parameter": "its value"}"#.into(),
    };
    let definitions = String::from_iter(tools.iter().map(|tool| format!("{tool}\n")));
    let description = format!(
        "You can call these functions:\n<tools>\n{definitions}</tools>\n\nTo call one, write:\n{}",
        format_calls(&[example], format)
    );

    match messages.first_mut().filter(|first| first.role == "system") {
        Some(system) => append_text(&mut system.content, "\n\n", &description),
        None => messages.insert(0, Message::system(description)),
    }
}

/// Converts the system messages that the template cannot render to user messages, and merges repeated roles.
fn adapt_roles(messages: Vec<Message>, roles: RoleSupport) -> Vec<Message> {
    let mut adapted = Vec::<Message>::new();
    for mut message in messages {
        let is_leading = adapted.last().is_none_or(|last| last.role == "system" && adapted.len() == 1);
        let is_rendered = if is_leading { roles.renders_system } else { roles.renders_later_system };
        if message.role == "system" && !is_rendered {
            message.role = "user".into();
        }

        let can_repeat = match message.role.as_str() {
            "system" => roles.renders_later_system,
            "user" | "assistant" => roles.accepts_repeated_roles,
            _ => true,
        };
        match adapted.last_mut() {
            Some(last) if last.role == message.role && last.tool_calls.is_empty() && !can_repeat => {
                append_text(&mut last.content, "\n\n", &message.content);
                last.reasoning = last.reasoning.take().or(message.reasoning);
                last.tool_calls = message.tool_calls;
            }
            _ => adapted.push(message),
        }
    }
    adapted
}

fn append_text(text: &mut String, separator: &str, suffix: &str) {
    if !text.is_empty() && !suffix.is_empty() {
        *text += separator;
    }
    *text += suffix;
}
