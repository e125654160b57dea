//! Tests of which adapter and vocabulary files are downloaded.

use super::*;

const ADAPTER_FILES: [(&str, &str); 3] =
    [(ADAPTER_CONFIG_FILE, "{}"), (ADAPTER_WEIGHTS_FILE, "a"), ("tekken.json", "t")];

#[test]
fn repository_with_only_an_adapter_resolves_to_it() {
    let fixture = Fixture::new(&[&ADAPTER_FILES[..], &[(CONFIG_FILE, "{}"), ("m.gguf", "g")]].concat());
    let directory = fixture.resolve_model("a/b").unwrap();
    assert_eq!(list_files(&directory, 1), ADAPTER_FILES.map(|(name, _)| name));
    assert!(crate::hub::is_adapter(&directory));
    assert_eq!(fixture.resolve_offline("a/b").unwrap(), directory);
}

#[test]
fn merged_model_has_priority_unless_an_adapter_is_requested() {
    let files = [&ADAPTER_FILES[..], MODEL_FILES].concat();
    let fixture = Fixture::new(&files);
    let adapter_downloader = Downloader { requires_adapter: true, ..fixture.create_downloader("a/b") };
    let directory = adapter_downloader.resolve_model(&|_| Ok(())).unwrap();
    assert_eq!(list_files(&directory, 1), [ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, "tokenizer.json"]);

    assert_eq!(fixture.read_weights(), WEIGHTS);
    assert!(!crate::hub::is_adapter(&directory));
}

#[test]
fn repository_without_an_adapter_is_rejected_as_one() {
    let fixture = Fixture::new(MODEL_FILES);
    let downloader = Downloader { requires_adapter: true, ..fixture.create_downloader("a/b") };
    assert_error_contains(downloader.resolve_model(&|_| Ok(())), ADAPTER_CONFIG_FILE);
}
