//! Sequences of text and special tokens. The text between two special tokens is one lexeme.

use lowbit_formats::Result;

use crate::format::{PatternPart, Segment, split_special_tokens};
use crate::grammar::lark::{EMPTY, LarkBuilder, Rule, Terminal};
use crate::tokenizer::Tokenizer;

/// Optional whitespace. It is bounded, because a model whose other choices are masked can generate it indefinitely.
pub const WHITESPACE: &str = r"(?:[ \t]{0,4}| ?(?:\r?\n){1,3}[ \t]{0,64})";
pub const ANY_CHARACTER: &str = "(?s:.)";
const CALL_ID: &str = "[A-Za-z0-9_-]{1,64}";
const CALL_INDEX: &str = "[0-9]{1,4}";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Atom {
    Character(char),
    Special(u32),
    /// The name of a function.
    Name(String),
    Terminal(Terminal),
}

impl Atom {
    pub fn from_regex(regex: &str) -> Self {
        Self::Terminal(Terminal::from_regex(regex))
    }

    pub fn get_special_token(&self) -> Option<u32> {
        if let Self::Special(id) = self { Some(*id) } else { None }
    }

    pub fn get_character(&self) -> Option<char> {
        if let Self::Character(character) = self { Some(*character) } else { None }
    }

    pub fn is_whitespace(&self) -> bool {
        self.get_character().is_some_and(char::is_whitespace)
    }
}

/// Converts the delimiter `text` to characters and special tokens.
pub fn split_delimiter(text: &str, tokenizer: &Tokenizer) -> Result<Vec<Atom>> {
    let mut atoms = Vec::new();
    for segment in split_special_tokens(text, tokenizer)? {
        match segment {
            Segment::Text(text) => atoms.extend(text.chars().map(Atom::Character)),
            Segment::Special(id) => atoms.push(Atom::Special(id)),
        }
    }
    Ok(atoms)
}

/// Converts `pattern` without its outer whitespace, which the parser does not match. Its names are empty.
pub fn split_pattern(pattern: &[PatternPart], tokenizer: &Tokenizer) -> Result<Vec<Atom>> {
    let mut atoms = Vec::new();
    for part in pattern {
        match part {
            PatternPart::Literal(text) => atoms.extend(split_delimiter(text, tokenizer)?),
            PatternPart::Name => atoms.push(Atom::Name(String::new())),
            PatternPart::Id => atoms.push(Atom::from_regex(CALL_ID)),
            PatternPart::Index => atoms.push(Atom::from_regex(CALL_INDEX)),
        }
    }
    while atoms.pop_if(|atom| atom.is_whitespace()).is_some() {}
    Ok(atoms.into_iter().skip_while(Atom::is_whitespace).collect())
}

/// Returns `atoms` with every name set to `name`.
pub fn substitute_name(atoms: &[Atom], name: &str) -> Vec<Atom> {
    let substitute = |atom: &Atom| if let Atom::Name(_) = atom { Atom::Name(name.into()) } else { atom.clone() };
    atoms.iter().map(substitute).collect()
}

/// Returns the terminal for `atoms`, or `None` if one of them is a special token.
pub fn join_text(atoms: &[Atom]) -> Option<Terminal> {
    let convert_run = |run: &[Atom]| match &run[0] {
        Atom::Character(_) => {
            Some(Terminal::from_literal(&String::from_iter(run.iter().filter_map(Atom::get_character))))
        }
        Atom::Special(_) => None,
        Atom::Name(name) => Some(Terminal::from_literal(name)),
        Atom::Terminal(terminal) => Some(terminal.clone()),
    };
    let runs = atoms.chunk_by(|atom, next| atom.get_character().and(next.get_character()).is_some());
    runs.map(convert_run).collect::<Option<Vec<_>>>().map(Terminal::concatenate)
}

/// Returns the terminal for any text, including the empty text.
pub fn match_any_text() -> Terminal {
    Terminal::from_regex(&format!("{ANY_CHARACTER}*"))
}

impl LarkBuilder {
    pub fn add_whitespace(&mut self) -> Rule {
        self.add_lexeme(&Terminal::from_regex(WHITESPACE))
    }

    pub fn add_sequence(&mut self, atoms: &[Atom]) -> Rule {
        let runs = atoms.chunk_by(|atom, next| atom.get_special_token().or(next.get_special_token()).is_none());
        let rules = Vec::from_iter(runs.map(|run| match join_text(run) {
            Some(terminal) => self.add_lexeme(&terminal),
            None => self.add_special_tokens(run[0].get_special_token().as_slice()),
        }));
        match rules[..] {
            [] => self.add_rule(EMPTY),
            [rule] => rule,
            _ => self.add_rule(&Vec::from_iter(rules.iter().map(Rule::to_string)).join(" ")),
        }
    }

    /// Adds `atoms` so that, if they are all text, their match eliminates every other alternative.
    pub fn add_lazy_sequence(&mut self, atoms: &[Atom]) -> Rule {
        match join_text(atoms) {
            Some(terminal) => self.add_lazy_lexeme(&terminal),
            None => self.add_sequence(atoms),
        }
    }

    /// Adds a rule for `text` followed by `delimiter`, which does not occur earlier.
    pub fn add_terminated_text(&mut self, text: Terminal, delimiter: &[Atom]) -> Rule {
        let Some(end) = join_text(delimiter) else {
            return self.add_sequence(&[&[Atom::Terminal(text)], delimiter].concat());
        };
        let further_text = Terminal::from_regex(ANY_CHARACTER).repeat(1, None);
        let early_end = Terminal::concatenate([match_any_text(), end.clone(), further_text]);
        self.add_lexeme(&Terminal::intersect([Terminal::concatenate([text, end]), early_end.complement()]))
    }
}
