//! Which existing files the output of each command replaces.

use std::fs;
use std::process::Command;

use super::{CommandExt, build_command};
use crate::calibration::copy_with_short_context;
use crate::fanout::get_fanout_fixture_path;
use crate::fixtures::{CONFIG_FILE, TestDirectory, WEIGHTS_FILE, get_fixture_path, read_directory_files};
use crate::support::assert_error_contains;

const INPUT_MESSAGE: &str = "the output would be written over or into the input";
const FORCE_MESSAGE: &str = "force its replacement with --force";
const SPLAT_OPTIONS: &str = "--gaussians 32 --steps 1";

/// Asserts that `command` fails with `expected_message`, and leaves the file at `path` unchanged.
#[track_caller]
fn assert_file_is_kept(command: &mut Command, path: &str, expected_message: &str) {
    let contents = fs::read(path).unwrap();
    command.assert_fails_with(expected_message);
    assert!(fs::read(path).unwrap() == contents, "{command:?}");
}

fn build_splat_command(photo_path: &str, output_path: &str) -> Command {
    let model_path = get_fixture_path("splat/model");
    build_command(&format!("splat @ -o @ --model @ {SPLAT_OPTIONS}"), &[photo_path, output_path, &model_path])
}

fn read_photo() -> Vec<u8> {
    fs::read(get_fixture_path("splat/cases/input.png")).unwrap()
}

#[test]
fn file_of_another_kind_needs_force_and_keeps_its_mode() {
    let language_model = get_fixture_path("llama-bf16");
    let [texts, encoder, fanout_model, queries, checkpoint] =
        ["texts.jsonl", "bert", "model.bin", "queries.npy", "state.safetensors"].map(get_fanout_fixture_path);
    let photo = get_fixture_path("splat/cases/input.png");
    let splat_model = get_fixture_path("splat/model");
    let splat_arguments = format!("splat @ --model @ --no-preview {SPLAT_OPTIONS}");
    let splat_inputs = [photo.as_str(), &splat_model];

    let bit1_model = fs::read(get_fixture_path("lowbit-v1-training/model.bin")).unwrap();
    let mesh = b"ply\nformat ascii 1.0\nelement vertex 0\nproperty float x\nend_header\n";
    let text_of_two_splat_records = "Some notes that have 32 bytes.\r\n".repeat(2);
    let empty_gzip_file = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x03\0\0\0\0\0\0\0\0\0";

    for (arguments, inputs, output_name, contents) in [
        ("logits @ --ids 1", &[language_model.as_str()][..], "notes.txt", &b"notes"[..]),
        ("fanout embed @ --encoder @", &[&texts, &encoder], "notes.npy", b"notes"),
        ("fanout run @ --queries @", &[&fanout_model, &queries], "notes.npy", b"notes"),
        ("fanout export @ --heads 4", &[&checkpoint], "model.bin", &bit1_model),
        ("fanout export @ --heads 4", &[&checkpoint], "notes.txt", b"B1FO is a 1-bit model"),
        (&splat_arguments, &splat_inputs, "mesh.ply", mesh),
        (&splat_arguments, &splat_inputs, "notes.splat", text_of_two_splat_records.as_bytes()),
        (&splat_arguments, &splat_inputs, "archive.spz", empty_gzip_file),
    ] {
        let directory = TestDirectory::empty().with_file(output_name, contents);
        let output_path = directory.join(output_name);
        #[cfg(unix)]
        fs::set_permissions(&output_path, std::os::unix::fs::PermissionsExt::from_mode(0o640)).unwrap();
        let permissions = fs::metadata(&output_path).unwrap().permissions();
        let create_command = || build_command(&format!("{arguments} -o @"), &[inputs, &[&output_path]].concat());

        assert_file_is_kept(&mut create_command(), &output_path, FORCE_MESSAGE);
        create_command().arg("--force").read_stdout();
        assert!(directory.read_file(output_name) != contents, "{arguments}");
        // The file is now of the kind that the command writes.
        create_command().read_stdout();
        assert_eq!(fs::metadata(&output_path).unwrap().permissions(), permissions, "{arguments}");
        assert_eq!(read_directory_files(directory.path()).len(), 1, "{arguments}");
    }
}

#[test]
fn logits_never_replace_the_model_its_calibration_text_or_its_cached_copy() {
    let model = copy_with_short_context("llama-bf16");
    let directory = TestDirectory::empty().with_file("text.txt", "Some text.");
    fs::hard_link(model.join(WEIGHTS_FILE), directory.join("link")).unwrap();
    for output_path in [model.join(WEIGHTS_FILE), model.join(CONFIG_FILE), directory.join("link")] {
        let mut command = build_command("logits @ --ids 1 --force -o @", &[model.path(), &output_path]);
        assert_file_is_kept(&mut command, &output_path, INPUT_MESSAGE);
    }

    let text_path = directory.join("text.txt");
    let arguments = "logits @ --ids 1 --quant nf3 --calibrate @ --force -o @";
    assert_file_is_kept(
        &mut build_command(arguments, &[model.path(), &text_path, &text_path]),
        &text_path,
        INPUT_MESSAGE,
    );

    let cache = TestDirectory::empty();
    let run_calibrated = |output_path: &str| {
        let mut command = build_command("logits @ --ids 1 --quant nf3 --force -o @", &[model.path(), output_path]);
        command.env("LOWBIT_CACHE", cache.path()).output().unwrap()
    };
    assert!(run_calibrated(&model.join("logits.npy")).status.success());
    let mut cache_paths = fs::read_dir(cache.path()).unwrap().map(|entry| entry.unwrap().path());
    let cached_path = cache_paths.find(|path| path.is_dir()).unwrap().join(WEIGHTS_FILE);
    let stderr = String::from_utf8(run_calibrated(cached_path.to_str().unwrap()).stderr).unwrap();
    assert!(stderr.contains(INPUT_MESSAGE), "{stderr}");
}

#[test]
fn fanout_outputs_never_replace_an_input() {
    let trained = TestDirectory::from_fixture("lowbit-v1-fanout/trained")
        .with_file("queries.npy", fs::read(get_fanout_fixture_path("queries.npy")).unwrap());
    let queries_path = trained.join("queries.npy");
    let run_arguments = "fanout run @ --queries @ --force -o @";
    for (model_path, output_name) in [
        (trained.path(), "index.safetensors"),
        (trained.path(), "queries.npy"),
        (&trained.join("model.bin"), "model.bin"),
        (&trained.join("model.bin"), "model.bin.json"),
    ] {
        let output_path = trained.join(output_name);
        let mut command = build_command(run_arguments, &[model_path, &queries_path, &output_path]);
        assert_file_is_kept(&mut command, &output_path, INPUT_MESSAGE);
    }

    let checkpoint_path = trained.join("training.safetensors");
    let mut command = build_command("fanout export @ --force -o @", &[&checkpoint_path, &checkpoint_path]);
    assert_file_is_kept(&mut command, &checkpoint_path, INPUT_MESSAGE);

    // The check precedes loading, so the encoder need not be valid.
    let encoder = TestDirectory::empty().with_file(WEIGHTS_FILE, "weights");
    let texts = TestDirectory::empty().with_file("texts.txt", "text");
    for output_path in [encoder.join(WEIGHTS_FILE), texts.join("texts.txt")] {
        let paths = [&texts.join("texts.txt"), encoder.path(), &output_path];
        let mut command = build_command("fanout embed @ --encoder @ --force -o @", &paths);
        assert_file_is_kept(&mut command, &output_path, INPUT_MESSAGE);
    }
}

#[test]
fn side_files_replace_only_earlier_ones_even_with_force() {
    let photo_path = get_fixture_path("splat/cases/input.png");
    for (side_name, contents, expected_message) in [
        ("a.preview.png", read_photo(), "is not a preview that lowbit wrote"),
        ("a.ply.resume", b"notes".into(), "is not a resume checkpoint"),
    ] {
        let directory = TestDirectory::empty().with_file(side_name, contents);
        let mut command = build_splat_command(&photo_path, &directory.join("a.ply"));
        assert_file_is_kept(command.arg("--force"), &directory.join(side_name), expected_message);
        assert_eq!(read_directory_files(directory.path()).len(), 1);
    }

    let directory = TestDirectory::empty().with_file("model.bin.json", r#"{"author": "me"}"#);
    let paths = [&get_fixture_path("lowbit-v1-fanout/trained/training.safetensors"), &directory.join("model.bin")];
    let mut command = build_command("fanout export @ --force -o @", &paths.map(String::as_str));
    assert_file_is_kept(&mut command, &directory.join("model.bin.json"), "is not the settings of a B1FO model");

    #[cfg(feature = "train")]
    {
        let paths =
            [&get_fixture_path("lowbit-v1-fanout/corpus.txt"), directory.path(), &get_fanout_fixture_path("bert")];
        let mut command = build_command("fanout train @ -o @ --encoder @ --hidden 32 --steps 1", &paths);
        assert_file_is_kept(&mut command, &directory.join("model.bin.json"), "is not the settings of a B1FO model");
    }
    assert_eq!(read_directory_files(directory.path()).len(), 1);
}

#[test]
fn splat_replaces_its_own_preview_and_skips_it_as_a_photo() {
    let directory = TestDirectory::empty().with_file("a.png", read_photo());
    let preview_path = directory.join("a.preview.png");
    build_splat_command(&directory.join("a.png"), directory.path()).read_stdout();
    let files = read_directory_files(directory.path());
    assert!(files.keys().eq(["a.ply", "a.png", "a.preview.png"]));

    let report = build_splat_command(&directory.join("a.png"), directory.path()).arg(&preview_path).read_json();
    assert_eq!(report["objects"].as_array().unwrap().len(), 1);
    assert!(read_directory_files(directory.path()) == files);

    let output = build_splat_command(&preview_path, &directory.join("b.ply")).output().unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains("every image is a preview"));
}

#[test]
fn quantized_splat_model_is_never_written_over_its_source() {
    let directory = TestDirectory::from_fixture("splat/model");
    let files = read_directory_files(directory.path());
    let model = lowbit::splat::Model::open(directory.path(), None, None).unwrap();

    assert_error_contains(model.write_quantized(directory.path().as_ref()), "the output directory is not empty");
    assert!(read_directory_files(directory.path()) == files);
}
