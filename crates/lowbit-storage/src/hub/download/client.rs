//! A blocking client for the Hub's HTTP API. Each method makes one attempt; callers retry.

use std::io::Read;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Request, Response, StatusCode, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::config::HubConfig;
use super::error::{DownloadError, DownloadResult};
use super::url::{encode_segment, is_same_origin, parse_url, resolve_location};
use crate::hub::model_id::{ModelId, is_safe_path_component};

/// The maximum number of concurrent connections for one file.
pub(super) const MAX_CONNECTIONS: usize = 8;
const MAX_REDIRECTS: usize = 10;
const MAX_REVISION_INFO_BYTES: u64 = 64 << 20;

/// A revision's commit hash and file list.
#[derive(Deserialize)]
pub(super) struct RevisionInfo {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl RevisionInfo {
    pub fn list_files(&self) -> Vec<String> {
        self.siblings.iter().map(|sibling| sibling.rfilename.clone()).collect()
    }
}

/// A file at a fixed commit.
#[derive(Clone, Copy)]
pub(super) struct RemoteFile<'a> {
    pub commit: &'a str,
    /// The path relative to the repository root.
    pub name: &'a str,
}

pub(super) struct FileMetadata {
    /// The blob's name in the cache. The Hub uses the SHA-256 for an LFS file and the Git blob hash for any other.
    pub etag: String,
    pub byte_count: Option<u64>,
}

/// A client for one model repository.
pub(super) struct HubClient<'a> {
    direct_agent: Agent,
    proxy_agent: Agent,
    config: &'a HubConfig,
    model_id: ModelId<'a>,
}

impl<'a> HubClient<'a> {
    pub fn new(config: &'a HubConfig, model_id: ModelId<'a>) -> Self {
        let proxy = config.proxy.as_ref().and_then(|proxy_config| proxy_config.proxy.clone());
        Self { direct_agent: build_agent(config, None), proxy_agent: build_agent(config, proxy), config, model_id }
    }

    pub fn fetch_revision_info(&self, timeout: Duration) -> DownloadResult<RevisionInfo> {
        let revision = encode_segment(self.model_id.revision);
        let path = format!("api/models/{}/revision/{revision}", self.model_id.repository);
        let options = RequestOptions { method: Method::GET, range: None, timeout: Some(timeout) };
        let response = self.send_request(&path, &options, |_| false)?;
        self.check_status(&response, None)?;

        let mut json = Vec::new();
        let mut body = response.into_body().into_reader().take(MAX_REVISION_INFO_BYTES);
        body.read_to_end(&mut json).map_err(DownloadError::Interrupted)?;
        let info: RevisionInfo = serde_json::from_slice(&json)
            .map_err(|error| DownloadError::MalformedResponse(format!("invalid revision JSON: {error}")))?;
        if !is_safe_path_component(&info.commit) {
            return Err(DownloadError::MalformedResponse(format!("invalid commit hash {:?}", info.commit)));
        }
        Ok(info)
    }

    pub fn fetch_file_metadata(&self, file: RemoteFile) -> DownloadResult<FileMetadata> {
        // The Hub's redirect for an LFS file carries its hash and size. The CDN's own ETag is a different hash, and its
        // signed URL may not permit HEAD, so that redirect is not followed.
        let mut etag: Option<String> = None;
        let mut byte_count: Option<u64> = None;
        let options = RequestOptions { method: Method::HEAD, range: None, timeout: Some(self.config.metadata_timeout) };
        let response = self.send_request(&self.format_file_path(file), &options, |response| {
            etag = etag.take().or_else(|| parse_header(response, "x-linked-etag"));
            byte_count = byte_count.or_else(|| parse_header(response, "x-linked-size"));
            etag.is_some() && byte_count.is_some()
        })?;
        if !response.status().is_redirection() {
            self.check_status(&response, Some(file))?;
        }

        let etag = etag.or_else(|| parse_header(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        if !is_safe_path_component(etag) {
            return Err(DownloadError::MalformedResponse(format!("invalid ETag {etag:?} for {}", file.name)));
        }
        // Some proxies answer every HEAD request with a length of 0, so 0 counts as unknown.
        let byte_count = byte_count.or_else(|| parse_header(&response, "content-length")).filter(|&count| count > 0);
        Ok(FileMetadata { etag: etag.into(), byte_count })
    }

    /// Requests `range` of `file`, or the whole file, and returns the response body.
    pub fn open_file(&self, file: RemoteFile, range: Option<Range<u64>>) -> DownloadResult<Body> {
        let options = RequestOptions { method: Method::GET, range, timeout: None };
        let response = self.send_request(&self.format_file_path(file), &options, |_| false)?;
        self.check_status(&response, Some(file))?;

        if let Some(range) = options.range {
            let content_range: String = parse_header(&response, "content-range").unwrap_or_default();
            let expected_prefix = format!("bytes {}-{}/", range.start, range.end - 1);
            if response.status() != StatusCode::PARTIAL_CONTENT || !content_range.starts_with(&expected_prefix) {
                return Err(DownloadError::RangeUnsupported);
            }
        }
        Ok(response.into_body())
    }

    fn format_file_path(&self, file: RemoteFile) -> String {
        let segments: Vec<_> = file.name.split('/').map(encode_segment).collect();
        format!("{}/resolve/{}/{}", self.model_id.repository, file.commit, segments.join("/"))
    }

    /// Requests `path` from the endpoint, and follows redirects until `is_final` returns true for a response.
    fn send_request(
        &self,
        path: &str,
        options: &RequestOptions,
        mut is_final: impl FnMut(&Response<Body>) -> bool,
    ) -> DownloadResult<Response<Body>> {
        let hub_url = parse_url(&format!("{}/{path}", self.config.endpoint))?;
        let mut url = hub_url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let token = self.config.token.as_deref().filter(|_| is_same_origin(&url, &hub_url));
            let response =
                Self::send_once(self.select_agent(&url)?, &url, options, token).map_err(DownloadError::Request)?;
            if is_final(&response) || !response.status().is_redirection() {
                return Ok(response);
            }
            let location: String = parse_header(&response, "location")
                .ok_or_else(|| DownloadError::MalformedResponse("a redirect has no Location header".into()))?;
            url = resolve_location(&url, &location)?;
        }
        Err(DownloadError::MalformedResponse(format!("more than {MAX_REDIRECTS} redirects")))
    }

    fn select_agent(&self, url: &Uri) -> DownloadResult<&Agent> {
        let uses_proxy = self.config.proxy.as_ref().map_or(Ok(false), |proxy_config| proxy_config.applies_to(url))?;
        Ok(if uses_proxy { &self.proxy_agent } else { &self.direct_agent })
    }

    fn send_once(
        agent: &Agent,
        url: &Uri,
        options: &RequestOptions,
        token: Option<&str>,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request = Request::builder().method(&options.method).uri(url);
        if let Some(token) = token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        if let Some(range) = &options.range {
            request = request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1));
        }

        // ureq caches its TLS configuration only for requests that override no setting.
        let mut request = request.body(())?;
        if options.timeout.is_some() {
            let request_config = agent.configure_request(request);
            request = request_config.timeout_global(options.timeout).timeout_per_read(None).build();
        }
        agent.run(request)
    }

    /// Converts an unsuccessful status to an error. `file` is the requested file, if there is one.
    fn check_status(&self, response: &Response<Body>, file: Option<RemoteFile>) -> DownloadResult<()> {
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let error_code: String = parse_header(response, "x-error-code").unwrap_or_default();
        Err(match (error_code.as_str(), status.as_u16(), file) {
            ("GatedRepo", ..) => DownloadError::Gated,
            ("RevisionNotFound", ..) => DownloadError::RevisionNotFound(self.model_id.revision.into()),
            ("RepoNotFound", ..) | (_, 401, _) | (_, 403 | 404, None) => DownloadError::RepositoryNotFound,
            (_, 404, Some(file)) => DownloadError::FileNotFound(file.name.into()),
            _ => {
                let retry_after = parse_header(response, "retry-after").map(Duration::from_secs);
                DownloadError::Status { status, retry_after }
            }
        })
    }
}

fn build_agent(config: &HubConfig, proxy: Option<Proxy>) -> Agent {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc-rs")]
    let crypto_provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls_config = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(crypto_provider)
        .root_certs(RootCerts::PlatformVerifier)
        .build();
    let agent_config = Agent::config_builder()
        .tls_config(tls_config)
        .proxy(proxy)
        .user_agent(concat!("lowbit/", env!("CARGO_PKG_VERSION")))
        // Sizes and byte ranges must refer to the uncompressed file.
        .accept_encoding("identity")
        .http_status_as_error(false)
        // `send_request` follows redirects, because their headers carry file metadata.
        .max_redirects(0)
        .max_idle_connections(2 * MAX_CONNECTIONS)
        .max_idle_connections_per_host(MAX_CONNECTIONS)
        .timeout_resolve(Some(config.read_timeout))
        .timeout_connect(Some(config.read_timeout))
        .timeout_per_write(Some(config.read_timeout))
        .timeout_per_read(Some(config.read_timeout))
        .build();
    agent_config.into()
}

struct RequestOptions {
    method: Method,
    range: Option<Range<u64>>,
    /// A timeout for the whole request, which replaces the per-read timeout.
    timeout: Option<Duration>,
}

/// Returns `None` if the header is absent or cannot be parsed.
fn parse_header<T: FromStr>(response: &Response<Body>, name: &str) -> Option<T> {
    response.headers().get(name)?.to_str().ok()?.parse().ok()
}
