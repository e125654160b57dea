//! A mock Hub on loopback, with one repository and fault injection.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SOCKET_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct MockRequest {
    /// The method and the path, separated by a space.
    pub line: String,
    pub range: Option<Range<usize>>,
    pub has_token: bool,
}

pub struct MockResponse {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Whether the connection stays open, without further data, after `body`.
    pub stalls: bool,
}

impl MockResponse {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, headers: vec![("content-length", body.len().to_string())], body, stalls: false }
    }

    pub fn with_header(self, name: &'static str, value: impl ToString) -> Self {
        let mut response = self.without_header(name);
        response.headers.push((name, value.to_string()));
        response
    }

    pub fn without_header(mut self, name: &str) -> Self {
        self.headers.retain(|(key, _)| *key != name);
        self
    }

    /// Truncates the body without changing the `Content-Length` header.
    pub fn with_truncated_body(mut self, byte_count: usize) -> Self {
        self.body.truncate(byte_count);
        self
    }
}

/// Receives a request and its correct response, and returns the response to send.
type Interceptor = Box<dyn FnMut(&MockRequest, MockResponse) -> MockResponse + Send>;

#[derive(Default)]
struct MockState {
    commit: String,
    files: Vec<(String, String)>,
    requests: Vec<MockRequest>,
    interceptor: Option<Interceptor>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<MockState>>,
}

impl MockHub {
    /// Serves `files`, which are pairs of a name and its contents, at [`COMMIT`].
    pub fn start(files: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        hub.publish_commit(COMMIT, files);

        let state = hub.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || handle_connection(stream, &state));
            }
        });
        hub
    }

    pub fn publish_commit(&self, commit: &str, files: &[(&str, &str)]) {
        let mut state = self.lock_state();
        state.commit = commit.into();
        state.files = files.iter().map(|&(name, contents)| (name.into(), contents.into())).collect();
    }

    /// Passes every request whose line matches `method_prefix` and contains `pattern` through `interceptor`.
    pub fn intercept_requests(
        &self,
        method_prefix: &'static str,
        pattern: &'static str,
        mut interceptor: impl FnMut(&MockRequest, MockResponse) -> MockResponse + Send + 'static,
    ) {
        self.lock_state().interceptor = Some(Box::new(move |request, response| {
            let is_match = request.line.starts_with(method_prefix) && request.line.contains(pattern);
            if is_match { interceptor(request, response) } else { response }
        }));
    }

    pub fn clear_interceptor(&self) {
        self.lock_state().interceptor = None;
    }

    pub fn take_requests(&self) -> Vec<MockRequest> {
        std::mem::take(&mut self.lock_state().requests)
    }

    fn lock_state(&self) -> MutexGuard<'_, MockState> {
        self.state.lock().unwrap()
    }
}

/// Returns the SHA-256 for a weight file and the Git blob hash for any other file, as the Hub does.
pub fn compute_etag(name: &str, contents: &str) -> String {
    let hash = if name.ends_with(".safetensors") || name.ends_with(".gguf") {
        Sha256::digest(contents).to_vec()
    } else {
        Sha1::digest(format!("blob {}\0{contents}", contents.len())).to_vec()
    };
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn handle_connection(mut stream: TcpStream, state: &Mutex<MockState>) -> io::Result<()> {
    stream.set_read_timeout(Some(SOCKET_TIMEOUT))?;
    let request = read_request(&stream);
    let response = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        let response = build_response(&request, &state);
        match &mut state.interceptor {
            Some(interceptor) => interceptor(&request, response),
            None => response,
        }
    };

    let headers: String = response.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    write!(stream, "HTTP/1.1 {} Mock\r\nconnection: close\r\n{headers}\r\n", response.status)?;
    if !request.line.starts_with("HEAD") {
        stream.write_all(&response.body)?;
    }
    if response.stalls {
        // Blocks until the client disconnects.
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}

fn read_request(stream: &TcpStream) -> MockRequest {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let bounds = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    MockRequest {
        line: lines[0].trim_end_matches(" HTTP/1.1").into(),
        range: bounds.map(|(first, last)| first.parse().unwrap()..last.parse::<usize>().unwrap() + 1),
        has_token: lines.iter().any(|line| line.starts_with("authorization: Bearer ")),
    }
}

fn build_response(request: &MockRequest, state: &MockState) -> MockResponse {
    if request.line.contains("/api/models/") {
        let siblings: Vec<_> = state.files.iter().map(|(name, _)| json!({"rfilename": name})).collect();
        return MockResponse::new(200, json!({"sha": state.commit, "siblings": siblings}).to_string());
    }
    let path = percent_encoding::percent_decode_str(&request.line).decode_utf8_lossy();
    let file = state.files.iter().find(|(name, _)| path.ends_with(&format!("/{}/{name}", state.commit)));
    let Some((name, contents)) = file else { return MockResponse::new(404, "") };

    let response = match request.range.clone() {
        Some(range) => {
            let content_range = format!("bytes {}-{}/{}", range.start, range.end - 1, contents.len());
            MockResponse::new(206, &contents[range]).with_header("content-range", content_range)
        }
        None => MockResponse::new(200, contents.as_str()),
    };
    response.with_header("etag", format!("\"{}\"", compute_etag(name, contents)))
}
