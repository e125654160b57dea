//! The handler for `/v1/embeddings`.

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use lowbit_text::OneOrMany;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use crate::embedding::{Truncation, embed_texts};
use crate::error::ApiError;
use crate::json_body::respond_with_json;
use crate::request::RequestFields;
use crate::state::SharedState;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    /// Little-endian `f32` values, encoded as Base64.
    Base64,
}

#[derive(Serialize)]
struct EmbeddingList {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: Value,
}

struct Embedding {
    index: usize,
    vector: Vec<f32>,
    format: EncodingFormat,
}

pub async fn create_embeddings(state: SharedState, mut fields: RequestFields) -> Result<Response, ApiError> {
    let model = state.get_encoder()?;
    // Clients that send token IDs compute them with OpenAI's tokenizer, so the IDs would be wrong for this model.
    let input = fields.take_required::<OneOrMany<String>>("input").map_err(|_| {
        ApiError::from_invalid_field("input", "expected a string or an array of strings; token IDs are not supported")
    })?;
    let format = fields.take_optional("encoding_format")?.unwrap_or(EncodingFormat::Float);
    fields.require_default("dimensions", model.encoder.dimension())?;
    fields.finish()?;

    let embedded = embed_texts(state.0.clone(), input.into(), Truncation::Reject).await?;
    let data = embedded.vectors.into_iter().enumerate().map(|(index, vector)| Embedding { index, vector, format });
    let usage = json!({ "prompt_tokens": embedded.token_count, "total_tokens": embedded.token_count });
    let body = EmbeddingList { object: "list", data: data.collect(), model: model.name.clone(), usage };
    respond_with_json(|| Ok(body)).await
}

impl Serialize for Embedding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let embedding = match self.format {
            EncodingFormat::Float => json!(self.vector),
            EncodingFormat::Base64 => {
                let bytes = Vec::from_iter(self.vector.iter().flat_map(|value| value.to_le_bytes()));
                BASE64_STANDARD.encode(bytes).into()
            }
        };
        json!({ "object": "embedding", "index": self.index, "embedding": embedding }).serialize(serializer)
    }
}
