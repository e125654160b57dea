//! Transcodes arguments whose keys and values are between tags to a JSON object, as they stream in.

use lowbit_formats::Result;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::input::{Input, Step, Symbol, compile_delimiter};
use super::literal::{LiteralTranscoder, append_escaped, convert_container, convert_python_constant};
use crate::format::{JsonType, TaggedArguments};
use crate::tokenizer::Tokenizer;
use crate::tools::find_argument_types;

/// A longer value is not a number, a boolean or null, so it can be streamed as a string.
const MAX_SCALAR_BYTES: usize = 40;

/// The compiled form of [`TaggedArguments`].
pub struct Tags {
    first_key_start: Vec<Symbol>,
    /// The separator, followed by the start of a key.
    next_key_start: Vec<Symbol>,
    value_starts: Vec<(JsonType, Vec<Symbol>)>,
    value_end: Vec<Symbol>,
    /// Empty if the format has no CDATA sections.
    cdata_start: Vec<Symbol>,
    /// The end of a CDATA section, followed by the end of the value.
    cdata_end: Vec<Symbol>,
}

impl Tags {
    pub fn compile(tags: &TaggedArguments, tokenizer: &Tokenizer) -> Result<Self> {
        let compile = |text: &str| compile_delimiter(text, tokenizer);
        let value_starts = tags.value_starts.iter().map(|(json_type, start)| Ok((*json_type, compile(start)?)));
        Ok(Self {
            first_key_start: compile(tags.key_start.trim_start())?,
            next_key_start: compile(format!("{}{}", tags.separator, tags.key_start).trim_start())?,
            value_starts: value_starts.collect::<Result<_>>()?,
            value_end: compile(&tags.value_end)?,
            cdata_start: compile(if tags.has_cdata { "<![CDATA[" } else { "" })?,
            cdata_end: compile(&format!("]]>{}", tags.value_end))?,
        })
    }
}

#[derive(Clone, Default)]
pub struct TaggedTranscoder {
    state: State,
    has_arguments: bool,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    BeforeKey,
    Key(String),
    /// A value that may have any of `types`. Its text is buffered until the type is known.
    Undecided {
        text: String,
        types: Vec<JsonType>,
    },
    String {
        is_cdata: bool,
    },
    Container(LiteralTranscoder),
    AfterContainer,
}

impl TaggedTranscoder {
    /// Starts to read the arguments, and opens their object in `json`.
    pub fn start(json: &mut String) -> Self {
        json.push('{');
        Self::default()
    }

    /// Consumes some input and appends to `json`. Returns whether the object is complete.
    ///
    /// `parameters` is the function's schema, which tells the string `42` from the number where the tags do not.
    pub fn step(&mut self, tags: &Tags, parameters: &Value, input: &mut Input, json: &mut String) -> Step<bool> {
        match &mut self.state {
            State::BeforeKey => return self.read_key_start(tags, input, json),
            State::Key(key) => match take_value_start(tags, input)? {
                Some(tag_types) => {
                    *json += &format!("{}: ", Value::from(key.as_str()));
                    let mut types = find_argument_types(parameters, key);
                    types.retain(|json_type| tag_types.contains(json_type));
                    let types = if types.is_empty() { tag_types } else { types };
                    self.state = State::Undecided { text: String::new(), types };
                }
                None => key.extend(input.take_character()?),
            },
            State::Undecided { text, types } => {
                if let Some(state) = read_undecided_value(text, types, tags, input, json)? {
                    self.state = state;
                }
            }
            State::String { is_cdata }
                if input.take_delimiter(if *is_cdata { &tags.cdata_end } else { &tags.value_end })? =>
            {
                json.push('"');
                self.state = State::BeforeKey;
            }
            State::String { .. } => append_escaped(input.take_character()?, json),
            State::Container(transcoder) => {
                if transcoder.step(input, json)? {
                    self.state = State::AfterContainer;
                }
            }
            State::AfterContainer if input.take_delimiter(&tags.value_end)? => self.state = State::BeforeKey,
            State::AfterContainer => _ = input.take_character()?,
        }
        Ok(false)
    }

    fn read_key_start(&mut self, tags: &Tags, input: &mut Input, json: &mut String) -> Step<bool> {
        if input.take_whitespace()?.is_some() {
            return Ok(false);
        }
        if !input.take_delimiter(if self.has_arguments { &tags.next_key_start } else { &tags.first_key_start })? {
            json.push('}');
            return Ok(true);
        }
        if std::mem::replace(&mut self.has_arguments, true) {
            json.push_str(", ");
        }
        self.state = State::Key(String::new());
        Ok(false)
    }
}

/// Consumes the start of a value if one is next, and returns the types that start that way.
fn take_value_start(tags: &Tags, input: &mut Input) -> Step<Option<Vec<JsonType>>> {
    for (_, start) in &tags.value_starts {
        if input.take_delimiter(start)? {
            let matching = tags.value_starts.iter().filter(|(_, other_start)| other_start == start);
            return Ok(Some(matching.map(|&(json_type, _)| json_type).collect()));
        }
    }
    Ok(None)
}

/// Extends `text`, the start of a value that has one of `types`. Returns the next state once the type is known.
fn read_undecided_value(
    text: &mut String,
    types: &[JsonType],
    tags: &Tags,
    input: &mut Input,
    json: &mut String,
) -> Step<Option<State>> {
    if input.take_delimiter(&tags.value_end)? {
        *json += &convert_value(text, types);
        return Ok(Some(State::BeforeKey));
    }

    let allows_string = types.contains(&JsonType::String);
    if allows_string && text.is_empty() && input.take_delimiter(&tags.cdata_start)? {
        json.push('"');
        return Ok(Some(State::String { is_cdata: true }));
    }
    if !allows_string && text.is_empty() && matches!(input.peek_character_at(0)?, Some('{' | '[')) {
        return Ok(Some(State::Container(LiteralTranscoder::default())));
    }

    text.extend(input.take_character()?);
    let is_possible = |json_type: &JsonType| match json_type {
        JsonType::String => false,
        JsonType::Array => text.starts_with('['),
        JsonType::Object => text.starts_with('{'),
        JsonType::Number | JsonType::Boolean | JsonType::Null => text.len() <= MAX_SCALAR_BYTES,
    };
    if !allows_string || types.iter().any(is_possible) {
        return Ok(None);
    }
    json.push('"');
    append_escaped(text.chars(), json);
    Ok(Some(State::String { is_cdata: false }))
}

/// Returns the complete value `text` as JSON: a literal of one of `types` if it is one, and otherwise a string.
fn convert_value(text: &str, types: &[JsonType]) -> String {
    let container = convert_container(text.trim());
    let literal = container.as_deref().unwrap_or(convert_python_constant(text.trim()));
    // A number may be valid JSON and still overflow an `f64`.
    let literal_type = match serde_json::from_str::<Value>(literal) {
        Ok(value) => Some(JsonType::from_value(&value)),
        Err(_) => {
            serde_json::from_str::<IgnoredAny>(literal).ok().map(|_| JsonType::Number).filter(|_| container.is_none())
        }
    };
    match literal_type {
        Some(json_type) if json_type != JsonType::String && types.contains(&json_type) => literal.into(),
        _ => Value::from(text).to_string(),
    }
}
