//! Extracts a request's JSON body. Handlers remove each field that they support, and then call `finish`.

use std::error::Error as _;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use http_body_util::LengthLimitError;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::unread_fields::check_unread_field;
use crate::blocking::run_blocking;
use crate::config::CLIENT_TIMEOUT;
use crate::error::ApiError;

const MAX_BODY_BYTES: usize = 4 << 20;
const MAX_IGNORED_FIELD_COUNT: usize = 512;
const UTF8_BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The fields of a JSON object that have not been parsed yet. A null field is treated as absent.
pub struct RequestFields(Map<String, Value>);

impl<S: Sync> FromRequest<S> for RequestFields {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let body = read_body(request).await?;
        let parse_body = move || {
            serde_json::from_slice(body.strip_prefix(UTF8_BYTE_ORDER_MARK).unwrap_or(&body)).map_err(|error| {
                ApiError::new(StatusCode::BAD_REQUEST, format!("the request body is not a JSON object: {error}"))
            })
        };
        run_blocking(parse_body).await.map(Self::new)
    }
}

async fn read_body(request: Request) -> Result<Bytes, ApiError> {
    match tokio::time::timeout(CLIENT_TIMEOUT, axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES)).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(error)) if error.source().is_some_and(|source| source.is::<LengthLimitError>()) => {
            let message = format!("the request body exceeds the limit of {} MiB", MAX_BODY_BYTES >> 20);
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
        }
        Ok(Err(error)) => Err(ApiError::new(StatusCode::BAD_REQUEST, format!("cannot read the request body: {error}"))),
        Err(_) => {
            let message = format!("the request body did not arrive within {CLIENT_TIMEOUT:?}");
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
        }
    }
}

impl RequestFields {
    pub fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    /// Returns the field `name` without removing it.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// Removes and parses the field `name`, if it is present.
    pub fn take_optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let parsed = self.0.remove(name).map(serde_path_to_error::deserialize).transpose();
        parsed.map_err(|error| ApiError::from_invalid_field(name, error))
    }

    /// Removes and parses the field `name`, which must be present.
    pub fn take_required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.take_optional(name)?.ok_or_else(|| ApiError::from_invalid_field(name, "this field is required"))
    }

    /// Removes the field `name`, which must be absent or equal to `default`, the only supported value.
    pub fn require_default(&mut self, name: &str, default: impl Into<Value>) -> Result<(), ApiError> {
        let default = default.into();
        if self.0.remove(name).is_some_and(|value| value != default) {
            return Err(ApiError::from_invalid_field(name, format!("only {default} is supported")));
        }
        Ok(())
    }

    /// Renames the field `alias` to `name`. If both are present, they must be equal.
    pub fn rename(&mut self, alias: &str, name: &str) -> Result<(), ApiError> {
        let Some(value) = self.0.remove(alias) else { return Ok(()) };
        if self.0.get(name).is_some_and(|other| *other != value) {
            return Err(ApiError::from_invalid_field(alias, format!("this field and {name} have different values")));
        }
        self.0.insert(name.into(), value);
        Ok(())
    }

    /// Removes the field `name`, which is a JSON object, and returns its fields.
    pub fn take_object(&mut self, name: &str) -> Result<Self, ApiError> {
        Ok(Self::new(self.take_optional(name)?.unwrap_or_default()))
    }

    /// Ignores the fields that have not been removed, unless one would change the response.
    pub fn finish(self) -> Result<(), ApiError> {
        if self.0.len() > MAX_IGNORED_FIELD_COUNT {
            let message =
                format!("the request has {} unknown fields; the limit is {MAX_IGNORED_FIELD_COUNT}", self.0.len());
            return Err(ApiError::new(StatusCode::BAD_REQUEST, message));
        }
        self.0.iter().try_for_each(|(name, value)| check_unread_field(name, value))
    }
}
