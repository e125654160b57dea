//! The syntax of a model's responses, as data. The parser and the grammar are both built from it.

pub(crate) mod known;
mod response;
mod special_tokens;
mod tool_calls;

pub use response::{ResponseSchema, ResponseSpec, ResponseStart};
pub(crate) use special_tokens::{Segment, split_special_tokens};
pub use tool_calls::{ArgumentFormat, JsonType, Pattern, PatternPart, TaggedArguments, ToolCallFormat};

/// How a model writes a response: its reasoning, then its content, then its tool calls. Each part is optional.
///
/// Where a delimiter contains the name of a special token, only that token matches it.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatFormat {
    /// The delimiters of the reasoning, if the model reasons.
    pub reasoning: Option<Delimiters>,
    /// The delimiters of the content. Both are empty for most models.
    pub content: Delimiters,
    /// The delimiters of content that precedes more content or a tool call, if the format has a channel for that.
    pub commentary: Option<Delimiters>,
    /// The syntax of tool calls.
    pub tool_calls: ToolCallFormat,
}

impl ChatFormat {
    /// Returns the format of a response to `prompt`, whose template variables may have selected other delimiters.
    pub(crate) fn adapt_to_prompt(&self, prompt: &str) -> Self {
        let mut format = self.clone();
        let Some(reasoning) = &mut format.reasoning else { return format };

        let [start, end] = known::PROMPTED_CONTENT_DELIMITERS;
        if prompt.contains(&format!("{start}{end}")) {
            format.content = Delimiters::new(start, end);
        }

        // A level of effort may have its own variant of the tag, such as `<think_fast>` for `<think>`.
        if let Some((_, name)) = prompt.trim_end().strip_suffix('>').and_then(|text| text.rsplit_once('<'))
            && let Some(stem) = reasoning.start.strip_suffix('>')
            && format!("<{name}").starts_with(&format!("{stem}_"))
        {
            *reasoning = Delimiters::new(&format!("<{name}>"), &format!("</{name}>"));
        }
        format
    }

    /// Returns the position in the format at which `prompt` ends.
    pub(crate) fn find_start(&self, prompt: &str) -> ResponseStart {
        let has_content_start = !self.content.start.is_empty();
        if has_content_start && prompt.ends_with(&self.content.start) {
            return ResponseStart::InContent;
        }
        let Some(Delimiters { start, end }) = &self.reasoning else { return ResponseStart::BeforeReasoning };

        match prompt.trim_end().strip_suffix(end) {
            None if prompt.trim_end().ends_with(start) => ResponseStart::InReasoning,
            // In formats like Harmony, the text that ends the reasoning also starts every turn.
            Some(before) if !has_content_start || before.trim_end().ends_with(start) => ResponseStart::AfterReasoning,
            _ => ResponseStart::BeforeReasoning,
        }
    }
}

impl Default for ChatFormat {
    fn default() -> Self {
        Self { reasoning: None, content: Delimiters::default(), commentary: None, tool_calls: ToolCallFormat::hermes() }
    }
}

/// The text before and after a block of a response.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delimiters {
    /// The text that opens the block.
    pub start: String,
    /// The text that closes the block.
    pub end: String,
}

impl Delimiters {
    /// Creates the delimiters `start` and `end`.
    pub fn new(start: &str, end: &str) -> Self {
        Self { start: start.into(), end: end.into() }
    }
}
