//! Tests of decoding text.

use std::fs::{self, File};
use std::io::{self, Read};

use lowbit_formats::files::{MAX_TEXT_BYTES, read_json, read_text};
use lowbit_formats::text::TextReader;

const TEXT: &str = "caf\u{e9}\r\n\u{1f426}\r\rlast\n";
const NORMALIZED_TEXT: &str = "caf\u{e9}\n\u{1f426}\n\nlast\n";

/// Returns one byte for each read, which splits every multibyte sequence.
struct SingleByteReader<'a>(&'a [u8]);

impl Read for SingleByteReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(&mut buffer[..1])
    }
}

fn create_reader<R: Read>(source: R) -> TextReader<R> {
    TextReader::new(source, "input", MAX_TEXT_BYTES)
}

fn encode_utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

fn read_lines(source: impl Read) -> lowbit_formats::Result<Vec<String>> {
    let mut reader = create_reader(source);
    std::iter::from_fn(|| reader.read_line().transpose()).collect()
}

#[test]
fn byte_order_mark_selects_the_encoding_for_any_chunk_size() {
    let marked_text = format!("\u{feff}{TEXT}");
    for bytes in [
        TEXT.into(),
        marked_text.clone().into(),
        encode_utf16(&marked_text, u16::to_le_bytes),
        encode_utf16(&marked_text, u16::to_be_bytes),
    ] {
        assert_eq!(create_reader(&bytes[..]).read_to_end().unwrap(), NORMALIZED_TEXT);
        assert_eq!(create_reader(SingleByteReader(&bytes)).read_to_end().unwrap(), NORMALIZED_TEXT);
        assert_eq!(read_lines(&bytes[..]).unwrap(), Vec::from_iter(NORMALIZED_TEXT.lines()));
        assert_eq!(read_lines(SingleByteReader(&bytes)).unwrap(), Vec::from_iter(NORMALIZED_TEXT.lines()));
    }
    assert_eq!(read_lines(&b"a\nb"[..]).unwrap(), ["a", "b"]);
}

#[test]
fn invalid_text_error_has_the_file_the_line_and_the_remedy() {
    let unpaired_surrogate = [encode_utf16("\u{feff}a\nb", u16::to_le_bytes), vec![0x00, 0xD8, b'c', 0]].concat();
    let utf32 = Vec::from_iter("\u{feff}a".chars().flat_map(|character| u32::from(character).to_le_bytes()));
    for (bytes, expected) in [
        (&b"a\r\nb\rcaf\xE9\nd\0"[..], "input: line 3 is not valid UTF-8"),
        (b"a\n\xF0\x9F", "input: line 2 is not valid UTF-8"),
        (b"a\n\nb\0\n\xE9", "input: line 3 has a NUL character"),
        (&encode_utf16("a\nb", u16::to_le_bytes), "input: line 1 has a NUL character"),
        (&utf32, "input: line 1 has a NUL character"),
        (&unpaired_surrogate, "input: line 2 is not valid UTF-16LE"),
    ] {
        for error in [create_reader(bytes).read_to_end().unwrap_err(), read_lines(SingleByteReader(bytes)).unwrap_err()]
        {
            let message = error.to_string();
            assert!(message.starts_with(expected) && message.ends_with("save the text as UTF-8"), "{message}");
        }
    }
}

#[test]
fn line_is_returned_without_waiting_for_more_input() {
    struct FailingReader;
    impl Read for FailingReader {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::WouldBlock.into())
        }
    }
    assert_eq!(create_reader(b"a\r".chain(FailingReader)).read_line().unwrap().unwrap(), "a");
}

#[test]
fn size_limit_applies_to_a_file_before_reading_and_to_an_endless_stream() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("sparse.txt");
    // Reading this file would report its NUL bytes instead.
    File::create(&path).unwrap().set_len(MAX_TEXT_BYTES + 1).unwrap();
    assert!(read_text(&path).unwrap_err().to_string().contains("larger than the limit of 256 MiB"));

    let error = TextReader::new(io::repeat(b'a'), "input", 1 << 20).read_to_end().unwrap_err();
    assert!(error.to_string().contains("larger than the limit of 1 MiB"), "{error}");
}

#[test]
fn json_may_be_utf16() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("config.json");
    fs::write(&path, encode_utf16("\u{feff}[1,\r\n2]", u16::to_le_bytes)).unwrap();
    assert_eq!(read_json::<Vec<u32>>(&path).unwrap(), [1, 2]);
}
