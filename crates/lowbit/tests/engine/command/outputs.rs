//! `lowbit quantize` and `logits`: the files that they write, and what a failure leaves behind.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{CommandExt, build_command};
use crate::calibration::copy_with_short_context;
use crate::fixtures::{CONFIG_FILE, TestDirectory, WEIGHTS_FILE, get_fixture_path, read_directory_files};
use crate::support::{FAST, PHASES, PRECISE, assert_same_bits, load_model, read_expected_logits};

const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(300);

#[test]
fn logits_are_written_as_a_numpy_array() {
    let name = "qwen3-modelopt-nvfp4";
    let output_directory = TestDirectory::empty();
    let (ids, _) = read_expected_logits(name, "logits");
    let id_list = Vec::from_iter(ids.iter().map(u32::to_string)).join(",");
    for (precision, cpu) in [("", FAST), ("--precise", PRECISE)] {
        for (phase_flag, phase) in ["", "--stepwise"].into_iter().zip(PHASES) {
            let arguments = format!("logits @ -o @ --ids {id_list} {precision} {phase_flag}");
            let report =
                build_command(&arguments, &[&get_fixture_path(name), &output_directory.join("out.npy")]).read_json();
            assert_eq!(report, json!({ "output": output_directory.join("out.npy"), "tokens": 40, "vocabulary": 256 }));
            let file = output_directory.read_file("out.npy");
            let array = npyz::NpyFile::new(&file[..]).unwrap();
            assert_eq!((array.shape(), array.order()), (&[40, 256][..], npyz::Order::C));
            assert_same_bits(
                &array.into_vec().unwrap(),
                &load_model(&get_fixture_path(name), cpu).compute_logits(&ids, phase).unwrap(),
                arguments,
            );
        }
    }
    assert_eq!(read_directory_files(output_directory.path()).len(), 1);
}

#[test]
fn quantized_output_is_complete_and_independent_of_thread_count() {
    let source = copy_with_short_context("llama-bf16");
    let output_directory = TestDirectory::empty();
    for (format, bits) in [("nvfp4", 4.5), ("nf3", 3.25), ("int8", 8.5)] {
        let [first, second] = [1, 3].map(|threads| {
            let quantized = output_directory.join(&format!("{format}/{threads}"));
            let arguments = format!("quantize @ -o @ --format {format} --threads {threads}");
            let report = build_command(&arguments, &[source.path(), &quantized]).read_json();
            assert!(report["format"] == format && (report["bits_per_weight"].as_f64().unwrap() - bits).abs() < 0.01);
            quantized
        });
        let files = read_directory_files(&first);
        assert!(files == read_directory_files(second), "{format}");
        assert!(files.keys().eq([
            "README.md",
            CONFIG_FILE,
            "generation_config.json",
            WEIGHTS_FILE,
            "tokenizer.json",
            "tokenizer_config.json"
        ]));
        let arguments = format!("run @ -p Hi -n 8 --quant {format} --calibrate self");
        let on_load = build_command(&arguments, &[source.path()])
            .env("LOWBIT_CACHE", output_directory.join("cache"))
            .read_stdout();
        assert_eq!(build_command("run @ -p Hi -n 8", &[&first]).read_stdout(), on_load);
    }
}

#[test]
fn load_time_nf3_reports_calibration_and_its_cache_path() {
    let source = copy_with_short_context("llama-bf16");
    let cache = TestDirectory::empty();
    let [first, second] = [(); 2].map(|()| {
        let mut command = build_command("run @ -p Hi -n 2 --quant nf3", &[source.path()]);
        String::from_utf8(command.env("LOWBIT_CACHE", cache.path()).output().unwrap().stderr).unwrap()
    });
    assert!(first.starts_with("calibrating") && !second.contains("calibrating"), "{first}{second}");
    assert!([first, second].iter().all(|stderr| stderr.contains(&format!("calibrated model in {}", cache.path()))));
}

#[test]
fn killed_run_leaves_no_output_and_resumes_to_the_same_bytes() {
    let source = copy_with_short_context("glm-moe-dsa-bf16");
    let output_directory = TestDirectory::empty();
    let quantize = |name: &str| {
        build_command("quantize @ -o @ --bits 4 --threads 1", &[source.path(), &output_directory.join(name)])
    };
    let mut child = quantize("killed").spawn().unwrap();
    let deadline = Instant::now() + CHECKPOINT_TIMEOUT;
    while fs::metadata(output_directory.join("killed.lowbit-partial/journals/survey")).is_err() {
        assert!(child.try_wait().unwrap().is_none(), "the process exited before its first checkpoint");
        assert!(Instant::now() < deadline, "no checkpoint was written within {CHECKPOINT_TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(1));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(fs::metadata(output_directory.join("killed")).is_err());
    let [resumed, complete] =
        ["killed", "whole"].map(|name| String::from_utf8(quantize(name).output().unwrap().stderr).unwrap());
    assert!(resumed.contains("resuming") && !complete.contains("resuming"), "{resumed}{complete}");
    assert!(
        read_directory_files(output_directory.join("killed")) == read_directory_files(output_directory.join("whole"))
    );
}

#[test]
fn an_existing_output_is_left_untouched() {
    let directory = TestDirectory::from_fixture("mistral-window");
    let before = read_directory_files(directory.path());
    build_command("quantize @ -o @", &[directory.path(); 2])
        .assert_fails_with(&format!("{}: the output directory is not empty", directory.path()));
    build_command("quantize @ -o @", &[directory.path(), &directory.join(CONFIG_FILE)])
        .assert_fails_with("config.json: ");
    build_command("logits @ --ids 64 -o @", &[directory.path(), &directory.join("out.npy")])
        .assert_fails_with("outside the model's vocabulary");
    build_command("logits @ --ids 1 -o @", &[directory.path(), &directory.join("absent/out.npy")])
        .assert_fails_with("out.npy: ");
    assert!(read_directory_files(directory.path()) == before);
    let working_directory = TestDirectory::empty();
    build_command("quantize @ -o .", &[&get_fixture_path("mixtral")])
        .current_dir(working_directory.path())
        .assert_fails_with("the current directory");
}

#[test]
fn source_that_cannot_be_quantized_leaves_no_output() {
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    let nan_in_head = TestDirectory::from_fixture("llama-bf16")
        .edit_tensors(|tensors| tensors.get_mut("lm_head.weight").unwrap().bytes.fill(0xFF));
    for (source, expected_message) in [
        (nan_in_head, "model.safetensors: tensor lm_head.weight contains a weight that is NaN"),
        (
            TestDirectory::from_fixture("qwen3-modelopt-nvfp4"),
            "is already nvfp4; quantize the float model to int8 instead",
        ),
        (
            TestDirectory::from_fixture("llama-bf16").with_file("tokenizer.json", pointer),
            "tokenizer.json: this is a Git LFS pointer",
        ),
    ] {
        let output_directory = TestDirectory::empty();
        build_command("quantize @ -o @ --format int8", &[source.path(), &output_directory.join("packed")])
            .assert_fails_with(expected_message);
        assert_eq!(fs::read_dir(output_directory.path()).unwrap().count(), 0, "{expected_message}");
    }
}

#[cfg(unix)]
#[test]
fn write_failure_names_the_file_and_leaves_no_partial_output() {
    let model = get_fixture_path("llama-bf16");
    let output_directory = TestDirectory::empty().with_file("old.npy", "old");
    for (arguments, output, expected_message) in [
        ("quantize @ -o @ --calibrate none", "packed", "packed/model.safetensors: File too large"),
        ("logits @ -o @ --ids 1,2,3,4,5,6,7,8,9,10 --force", "old.npy", "old.npy: File too large"),
    ] {
        // A limit of a few kilobytes on each file. With its signal ignored, writes fail as on a full disk.
        let mut limited = std::process::Command::new("sh");
        limited.args(["-c", "trap '' XFSZ; ulimit -f 8; exec \"$@\"", "sh", super::PROGRAM]);
        limited
            .args(build_command(arguments, &[&model, &output_directory.join(output)]).get_args())
            .assert_fails_with(expected_message);
        assert_eq!(read_directory_files(output_directory.path()), [("old.npy".into(), b"old".into())].into());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_device_is_reported() {
    let directory = TestDirectory::from_fixture("llama-bf16");
    build_command("logits @ --ids 1 -o /dev/full", &[directory.path()]).assert_fails_with("/dev/full: No space left");
    for arguments in ["inspect @", "run @ -p Hi -n 4"] {
        let full = fs::File::options().write(true).open("/dev/full").unwrap();
        build_command(arguments, &[directory.path()]).stdout(full).assert_fails_with("standard output: No space left");
    }
}
