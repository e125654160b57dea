//! `lowbit fanout train`

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::common::{print_truncation_warning, read_corpus};
use crate::cli::device::CpuArguments;
use crate::cli::training::{
    configure_training_process, format_already_complete_note, format_progress_prefix, parse_minutes,
};
use crate::cli::{Report, npy, terminal};
use crate::fanout::{
    self, Corpus, DEFAULT_ENCODER, Documents, Method, QuerySource, RetrievalMetrics, TrainOptions, TrainingBudget,
    TrainingEvent, TrainingStatus,
};
use crate::{Error, OutputPolicy, Result};

#[derive(Args)]
pub struct TrainCommand {
    /// A file with one document per line, a JSON, JSON Lines, CSV or TSV file, a directory of text files, or a .npy file
    /// of vectors
    corpus: PathBuf,
    /// The output directory; after an interruption, the same command resumes
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The maximum training time, excluding embedding and including resumed runs
    #[arg(long, value_name = "M", default_value = "5", value_parser = parse_minutes)]
    minutes: Duration,
    /// Train for a fixed number of steps instead, which is reproducible
    #[arg(long = "steps", value_name = "N", conflicts_with = "minutes")]
    step_count: Option<u64>,
    /// Labeled training queries, as JSON Lines of {"query": TEXT, "results": [INDEX or TEXT, ...]}
    #[arg(long, value_name = "FILE")]
    sets: Option<PathBuf>,
    /// A sentence-transformers model: a Hugging Face name or a directory [default: all-MiniLM-L6-v2]
    #[arg(long, value_name = "MODEL")]
    encoder: Option<String>,
    /// One precomputed vector per document, to use instead of an encoder
    #[arg(long, value_name = "FILE.npy", conflicts_with = "encoder")]
    vectors: Option<PathBuf>,
    /// The CSV column or JSON field that holds the text [default: text]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// The model's hidden size, a multiple of 32
    #[arg(long = "hidden", value_name = "N", default_value_t = TrainOptions::default().hidden_size)]
    hidden_size: usize,
    /// The number of layers
    #[arg(long = "layers", value_name = "N", default_value_t = TrainOptions::default().layer_count)]
    layer_count: usize,
    /// Random seed for weight initialization and batch sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    cpu: CpuArguments,
}

impl TrainCommand {
    pub fn run(self) -> Result<Report> {
        configure_training_process();
        OutputPolicy::default().with_inputs([&self.corpus]).check_outside_inputs(&self.output)?;
        let documents = self.load_documents()?;
        let options = TrainOptions {
            sets: self.sets,
            hidden_size: self.hidden_size,
            layer_count: self.layer_count,
            budget: self.step_count.map_or(TrainingBudget::Time(self.minutes), TrainingBudget::Steps),
            seed: self.seed,
            cpu: self.cpu.build_cpu_options(),
            progress: terminal::create_progress_callback(),
        };

        let status = fanout::train(documents, &self.output, &options, |event| {
            match event {
                TrainingEvent::TextsTruncated { text_kind, truncated_count, max_sequence_length } => {
                    print_truncation_warning(truncated_count, text_kind, max_sequence_length);
                }
                TrainingEvent::CheckpointSaved(status) => terminal::print_note(format_progress_line(status)),
            }
            ControlFlow::Continue(())
        })?;

        let mut report = build_comparison_report(&status);
        if status.training_loss.is_none() {
            report.text += &format_already_complete_note(status.elapsed, status.step_count);
        }
        report.extend_json(&json!({
            "output": self.output.to_string_lossy(),
            "steps": status.step_count,
            "seconds": status.elapsed.as_secs_f64(),
        }));
        Ok(report)
    }

    fn load_documents(&self) -> Result<Documents> {
        if npy::is_npy(&self.corpus) {
            if self.vectors.is_some() || self.encoder.is_some() || self.column.is_some() {
                return Err(Error::Input("--vectors, --encoder and --column do not apply to a .npy corpus".into()));
            }
            return Ok(Documents::Vectors { corpus: Corpus::default(), vectors: npy::read_vectors(&self.corpus)? });
        }

        let corpus = read_corpus(&self.corpus, self.column.as_deref())?;
        Ok(match &self.vectors {
            Some(path) => Documents::Vectors { corpus, vectors: npy::read_vectors(path)? },
            None => {
                Documents::Texts { corpus, encoder_name: self.encoder.as_deref().unwrap_or(DEFAULT_ENCODER).into() }
            }
        })
    }
}

fn format_progress_line(status: &TrainingStatus) -> String {
    let prefix = format_progress_prefix(status.progress, status.elapsed, status.step_count);
    let loss = status.training_loss.map_or(String::new(), |loss| format!("loss {loss:.3}, "));
    format!(
        "{prefix}, {loss}meanings covered {:.3}, best {:.3} (nearest {:.3}, mmr {:.3})",
        status.latest_metrics.intent_coverage,
        status.comparison.fanout.intent_coverage,
        status.comparison.nearest.intent_coverage,
        status.comparison.mmr.intent_coverage,
    )
}

fn build_comparison_report(status: &TrainingStatus) -> Report {
    let TrainingStatus { comparison, query_source, validation_query_count, .. } = status;
    let (source_name, intent_definition) = match query_source {
        QuerySource::Sets => ("sets", "each result in a set"),
        QuerySource::Phrases => ("phrases", "a cluster of the documents that contain the phrase"),
        QuerySource::Documents => ("documents", "a cluster of the document's neighbors"),
    };
    let best_method = comparison.select_search_config().method;
    let mmr_relevance = comparison.mmr_relevance;
    let mut report = Report {
        text: format!(
            "top 10 results for {validation_query_count} held-out {source_name}, where a meaning is \
             {intent_definition}:\n\nmethod   meanings  precision\n"
        ),
        json: json!({
            "winner": best_method,
            "queries": source_name,
            "held_out": validation_query_count,
            "mmr_relevance": mmr_relevance,
        }),
    };

    for (method, RetrievalMetrics { intent_coverage, precision }) in
        [(Method::Fanout, comparison.fanout), (Method::Nearest, comparison.nearest), (Method::Mmr, comparison.mmr)]
    {
        report.text += &format!("{:<8}{intent_coverage:9.3}{precision:11.3}\n", method.name());
        report.json[method.name()] = json!({ "meanings": intent_coverage, "precision": precision });
    }
    report.text += &format!(
        "\n{} scored best, so search uses it by default; mmr scored best with a relevance of {mmr_relevance}\n",
        best_method.name()
    );
    report
}
