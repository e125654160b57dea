//! Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`.

mod messages;
mod request;
mod response;

use axum::Json;
use serde_json::{Value, json};

use crate::blocking::run_blocking;
use crate::client::Client;
use crate::error::ApiError;
use crate::request::RequestFields;
use crate::state::SharedState;
pub use response::MessageAdapter;

pub async fn count_tokens(state: SharedState, client: Client, fields: RequestFields) -> Result<Json<Value>, ApiError> {
    let job = run_blocking(move || request::parse_job(state.get_language_model()?, &client, fields)).await?;
    Ok(Json(json!({ "input_tokens": job.prompt.token_ids().len() })))
}
