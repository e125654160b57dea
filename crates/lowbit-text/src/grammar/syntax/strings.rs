//! The terminals of strings, with JSON's or Python's quotes and escapes, or without any.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Dot, Hir, HirKind, Repetition};
use serde_json::Value;

use crate::grammar::lark::Terminal;
use crate::grammar::schema::{StringShape, format_regex};

/// The `\u` escape of a Unicode scalar value, or two for a surrogate pair.
const UNICODE_ESCAPE: &str = concat!(
    r"\\u(?:[0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}",
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})",
);

/// How the characters of a string are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quoting {
    Raw,
    Json,
    /// Python's syntax with this quote.
    Python(char),
}

impl Quoting {
    /// Returns the terminal for the string `text`.
    pub fn match_constant(self, text: &str) -> Terminal {
        self.add_quotes(Terminal::from_literal(&self.escape_text(text)))
    }

    /// Returns the terminal for the strings of `shape`.
    ///
    /// With patterns, each character has only its shortest spelling. An excluded string then has no other spelling.
    pub fn match_shape(self, shape: &StringShape) -> Terminal {
        let convert = |hir: &Hir| Terminal::from_regex(&format_regex(&self.escape_expression(hir)));
        let character = match self {
            Self::Json if !shape.has_patterns() => {
                Terminal::from_regex(&format!(r#"[^"\\\x00-\x1F]|\\["\\/bfnrt]|{UNICODE_ESCAPE}"#))
            }
            Self::Python(quote) if !shape.has_patterns() => {
                Terminal::from_regex(&format!(r#"[^{quote}\\]|\\["'\\/bfnrt]|{UNICODE_ESCAPE}"#))
            }
            _ => convert(&Hir::dot(Dot::AnyChar)),
        };

        let mut conditions = vec![character.repeat(shape.length.min, shape.length.max)];
        conditions.extend(shape.patterns.iter().map(|hir| convert(hir)));
        conditions.extend(shape.excluded_patterns.iter().map(|hir| convert(hir).complement()));
        self.add_quotes(Terminal::intersect(conditions))
    }

    fn get_quote(self) -> Option<char> {
        match self {
            Self::Raw => None,
            Self::Json => Some('"'),
            Self::Python(quote) => Some(quote),
        }
    }

    fn add_quotes(self, contents: Terminal) -> Terminal {
        let Some(quote) = self.get_quote() else { return contents };
        let quote = Terminal::from_literal(&quote.to_string());
        Terminal::concatenate([quote.clone(), contents, quote])
    }

    fn list_escaped_characters(self) -> impl Iterator<Item = char> {
        self.get_quote().into_iter().flat_map(|quote| ('\0'..' ').chain([quote, '\\']))
    }

    fn escape_text(self, text: &str) -> String {
        let Some(quote) = self.get_quote() else { return text.into() };
        let escape_character = |character: char| match character {
            _ if character == quote => format!(r"\{quote}"),
            '\\' | ..' ' => Value::from(character.to_string()).to_string().trim_matches('"').into(),
            _ => character.to_string(),
        };
        text.chars().map(escape_character).collect()
    }

    /// Returns an expression for the escaped form of each string that `hir` matches.
    fn escape_expression(self, hir: &Hir) -> Hir {
        let escape_all = |parts: &[Hir]| parts.iter().map(|part| self.escape_expression(part)).collect();
        match hir.kind() {
            HirKind::Literal(text) => Hir::literal(self.escape_text(&String::from_utf8_lossy(&text.0)).into_bytes()),
            HirKind::Class(Class::Unicode(class)) => self.escape_class(class.clone()),
            HirKind::Class(Class::Bytes(class)) => {
                class.to_unicode_class().map_or(Hir::fail(), |class| self.escape_class(class))
            }
            HirKind::Repetition(Repetition { min, max, sub, .. }) => {
                let sub = Box::new(self.escape_expression(sub));
                Hir::repetition(Repetition { min: *min, max: *max, greedy: true, sub })
            }
            HirKind::Capture(capture) => self.escape_expression(&capture.sub),
            HirKind::Concat(parts) => Hir::concat(escape_all(parts)),
            HirKind::Alternation(alternatives) => Hir::alternation(escape_all(alternatives)),
            HirKind::Empty | HirKind::Look(_) => hir.clone(),
        }
    }

    fn escape_class(self, mut class: ClassUnicode) -> Hir {
        let to_range = |character| ClassUnicodeRange::new(character, character);
        let mut escaped_class = ClassUnicode::new(self.list_escaped_characters().map(to_range));
        escaped_class.intersect(&class);
        class.difference(&escaped_class);

        let characters = escaped_class.iter().flat_map(|range| range.start()..=range.end());
        let escapes = characters.map(|character| Hir::literal(self.escape_text(&character.to_string()).into_bytes()));
        Hir::alternation(escapes.chain([Hir::class(Class::Unicode(class))]).collect())
    }
}

/// Returns the terminal for a keyword argument's string as LFM's templates write it, with nothing escaped.
///
/// `quote` stands for itself unless a comma or a parenthesis follows it, after any whitespace.
pub fn match_unescaped_string(quote: char) -> Terminal {
    let escape = format!(r"\\[^u]|{UNICODE_ESCAPE}");
    let inner_quotes = format!(r"{quote}[{quote}\s]*(?:[^{quote}\\,)\s]|{escape})");
    let end = format!(r"{quote}(?:[{quote}\s]*{quote})?\s{{0,4}}");
    Terminal::from_regex(&format!(r"{quote}(?:[^{quote}\\]|{escape}|{inner_quotes})*{end}"))
}
