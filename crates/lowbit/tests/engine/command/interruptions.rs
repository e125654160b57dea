//! Kills each long command, and fills its disk, at seeded random points. No earlier file may be damaged, and the
//! resumed command must write the same bytes as an uninterrupted one.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lowbit_formats::files::MODEL_CARD_FILE;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::faults::{Fault, LIMIT_BLOCK_BYTES, list_file_sizes, run_with_fault};
use super::{CommandExt, build_command};
use crate::calibration::copy_with_short_context;
use crate::fixtures::{TestDirectory, get_fixture_path, read_tensors};

const FAULT_KIND_COUNT: usize = 3;
/// A fault can come too late to interrupt the command, so rounds repeat until each kind has done so this many times.
const MIN_INTERRUPTION_COUNT: usize = 3;
const MAX_ROUND_COUNT: usize = 40;
const MAX_FAULTS_PER_ROUND: usize = 5;
/// Training checkpoints record the elapsed time, so only their tensors are compared.
const TRAINING_CHECKPOINTS: [&str; 2] = ["model.bin.train", "trained/training.safetensors"];

/// The contents of each file under a directory, by its relative path.
type Files = BTreeMap<PathBuf, Vec<u8>>;

/// A command whose outputs have paths relative to its working directory.
struct Scenario {
    command: Command,
    /// A command that writes the outputs that exist before `command` starts.
    earlier_command: Option<Command>,
    /// The end of the path of a file that holds resumable progress. Some fault must leave that file.
    progress_suffix: Option<&'static str>,
    /// For a trainer, which saves intermediate models: the model's path, and a command that must be able to use it.
    intermediate_model: Option<(&'static str, Command)>,
}

impl Scenario {
    fn new(arguments: &str, paths: &[&str]) -> Self {
        let mut command = build_command(&format!("{arguments} --threads 1"), paths);
        command.env("LOWBIT_CACHE", "cache");
        Self { command, earlier_command: None, progress_suffix: None, intermediate_model: None }
    }

    fn assert_survives_faults(mut self, seed: u64) {
        let reference_directory = TestDirectory::empty().with_file("notes.txt", "an unrelated file");
        let reference_path = Path::new(reference_directory.path());
        if let Some(command) = &self.earlier_command {
            run_with_fault(command, reference_path, None);
        }
        let initial_files = read_files(reference_path);
        let max_change_count = run_with_fault(&self.command, reference_path, None).change_count.max(1);
        let expected_files = read_files(reference_path);
        assert!(expected_files != initial_files, "the command wrote nothing");
        let max_block_count = *list_file_sizes(reference_path).values().max().unwrap() as usize / LIMIT_BLOCK_BYTES;

        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut interruption_counts = [0; FAULT_KIND_COUNT];
        let mut has_left_progress = self.progress_suffix.is_none();
        for _ in 0..MAX_ROUND_COUNT {
            let directory = initial_files.iter().fold(TestDirectory::empty(), |directory, (path, contents)| {
                directory.with_file(path.to_str().unwrap(), contents)
            });
            let path = Path::new(directory.path());
            let mut faults = Vec::new();
            let mut is_complete = false;
            let mut is_killed_after_publication = false;
            while !is_complete && faults.len() < MAX_FAULTS_PER_ROUND {
                // Cubing favors low limits, so that small files are cut too.
                let block_count = (rng.random::<f64>().powi(3) * max_block_count as f64) as usize;
                let change_count = rng.random_range(1..=max_change_count);
                let kind_index = rng.random_range(0..FAULT_KIND_COUNT);
                let fault = [
                    Fault::Kill { change_count },
                    Fault::KillDuringWrite { block_count },
                    Fault::FullDisk { block_count },
                ][kind_index];
                faults.push(fault);

                let earlier_files = read_files(path);
                let is_interrupted = run_with_fault(&self.command, path, Some(fault)).is_interrupted;
                let files = read_files(path);
                self.assert_outputs_are_intact(path, &earlier_files, &files, &expected_files, &faults);

                interruption_counts[kind_index] += usize::from(is_interrupted);
                is_killed_after_publication |= is_interrupted && files.keys().any(|path| is_published_model_file(path));
                // Once `quantize` has published its result, repeating it is an error.
                is_complete = !is_interrupted || path.join("quantized").exists();
                let has_suffix = |suffix| files.keys().any(|path| path.ends_with(suffix));
                has_left_progress |= !is_complete && self.progress_suffix.is_some_and(has_suffix);
            }

            if !is_complete {
                run_with_fault(&self.command, path, None);
            }
            let mut files = read_files(path);
            if is_killed_after_publication {
                // The staging directory and the locks are removed after the rename, so such a kill can leave them.
                files.retain(|path, _| !is_staging_or_lock_file(path));
            }
            assert_eq!(Vec::from_iter(files.keys()), Vec::from_iter(expected_files.keys()), "after {faults:?}");
            for (path, contents) in &files {
                assert!(*contents == expected_files[path], "{path:?} differs after {faults:?}");
            }
            if has_left_progress && interruption_counts.iter().all(|&count| count >= MIN_INTERRUPTION_COUNT) {
                return;
            }
        }
        panic!("too few faults took effect: {interruption_counts:?}, with progress left: {has_left_progress}");
    }

    /// Asserts that each output is as it was before the last of `faults`, or is complete.
    fn assert_outputs_are_intact(
        &mut self,
        directory: &Path,
        earlier_files: &Files,
        files: &Files,
        expected_files: &Files,
        faults: &[Fault],
    ) {
        for (path, expected) in expected_files {
            let earlier = earlier_files.get(path);
            let Some(actual) = files.get(path) else {
                assert!(earlier.is_none(), "{path:?} was deleted after {faults:?}");
                continue;
            };
            let is_training_state = self.intermediate_model.is_some() && path != Path::new("notes.txt");
            // The cache ignores an incomplete alias file.
            let is_alias = path.extension().is_some_and(|extension| extension == "alias");
            let is_intact = Some(actual) == earlier || actual == expected || is_training_state || is_alias;
            assert!(is_intact, "{path:?} is damaged after {faults:?}");
        }
        if let Some((model_path, command)) = &mut self.intermediate_model
            && directory.join(model_path).exists()
        {
            command.current_dir(directory).read_stdout();
        }
    }
}

fn is_staging_or_lock_file(path: &Path) -> bool {
    path.to_str().unwrap().contains(".lowbit-")
}

fn is_published_model_file(path: &Path) -> bool {
    (path.starts_with("quantized") || path.starts_with("cache"))
        && path.ends_with(MODEL_CARD_FILE)
        && !is_staging_or_lock_file(path)
}

fn read_files(root: &Path) -> Files {
    let read_contents = |path: &Path| {
        if TRAINING_CHECKPOINTS.iter().any(|checkpoint| path == Path::new(checkpoint)) {
            read_tensors(root.join(path)).into_values().flat_map(|tensor| tensor.bytes).collect()
        } else {
            fs::read(root.join(path)).unwrap()
        }
    };
    list_file_sizes(root).into_keys().map(|path| (path.clone(), read_contents(&path))).collect()
}

#[test]
fn calibrated_quantize_survives_faults() {
    let source = copy_with_short_context("llama-bf16");
    let scenario = Scenario::new("quantize @ -o quantized --bits 4", &[source.path()]);
    Scenario { progress_suffix: Some("journals/rounding"), ..scenario }.assert_survives_faults(1);
}

#[test]
fn uncalibrated_export_survives_faults() {
    let source = copy_with_short_context("qwen3-moe-bf16");
    let scenario = Scenario::new("quantize @ -o quantized --calibrate none --dialect gguf", &[source.path()]);
    Scenario { progress_suffix: Some("journals/rounding"), ..scenario }.assert_survives_faults(2);
}

#[test]
fn cached_calibration_survives_faults() {
    let source = copy_with_short_context("llama-bf16");
    let scenario = Scenario::new("logits @ --quant nf3 --ids 1,2,3 -o logits.npy", &[source.path()]);
    let earlier_command = Some(build_command("logits @ --ids 4 -o logits.npy", &[source.path()]));
    Scenario { earlier_command, progress_suffix: Some("journals/rounding"), ..scenario }.assert_survives_faults(3);
}

#[test]
#[cfg(feature = "train")]
fn bit1_training_survives_faults() {
    let text_path = get_fixture_path("lowbit-v1-training/text.txt");
    let scenario = Scenario::new("bit1 train @ -o model.bin --width 32 --layers 1 --steps 40", &[&text_path]);
    let intermediate_model = Some(("model.bin", build_command("run model.bin -p a -n 1", &[])));
    Scenario { intermediate_model, progress_suffix: Some("model.bin"), ..scenario }.assert_survives_faults(4);
}

#[test]
#[cfg(feature = "train")]
fn fanout_training_survives_faults() {
    let paths = ["lowbit-v1-fanout/corpus.txt", "fanout/bert"].map(get_fixture_path);
    let scenario =
        Scenario::new("fanout train @ --encoder @ -o trained --hidden 32 --steps 8", &[&paths[0], &paths[1]]);
    let intermediate_model = Some(("trained/model.bin", build_command("fanout search trained a --method fanout", &[])));
    Scenario { intermediate_model, progress_suffix: Some("trained/model.bin"), ..scenario }.assert_survives_faults(5);
}

#[test]
fn embedding_survives_faults() {
    let [corpus_path, encoder_path, earlier_encoder_path] =
        ["lowbit-v1-fanout/corpus.txt", "fanout/bert", "fanout/mpnet"].map(get_fixture_path);
    let arguments = "fanout embed @ --encoder @ -o vectors.npy";
    let earlier_command = Some(build_command(arguments, &[&corpus_path, &earlier_encoder_path]));
    Scenario { earlier_command, ..Scenario::new(arguments, &[&corpus_path, &encoder_path]) }.assert_survives_faults(6);
}

#[test]
fn splat_survives_faults() {
    let paths = ["splat/cases/input.png", "splat/model"].map(get_fixture_path);
    let arguments = "splat @ --model @ -o object.ply --gaussians 1024 --steps 3";
    let earlier_command = Some(build_command(&format!("{arguments} --seed 1"), &[&paths[0], &paths[1]]));
    let scenario = Scenario::new(arguments, &[&paths[0], &paths[1]]);
    Scenario { earlier_command, progress_suffix: Some("object.ply.resume"), ..scenario }.assert_survives_faults(7);
}

#[test]
fn splat_quantize_survives_faults() {
    Scenario::new("quantize @ -o quantized", &[&get_fixture_path("splat/model")]).assert_survives_faults(8);
}
