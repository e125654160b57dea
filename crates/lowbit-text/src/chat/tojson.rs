//! The `tojson` filter of chat templates, whose output matches Python's `json.dumps`.

use minijinja::value::{Kwargs, Serde};
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

/// Serializes `value`. `kwargs` may contain `indent`, `separators`, `sort_keys` and `ensure_ascii`.
pub fn format_json(value: &Value, kwargs: Kwargs) -> Result<String, Error> {
    let get_flag = |name| kwargs.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let indent = match kwargs.get::<Option<Value>>("indent")? {
        Some(text) if text.as_str().is_some() => Some(text.to_string()),
        Some(width) => Some(" ".repeat(u8::try_from(width)?.into())),
        None => None,
    };
    let mut formatter = JsonFormatter {
        ensure_ascii: get_flag("ensure_ascii")?,
        item_separator: if indent.is_some() { "," } else { ", " }.into(),
        key_separator: ": ".into(),
        indent,
    };
    if let Some(Serde((item_separator, key_separator))) = kwargs.get::<Option<Serde<(String, String)>>>("separators")? {
        formatter.item_separator = item_separator;
        formatter.key_separator = key_separator;
    }

    let mut json =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if get_flag("sort_keys")? {
        json.sort_all_objects();
    }

    kwargs.assert_all_used()?;
    Ok(formatter.format_value(&json, 0))
}

/// Serializes `json` as the filter does without arguments.
pub fn format_default_json(json: &Json) -> String {
    let formatter =
        JsonFormatter { ensure_ascii: false, indent: None, item_separator: ", ".into(), key_separator: ": ".into() };
    formatter.format_value(json, 0)
}

struct JsonFormatter {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl JsonFormatter {
    fn format_value(&self, json: &Json, depth: usize) -> String {
        let format_child = |child| self.format_value(child, depth + 1);
        match json {
            Json::Array(items) => format!("[{}]", self.join_items(items.iter().map(format_child).collect(), depth)),
            Json::Object(fields) => {
                let fields = fields
                    .iter()
                    .map(|(key, child)| self.format_string(key) + &self.key_separator + &format_child(child));
                format!("{{{}}}", self.join_items(fields.collect(), depth))
            }
            Json::String(text) => self.format_string(text),
            _ => json.as_f64().filter(|_| json.is_f64()).map_or_else(|| json.to_string(), format_float),
        }
    }

    fn join_items(&self, items: Vec<String>, depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let line_break = format!("\n{}", indent.repeat(depth));
                let separator = format!("{}{line_break}{indent}", self.item_separator);
                format!("{line_break}{indent}{}{line_break}", items.join(&separator))
            }
            _ => items.join(&self.item_separator),
        }
    }

    fn format_string(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }

        let escape_code_unit = |code_unit| match code_unit {
            ..0x7f => char::from(code_unit as u8).to_string(),
            _ => format!("\\u{code_unit:04x}"),
        };
        quoted.encode_utf16().map(escape_code_unit).collect()
    }
}

/// Python switches to scientific notation where Rust does, but its exponent has a sign and at least two digits.
fn format_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>())) {
        Some((mantissa, Ok(exponent))) => format!("{mantissa}e{exponent:+03}"),
        _ => text,
    }
}
