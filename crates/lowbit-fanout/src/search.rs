//! Searches the output directory of fan-out training.

use std::path::{Path, PathBuf};

use lowbit_compute::CpuOptions;
use lowbit_formats::files::read_json;
use lowbit_formats::{Error, ProgressCallback, Result};
use serde::{Deserialize, Serialize};

use crate::encoder::Encoder;
use crate::index::{Candidates, Hit, Index, MMR_POOL_SIZE};
use crate::model::Model;
use crate::vectors::{Vectors, dot_product, is_zero};

/// The maximum number of results for one query.
const MAX_RESULT_COUNT: usize = 10_000;
/// The minimum cosine between a document's stored vector and its vector from the same encoder on any instruction set.
const MIN_SAME_ENCODER_COSINE: f32 = 0.99;

/// A retrieval method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// The nearest neighbors of each of the model's directions, merged round-robin.
    Fanout,
    /// The nearest neighbors of the query.
    Nearest,
    /// The nearest neighbors of the query, reranked by maximal marginal relevance.
    Mmr,
}

impl Method {
    /// The name used on the command line and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fanout => "fanout",
            Self::Nearest => "nearest",
            Self::Mmr => "mmr",
        }
    }
}

/// The search settings that scored best on the validation queries. They are stored in `search.json`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SearchConfig {
    /// The default method.
    pub method: Method,
    /// The relevance weight of [`Candidates::rerank_mmr`], from 0 to 1.
    pub mmr_relevance: f32,
}

/// The paths of the files that training writes to its output directory.
pub struct ModelPaths {
    /// The [`Index`].
    pub index: PathBuf,
    /// The [`Model`]. Its [settings](crate::ModelSettings) are in a sidecar file.
    pub model: PathBuf,
    /// The [`SearchConfig`].
    pub search_config: PathBuf,
    /// The training checkpoint, which a search does not need.
    pub checkpoint: PathBuf,
}

impl ModelPaths {
    /// Returns the paths in `directory`. The files need not exist.
    pub fn new(directory: &Path) -> Self {
        Self {
            index: directory.join("index.safetensors"),
            model: directory.join("model.bin"),
            search_config: directory.join("search.json"),
            checkpoint: directory.join("training.safetensors"),
        }
    }
}

/// A [`Hit`] with the contents of its document.
#[derive(Clone, Debug, Serialize)]
pub struct SearchResult {
    /// The zero-based index of the document's record in the corpus, counting empty records.
    pub index: usize,
    /// The document's text, or `None` if the corpus has only vectors.
    pub text: Option<String>,
    /// The index of the direction that retrieved the document.
    pub direction: usize,
    /// The cosine between the document and that direction.
    pub score: f32,
    /// The document's relative path, if the corpus is a directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

impl Index {
    /// Reads the text and the file name of each of `hits`.
    pub fn resolve_hits(&self, hits: &[Hit]) -> Result<Vec<SearchResult>> {
        let resolve_hit = |&Hit { index, direction, score }| {
            Ok(SearchResult { index, text: self.text(index)?, direction, score, file: self.file_name(index)? })
        };
        hits.iter().map(resolve_hit).collect()
    }

    /// Loads the encoder that embedded the corpus: from its recorded directory if that still exists, otherwise by name.
    pub fn encoder(&self, options: &CpuOptions, progress: Option<ProgressCallback>) -> Result<Encoder> {
        let origin = self.origin();
        let name = origin.encoder_name.as_deref().ok_or_else(make_no_encoder_error)?;
        let directory = origin.encoder_directory.as_deref().filter(|path| path.is_dir()).and_then(Path::to_str);
        let encoder = Encoder::load(directory.unwrap_or(name), options, progress)?;
        self.check_encoder(&encoder)?;
        Ok(encoder)
    }

    /// Loads the [encoder](Self::encoder), or returns `None` if the index was built from precomputed vectors.
    pub fn load_optional_encoder(
        &self,
        options: &CpuOptions,
        progress: Option<ProgressCallback>,
    ) -> Result<Option<Encoder>> {
        self.origin().encoder_name.is_some().then(|| self.encoder(options, progress)).transpose()
    }

    /// Fails unless `encoder` reproduces the stored vector of the first non-empty document.
    pub fn check_encoder(&self, encoder: &Encoder) -> Result<()> {
        let document = self.first_document();
        let text = self.text(document)?.ok_or_else(make_no_encoder_error)?;
        let actual = encoder.embed(&[text])?.vectors.into_normalized();
        let expected = self.read_vectors(document..document + 1)?;
        if actual.dimension() != expected.dimension()
            || dot_product(actual.values(), expected.values()) < MIN_SAME_ENCODER_COSINE
        {
            return Err(Error::file(encoder.directory(), "this is not the encoder that the corpus was embedded with"));
        }
        Ok(())
    }
}

/// Embeds `query` with an index's [encoder](Index::load_optional_encoder).
///
/// Fails if there is no encoder, if the query is empty, or if the encoder would truncate it.
pub fn embed_query(encoder: Option<&Encoder>, query: &str) -> Result<Vectors> {
    let encoder = encoder.ok_or_else(make_no_encoder_error)?;
    if query.trim().is_empty() {
        return Err(Error::Input("the query is empty".into()));
    }

    let embeddings = encoder.embed(&[query])?;
    if embeddings.truncated_count > 0 {
        let message = format!("the query has more than the encoder's {} tokens", encoder.max_sequence_length());
        return Err(Error::Input(message));
    }
    Ok(embeddings.vectors)
}

fn make_no_encoder_error() -> Error {
    Error::Input("the index was built from precomputed vectors, so a query must be a vector too".into())
}

/// An index and the model that was trained on it.
pub struct Search {
    index: Index,
    model: Model,
    config: SearchConfig,
}

impl Search {
    /// Opens the output directory of fan-out training.
    pub fn open(directory: impl AsRef<Path>, options: &CpuOptions) -> Result<Self> {
        let paths = ModelPaths::new(directory.as_ref());
        if !paths.search_config.exists() {
            return Err(Error::file(directory, "search.json is missing, so this is not a trained fan-out directory"));
        }

        let config: SearchConfig = read_json(&paths.search_config)?;
        if !(0.0..=1.0).contains(&config.mmr_relevance) {
            let message = format!("mmr_relevance must be from 0 to 1, not {}", config.mmr_relevance);
            return Err(Error::file(paths.search_config, message));
        }
        Ok(Self { index: Index::open(&paths.index, options)?, model: Model::load(&paths.model, options)?, config })
    }

    /// The index, which holds the documents' texts and loads the [encoder](Index::encoder) for queries.
    pub fn index(&self) -> &Index {
        &self.index
    }

    /// The method that scored best on this corpus's validation queries.
    pub fn best_method(&self) -> Method {
        self.config.method
    }

    /// Returns up to `result_count` distinct documents for each of `queries`, in rank order.
    ///
    /// A zero vector is an empty query, and has no results. At least one query must be nonzero.
    pub fn find(&self, queries: &Vectors, result_count: usize, method: Method) -> Result<Vec<Vec<Hit>>> {
        if !(1..=MAX_RESULT_COUNT).contains(&result_count) {
            let message = format!("the number of results must be from 1 to {MAX_RESULT_COUNT}, not {result_count}");
            return Err(Error::Input(message));
        }

        if queries.count() > 0 && queries.rows().all(is_zero) {
            return Err(Error::Input("the query vector is zero, so it has no direction".into()));
        }

        let queries = queries.clone().into_normalized();
        let merge_round_robin = |candidates: &Candidates| candidates.merge_round_robin(result_count);
        match method {
            Method::Fanout => {
                let directions = self.model.run(&queries)?;
                self.index.search(&directions, self.model.shape().direction_count, result_count, merge_round_robin)
            }
            Method::Nearest => self.index.search(&queries, 1, result_count, merge_round_robin),
            Method::Mmr => self.index.search(&queries, 1, result_count.max(MMR_POOL_SIZE), |candidates| {
                candidates.rerank_mmr(result_count, self.config.mmr_relevance)
            }),
        }
    }
}
