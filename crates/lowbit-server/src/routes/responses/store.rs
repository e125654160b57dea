//! Keeps recent responses in memory, so that a request can continue one by its ID.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use axum::http::StatusCode;
use lru::LruCache;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::error::ApiError;
use crate::json_body::convert_serialization_error;

/// Each API key has its own limit, so that one user cannot evict another's responses.
const MAX_BYTES_PER_API_KEY: usize = 64 << 20;
/// An upper bound on the memory of a stored item or response apart from its JSON.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// The JSON of an input or output item. The responses of one conversation share their common items.
pub type StoredItem = Arc<RawValue>;

pub struct StoredResponse {
    /// The response object, without log-probabilities.
    pub body: Arc<RawValue>,
    /// The whole conversation before the output, including the items of previous responses.
    pub input_items: Vec<StoredItem>,
    pub output_items: Vec<StoredItem>,
}

/// The stored responses of each API key, which is identified by its index.
#[derive(Default)]
pub struct ResponseStore(Mutex<BTreeMap<Option<usize>, ResponseCache>>);

/// Evicts the least recently used responses beyond `max_bytes`.
struct ResponseCache {
    responses: LruCache<String, Arc<StoredResponse>>,
    byte_count: usize,
    max_bytes: usize,
}

impl StoredResponse {
    pub fn list_items(&self) -> impl Iterator<Item = &StoredItem> {
        self.input_items.iter().chain(&self.output_items)
    }

    /// Returns an upper bound on the response's memory. Shared items count in full, since they can outlive the others.
    fn count_bytes(&self) -> usize {
        self.list_items().chain([&self.body]).map(|json| json.get().len() + ENTRY_OVERHEAD_BYTES).sum()
    }
}

impl ResponseStore {
    pub fn insert_response(&self, api_key_index: Option<usize>, id: String, response: StoredResponse) {
        self.with_cache(api_key_index, |cache| cache.insert(id, response));
    }

    pub fn find_response(&self, api_key_index: Option<usize>, id: &str) -> Option<Arc<StoredResponse>> {
        self.with_cache(api_key_index, |cache| cache.responses.get(id).cloned())
    }

    /// Returns the response `id`. Another API key's response gives the same error as one that never existed.
    pub fn get_response(&self, api_key_index: Option<usize>, id: &str) -> Result<Arc<StoredResponse>, ApiError> {
        self.find_response(api_key_index, id).ok_or_else(|| make_not_found_error("response", id))
    }

    pub fn remove_response(&self, api_key_index: Option<usize>, id: &str) -> Result<(), ApiError> {
        self.with_cache(api_key_index, |cache| cache.remove(id)).ok_or_else(|| make_not_found_error("response", id))
    }

    fn with_cache<T>(&self, api_key_index: Option<usize>, operation: impl FnOnce(&mut ResponseCache) -> T) -> T {
        let mut caches = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        operation(caches.entry(api_key_index).or_insert_with(|| ResponseCache::new(MAX_BYTES_PER_API_KEY)))
    }
}

impl ResponseCache {
    fn new(max_bytes: usize) -> Self {
        Self { responses: LruCache::unbounded(), byte_count: 0, max_bytes }
    }

    /// Stores `response` under a new `id`. A response that exceeds `max_bytes` by itself is not stored.
    fn insert(&mut self, id: String, response: StoredResponse) {
        let response_bytes = response.count_bytes();
        if response_bytes > self.max_bytes {
            return;
        }

        self.byte_count += response_bytes;
        while self.byte_count > self.max_bytes
            && let Some((_, evicted)) = self.responses.pop_lru()
        {
            self.byte_count -= evicted.count_bytes();
        }
        self.responses.put(id, Arc::new(response));
    }

    fn remove(&mut self, id: &str) -> Option<()> {
        self.byte_count -= self.responses.pop(id)?.count_bytes();
        Some(())
    }
}

pub fn serialize_for_store(value: &impl Serialize) -> Result<StoredItem, ApiError> {
    Ok(to_raw_value(value).map_err(convert_serialization_error)?.into())
}

/// Creates the error for a missing response or item. `kind` says which it is.
pub fn make_not_found_error(kind: &str, id: &str) -> ApiError {
    let message = format!(
        "no stored {kind} has the ID {id:?}; the server keeps the most recent {} MiB of responses until it stops",
        MAX_BYTES_PER_API_KEY >> 20
    );
    ApiError::new(StatusCode::NOT_FOUND, message).with_code("previous_response_not_found")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Creates a response whose `count_bytes` is `byte_count`.
    fn create_response(byte_count: usize) -> StoredResponse {
        let body = RawValue::from_string("1".repeat(byte_count - ENTRY_OVERHEAD_BYTES)).unwrap();
        StoredResponse { body: body.into(), input_items: Vec::new(), output_items: Vec::new() }
    }

    fn list_ids(cache: &ResponseCache) -> Vec<&str> {
        cache.responses.iter().rev().map(|(id, _)| id.as_str()).collect()
    }

    #[test]
    fn least_recently_used_responses_are_evicted_at_the_limit() {
        let mut cache = ResponseCache::new(3000);
        for id in ["a", "b", "c"] {
            cache.insert(id.into(), create_response(1000));
        }
        cache.responses.get("a").unwrap();
        cache.insert("d".into(), create_response(1500));
        assert_eq!(list_ids(&cache), ["a", "d"]);

        cache.insert("oversized".into(), create_response(3001));
        cache.remove("a").unwrap();
        assert_eq!(list_ids(&cache), ["d"]);
        assert_eq!(cache.byte_count, 1500);
    }
}
