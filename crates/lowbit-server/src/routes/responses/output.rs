//! The response object and its output items.

use std::collections::BTreeMap;
use std::sync::Arc;

use lowbit_text::FinishReason;
use serde::Serialize;
use serde_json::{Value, json};

use super::tools::NamespacedName;
use crate::chat::{BlockKind, ChatSummary, ContentBlock, generate_id};
use crate::logprobs::ChatLogprobs;
use crate::state::get_unix_timestamp;

const RESPONSE_ID_PREFIX: &str = "resp_";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: u64,
    pub status: Status,
    pub error: Option<Value>,
    incomplete_details: Option<Value>,
    pub output: Vec<OutputItem>,
    usage: Option<Value>,
    /// The schema requires this field, which is null unless an account has special access.
    access_programs: (),
    #[serde(flatten)]
    echoed_fields: Arc<Value>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputItem {
    Reasoning {
        id: String,
        status: Status,
        summary: [(); 0],
        content: Vec<ContentPart>,
    },
    Message {
        id: String,
        status: Status,
        role: &'static str,
        content: Vec<ContentPart>,
    },
    FunctionCall {
        id: String,
        status: Status,
        call_id: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        arguments: String,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentPart {
    ReasoningText { text: String },
    OutputText { text: String, annotations: [(); 0], logprobs: ChatLogprobs },
}

/// Formats the blocks of one response.
pub struct ResponseFormatter {
    /// The random part of the IDs of the response and its items.
    unique_id: String,
    created_at: u64,
    echoed_fields: Arc<Value>,
    namespaced_names: BTreeMap<String, NamespacedName>,
    empty_logprobs: ChatLogprobs,
}

impl Status {
    pub fn from_finish_reason(reason: FinishReason) -> Self {
        if reason == FinishReason::Stop { Self::Completed } else { Self::Incomplete }
    }
}

impl ResponseFormatter {
    pub fn new(
        echoed_fields: Value,
        namespaced_names: BTreeMap<String, NamespacedName>,
        empty_logprobs: ChatLogprobs,
    ) -> Self {
        Self {
            unique_id: generate_id(""),
            created_at: get_unix_timestamp(),
            echoed_fields: Arc::new(echoed_fields),
            namespaced_names,
            empty_logprobs,
        }
    }

    pub fn format_response_id(&self) -> String {
        format!("{RESPONSE_ID_PREFIX}{}", self.unique_id)
    }

    /// Returns the ID of the item at `output_index`, from which [`parse_item_id`] recovers its response.
    pub fn format_item_id(&self, output_index: usize, kind: &BlockKind) -> String {
        let prefix = match kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            BlockKind::ToolCall { .. } => "fc",
        };
        format!("{prefix}_{}_{output_index}", self.unique_id)
    }

    /// Returns the response with `blocks` as its output. Only the last block can be incomplete.
    pub fn format_response(
        &self,
        status: Status,
        blocks: &[ContentBlock],
        summary: Option<&ChatSummary>,
    ) -> ResponseObject {
        let output = blocks.iter().enumerate().map(|(index, block)| {
            let is_complete = status == Status::Completed || index + 1 < blocks.len();
            self.format_item(index, block, if is_complete { Status::Completed } else { Status::Incomplete })
        });
        ResponseObject {
            id: self.format_response_id(),
            object: "response",
            created_at: self.created_at,
            status,
            error: None,
            incomplete_details: (status == Status::Incomplete).then(|| json!({ "reason": "max_output_tokens" })),
            output: output.collect(),
            usage: summary.map(format_usage),
            access_programs: (),
            echoed_fields: self.echoed_fields.clone(),
        }
    }

    /// Returns the item for `block`. An item that is in progress has no content yet.
    pub fn format_item(&self, output_index: usize, block: &ContentBlock, status: Status) -> OutputItem {
        let id = self.format_item_id(output_index, &block.kind);
        let text = (status != Status::InProgress).then_some(block.text.as_str());
        let content = Vec::from_iter(text.and_then(|text| self.format_part(&block.kind, text)));

        match &block.kind {
            BlockKind::Reasoning => OutputItem::Reasoning { id, status, summary: [], content },
            BlockKind::Text => OutputItem::Message { id, status, role: "assistant", content },
            BlockKind::ToolCall { id: call_id, name } => {
                let namespaced_name = self.namespaced_names.get(name);
                OutputItem::FunctionCall {
                    id,
                    status,
                    call_id: call_id.clone(),
                    name: namespaced_name.map_or(name, |function| &function.name).clone(),
                    namespace: namespaced_name.map(|function| function.namespace.clone()),
                    arguments: text.unwrap_or_default().into(),
                }
            }
        }
    }

    /// Returns the content part that holds `text`. A function call has none.
    pub fn format_part(&self, kind: &BlockKind, text: &str) -> Option<ContentPart> {
        match kind {
            BlockKind::Reasoning => Some(ContentPart::ReasoningText { text: text.into() }),
            BlockKind::Text => Some(ContentPart::OutputText {
                text: text.into(),
                annotations: [],
                logprobs: self.empty_logprobs.clone(),
            }),
            BlockKind::ToolCall { .. } => None,
        }
    }
}

impl ResponseObject {
    /// Attaches the response's log-probabilities to its text, if it has any.
    pub fn set_logprobs(&mut self, response_logprobs: ChatLogprobs) {
        for item in &mut self.output {
            if let OutputItem::Message { content, .. } = item
                && let [ContentPart::OutputText { logprobs, .. }] = &mut content[..]
            {
                *logprobs = response_logprobs;
                return;
            }
        }
    }
}

/// Returns the response ID and the output index of an item.
pub fn parse_item_id(item_id: &str) -> Option<(String, usize)> {
    let (_, location) = item_id.split_once('_')?;
    let (unique_id, output_index) = location.split_once('_')?;
    Some((format!("{RESPONSE_ID_PREFIX}{unique_id}"), output_index.parse().ok()?))
}

fn format_usage(summary: &ChatSummary) -> Value {
    let usage = summary.usage;
    json!({
        "input_tokens": usage.prompt_token_count,
        "input_tokens_details": { "cached_tokens": usage.cached_token_count, "cache_write_tokens": 0 },
        "output_tokens": usage.generated_token_count,
        "output_tokens_details": { "reasoning_tokens": summary.reasoning_token_count },
        "total_tokens": usage.prompt_token_count + usage.generated_token_count,
    })
}
