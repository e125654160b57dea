//! The rules for a whole response: its reasoning, its content and its tool calls.
//!
//! The grammar must leave free text wherever [`ChatParser`](crate::ChatParser) does. So a delimiter that is text is a
//! lazy lexeme, and the special tokens of delimiters are not part of free content.

use std::collections::BTreeSet;

use llguidance::toktrie::TokTrie;
use lowbit_formats::{Error, Result};

use super::atoms::{ANY_CHARACTER, Atom, match_any_text, split_delimiter};
use super::calls::CallRules;
use super::values::build_json_rule;
use crate::format::{ResponseSpec, ResponseStart};
use crate::grammar::lark::{EMPTY, LarkBuilder, Rule, Terminal};
use crate::grammar::parser_factory::list_special_tokens;
use crate::grammar::schema::SchemaNormalizer;
use crate::tokenizer::Tokenizer;

pub struct ResponseRule {
    pub start: Rule,
    /// A first token that selects the responses without reasoning, if the content is constrained and reasoning is
    /// optional. It is an EOS token, which a model's output never advances the grammar with.
    pub answer_marker: Option<u32>,
}

/// Adds the rule for the responses that `spec` allows. `trie` has the vocabulary of `tokenizer`.
pub fn build_response_rule(
    builder: &mut LarkBuilder,
    spec: &ResponseSpec,
    tokenizer: &Tokenizer,
    trie: &TokTrie,
) -> Result<ResponseRule> {
    let mut normalizer = SchemaNormalizer::default();
    let mut json = None;
    if let Some(schema) = &spec.schema {
        json = Some(build_json_rule(builder, &normalizer.normalize(&schema.schema, schema.is_strict)?)?);
    }
    let mut calls = None;
    if let Some(tools) = &spec.tools {
        calls = Some(CallRules::new(builder, &mut normalizer, &spec.format.tool_calls, tools, tokenizer)?);
    }
    let content = match json {
        _ if spec.tools.as_ref().is_some_and(|tools| tools.is_required) => Content::Empty,
        Some(rule) => Content::Json(rule),
        None => Content::Text,
    };

    let split = |text: &str| split_delimiter(text.trim_start(), tokenizer);
    let reasoning = spec.format.reasoning.clone().unwrap_or_default();
    let commentary = spec.format.commentary.clone().unwrap_or_default();
    let mut compiler = ResponseCompiler {
        whitespace: builder.add_whitespace(),
        builder,
        spec,
        special_token_ids: &list_special_tokens(trie),
        content,
        calls: calls.as_ref(),
        reasoning_start: &split(&reasoning.start)?,
        reasoning_end: &split(&reasoning.end)?,
        commentary_start: &split(&commentary.start)?,
        commentary_end: &split(&commentary.end)?,
        content_start: &split(&spec.format.content.start)?,
        content_end: &split(&spec.format.content.end)?,
    };
    compiler.add_response(trie.eos_token())
}

/// What a response may have as its content.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Text,
    Json(Rule),
    /// Nothing, because a tool call is required.
    Empty,
}

struct ResponseCompiler<'a> {
    builder: &'a mut LarkBuilder,
    spec: &'a ResponseSpec,
    special_token_ids: &'a [u32],
    content: Content,
    calls: Option<&'a CallRules>,
    whitespace: Rule,
    reasoning_start: &'a [Atom],
    reasoning_end: &'a [Atom],
    commentary_start: &'a [Atom],
    commentary_end: &'a [Atom],
    content_start: &'a [Atom],
    content_end: &'a [Atom],
}

impl ResponseCompiler<'_> {
    fn add_response(&mut self, eos_token_id: u32) -> Result<ResponseRule> {
        let can_reason = !self.reasoning_end.is_empty();
        let mut answer_marker = None;
        let start = match self.spec.start {
            ResponseStart::InContent => self.add_delimited_content().ok_or_else(|| {
                Error::Input("a required tool call cannot continue a message in this model's format".into())
            })?,
            ResponseStart::InReasoning if can_reason => self.add_reasoning(),
            ResponseStart::BeforeReasoning if can_reason && !self.reasoning_start.is_empty() => {
                let reasoning = format!("{} {}", self.add_block_start(self.reasoning_start), self.add_reasoning());
                let answer = self.add_answer();
                let mut alternatives = vec![reasoning, answer.to_string()];
                if self.content != Content::Text {
                    answer_marker = Some(eos_token_id);
                    alternatives.push(format!("{} {answer}", self.builder.add_special_tokens(&[eos_token_id])));
                }
                self.builder.add_choice(alternatives)
            }
            // Only a delimiter could follow whitespace here, and whitespace without one would be part of the content.
            ResponseStart::BeforeReasoning
                if let Content::Json(json) = self.content
                    && self.calls.is_none()
                    && self.content_start.is_empty() =>
            {
                json
            }
            _ => self.add_answer(),
        };
        Ok(ResponseRule { start, answer_marker })
    }

    /// Adds the rule for everything after the reasoning's start delimiter.
    fn add_reasoning(&mut self) -> Rule {
        // The end delimiter's first special token commits the model to the rest of it. Any other token means nothing.
        let end_token_id = self.reasoning_end.iter().find_map(Atom::get_special_token);
        let token_ids = self.list_delimiter_tokens().into_iter().filter(|&id| Some(id) != end_token_id);
        let tokens = Vec::from_iter(token_ids.map(|id| self.builder.add_special_tokens(&[id])));
        let text = self.add_repeated_text(ANY_CHARACTER, tokens);

        let remainder = format!("{} {}", self.add_text_end(self.reasoning_end), self.add_answer());
        let quantifier = if self.content == Content::Text { "?" } else { "" };
        self.builder.add_rule(&format!("{text} ({remainder}){quantifier}"))
    }

    /// Adds the rule for everything after the reasoning.
    fn add_answer(&mut self) -> Rule {
        let answer = self.add_content_and_calls();
        // Commentary is returned as content, so it is only allowed where any text is.
        if self.commentary_start.is_empty() || self.content != Content::Text {
            return answer;
        }
        let start = self.add_block_start(self.commentary_start);
        let text = self.add_repeated_text(ANY_CHARACTER, []);
        let end = self.add_text_end(self.commentary_end);
        self.builder.add_rule(&format!("({start} {text} {end})* ({answer} | {start} {text})"))
    }

    fn add_content_and_calls(&mut self) -> Rule {
        let mut alternatives = Vec::new();
        if !self.content_start.is_empty()
            && let Some(content) = self.add_delimited_content()
        {
            alternatives.push(format!("{} {content}", self.add_block_start(self.content_start)));
        }

        match self.content {
            Content::Text if self.allows_undelimited_content() => {
                let indentation = self.add_repeated_text(r"\s", []);
                let first_text = self.builder.add_lexeme(&Terminal::from_regex(&format!(r"\s*\S{ANY_CHARACTER}*")));
                let text = self.add_repeated_text(ANY_CHARACTER, []);
                let calls = self.add_calls_after_text().map_or(EMPTY.into(), |calls| format!("{calls}?"));
                alternatives.push(format!("{indentation} ({first_text} {text})? {calls}"));
            }
            Content::Text => alternatives.push(self.whitespace.to_string()),
            Content::Json(json) if self.allows_undelimited_content() => {
                alternatives.push(format!("{} {json}", self.whitespace));
            }
            Content::Json(_) | Content::Empty => {}
        }

        if let Some(calls) = self.calls {
            if !self.may_start_with_text() {
                alternatives.push(self.add_calls_at_boundary(calls).to_string());
            } else if calls.triggers.is_empty() {
                let indentation = self.add_repeated_text(r"\s", []);
                alternatives.push(format!("{indentation} {}", calls.add_calls(self.builder, add_start_in_text)));
            }
        }
        self.builder.add_choice(alternatives)
    }

    /// Adds the rule for everything after the content's start delimiter, unless nothing may follow it.
    fn add_delimited_content(&mut self) -> Option<Rule> {
        let whitespace = self.whitespace;
        let calls = self.calls.map(|calls| self.add_calls_at_boundary(calls));
        let has_end = !self.content_end.is_empty();
        let mut alternatives = Vec::new();

        match self.content {
            Content::Text => {
                let mut endings = vec![EMPTY.to_string()];
                endings.extend(self.add_calls_after_text().map(|calls| calls.to_string()));
                if has_end {
                    let end = self.add_text_end(self.content_end);
                    endings.extend(calls.into_iter().chain([whitespace]).map(|next| format!("{end} {next}")));
                }
                let text = self.add_repeated_text(ANY_CHARACTER, []);
                alternatives.push(format!("{text} {}", self.builder.add_choice(endings)));
            }
            Content::Json(json) if has_end => {
                let end = self.builder.add_sequence(self.content_end);
                alternatives.push(format!("{whitespace} {json} ({whitespace} {end} {whitespace})?"));
            }
            Content::Json(json) => alternatives.push(format!("{whitespace} {json}")),
            // In content that has a schema, the parser does not look for the trigger.
            Content::Empty if !self.spec.format.tool_calls.triggers.is_empty() && self.spec.schema.is_none() => {
                alternatives.extend(calls.map(|calls| calls.to_string()));
            }
            Content::Empty => {}
        }

        if has_end && self.content != Content::Text {
            let end = self.builder.add_sequence(self.content_end);
            alternatives.extend(calls.map(|calls| format!("{whitespace} {end} {calls}")));
        }
        (!alternatives.is_empty()).then(|| self.builder.add_choice(alternatives))
    }

    /// Returns whether the content may omit its start delimiter. Without a trigger, that delimiter is all that tells
    /// content from a call.
    fn allows_undelimited_content(&self) -> bool {
        self.content_start.is_empty() || !self.spec.format.tool_calls.triggers.is_empty()
    }

    fn may_start_with_text(&self) -> bool {
        self.content == Content::Text && self.allows_undelimited_content()
    }

    /// Adds the rule for a block's start `delimiter` and the whitespace before it.
    fn add_block_start(&mut self, delimiter: &[Atom]) -> Rule {
        let expression = if self.may_start_with_text() {
            format!("{} {}", self.add_repeated_text(r"\s", []), add_start_in_text(self.builder, delimiter))
        } else {
            format!("{} {}", self.whitespace, add_start_beside_json(self.builder, delimiter))
        };
        self.builder.add_rule(&expression)
    }

    /// Adds the rule for calls at a position where no free text is allowed.
    fn add_calls_at_boundary(&mut self, calls: &CallRules) -> Rule {
        let calls = match self.content {
            Content::Json(_) => calls.add_calls(self.builder, add_start_beside_json),
            Content::Text | Content::Empty => calls.add_calls(self.builder, LarkBuilder::add_sequence),
        };
        self.builder.add_rule(&format!("{} {calls}", self.whitespace))
    }

    /// Adds the rule for calls whose trigger ends free text, if the format has a trigger.
    fn add_calls_after_text(&mut self) -> Option<Rule> {
        let calls = self.calls.filter(|calls| !calls.triggers.is_empty())?;
        let mut alternatives = Vec::new();
        for trigger in &calls.triggers {
            let remainder = calls.add_calls_after(self.builder, trigger, LarkBuilder::add_sequence);
            alternatives.push(format!("{} {remainder}", self.add_text_end(trigger)));
        }
        Some(self.builder.add_choice(alternatives))
    }

    /// Adds the rule for the last run of free text, up to and including `delimiter`.
    fn add_text_end(&mut self, delimiter: &[Atom]) -> Rule {
        self.builder.add_lazy_sequence(&[&[Atom::Terminal(match_any_text())], delimiter].concat())
    }

    /// Adds the rule for any number of `character`, `further_tokens` and special tokens that no delimiter has.
    fn add_repeated_text(&mut self, character: &str, further_tokens: impl IntoIterator<Item = Rule>) -> Rule {
        let mut elements = vec![self.builder.add_lexeme(&Terminal::from_regex(character).repeat(1, None))];
        elements.extend(further_tokens);
        let delimiter_token_ids = self.list_delimiter_tokens();
        let other_ids =
            Vec::from_iter(self.special_token_ids.iter().copied().filter(|id| !delimiter_token_ids.contains(id)));
        if !other_ids.is_empty() {
            elements.push(self.builder.add_special_tokens(&other_ids));
        }
        let element = self.builder.add_choice(elements);
        self.builder.add_rule(&format!("{element}*"))
    }

    /// Returns the special tokens of the delimiters that can be adjacent to free text.
    fn list_delimiter_tokens(&self) -> BTreeSet<u32> {
        let delimiters = [
            self.reasoning_start,
            self.reasoning_end,
            self.commentary_start,
            self.commentary_end,
            self.content_start,
            self.content_end,
        ];
        let block_tokens = delimiters.into_iter().flatten().filter_map(Atom::get_special_token);
        block_tokens.chain(self.calls.into_iter().flat_map(CallRules::list_opening_tokens)).collect()
    }
}

/// Adds the rule for `delimiter` at a position where free text may start too.
///
/// The model is committed at the end of `delimiter`, or as soon as a function's name in it is complete.
fn add_start_in_text(builder: &mut LarkBuilder, delimiter: &[Atom]) -> Rule {
    let mut atoms = [&[Atom::from_regex(r"\s*")], delimiter].concat();
    let is_text = atoms.iter().all(|atom| atom.get_special_token().is_none());
    let name_index = atoms.iter().position(|atom| matches!(atom, Atom::Name(_))).filter(|_| is_text);
    let remainder = atoms.split_off(name_index.map_or(atoms.len(), |index| atoms.len().min(index + 2)));
    let expression = format!("{} {}", builder.add_lazy_sequence(&atoms), builder.add_sequence(&remainder));
    builder.add_rule(&expression)
}

/// Adds the rule for `delimiter` at a position where JSON may start too.
///
/// One lexeme for Llama's `{"name": "` would eliminate the `{` of the content. So a delimiter that begins like JSON is
/// split where JSON's lexemes end, and only its last part commits the model.
fn add_start_beside_json(builder: &mut LarkBuilder, delimiter: &[Atom]) -> Rule {
    if !matches!(delimiter.first(), Some(Atom::Character('{' | '['))) {
        return builder.add_sequence(delimiter);
    }

    let mut rules = Vec::new();
    let mut start = 0;
    for (index, atom) in delimiter.iter().enumerate().skip(1) {
        let is_punctuation = |atom: &Atom| matches!(atom, Atom::Character('{' | '[' | ',' | ':'));
        let is_boundary = match &delimiter[start..index] {
            [Atom::Character('"'), .., Atom::Character('"')] => true,
            [Atom::Character('"'), ..] => false,
            [first, ..] if is_punctuation(first) => !atom.is_whitespace(),
            _ => is_punctuation(atom),
        };
        if is_boundary {
            rules.push(builder.add_sequence(&delimiter[start..index]).to_string());
            start = index;
        }
    }
    rules.push(builder.add_lazy_sequence(&delimiter[start..]).to_string());
    builder.add_rule(&rules.join(" "))
}
