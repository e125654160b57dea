//! Prepares the training data: embeds and indexes the corpus, and builds the examples.

use std::path::Path;

use bytemuck::cast_slice;
use lowbit_fanout::{Corpus, Encoder, Index, IndexOrigin, Vectors};
use lowbit_formats::{Error, ProgressCallback, Result};
use rayon::prelude::*;

use super::example::Example;
use super::options::{Documents, TrainOptions};
use super::queries::{LabeledQueries, MIN_QUERY_COUNT, QuerySource};
use super::sets::read_sets;
use super::status::TrainingEvent;

/// Terminates each string in the corpus checksum. It never occurs in UTF-8.
const STRING_TERMINATOR: u8 = 0xFF;

pub struct TrainingData {
    pub index: Index,
    /// The unit vector of every document, or zeros for an empty one.
    pub corpus_vectors: Vectors,
    pub examples: Vec<Example>,
    pub query_source: QuerySource,
    /// The checksum of the queries, if the user supplied them.
    pub queries_checksum: Option<u32>,
}

/// Builds the training data. The index is written to `index_path`, unless one of the same documents already exists.
pub fn prepare_training_data(
    documents: Documents,
    index_path: &Path,
    options: &TrainOptions,
    on_event: &mut impl FnMut(TrainingEvent),
) -> Result<TrainingData> {
    let empty_mask = documents.compute_empty_mask();
    let (corpus, encoder_name, user_vectors) = match documents {
        Documents::Texts { corpus, encoder_name } => (corpus, Some(encoder_name), None),
        Documents::Vectors { corpus, vectors } => (corpus, None, Some(vectors.into_normalized())),
    };
    let corpus_checksum = compute_corpus_checksum(&corpus, user_vectors.as_ref());

    // The user's queries are read first, so that an error in them is reported before the corpus is embedded.
    let vector_dimension = user_vectors.as_ref().map(Vectors::dimension);
    let read_queries = |path| read_sets(path, &corpus.texts, &empty_mask, vector_dimension);
    let user_queries = options.sets.as_deref().map(read_queries).transpose()?;

    let progress = options.progress.clone().unwrap_or_default();
    let load_encoder = |name| Encoder::load(name, &options.cpu, options.progress.clone());
    let encoder = encoder_name.as_deref().map(load_encoder).transpose()?;
    if !index_path.exists() {
        let vectors = match &encoder {
            Some(encoder) => embed_texts(encoder, &corpus.texts, "documents", &progress, on_event)?,
            None => user_vectors.expect("documents without an encoder have vectors"),
        };
        let encoder_directory = encoder.as_ref().map(|encoder| encoder.directory().into());
        let origin = IndexOrigin { corpus_checksum, encoder_name, encoder_directory };
        Index::write(index_path, &corpus, &vectors, &origin, &options.cpu)?;
    }

    let index = Index::open(index_path, &options.cpu)?;
    if index.origin().corpus_checksum != corpus_checksum {
        return Err(Error::file(index_path, "this index was built from another corpus; choose another output"));
    }
    if let Some(encoder) = &encoder {
        index.check_encoder(encoder)?;
    }
    let corpus_vectors = index.read_vectors(0..empty_mask.len())?;

    let thread_pool = options.cpu.build_rayon_pool()?;
    let queries = user_queries
        .or_else(|| encoder.is_some().then(|| thread_pool.install(|| LabeledQueries::from_phrases(&corpus.texts))))
        .filter(|queries| queries.relevant_documents.len() >= MIN_QUERY_COUNT)
        .map_or_else(|| LabeledQueries::from_documents(&index, &corpus_vectors), Ok)?;
    let query_source = queries.source;
    let queries_checksum = (query_source == QuerySource::Sets).then(|| queries.compute_checksum());
    let query_vectors = match &encoder {
        Some(encoder) if !queries.texts.is_empty() => {
            embed_texts(encoder, &queries.texts, "queries", &progress, on_event)?
        }
        _ => Vectors::new(queries.vectors, index.dimension())?.into_normalized(),
    };

    let max_intent_count = options.build_shape(index.dimension())?.direction_count;
    let examples = thread_pool.install(|| {
        let labeled_vectors = query_vectors.values().par_chunks(index.dimension()).zip(&queries.relevant_documents);
        labeled_vectors
            .map(|(query, documents)| match query_source {
                QuerySource::Sets => Example::from_results(query, documents),
                QuerySource::Phrases | QuerySource::Documents => {
                    Example::from_clusters(query, documents, &corpus_vectors, max_intent_count)
                }
            })
            .collect()
    });
    Ok(TrainingData { index, corpus_vectors, examples, query_source, queries_checksum })
}

/// Returns the unit vector of each of `texts`. `text_kind` labels the truncation event.
fn embed_texts(
    encoder: &Encoder,
    texts: &[String],
    text_kind: &'static str,
    progress: &ProgressCallback,
    on_event: &mut impl FnMut(TrainingEvent),
) -> Result<Vectors> {
    let embeddings = encoder.embed_documents(texts, progress.as_fn())?;
    if embeddings.truncated_count > 0 {
        on_event(TrainingEvent::TextsTruncated {
            text_kind,
            truncated_count: embeddings.truncated_count,
            max_sequence_length: encoder.max_sequence_length(),
        });
    }
    Ok(embeddings.vectors.into_normalized())
}

fn compute_corpus_checksum(corpus: &Corpus, user_vectors: Option<&Vectors>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for string in corpus.texts.iter().chain(&corpus.file_names) {
        hasher.update(string.as_bytes());
        hasher.update(&[STRING_TERMINATOR]);
    }
    if let Some(vectors) = user_vectors {
        hasher.update(cast_slice(vectors.values()));
    }
    hasher.finalize()
}
