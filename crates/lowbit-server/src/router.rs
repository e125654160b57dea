//! The route table, and the middleware that every request passes through.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};

use crate::access::authorize_request;
use crate::chat::respond_to_chat;
use crate::error::ApiError;
use crate::protocol::Protocol;
use crate::routes::{anthropic, chat, completions, embeddings, fanout, ollama, page, responses, status, tokenize};
use crate::state::{ServerState, SharedState};

pub fn build_router(state: ServerState) -> Router {
    let state = Arc::new(state);
    Router::new()
        .route("/", get(page::get_chat_page))
        .route("/chat.js", get(page::get_chat_script))
        .route("/health", get(status::get_health))
        .route("/metrics", get(status::get_metrics))
        .route("/v1/models", get(status::list_models))
        .route("/v1/models/{*name}", get(status::get_model))
        .route("/tokenize", post(tokenize::tokenize_text))
        .route("/detokenize", post(tokenize::detokenize_ids))
        .route("/v1/fanout", post(fanout::search_index))
        // OpenAI
        .route("/v1/chat/completions", post(respond_to_chat::<chat::ChatCompletionAdapter>))
        .route("/v1/completions", post(completions::create_completion))
        .route("/v1/embeddings", post(embeddings::create_embeddings))
        .route("/v1/responses", post(respond_to_chat::<responses::ResponseAdapter>))
        .route("/v1/responses/input_tokens", post(responses::count_input_tokens))
        .route("/v1/responses/{id}", get(responses::get_response).delete(responses::delete_response))
        // Anthropic
        .route("/v1/messages", post(respond_to_chat::<anthropic::MessageAdapter>))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        // ollama
        .route("/api/chat", post(ollama::create_chat))
        .route("/api/generate", post(ollama::create_generation))
        .route("/api/embed", post(ollama::create_embeddings))
        .route("/api/embeddings", post(ollama::create_embedding))
        .route("/api/tags", get(ollama::list_models))
        .route("/api/ps", get(ollama::list_models))
        .route("/api/show", post(ollama::show_model))
        .route("/api/version", get(ollama::get_version))
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("no route matches the path {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not support the method {method}", uri.path()),
            )
        })
        .layer(from_fn_with_state(state.clone(), handle_request))
        .with_state(state)
}

/// Authorizes `request`, runs its handler, formats any error, and counts and logs the response's status.
async fn handle_request(state: SharedState, protocol: Protocol, request: Request, next: Next) -> Response {
    let method = request.method().clone();
    // The query string is not logged, because a client could put a prompt or a key in it.
    let path = request.uri().path().to_owned();

    let mut response = match authorize_request(&state.config, &request) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response = error.build_response(protocol);
    }

    state.metrics.record_response(response.status());
    tracing::info!(%method, path, status = response.status().as_u16(), "response started");
    response
}
