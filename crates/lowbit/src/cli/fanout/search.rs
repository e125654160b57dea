//! `lowbit fanout search`

use std::path::PathBuf;
use std::time::Instant;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};
use serde_json::json;

use super::common::embed_texts;
use crate::cli::device::CpuArguments;
use crate::cli::{Report, npy, terminal};
use crate::fanout::{Index, Method, Search, SearchResult, Vectors, read_documents};
use crate::{Error, Result};

/// The maximum number of characters of a document in one line of text output.
const MAX_SNIPPET_LENGTH: usize = 200;

#[derive(Args)]
#[command(group = ArgGroup::new("input").args(["query", "queries"]).required(true))]
pub struct SearchCommand {
    /// The output directory of `lowbit fanout train`
    #[arg(value_name = "DIR")]
    model_directory: PathBuf,
    /// The query text
    query: Option<String>,
    /// A file of several queries: one text per line, or vectors in a .npy file
    #[arg(long, value_name = "FILE")]
    queries: Option<PathBuf>,
    /// The number of results per query
    #[arg(short = 'k', value_name = "N", default_value_t = 10)]
    result_count: usize,
    /// The retrieval method [default: the one that scored best in training]
    #[arg(long, ignore_case = true, value_parser = create_method_parser())]
    method: Option<Method>,
    #[command(flatten)]
    cpu: CpuArguments,
}

fn create_method_parser() -> impl TypedValueParser<Value = Method> {
    let names = [Method::Fanout, Method::Nearest, Method::Mmr].map(Method::name);
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.to_lowercase().into()))
}

impl SearchCommand {
    pub fn run(self) -> Result<Report> {
        let search = Search::open(&self.model_directory, &self.cpu.build_cpu_options())?;
        let queries = self.load_query_vectors(search.index())?;
        let method = self.method.unwrap_or(search.best_method());

        let start = Instant::now();
        let hits_by_query = search.find(&queries, self.result_count, method)?;
        let json = json!({ "method": method, "seconds": start.elapsed().as_secs_f64() });

        let mut report = Report { text: String::new(), json };
        let mut searches = Vec::new();
        for (query_index, hits) in hits_by_query.iter().enumerate() {
            let results = search.index().resolve_hits(hits)?;
            if hits_by_query.len() > 1 {
                report.text += &format!("query {query_index}\n");
            }
            report.text += &format_results(&results, method);
            searches.push(json!({ "results": results }));
        }
        report.extend_json(&if self.query.is_some() { searches.remove(0) } else { json!({ "searches": searches }) });
        Ok(report)
    }

    fn load_query_vectors(&self, index: &Index) -> Result<Vectors> {
        let texts = match &self.queries {
            Some(path) if npy::is_npy(path) => return npy::read_vectors(path),
            Some(path) => read_documents(path, None)?.texts,
            None => match self.query.as_deref().unwrap_or_default().trim() {
                "" => return Err(Error::Input("the query is empty".into())),
                query => vec![query.into()],
            },
        };
        embed_texts(&index.encoder(&self.cpu.build_cpu_options(), terminal::create_progress_callback())?, &texts)
    }
}

/// Formats `results` grouped by direction, with the directions in order of their best result.
fn format_results(results: &[SearchResult], method: Method) -> String {
    let mut directions = Vec::new();
    for result in results {
        if !directions.contains(&result.direction) {
            directions.push(result.direction);
        }
    }

    let mut text = String::new();
    for direction in directions {
        if method == Method::Fanout {
            text += &format!("direction {direction}\n");
        }
        for result in results.iter().filter(|result| result.direction == direction) {
            text += &format!("  {:.3} {:>7}  {}\n", result.score, result.index, format_snippet(result));
        }
    }
    text
}

/// Returns the start of the document's file name and text. Control characters become spaces, so that a document cannot
/// inject terminal escape sequences.
fn format_snippet(result: &SearchResult) -> String {
    let file_prefix = result.file.iter().flat_map(|file_name| file_name.chars().chain(": ".chars()));
    let characters = file_prefix.chain(result.text.iter().flat_map(|text| text.chars()));
    characters.map(|character| if character.is_control() { ' ' } else { character }).take(MAX_SNIPPET_LENGTH).collect()
}
