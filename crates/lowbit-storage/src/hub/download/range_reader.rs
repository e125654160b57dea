//! Reads the start of a remote file with range requests, without writing to the cache.

use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use super::client::{HubClient, RemoteFile};
use super::error::{DownloadError, DownloadResult};
use super::retry::Backoff;

/// The size of the first request. Each further request doubles the number of bytes that have been fetched.
pub(super) const INITIAL_RANGE_BYTES: u64 = 256 << 10;

/// A reader that fetches at most twice the bytes that its caller consumes, in a logarithmic number of requests.
pub(super) struct RangeReader<'a> {
    client: &'a HubClient<'a>,
    file: RemoteFile<'a>,
    file_bytes: u64,
    initial_backoff: Duration,
    /// The unread part of the last response.
    body: Box<dyn Read>,
    /// The file offset at which `body` ends.
    body_end: u64,
    /// The cause of a failed read, which [`Read`] can report only as an I/O error.
    pub error: Option<DownloadError>,
}

impl<'a> RangeReader<'a> {
    pub fn new(client: &'a HubClient<'a>, file: RemoteFile<'a>, file_bytes: u64, initial_backoff: Duration) -> Self {
        Self { client, file, file_bytes, initial_backoff, body: Box::new(io::empty()), body_end: 0, error: None }
    }

    fn read_with_requests(&mut self, buffer: &mut [u8]) -> DownloadResult<usize> {
        loop {
            let read_count = self.body.read(buffer).map_err(DownloadError::Interrupted)?;
            if read_count > 0 || buffer.is_empty() || self.body_end == self.file_bytes {
                return Ok(read_count);
            }
            self.request_next_range()?;
        }
    }

    fn request_next_range(&mut self) -> DownloadResult<()> {
        let range = self.body_end..(2 * self.body_end).max(INITIAL_RANGE_BYTES).min(self.file_bytes);
        match Backoff::new(self.initial_backoff).run_with_retries(|| self.fetch_range(&range)) {
            // Dropping the reader closes the connection, so the rest of the file is still not transferred.
            Err(DownloadError::RangeUnsupported) if range.start == 0 => {
                self.body = Box::new(self.client.open_file(self.file, None)?.into_reader());
                self.body_end = self.file_bytes;
            }
            bytes => {
                self.body = Box::new(io::Cursor::new(bytes?));
                self.body_end = range.end;
            }
        }
        Ok(())
    }

    fn fetch_range(&self, range: &Range<u64>) -> DownloadResult<Vec<u8>> {
        let body = self.client.open_file(self.file, Some(range.clone()))?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        body.into_reader().read_exact(&mut bytes).map_err(DownloadError::Interrupted)?;
        Ok(bytes)
    }
}

impl Read for RangeReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with_requests(buffer).map_err(|error| io::Error::other(self.error.insert(error).to_string()))
    }
}
