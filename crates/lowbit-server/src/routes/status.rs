//! The read-only routes: `/health`, `/metrics` and `/v1/models`.

use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use lowbit_formats::Error;
use serde_json::{Value, json};

use crate::client::Client;
use crate::error::ApiError;
use crate::protocol::Protocol;
use crate::state::{ServerState, SharedState};

const OPENMETRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn get_health(state: SharedState) -> Result<Json<Value>, ApiError> {
    let make_unavailable_error = |message: &str| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message);
    // The route needs no API key, so its messages omit the driver's details, which are in the log.
    match state.models.language_model.as_ref().map_or(Ok(()), |model| model.engine.check_health()) {
        Ok(()) => {}
        Err(Error::DeviceLost(_)) => {
            return Err(make_unavailable_error("the language model's device has failed").with_code("device_lost"));
        }
        Err(error) => return Err(make_unavailable_error(&error.to_string())),
    }
    if state.has_encoder_failed.load(Relaxed) {
        return Err(make_unavailable_error("the encoder's device has failed").with_code("device_lost"));
    }
    Ok(Json(json!({ "status": "ok" })))
}

pub async fn get_metrics(state: SharedState, client: Client) -> Result<impl IntoResponse, ApiError> {
    // Differences between the token counters reveal the length of each user's prompts and outputs.
    if client.api_key_index.is_some_and(|index| index > 0) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "only the server's first API key can read the metrics"));
    }
    let engine_stats = state.models.language_model.as_ref().map(|model| model.engine.stats());
    let text = state.metrics.encode_text(engine_stats);
    let text = text.map_err(|error| Error::Runtime(format!("cannot encode the metrics: {error}")))?;
    Ok(([(header::CONTENT_TYPE, OPENMETRICS_CONTENT_TYPE)], text))
}

pub async fn list_models(state: SharedState, protocol: Protocol) -> Json<Value> {
    let models = describe_models(&state, protocol);
    if protocol == Protocol::Anthropic {
        let [first_id, last_id] = [models.first(), models.last()].map(|model| model.map(|model| &model["id"]));
        return Json(json!({ "data": models, "has_more": false, "first_id": first_id, "last_id": last_id }));
    }
    Json(json!({ "object": "list", "data": models }))
}

pub async fn get_model(
    state: SharedState,
    protocol: Protocol,
    Path(name): Path<String>,
) -> Result<Json<Value>, ApiError> {
    let model = describe_models(&state, protocol).into_iter().find(|model| model["id"] == name);
    model.map(Json).ok_or_else(|| ApiError::from_missing_model("model with that name"))
}

/// Returns the protocol's model object for the language model and for the encoder, if they are loaded.
fn describe_models(state: &ServerState, protocol: Protocol) -> Vec<Value> {
    let describe_model = |name: &str, max_context_length: usize| match protocol {
        Protocol::Anthropic => json!({
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": state.format_start_time(),
            "lifecycle": "active",
            "max_input_tokens": max_context_length,
        }),
        Protocol::OpenAi | Protocol::Ollama => json!({
            "id": name,
            "object": "model",
            "created": state.start_timestamp,
            "owned_by": "lowbit",
            "max_model_len": max_context_length,
        }),
    };

    let mut models = Vec::new();
    if let Some(model) = &state.models.language_model {
        models.push(describe_model(&model.name, model.engine.max_context_length()));
    }
    if let Some(model) = &state.models.encoder {
        models.push(describe_model(&model.name, model.encoder.max_sequence_length()));
    }
    models
}
