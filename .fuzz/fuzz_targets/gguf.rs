//! Fuzzes the GGUF header parser. It must not panic, allocate out of proportion to its input, or return a tensor that
//! is outside the file.
//!
//! ```sh
//! mkdir -p .fuzz/corpus/gguf && cp tests/fixtures/gguf-blocks/blocks.gguf .fuzz/corpus/gguf
//! cargo fuzz run --fuzz-dir .fuzz --sanitizer none gguf -- -max_total_time=60 -max_len=8192 -rss_limit_mb=256
//! ```

#![no_main]

use std::path::Path;

use lowbit_formats::gguf::Gguf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file_bytes = bytes.len() as u64;
    let Ok(gguf) = Gguf::read(Path::new("fuzz.gguf"), bytes, file_bytes) else { return };

    assert!(gguf.tensors.iter().map(|tensor| tensor.padded_bytes).sum::<u64>() <= file_bytes);
    for tensor in gguf.tensors {
        assert!(tensor.padded_bytes > 0 && tensor.offset + tensor.padded_bytes <= file_bytes);
        assert!(tensor.offset.is_multiple_of(tensor.alignment) && tensor.shape.iter().product::<usize>() > 0);
    }
});
