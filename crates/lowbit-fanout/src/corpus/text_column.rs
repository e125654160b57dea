//! Selects the CSV column or JSON field that holds a document's text.

/// The end of the error message for a corpus whose text column cannot be inferred. The CLI appends its flag.
pub const TEXT_COLUMN_HINT: &str = "specify the text column";

const DEFAULT_COLUMN: &str = "text";
/// The column names that are accepted if there is no [`DEFAULT_COLUMN`].
const FALLBACK_COLUMNS: [&str; 5] = ["content", "body", "document", "passage", "sentence"];
/// The maximum number of column names in an error message.
const MAX_LISTED_COLUMN_COUNT: usize = 12;
/// The maximum number of characters of each of those names.
const MAX_LISTED_NAME_LENGTH: usize = 40;

/// Returns the index in `names` of the `requested` column, or of the inferred text column if none is requested. Matching
/// is case-insensitive, and the match must be unique.
pub fn find_text_column(names: &[&str], requested: Option<&str>) -> Option<usize> {
    let find_matches = |accepted_names: &[&str]| {
        let is_match = |name: &str| {
            accepted_names.iter().any(|accepted| accepted.trim().to_lowercase() == name.trim().to_lowercase())
        };
        Vec::from_iter((0..names.len()).filter(|&index| is_match(names[index])))
    };

    let mut matches = find_matches(&[requested.unwrap_or(DEFAULT_COLUMN)]);
    if matches.is_empty() && requested.is_none() {
        matches = find_matches(&FALLBACK_COLUMNS);
    }
    (matches.len() == 1).then(|| matches[0])
}

/// Returns the error message for a failed [`find_text_column`].
pub fn describe_missing_column(names: &[&str], requested: Option<&str>) -> String {
    let truncate_name = |name: &&str| String::from_iter(name.chars().take(MAX_LISTED_NAME_LENGTH));
    let names = Vec::from_iter(names.iter().take(MAX_LISTED_COLUMN_COUNT).map(truncate_name));
    match requested {
        Some(requested) => format!("there is no unique column {requested:?} among {names:?}"),
        None => format!("there is no unique text column among {names:?}; {TEXT_COLUMN_HINT}"),
    }
}
