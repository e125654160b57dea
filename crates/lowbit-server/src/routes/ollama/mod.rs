//! ollama's API, under `/api`.

mod embed;
mod models;
mod request;
mod response;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::chat::respond_to_chat;
use crate::client::Client;
use crate::error::ApiError;
use crate::request::RequestFields;
use crate::state::SharedState;
pub use embed::{create_embedding, create_embeddings};
pub use models::{get_version, list_models, show_model};
use request::{ChatRoute, GenerateRoute, Route};
use response::OllamaAdapter;

pub async fn create_chat(state: SharedState, client: Client, fields: RequestFields) -> Result<Response, ApiError> {
    let is_empty = fields.get("messages").is_none_or(|messages| *messages == json!([]));
    respond_to_route::<ChatRoute>(state, client, fields, is_empty).await
}

pub async fn create_generation(
    state: SharedState,
    client: Client,
    fields: RequestFields,
) -> Result<Response, ApiError> {
    let is_empty = fields.get("prompt").is_none_or(|prompt| prompt == "");
    respond_to_route::<GenerateRoute>(state, client, fields, is_empty).await
}

/// Generates a response. An empty request only asks ollama to load the model, which is already loaded here.
async fn respond_to_route<R: Route>(
    state: SharedState,
    client: Client,
    fields: RequestFields,
    is_empty: bool,
) -> Result<Response, ApiError> {
    if is_empty {
        let model_name = &state.get_language_model()?.name;
        return Ok(Json(response::format_load_response::<R>(model_name)).into_response());
    }
    respond_to_chat::<OllamaAdapter<R>>(state, client, fields).await
}
