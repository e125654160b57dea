//! `lowbit fanout embed`

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;

use super::common::{embed_texts, read_corpus, write_vectors};
use crate::cli::arguments::ReplacementArguments;
use crate::cli::device::{BackendArguments, on_device};
use crate::cli::{Report, npy, terminal};
use crate::fanout::{Corpus, DEFAULT_ENCODER, Encoder};
use crate::{Backend, Result};

#[derive(Args)]
pub struct EmbedCommand {
    /// A file with one text per line, a JSON, JSON Lines, CSV or TSV file, or a directory of text files
    texts: PathBuf,
    /// The output file of float32 vectors, with shape [texts, dimension]; the vector of an empty text is zero
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    #[command(flatten)]
    replacement: ReplacementArguments,
    /// A sentence-transformers model: a Hugging Face name or a directory
    #[arg(long, value_name = "MODEL", default_value = DEFAULT_ENCODER)]
    encoder: String,
    /// The CSV column or JSON field that holds the text [default: text]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    #[command(flatten)]
    backend: BackendArguments,
}

impl EmbedCommand {
    pub fn run(self) -> Result<Report> {
        let policy = self.replacement.build_output_policy().with_inputs([&self.texts]).with_model(&self.encoder);
        let output = policy.plan_file(&self.output, npy::FILE_KIND)?;

        let Corpus { texts, file_names } = read_corpus(&self.texts, self.column.as_deref())?;
        let options = self.backend.build_load_options()?;
        let progress = terminal::create_progress_callback();
        let encoder =
            on_device!(self.backend.device, |D| Encoder::load_on(&self.encoder, D::open_crew(&options)?, progress))?;

        let start = Instant::now();
        let vectors = embed_texts(&encoder, &texts)?;
        let elapsed = start.elapsed();

        let mut report = write_vectors(&output, &[texts.len(), encoder.dimension()], &vectors)?;
        report.json["seconds"] = elapsed.as_secs_f64().into();
        if !file_names.is_empty() {
            report.json["files"] = file_names.into();
        }
        Ok(report)
    }
}
