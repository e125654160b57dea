//! A response as a sequence of blocks, which are Anthropic's content blocks and the Responses API's output items.

use lowbit_formats::{Error, Result};
use lowbit_text::{ChatEvent, FinishReason, Message, ToolCall};
use serde_json::{Map, Value};

#[derive(Clone, PartialEq, Eq)]
pub enum BlockKind {
    Reasoning,
    Text,
    ToolCall { id: String, name: String },
}

pub struct ContentBlock {
    pub kind: BlockKind,
    /// The reasoning, the text, or the JSON of a tool call's arguments.
    pub text: String,
}

/// A change to the block at `index` of a [`BlockSequence`].
pub enum BlockEvent {
    Start { index: usize },
    Delta { index: usize, delta: String },
    Stop { index: usize },
}

/// Accumulates blocks from the events of one choice. Only the last block is open.
#[derive(Default)]
pub struct BlockSequence {
    pub blocks: Vec<ContentBlock>,
}

impl BlockSequence {
    /// Splits a whole response into its blocks.
    pub fn from_message(message: Message) -> Self {
        let reasoning = ContentBlock { kind: BlockKind::Reasoning, text: message.reasoning.unwrap_or_default() };
        let text = ContentBlock { kind: BlockKind::Text, text: message.content };
        let calls = message.tool_calls.into_iter().map(|ToolCall { id, name, arguments }| ContentBlock {
            kind: BlockKind::ToolCall { id, name },
            text: arguments,
        });
        Self { blocks: [reasoning, text].into_iter().filter(|block| !block.text.is_empty()).chain(calls).collect() }
    }

    /// Applies `event`, and returns the changes that it made.
    pub fn push_event(&mut self, event: ChatEvent) -> Vec<BlockEvent> {
        let mut changes = Vec::new();
        let (kind, delta) = match event {
            ChatEvent::Reasoning(delta) => (Some(BlockKind::Reasoning), Some(delta)),
            ChatEvent::Text(delta) => (Some(BlockKind::Text), Some(delta)),
            ChatEvent::ToolCallStart { id, name, .. } => (Some(BlockKind::ToolCall { id, name }), None),
            ChatEvent::ToolCallArguments { delta, .. } => (None, Some(delta)),
            ChatEvent::Finish(_) => return Vec::from_iter(self.stop_last_block()),
        };

        if let Some(kind) = kind.filter(|kind| self.blocks.last().is_none_or(|block| block.kind != *kind)) {
            changes.extend(self.stop_last_block());
            changes.push(BlockEvent::Start { index: self.blocks.len() });
            self.blocks.push(ContentBlock { kind, text: String::new() });
        }
        if let Some((delta, block)) = delta.zip(self.blocks.last_mut()) {
            block.text += &delta;
            changes.push(BlockEvent::Delta { index: self.blocks.len() - 1, delta });
        }
        changes
    }

    fn stop_last_block(&self) -> Option<BlockEvent> {
        self.blocks.len().checked_sub(1).map(|index| BlockEvent::Stop { index })
    }
}

/// Parses a generated call's `arguments`, for a protocol that sends them as an object. Returns `None` if the output,
/// which ended for `finish_reason`, was truncated inside them.
pub fn parse_arguments(arguments: &str, finish_reason: FinishReason) -> Result<Option<Map<String, Value>>> {
    match serde_json::from_str(arguments) {
        Ok(object) => Ok(Some(object)),
        Err(_) if finish_reason != FinishReason::Stop => Ok(None),
        Err(error) => Err(Error::Runtime(format!("cannot parse the arguments of a generated tool call: {error}"))),
    }
}
