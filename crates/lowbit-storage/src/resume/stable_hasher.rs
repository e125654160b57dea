//! The hash function for keys that are stored on disk.

use std::hash::Hasher;
use std::path::{Component, Path};
use std::time::SystemTime;

use siphasher::sip::SipHasher13;

/// Terminates a string. It never occurs in UTF-8.
const STRING_TERMINATOR: u8 = 0xFF;
const NANOSECONDS_PER_SECOND: i128 = 1_000_000_000;

/// SipHash-1-3 with a zero key, over an explicit encoding of each value.
///
/// Both the algorithm of `DefaultHasher` and the bytes that `Hash` implementations write may change with any Rust
/// release. The encodings here are a stored format. They equal those of Rust 1.100 on 64-bit Unix, with which the first
/// release named its cached models.
#[derive(Default)]
pub struct StableHasher(SipHasher13);

impl StableHasher {
    /// Adds an integer, a length or an enum discriminant.
    pub fn write_u64(&mut self, value: u64) {
        self.0.write(&value.to_le_bytes());
    }

    /// Adds `bytes`, preceded by their length.
    pub fn write_bytes(&mut self, bytes: &[u8]) {
        self.write_u64(bytes.len() as u64);
        self.0.write(bytes);
    }

    /// Adds `text`, followed by a terminator.
    pub fn write_str(&mut self, text: &str) {
        self.0.write(text.as_bytes());
        self.0.write(&[STRING_TERMINATOR]);
    }

    /// Adds the components of `path`, followed by a checksum of their lengths.
    pub fn write_path(&mut self, path: &Path) {
        let mut length_checksum = 0u64;
        for component in path.components().filter(|component| *component != Component::RootDir) {
            let bytes = component.as_os_str().as_encoded_bytes();
            self.0.write(bytes);
            length_checksum = length_checksum.wrapping_add(bytes.len() as u64).rotate_right(2);
        }
        self.write_u64(length_checksum);
    }

    /// Adds a file's modification time, which is `None` on a platform that does not record it.
    pub fn write_modified_time(&mut self, time: Option<SystemTime>) {
        self.write_u64(time.is_some().into());
        let Some(time) = time else { return };
        let nanoseconds = match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(duration) => duration.as_nanos() as i128,
            Err(before_epoch) => -(before_epoch.duration().as_nanos() as i128),
        };
        self.0.write(&(nanoseconds.div_euclid(NANOSECONDS_PER_SECOND) as i64).to_le_bytes());
        self.0.write(&(nanoseconds.rem_euclid(NANOSECONDS_PER_SECOND) as u32).to_le_bytes());
    }

    /// Returns the hash as 16 hexadecimal digits.
    pub fn finish_hex(&self) -> String {
        format!("{:016x}", self.0.finish())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The expected value is from `DefaultHasher` and `Hash` of Rust 1.100 on x86-64 Linux. Never regenerate it.
    #[test]
    fn hash_matches_the_first_release() {
        let offset = Duration::new(1_700_000_000, 123_456_700);
        let mut hasher = StableHasher::default();
        hasher.write_u64(7);
        hasher.write_bytes(b"abc");
        hasher.write_str("café");
        hasher.write_path(Path::new("/models/smol/config.json"));
        for time in [Some(SystemTime::UNIX_EPOCH + offset), Some(SystemTime::UNIX_EPOCH - offset), None] {
            hasher.write_modified_time(time);
        }
        assert_eq!(hasher.finish_hex(), "40cc6fc3c01f35df");
    }
}
