//! Matches the text that precedes a tool call's arguments.

use lowbit_formats::Result;

use super::input::{Input, Step, Symbol, compile_delimiter};
use crate::format::PatternPart;
use crate::tokenizer::Tokenizer;
use crate::tools::{FunctionDefinition, is_name_character};

/// The maximum length of a call's ID or index.
const MAX_ID_LENGTH: usize = 64;

/// An opening or a separator of a [`ToolCallFormat`](crate::ToolCallFormat), without its outer whitespace.
pub struct Header(Vec<HeaderPart>);

enum HeaderPart {
    Literal(Vec<Symbol>),
    Name,
    Id,
}

impl Header {
    pub fn compile(pattern: &[PatternPart], tokenizer: &Tokenizer) -> Result<Self> {
        let compile_part = |(index, part): (usize, &PatternPart)| match part {
            PatternPart::Literal(text) => {
                let text = if index == 0 { text.trim_start() } else { text };
                let text = if index + 1 == pattern.len() { text.trim_end() } else { text };
                compile_delimiter(text, tokenizer).map(HeaderPart::Literal)
            }
            PatternPart::Name => Ok(HeaderPart::Name),
            PatternPart::Id | PatternPart::Index => Ok(HeaderPart::Id),
        };
        pattern.iter().enumerate().map(compile_part).collect::<Result<_>>().map(Self)
    }

    /// Consumes the header if it is next and names one of `functions`, and returns the index of that function.
    pub fn take(&self, input: &mut Input, functions: &[FunctionDefinition]) -> Step<Option<usize>> {
        let mut function_index = None;
        let mut length = 0;

        for part in &self.0 {
            length += match part {
                HeaderPart::Literal(symbols) if input.matches_at(length, symbols)? => symbols.len(),
                HeaderPart::Literal(_) => return Ok(None),
                HeaderPart::Id => input.peek_while(length, MAX_ID_LENGTH, is_name_character)?.len(),
                HeaderPart::Name => {
                    let Some(index) = match_name(input, length, functions)? else { return Ok(None) };
                    function_index.get_or_insert(index);
                    functions[index].name.len()
                }
            };
        }
        input.advance(function_index.map_or(0, |_| length));
        Ok(function_index)
    }
}

/// Returns the index of the function whose name is `offset` positions ahead.
fn match_name(input: &Input, offset: usize, functions: &[FunctionDefinition]) -> Step<Option<usize>> {
    let mut name = String::new();
    while let Some(character) = input.peek_character_at(offset + name.len())?.filter(|&next| is_name_character(next)) {
        name.push(character);
        if !functions.iter().any(|function| function.name.starts_with(&name)) {
            return Ok(None);
        }
    }
    Ok(functions.iter().position(|function| function.name == name))
}
