//! Downloads from a mock Hub on loopback.

mod adapters;
mod preflight;

use std::net::TcpListener;
use std::ops::ControlFlow;
use std::sync::mpsc;
use std::{fs, io, thread};

use tempfile::TempDir;

use super::mock_hub::{COMMIT, MockHub, MockResponse, compute_etag};
use super::proxy::ProxyConfig;
use super::retry::MAX_RETRIES;
use super::*;

const NEW_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
const TOKEN: &str = "hf_secret";
const WEIGHTS: &str = "abcdefghijklmnopqrstuvwxyz";
const MODEL_FILES: &[(&str, &str)] =
    &[("tokenizer.json", "[]"), (CONFIG_FILE, "{}"), (WEIGHTS_FILE, WEIGHTS), ("a.bin", "x")];

/// A mock Hub and an initially empty cache.
struct Fixture {
    hub: MockHub,
    config: HubConfig,
    hf_home: TempDir,
}

impl Fixture {
    fn new(files: &[(&str, &str)]) -> Self {
        let hub = MockHub::start(files);
        let hf_home = tempfile::tempdir().unwrap();
        let mut config = HubConfig::from_variables(&|name| match name {
            "HF_HOME" => Some(hf_home.path().into()),
            "HF_ENDPOINT" => Some(hub.endpoint.clone().into()),
            "HF_TOKEN" => Some(TOKEN.into()),
            "HF_HUB_ETAG_TIMEOUT" | "HF_HUB_DOWNLOAD_TIMEOUT" => Some("60".into()),
            _ => None,
        });
        config.initial_backoff = Duration::ZERO;
        Self { hub, config, hf_home }
    }

    fn create_downloader<'a>(&'a self, model: &'a str) -> Downloader<'a> {
        Downloader::new(&self.config, ModelId::parse(model).unwrap(), None)
    }

    fn resolve_model(&self, model: &str) -> Result<PathBuf> {
        self.create_downloader(model).resolve_model(&|_| Ok(()))
    }

    fn resolve_offline(&self, model: &str) -> Result<PathBuf> {
        let config = HubConfig { is_offline: true, ..self.config.clone() };
        Downloader::new(&config, ModelId::parse(model).unwrap(), None).resolve_model(&|_| Ok(()))
    }

    /// Resolves the model and returns the contents of its weight file.
    fn read_weights(&self) -> String {
        fs::read_to_string(self.resolve_model("a/b").unwrap().join(WEIGHTS_FILE)).unwrap()
    }

    fn get_cache_path(&self, relative_path: &str) -> PathBuf {
        self.hf_home.path().join("hub/models--a--b").join(relative_path)
    }

    fn get_weights_blob_path(&self) -> PathBuf {
        self.get_cache_path("blobs").join(compute_etag(WEIGHTS_FILE, WEIGHTS))
    }

    /// Locks the blob of a weight file with `contents`, as another process does while it downloads the file.
    fn lock_weights_blob(&self, contents: &str) -> fs::File {
        let lock_path = self.create_downloader("a/b").cache.get_lock_path(&compute_etag(WEIGHTS_FILE, contents));
        cache::create_parent_directory(&lock_path).unwrap();
        let file = fs::File::create(lock_path).unwrap();
        file.try_lock().unwrap();
        file
    }

    fn set_proxy_variables(&mut self, variables: &[(&str, &str)]) {
        let get_variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|&(_, value)| value.into());
        self.config.proxy = ProxyConfig::from_variables(&self.config.endpoint, get_variable);
    }

    /// Returns the start offset of each GET request for the weight file since the last call.
    fn take_weight_offsets(&self) -> Vec<usize> {
        let mut requests = self.hub.take_requests();
        requests.retain(|request| request.line.starts_with("GET") && request.line.ends_with(WEIGHTS_FILE));
        requests.into_iter().map(|request| request.range.map_or(0, |range| range.start)).collect()
    }
}

#[track_caller]
fn assert_error_contains(result: Result<PathBuf>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(expected), "{error}");
    let details = format!("{error:?}");
    assert!(!details.contains(TOKEN) && !details.contains("password"), "{details}");
}

#[test]
fn download_writes_the_huggingface_hub_cache_layout() {
    let fixture = Fixture::new(MODEL_FILES);
    let directory = fixture.resolve_model("a/b").unwrap();

    assert_eq!(directory, fixture.get_cache_path("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(fixture.get_cache_path("refs/main")).unwrap(), COMMIT);
    assert_eq!(list_files(&directory, 1), [CONFIG_FILE, WEIGHTS_FILE, "tokenizer.json"]);
    let etag = compute_etag(WEIGHTS_FILE, WEIGHTS);
    assert!(fixture.get_cache_path(&format!("../.locks/models--a--b/{etag}.lock")).exists());
    if cfg!(unix) {
        assert_eq!(fs::read_link(directory.join(WEIGHTS_FILE)).unwrap(), Path::new("../../blobs").join(etag));
        assert_eq!(list_files(&fixture.get_cache_path("blobs"), 0).len(), 3);
    }
    assert!(fixture.hub.take_requests()[1].line.ends_with(CONFIG_FILE));
}

#[test]
fn cached_model_needs_one_request_and_survives_an_unavailable_hub() {
    let mut fixture = Fixture::new(MODEL_FILES);
    let directory = fixture.resolve_model("a/b").unwrap();
    fixture.hub.take_requests();

    assert_eq!(fixture.resolve_model("a/b").unwrap(), directory);
    assert_eq!(fixture.hub.take_requests().len(), 1);

    fixture.hub.intercept_requests("", "", |_, _| MockResponse::new(503, ""));
    assert_eq!(fixture.resolve_model("a/b").unwrap(), directory);
    assert_eq!(fixture.hub.take_requests().len(), 1);

    for model in ["a/b", &format!("a/b@{COMMIT}")] {
        assert_eq!(fixture.resolve_offline(model).unwrap(), directory);
    }
    assert!(fixture.hub.take_requests().is_empty());

    let unresponsive_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    fixture.config.endpoint = format!("http://{}", unresponsive_listener.local_addr().unwrap());
    assert_eq!(fixture.resolve_model("a/b").unwrap(), directory);
}

#[test]
fn revision_and_file_names_are_percent_encoded() {
    let fixture = Fixture::new(&[("my model #1.gguf", "a")]);
    assert_eq!(fs::read(fixture.resolve_model("a/b@refs/pr/1").unwrap()).unwrap(), b"a");
    assert_eq!(fixture.hub.take_requests()[0].line, "GET /api/models/a/b/revision/refs%2Fpr%2F1");
    assert_eq!(fs::read_to_string(fixture.get_cache_path("refs/refs/pr/1")).unwrap(), COMMIT);
}

#[test]
fn shard_index_determines_the_weight_files() {
    let index = r#"{"weight_map": {"w": "one"}}"#;
    let fixture = Fixture::new(&[(CONFIG_FILE, "{}"), (INDEX_FILE, index), ("one", "1"), (WEIGHTS_FILE, "2")]);
    assert_eq!(list_files(&fixture.resolve_model("a/b").unwrap(), 0), [CONFIG_FILE, INDEX_FILE, "one"]);

    let fixture = Fixture::new(&[(CONFIG_FILE, "{}"), (INDEX_FILE, r#"{"weight_map": {"w": "../one"}}"#)]);
    assert_error_contains(fixture.resolve_model("a/b"), "without a directory");
}

#[test]
fn gguf_type_downloads_only_its_own_parts() {
    let parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    let fixture = Fixture::new(&[("m-Q4_0_4_4.gguf", "a"), ("m-Q4_0.gguf", "b"), (parts[0], "c"), (parts[1], "d")]);
    let directory = fixture.get_cache_path("snapshots").join(COMMIT);
    for model in ["a/b", "a/b:Q5_0"] {
        assert_error_contains(fixture.resolve_model(model), "write a/b:TYPE, with one of Q8_0, Q4_0, Q4_0_4_4");
    }
    assert_eq!(fixture.resolve_model("a/b:q4_0").unwrap(), directory.join("m-Q4_0.gguf"));

    // An incomplete split model does not count as cached, even if the ref points to its snapshot.
    fixture.hub.intercept_requests("", "00002-of", |_, _| MockResponse::new(403, ""));
    assert_error_contains(fixture.resolve_model("a/b:Q8_0"), "403");
    assert_error_contains(fixture.resolve_offline("a/b:Q8_0"), "HF_HUB_OFFLINE");
    fixture.hub.clear_interceptor();
    assert_eq!(fixture.resolve_model("a/b:Q8_0").unwrap(), directory.join(parts[0]));
    assert_eq!(list_files(&directory, 1), [parts[0], parts[1], "m-Q4_0.gguf"]);

    fixture.hub.take_requests();
    assert_eq!(fixture.resolve_offline("a/b:Q8_0").unwrap(), directory.join(parts[0]));
    assert_eq!(fs::read(fixture.resolve_offline("a/b:Q4_0").unwrap()).unwrap(), b"b");
    assert!(fixture.hub.take_requests().is_empty());
}

#[test]
fn gguf_type_is_optional_for_a_repository_with_one_model() {
    let gguf_only = Fixture::new(&[(CONFIG_FILE, "{}"), ("m.gguf", "a"), ("mmproj-F16.gguf", "b")]);
    let both_formats = Fixture::new(&[(CONFIG_FILE, "{}"), (WEIGHTS_FILE, "a"), ("m-F16.gguf", "b")]);
    for resolve_model in [Fixture::resolve_model, Fixture::resolve_offline] {
        assert!(resolve_model(&gguf_only, "a/b").unwrap().ends_with("m.gguf"));
        assert!(resolve_model(&both_formats, "a/b").unwrap().is_dir());
        assert!(resolve_model(&both_formats, "a/b:F16").unwrap().is_file());
    }
    assert_error_contains(Fixture::new(MODEL_FILES).resolve_model("a/b:F16"), "has no GGUF model");
}

#[test]
fn rejected_config_prevents_the_weight_download() {
    let fixture = Fixture::new(MODEL_FILES);
    let reject_model = |model: RemoteModel| {
        let RemoteModel::Safetensors { directory } = model else { panic!("expected a directory") };
        Err(Error::Input(fs::read_to_string(directory.join(CONFIG_FILE)).unwrap()))
    };
    assert_eq!(fixture.create_downloader("a/b").resolve_model(&reject_model).unwrap_err().to_string(), "{}");
    assert!(fixture.hub.take_requests().iter().all(|request| !request.line.contains(WEIGHTS_FILE)));
}

#[test]
fn failed_download_reports_its_cause_and_caches_no_model() {
    type Fault = fn(MockResponse) -> MockResponse;
    fn make_hub_error(status: u16, code: &str) -> MockResponse {
        MockResponse::new(status, "").with_header("x-error-code", code)
    }
    fn corrupt_body(mut response: MockResponse) -> MockResponse {
        response.body[0] = 0;
        response
    }
    let cases: &[(&str, &str, Fault, &str)] = &[
        ("GET", "/api/", |_| MockResponse::new(401, ""), "check the spelling"),
        ("GET", "/api/", |_| make_hub_error(404, "RevisionNotFound"), "no revision \"main\""),
        ("GET", "/api/", |_| MockResponse::new(200, "<html>"), "invalid revision JSON"),
        ("GET", "/api/", |_| MockResponse::new(200, r#"{"sha": "../x"}"#), "invalid commit hash"),
        ("GET", "/api/", |_| MockResponse::new(302, "").with_header("location", "/api/"), "redirects"),
        ("HEAD", "/resolve/", |_| make_hub_error(403, "GatedRepo"), "gated"),
        ("HEAD", WEIGHTS_FILE, |_| MockResponse::new(404, ""), "has no model.safetensors"),
        ("HEAD", WEIGHTS_FILE, |response| response.with_header("etag", "../x"), "invalid ETag"),
        ("GET", WEIGHTS_FILE, |response| response.with_truncated_body(0), "interrupted"),
        ("GET", WEIGHTS_FILE, |_| MockResponse::new(403, "an error page"), "403"),
        ("GET", WEIGHTS_FILE, |_| MockResponse::new(200, "an error page"), "sent 13 bytes"),
        ("GET", WEIGHTS_FILE, corrupt_body, "does not match its checksum"),
        ("GET", CONFIG_FILE, corrupt_body, "does not match its checksum"),
    ];
    for &(method, pattern, inject_fault, expected) in cases {
        let fixture = Fixture::new(MODEL_FILES);
        fixture.hub.intercept_requests(method, pattern, move |_, response| inject_fault(response));
        assert_error_contains(fixture.resolve_model("a/b"), expected);
        assert_error_contains(fixture.resolve_offline(&format!("a/b@{COMMIT}")), "HF_HUB_OFFLINE");
        assert!(!fixture.get_weights_blob_path().exists());

        fixture.hub.clear_interceptor();
        assert_eq!(fixture.read_weights(), WEIGHTS);
    }
}

#[test]
fn missing_weights_full_disk_and_unreachable_hub_are_reported() {
    let mut fixture = Fixture::new(&[(CONFIG_FILE, "{}"), ("a.bin", "x")]);
    assert_error_contains(fixture.resolve_model("a/b"), "has no model.safetensors");

    let write_result: io::Result<()> = Err(io::ErrorKind::StorageFull.into());
    assert!(write_result.in_cache(Path::new("cache")).unwrap_err().to_string().contains("is full"));

    let unresponsive_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    fixture.config.endpoint = format!("http://user:password@{}", unresponsive_listener.local_addr().unwrap());
    fixture.config.metadata_timeout = Duration::from_millis(20);
    assert_error_contains(fixture.resolve_model("a/b"), "cannot be reached");

    fixture.config.endpoint = "user:password@no-scheme".into();
    assert_error_contains(fixture.resolve_model("a/b"), "HF_ENDPOINT");
}

#[test]
fn error_page_is_not_cached_when_the_size_is_unknown() {
    let fixture = Fixture::new(MODEL_FILES);
    fixture.hub.intercept_requests("", CONFIG_FILE, |request, response| {
        let is_head = request.line.starts_with("HEAD");
        if is_head { response.without_header("content-length") } else { MockResponse::new(503, "an error page") }
    });
    assert_error_contains(fixture.resolve_model("a/b"), "503");
    assert!(list_files(&fixture.get_cache_path("snapshots"), 1).is_empty());

    fixture.hub.intercept_requests("", "", |_, response| response.without_header("content-length"));
    assert_eq!(fixture.read_weights(), WEIGHTS);
}

#[test]
fn transient_statuses_are_retried_for_every_request() {
    let fixture = Fixture::new(MODEL_FILES);
    let mut statuses = [Some(503), Some(429), Some(500), None].into_iter().cycle();
    fixture.hub.intercept_requests("", "", move |_, response| match statuses.next().flatten() {
        Some(status) => MockResponse::new(status, "").with_header("retry-after", 0),
        None => response,
    });
    assert_eq!(fixture.read_weights(), WEIGHTS);
}

#[test]
fn truncated_body_resumes_with_a_range_request() {
    let fixture = Fixture::new(MODEL_FILES);
    fixture.hub.intercept_requests("GET", WEIGHTS_FILE, |_, response| response.with_truncated_body(3));
    assert_eq!(fixture.read_weights(), WEIGHTS);

    // Progress resets the retry count, so the number of requests may exceed the retry limit.
    let offsets = fixture.take_weight_offsets();
    assert_eq!(offsets, Vec::from_iter((0..WEIGHTS.len()).step_by(3)));
    assert!(offsets.len() > MAX_RETRIES as usize + 1);
}

#[test]
fn stalled_body_times_out_and_resumes() {
    let mut fixture = Fixture::new(MODEL_FILES);
    fixture.config.read_timeout = Duration::from_secs(1);
    fixture.hub.intercept_requests("GET", WEIGHTS_FILE, |request, response| match request.range {
        Some(_) => response,
        None => MockResponse { stalls: true, ..response.with_truncated_body(5) },
    });
    assert_eq!(fixture.read_weights(), WEIGHTS);
    assert_eq!(fixture.take_weight_offsets().last(), Some(&5));
}

#[test]
fn next_run_resumes_a_failed_download_and_restarts_a_corrupt_one() {
    for (is_corrupt, expected_offsets) in [(false, &[5][..]), (true, &[5, 0])] {
        let fixture = Fixture::new(MODEL_FILES);
        fixture.hub.intercept_requests("GET", WEIGHTS_FILE, |request, response| match request.range {
            Some(_) => MockResponse::new(503, ""),
            None => response.with_truncated_body(5),
        });
        assert_error_contains(fixture.resolve_model("a/b"), "503");
        if is_corrupt {
            fs::write(PartialFile::new(&fixture.get_weights_blob_path(), "lowbit").data_path, "xxxxx").unwrap();
        }

        fixture.hub.clear_interceptor();
        fixture.hub.take_requests();
        assert_eq!(fixture.read_weights(), WEIGHTS);
        assert_eq!(fixture.take_weight_offsets(), expected_offsets);
    }
}

#[test]
fn chunks_are_downloaded_once_each_with_monotonic_progress() {
    let mut fixture = Fixture::new(MODEL_FILES);
    fixture.config.chunk_bytes = 3;
    let (sender, receiver) = mpsc::channel();
    let progress = ProgressCallback::new(move |progress| {
        assert_eq!(progress.file_name.as_deref(), Some(WEIGHTS_FILE));
        assert_eq!(progress.total_count, WEIGHTS.len() as u64);
        sender.send(progress.completed_count).unwrap();
        ControlFlow::Continue(())
    });
    let downloader = Downloader { progress, ..fixture.create_downloader("a/b") };
    assert_eq!(fs::read_to_string(downloader.fetch_file(COMMIT, WEIGHTS_FILE).unwrap()).unwrap(), WEIGHTS);

    let mut offsets = fixture.take_weight_offsets();
    offsets.sort();
    assert_eq!(offsets, Vec::from_iter((0..WEIGHTS.len()).step_by(3)));
    let reports: Vec<_> = receiver.try_iter().collect();
    assert!(reports.is_sorted() && reports.last() == Some(&(WEIGHTS.len() as u64)), "{reports:?}");
}

#[test]
fn cancelled_download_returns_cancelled_and_can_be_repeated() {
    let fixture = Fixture::new(MODEL_FILES);
    let progress = ProgressCallback::new(|_| ControlFlow::Break(()));
    let result = Downloader { progress, ..fixture.create_downloader("a/b") }.fetch_file(COMMIT, WEIGHTS_FILE);
    assert!(matches!(result, Err(Error::Cancelled(_))), "{result:?}");
    assert_eq!(fixture.read_weights(), WEIGHTS);
}

#[test]
fn failed_chunked_download_resumes_without_repeating_completed_chunks() {
    let mut fixture = Fixture::new(MODEL_FILES);
    fixture.config.chunk_bytes = 2;
    // The last of the 13 chunks starts only after at least 5 others have finished on the 8 connections.
    fixture.hub.intercept_requests("GET", WEIGHTS_FILE, |request, response| {
        if request.range == Some(24..26) { MockResponse::new(403, "") } else { response }
    });
    assert_error_contains(fixture.resolve_model("a/b"), "403");

    fixture.hub.clear_interceptor();
    fixture.hub.take_requests();
    assert_eq!(fixture.read_weights(), WEIGHTS);
    assert!(fixture.take_weight_offsets().len() <= client::MAX_CONNECTIONS);
}

#[test]
fn server_without_range_support_or_checksums_is_usable() {
    let mut fixture = Fixture::new(MODEL_FILES);
    fixture.config.chunk_bytes = 3;
    fixture
        .hub
        .intercept_requests("", WEIGHTS_FILE, |_, _| MockResponse::new(200, WEIGHTS).with_header("etag", "W/\"v1\""));
    assert_eq!(fixture.read_weights(), WEIGHTS);
}

#[test]
fn same_origin_redirects_keep_the_token() {
    for is_absolute in [false, true] {
        let fixture = Fixture::new(MODEL_FILES);
        let origin = if is_absolute { fixture.hub.endpoint.clone() } else { String::new() };
        fixture.hub.intercept_requests("", "/a/b/", move |request, _| {
            let (_, path) = request.line.split_once(' ').unwrap();
            MockResponse::new(307, "").with_header("location", format!("{origin}{}", path.replace("/a/b/", "/c/d/")))
        });
        assert_eq!(fixture.read_weights(), WEIGHTS);
        assert!(fixture.hub.take_requests().iter().all(|request| request.has_token));
    }
}

#[test]
fn cdn_redirect_uses_the_linked_etag_and_receives_no_token() {
    let mut fixture = Fixture::new(MODEL_FILES);
    fixture.config.chunk_bytes = 13;
    let cdn = MockHub::start(MODEL_FILES);
    cdn.intercept_requests("", "", |_, response| response.with_header("etag", "0".repeat(64)));
    let location = format!("{}/{COMMIT}/{WEIGHTS_FILE}", cdn.endpoint);
    fixture.hub.intercept_requests("", WEIGHTS_FILE, move |_, _| {
        MockResponse::new(302, "")
            .with_header("location", &location)
            .with_header("x-linked-etag", format!("\"{}\"", compute_etag(WEIGHTS_FILE, WEIGHTS)))
            .with_header("x-linked-size", WEIGHTS.len())
    });
    assert_eq!(fixture.read_weights(), WEIGHTS);

    let requests = cdn.take_requests();
    assert_eq!(requests.len(), 2);
    assert!(requests.iter().all(|request| request.range.is_some() && !request.has_token), "{requests:?}");
}

#[test]
fn failed_update_falls_back_to_the_cached_revision() {
    let fixture = Fixture::new(MODEL_FILES);
    assert_eq!(fixture.read_weights(), WEIGHTS);

    fixture.hub.publish_commit(NEW_COMMIT, &[(CONFIG_FILE, "{}"), (WEIGHTS_FILE, "new weights")]);
    fixture.hub.intercept_requests("GET", WEIGHTS_FILE, |_, _| MockResponse::new(503, ""));
    assert_eq!(fixture.read_weights(), WEIGHTS);
    assert_eq!(fs::read_to_string(fixture.get_cache_path("refs/main")).unwrap(), COMMIT);

    fixture.hub.clear_interceptor();
    assert_eq!(fixture.read_weights(), "new weights");
    assert_eq!(fs::read_to_string(fixture.get_cache_path("refs/main")).unwrap(), NEW_COMMIT);
}

#[test]
fn cached_gated_model_opens_without_a_token() {
    let mut fixture = Fixture::new(MODEL_FILES);
    assert_eq!(fixture.read_weights(), WEIGHTS);

    // transformers does not download license files, so the snapshot lacks one that the repository lists.
    fixture.hub.publish_commit(COMMIT, &[MODEL_FILES, &[("LICENSE", "terms")]].concat());
    fixture.hub.intercept_requests("", "/resolve/", |_, _| {
        MockResponse::new(401, "").with_header("x-error-code", "GatedRepo")
    });
    fixture.config.token = None;
    assert_eq!(fixture.read_weights(), WEIGHTS);
}

#[cfg(unix)]
#[test]
fn existing_blob_is_reused_only_if_it_is_valid() {
    let fixture = Fixture::new(MODEL_FILES);
    assert_eq!(fixture.read_weights(), WEIGHTS);
    assert_eq!(fixture.take_weight_offsets(), [0]);

    // Deleting the blob leaves a dangling symlink in the snapshot.
    fs::remove_file(fixture.get_weights_blob_path()).unwrap();
    assert_eq!(fixture.read_weights(), WEIGHTS);
    assert_eq!(fixture.take_weight_offsets(), [0]);

    fixture.hub.publish_commit(NEW_COMMIT, MODEL_FILES);
    assert_eq!(fixture.read_weights(), WEIGHTS);
    assert!(fixture.take_weight_offsets().is_empty());

    fs::remove_dir_all(fixture.get_cache_path("snapshots")).unwrap();
    fs::write(fixture.get_weights_blob_path(), WEIGHTS.to_uppercase()).unwrap();
    assert_eq!(fixture.read_weights(), WEIGHTS);
}

#[test]
fn existing_blob_with_an_opaque_etag_is_reused_only_if_its_size_matches() {
    for (blob_contents, expected_offsets) in [(WEIGHTS, &[][..]), (&WEIGHTS[..5], &[0])] {
        let fixture = Fixture::new(MODEL_FILES);
        fixture.hub.intercept_requests("", WEIGHTS_FILE, |_, response| response.with_header("etag", "v1"));
        fs::create_dir_all(fixture.get_cache_path("blobs")).unwrap();
        fs::write(fixture.get_cache_path("blobs/v1"), blob_contents).unwrap();
        assert_eq!(fixture.read_weights(), WEIGHTS);
        assert_eq!(fixture.take_weight_offsets(), expected_offsets);
    }
}

#[test]
fn stalled_lock_holder_causes_an_error_or_a_fallback_to_the_cached_revision() {
    let mut fixture = Fixture::new(MODEL_FILES);
    fixture.config.lock_timeout = Duration::ZERO;
    let lock = fixture.lock_weights_blob(WEIGHTS);
    assert_error_contains(fixture.resolve_model("a/b"), "has made no progress");
    drop(lock);
    assert_eq!(fixture.read_weights(), WEIGHTS);

    fixture.hub.publish_commit(NEW_COMMIT, &[(CONFIG_FILE, "{}"), (WEIGHTS_FILE, "new weights")]);
    let _lock = fixture.lock_weights_blob("new weights");
    assert_eq!(fixture.read_weights(), WEIGHTS);
}

#[test]
fn lock_wait_continues_while_the_holder_makes_progress() {
    const POLL_COUNT: usize = 4;
    let mut fixture = Fixture::new(MODEL_FILES);
    fixture.config.lock_timeout = Duration::ZERO;
    let lock = fixture.lock_weights_blob(WEIGHTS);
    let partial_path = fixture.get_weights_blob_path().with_added_extension("incomplete");
    cache::create_parent_directory(&partial_path).unwrap();

    // The callback acts as the lock holder, which writes one more byte at each poll.
    let mut written_count = 0;
    let progress = ProgressCallback::new(move |_| {
        written_count += 1;
        fs::write(&partial_path, &WEIGHTS[..written_count.min(POLL_COUNT)]).unwrap();
        if written_count == POLL_COUNT {
            lock.unlock().unwrap();
        }
        ControlFlow::Continue(())
    });
    let downloader = Downloader { progress, ..fixture.create_downloader("a/b") };
    assert_eq!(fs::read_to_string(downloader.fetch_file(COMMIT, WEIGHTS_FILE).unwrap()).unwrap(), WEIGHTS);
}

#[test]
fn lock_wait_can_be_cancelled() {
    let fixture = Fixture::new(MODEL_FILES);
    let _lock = fixture.lock_weights_blob(WEIGHTS);
    let progress = ProgressCallback::new(|_| ControlFlow::Break(()));
    let result = Downloader { progress, ..fixture.create_downloader("a/b") }.fetch_file(COMMIT, WEIGHTS_FILE);
    assert!(matches!(result, Err(Error::Cancelled(_))), "{result:?}");
}

#[test]
fn requests_use_the_proxy_of_the_endpoint_scheme() {
    let mut fixture = Fixture::new(MODEL_FILES);
    let proxy = MockHub::start(MODEL_FILES);
    let socks_url = proxy.endpoint.replace("http", "socks5");
    fixture.set_proxy_variables(&[("ALL_PROXY", &socks_url), ("HTTP_PROXY", &proxy.endpoint)]);
    assert_eq!(fixture.read_weights(), WEIGHTS);
    assert!(fixture.hub.take_requests().is_empty());
}

#[test]
fn unsupported_proxy_is_rejected_by_name_unless_no_proxy_excludes_the_host() {
    let mut fixture = Fixture::new(MODEL_FILES);
    let socks_url = fixture.hub.endpoint.replace("http://", "socks5://user:password@");
    for proxy_url in [&socks_url, "invalid URL"] {
        fixture.set_proxy_variables(&[("ALL_PROXY", proxy_url)]);
        assert_error_contains(fixture.resolve_model("a/b"), "ALL_PROXY is not an HTTP or HTTPS proxy");
        assert!(fixture.hub.take_requests().is_empty());
    }
    fixture.set_proxy_variables(&[("ALL_PROXY", &socks_url), ("NO_PROXY", "other.invalid, 127.0.0.1")]);
    assert_eq!(fixture.read_weights(), WEIGHTS);
}

#[test]
fn concurrent_downloads_share_one_transfer() {
    let fixture = Fixture::new(MODEL_FILES);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(fixture.read_weights(), WEIGHTS));
        }
    });
    assert_eq!(fixture.take_weight_offsets(), [0]);
}

#[test]
fn pinned_file_is_downloaded_alone_and_then_needs_no_request() {
    let fixture = Fixture::new(&[("vae/a.safetensors", "weights"), ("b.safetensors", "other"), ("empty", "")]);
    let downloader = fixture.create_downloader("a/b");
    for is_cached in [false, true] {
        assert_eq!(fs::read(downloader.fetch_file(COMMIT, "vae/a.safetensors").unwrap()).unwrap(), b"weights");
        assert_eq!(fixture.hub.take_requests().is_empty(), is_cached);
    }
    assert_eq!(list_files(&fixture.get_cache_path("snapshots").join(COMMIT), 1), ["vae/a.safetensors"]);
    assert_eq!(fs::read(downloader.fetch_file(COMMIT, "empty").unwrap()).unwrap(), b"");
}
