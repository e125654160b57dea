//! Links each tool result to its call, with IDs that the template accepts.

use super::message::Message;

/// The IDs that a template needs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CallIdStyle {
    /// Any ID, so the client's is kept.
    #[default]
    Any,
    /// Exactly nine letters or digits, as Mistral requires.
    NineCharacters,
    /// `functions.NAME:INDEX`. Kimi's template renders the ID in place of the function's name.
    NameAndIndex,
}

/// A call of the latest assistant's message that has no result yet.
struct PendingCall {
    client_id: String,
    id: String,
    name: String,
}

/// Gives every call an ID in `style`, and every result the ID and the function name of its call.
///
/// A new ID depends only on the call's position, so that a growing conversation keeps its cached prefix.
pub fn link_results_to_calls(messages: &mut [Message], style: CallIdStyle) {
    let mut pending_calls = Vec::<PendingCall>::new();
    let mut call_count = 0;

    for message in messages {
        if message.role == "tool" {
            let by_id = pending_calls.iter().position(|call| message.tool_call_id.as_ref() == Some(&call.client_id));
            let by_name = || pending_calls.iter().position(|call| message.name.as_ref() == Some(&call.name));
            if let Some(index) = by_id.or_else(by_name).or((!pending_calls.is_empty()).then_some(0)) {
                let call = pending_calls.remove(index);
                message.tool_call_id = Some(call.id);
                message.name = Some(call.name);
            }
        } else if message.role == "assistant" {
            pending_calls.clear();
        }

        for call in &mut message.tool_calls {
            let id = match style {
                CallIdStyle::Any if !call.id.is_empty() => call.id.clone(),
                CallIdStyle::Any | CallIdStyle::NineCharacters => format!("call{call_count:05}"),
                CallIdStyle::NameAndIndex => format!("functions.{}:{call_count}", call.name),
            };
            let client_id = std::mem::replace(&mut call.id, id.clone());
            pending_calls.push(PendingCall { client_id, id, name: call.name.clone() });
            call_count += 1;
        }
    }
}
