//! Computes embeddings for every protocol, in slices that take turns with those of other requests.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lowbit_fanout::Embeddings;
use lowbit_formats::Result;

use crate::error::ApiError;
use crate::state::ServerState;

const MAX_INPUT_COUNT: usize = 2048;

/// What happens to a text that exceeds the encoder's maximum sequence length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Truncation {
    Allow,
    Reject,
}

pub struct EmbeddedTexts {
    pub vectors: Vec<Vec<f32>>,
    /// The total number of tokens after truncation.
    pub token_count: usize,
}

/// Embeds each of `texts`, which are the request's `input`. A disconnect cancels the slices that have not started.
pub async fn embed_texts(
    state: Arc<ServerState>,
    texts: Vec<String>,
    truncation: Truncation,
) -> Result<EmbeddedTexts, ApiError> {
    let encoder = &state.get_encoder()?.encoder;
    if !(1..=MAX_INPUT_COUNT).contains(&texts.len()) || texts.iter().any(|text| text.trim().is_empty()) {
        let message = format!("expected 1 to {MAX_INPUT_COUNT} non-empty strings");
        return Err(ApiError::from_invalid_field("input", message));
    }

    let mut queue_slot = state.vector_queue.reserve_slot()?;
    let mut embedded = EmbeddedTexts { vectors: Vec::new(), token_count: 0 };
    for slice in Vec::from_iter(encoder.split_into_slices(&texts)) {
        let job_state = state.clone();
        let job_texts = slice.to_vec();
        let embeddings = queue_slot.run_job(move || embed_slice(&job_state, &job_texts)).await?;

        if embeddings.truncated_count > 0 && truncation == Truncation::Reject {
            let max_length = encoder.max_sequence_length();
            let message =
                format!("one or more texts exceed the encoder's maximum sequence length of {max_length} tokens");
            return Err(ApiError::from_invalid_field("input", message).with_code("context_length_exceeded"));
        }
        embedded.vectors.extend(embeddings.vectors.rows().map(<[f32]>::to_vec));
        embedded.token_count += embeddings.token_count;
    }
    Ok(embedded)
}

/// Embeds `texts`, and records whether the encoder still works.
fn embed_slice(state: &ServerState, texts: &[String]) -> Result<Embeddings, ApiError> {
    let encoder = &state.get_encoder()?.encoder;
    let result = encoder.embed(texts);
    // If even a minimal text fails, the cause is the device and not the request.
    let has_failed = result.is_err() && encoder.embed(&["a"]).is_err();
    state.has_encoder_failed.store(has_failed, Relaxed);
    Ok(result?)
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::future::{Either, select};
    use lowbit_compute::CpuOptions;
    use lowbit_fanout::Encoder;

    use super::*;
    use crate::{ServedEncoder, ServedModels, ServerConfig};

    #[tokio::test]
    async fn short_request_runs_between_the_slices_of_an_earlier_long_one() {
        let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/fanout/bert");
        let encoder =
            Encoder::load(directory, &CpuOptions { threads: Some(1), ..CpuOptions::default() }, None).unwrap();
        let texts = Vec::from_iter((0..400).map(|index| "a ".repeat(1 + index % 60)));
        assert!(encoder.split_into_slices(&texts).count() >= 4);
        let expected = encoder.embed(&texts).unwrap();

        let encoder = Some(ServedEncoder { name: "bert".into(), encoder });
        let state = Arc::new(ServerState::new(ServedModels { encoder, ..Default::default() }, ServerConfig::default()));
        let long_request = pin!(embed_texts(state.clone(), texts, Truncation::Reject));
        let short_request = pin!(embed_texts(state, vec!["a".into()], Truncation::Reject));

        // `select` polls the long request first, so it is the first in the queue.
        let Either::Right((Ok(_), long_request)) = select(long_request, short_request).await else {
            panic!("expected the short request to succeed first")
        };
        let Ok(actual) = long_request.await else { panic!("expected the long request to succeed") };
        assert!(actual.vectors.iter().eq(expected.vectors.rows()));
        assert_eq!(actual.token_count, expected.token_count);
    }
}
