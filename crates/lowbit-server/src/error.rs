//! Error responses, in the format of each protocol.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use lowbit_formats::Error;
use serde_json::{Value, json};

use crate::protocol::Protocol;

/// The non-standard status, introduced by nginx, for a request whose client disconnected.
const CLIENT_CLOSED_REQUEST: u16 = 499;
const CONTEXT_EXCEEDED_CODE: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The request field that caused the error.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// Creates a status 400 error about the request field `name`.
    pub fn from_invalid_field(name: &str, message: impl Display) -> Self {
        Self { param: Some(name.into()), ..Self::new(StatusCode::BAD_REQUEST, format!("{name}: {message}")) }
    }

    /// Creates a status 404 error for a model that the server does not host.
    pub fn from_missing_model(description: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("this server has no {description}")).with_code("model_not_found")
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Returns the response body, which is also the last event of a stream that fails.
    pub fn format_body(&self, protocol: Protocol) -> Value {
        match protocol {
            Protocol::OpenAi => self.format_openai_body(),
            Protocol::Anthropic => self.format_anthropic_body(),
            Protocol::Ollama => json!({ "error": self.message }),
        }
    }

    pub fn build_response(&self, protocol: Protocol) -> Response {
        let mut response = (self.status, Json(self.format_body(protocol))).into_response();
        let extra_header = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(extra_header);
        response
    }

    fn format_anthropic_body(&self) -> Value {
        let error_type = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::REQUEST_TIMEOUT => "timeout_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // Anthropic's errors have no code, so its clients recognize a context overflow by these words.
        let prefix = if self.code == Some(CONTEXT_EXCEEDED_CODE) { "prompt is too long: " } else { "" };
        json!({ "type": "error", "error": { "type": error_type, "message": format!("{prefix}{}", self.message) } })
    }

    fn format_openai_body(&self) -> Value {
        let error_type = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": error_type, "param": self.param, "code": self.code } })
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let with_status = |status| Self::new(status, error.to_string());
        let api_error = match &error {
            Error::Input(_) => with_status(StatusCode::BAD_REQUEST),
            Error::ContextExceeded { .. } => with_status(StatusCode::BAD_REQUEST).with_code(CONTEXT_EXCEEDED_CODE),
            Error::Busy { .. } => with_status(StatusCode::TOO_MANY_REQUESTS).with_code("rate_limit_exceeded"),
            Error::Cancelled(_) => {
                let status = StatusCode::from_u16(CLIENT_CLOSED_REQUEST).expect("499 is a valid status code");
                with_status(status).with_code("cancelled")
            }
            // The request is valid and may succeed on another server, so a load balancer can retry it.
            Error::OutOfMemory(_) => with_status(StatusCode::SERVICE_UNAVAILABLE).with_code("out_of_memory"),
            Error::DeviceLost(_) => with_status(StatusCode::SERVICE_UNAVAILABLE).with_code("device_lost"),
            // The response omits the path, which would reveal the server's file system layout.
            Error::File { message, .. } => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("error in a model file: {message}"))
            }
            _ => with_status(StatusCode::INTERNAL_SERVER_ERROR),
        };

        // Client errors are not logged, because their messages can quote the request.
        if api_error.status.is_server_error() {
            tracing::error!(status = api_error.status.as_u16(), %error, "request failed");
        }
        api_error
    }
}

/// The response only carries the error. The router's middleware, which knows the request's protocol, replaces it.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_variants_map_to_statuses_and_codes() {
        for (error, expected_status, expected_code) in [
            (Error::Input("invalid".into()), 400, None),
            (Error::ContextExceeded { token_count: 9, max_context_length: 8 }, 400, Some("context_length_exceeded")),
            (Error::Busy { queue_length: 1 }, 429, Some("rate_limit_exceeded")),
            (Error::Cancelled("cancelled".into()), 499, Some("cancelled")),
            (Error::Runtime("overflow".into()), 500, None),
            (Error::OutOfMemory("allocation failed".into()), 503, Some("out_of_memory")),
            (Error::DeviceLost("driver failed".into()), 503, Some("device_lost")),
        ] {
            let api_error = ApiError::from(error);
            assert_eq!(api_error.status, expected_status, "{}", api_error.message);
            assert_eq!(api_error.code, expected_code, "{}", api_error.message);
        }
    }

    #[test]
    fn file_error_response_omits_the_path() {
        let api_error = ApiError::from(Error::file("/private/chat_template.jinja", "syntax error"));
        assert_eq!(api_error.status, 500);
        assert_eq!(api_error.message, "error in a model file: syntax error");
    }
}
