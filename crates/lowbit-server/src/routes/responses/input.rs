//! Converts a request's input items, and those of its previous response, to chat messages.

use lowbit_text::{Message, ToolCall};
use serde::Deserialize;
use serde_json::{Value, json};

use super::output::parse_item_id;
use super::store::{ResponseStore, StoredItem, make_not_found_error, serialize_for_store};
use crate::error::ApiError;
use crate::request::{RequestFields, Role, TextContent, qualify_function_name};

/// The limit on a conversation after its references to stored items are resolved.
const MAX_CONVERSATION_BYTES: usize = 32 << 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of items")]
enum Input {
    Text(String),
    Items(Vec<Value>),
}

/// Unknown fields are ignored, because clients send output items back unchanged.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message { role: Role, content: TextContent },
    Reasoning { content: Option<TextContent>, summary: Option<TextContent> },
    FunctionCall { call_id: String, name: String, namespace: Option<String>, arguments: String },
    FunctionCallOutput { call_id: Option<String>, name: Option<String>, output: TextContent },
    AdditionalTools { tools: Vec<Value> },
}

/// What a sequence of items contributes to a chat request.
#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub additional_tools: Vec<Value>,
}

/// Removes `previous_response_id` and `input`, and returns all of the conversation's items.
pub fn take_items(
    fields: &mut RequestFields,
    store: &ResponseStore,
    api_key_index: Option<usize>,
) -> Result<Vec<StoredItem>, ApiError> {
    let mut items = Vec::new();
    if let Some(id) = fields.take_optional::<String>("previous_response_id")? {
        items.extend(store.get_response(api_key_index, &id)?.list_items().cloned());
    }
    let input_items = match fields.take_optional("input")? {
        Some(Input::Text(text)) => vec![json!({ "role": "user", "content": text })],
        Some(Input::Items(input_items)) => input_items,
        None if items.is_empty() => return Err(ApiError::from_invalid_field("input", "this field is required")),
        None => Vec::new(),
    };
    for item in input_items {
        items.push(resolve_item(item, store, api_key_index)?);
    }

    if items.iter().map(|item| item.get().len()).sum::<usize>() > MAX_CONVERSATION_BYTES {
        let message = format!("the conversation exceeds the limit of {} MiB", MAX_CONVERSATION_BYTES >> 20);
        return Err(ApiError::from_invalid_field("input", message));
    }
    Ok(items)
}

/// Returns `item` with its `type`, which messages and references may omit, or the stored item that it refers to.
fn resolve_item(mut item: Value, store: &ResponseStore, api_key_index: Option<usize>) -> Result<StoredItem, ApiError> {
    if item["type"].is_null() && item["role"].is_string() {
        item["type"] = "message".into();
    }
    let is_reference = item["type"].is_null() || item["type"] == "item_reference";
    let Some(item_id) = item["id"].as_str().filter(|_| is_reference) else {
        return serialize_for_store(&item);
    };

    let stored_item = parse_item_id(item_id).and_then(|(response_id, output_index)| {
        store.find_response(api_key_index, &response_id)?.output_items.get(output_index).cloned()
    });
    stored_item.ok_or_else(|| make_not_found_error("item", item_id))
}

impl Conversation {
    pub fn from_items(items: &[StoredItem]) -> Result<Self, ApiError> {
        let mut conversation = Self::default();
        for (index, item) in items.iter().enumerate() {
            let item = serde_json::from_str(item.get())
                .map_err(|error| ApiError::from_invalid_field("input", format!("item {index}: {error}")))?;
            conversation.push_item(item);
        }
        Ok(conversation)
    }

    fn push_item(&mut self, item: Item) {
        match item {
            Item::Message { role: Role::Assistant, content } => {
                append_paragraph(&mut self.open_assistant_message().content, &content.into_text());
            }
            Item::Message { role, content } => self.messages.push(Message::new(role.as_str(), content.into_text())),
            Item::Reasoning { content, summary } => {
                let mut texts = content.into_iter().chain(summary).map(TextContent::into_text);
                if let Some(text) = texts.find(|text| !text.is_empty()) {
                    append_paragraph(self.open_assistant_message().reasoning.get_or_insert_default(), &text);
                }
            }
            Item::FunctionCall { call_id, name, namespace, arguments } => {
                let name = qualify_function_name(namespace.as_deref(), &name);
                self.open_assistant_message().tool_calls.push(ToolCall { id: call_id, name, arguments });
            }
            Item::FunctionCallOutput { call_id, name, output } => {
                let message = Message::new(Role::Tool.as_str(), output.into_text());
                // The name of a function in a namespace differs from that of its call, so an ID takes precedence.
                self.messages.push(Message {
                    name: name.filter(|_| call_id.is_none()),
                    tool_call_id: call_id,
                    ..message
                });
            }
            Item::AdditionalTools { tools } => self.additional_tools.extend(tools),
        }
    }

    /// Returns the message for an assistant's item. Consecutive items are one turn, so they share a message.
    fn open_assistant_message(&mut self) -> &mut Message {
        let message = self.messages.pop_if(|message| message.role == Role::Assistant.as_str());
        self.messages.push_mut(message.unwrap_or_else(|| Message::assistant("")))
    }
}

fn append_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(paragraph);
}
