//! The API families that the server implements.

use std::convert::Infallible;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;

/// The API that a request belongs to, which determines the format of its errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    OpenAi,
    Anthropic,
    Ollama,
}

impl<S: Sync> FromRequestParts<S> for Protocol {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let path = parts.uri.path();
        // Anthropic's clients share `/v1/models` with OpenAI's, but send a header of their own.
        Ok(if path.starts_with("/api/") {
            Self::Ollama
        } else if path.starts_with("/v1/messages") || parts.headers.contains_key("anthropic-version") {
            Self::Anthropic
        } else {
            Self::OpenAi
        })
    }
}
