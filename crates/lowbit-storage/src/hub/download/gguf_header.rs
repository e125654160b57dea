//! Reads the header of a GGUF model before its files are downloaded.

use std::path::{Path, PathBuf};

use lowbit_formats::Result;
use lowbit_formats::gguf::Gguf;

use super::Downloader;
use super::client::RemoteFile;
use super::range_reader::RangeReader;

impl Downloader<'_> {
    /// Returns the combined header of `parts`, or `None` if the server does not report their sizes, which the header's
    /// tensor offsets are checked against. Errors name each part as `owner/name/part`.
    pub(super) fn fetch_gguf_header(&self, commit: &str, parts: &[String]) -> Result<Option<Gguf>> {
        let files = Vec::from_iter(parts.iter().map(|name| RemoteFile { commit, name }));
        let mut file_sizes = Vec::new();
        for &file in &files {
            let metadata = self.fetch_file_metadata(file).map_err(|error| self.convert_error(error))?;
            let Some(file_bytes) = metadata.byte_count else { return Ok(None) };
            file_sizes.push(file_bytes);
        }

        let paths: Vec<PathBuf> = parts.iter().map(|part| Path::new(self.model_id.repository).join(part)).collect();
        let read_part = |index: usize| {
            let file_bytes = file_sizes[index];
            let mut reader = RangeReader::new(&self.client, files[index], file_bytes, self.config.initial_backoff);
            let header = Gguf::read(&paths[index], &mut reader, file_bytes);
            reader.error.map_or(header, |error| Err(self.convert_error(error)))
        };
        Gguf::from_parts(paths.clone(), read_part).map(Some)
    }
}
