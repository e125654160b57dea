//! The handler for `/v1/fanout`.

use axum::response::Response;
use lowbit_fanout::{Vectors, embed_query};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::Client;
use crate::error::ApiError;
use crate::json_body::respond_with_json;
use crate::models::ServedSearch;
use crate::request::RequestFields;
use crate::state::SharedState;

const DEFAULT_RESULT_COUNT: usize = 10;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of numbers")]
enum Query {
    Text(String),
    Vector(Vec<f32>),
}

pub async fn search_index(state: SharedState, client: Client, mut fields: RequestFields) -> Result<Response, ApiError> {
    // The fields that identify a user are accepted, although searches are not cached.
    client.take_cache_scope(&mut fields)?;
    let job_state = state.clone();
    let job = move || {
        let model = job_state.models.search.as_ref().ok_or_else(|| ApiError::from_missing_model("fan-out index"))?;
        run_search(model, fields)
    };
    let body = state.vector_queue.reserve_slot()?.run_job(job).await?;
    respond_with_json(|| Ok(body)).await
}

fn run_search(model: &ServedSearch, mut fields: RequestFields) -> Result<Value, ApiError> {
    let query = fields.take_required("query")?;
    let result_count = fields.take_optional("k")?.unwrap_or(DEFAULT_RESULT_COUNT);
    let method = fields.take_optional("method")?.unwrap_or(model.search.best_method());
    fields.finish()?;

    let query_vector = match query {
        Query::Text(text) => embed_query(model.query_encoder.as_ref(), &text)?,
        Query::Vector(values) => {
            let dimension = values.len();
            Vectors::new(values, dimension)?
        }
    };
    let hits_per_query = model.search.find(&query_vector, result_count, method)?;
    let results = model.search.index().resolve_hits(&hits_per_query[0])?;
    Ok(json!({ "method": method, "results": results }))
}
