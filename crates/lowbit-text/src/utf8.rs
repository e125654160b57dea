//! Decodes a stream of bytes as UTF-8.

/// Buffers the bytes of a character that is split between chunks. Invalid UTF-8 becomes U+FFFD.
#[derive(Clone, Default)]
pub struct Utf8Decoder {
    pending_bytes: Vec<u8>,
}

impl Utf8Decoder {
    /// Appends `chunk`, and returns the characters that are complete.
    pub fn push(&mut self, chunk: &[u8]) -> String {
        self.pending_bytes.extend(chunk);
        let complete_length = self.pending_bytes.len() - count_incomplete_bytes(&self.pending_bytes);
        String::from_utf8_lossy(self.pending_bytes.drain(..complete_length).as_slice()).into_owned()
    }

    /// Returns U+FFFD if the stream ends in an incomplete character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending_bytes)).into_owned()
    }
}

/// Returns the number of trailing bytes that are a valid but incomplete UTF-8 sequence.
fn count_incomplete_bytes(bytes: &[u8]) -> usize {
    let suffix = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_incomplete = str::from_utf8(suffix).is_err_and(|error| error.error_len().is_none());
    if is_incomplete { suffix.len() } else { 0 }
}
