use std::fs;
use std::io::Write;

use tempfile::TempDir;

use super::*;

const TEST_KIND: FileKind =
    FileKind { description: "a result", matches_prefix: |prefix| prefix.starts_with(b"result") };
const INPUT_MESSAGE: &str = "written over or into the input";

/// Creates a temporary directory with `files`, each given as its relative path and its contents.
fn create_directory(files: &[(&str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    directory
}

fn write_result(output: Result<OutputFile>) -> Result<()> {
    output?.write(|mut file| file.write_all(b"result 2"))
}

#[track_caller]
fn assert_rejected(policy: &OutputPolicy, path: &Path, expected_message: &str) {
    let contents = fs::read(path).ok();
    let error = policy.plan_file(path, TEST_KIND).unwrap_err();
    assert!(error.to_string().contains(expected_message), "{error}");
    assert_eq!(fs::read(path).ok(), contents);
}

#[test]
fn replacement_depends_on_kind_force_and_whether_the_file_was_named() {
    for (contents, is_forced, is_side_file, is_replaced) in [
        ("result 1", false, false, true),
        ("result 1", false, true, true),
        ("", false, false, true),
        ("", true, true, false),
        ("notes", false, false, false),
        ("notes", true, false, true),
        ("notes", true, true, false),
    ] {
        let directory = create_directory(&[("output", contents)]);
        let path = directory.path().join("output");
        let policy = OutputPolicy::default().with_force(is_forced);
        let plan_output = if is_side_file { OutputPolicy::plan_side_file } else { OutputPolicy::plan_file };

        let result = write_result(plan_output(&policy, &path, TEST_KIND));
        let case = format!("{contents:?}, forced: {is_forced}, side file: {is_side_file}");
        assert_eq!(result.is_ok(), is_replaced, "{case}");
        assert_eq!(fs::read_to_string(&path).unwrap(), if is_replaced { "result 2" } else { contents }, "{case}");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1, "{case}");
        if let Err(error) = result {
            assert_eq!(error.to_string().ends_with(FORCE_HINT), !is_side_file, "{error}");
        }
    }
}

#[test]
fn input_of_the_same_kind_is_protected_under_every_name() {
    let directory = create_directory(&[("data/input", "result 1")]);
    let root = directory.path();
    fs::hard_link(root.join("data/input"), root.join("hard_link")).unwrap();

    for input in ["data/input", "data"] {
        let policy = OutputPolicy::default().with_force(true).with_inputs([root.join(input)]);
        for name in ["data/input", "data/../data/input", "hard_link"] {
            assert_rejected(&policy, &root.join(name), INPUT_MESSAGE);
        }
    }
}

#[test]
fn input_directory_receives_no_new_output() {
    let directory = create_directory(&[("corpus/document", "text")]);
    let policy = OutputPolicy::default().with_inputs([directory.path().join("corpus")]);
    assert_rejected(&policy, &directory.path().join("corpus/new"), INPUT_MESSAGE);
    assert!(policy.check_outside_inputs(&directory.path().join("corpus/new/nested")).is_err());
    policy.check_outside_inputs(&directory.path().join("corpus-trained/nested")).unwrap();
}

#[test]
fn model_directory_protects_its_files_and_accepts_outputs() {
    let directory = create_directory(&[("config.json", "{}"), ("pooling/config.json", "{}")]);
    let root = directory.path();
    for model in [root, &root.join("config.json")] {
        let policy = OutputPolicy::default().with_force(true).with_model(model);
        assert_rejected(&policy, &root.join("config.json"), INPUT_MESSAGE);
        assert_rejected(&policy, &root.join("pooling/config.json"), INPUT_MESSAGE);
        // The second iteration replaces the output of the first.
        write_result(policy.plan_file(root.join("output"), TEST_KIND)).unwrap();
    }
}

#[test]
fn gguf_model_protects_its_parts_and_no_other_file() {
    let parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let directory = create_directory(&[(parts[0], "GGUF"), (parts[1], "GGUF"), ("notes", "notes")]);
    let policy = OutputPolicy::default().with_force(true).with_model(directory.path().join(parts[1]));
    for part in parts {
        assert_rejected(&policy, &directory.path().join(part), INPUT_MESSAGE);
    }
    write_result(policy.plan_file(directory.path().join("notes"), TEST_KIND)).unwrap();
}

#[test]
fn hub_cache_is_always_protected() {
    let names = ["models--a--b/blobs/123", "models--a--b/snapshots/456/config.json"];
    let directory = create_directory(&names.map(|name| (name, "result 1")));
    let policy = OutputPolicy::default().with_force(true);
    for name in names {
        assert_rejected(&policy, &directory.path().join(name), "into the Hugging Face cache");
    }
    let error = crate::OutputLock::acquire(&directory.path().join("models--a--b/trained")).err().unwrap();
    assert!(error.to_string().contains("into the Hugging Face cache"), "{error}");
}

#[test]
fn file_that_appears_during_the_write_is_kept() {
    let directory = create_directory(&[]);
    let path = directory.path().join("output");
    let output = OutputPolicy::default().plan_file(&path, TEST_KIND).unwrap();

    let error = output.write(|_| fs::write(&path, "notes")).unwrap_err();
    assert!(error.to_string().contains("is not a result"), "{error}");
    assert_eq!(fs::read(&path).unwrap(), b"notes");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn unwritable_path_is_rejected_when_planned() {
    let directory = create_directory(&[]);
    assert_rejected(&OutputPolicy::default(), directory.path(), "is a directory");
    assert_rejected(&OutputPolicy::default(), &directory.path().join("absent/output"), "output: no such directory");
}

#[test]
fn name_of_the_maximum_length_is_writable() {
    let directory = create_directory(&[]);
    write_result(OutputPolicy::default().plan_file(directory.path().join("n".repeat(255)), TEST_KIND)).unwrap();
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn symlinks_in_either_direction_do_not_hide_an_input() {
        let directory = create_directory(&[("model/config.json", "{}"), ("storage/weights", "weights")]);
        let root = directory.path();
        symlink("../storage/weights", root.join("model/weights")).unwrap();
        symlink("absent", root.join("model/dangling")).unwrap();
        symlink("model/config.json", root.join("file_link")).unwrap();
        symlink("model", root.join("directory_link")).unwrap();

        let policy = OutputPolicy::default().with_force(true).with_model(root.join("model"));
        for name in ["model/weights", "storage/weights", "file_link", "directory_link/config.json"] {
            assert_rejected(&policy, &root.join(name), INPUT_MESSAGE);
        }
    }

    #[test]
    fn output_is_written_through_a_symlink() {
        let directory = create_directory(&[]);
        let link_path = directory.path().join("link");
        symlink("target", &link_path).unwrap();

        // The link is dangling in the first iteration.
        for _ in 0..2 {
            write_result(OutputPolicy::default().plan_file(&link_path, TEST_KIND)).unwrap();
            assert!(link_path.is_symlink());
            assert_eq!(fs::read(directory.path().join("target")).unwrap(), b"result 2");
        }
    }

    #[test]
    fn replacement_keeps_the_mode_and_is_private_until_complete() {
        let directory = create_directory(&[("output", "result 1")]);
        let path = directory.path().join("output");
        let get_mode = |metadata: io::Result<fs::Metadata>| metadata.unwrap().permissions().mode() & 0o777;
        for mode in [0o600, 0o444, 0o775] {
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            let output = OutputPolicy::default().plan_file(&path, TEST_KIND).unwrap();
            let result = output.write(|mut file| {
                assert_eq!(get_mode(file.metadata()), 0o600);
                file.write_all(b"result 2")
            });
            result.unwrap();
            assert_eq!(get_mode(path.metadata()), mode);
        }
    }
}
