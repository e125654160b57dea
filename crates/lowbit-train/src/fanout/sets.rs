//! Reads the user's training queries: JSON records with the fields `query` and `results`.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use lowbit_fanout::{dot_product, is_zero, parse_json_records};
use lowbit_formats::files::read_text;
use lowbit_formats::{Error, InFile, Result};
use serde::Deserialize;
use serde_json::Value;

use super::queries::{LabeledQueries, MIN_QUERY_COUNT, QuerySource};

const MAX_RESULTS_PER_QUERY: usize = 1000;

/// Reads the queries at `path`. With `vector_dimension`, each must be a vector of that dimension instead of a text.
///
/// `document_texts` is empty if the corpus has only vectors. `empty_mask` tells for each document whether it is empty.
/// A search cannot return an empty document, so such a result is dropped, and so is a query that has no other result.
pub fn read_sets(
    path: &Path,
    document_texts: &[String],
    empty_mask: &[bool],
    vector_dimension: Option<usize>,
) -> Result<LabeledQueries> {
    let mut parser = SetParser {
        // In reverse order, so that a duplicated text maps to its first index.
        indices_by_text: document_texts.iter().map(String::as_str).zip(0..document_texts.len()).rev().collect(),
        empty_mask,
        vector_dimension,
        queries: LabeledQueries {
            source: QuerySource::Sets,
            texts: Vec::new(),
            vectors: Vec::new(),
            relevant_documents: Vec::new(),
        },
        empty_result_count: 0,
    };
    parse_json_records(&read_text(path)?, |record| parser.append_record(&record)).in_file(path)?;

    let SetParser { queries, empty_result_count, .. } = parser;
    if empty_result_count > 0 {
        tracing::warn!("{}: ignoring {empty_result_count} results that are empty documents", path.display());
    }
    let query_count = queries.relevant_documents.len();
    if query_count < MIN_QUERY_COUNT {
        let message = format!("it has {query_count} queries, and training needs at least {MIN_QUERY_COUNT}");
        return Err(Error::file(path, message));
    }
    Ok(queries)
}

struct SetParser<'a> {
    indices_by_text: HashMap<&'a str, usize>,
    empty_mask: &'a [bool],
    vector_dimension: Option<usize>,
    queries: LabeledQueries,
    empty_result_count: usize,
}

impl SetParser<'_> {
    fn append_record(&mut self, record: &Value) -> Result<(), String> {
        let fields = record.as_object().ok_or(r#"a record must be an object with "query" and "results""#)?;
        let get_field = |name| {
            fields.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or(&Value::Null, |(_, value)| value)
        };

        let documents = self.resolve_results(get_field("results"))?;
        if documents.is_empty() {
            return Ok(());
        }
        if let Some(dimension) = self.vector_dimension {
            self.queries.vectors.extend(parse_query_vector(get_field("query"), dimension)?);
        } else {
            let text = get_field("query").as_str().map(str::trim).filter(|text| !text.is_empty());
            self.queries.texts.push(text.ok_or("\"query\" must be a non-empty string")?.into());
        }
        self.queries.relevant_documents.push(documents);
        Ok(())
    }

    /// Returns the distinct non-empty documents that `results` lists, in ascending order.
    fn resolve_results(&mut self, results: &Value) -> Result<Vec<u32>, String> {
        let results = results
            .as_array()
            .filter(|results| (1..=MAX_RESULTS_PER_QUERY).contains(&results.len()))
            .ok_or_else(|| format!("\"results\" must be a list of 1 to {MAX_RESULTS_PER_QUERY} documents"))?;

        let mut documents = BTreeSet::new();
        for result in results {
            let index = self.resolve_index(result)?;
            if self.empty_mask[index] {
                self.empty_result_count += 1;
            } else {
                documents.insert(index as u32);
            }
        }
        Ok(Vec::from_iter(documents))
    }

    /// Maps `result`, which is an index or a text, to a document index.
    fn resolve_index(&self, result: &Value) -> Result<usize, String> {
        let index = match result {
            Value::String(text) => self.indices_by_text.get(text.trim()).copied(),
            // pandas writes an integer column that has missing values as floats.
            _ => result.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|index| index as usize),
        };
        let document_count = self.empty_mask.len();
        index.filter(|&index| index < document_count).ok_or_else(|| {
            format!("the result {result} is neither a document's text nor an index below {document_count}")
        })
    }
}

fn parse_query_vector(query: &Value, dimension: usize) -> Result<Vec<f32>, String> {
    let format_requirement = || format!("\"query\" must be {dimension} numbers, like a document vector");
    let vector = Vec::<f32>::deserialize(query).map_err(|error| format!("{} ({error})", format_requirement()))?;
    if vector.len() != dimension {
        return Err(format_requirement());
    }
    if is_zero(&vector) || !dot_product(&vector, &vector).is_finite() {
        return Err("\"query\" must have a nonzero, finite norm".into());
    }
    Ok(vector)
}
