//! A fan-out model that lowbit trained fails without its sidecar file, instead of giving wrong results.

use super::{CommandExt, build_command};
use crate::fanout::get_fanout_fixture_path;
use crate::fixtures::{TestDirectory, get_fixture_path};

const MISSING_MESSAGE: &str = "model.bin.json: this file is missing";

/// Asserts that the model in `trained` runs, and that it fails without its sidecar file, in place and when copied alone.
#[track_caller]
fn assert_sidecar_is_required(trained: TestDirectory, queries_path: &str) {
    let lone_model = TestDirectory::empty().with_file("model.bin", trained.read_file("model.bin"));
    let create_run_command = |model_path: &str| {
        build_command("fanout run @ --queries @ -o @", &[model_path, queries_path, &lone_model.join("out.npy")])
    };
    create_run_command(trained.path()).read_stdout();

    let trained = trained.without_file("model.bin.json");
    create_run_command(trained.path()).assert_fails_with(MISSING_MESSAGE);
    create_run_command(&lone_model.join("model.bin")).assert_fails_with(MISSING_MESSAGE);
    build_command("fanout search @ --queries @", &[trained.path(), queries_path]).assert_fails_with(MISSING_MESSAGE);
}

#[test]
fn version_1_model_requires_its_sidecar() {
    let trained = TestDirectory::from_fixture("lowbit-v1-fanout/trained");
    assert_sidecar_is_required(trained, &get_fanout_fixture_path("queries.npy"));
}

#[test]
#[cfg(feature = "train")]
fn newly_trained_model_requires_its_sidecar_and_export_recreates_it() {
    let trained = TestDirectory::empty();
    let paths = [&get_fixture_path("lowbit-v1-fanout/corpus.txt"), trained.path(), &get_fanout_fixture_path("bert")];
    build_command("fanout train @ -o @ --encoder @ --hidden 32 --steps 5", &paths).read_stdout();

    let checkpoint_path = trained.join("training.safetensors");
    build_command("fanout export @ -o @", &[&checkpoint_path, &trained.join("exported.bin")]).read_stdout();
    assert_eq!(trained.read_file("exported.bin.json"), trained.read_file("model.bin.json"));

    assert_sidecar_is_required(trained, &get_fanout_fixture_path("bert.npy"));
}

#[test]
fn export_of_a_trained_checkpoint_without_settings_fails_to_load() {
    let directory = TestDirectory::empty();
    let checkpoint_path = get_fixture_path("lowbit-v1-fanout/trained/training.safetensors");
    build_command("fanout export @ -o @", &[&checkpoint_path, &directory.join("model.bin")]).read_stdout();
    build_command("bench @", &[&directory.join("model.bin")]).assert_fails_with(MISSING_MESSAGE);
}
