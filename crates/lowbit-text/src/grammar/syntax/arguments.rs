//! The rule for one function's arguments in each [`ArgumentFormat`].

use lowbit_formats::Result;

use super::atoms::{Atom, split_delimiter};
use super::members::{Punctuation, add_object_rule};
use super::strings::{Quoting, match_unescaped_string};
use super::values::{Key, ValueCompiler, ValueSyntax, is_container, match_scalar};
use crate::format::{ArgumentFormat, JsonType, TaggedArguments};
use crate::grammar::lark::{EMPTY, LarkBuilder, Rule, Terminal};
use crate::grammar::schema::{CountRange, NodeId, ObjectShape, Schema, Shape};
use crate::tokenizer::Tokenizer;

/// An [`ArgumentFormat`] whose delimiters are atoms.
pub enum ArgumentSyntax {
    Json,
    Tagged(Tags),
    Python,
    Unquoted { quote: Vec<Atom> },
}

/// The atoms of [`TaggedArguments`]. The parser skips any whitespace before `key_start` and `separator`.
pub struct Tags {
    key_start: Vec<Atom>,
    /// Each distinct text between a key and a value, with the types that have it.
    value_starts: Vec<(Vec<Atom>, Vec<JsonType>)>,
    value_end: Vec<Atom>,
    separator: Vec<Atom>,
}

impl ArgumentSyntax {
    pub fn new(format: &ArgumentFormat, tokenizer: &Tokenizer) -> Result<Self> {
        Ok(match format {
            ArgumentFormat::Json => Self::Json,
            ArgumentFormat::Tagged(tags) => Self::Tagged(Tags::new(tags, tokenizer)?),
            ArgumentFormat::Python => Self::Python,
            ArgumentFormat::Unquoted { quote } => Self::Unquoted { quote: split_delimiter(quote, tokenizer)? },
        })
    }

    /// Adds the rule for the objects that satisfy `schema`. There must be at least one.
    pub fn add_arguments(&self, builder: &mut LarkBuilder, schema: &Schema) -> Result<Rule> {
        let raw_quote = if let Self::Unquoted { quote } = self { &quote[..] } else { &[] };
        let mut compiler = ValueCompiler::new(builder, schema, raw_quote);
        let mut alternatives = Vec::new();
        for shape in &schema.nodes[Schema::ROOT] {
            let Shape::Object(object) = shape else { continue };
            alternatives.push(match self {
                Self::Json => compiler.add_shapes([shape], ValueSyntax::Json),
                Self::Unquoted { .. } => compiler.add_shapes([shape], ValueSyntax::Unquoted),
                Self::Python => add_keyword_arguments(&mut compiler, object),
                Self::Tagged(tags) => tags.add_arguments(&mut compiler, object),
            });
        }
        compiler.finish()?;
        Ok(builder.add_choice(alternatives))
    }
}

fn add_keyword_arguments(compiler: &mut ValueCompiler, object: &ObjectShape) -> Rule {
    let equals_sign = compiler.add_infix('=', ValueSyntax::Python);
    let members = compiler.format_members(object, |compiler, key, node| {
        let mut values = vec![compiler.add_node(node, ValueSyntax::Python)];
        if !compiler.schema.is_strict && compiler.schema.nodes[node].iter().any(is_unconstrained_string) {
            let unescaped_strings = Terminal::unite(['"', '\''].map(match_unescaped_string));
            values.push(compiler.builder.add_lexeme(&unescaped_strings));
        }
        let value = compiler.builder.add_choice(values);
        format!("{} {equals_sign} {value}", compiler.builder.add_lexeme(&key.match_bare()))
    });
    let separator = compiler.add_infix(',', ValueSyntax::Python);
    let punctuation = omit_brackets(compiler.builder, separator);
    add_object_rule(compiler.builder, object, members, punctuation, compiler.schema.is_strict)
}

impl Tags {
    fn new(tags: &TaggedArguments, tokenizer: &Tokenizer) -> Result<Self> {
        let mut value_starts = Vec::<(Vec<Atom>, Vec<JsonType>)>::new();
        for json_type in JsonType::ALL {
            let start = split_delimiter(tags.get_value_start(json_type), tokenizer)?;
            match value_starts.iter_mut().find(|(other_start, _)| *other_start == start) {
                Some((_, types)) => types.push(json_type),
                None => value_starts.push((start, vec![json_type])),
            }
        }

        let key_start = tags.key_start.trim_start();
        let indentation = &tags.key_start[..tags.key_start.len() - key_start.len()];
        Ok(Self {
            key_start: split_delimiter(key_start, tokenizer)?,
            value_starts,
            value_end: split_delimiter(&tags.value_end, tokenizer)?,
            separator: split_delimiter(format!("{}{indentation}", tags.separator).trim_start(), tokenizer)?,
        })
    }

    fn add_arguments(&self, compiler: &mut ValueCompiler, object: &ObjectShape) -> Rule {
        let members = compiler.format_members(object, |compiler, key, node| self.format_member(compiler, key, node));
        let separator =
            format!("{} {}", compiler.builder.add_whitespace(), compiler.builder.add_sequence(&self.separator));
        let separator = compiler.builder.add_rule(&separator);
        let punctuation = omit_brackets(compiler.builder, separator);
        add_object_rule(compiler.builder, object, members, punctuation, compiler.schema.is_strict)
    }

    fn format_member(&self, compiler: &mut ValueCompiler, key: Key, node: NodeId) -> String {
        let mut alternatives = Vec::new();
        for (value_start, types) in &self.value_starts {
            let shapes =
                Vec::from_iter(compiler.schema.nodes[node].iter().filter(|shape| types.contains(&shape.get_type())));
            if !shapes.is_empty() {
                let header = [&self.key_start[..], &[Atom::Terminal(key.match_bare())], value_start].concat();
                let header = compiler.builder.add_sequence(&header);
                alternatives.push(format!("{header} {}", self.add_value(compiler, &shapes)));
            }
        }
        format!("({})", alternatives.join(" | "))
    }

    /// Adds the rule for a value that has one of `shapes`, followed by its end tag.
    fn add_value<'a>(&self, compiler: &mut ValueCompiler<'a>, shapes: &[&'a Shape]) -> Rule {
        let has_type = |json_type| shapes.iter().any(|shape| shape.get_type() == json_type);
        let mut alternatives = Vec::new();

        // A raw string can begin like any other scalar, so they all share a lexeme that includes the end tag.
        let mut scalars = Vec::new();
        for shape in shapes {
            let mut terminals = match_scalar(shape, ValueSyntax::Python, &[Quoting::Raw]);
            if compiler.schema.is_strict && matches!(shape, Shape::String(_)) {
                let ambiguous_texts =
                    JsonType::ALL.into_iter().filter(|&item| has_type(item)).filter_map(match_type_prefix);
                terminals.extend(ambiguous_texts.map(Terminal::complement));
                terminals = vec![Terminal::intersect(terminals)];
            }
            scalars.extend(terminals);
        }
        if !scalars.is_empty() {
            alternatives
                .push(compiler.builder.add_terminated_text(Terminal::unite(scalars), &self.value_end).to_string());
        }

        if shapes.iter().any(|shape| is_container(shape)) {
            // Where a string is allowed too, the parser reads a Python literal as that string.
            let syntax = if has_type(JsonType::String) { ValueSyntax::Json } else { ValueSyntax::Python };
            let container = compiler.add_shapes(shapes.iter().copied().filter(|shape| is_container(shape)), syntax);
            alternatives.push(format!("{container} {}", compiler.builder.add_sequence(&self.value_end)));
        }
        compiler.builder.add_choice(alternatives)
    }
}

/// Returns the terminal for the raw strings that the parser may read as a value of `json_type`, whose keywords they
/// would then bypass.
fn match_type_prefix(json_type: JsonType) -> Option<Terminal> {
    let regex = match json_type {
        JsonType::String | JsonType::Null => return None,
        JsonType::Boolean => r"\s*(?:[Tt]rue|[Ff]alse)\s*",
        JsonType::Number => r"\s*-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?\s*",
        JsonType::Array => r"\s*\[(?s:.*)",
        JsonType::Object => r"\s*\{(?s:.*)",
    };
    Some(Terminal::from_regex(regex))
}

fn is_unconstrained_string(shape: &Shape) -> bool {
    matches!(shape, Shape::String(string) if !string.has_patterns() && string.length == CountRange::default())
}

fn omit_brackets(builder: &mut LarkBuilder, separator: Rule) -> Punctuation {
    let empty = builder.add_rule(EMPTY);
    Punctuation { open: empty, separator, close: empty }
}
