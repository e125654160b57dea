//! OpenAI's Responses API, at `/v1/responses`.

mod adapter;
mod input;
mod output;
mod request;
mod store;
mod tools;

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use serde_json::{Value, json};

use crate::blocking::run_blocking;
use crate::client::Client;
use crate::error::ApiError;
use crate::json_body::respond_with_json;
use crate::request::RequestFields;
use crate::state::SharedState;
pub use adapter::ResponseAdapter;
use request::ParsedRequest;
pub use store::ResponseStore;

pub async fn get_response(state: SharedState, client: Client, Path(id): Path<String>) -> Result<Response, ApiError> {
    let response = state.response_store.get_response(client.api_key_index, &id)?;
    respond_with_json(move || Ok(response.body.clone())).await
}

pub async fn delete_response(
    state: SharedState,
    client: Client,
    Path(id): Path<String>,
) -> Result<Json<Value>, ApiError> {
    state.response_store.remove_response(client.api_key_index, &id)?;
    Ok(Json(json!({ "id": id, "object": "response", "deleted": true })))
}

pub async fn count_input_tokens(
    state: SharedState,
    client: Client,
    fields: RequestFields,
) -> Result<Json<Value>, ApiError> {
    let count_tokens = move || Ok(ParsedRequest::from_fields(&state, &client, fields)?.job.prompt.token_ids().len());
    Ok(Json(json!({ "object": "response.input_tokens", "input_tokens": run_blocking(count_tokens).await? })))
}
