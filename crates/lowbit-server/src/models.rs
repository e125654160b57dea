//! The models that a server hosts.

use lowbit_fanout::{Encoder, Search};
use lowbit_llm::{Engine, ModelSpec, WeightSummary};
use lowbit_text::{ChatTemplate, SamplingParams};

/// The models behind the routes. A route whose model is absent responds with status 404.
#[derive(Default)]
pub struct ServedModels {
    /// The model for the routes that generate or tokenize text.
    pub language_model: Option<ServedLanguageModel>,
    /// The model for `/v1/embeddings` and `/api/embed`.
    pub encoder: Option<ServedEncoder>,
    /// The index and model for `/v1/fanout`.
    pub search: Option<ServedSearch>,
}

/// A language model and its running engine.
pub struct ServedLanguageModel {
    /// The `model` field of responses.
    pub name: String,
    /// The architecture, which ollama's routes report.
    pub spec: ModelSpec,
    /// The sizes and formats of the weights, which ollama's routes report.
    pub weight_summary: WeightSummary,
    /// The engine that schedules and runs generation requests.
    pub engine: Engine,
    /// The chat template. A base model has none, and supports only `/v1/completions`.
    pub chat_template: Option<ChatTemplate>,
    /// The values of the sampling parameters that a request does not set.
    pub default_sampling: SamplingParams,
    /// Whether to [disable speculative decoding](lowbit_text::GenerateOptions::no_speculation).
    pub no_speculation: bool,
}

/// A sentence embedding model.
pub struct ServedEncoder {
    /// The `model` field of responses.
    pub name: String,
    /// The model that computes embeddings.
    pub encoder: Encoder,
}

/// A fan-out search index.
pub struct ServedSearch {
    /// The index and its trained fan-out model.
    pub search: Search,
    /// The model that embeds text queries. Without it, every query must be a vector.
    pub query_encoder: Option<Encoder>,
}
