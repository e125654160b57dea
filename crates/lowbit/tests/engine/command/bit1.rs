//! Tests the commands that take a BIT1 model, and `lowbit bit1 train`.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{CommandExt, build_command};
use crate::bit1::{ReferenceCase, get_model_path, read_reference_cases};
use crate::fixtures::TestDirectory;
use crate::support::FAST;

#[test]
#[cfg(unix)]
fn run_accepts_and_prints_raw_bytes() {
    use std::os::unix::ffi::OsStringExt;

    for ReferenceCase { prompt, expected } in read_reference_cases("dirty-padding") {
        let mut command = build_command("run @ -p", &[&get_model_path("dirty-padding")]);
        command.arg(std::ffi::OsString::from_vec(prompt));
        assert_eq!(command.output().unwrap().stdout, [&expected[..], b"\n"].concat());
        assert_eq!(BASE64_STANDARD.decode(command.read_json()["base64"].as_str().unwrap()).unwrap(), expected);
    }
}

#[test]
fn eval_ignores_byte_order_mark_and_crlf() {
    let directory = TestDirectory::empty();
    let model_path = get_model_path("whole-words");
    let expected = lowbit::bit1::Model::load(&model_path, &FAST).unwrap().bits_per_byte(b"One,\ntwo.\n").unwrap();

    for text in ["One,\ntwo.\n", "\u{feff}One,\r\ntwo.\r\n"] {
        fs::write(directory.join("text"), text).unwrap();
        let report = build_command("eval @ --text @", &[&model_path, &directory.join("text")]).read_json();
        assert_eq!(report["bytes"], 10);
        assert!((report["bits_per_byte"].as_f64().unwrap() - expected).abs() < 1e-12);
    }
}

#[test]
fn inspect_reports_weight_count_and_receptive_field() {
    let report = build_command("inspect @", &[&get_model_path("whole-words")]).read_json();
    assert_eq!(report["model_type"], "bit1");
    assert_eq!(report["weights"], 3 * 128 * (4 * 128 + 3 * 192) + 2 * 128 * 128);
    assert_eq!(report["reach"], 192);
}

#[test]
fn bench_reports_throughput_and_roofline() {
    let report = build_command("bench @ --batch 3 --repeat 1", &[&get_model_path("ties")]).read_json();
    for key in ["prompt_tps", "prompt_limit_tps", "generate_tps", "generate_limit_tps"] {
        assert!(report[key].as_f64().unwrap() > 0.0, "{report}");
    }
}

#[test]
fn invalid_or_unsupported_arguments_are_rejected() {
    for (arguments, expected_message) in [
        ("run @", "pass -p or -f"),
        ("run @ --prompt=", "the prompt is empty"),
        ("run @ -p é", "byte 195"),
        ("run @ -p A -n 300", "maximum sequence length of 300"),
        ("run @ -p A --system B", "--system does not apply to a BIT1 model"),
        ("bench @ --quant nvfp4", "--quant does not apply"),
        ("bench @ --generate 300", "maximum sequence length of 300"),
        ("logits @ --ids 1 -o unwritten.npy", "this is a BIT1 model"),
    ] {
        build_command(arguments, &[&get_model_path("odd-sizes")]).assert_fails_with(expected_message);
    }
}

#[test]
fn file_truncated_within_magic_is_rejected() {
    let directory = TestDirectory::empty();
    for length in 0..=4 {
        fs::write(directory.join("model.bin"), &b"BIT1"[..length]).unwrap();
        build_command("inspect @", &[&directory.join("model.bin")]).assert_fails_with("the file is truncated");
    }
}

#[test]
#[cfg(feature = "train")]
fn train_learns_text_and_ignores_byte_order_mark_and_crlf() {
    let directory = TestDirectory::empty();
    let make_train_command = |text: &str, output_name: &str, step_count: usize| {
        fs::write(directory.join("text"), text).unwrap();
        let arguments = format!("bit1 train @ -o @ --width 64 --layers 2 --feed-forward 40 --steps {step_count}");
        build_command(&arguments, &[&directory.join("text"), &directory.join(output_name)])
    };

    let text = "to be, or not\n".repeat(50);
    let report = make_train_command(&text, "lf.bin", 60).read_json();
    assert!(report["bits_per_byte"].as_f64().unwrap() < 0.5);
    assert_eq!(report["bytes"], directory.read_file("lf.bin").len());
    assert_eq!(build_command("run @ -n 15 -p not", &[&directory.join("lf.bin")]).read_stdout(), "\nto be, or not\n\n");

    let crlf_text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let crlf_report = make_train_command(&crlf_text, "crlf.bin", 60).read_json();
    assert_eq!(crlf_report["last_bits_per_byte"], report["last_bits_per_byte"]);
    assert_eq!(make_train_command(&crlf_text, "lf.bin", 61).read_json()["steps"], 61);

    make_train_command("", "empty.bin", 1).assert_fails_with("the file is empty");
    make_train_command(&text, "text", 1).assert_fails_with("it exists");
}
