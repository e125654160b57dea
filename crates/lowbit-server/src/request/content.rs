//! The role and the text of a message.

use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "content must be a string or an array of text parts; images and files are not supported")]
pub enum TextContent {
    Text(String),
    Parts(Vec<TextPart>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum TextPart {
    #[serde(alias = "input_text", alias = "output_text", alias = "reasoning_text", alias = "summary_text")]
    Text {
        text: String,
    },
    Refusal {
        refusal: String,
    },
    /// The result of Anthropic's tool search. Every tool is already in the prompt, so its name is enough.
    ToolReference {
        tool_name: String,
    },
}

impl TextContent {
    /// Joins the parts for which `is_included` returns true, with a line break between them.
    pub fn join_parts(self, is_included: impl Fn(&str) -> bool) -> String {
        match self {
            Self::Text(text) => text,
            Self::Parts(parts) => {
                Vec::from_iter(parts.into_iter().map(TextPart::into_text).filter(|text| is_included(text))).join("\n")
            }
        }
    }

    pub fn into_text(self) -> String {
        self.join_parts(|_| true)
    }
}

impl From<Role> for String {
    fn from(role: Role) -> Self {
        role.as_str().into()
    }
}

impl From<TextContent> for String {
    fn from(content: TextContent) -> Self {
        content.into_text()
    }
}

impl TextPart {
    fn into_text(self) -> String {
        let (Self::Text { text } | Self::Refusal { refusal: text } | Self::ToolReference { tool_name: text }) = self;
        text
    }
}
