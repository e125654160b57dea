//! Writes a grammar in llguidance's dialect of Lark, and limits its size.
//!
//! llguidance's lexer is greedy and never backtracks. It runs every lexeme that the parser allows at a position, until
//! none can take the next byte, and then emits those that match everything it has read. So a lexeme that continues past
//! the end of another one eliminates it. A lazy lexeme is emitted as soon as it matches, and eliminates all the others.

use std::collections::HashMap;
use std::fmt;

use llguidance::regex_to_lark;
use lowbit_formats::{Error, Result};
use serde_json::Value;

const MAX_SOURCE_BYTES: usize = 2 << 20;
/// llguidance numbers a grammar's symbols with 16 bits, and adds some of its own for each repetition.
const MAX_RULE_COUNT: usize = 24_000;

/// The rule expression that matches the empty text.
pub const EMPTY: &str = "\"\"";

/// A regular expression, extended with intersection and complement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terminal(String);

impl Terminal {
    pub fn from_literal(text: &str) -> Self {
        // Lark's strings are JSON's, except that DEL must be escaped too.
        Self(Value::from(text).to_string().replace('\x7f', r"\u007f"))
    }

    pub fn from_regex(regex: &str) -> Self {
        Self(format!("/{}/", regex_to_lark(regex, "")))
    }

    /// Matches the decimal numbers that satisfy `schema`, which has only a `type` and numeric keywords.
    pub fn from_number_schema(schema: &Value) -> Self {
        Self(format!("%regex {schema}"))
    }

    pub fn concatenate(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::join(parts, " ")
    }

    pub fn unite(alternatives: impl IntoIterator<Item = Self>) -> Self {
        Self::join(alternatives, " | ")
    }

    pub fn intersect(conditions: impl IntoIterator<Item = Self>) -> Self {
        Self::join(conditions, " & ")
    }

    /// Matches all other byte sequences, including invalid UTF-8.
    pub fn complement(self) -> Self {
        Self(format!("(~{})", self.0))
    }

    pub fn repeat(self, min_count: usize, max_count: Option<usize>) -> Self {
        Self(format!("({})", format_repetition(&self.0, min_count, max_count)))
    }

    fn join(operands: impl IntoIterator<Item = Self>, operator: &str) -> Self {
        Self(format!("({})", Vec::from_iter(operands.into_iter().map(|operand| operand.0)).join(operator)))
    }
}

/// The name of a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule(usize);

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "r{}", self.0)
    }
}

/// Collects the rules of a grammar. Equal definitions share one rule.
#[derive(Default)]
pub struct LarkBuilder {
    source: String,
    rule_count: usize,
    rules_by_definition: HashMap<String, Rule>,
}

impl LarkBuilder {
    /// Reserves a name, so that recursive rules can refer to it before it is defined.
    pub fn declare_rule(&mut self) -> Rule {
        self.rule_count += 1;
        Rule(self.rule_count)
    }

    pub fn define_rule(&mut self, rule: Rule, expression: &str) {
        self.source += &format!("{rule}: {expression}\n");
    }

    /// Defines a rule with a 64-bit parameter, which the `%if` conditions of `expression` test.
    pub fn define_parametric_rule(&mut self, rule: Rule, expression: &str) {
        self.source += &format!("{rule}::_ : {expression}\n");
    }

    pub fn add_rule(&mut self, expression: &str) -> Rule {
        self.add_definition(format!(": {expression}"))
    }

    /// Adds a rule that matches any of `alternatives`, which must not be empty.
    pub fn add_choice(&mut self, alternatives: impl IntoIterator<Item = impl ToString>) -> Rule {
        self.add_rule(&Vec::from_iter(alternatives.into_iter().map(|item| item.to_string())).join(" | "))
    }

    pub fn add_lexeme(&mut self, terminal: &Terminal) -> Rule {
        // Only a name in uppercase makes an expression one lexeme.
        let definition = format!("lexeme {}", terminal.0);
        if let Some(&rule) = self.rules_by_definition.get(&definition) {
            return rule;
        }
        let rule = self.declare_rule();
        self.source += &format!("{rule}: T{index}\nT{index}: {}\n", terminal.0, index = rule.0);
        self.rules_by_definition.insert(definition, rule);
        rule
    }

    pub fn add_lazy_lexeme(&mut self, terminal: &Terminal) -> Rule {
        self.add_definition(format!("[lazy]: {}", terminal.0))
    }

    /// Adds a rule that matches one of the special tokens `ids`, which are in ascending order.
    ///
    /// Two such rules that apply at the same position must have equal or disjoint tokens.
    pub fn add_special_tokens(&mut self, ids: &[u32]) -> Rule {
        let runs = ids.chunk_by(|id, next_id| id + 1 == *next_id);
        let ranges = Vec::from_iter(runs.map(|run| format!("{}-{}", run[0], run[run.len() - 1])));
        self.add_rule(&format!("<[{}]>", ranges.join(",")))
    }

    pub fn validate_size(&self) -> Result<()> {
        if self.source.len() > MAX_SOURCE_BYTES || self.rule_count > MAX_RULE_COUNT {
            return Err(Error::Input(format!(
                "the schemas are too large: the limit of their grammar is {MAX_SOURCE_BYTES} bytes and \
                 {MAX_RULE_COUNT} rules"
            )));
        }
        Ok(())
    }

    /// Returns the source of the grammar that starts with `start`.
    pub fn finish(self, start: Rule) -> Result<String> {
        self.validate_size()?;
        Ok(format!("start: {start}\n{}", self.source))
    }

    /// Returns the rule whose name is followed by `definition`.
    fn add_definition(&mut self, definition: String) -> Rule {
        if let Some(&rule) = self.rules_by_definition.get(&definition) {
            return rule;
        }
        let rule = self.declare_rule();
        self.source += &format!("{rule}{definition}\n");
        self.rules_by_definition.insert(definition, rule);
        rule
    }
}

/// Returns the expression that repeats `operand`, which is a name, a literal or a group.
pub fn format_repetition(operand: &str, min_count: usize, max_count: Option<usize>) -> String {
    match max_count {
        None => format!("{operand}{{{min_count},}}"),
        Some(0) => EMPTY.into(),
        Some(max_count) => format!("{operand}{{{min_count},{max_count}}}"),
    }
}
