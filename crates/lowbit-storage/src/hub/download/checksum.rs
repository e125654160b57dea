//! Verifies a file against the hash in its ETag.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

const SHA1_HEX_DIGITS: usize = 40;
const SHA256_HEX_DIGITS: usize = 64;
const READ_BUFFER_BYTES: usize = 1 << 20;

/// Whether `etag` has the form of a SHA-1 or SHA-256 hash. A mirror may send an opaque ETag instead.
pub(super) fn is_checksum(etag: &str) -> bool {
    matches!(etag.len(), SHA1_HEX_DIGITS | SHA256_HEX_DIGITS) && etag.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `checksum` is the SHA-1 or SHA-256 of the file at `path`, either plain or as a Git blob. `on_read` is called
/// after each read.
pub(super) fn matches_checksum(path: &Path, checksum: &str, on_read: &dyn Fn()) -> io::Result<bool> {
    let checksum = checksum.to_ascii_lowercase();
    let git_header = format!("blob {}\0", path.metadata()?.len());
    // The form that the Hub uses is tried first.
    if checksum.len() == SHA1_HEX_DIGITS {
        return Ok(hash_file::<Sha1>(&git_header, path, on_read)? == checksum
            || hash_file::<Sha1>("", path, on_read)? == checksum);
    }
    Ok(hash_file::<Sha256>("", path, on_read)? == checksum
        || hash_file::<Sha256>(&git_header, path, on_read)? == checksum)
}

/// Returns the lowercase hexadecimal hash of `prefix` followed by the file's contents.
fn hash_file<D: Digest>(prefix: &str, path: &Path, on_read: &dyn Fn()) -> io::Result<String> {
    let mut hasher = D::new_with_prefix(prefix);
    let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, File::open(path)?);
    loop {
        let bytes = reader.fill_buf()?;
        if bytes.is_empty() {
            return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect());
        }
        hasher.update(bytes);
        let byte_count = bytes.len();
        reader.consume(byte_count);
        on_read();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_match_git_hash_object_sha1sum_and_sha256sum() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for checksum in [
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "f572d396fae9206628714fb2ce00f72e94f2258f",
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
            "2cf8d83d9ee29543b34a87727421fdecb7e3f3a183d337639025de576db9ebb4",
        ] {
            for (contents, expected) in [("hello\n", true), ("hellO\n", false)] {
                std::fs::write(&file, contents).unwrap();
                assert_eq!(matches_checksum(file.path(), checksum, &|| {}).unwrap(), expected, "{checksum}");
            }
        }
    }
}
