//! Serializes a JSON response off the connection thread, and no faster than its client reads it.

use std::io::{self, BufWriter, Write};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use lowbit_formats::Error;
use serde::Serialize;
use tokio::sync::mpsc;

use crate::blocking::spawn_response_job;
use crate::error::ApiError;

/// A body of up to this size has a `Content-Length`. A larger one is sent in chunks of this size.
const CHUNK_BYTES: usize = 64 << 10;

/// Responds with the JSON of the value that `build_body` returns.
pub async fn respond_with_json<B: Serialize>(
    build_body: impl FnOnce() -> Result<B, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let (sender, mut receiver) = mpsc::channel(1);
    let job_result = spawn_response_job(move || write_json(&build_body()?, ChunkWriter(sender)))?;
    let job_error = stream::once(job_result).filter_map(async |result| result.err().map(Err));
    let mut chunks = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(job_error).boxed();

    let first_chunk = chunks.try_next().await?.unwrap_or_default();
    let body = match chunks.try_next().await? {
        None => Body::from(first_chunk),
        Some(second_chunk) => {
            // The status has been sent by the time that a later chunk fails, so the connection is closed instead.
            let later_chunks = chunks.map_err(|_| io::Error::other("the response could not be serialized"));
            Body::from_stream(stream::iter([first_chunk, second_chunk].map(Ok)).chain(later_chunks))
        }
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

fn write_json(body: &impl Serialize, writer: ChunkWriter) -> Result<(), ApiError> {
    let mut writer = BufWriter::with_capacity(CHUNK_BYTES, writer);
    let result = serde_json::to_writer(&mut writer, body).and_then(|()| writer.flush().map_err(serde_json::Error::io));
    result.map_err(convert_serialization_error)
}

pub fn convert_serialization_error(error: serde_json::Error) -> ApiError {
    ApiError::from(if error.is_io() {
        Error::Cancelled(error.to_string())
    } else {
        Error::Runtime(format!("cannot serialize the response: {error}"))
    })
}

/// Sends each write as a chunk, and blocks while the previous chunk is unread.
struct ChunkWriter(mpsc::Sender<Bytes>);

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.blocking_send(Bytes::copy_from_slice(chunk)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A JSON array whose elements are computed while it is serialized, by the iterator that the function returns.
pub struct LazyArray<F>(pub F);

impl<F: Fn() -> I, I: Iterator<Item = Result<T, Error>>, T: Serialize> Serialize for LazyArray<F> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::{Error, SerializeSeq};

        let mut array = serializer.serialize_seq(None)?;
        for element in self.0() {
            array.serialize_element(&element.map_err(S::Error::custom)?)?;
        }
        array.end()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use axum::body::HttpBody;

    use super::*;

    #[tokio::test]
    async fn small_body_has_a_known_length() {
        let Ok(response) = respond_with_json(|| Ok([1, 2])).await else { panic!("expected a response") };
        assert_eq!(response.body().size_hint().exact(), Some("[1,2]".len() as u64));
    }

    #[tokio::test]
    async fn large_body_is_serialized_only_as_it_is_read() {
        // Each element takes two bytes, with its comma.
        const ELEMENT_COUNT: usize = 16 * CHUNK_BYTES;
        let serialized_count = Arc::new(AtomicUsize::new(0));
        let counter = serialized_count.clone();
        let list_elements = move || {
            let counter = counter.clone();
            (0..ELEMENT_COUNT).map(move |_| Ok(counter.fetch_add(1, Relaxed) % 10))
        };
        let Ok(response) = respond_with_json(|| Ok(LazyArray(list_elements))).await else {
            panic!("expected a response")
        };

        let mut chunks = response.into_body().into_data_stream();
        let mut json = Vec::new();
        while let Some(chunk) = chunks.try_next().await.unwrap() {
            json.extend(chunk);
            assert!(2 * serialized_count.load(Relaxed) <= json.len() + 4 * CHUNK_BYTES);
        }
        let elements: Vec<usize> = serde_json::from_slice(&json).unwrap();
        assert!(elements.into_iter().eq((0..ELEMENT_COUNT).map(|index| index % 10)));
    }
}
