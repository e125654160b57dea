//! Reads a directory as a corpus, with one document for each text file.

use std::path::{Path, PathBuf};

use lowbit_formats::files::has_extension;
use lowbit_formats::text::{TextReader, has_binary_prefix};
use lowbit_formats::{Error, InFile, Result};
use walkdir::WalkDir;

use super::{Corpus, MAX_CORPUS_BYTES};

/// A file with one of these extensions is a document, so it is an error if it cannot be decoded.
const TEXT_EXTENSIONS: [&str; 11] =
    ["txt", "text", "md", "markdown", "rst", "html", "htm", "csv", "tsv", "json", "jsonl"];
/// A file with one of these extensions is binary, although it may start without a NUL byte.
const BINARY_EXTENSIONS: [&str; 6] = ["pdf", "png", "jpg", "jpeg", "gif", "webp"];

/// Reads every text file under `directory` that is not hidden, sorted by file name.
pub fn read_directory(directory: &Path) -> Result<Corpus> {
    let mut corpus = Corpus::default();
    for path in list_text_files(directory)? {
        corpus.texts.push(TextReader::open(&path, MAX_CORPUS_BYTES)?.read_to_end()?.trim().into());
        corpus.file_names.push(path.strip_prefix(directory).in_file(directory)?.to_string_lossy().into());
    }
    Ok(corpus)
}

/// Lists the documents of `directory`, and checks their total size.
fn list_text_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut text_paths = Vec::new();
    let mut binary_paths = Vec::new();
    let mut total_bytes = 0;
    let entries = WalkDir::new(directory).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let entry = entry.in_file(directory)?;
        if !entry.file_type().is_file() {
            continue;
        }
        if is_binary_file(entry.path())? {
            binary_paths.push(entry.into_path());
            continue;
        }

        total_bytes += entry.metadata().in_file(entry.path())?.len();
        if total_bytes > MAX_CORPUS_BYTES {
            let message = format!("its text files exceed the limit of {} GiB", MAX_CORPUS_BYTES >> 30);
            return Err(Error::file(directory, message));
        }
        text_paths.push(entry.into_path());
    }

    if let Some(first_path) = binary_paths.first() {
        tracing::warn!("skipping binary files ({} in all), such as {first_path:?}", binary_paths.len());
    }
    Ok(text_paths)
}

fn is_binary_file(path: &Path) -> Result<bool> {
    Ok(has_extension(path, &BINARY_EXTENSIONS) || !has_extension(path, &TEXT_EXTENSIONS) && has_binary_prefix(path)?)
}
