//! Downloads one file into a blob: in parallel byte ranges, with retries, resumption and checksum verification.

use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread;

use super::checksum::{is_checksum, matches_checksum};
use super::client::{FileMetadata, HubClient, MAX_CONNECTIONS, RemoteFile};
use super::config::HubConfig;
use super::error::{DownloadError, DownloadResult, InCache};
use super::partial_file::{ChunkWriter, PartialFile};
use super::retry::Backoff;

const READ_BUFFER_BYTES: usize = 256 << 10;
/// A checksum mismatch restarts the download once, since the resumed bytes may be the corrupt ones.
const MAX_VERIFICATION_ATTEMPTS: usize = 2;

/// The download of one file.
pub(super) struct Transfer<'a> {
    pub client: &'a HubClient<'a>,
    pub config: &'a HubConfig,
    pub file: RemoteFile<'a>,
    pub metadata: &'a FileMetadata,
    pub partial_file: PartialFile,
    /// Receives the number of bytes downloaded so far. It cancels the download by returning an error.
    pub report_progress: &'a (dyn Fn(u64) -> lowbit_formats::Result<()> + Sync),
    /// Is called repeatedly during checksum verification.
    pub write_heartbeat: &'a (dyn Fn() + Sync),
}

/// The state that the threads of one download attempt share.
#[derive(Default)]
struct SharedState {
    /// A mutex rather than an atomic, so that progress is reported in increasing order.
    downloaded_bytes: Mutex<u64>,
    /// Once this is set, every thread stops.
    first_error: OnceLock<DownloadError>,
}

impl Transfer<'_> {
    /// Downloads the file, verifies it and renames it to `blob_path`.
    pub fn download_to(&self, blob_path: &Path) -> DownloadResult<()> {
        let etag = &self.metadata.etag;
        if !is_checksum(etag) {
            tracing::warn!("{} cannot be verified, because its ETag {etag:?} is not a checksum", self.file.name);
            // Resumed bytes could not be verified either.
            self.partial_file.remove_files()?;
            self.download_contents()?;
            return self.partial_file.persist(blob_path);
        }

        let data_path = &self.partial_file.data_path;
        for _ in 0..MAX_VERIFICATION_ATTEMPTS {
            self.download_contents()?;
            if matches_checksum(data_path, etag, self.write_heartbeat).in_cache(data_path)? {
                return self.partial_file.persist(blob_path);
            }
            tracing::warn!("discarding the download of {}, which does not match its checksum", self.file.name);
            self.partial_file.remove_files()?;
        }
        Err(DownloadError::ChecksumMismatch { file: self.file.name.into(), expected: etag.clone() })
    }

    fn download_contents(&self) -> DownloadResult<()> {
        if let Some(byte_count) = self.metadata.byte_count {
            match self.download_chunks(byte_count) {
                Err(error @ DownloadError::RangeUnsupported) => tracing::info!(%error, "using a single request"),
                result => return result,
            }
        }
        Backoff::new(self.config.initial_backoff).run_with_retries(|| self.download_from_start())
    }

    /// Downloads the whole file in one request. This is the fallback if the size is unknown or ranges are unsupported.
    fn download_from_start(&self) -> DownloadResult<()> {
        self.partial_file.remove_files()?;
        let mut writer = self.partial_file.open_chunk(0, 0, 0)?;
        self.copy_response(None, self.metadata.byte_count, &mut writer, &SharedState::default())
    }

    /// Downloads the missing bytes of every chunk, on up to [`MAX_CONNECTIONS`] threads.
    fn download_chunks(&self, byte_count: u64) -> DownloadResult<()> {
        if !self.partial_file.data_path.exists() {
            self.partial_file.remove_files()?;
        }
        let chunk_bytes = self.config.chunk_bytes;
        let chunk_count = byte_count.div_ceil(chunk_bytes) as usize;
        let get_range = |index: usize| index as u64 * chunk_bytes..byte_count.min((index as u64 + 1) * chunk_bytes);
        let saved_counts = self.partial_file.read_state()?;
        let get_saved_bytes = |index: usize| {
            let range = get_range(index);
            saved_counts.get(index).map_or(0, |&count| count.min(range.end - range.start))
        };
        let resumed_bytes = (0..chunk_count.min(saved_counts.len())).map(get_saved_bytes).sum();
        let state = SharedState { downloaded_bytes: Mutex::new(resumed_bytes), first_error: OnceLock::new() };

        let next_index = AtomicUsize::new(0);
        let run_worker = || {
            while state.first_error.get().is_none() {
                let index = next_index.fetch_add(1, Ordering::Relaxed);
                if index >= chunk_count {
                    break;
                }
                let range = get_range(index);
                let writer = self.partial_file.open_chunk(index, range.start, get_saved_bytes(index));
                if let Err(error) = writer.and_then(|writer| self.download_chunk(range, writer, &state))
                    && let Err(error) = state.first_error.set(error)
                {
                    tracing::debug!(%error, "another chunk also failed");
                }
            }
        };
        thread::scope(|scope| {
            for _ in 0..chunk_count.min(MAX_CONNECTIONS) {
                scope.spawn(run_worker);
            }
        });
        state.first_error.into_inner().map_or(Ok(()), Err)
    }

    /// Completes the chunk that covers `range`. Each retry resumes after the last byte written.
    fn download_chunk(&self, range: Range<u64>, mut writer: ChunkWriter, state: &SharedState) -> DownloadResult<()> {
        let mut backoff = Backoff::new(self.config.initial_backoff);
        while range.start + writer.written_bytes < range.end && state.first_error.get().is_none() {
            let start = range.start + writer.written_bytes;
            let expected_bytes = Some(range.end - start);
            let is_whole_file = expected_bytes == self.metadata.byte_count;
            let request_range = (!is_whole_file).then_some(start..range.end);

            if let Err(error) = self.copy_response(request_range, expected_bytes, &mut writer, state) {
                if range.start + writer.written_bytes > start {
                    backoff.reset();
                }
                backoff.wait_for_retry(error)?;
            }
        }
        Ok(())
    }

    /// Requests `range`, or the whole file, and appends the response body to `writer`.
    fn copy_response(
        &self,
        range: Option<Range<u64>>,
        expected_bytes: Option<u64>,
        writer: &mut ChunkWriter,
        state: &SharedState,
    ) -> DownloadResult<()> {
        let body = self.client.open_file(self.file, range)?;
        if let Some(expected) = expected_bytes
            && let Some(actual) = body.content_length()
            && actual != expected
        {
            return Err(DownloadError::SizeMismatch { file: self.file.name.into(), expected, actual });
        }

        let mut reader = body.into_reader().take(expected_bytes.unwrap_or(u64::MAX));
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        while state.first_error.get().is_none() {
            let read_count = reader.read(&mut buffer).map_err(DownloadError::Interrupted)?;
            if read_count == 0 {
                if expected_bytes.is_some() && reader.limit() > 0 {
                    return Err(DownloadError::Interrupted(io::ErrorKind::UnexpectedEof.into()));
                }
                break;
            }
            writer.append_bytes(&buffer[..read_count])?;

            let mut downloaded_bytes = state.downloaded_bytes.lock().expect("the progress callback panicked");
            *downloaded_bytes += read_count as u64;
            (self.report_progress)(*downloaded_bytes).map_err(DownloadError::Cancelled)?;
        }
        Ok(())
    }
}
