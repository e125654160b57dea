//! Compiles a schema's regular expressions, and decides whether a combination of them matches anything.

use std::collections::HashMap;
use std::rc::Rc;

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use lowbit_formats::Result;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Capture, Dot, Hir, HirKind, Look, Repetition};

use super::StringShape;
use super::graph::GraphBuilder;

const MAX_NESTING_DEPTH: u32 = 64;
/// The limit on derivre's work for one expression, in its unit of fuel, which is about one compilation step.
const MAX_FUEL: u64 = 200_000;

/// Patterns by their source. An unsupported pattern has `None`.
pub type PatternCache = HashMap<String, Option<CompiledPattern>>;

pub struct CompiledPattern {
    hir: Rc<Hir>,
    regex: Regex,
}

impl GraphBuilder<'_> {
    /// Returns an expression for the whole strings in which the ECMAScript regex `source` finds a match. It has no
    /// assertions. `None` means that `source` is not supported, as with a lookaround or a backreference.
    pub fn compile_pattern(&mut self, source: &str) -> Result<Option<Rc<Hir>>> {
        if !self.patterns.contains_key(source) {
            self.reader.count_steps(source.len())?;
            let mut pattern = None;
            if let Some(hir) = parse_pattern(source) {
                let regex = self.build_regex(&convert_to_ast(&hir))?;
                pattern = regex.map(|regex| CompiledPattern { hir: Rc::new(hir), regex });
            }
            self.patterns.insert(source.into(), pattern);
        }
        Ok(self.patterns[source].as_ref().map(|pattern| pattern.hir.clone()))
    }

    /// Returns whether `text` matches `source`, which [`compile_pattern`](Self::compile_pattern) has accepted.
    pub fn matches_pattern(&mut self, source: &str, text: &str) -> Result<bool> {
        let Some(Some(CompiledPattern { regex, .. })) = self.patterns.get_mut(source) else { return Ok(false) };
        let mut state = regex.initial_state();
        for byte in text.bytes() {
            let previous_cost = regex.cost();
            state = regex.transition(state, byte);
            self.reader.count_steps(1 + (regex.cost() - previous_cost) as usize)?;
        }
        Ok(regex.is_accepting(state))
    }

    /// Returns whether any string has `shape`, or `None` if that takes too much work to decide.
    pub fn check_string_shape(&mut self, shape: &StringShape) -> Result<Option<bool>> {
        let any_character = Box::new(convert_to_ast(&Hir::dot(Dot::AnyChar)));
        let max_length = shape.length.max.map_or(u32::MAX, |length| length as u32);
        let mut conditions = vec![RegexAst::Repeat(any_character, shape.length.min as u32, max_length)];
        conditions.extend(shape.patterns.iter().map(|hir| convert_to_ast(hir)));
        conditions.extend(shape.excluded_patterns.iter().map(|hir| RegexAst::Not(Box::new(convert_to_ast(hir)))));
        Ok(self.build_regex(&RegexAst::And(conditions))?.map(|mut regex| !regex.always_empty()))
    }

    /// Returns the automaton of `ast`, or `None` if it exceeds derivre's limits.
    fn build_regex(&mut self, ast: &RegexAst) -> Result<Option<Regex>> {
        let mut builder = RegexBuilder::new();
        let regex = builder.mk(ast).and_then(|expression| builder.into_regex_limited(expression, MAX_FUEL)).ok();
        self.reader.count_steps(regex.as_ref().map_or(MAX_FUEL, Regex::cost) as usize)?;
        Ok(regex)
    }
}

fn convert_to_ast(hir: &Hir) -> RegexAst {
    RegexAst::Regex(format_regex(hir))
}

/// Returns the source of `hir`. Its `Display` would write `(?:a+)?` as `a+?`, which is a lazy `a+`.
pub fn format_regex(hir: &Hir) -> String {
    group_repeated_expressions(hir).to_string()
}

fn group_repeated_expressions(hir: &Hir) -> Hir {
    match hir.kind() {
        HirKind::Repetition(repetition) => {
            let sub = Box::new(group_repeated_expressions(&repetition.sub));
            Hir::repetition(repetition.with(Hir::capture(Capture { index: 1, name: None, sub })))
        }
        HirKind::Capture(capture) => group_repeated_expressions(&capture.sub),
        HirKind::Concat(parts) => Hir::concat(parts.iter().map(group_repeated_expressions).collect()),
        HirKind::Alternation(parts) => Hir::alternation(parts.iter().map(group_repeated_expressions).collect()),
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) | HirKind::Look(_) => hir.clone(),
    }
}

fn parse_pattern(source: &str) -> Option<Hir> {
    // In ECMAScript, `\d` and `\w` match only ASCII.
    let mut parser = ParserBuilder::new().nest_limit(MAX_NESTING_DEPTH).build();
    let hir = parser.parse(&regex_to_lark(source, "dw")).ok()?;
    let hir = remove_anchor(remove_anchor(hir, Look::Start), Look::End);
    hir.properties().look_set().is_empty().then_some(hir)
}

/// Rewrites one end of `hir` from a search to a whole match. `anchor` is `^` or `$`, and selects that end. Each
/// alternative either loses its anchor or gains a wildcard there.
fn remove_anchor(hir: Hir, anchor: Look) -> Hir {
    if !hir.properties().look_set().contains(anchor) {
        let sub = Box::new(Hir::dot(Dot::AnyChar));
        let wildcard = Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub });
        return Hir::concat(if anchor == Look::Start { vec![wildcard, hir] } else { vec![hir, wildcard] });
    }
    match hir.kind().clone() {
        HirKind::Look(_) => Hir::empty(),
        HirKind::Capture(capture) => remove_anchor(*capture.sub, anchor),
        HirKind::Alternation(alternatives) => {
            Hir::alternation(alternatives.into_iter().map(|item| remove_anchor(item, anchor)).collect())
        }
        HirKind::Concat(mut parts) => {
            let index = if anchor == Look::Start { 0 } else { parts.len() - 1 };
            parts[index] = remove_anchor(parts[index].clone(), anchor);
            Hir::concat(parts)
        }
        _ => hir,
    }
}
