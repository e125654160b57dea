//! Parses a chat completion's `messages`.

use lowbit_text::{Message, OpenAiMessage};

use crate::error::ApiError;
use crate::request::{RequestFields, Role, TextContent};

pub fn take_messages(fields: &mut RequestFields) -> Result<Vec<Message>, ApiError> {
    let messages: Vec<OpenAiMessage<Role, TextContent>> = fields.take_required("messages")?;
    let mut messages =
        OpenAiMessage::convert_all(messages).map_err(|error| ApiError::from_invalid_field("messages", error))?;

    // Clients send previous responses back unchanged as history, so unknown fields must not reach the template.
    messages.iter_mut().for_each(|message| message.extra_fields.clear());
    Ok(messages)
}
