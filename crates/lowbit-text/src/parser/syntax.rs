//! A response's format, compiled for one tokenizer.

use std::sync::Arc;

use lowbit_formats::Result;

use super::header::Header;
use super::input::{Symbol, compile_delimiter};
use super::tagged::Tags;
use crate::format::{ArgumentFormat, ResponseSpec};
use crate::tokenizer::Tokenizer;
use crate::tools::FunctionDefinition;

/// The delimiters of a [`ResponseSpec`] as symbols. A delimiter that the response cannot contain is empty.
pub struct Syntax {
    spec: Arc<ResponseSpec>,
    pub reasoning_start: Vec<Symbol>,
    pub reasoning_end: Vec<Symbol>,
    pub content_start: Vec<Symbol>,
    pub content_end: Vec<Symbol>,
    pub commentary_start: Vec<Symbol>,
    pub commentary_end: Vec<Symbol>,
    pub triggers: Vec<Vec<Symbol>>,
    /// Whether a tool call can start in the middle of the content.
    pub allows_calls_in_content: bool,
    pub openings: Vec<Header>,
    pub separator: Option<Header>,
    pub arguments: ArgumentSyntax,
}

/// The compiled form of an [`ArgumentFormat`].
pub enum ArgumentSyntax {
    /// An object with braces. `raw_quote` is empty if its strings are JSON's.
    Object {
        raw_quote: Vec<Symbol>,
    },
    KeywordList,
    Tagged(Tags),
}

impl Syntax {
    pub fn compile(spec: &Arc<ResponseSpec>, tokenizer: &Tokenizer) -> Result<Self> {
        let compile = |text: &str| compile_delimiter(text.trim_start(), tokenizer);
        let reasoning = spec.format.reasoning.clone().unwrap_or_default();
        let commentary = spec.format.commentary.clone().unwrap_or_default();
        let calls = &spec.format.tool_calls;
        let openings = calls.openings.iter().filter(|_| spec.tools.is_some());

        Ok(Self {
            spec: spec.clone(),
            reasoning_start: compile(&reasoning.start)?,
            reasoning_end: compile(&reasoning.end)?,
            content_start: compile(&spec.format.content.start)?,
            content_end: compile(&spec.format.content.end)?,
            commentary_start: compile(&commentary.start)?,
            commentary_end: compile(&commentary.end)?,
            triggers: calls.triggers.iter().map(|trigger| compile(trigger)).collect::<Result<_>>()?,
            // Content that has a schema is JSON, in whose strings the trigger is only text.
            allows_calls_in_content: spec.tools.is_some() && !calls.triggers.is_empty() && spec.schema.is_none(),
            openings: openings.map(|opening| Header::compile(opening, tokenizer)).collect::<Result<_>>()?,
            separator: calls.separator.as_ref().map(|separator| Header::compile(separator, tokenizer)).transpose()?,
            arguments: match &calls.arguments {
                ArgumentFormat::Json => ArgumentSyntax::Object { raw_quote: Vec::new() },
                ArgumentFormat::Unquoted { quote } => ArgumentSyntax::Object { raw_quote: compile(quote)? },
                ArgumentFormat::Python => ArgumentSyntax::KeywordList,
                ArgumentFormat::Tagged(tags) => ArgumentSyntax::Tagged(Tags::compile(tags, tokenizer)?),
            },
        })
    }

    pub fn functions(&self) -> &[FunctionDefinition] {
        self.spec.tools.as_ref().map_or(&[], |tools| &tools.functions)
    }
}
