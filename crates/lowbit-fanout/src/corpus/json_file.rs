//! Parses a file of JSON records: one array, or a sequence of values such as JSON Lines.

use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::compute_line_number;
use super::text_column::{describe_missing_column, find_text_column};

/// Returns the result of `parse_record` for each record of `contents`. An error message names the record's line.
pub fn parse_json_records<T>(
    contents: &str,
    mut parse_record: impl FnMut(Value) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let describe_syntax_error = |error: serde_json::Error| format!("line {}: invalid JSON ({error})", error.line());
    // A `RawValue` borrows from `contents`, so it locates its record, and only one record at a time is expanded.
    let mut parse_source = |source: &RawValue| {
        let record = serde_json::from_str(source.get()).map_err(|error| format!("invalid JSON ({error})"));
        record.and_then(&mut parse_record).map_err(|message| {
            let offset = source.get().as_ptr().addr() - contents.as_ptr().addr();
            format!("line {}: {message}", compute_line_number(contents, offset))
        })
    };

    if contents.trim_start().starts_with('[') {
        let sources: Vec<&RawValue> = serde_json::from_str(contents).map_err(describe_syntax_error)?;
        sources.into_iter().map(parse_source).collect()
    } else {
        let sources = Deserializer::from_str(contents).into_iter();
        sources.map(|source| parse_source(source.map_err(describe_syntax_error)?)).collect()
    }
}

/// Returns the text of `record`, which is a string or an object with a text field. A null is an empty text.
pub fn extract_text(record: &Value, column: Option<&str>) -> Result<String, String> {
    let get_text = |value: &Value| value.as_str().or(value.is_null().then_some("")).map(|text| text.trim().into());
    let Value::Object(fields) = record else {
        return get_text(record).ok_or_else(|| "the value is neither a string nor an object".into());
    };
    let keys = Vec::from_iter(fields.keys().map(String::as_str));
    let key = keys[find_text_column(&keys, column).ok_or_else(|| describe_missing_column(&keys, column))?];
    get_text(&fields[key]).ok_or_else(|| format!("{key:?} is not a string"))
}
