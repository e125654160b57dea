//! The rules for the values of a schema, as JSON, Python literals or Gemma's unquoted syntax.

use std::collections::HashMap;

use lowbit_formats::{Error, Result};
use serde_json::Value;

use super::atoms::{Atom, WHITESPACE};
use super::members::{Members, Punctuation, add_object_rule};
use super::numbers::{match_number_constant, match_number_shape};
use super::strings::Quoting;
use crate::grammar::lark::{LarkBuilder, Rule, Terminal};
use crate::grammar::schema::{ArrayShape, NodeId, ObjectShape, Schema, Shape, StringShape};

/// A key that needs no quotes: words without the punctuation that can end a key. No word starts with a bracket.
const BARE_KEY: &str = concat!(
    r#"[^"'=:,{}\[\]()<>\\\s\x00-\x1F][^"'=:,{}()<>\\\s\x00-\x1F]*"#,
    r#"(?: [^"'=:,{}\[\]()<>\\\s\x00-\x1F][^"'=:,{}()<>\\\s\x00-\x1F]*)*"#,
);

/// How a value is written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ValueSyntax {
    /// JSON with at most one space between two tokens.
    SingleLineJson,
    Json,
    /// JSON, and also Python's constants and quotes.
    Python,
    /// Keys without quotes, and raw strings between two delimiters. Gemma's template writes null as `None`.
    Unquoted,
}

impl ValueSyntax {
    /// Returns the ways to write a string as one lexeme.
    fn list_quotings(self) -> &'static [Quoting] {
        match self {
            Self::SingleLineJson | Self::Json => &[Quoting::Json],
            Self::Python => &[Quoting::Python('"'), Quoting::Python('\'')],
            Self::Unquoted => &[],
        }
    }

    fn get_whitespace(self) -> &'static str {
        if self == Self::SingleLineJson { " ?" } else { WHITESPACE }
    }
}

/// Adds the rule for the JSON texts that satisfy `schema`. They have a single line if it is strict.
pub fn build_json_rule(builder: &mut LarkBuilder, schema: &Schema) -> Result<Rule> {
    if schema.nodes[Schema::ROOT].is_empty() {
        return Err(Error::Input("the schema cannot be enforced: no value satisfies it".into()));
    }
    let mut compiler = ValueCompiler::new(builder, schema, &[]);
    let syntax = if schema.is_strict { ValueSyntax::SingleLineJson } else { ValueSyntax::Json };
    let rule = compiler.add_node(Schema::ROOT, syntax);
    compiler.finish()?;
    Ok(rule)
}

/// Adds the rules for the nodes of one schema.
pub struct ValueCompiler<'a> {
    pub builder: &'a mut LarkBuilder,
    pub schema: &'a Schema,
    /// The delimiter of strings in [`ValueSyntax::Unquoted`].
    raw_quote: &'a [Atom],
    node_rules: HashMap<(NodeId, ValueSyntax), Rule>,
    /// The nodes whose rules are declared and not yet defined.
    undefined_nodes: Vec<(NodeId, ValueSyntax)>,
}

impl<'a> ValueCompiler<'a> {
    pub fn new(builder: &'a mut LarkBuilder, schema: &'a Schema, raw_quote: &'a [Atom]) -> Self {
        Self { builder, schema, raw_quote, node_rules: HashMap::new(), undefined_nodes: Vec::new() }
    }

    /// Returns the rule for the values of `node`. [`finish`](Self::finish) completes it.
    pub fn add_node(&mut self, node: NodeId, syntax: ValueSyntax) -> Rule {
        if let Some(&rule) = self.node_rules.get(&(node, syntax)) {
            return rule;
        }
        let shapes = &self.schema.nodes[node];
        let rule = if shapes.iter().any(is_container) {
            self.undefined_nodes.push((node, syntax));
            self.builder.declare_rule()
        } else {
            self.add_shapes(shapes, syntax)
        };
        self.node_rules.insert((node, syntax), rule);
        rule
    }

    /// Defines the rules of all containers. A work list handles cycles, and any depth of nesting.
    pub fn finish(mut self) -> Result<()> {
        while let Some((node, syntax)) = self.undefined_nodes.pop() {
            self.builder.validate_size()?;
            let definition = self.add_shapes(&self.schema.nodes[node], syntax);
            self.builder.define_rule(self.node_rules[&(node, syntax)], &definition.to_string());
        }
        self.builder.validate_size()
    }

    /// Adds the rule for the union of `shapes`, which must not be empty.
    pub fn add_shapes(&mut self, shapes: impl IntoIterator<Item = &'a Shape>, syntax: ValueSyntax) -> Rule {
        let mut rules = Vec::new();
        let mut terminals = Vec::new();
        let mut raw_strings = Vec::new();
        for shape in shapes {
            match shape {
                Shape::Array(array) => rules.push(self.add_array(array, syntax)),
                Shape::Object(object) => rules.push(self.add_object(object, syntax)),
                Shape::String(_) | Shape::Constant(Value::String(_)) if syntax == ValueSyntax::Unquoted => {
                    raw_strings.extend(match_scalar(shape, syntax, &[Quoting::Raw]));
                }
                _ => terminals.extend(match_scalar(shape, syntax, syntax.list_quotings())),
            }
        }

        // One lexeme for all scalars makes a large `enum` a trie in the lexer, and one item in the parser.
        if !terminals.is_empty() {
            rules.push(self.builder.add_lexeme(&Terminal::unite(terminals)));
        }
        if !raw_strings.is_empty() {
            rules.push(self.add_raw_string(Terminal::unite(raw_strings)));
        }
        if let [rule] = rules[..] { rule } else { self.builder.add_choice(rules) }
    }

    /// Adds a lexeme for the character `symbol` with optional whitespace on both sides.
    pub fn add_infix(&mut self, symbol: char, syntax: ValueSyntax) -> Rule {
        let whitespace = syntax.get_whitespace();
        self.builder.add_lexeme(&Terminal::from_regex(&format!("{whitespace}{symbol}{whitespace}")))
    }

    fn add_punctuation(&mut self, open: char, close: char, syntax: ValueSyntax) -> Punctuation {
        let whitespace = syntax.get_whitespace();
        Punctuation {
            open: self.builder.add_lexeme(&Terminal::from_regex(&format!(r"\{open}{whitespace}"))),
            separator: self.add_infix(',', syntax),
            close: self.builder.add_lexeme(&Terminal::from_regex(&format!(r"{whitespace}\{close}"))),
        }
    }

    fn add_raw_string(&mut self, text: Terminal) -> Rule {
        let start = self.builder.add_sequence(self.raw_quote);
        let remainder = self.builder.add_terminated_text(text, self.raw_quote);
        self.builder.add_rule(&format!("{start} {remainder}"))
    }

    fn add_array(&mut self, array: &ArrayShape, syntax: ValueSyntax) -> Rule {
        let punctuation = self.add_punctuation('[', ']', syntax);
        let Punctuation { separator, close, .. } = punctuation;

        // `elements` matches one or more items up to the closing bracket. It is built from the last position.
        let remaining_count = array.item_count.subtract(array.prefix_items.len());
        let mut elements = None;
        if remaining_count.max != Some(0) {
            let item = self.add_node(array.items, syntax);
            elements = punctuation.format_elements(item, remaining_count).map(|items| format!("{items} {close}"));
        }
        for (index, &node) in array.prefix_items.iter().enumerate().rev() {
            let end = array.item_count.contains(index + 1).then(|| close.to_string());
            let continuation = elements.map(|elements| format!("{separator} {elements}"));
            let remainder = self.builder.add_choice(end.into_iter().chain(continuation));
            elements = Some(format!("{} {remainder}", self.add_node(node, syntax)));
        }
        self.builder.add_rule(&punctuation.format_list(elements, array.item_count.contains(0)))
    }

    fn add_object(&mut self, object: &ObjectShape, syntax: ValueSyntax) -> Rule {
        let punctuation = self.add_punctuation('{', '}', syntax);
        let colon = self.add_infix(':', syntax);
        let members = self.format_members(object, |compiler, key, value| {
            format!("{} {colon} {}", compiler.add_key(key, syntax), compiler.add_node(value, syntax))
        });
        add_object_rule(self.builder, object, members, punctuation, self.schema.is_strict)
    }

    /// Calls `format_member` for the key and the value of each member of `object`.
    pub fn format_members(
        &mut self,
        object: &ObjectShape,
        mut format_member: impl FnMut(&mut Self, Key, NodeId) -> String,
    ) -> Members {
        let properties = object.properties.iter().map(|item| format_member(self, Key::Name(&item.name), item.value));
        let properties = properties.collect();
        let others = object.additional_properties.iter();
        let others = others.map(|item| format_member(self, Key::Shape(&item.key), item.value));
        Members { properties, additional_properties: others.collect() }
    }

    fn add_key(&mut self, key: Key, syntax: ValueSyntax) -> Rule {
        if syntax != ValueSyntax::Unquoted {
            let terminals = syntax.list_quotings().iter().map(|&quoting| key.match_quoted(quoting));
            return self.builder.add_lexeme(&Terminal::unite(terminals));
        }
        let quoted_key = self.add_raw_string(key.match_quoted(Quoting::Raw));
        match key {
            Key::Name(name) if name.is_empty() || name.contains(':') => quoted_key,
            _ => {
                let bare_key = self.builder.add_lexeme(&key.match_bare());
                self.builder.add_choice([bare_key, quoted_key])
            }
        }
    }
}

/// The key of a declared property, or the keys of an additional one.
#[derive(Clone, Copy)]
pub enum Key<'a> {
    Name(&'a str),
    Shape(&'a StringShape),
}

impl Key<'_> {
    /// Returns the terminal for a syntax whose keys have no quotes.
    pub fn match_bare(self) -> Terminal {
        match self {
            Self::Name(name) => Terminal::from_literal(name),
            Self::Shape(_) => Terminal::intersect([self.match_quoted(Quoting::Raw), Terminal::from_regex(BARE_KEY)]),
        }
    }

    fn match_quoted(self, quoting: Quoting) -> Terminal {
        match self {
            Self::Name(name) => quoting.match_constant(name),
            Self::Shape(shape) => quoting.match_shape(shape),
        }
    }
}

pub fn is_container(shape: &Shape) -> bool {
    matches!(shape, Shape::Array(_) | Shape::Object(_))
}

/// Returns the terminals for `shape`, with a string in each of `quotings`. A container has none.
pub fn match_scalar(shape: &Shape, syntax: ValueSyntax, quotings: &[Quoting]) -> Vec<Terminal> {
    let match_keyword = |json: &str, python: &str| {
        let has_python_constants = matches!(syntax, ValueSyntax::Python | ValueSyntax::Unquoted);
        let spellings = [json].into_iter().chain(has_python_constants.then_some(python));
        spellings.map(Terminal::from_literal).collect()
    };
    match shape {
        Shape::Constant(Value::Null) => match_keyword("null", "None"),
        Shape::Constant(Value::Bool(true)) => match_keyword("true", "True"),
        Shape::Constant(Value::Bool(false)) => match_keyword("false", "False"),
        Shape::Constant(Value::Number(number)) => vec![match_number_constant(number)],
        Shape::Constant(Value::String(text)) => quotings.iter().map(|quoting| quoting.match_constant(text)).collect(),
        Shape::Number(number) => vec![match_number_shape(number)],
        Shape::String(string) => quotings.iter().map(|quoting| quoting.match_shape(string)).collect(),
        Shape::Constant(Value::Array(_) | Value::Object(_)) | Shape::Array(_) | Shape::Object(_) => Vec::new(),
    }
}
