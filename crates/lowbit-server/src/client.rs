//! The identity of a request's sender, which determines whose cached prefixes the request can reuse.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use lowbit_llm::CacheScope;
use serde_json::json;

use crate::access::find_api_key_index;
use crate::error::ApiError;
use crate::request::RequestFields;
use crate::state::ServerState;

/// The axum extractor for the sender of a request.
#[derive(Clone)]
pub struct Client {
    /// The index of the request's key among the server's API keys. It is `None` on a server without keys.
    pub api_key_index: Option<usize>,
    /// When the request's headers were received.
    pub arrival_time: Instant,
}

/// The request fields that divide the users of one API key.
pub struct CacheLabels {
    pub cache_salt: Option<String>,
    pub user: Option<String>,
    pub safety_identifier: Option<String>,
}

impl FromRequestParts<Arc<ServerState>> for Client {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &Arc<ServerState>) -> Result<Self, ApiError> {
        Ok(Self { api_key_index: find_api_key_index(&state.config, &parts.headers)?, arrival_time: Instant::now() })
    }
}

impl CacheLabels {
    pub fn take_from(fields: &mut RequestFields) -> Result<Self, ApiError> {
        Ok(Self {
            cache_salt: fields.take_optional("cache_salt")?,
            user: fields.take_optional("user")?,
            safety_identifier: fields.take_optional("safety_identifier")?,
        })
    }
}

impl Client {
    /// Removes the [`CacheLabels`] from `fields`, and returns their scope.
    pub fn take_cache_scope(&self, fields: &mut RequestFields) -> Result<CacheScope, ApiError> {
        Ok(self.create_cache_scope(CacheLabels::take_from(fields)?))
    }

    /// Returns the scope that is shared only by requests with this client's API key and the same `labels`.
    pub fn create_cache_scope(&self, labels: CacheLabels) -> CacheScope {
        let CacheLabels { cache_salt, user, safety_identifier } = labels;
        // JSON delimits the parts, so that no two combinations have the same encoding.
        CacheScope::new(json!([self.api_key_index, cache_salt, user, safety_identifier]).to_string())
    }
}
