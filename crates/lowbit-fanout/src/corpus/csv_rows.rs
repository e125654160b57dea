//! Splits delimited text into rows, and reports how each cell is quoted.
//!
//! The csv crate skips blank lines and repairs invalid quoting without an error, so each row keeps its source text.

use csv::{ReaderBuilder, StringRecord};

const QUOTE: char = '"';

/// The delimiter of a file, and whether a cell may be enclosed in quotes.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub has_quoting: bool,
}

/// A record or a blank line.
pub struct Row<'a> {
    /// The cells, unescaped. An empty line has none.
    pub cells: StringRecord,
    /// The row as it is in the file, without its line ending.
    pub source: &'a str,
    /// The byte offset of `source` in the file.
    pub offset: usize,
}

/// How a cell's source text uses quotes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quoting {
    /// It follows RFC 4180: `text`, or `"text"` with any inner quotes doubled.
    Valid,
    /// It has a quote but does not start with one, as in `12" pipe`.
    InnerQuote,
    /// It continues after a quoted part of one line, as in `"yes" she said`.
    QuotedPrefix,
    /// It starts with a quote that is never closed, or is closed in the middle of a cell on a later line.
    Unclosed,
}

/// A cell as it is in the file.
pub struct SourceCell<'a> {
    pub text: &'a str,
    pub quoting: Quoting,
}

impl<'a> Row<'a> {
    pub fn count_non_empty_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    pub fn is_blank_line(&self) -> bool {
        self.cells.len() <= 1 && self.source.trim().is_empty()
    }

    /// Yields the source text of each cell of a row that was parsed with quoting.
    pub fn split_source(&self, delimiter: u8) -> impl Iterator<Item = SourceCell<'a>> + use<'a> {
        let mut remaining = Some(self.source);
        std::iter::from_fn(move || {
            let source = remaining?;
            let cell = scan_cell(source, delimiter);
            remaining = source.get(cell.text.len() + 1..);
            Some(cell)
        })
    }
}

/// Returns the first cell of `source`.
fn scan_cell(source: &str, delimiter: u8) -> SourceCell<'_> {
    // An escaped quote is equivalent to two adjacent quoted parts.
    let mut remaining = source;
    while let Some(quoted) = remaining.strip_prefix(QUOTE) {
        match quoted.split_once(QUOTE) {
            Some((_, after_quote)) => remaining = after_quote,
            None => return SourceCell { text: source, quoting: Quoting::Unclosed },
        }
    }
    let quoted_bytes = source.len() - remaining.len();
    let unquoted = remaining.split_once(char::from(delimiter)).map_or(remaining, |(unquoted, _)| unquoted);
    let text = &source[..quoted_bytes + unquoted.len()];

    let quoting = if quoted_bytes == 0 && unquoted.contains(QUOTE) {
        Quoting::InnerQuote
    } else if quoted_bytes == 0 || unquoted.trim().is_empty() {
        Quoting::Valid
    } else if text.contains('\n') {
        Quoting::Unclosed
    } else {
        Quoting::QuotedPrefix
    };
    SourceCell { text, quoting }
}

/// Yields every row of `contents`, whose line endings must be `\n`.
pub fn parse_rows(contents: &str, dialect: Dialect) -> impl Iterator<Item = Row<'_>> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(dialect.delimiter).quoting(dialect.has_quoting);
    let mut records = builder.from_reader(contents.as_bytes()).into_records();

    let mut next_offset = 0;
    std::iter::from_fn(move || {
        let offset = next_offset;
        if contents[offset..].starts_with('\n') {
            next_offset += 1;
            return Some(Row { cells: StringRecord::new(), source: "", offset });
        }
        let cells = records.next()?.expect("a flexible reader cannot fail on UTF-8 in memory");
        next_offset = records.reader().position().byte() as usize;
        Some(Row { cells, source: contents[offset..next_offset].trim_end_matches('\n'), offset })
    })
}
