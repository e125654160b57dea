//! Tests of the checks that precede the download of weights.

use super::super::range_reader::INITIAL_RANGE_BYTES;
use super::*;

/// A header with this many bytes of metadata needs three range requests.
const METADATA_BYTES: u64 = 3 * INITIAL_RANGE_BYTES;

/// Returns a GGUF file of no tensors, whose key `k` is a long string, followed by more data. Every byte is ASCII.
fn create_gguf_file() -> String {
    const VERSION: u32 = 3;
    const STRING_TYPE: u32 = 8;
    let header = [
        &b"GGUF"[..],
        &VERSION.to_le_bytes(),
        &0u64.to_le_bytes(),
        &1u64.to_le_bytes(),
        &1u64.to_le_bytes(),
        b"k",
        &STRING_TYPE.to_le_bytes(),
        &METADATA_BYTES.to_le_bytes(),
    ];
    String::from_utf8(header.concat()).unwrap() + &"v".repeat(2 * METADATA_BYTES as usize)
}

/// Rejects a GGUF model with a message that gives the length of its key `k`.
fn reject_header(model: RemoteModel) -> Result<()> {
    let RemoteModel::Gguf { fetch_header } = model else { panic!("expected a GGUF model") };
    let Some(header) = fetch_header()? else { return Ok(()) };
    Err(header.make_error(format!("k has {} bytes", header.require::<&str>("k")?.len())))
}

fn assert_header_is_rejected(fixture: &Fixture) {
    let result = fixture.create_downloader("a/b").resolve_model(&reject_header);
    assert_error_contains(result, &format!("m.gguf: k has {METADATA_BYTES} bytes"));
    assert!(!fixture.get_cache_path("").exists());
}

#[test]
fn gguf_header_is_fetched_by_range_before_the_weights() {
    let fixture = Fixture::new(&[("m.gguf", &create_gguf_file())]);
    assert_header_is_rejected(&fixture);

    let mut requests = fixture.hub.take_requests();
    requests.retain(|request| request.line.starts_with("GET") && request.line.ends_with(".gguf"));
    let ranges = Vec::from_iter(requests.into_iter().map(|request| request.range.unwrap()));
    let unit = INITIAL_RANGE_BYTES as usize;
    assert_eq!(ranges, [0..unit, unit..2 * unit, 2 * unit..4 * unit]);
}

#[test]
fn gguf_header_survives_transient_faults_and_a_server_without_ranges() {
    let fixture = Fixture::new(&[("m.gguf", &create_gguf_file())]);
    let mut attempts = (0..3).cycle();
    fixture.hub.intercept_requests("GET", ".gguf", move |_, response| match attempts.next() {
        Some(0) => MockResponse::new(503, ""),
        Some(1) => response.with_truncated_body(9),
        _ => response,
    });
    assert_header_is_rejected(&fixture);

    fixture.hub.intercept_requests("GET", ".gguf", |_, _| MockResponse::new(200, create_gguf_file()));
    assert_header_is_rejected(&fixture);
}

#[test]
fn failed_header_request_is_reported_as_a_hub_error() {
    let fixture = Fixture::new(&[("m.gguf", &create_gguf_file())]);
    fixture.hub.intercept_requests("GET", ".gguf", |_, _| MockResponse::new(403, ""));
    let error = fixture.create_downloader("a/b").resolve_model(&reject_header).unwrap_err();
    assert!(matches!(&error, Error::Hub { message, .. } if message.contains("403")), "{error:?}");
}

#[test]
fn gguf_file_of_unknown_size_is_downloaded_and_a_cached_one_is_not_validated() {
    let fixture = Fixture::new(&[("m.gguf", "a")]);
    fixture.hub.intercept_requests("HEAD", ".gguf", |_, response| response.without_header("content-length"));
    let downloader = fixture.create_downloader("a/b");
    assert_eq!(fs::read(downloader.resolve_model(&reject_header).unwrap()).unwrap(), b"a");
    downloader.resolve_model(&|_| panic!("the weights are cached")).unwrap();
}

#[test]
fn unlisted_shard_or_part_prevents_the_download_of_the_others() {
    let index = r#"{"weight_map": {"v": "m-1", "w": "m-2"}}"#;
    for (files, expected) in [
        (&[(CONFIG_FILE, "{}"), (INDEX_FILE, index), ("m-1", "1")][..], "has no m-2"),
        (&[("m-00001-of-00002.gguf", "1")], "has no m-00002-of-00002.gguf"),
    ] {
        let fixture = Fixture::new(files);
        assert_error_contains(fixture.resolve_model("a/b"), expected);
        assert!(fixture.hub.take_requests().iter().all(|request| !request.line.contains("/m-")));
    }
}

#[test]
fn named_chat_templates_are_downloaded() {
    let template = "additional_chat_templates/tool_use.jinja";
    let other_files = [(template, "a"), ("additional_chat_templates/../b.jinja", "b"), ("c/d.jinja", "d")];
    let fixture = Fixture::new(&[MODEL_FILES, &other_files].concat());
    let directory = fixture.resolve_model("a/b").unwrap();
    assert_eq!(list_files(&directory, 1), [template, CONFIG_FILE, WEIGHTS_FILE, "tokenizer.json"]);
}
