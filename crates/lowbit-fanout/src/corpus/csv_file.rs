//! Parses the text column of a CSV or TSV file, detecting the delimiter, the header row and the quoting.
//!
//! The header is the first row that names the text column under any of the supported delimiters.

use super::compute_line_number;
use super::csv_rows::{Dialect, Quoting, Row, parse_rows};
use super::text_column::{describe_missing_column, find_text_column};

/// The delimiters to try for a `.csv` file, in order.
pub const CSV_DELIMITERS: &[u8] = b",;\t|";
/// The delimiters to try for a `.tsv` file, in order.
pub const TSV_DELIMITERS: &[u8] = b"\t,;|";
/// The number of leading rows that are searched for the header, because title rows may precede it.
const HEADER_SEARCH_ROW_COUNT: usize = 10;

/// Returns the cell of `column`, or of the inferred text column, for each record.
pub fn parse_csv(contents: &str, delimiters: &[u8], column: Option<&str>) -> Result<Vec<String>, String> {
    let mut first_error = None;
    // If no header is found, the error message lists the cells of the row that has the most.
    let mut widest_row = None;
    for &delimiter in delimiters {
        let rows = parse_rows(contents, Dialect { delimiter, has_quoting: true });
        let leading_rows =
            Vec::from_iter(rows.filter(|row| row.count_non_empty_cells() > 0).take(HEADER_SEARCH_ROW_COUNT));
        for (row_index, row) in leading_rows.iter().enumerate() {
            let column_index = find_text_column(&Vec::from_iter(&row.cells), column)
                .filter(|_| is_plausible_header(&leading_rows, row_index, column.is_some()));
            let Some(column_index) = column_index else { continue };

            let table = Table { contents, delimiter, header: row, column_index };
            // A header of one column matches under every delimiter, so then only the extension shows that this is TSV.
            let is_tsv = delimiter == b'\t' && (delimiter == delimiters[0] || row.cells.len() > 1);
            match table.collect_column(!(is_tsv && table.has_literal_quotes())) {
                Ok(texts) => return Ok(texts),
                Err(message) => _ = first_error.get_or_insert(message),
            }
        }
        // `max_by_key` returns the last maximum, so in reverse order ties go to the earliest row.
        widest_row = leading_rows.into_iter().rev().chain(widest_row).max_by_key(Row::count_non_empty_cells);
    }
    let names = Vec::from_iter(widest_row.iter().flat_map(|row| &row.cells));
    Err(first_error.unwrap_or_else(|| describe_missing_column(&names, column)))
}

/// Returns false for a title row or a data row, either of which may contain a cell that equals a column name.
fn is_plausible_header(rows: &[Row], row_index: usize, is_column_explicit: bool) -> bool {
    let row = &rows[row_index];
    let cell_count = row.count_non_empty_cells();
    let next_cell_count = rows.get(row_index + 1).map_or(0, Row::count_non_empty_cells);
    let is_title = cell_count == 1 && next_cell_count > 1 && !row.cells[0].trim().is_empty();

    let follows_full_row = rows[..row_index].iter().any(|previous| previous.count_non_empty_cells() >= cell_count);
    let is_data = !is_column_explicit && cell_count > 1 && follows_full_row;
    !is_title && !is_data
}

/// A file with a candidate for its delimiter and its header.
struct Table<'a> {
    contents: &'a str,
    delimiter: u8,
    header: &'a Row<'a>,
    column_index: usize,
}

impl Table<'_> {
    /// Yields the rows after the header. A blank line is a record only in a table of one column.
    fn parse_records(&self, has_quoting: bool) -> impl Iterator<Item = Row<'_>> {
        let header_end = self.header.offset + self.header.source.len();
        parse_rows(self.contents, Dialect { delimiter: self.delimiter, has_quoting })
            .filter(move |row| row.offset > header_end && (self.header.cells.len() == 1 || !row.is_blank_line()))
    }

    /// Whether the quotes in a TSV file are text. The format has no quoting, but spreadsheets and pandas use that of CSV.
    fn has_literal_quotes(&self) -> bool {
        let column_count = self.header.cells.len();
        let mut is_ambiguous = false;
        for row in self.parse_records(true) {
            for cell in row.split_source(self.delimiter) {
                match cell.quoting {
                    Quoting::QuotedPrefix | Quoting::Unclosed => return true,
                    Quoting::InnerQuote => is_ambiguous = true,
                    // Two unrelated quotes may enclose several records.
                    Quoting::Valid => is_ambiguous |= column_count > 1 && cell.text.contains('\n'),
                }
            }
        }
        is_ambiguous && self.parse_records(false).all(|row| row.is_blank_line() || row.cells.len() == column_count)
    }

    fn collect_column(&self, has_quoting: bool) -> Result<Vec<String>, String> {
        let extract_text = |row: Row| {
            let text = self.get_text(&row, has_quoting);
            text.map(|text| text.trim().into())
                .map_err(|defect| format!("line {} {defect}", compute_line_number(self.contents, row.offset)))
        };
        self.parse_records(has_quoting).map(extract_text).collect()
    }

    /// Returns the cell of the text column, or a description of what is wrong with `row`.
    fn get_text<'a>(&self, row: &'a Row, has_quoting: bool) -> Result<&'a str, String> {
        let mut literal_text = None;
        if has_quoting {
            for (column_index, cell) in row.split_source(self.delimiter).enumerate() {
                match cell.quoting {
                    Quoting::Unclosed => return Err("opens a quote that does not close at the end of a field".into()),
                    Quoting::QuotedPrefix if column_index == self.column_index => literal_text = Some(cell.text),
                    _ => {}
                }
            }
        }

        let cell_count = row.cells.len();
        let column_count = self.header.cells.len();
        if (self.column_index + 1..=column_count).contains(&cell_count) {
            Ok(literal_text.unwrap_or(&row.cells[self.column_index]))
        } else if row.count_non_empty_cells() == 0 {
            Ok("")
        } else {
            Err(format!("has {cell_count} fields, but the header has {column_count}"))
        }
    }
}
