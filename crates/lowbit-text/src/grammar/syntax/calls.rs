//! The rules for the tool calls of one response: `opening ARGUMENTS (separator ARGUMENTS)* closing`.

use lowbit_formats::{Error, Result};
use serde_json::json;

use super::arguments::ArgumentSyntax;
use super::atoms::{Atom, WHITESPACE, split_delimiter, split_pattern, substitute_name};
use crate::format::ToolCallFormat;
use crate::grammar::lark::{LarkBuilder, Rule};
use crate::grammar::schema::{Schema, SchemaNormalizer, Shape};
use crate::tokenizer::Tokenizer;
use crate::tools::{FunctionDefinition, ToolConfig};

/// The parts of the calls' grammar that do not depend on what precedes the first call.
pub struct CallRules {
    pub triggers: Vec<Vec<Atom>>,
    first_calls: Vec<FirstCall>,
    /// Everything after the first call's arguments.
    remainder: Rule,
}

struct FirstCall {
    opening: Vec<Atom>,
    arguments: Rule,
}

impl CallRules {
    pub fn new(
        builder: &mut LarkBuilder,
        normalizer: &mut SchemaNormalizer,
        format: &ToolCallFormat,
        tools: &ToolConfig,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let syntax = ArgumentSyntax::new(&format.arguments, tokenizer)?;
        let openings = format.openings.iter().map(|opening| split_pattern(opening, tokenizer));
        let openings = openings.collect::<Result<Vec<_>>>()?;
        let separator = format.separator.as_ref().filter(|_| tools.allows_parallel_calls);
        let separator = separator.map(|separator| split_pattern(separator, tokenizer)).transpose()?;
        let whitespace = builder.add_whitespace();

        let mut first_calls = Vec::new();
        let mut further_calls = Vec::new();
        for function in &tools.functions {
            let schema =
                normalize_parameters(normalizer, function).map_err(|error| add_function_name(error, function))?;
            let arguments = syntax.add_arguments(builder, &schema)?;
            let arguments = builder.add_rule(&format!("{whitespace} {arguments} {whitespace}"));

            let named_openings = openings.iter().map(|opening| substitute_name(opening, &function.name));
            first_calls.extend(named_openings.map(|opening| FirstCall { opening, arguments }));
            if let Some(separator) = &separator {
                let separator = builder.add_sequence(&substitute_name(separator, &function.name));
                further_calls.push(format!("{separator} {arguments}"));
            }
        }

        // The closing is often a prefix of the separator. As a lexeme of its own, the whitespace after it would lose
        // to the rest of the separator.
        let mut closing = split_pattern(&format.closing, tokenizer)?;
        closing.push(Atom::from_regex(WHITESPACE));
        let mut remainder = builder.add_sequence(&closing);
        if !further_calls.is_empty() {
            let further_call = builder.add_choice(further_calls);
            remainder = builder.add_rule(&format!("{further_call}* {remainder}"));
        }

        let triggers = format.triggers.iter().map(|text| split_delimiter(text.trim_start(), tokenizer));
        Ok(Self { triggers: triggers.collect::<Result<_>>()?, first_calls, remainder })
    }

    /// Adds the rule for all calls, in which `add_opening` supplies the rule for each opening.
    pub fn add_calls(
        &self,
        builder: &mut LarkBuilder,
        add_opening: impl FnMut(&mut LarkBuilder, &[Atom]) -> Rule,
    ) -> Rule {
        self.add_calls_after(builder, &[], add_opening)
    }

    /// Adds the rule for what follows `prefix` in the calls whose opening starts with it.
    pub fn add_calls_after(
        &self,
        builder: &mut LarkBuilder,
        prefix: &[Atom],
        mut add_opening: impl FnMut(&mut LarkBuilder, &[Atom]) -> Rule,
    ) -> Rule {
        let format_call = |call: &FirstCall| {
            Some(format!("{} {}", add_opening(builder, call.opening.strip_prefix(prefix)?), call.arguments))
        };
        let alternatives = Vec::from_iter(self.first_calls.iter().filter_map(format_call));
        let first_call = builder.add_choice(alternatives);
        builder.add_rule(&format!("{first_call} {}", self.remainder))
    }

    /// Returns the special tokens that can begin or continue the first call's opening.
    pub fn list_opening_tokens(&self) -> impl Iterator<Item = u32> {
        self.first_calls.iter().flat_map(|call| &call.opening).filter_map(Atom::get_special_token)
    }
}

/// Normalizes the schema of a function's arguments. If no object satisfies a non-strict schema, any object is allowed.
fn normalize_parameters(normalizer: &mut SchemaNormalizer, function: &FunctionDefinition) -> Result<Schema> {
    let schema = normalizer.normalize(&function.parameters, function.is_strict)?;
    if schema.nodes[Schema::ROOT].iter().any(|shape| matches!(shape, Shape::Object(_))) {
        Ok(schema)
    } else if function.is_strict {
        Err(Error::Input("the schema cannot be enforced: no object satisfies it".into()))
    } else {
        normalizer.normalize(&json!({ "type": "object" }), false)
    }
}

/// Prefixes an input error with the name of the function whose schema caused it.
fn add_function_name(error: Error, function: &FunctionDefinition) -> Error {
    match error {
        Error::Input(message) => Error::Input(format!("parameters of function {}: {message}", function.name)),
        other => other,
    }
}
