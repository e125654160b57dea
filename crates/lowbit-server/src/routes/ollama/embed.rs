//! The handlers for `/api/embed` and for its predecessor, `/api/embeddings`.

use axum::Json;
use axum::response::Response;
use lowbit_text::OneOrMany;
use serde::Serialize;
use serde_json::{Value, json};

use super::response::count_nanoseconds;
use crate::client::Client;
use crate::embedding::{EmbeddedTexts, Truncation, embed_texts};
use crate::error::ApiError;
use crate::json_body::respond_with_json;
use crate::request::RequestFields;
use crate::state::SharedState;

#[derive(Serialize)]
struct EmbedResponse {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
}

pub async fn create_embeddings(
    state: SharedState,
    client: Client,
    fields: RequestFields,
) -> Result<Response, ApiError> {
    let embedded = embed_field(&state, fields, "input").await?;
    let body = EmbedResponse {
        model: state.get_encoder()?.name.clone(),
        embeddings: embedded.vectors,
        total_duration: count_nanoseconds(client.arrival_time.elapsed()),
        load_duration: 0,
        prompt_eval_count: embedded.token_count,
    };
    respond_with_json(|| Ok(body)).await
}

pub async fn create_embedding(state: SharedState, fields: RequestFields) -> Result<Json<Value>, ApiError> {
    if fields.get("prompt").is_some_and(Value::is_array) {
        return Err(ApiError::from_invalid_field("prompt", "expected a string; use /api/embed for several texts"));
    }
    let embedded = embed_field(&state, fields, "prompt").await?;
    Ok(Json(json!({ "embedding": embedded.vectors.concat() })))
}

/// Embeds the text or the texts in the field `name`. Without any, a request only asks ollama to load the model.
async fn embed_field(state: &SharedState, mut fields: RequestFields, name: &str) -> Result<EmbeddedTexts, ApiError> {
    let encoder = &state.get_encoder()?.encoder;
    let texts = Vec::<String>::from(fields.take_optional::<OneOrMany<_>>(name)?.unwrap_or_default());
    let allows_truncation = fields.take_optional("truncate")?.unwrap_or(true);
    fields.require_default("dimensions", encoder.dimension())?;
    // The options are for sampling and for loading the model, so none can change an embedding.
    fields.take_object("options")?;
    fields.finish()?;

    if texts.is_empty() || texts == [""] {
        return Ok(EmbeddedTexts { vectors: Vec::new(), token_count: 0 });
    }
    let truncation = if allows_truncation { Truncation::Allow } else { Truncation::Reject };
    embed_texts(state.0.clone(), texts, truncation).await
}
