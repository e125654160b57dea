//! Transcodes an object or an array to JSON as it streams in, from JSON, Python or Gemma's unquoted syntax.

use serde_json::Value;

use super::input::{Input, Step, Symbol};

/// The maximum length of a keyword argument's name, when looking past a quote.
const MAX_KEYWORD_LENGTH: usize = 128;

#[derive(Clone, Default)]
pub struct LiteralTranscoder {
    /// The delimiter of raw strings. If it is empty, strings have JSON's or Python's quotes and escapes.
    raw_quote: Vec<Symbol>,
    /// Whether the input is keyword arguments, which are an object without braces that ends before a `)`.
    is_keyword_list: bool,
    /// The opening bracket of each object and array that is open.
    open_brackets: Vec<char>,
    /// Whether a key without quotes is being read, which may contain brackets, quotes and commas.
    is_in_bare_key: bool,
    /// Whether an unquoted value was not a constant or a number, and so became a string.
    has_bare_string: bool,
    open_string: Option<StringKind>,
    /// The unquoted key or scalar that is being read.
    word: String,
}

#[derive(Clone, Copy)]
enum StringKind {
    Raw,
    Quoted(char),
}

impl LiteralTranscoder {
    pub fn with_raw_quote(raw_quote: &[Symbol]) -> Self {
        Self { raw_quote: raw_quote.into(), ..Self::default() }
    }

    /// Starts to read keyword arguments, and opens their object in `json`.
    pub fn start_keyword_list(json: &mut String) -> Self {
        json.push('{');
        Self { is_keyword_list: true, open_brackets: vec!['{'], is_in_bare_key: true, ..Self::default() }
    }

    /// Consumes some input and appends to `json`. Returns whether the outermost object or array is complete.
    pub fn step(&mut self, input: &mut Input, json: &mut String) -> Step<bool> {
        match self.open_string {
            None => return self.read_structure(input, json),
            Some(StringKind::Raw) if input.take_delimiter(&self.raw_quote)? => self.set_string(None, json),
            Some(StringKind::Quoted(quote)) if self.is_closing_quote(input, quote)? => {
                input.advance(1);
                self.set_string(None, json);
            }
            Some(StringKind::Quoted(_)) if input.peek_character_at(0)? == Some('\\') => read_escape(input, json)?,
            Some(_) => append_escaped(input.take_character()?, json),
        }
        Ok(false)
    }

    fn read_structure(&mut self, input: &mut Input, json: &mut String) -> Step<bool> {
        if input.take_delimiter(&self.raw_quote)? {
            self.set_string(Some(StringKind::Raw), json);
            return Ok(false);
        }
        let is_inside_key = self.is_in_bare_key && !self.word.trim().is_empty();
        if self.is_in_keyword_list() && !is_inside_key && input.peek_character_at(0)? == Some(')') {
            self.flush_scalar(json);
            json.push('}');
            return Ok(true);
        }

        let Some(character) = input.take_character()? else { return Ok(false) };
        let has_python_syntax = self.raw_quote.is_empty();
        match character {
            _ if character == if self.is_in_keyword_list() { '=' } else { ':' } => {
                json.extend(self.take_word().map(|key| Value::from(key).to_string()));
                json.push_str(": ");
                self.is_in_bare_key = false;
            }
            _ if is_inside_key => self.word.push(character),
            '"' | '\'' if has_python_syntax => self.set_string(Some(StringKind::Quoted(character)), json),
            '{' | '[' => {
                self.open_brackets.push(character);
                json.push(character);
                self.start_element();
            }
            '}' | ']' => {
                self.flush_scalar(json);
                self.open_brackets.pop();
                json.push(character);
                self.is_in_bare_key = false;
                return Ok(self.open_brackets.is_empty());
            }
            ',' => {
                self.flush_scalar(json);
                json.push_str(", ");
                self.start_element();
            }
            _ => self.word.push(character),
        }
        Ok(false)
    }

    fn start_element(&mut self) {
        let is_in_unquoted_object = !self.raw_quote.is_empty() && self.open_brackets.last() == Some(&'{');
        self.is_in_bare_key = is_in_unquoted_object || self.is_in_keyword_list();
    }

    fn is_in_keyword_list(&self) -> bool {
        self.is_keyword_list && self.open_brackets.len() == 1
    }

    /// Returns whether the next symbol closes a string that `quote` opened.
    ///
    /// LFM's templates do not escape the quotes inside a keyword argument, so there a quote only closes the string if
    /// another argument or the end of the call follows it.
    fn is_closing_quote(&self, input: &Input, quote: char) -> Step<bool> {
        let is_quote = input.peek_character_at(0)? == Some(quote);
        if !is_quote || !self.is_in_keyword_list() {
            return Ok(is_quote);
        }
        let gap = input.peek_while(1, MAX_KEYWORD_LENGTH, |character| !"\"'=)".contains(character))?;
        Ok(match input.peek_character_at(1 + gap.chars().count())? {
            Some('=') => gap.trim_start().starts_with(','),
            Some(')') | None => gap.trim().is_empty(),
            Some(_) => false,
        })
    }

    /// Opens or closes a string.
    fn set_string(&mut self, kind: Option<StringKind>, json: &mut String) {
        self.open_string = kind;
        json.push('"');
    }

    fn take_word(&mut self) -> Option<String> {
        Some(std::mem::take(&mut self.word).trim().to_owned()).filter(|word| !word.is_empty())
    }

    fn flush_scalar(&mut self, json: &mut String) {
        if let Some(word) = self.take_word() {
            let scalar = convert_python_constant(&word);
            let is_json = serde_json::from_str::<serde::de::IgnoredAny>(scalar).is_ok();
            self.has_bare_string |= !is_json;
            *json += &if is_json { scalar.into() } else { Value::from(scalar).to_string() };
        }
    }
}

/// Returns `text` as JSON, if all of it is one object or array in JSON's or Python's syntax.
pub fn convert_container(text: &str) -> Option<String> {
    let mut input = Input::default();
    input.extend(text.chars().map(Symbol::Character));
    input.is_closed = true;

    let mut transcoder = LiteralTranscoder::default();
    let mut json = String::new();
    while !transcoder.step(&mut input, &mut json).ok()? {}
    (text.starts_with(['{', '[']) && !transcoder.has_bare_string && input.peek_at(0).ok()?.is_none()).then_some(json)
}

/// Returns the JSON spelling of `word` if it is one of Python's constants, and otherwise `word`.
pub fn convert_python_constant(word: &str) -> &str {
    match word {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        _ => word,
    }
}

/// Appends `characters` to a JSON string that is open in `json`.
pub fn append_escaped(characters: impl IntoIterator<Item = char>, json: &mut String) {
    let quoted = Value::from(String::from_iter(characters)).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

/// Transcodes the escape sequence of JSON or Python that is next. Any other backslash stands for itself.
fn read_escape(input: &mut Input, json: &mut String) -> Step {
    let code = input.peek_character_at(1)?;
    let digit_count = match code {
        Some('x') => 2,
        Some('u') => 4,
        Some('U') => 8,
        _ => 0,
    };
    let digits = input.peek_while(2, digit_count, |digit| digit.is_ascii_hexdigit())?;

    match code.filter(|_| digits.len() == digit_count) {
        Some(code @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u')) => *json += &format!("\\{code}{digits}"),
        Some('\'') => json.push('\''),
        Some('x' | 'U') => append_escaped(u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32), json),
        _ => {
            append_escaped(input.take_character()?, json);
            return Ok(());
        }
    }
    input.advance(2 + digit_count);
    Ok(())
}
