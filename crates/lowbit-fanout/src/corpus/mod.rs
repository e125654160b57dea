//! Reads a corpus from a directory, or from a JSON, CSV or plain text file.

mod csv_file;
mod csv_rows;
mod directory;
mod json_file;
mod text_column;

use std::path::Path;

use lowbit_formats::files::{JSON_EXTENSIONS, has_extension, read_text_with_limit};
use lowbit_formats::{Error, InFile, Result};

use csv_file::{CSV_DELIMITERS, TSV_DELIMITERS, parse_csv};
pub use json_file::parse_json_records;
pub use text_column::TEXT_COLUMN_HINT;

const MAX_CORPUS_BYTES: u64 = 4 << 30;
/// Each record takes memory even if it is empty, so the size of a file does not bound the memory that it needs.
const MAX_LINE_COUNT: usize = 100_000_000;

/// An ordered list of documents, with one for each record of its source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Corpus {
    /// The text of each document, without leading or trailing whitespace. It may be empty.
    pub texts: Vec<String>,
    /// The relative path of each document if the corpus is a directory, and otherwise empty.
    pub file_names: Vec<String>,
}

/// Reads a directory of text files, a JSON file, a CSV or TSV file, or any other file as one document per line.
///
/// `column` names the JSON field or CSV column that holds the text. An empty record is an empty document, so the index
/// of every document is that of its record.
pub fn read_documents(path: &Path, column: Option<&str>) -> Result<Corpus> {
    let is_table = !path.is_dir() && (has_extension(path, &JSON_EXTENSIONS) || has_extension(path, &["csv", "tsv"]));
    if column.is_some() && !is_table {
        return Err(Error::file(path, "only .csv, .tsv, .json and .jsonl files have columns"));
    }

    let corpus = if path.is_dir() {
        directory::read_directory(path)?
    } else {
        Corpus { texts: read_records(path, column)?, file_names: Vec::new() }
    };
    if corpus.texts.iter().all(String::is_empty) { Err(Error::file(path, "it has no documents")) } else { Ok(corpus) }
}

/// Returns the text of each record of the file at `path`.
fn read_records(path: &Path, column: Option<&str>) -> Result<Vec<String>> {
    let contents = read_text_with_limit(path, MAX_CORPUS_BYTES)?;
    if contents.len() > MAX_LINE_COUNT && contents.lines().nth(MAX_LINE_COUNT).is_some() {
        return Err(Error::file(path, format!("it exceeds the limit of {MAX_LINE_COUNT} lines")));
    }

    if has_extension(path, &JSON_EXTENSIONS) {
        parse_json_records(&contents, |record| json_file::extract_text(&record, column)).in_file(path)
    } else if has_extension(path, &["csv"]) {
        parse_csv(&contents, CSV_DELIMITERS, column).in_file(path)
    } else if has_extension(path, &["tsv"]) {
        parse_csv(&contents, TSV_DELIMITERS, column).in_file(path)
    } else {
        Ok(contents.lines().map(|line| line.trim().into()).collect())
    }
}

/// Returns the one-based number of the line that contains the byte at `offset`.
fn compute_line_number(contents: &str, offset: usize) -> usize {
    contents[..offset].matches('\n').count() + 1
}
