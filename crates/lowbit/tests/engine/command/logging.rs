//! `RUST_LOG` selects the log events that the command prints to standard error.

use super::build_command;

/// A debug event of `lowbit_storage`, which is logged when a Hub model is not in the cache.
const DEBUG_EVENT: &str = "no cached ref";

/// Inspects a Hub model that is not cached, which fails because the tests run offline. Returns standard error.
#[track_caller]
fn read_stderr(rust_log: &str) -> String {
    let output = build_command("inspect lowbit-tests/uncached", &[]).env("RUST_LOG", rust_log).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{}: {stderr}", output.status);
    assert!(stderr.lines().last().unwrap().starts_with("error: lowbit-tests/uncached: "), "{stderr}");
    stderr
}

#[test]
fn rust_log_filters_events_by_target_and_level() {
    for rust_log in ["debug", "lowbit=trace", "lowbit_llm=warn,lowbit_storage=debug"] {
        let stderr = read_stderr(rust_log);
        assert!(stderr.contains(DEBUG_EVENT), "RUST_LOG={rust_log}: {stderr}");
    }
    for rust_log in ["", "lowbit=info", "lowbit_llm=trace"] {
        let stderr = read_stderr(rust_log);
        assert_eq!(stderr.lines().count(), 1, "RUST_LOG={rust_log}: {stderr}");
    }
}

#[test]
fn invalid_rust_log_is_reported_and_ignored() {
    let stderr = read_stderr("lowbit=verbose");
    assert!(stderr.starts_with("note: ignoring RUST_LOG=lowbit=verbose: "), "{stderr}");
    assert_eq!(stderr.lines().count(), 2, "{stderr}");
}
