//! Decodes every text that a user supplies.
//!
//! Text is UTF-8, or UTF-16 if it starts with a byte-order mark. The mark is removed, and line endings are normalized to
//! `\n`, as in Python's text mode. Input is decoded in chunks, so invalid input is rejected without reading all of it.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::files::read_prefix;
use crate::{Error, InFile, Result};

const CHUNK_BYTES: usize = 64 << 10;
/// The number of leading bytes that [`has_binary_prefix`] examines, as in Git.
const BINARY_PROBE_BYTES: u64 = 8000;

/// A streaming decoder for a file or a pipe.
pub struct TextReader<R> {
    source: R,
    /// The name of the source in error messages.
    path: PathBuf,
    max_bytes: u64,
    read_bytes: u64,
    decoder: Decoder,
    chunk: Vec<u8>,
    /// Decoded text. The part before `text_offset` has been returned by [`Self::read_line`].
    text: String,
    text_offset: usize,
    /// The number of lines that have been removed from the start of `text`.
    removed_line_count: usize,
    /// Whether the previous chunk ended in `\r`, whose `\n` may start the next one.
    follows_carriage_return: bool,
    is_finished: bool,
}

impl TextReader<File> {
    /// Opens `path`. A file of more than `max_bytes` bytes is rejected before any of it is read.
    pub fn open(path: &Path, max_bytes: u64) -> Result<Self> {
        let file = File::open(path).in_file(path)?;
        let file_bytes = file.metadata().in_file(path)?.len();
        let mut reader = Self::new(file, path, max_bytes);
        reader.check_size(file_bytes)?;
        reader.reserve_text(file_bytes as usize)?;
        Ok(reader)
    }
}

impl<R: Read> TextReader<R> {
    /// Wraps `source`, which may yield up to `max_bytes` bytes. Error messages call it `path`.
    pub fn new(source: R, path: impl Into<PathBuf>, max_bytes: u64) -> Self {
        Self {
            source,
            path: path.into(),
            max_bytes,
            read_bytes: 0,
            decoder: UTF_8.new_decoder(),
            chunk: vec![0; CHUNK_BYTES],
            text: String::new(),
            text_offset: 0,
            removed_line_count: 0,
            follows_carriage_return: false,
            is_finished: false,
        }
    }

    /// Returns all of the remaining text.
    pub fn read_to_end(mut self) -> Result<String> {
        while !self.is_finished {
            self.decode_chunk()?;
        }
        self.text.drain(..self.text_offset);
        Ok(self.text)
    }

    /// Returns the next line without its line ending, as soon as it is complete, or `None` at the end of the input.
    pub fn read_line(&mut self) -> Result<Option<String>> {
        let mut search_offset = self.text_offset;
        while !self.is_finished && !self.text[search_offset..].contains('\n') {
            self.removed_line_count += self.text.drain(..self.text_offset).as_str().matches('\n').count();
            self.text_offset = 0;
            search_offset = self.text.len();
            self.decode_chunk()?;
        }
        let Some(line) = self.text[self.text_offset..].split_inclusive('\n').next() else { return Ok(None) };
        self.text_offset += line.len();
        Ok(Some(line.trim_end_matches('\n').into()))
    }

    /// Reads once from the source, and appends the result to `text`.
    fn decode_chunk(&mut self) -> Result<()> {
        let byte_count = match self.source.read(&mut self.chunk) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            result => result.in_file(&self.path)?,
        };
        self.is_finished = byte_count == 0;
        self.read_bytes += byte_count as u64;
        self.check_size(self.read_bytes)?;

        let capacity = self.decoder.max_utf8_buffer_length_without_replacement(byte_count);
        let mut decoded = String::with_capacity(capacity.expect("three times the chunk size fits in a usize"));
        let (result, _) = self.decoder.decode_to_string_without_replacement(
            &self.chunk[..byte_count],
            &mut decoded,
            self.is_finished,
        );

        if let Some((valid_prefix, _)) = decoded.split_once('\0') {
            self.append_text(valid_prefix)?;
            return Err(self.make_encoding_error(
                "has a NUL character, so this is binary data, UTF-32, or UTF-16 without a byte-order mark",
            ));
        }
        self.append_text(&decoded)?;
        match result {
            DecoderResult::InputEmpty => Ok(()),
            _ => Err(self.make_encoding_error(&format!("is not valid {}", self.decoder.encoding().name()))),
        }
    }

    /// Appends `decoded` to `text`, with each `\r\n` and each other `\r` replaced by `\n`.
    fn append_text(&mut self, decoded: &str) -> Result<()> {
        self.reserve_text(decoded.len())?;
        for segment in decoded.split_inclusive('\r') {
            let segment = segment.strip_prefix('\n').filter(|_| self.follows_carriage_return).unwrap_or(segment);
            self.follows_carriage_return = segment.ends_with('\r');
            self.text += segment.trim_end_matches('\r');
            if self.follows_carriage_return {
                self.text.push('\n');
            }
        }
        Ok(())
    }

    fn reserve_text(&mut self, byte_count: usize) -> Result<()> {
        self.text.try_reserve(byte_count).map_err(|error| {
            let total_bytes = self.text.len() + byte_count;
            Error::OutOfMemory(format!("{}: cannot hold {total_bytes} bytes of text: {error}", self.path.display()))
        })
    }

    fn check_size(&self, byte_count: u64) -> Result<()> {
        if byte_count <= self.max_bytes {
            return Ok(());
        }
        let message = format!("the file is larger than the limit of {} MiB; use a part of it", self.max_bytes >> 20);
        Err(Error::file(&self.path, message))
    }

    /// Creates the error for a `defect` at the end of the text that has been decoded.
    fn make_encoding_error(&self, defect: &str) -> Error {
        let line_number = self.removed_line_count + self.text.matches('\n').count() + 1;
        Error::file(&self.path, format!("line {line_number} {defect}; save the text as UTF-8"))
    }
}

/// Whether `path` starts like a binary file: with a NUL byte, and without a byte-order mark.
pub fn has_binary_prefix(path: &Path) -> Result<bool> {
    let prefix = read_prefix(path, BINARY_PROBE_BYTES)?;
    Ok(prefix.contains(&0) && Encoding::for_bom(&prefix).is_none())
}
