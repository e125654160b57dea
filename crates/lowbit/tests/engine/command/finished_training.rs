//! What `bit1 train` and `fanout train` do when their output already holds a finished run.

use super::{CommandExt, build_command};
use crate::fixtures::{TestDirectory, get_fixture_path, read_directory_files};

/// `arguments` has one `@` for each of `input_paths`. `output_name` is relative to a new directory.
fn assert_finished_run_is_kept_or_continued(arguments: &str, input_paths: &[&str], output_name: &str) {
    let directory = TestDirectory::empty();
    let output_path = directory.join(output_name);
    let build_train_command =
        |flags: &str| build_command(&format!("{arguments} -o @ {flags}"), &[input_paths, &[&output_path]].concat());
    let first_report = build_train_command("--steps 4 --seed 1").read_stdout();
    assert!(!first_report.contains("already complete"), "{first_report}");
    let expected_files = read_directory_files(directory.path());

    build_train_command("--steps 4 --seed 2").assert_fails_with("was trained with seed 1, not 2; to start a new run");
    build_train_command("--steps 9").assert_fails_with("was trained with seed 1, not 0");
    build_train_command("--steps 3 --seed 1").assert_fails_with("trained for 4 steps, more than the requested 3");
    for flags in ["--steps 4 --seed 1", "--minutes 1e-9 --seed 1"] {
        let report = build_train_command(flags).read_stdout();
        assert!(report.contains("already complete after 4 steps") && !report.contains("wrote"), "{report}");
    }
    assert!(read_directory_files(directory.path()) == expected_files);

    assert_eq!(build_train_command("--steps 6 --seed 1").read_json()["steps"], 6);
}

#[test]
fn bit1_run_is_kept_or_continued() {
    let text_path = get_fixture_path("lowbit-v1-training/text.txt");
    assert_finished_run_is_kept_or_continued("bit1 train @ --width 16 --layers 1", &[&text_path], "model.bin");
}

#[test]
fn fanout_run_is_kept_or_continued() {
    let corpus_path = get_fixture_path("lowbit-v1-fanout/corpus.txt");
    let encoder_path = get_fixture_path("fanout/bert");
    assert_finished_run_is_kept_or_continued(
        "fanout train @ --encoder @ --hidden 32",
        &[&corpus_path, &encoder_path],
        "",
    );
}
