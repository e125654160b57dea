//! The syntax of tool calls: `opening ARGUMENTS (separator ARGUMENTS)* closing`.

use serde_json::Value;

/// How a model writes the tool calls of one turn.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCallFormat {
    /// The prefixes of the openings, each of which ends the content wherever it occurs. Without any, calls can only start
    /// where a block can: at the start of the response, or after the end delimiter of the reasoning or the content.
    pub triggers: Vec<String>,
    /// The alternatives for everything that precedes the first call's arguments.
    pub openings: Vec<Pattern>,
    /// The syntax of each call's arguments.
    pub arguments: ArgumentFormat,
    /// Everything between the arguments of two calls, or `None` if a turn has at most one call.
    pub separator: Option<Pattern>,
    /// Everything between the last call's arguments and the EOS token.
    pub closing: Pattern,
}

impl ToolCallFormat {
    /// Returns the format of Hermes and Qwen: one JSON object between each pair of `<tool_call>` tags.
    pub fn hermes() -> Self {
        Self::from_json_objects(&["<tool_call>"], "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
    }

    /// Returns a format whose calls are JSON objects with a `name` and `arguments`. One of `triggers`, then `prefix`,
    /// precedes the first object, `separator` is between two objects, and `suffix` follows the last.
    pub(crate) fn from_json_objects(triggers: &[&str], prefix: &str, separator: &str, suffix: &str) -> Self {
        let create_opening =
            |trigger: &&str| surround_name(&format!(r#"{trigger}{prefix}{{"name": ""#), r#"", "arguments": "#);
        Self {
            triggers: triggers.iter().map(ToString::to_string).collect(),
            openings: triggers.iter().map(create_opening).collect(),
            arguments: ArgumentFormat::Json,
            separator: Some(surround_name(&format!(r#"}}{separator}{{"name": ""#), r#"", "arguments": "#)),
            closing: vec![PatternPart::Literal(format!("}}{suffix}"))],
        }
    }
}

/// Returns the pattern of a function's name between `prefix` and `suffix`.
pub(crate) fn surround_name(prefix: &str, suffix: &str) -> Pattern {
    vec![PatternPart::Literal(prefix.into()), PatternPart::Name, PatternPart::Literal(suffix.into())]
}

/// Fixed text with placeholders.
pub type Pattern = Vec<PatternPart>;

/// An element of a [`Pattern`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PatternPart {
    /// Fixed text.
    Literal(String),
    /// The name of the function.
    Name,
    /// An ID that the model chooses for the call: letters, digits, `_` and `-`.
    Id,
    /// The number of the call, in decimal digits.
    Index,
}

/// The syntax of one call's arguments.
#[derive(Clone, Debug, PartialEq)]
pub enum ArgumentFormat {
    /// A JSON object.
    Json,
    /// Each key and value is between tags, as in XML.
    Tagged(TaggedArguments),
    /// Python's keyword arguments, without the parentheses: `city="Oslo", is_metric=True`.
    Python,
    /// An object whose keys have no quotes, and whose strings are not escaped: `{city:<|"|>Oslo<|"|>,days:3}`.
    Unquoted {
        /// The delimiter on both sides of a string.
        quote: String,
    },
}

/// The tags of `key_start KEY value_start VALUE value_end`. A string value is raw text, and any other value is JSON.
#[derive(Clone, Debug, PartialEq)]
pub struct TaggedArguments {
    /// The text before a key.
    pub key_start: String,
    /// The text between a key and a value of each type. Most formats use the same text for all types.
    pub value_starts: Vec<(JsonType, String)>,
    /// The text after a value.
    pub value_end: String,
    /// The text between two arguments.
    pub separator: String,
    /// Whether a string may be wrapped in `<![CDATA[` and `]]>`, which are not part of it.
    pub has_cdata: bool,
}

impl TaggedArguments {
    /// Returns the text between a key and a value of type `json_type`.
    pub fn get_value_start(&self, json_type: JsonType) -> &str {
        self.value_starts.iter().find(|(other_type, _)| *other_type == json_type).map_or("", |(_, start)| start)
    }
}

/// The type of a JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonType {
    /// A string.
    String,
    /// An integer or a floating-point number.
    Number,
    /// `true` or `false`.
    Boolean,
    /// `null`.
    Null,
    /// An array.
    Array,
    /// An object.
    Object,
}

impl JsonType {
    /// Every type.
    pub const ALL: [Self; 6] = [Self::String, Self::Number, Self::Boolean, Self::Null, Self::Array, Self::Object];

    /// Returns the type of `value`.
    pub fn from_value(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::String,
            Value::Number(_) => Self::Number,
            Value::Bool(_) => Self::Boolean,
            Value::Null => Self::Null,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    /// Returns the type that `name` denotes in the `type` keyword of a JSON schema.
    pub fn from_schema_name(name: &str) -> Option<Self> {
        match name {
            "string" => Some(Self::String),
            "number" | "integer" => Some(Self::Number),
            "boolean" => Some(Self::Boolean),
            "null" => Some(Self::Null),
            "array" => Some(Self::Array),
            "object" => Some(Self::Object),
            _ => None,
        }
    }
}
