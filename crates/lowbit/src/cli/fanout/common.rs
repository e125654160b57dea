//! Input and output helpers that the `lowbit fanout` subcommands share.

use std::path::Path;

use serde_json::json;

use crate::cli::arguments::append_flag_to_hint;
use crate::cli::{Report, npy, terminal};
use crate::fanout::{Corpus, Encoder, TEXT_COLUMN_HINT, Vectors, read_documents};
use crate::{OutputFile, Result};

/// Reads the corpus of a subcommand that has the `--column` flag.
pub fn read_corpus(path: &Path, column: Option<&str>) -> Result<Corpus> {
    read_documents(path, column).map_err(|error| append_flag_to_hint(error, TEXT_COLUMN_HINT, "--column NAME"))
}

/// Embeds `texts` with a progress bar, and warns if any of them is truncated.
pub fn embed_texts(encoder: &Encoder, texts: &[String]) -> Result<Vectors> {
    let mut display = terminal::ProgressDisplay::new();
    let embeddings = encoder.embed_documents(texts, move |progress| display.show_progress(&progress))?;
    if embeddings.truncated_count > 0 {
        print_truncation_warning(embeddings.truncated_count, "texts", encoder.max_sequence_length());
    }
    Ok(embeddings.vectors)
}

/// `text_kind` is a plural noun, such as "documents".
pub fn print_truncation_warning(truncated_count: usize, text_kind: &str, max_sequence_length: usize) {
    terminal::print_note(format_args!(
        "note: {truncated_count} of the {text_kind} were truncated to the encoder's limit of {max_sequence_length} tokens"
    ));
}

/// Writes `vectors` to a `.npy` file as an array of `shape`, and returns the command's report.
pub fn write_vectors(output: &OutputFile, shape: &[usize], vectors: &Vectors) -> Result<Report> {
    npy::write_array(output, shape, vectors.values())?;
    Ok(Report {
        text: format!("{}: {shape:?} floats\n", output.path().display()),
        json: json!({ "output": output.path().to_string_lossy(), "shape": shape }),
    })
}
