//! Download errors. No message includes a URL, which could contain a password or a signature.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

const LOGIN_HINT: &str = "set HF_TOKEN or run `hf auth login`";

pub(super) type DownloadResult<T> = Result<T, DownloadError>;

#[derive(Debug, thiserror::Error)]
pub(super) enum DownloadError {
    #[error("the model is not in the cache, and HF_HUB_OFFLINE forbids downloading it")]
    Offline,
    #[error("HF_ENDPOINT or a redirect target is not a valid HTTP or HTTPS URL")]
    InvalidUrl,
    #[error("the Hub cannot be reached ({0}); check the network, the proxy settings and HF_ENDPOINT")]
    Request(#[source] ureq::Error),
    #[error("{0} is not an HTTP or HTTPS proxy URL; SOCKS proxies are not supported")]
    UnsupportedProxy(&'static str),
    #[error("the process that locks {} has made no progress for {timeout:?}; resume or terminate it", path.display())]
    LockHolderStalled { path: PathBuf, timeout: Duration },
    #[error("the download was interrupted ({0}); run again to resume it")]
    Interrupted(#[source] io::Error),
    #[error("no such directory or Hub model; check the spelling, or if the model is private, {LOGIN_HINT}")]
    RepositoryNotFound,
    #[error("the model is gated; accept its terms on huggingface.co, then {LOGIN_HINT}")]
    Gated,
    #[error("the model has no revision {0:?}")]
    RevisionNotFound(String),
    #[error("the repository has no {0}")]
    FileNotFound(String),
    #[error("the Hub returned HTTP status {status}")]
    Status { status: ureq::http::StatusCode, retry_after: Option<Duration> },
    #[error("the Hub's response is malformed: {0}")]
    MalformedResponse(String),
    #[error("the server does not support range requests")]
    RangeUnsupported,
    #[error("the Hub sent {actual} bytes for {file}, expected {expected}")]
    SizeMismatch { file: String, expected: u64, actual: u64 },
    #[error("the downloaded {file} does not match its checksum {expected}, and was discarded")]
    ChecksumMismatch { file: String, expected: String },
    #[error("the disk that contains {} is full; free some space or set HF_HOME", path.display())]
    DiskFull { path: PathBuf, source: io::Error },
    #[error("cannot update the cache at {}: {source}", path.display())]
    Cache { path: PathBuf, source: io::Error },
    /// The progress callback cancelled the download. The inner error is returned to the caller unchanged.
    #[error(transparent)]
    Cancelled(lowbit_formats::Error),
}

impl DownloadError {
    /// Whether repeating the request could succeed.
    pub fn is_transient(&self) -> bool {
        match self {
            // rustls reports a rejected certificate as `InvalidData`.
            Self::Request(ureq::Error::Io(error)) => error.kind() != io::ErrorKind::InvalidData,
            Self::Request(error) => matches!(
                error,
                ureq::Error::Timeout(_)
                    | ureq::Error::HostNotFound
                    | ureq::Error::ConnectionFailed
                    | ureq::Error::Protocol(_)
            ),
            Self::Status { status, .. } => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            Self::Interrupted(_) | Self::SizeMismatch { .. } => true,
            _ => false,
        }
    }
}

/// Attaches a cache path to an I/O error.
pub(super) trait InCache<T> {
    fn in_cache(self, path: &Path) -> DownloadResult<T>;
}

impl<T> InCache<T> for io::Result<T> {
    fn in_cache(self, path: &Path) -> DownloadResult<T> {
        self.map_err(|source| match source.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                DownloadError::DiskFull { path: path.into(), source }
            }
            _ => DownloadError::Cache { path: path.into(), source },
        })
    }
}
