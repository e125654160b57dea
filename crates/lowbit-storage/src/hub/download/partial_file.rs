//! An incomplete download on disk: a data file, and a state file that makes it resumable.
//!
//! The state file has one little-endian `u64` for each chunk, the number of its bytes that have been written. Neither
//! file is synced during the download. If a crash leaves them inconsistent, checksum verification fails and the
//! download restarts.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::cache::{create_parent_directory, remove_if_exists};
use super::error::{DownloadResult, InCache};

const STATE_ENTRY_BYTES: usize = size_of::<u64>();

pub(super) struct PartialFile {
    pub data_path: PathBuf,
    state_path: PathBuf,
}

impl PartialFile {
    /// Names both files after `blob_path` and `tag`. `hf cache prune` recognizes their `.incomplete` extension.
    pub fn new(blob_path: &Path, tag: &str) -> Self {
        Self {
            data_path: blob_path.with_added_extension(format!("{tag}.incomplete")),
            state_path: blob_path.with_added_extension(format!("{tag}-state.incomplete")),
        }
    }

    /// Returns the saved byte count of each chunk, in order. Chunks that were never started may be missing at the end.
    pub fn read_state(&self) -> DownloadResult<Vec<u64>> {
        let mut bytes = Vec::new();
        open_or_create(&self.state_path)
            .and_then(|mut file| file.read_to_end(&mut bytes))
            .in_cache(&self.state_path)?;
        Ok(bytes.as_chunks::<STATE_ENTRY_BYTES>().0.iter().map(|&entry| u64::from_le_bytes(entry)).collect())
    }

    /// Opens a writer that continues chunk `chunk_index`, which starts at `chunk_start` and has `written_bytes` so far.
    pub fn open_chunk(
        &self,
        chunk_index: usize,
        chunk_start: u64,
        written_bytes: u64,
    ) -> DownloadResult<ChunkWriter<'_>> {
        let mut data_file = open_or_create(&self.data_path).in_cache(&self.data_path)?;
        data_file.seek(SeekFrom::Start(chunk_start + written_bytes)).in_cache(&self.data_path)?;
        let state_file = open_or_create(&self.state_path).in_cache(&self.state_path)?;
        Ok(ChunkWriter { partial_file: self, data_file, state_file, chunk_index, written_bytes })
    }

    /// Syncs the data file and renames it to `blob_path`.
    pub fn persist(&self, blob_path: &Path) -> DownloadResult<()> {
        open_or_create(&self.data_path).and_then(|file| file.sync_all()).in_cache(&self.data_path)?;
        fs::rename(&self.data_path, blob_path).in_cache(blob_path)?;
        self.remove_files()
    }

    pub fn remove_files(&self) -> DownloadResult<()> {
        remove_if_exists(&self.state_path).in_cache(&self.state_path)?;
        remove_if_exists(&self.data_path).in_cache(&self.data_path)
    }
}

/// Appends to one chunk. Each writer has its own file handles, so chunks can be written concurrently.
pub(super) struct ChunkWriter<'a> {
    partial_file: &'a PartialFile,
    data_file: File,
    state_file: File,
    chunk_index: usize,
    pub written_bytes: u64,
}

impl ChunkWriter<'_> {
    pub fn append_bytes(&mut self, bytes: &[u8]) -> DownloadResult<()> {
        self.data_file.write_all(bytes).in_cache(&self.partial_file.data_path)?;
        self.written_bytes += bytes.len() as u64;

        let state_path = &self.partial_file.state_path;
        self.state_file.seek(SeekFrom::Start((self.chunk_index * STATE_ENTRY_BYTES) as u64)).in_cache(state_path)?;
        self.state_file.write_all(&self.written_bytes.to_le_bytes()).in_cache(state_path)
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    create_parent_directory(path)?;
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}
