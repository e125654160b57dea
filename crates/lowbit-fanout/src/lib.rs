//! Fan-out search: vector search whose results cover the different intents of an ambiguous query.
//!
//! An [`Encoder`] embeds the query, a 1-bit [`Model`] expands the embedding into several search directions, and an
//! [`Index`] retrieves the documents nearest to each direction. [`Search`] combines the model and the index.

#![forbid(unsafe_code)]

mod corpus;
mod encoder;
mod index;
mod model;
mod search;
mod vectors;

pub use corpus::{Corpus, TEXT_COLUMN_HINT, parse_json_records, read_documents};
pub use encoder::{DEFAULT_ENCODER, Embeddings, Encoder};
pub use index::{Candidates, Hit, Index, IndexOrigin, MMR_POOL_SIZE};
pub use model::{
    HEAD_COUNT_HINT, Model, ModelOutput, ModelSettings, Preconditioning, Shape, TensorSpec, Weights, export_checkpoint,
    is_model_file,
};
pub use search::{Method, ModelPaths, Search, SearchConfig, SearchResult, embed_query};
pub use vectors::{Vectors, dot_product, is_zero, normalize};
