//! GGUF file names, including those of split models: `NAME-00001-of-00003.gguf` and so on.
//!
//! Each part of a split model is a GGUF file with some of the tensors. The first part has the model's metadata.

use std::path::{Path, PathBuf};

const EXTENSION: &str = ".gguf";
const PART_SUFFIX_BYTES: usize = "-00001-of-00003".len();

/// A parsed GGUF file name, without its part number.
#[derive(Clone, Copy)]
pub struct GgufFileName<'a> {
    /// The text before the part suffix and the extension.
    pub stem: &'a str,
    /// The number of parts, if the model is split.
    part_count: Option<u32>,
    extension: &'a str,
}

impl<'a> GgufFileName<'a> {
    /// Returns `None` unless `file_name` has the extension `.gguf`, compared case-insensitively.
    pub fn parse(file_name: &'a str) -> Option<Self> {
        let (stem, extension) = split_suffix(file_name, EXTENSION.len())?;
        if !extension.eq_ignore_ascii_case(EXTENSION) {
            return None;
        }
        if let Some((stem, suffix)) = split_suffix(stem, PART_SUFFIX_BYTES)
            && let Some(part_count) = parse_part_count(suffix)
        {
            return Some(Self { stem, part_count: Some(part_count), extension });
        }
        Some(Self { stem, part_count: None, extension })
    }

    /// Returns the file name of every part, in order. A model that is not split has one part.
    pub fn list_parts(self) -> impl Iterator<Item = String> {
        let Self { stem, part_count, extension } = self;
        (1..=part_count.unwrap_or(1)).map(move |part_number| match part_count {
            Some(part_count) => format!("{stem}-{part_number:05}-of-{part_count:05}{extension}"),
            None => format!("{stem}{extension}"),
        })
    }
}

fn split_suffix(text: &str, suffix_bytes: usize) -> Option<(&str, &str)> {
    text.split_at_checked(text.len().checked_sub(suffix_bytes)?)
}

/// Parses a suffix such as `-00001-of-00003`.
fn parse_part_count(suffix: &str) -> Option<u32> {
    let parse_number = |text: &str| text.parse().ok().filter(|number: &u32| format!("{number:05}") == text);
    let (number_text, count_text) = suffix.strip_prefix('-')?.split_once("-of-")?;
    let part_number = parse_number(number_text)?;
    let part_count = parse_number(count_text)?;
    (1..=part_count).contains(&part_number).then_some(part_count)
}

/// Returns the path of every part of the model that `path` belongs to, derived from its file name.
pub(super) fn list_part_paths(path: &Path) -> Vec<PathBuf> {
    match path.file_name().and_then(|name| GgufFileName::parse(name.to_str()?)) {
        Some(name) => name.list_parts().map(|part| path.with_file_name(part)).collect(),
        None => vec![path.into()],
    }
}
