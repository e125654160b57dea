//! End-to-end tests of the `lowbit` executable.

mod bad_models;
mod bit1;
mod empty_records;
mod fanout;
mod fanout_settings;
#[cfg(unix)]
mod faults;
#[cfg(feature = "train")]
mod finished_training;
mod gguf;
#[cfg(unix)]
mod interruptions;
mod locking;
mod logging;
mod measure;
mod outputs;
#[cfg(unix)]
mod published_configs;
mod replacement;
mod run;
mod settings;
mod splat;
mod text_encodings;
mod usage;

use std::process::{Command, Output};

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_lowbit");

/// Builds a `lowbit` command that runs offline. `arguments` is split at whitespace, and each `@` in it is replaced by
/// the next element of `paths`.
fn build_command(arguments: &str, paths: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    let mut paths = paths.iter();
    for argument in arguments.split_whitespace() {
        command.arg(if argument == "@" { paths.next().unwrap() } else { argument });
    }
    command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", env!("CARGO_TARGET_TMPDIR"));
    command.env("LOWBIT_CACHE", env!("CARGO_TARGET_TMPDIR")).env_remove("RUST_LOG");
    // Mesa's Vulkan layer prints errors if this variable is unset.
    command.env("XDG_RUNTIME_DIR", env!("CARGO_TARGET_TMPDIR"));
    command
}

trait CommandExt {
    /// Runs the command, asserts that it succeeds, and returns its standard output.
    fn read_stdout(&mut self) -> String;

    /// Runs the command with `--json`, asserts that it succeeds, and parses its standard output.
    fn read_json(&mut self) -> Value;

    /// Asserts that the command exits with status 1, no standard output, and one error line that contains `expected`.
    fn assert_fails_with(&mut self, expected: &str);
}

impl CommandExt for Command {
    #[track_caller]
    fn read_stdout(&mut self) -> String {
        let Output { status, stdout, stderr } = self.output().unwrap();
        assert!(status.success(), "{self:?}: {status}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    fn read_json(&mut self) -> Value {
        serde_json::from_str(&self.arg("--json").read_stdout()).unwrap()
    }

    #[track_caller]
    fn assert_fails_with(&mut self, expected: &str) {
        let Output { status, stdout, stderr } = self.output().unwrap();
        let message = String::from_utf8(stderr).unwrap();
        let is_expected = message.starts_with("error: ") && message.lines().count() == 1 && message.contains(expected);
        assert!(
            status.code() == Some(1) && stdout.is_empty() && is_expected,
            "{self:?}: {status}: {message}expected: {expected}"
        );
    }
}
