//! Stop-string matching over a stream of bytes.

use lowbit_formats::{Error, Result};
use memchr::memmem;

/// Ends a byte stream before the first stop string, and buffers any suffix that may be the start of one.
///
/// The output does not depend on how the stream is split into chunks. The stream need not be UTF-8, but if every
/// input chunk is valid UTF-8, so is every output chunk.
#[derive(Clone, Debug)]
pub struct StopStringMatcher {
    patterns: Vec<String>,
    /// Bytes that have been pushed and not yet returned.
    buffer: Vec<u8>,
    stop_string: Option<String>,
}

impl StopStringMatcher {
    /// Creates a matcher for `stop_strings`. An empty stop string is an error.
    pub fn new(stop_strings: &[String]) -> Result<Self> {
        if stop_strings.iter().any(String::is_empty) {
            return Err(Error::Input("a stop string cannot be empty".into()));
        }
        Ok(Self { patterns: stop_strings.to_vec(), buffer: Vec::new(), stop_string: None })
    }

    /// Appends `chunk` and returns the bytes that can no longer be part of a stop string.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        if self.is_stopped() {
            return Vec::new();
        }
        self.buffer.extend_from_slice(chunk);

        if let Some((start, pattern)) = self.find_first_match() {
            self.stop_string = Some(pattern.into());
            self.buffer.truncate(start);
            return self.finish();
        }

        let safe_length = find_partial_match(&self.buffer, &self.patterns).unwrap_or(self.buffer.len());
        self.buffer.drain(..safe_length).collect()
    }

    /// Returns whether a stop string has matched. After that, [`push`](Self::push) returns no bytes.
    pub fn is_stopped(&self) -> bool {
        self.stop_string.is_some()
    }

    /// Returns the stop string that has matched, if one has.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop_string.as_deref()
    }

    /// Returns the buffered bytes. Call it when the stream ends.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.buffer)
    }

    /// Returns the offset and pattern of the match that ends first, preferring the longest on a tie.
    ///
    /// Ordering by end offset is what makes the result independent of the chunking.
    fn find_first_match(&self) -> Option<(usize, &str)> {
        self.patterns
            .iter()
            .filter_map(|pattern| Some((memmem::find(&self.buffer, pattern.as_bytes())?, pattern.as_str())))
            .min_by_key(|&(start, pattern)| (start + pattern.len(), start))
    }
}

/// Returns the offset of the longest non-empty suffix of `bytes` that is a prefix of one of `patterns`.
fn find_partial_match(bytes: &[u8], patterns: &[impl AsRef<[u8]>]) -> Option<usize> {
    (0..bytes.len()).find(|&start| patterns.iter().any(|pattern| pattern.as_ref().starts_with(&bytes[start..])))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_matcher(stop_strings: &[&str]) -> StopStringMatcher {
        StopStringMatcher::new(&Vec::from_iter(stop_strings.iter().map(ToString::to_string))).unwrap()
    }

    /// Checks the output and the final state of `matcher` for every chunk size.
    fn assert_output(matcher: &StopStringMatcher, input: &[u8], expected: &[u8], is_stopped: bool) {
        for chunk_size in 1..=input.len() {
            let mut matcher = matcher.clone();
            let mut output = Vec::from_iter(input.chunks(chunk_size).flat_map(|chunk| matcher.push(chunk)));
            output.extend(matcher.finish());
            assert_eq!(output, expected, "chunk size {chunk_size}");
            assert_eq!(matcher.is_stopped(), is_stopped, "chunk size {chunk_size}");
        }
    }

    #[test]
    fn match_that_ends_first_stops_the_stream() {
        assert_output(&create_matcher(&["ENDb", "ND"]), b"aENDb", b"aE", true);
        assert_output(&create_matcher(&["D", "END"]), b"aENDb", b"a", true);
        assert_output(&create_matcher(&["xxy"]), b"xxxyz", b"x", true);
    }

    #[test]
    fn partial_match_is_returned_when_the_stream_ends() {
        assert_output(&create_matcher(&["END"]), b"aENxEN", b"aENxEN", false);
    }

    #[test]
    fn invalid_utf8_is_preserved() {
        assert_output(&create_matcher(&["é"]), b"\xff\xc3\xc3\xa9\xff", b"\xff\xc3", true);
    }

    #[test]
    fn empty_stop_string_is_rejected() {
        assert!(matches!(StopStringMatcher::new(&[String::new()]), Err(Error::Input(_))));
    }
}
