//! Reads calibration text from a file of plain text, or of JSON records that hold text or chat messages.

use std::path::Path;

use lowbit_formats::files::{JSON_EXTENSIONS, has_extension, read_text};
use lowbit_formats::{Error, Result};
use lowbit_llm::ModelFiles;
use lowbit_text::{Message, Tokenizer};
use serde_json::Value;

/// Far above the mean token length of any tokenizer. Only this many bytes per requested token are tokenized.
const MAX_BYTES_PER_TOKEN: usize = 64;

enum Record {
    Text(String),
    Chat(Vec<Message>),
}

/// Returns the contents of `path`. It must be a regular file, because a job reads it more than once.
pub fn read_calibration_file(path: &Path) -> Result<String> {
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(Error::file(path, "calibration text must be a regular file, not a directory or a pipe"));
    }
    read_text(path)
}

/// Returns the first `max_token_count` token IDs of the file at `path`, or all of them if there are fewer.
pub fn tokenize_file(
    path: &Path,
    source: &ModelFiles,
    tokenizer: &Tokenizer,
    max_token_count: usize,
) -> Result<Vec<u32>> {
    let contents = read_calibration_file(path)?;
    let mut token_ids = if is_json(path, &contents) {
        tokenize_records(path, &contents, source, tokenizer, max_token_count)?
    } else {
        tokenizer.encode(truncate_text(&contents, max_token_count))?
    };
    token_ids.truncate(max_token_count);
    Ok(token_ids)
}

/// Whether `path` has a JSON extension, or the first nonblank line of `contents` is a JSON object.
fn is_json(path: &Path, contents: &str) -> bool {
    let first_line = contents.lines().find(|line| !line.trim().is_empty());
    has_extension(path, &JSON_EXTENSIONS)
        || first_line.is_some_and(|line| serde_json::from_str::<Value>(line).is_ok_and(|value| value.is_object()))
}

fn truncate_text(text: &str, max_token_count: usize) -> &str {
    &text[..text.floor_char_boundary(max_token_count * MAX_BYTES_PER_TOKEN)]
}

/// Tokenizes the JSON records in `contents` until there are at least `max_token_count` tokens.
fn tokenize_records(
    path: &Path,
    contents: &str,
    source: &ModelFiles,
    tokenizer: &Tokenizer,
    max_token_count: usize,
) -> Result<Vec<u32>> {
    let chat_template = source.load_chat_template()?;
    let mut values = serde_json::Deserializer::from_str(contents).into_iter::<Value>();
    let mut token_ids = Vec::new();
    while token_ids.len() < max_token_count
        && let Some(value) = values.next()
    {
        let value = value.map_err(|error| Error::File {
            path: path.into(),
            message: format!("invalid JSON: {error}"),
            source: Some(error.into()),
        })?;
        let make_line_error = |message: &str| {
            let line_number = contents[..values.byte_offset()].lines().count();
            Error::file(path, format!("line {line_number}: {message}"))
        };
        let records = parse_records(&value).ok_or_else(|| {
            make_line_error(r#"a record requires a "text" string, or "messages" with "role" and "content" strings"#)
        })?;

        for record in records {
            if token_ids.len() >= max_token_count {
                break;
            }
            token_ids.extend(match record {
                Record::Text(text) => tokenizer.encode(&format!("{}\n\n", truncate_text(&text, max_token_count)))?,
                Record::Chat(messages) => {
                    let chat_template = chat_template.as_ref().ok_or_else(|| {
                        make_line_error("the record has chat messages, but the model has no chat template")
                    })?;
                    let rendered =
                        chat_template.render(&messages).map_err(|error| make_line_error(&error.to_string()))?;
                    tokenizer.encode_rendered(truncate_text(&rendered, max_token_count))?
                }
            });
        }
    }
    Ok(token_ids)
}

/// Parses `value` as one record or as an array of records.
fn parse_records(value: &Value) -> Option<Vec<Record>> {
    match parse_record(value) {
        Some(record) => Some(vec![record]),
        None => value.as_array()?.iter().map(parse_record).collect(),
    }
}

fn parse_record(value: &Value) -> Option<Record> {
    let messages = get_field(value, "messages").filter(|messages| !messages.is_null());
    match messages.or(get_field(value, "text")).unwrap_or(value) {
        // pandas writes a missing text as null.
        Value::Null => Some(Record::Text(String::new())),
        Value::String(text) => Some(Record::Text(text.clone())),
        Value::Array(messages) => messages.iter().map(parse_message).collect::<Option<_>>().map(Record::Chat),
        _ => None,
    }
}

fn parse_message(value: &Value) -> Option<Message> {
    let role = get_field(value, "role")?.as_str()?;
    let content = get_field(value, "content")?.as_str()?;
    Some(Message::new(role.to_lowercase(), content))
}

/// Returns the value of `key` in `object`, matching the key case-insensitively.
fn get_field<'a>(object: &'a Value, key: &str) -> Option<&'a Value> {
    let mut entries = object.as_object()?.iter();
    entries.find_map(|(name, value)| name.eq_ignore_ascii_case(key).then_some(value))
}
