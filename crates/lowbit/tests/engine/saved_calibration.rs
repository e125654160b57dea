//! A saved calibration, whether interrupted or cached, is reused when it is valid and is never deleted when it is not.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use lowbit::{
    Budget, Calibration, Dialect, Effort, LoadOptions, Model, ModelFiles, ProgressCallback, Quant, Recipe, Stage,
};
use lowbit_quantize::MetadataFingerprint;
use serde_json::json;

use crate::calibration::{cancel_during_stage, copy_with_short_context, quantize_with_callback, scale_tensors};
use crate::fixtures::{TestDirectory, WEIGHTS_FILE, get_fixture_path, read_directory_files};
use crate::support::{FAST, assert_error_contains, make_load_options};

const FIXTURE: &str = "llama-bf16";

/// The staging directory of a job that was cancelled while quantizing.
struct InterruptedJob(TestDirectory);

impl InterruptedJob {
    fn new(source: &TestDirectory, recipe: &Recipe) -> Self {
        let job = Self(TestDirectory::empty());
        cancel_during_stage(source, &job.get_output_directory(), recipe, Stage::Quantizing);
        job
    }

    fn get_output_directory(&self) -> String {
        self.0.join("quantized")
    }

    fn get_staging_path(&self, name: &str) -> String {
        self.0.join(&format!("quantized.lowbit-partial/{name}"))
    }

    fn read_staged_files(&self) -> [BTreeMap<String, Vec<u8>>; 2] {
        ["journals", "packed"].map(|name| read_directory_files(self.get_staging_path(name)))
    }

    /// Runs a job with the same output directory, checks its result, and returns whether it resumed.
    fn run_to_completion(&self, source: &TestDirectory, recipe: &Recipe) -> bool {
        let stages = record_stages(|callback| {
            quantize_with_callback(source, &self.get_output_directory(), recipe, callback).unwrap();
        });
        let expected = TestDirectory::empty();
        quantize_with_callback(source, expected.path(), recipe, ProgressCallback::default()).unwrap();
        assert!(read_directory_files(self.get_output_directory()) == read_directory_files(expected.path()));
        stages.contains(&Stage::Resuming)
    }

    #[track_caller]
    fn assert_rejects_job(&self, source: &TestDirectory, recipe: &Recipe, expected_message: &str) {
        let expected_files = self.read_staged_files();
        let result = quantize_with_callback(source, &self.get_output_directory(), recipe, ProgressCallback::default());
        assert_error_contains(result, expected_message);
        assert!(self.read_staged_files() == expected_files);
    }
}

fn record_stages(operation: impl FnOnce(ProgressCallback)) -> BTreeSet<Stage> {
    let stages = Arc::new(Mutex::new(BTreeSet::new()));
    operation(ProgressCallback::new({
        let stages = stages.clone();
        move |progress| {
            stages.lock().unwrap().insert(progress.stage);
            ControlFlow::Continue(())
        }
    }));
    stages.lock().unwrap().clone()
}

fn backdate_weights_file(source: &TestDirectory) {
    let file = File::options().write(true).open(source.join(WEIGHTS_FILE)).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000)).unwrap();
}

fn compute_metadata_fingerprint(source: &TestDirectory, recipe: &Recipe) -> MetadataFingerprint {
    MetadataFingerprint::compute(&ModelFiles::open(source.path().as_ref()).unwrap(), recipe).unwrap()
}

#[test]
fn another_job_is_rejected_with_its_differences_and_the_calibration_is_kept() {
    let source = copy_with_short_context(FIXTURE).with_file("text.txt", "The tide came in, and went out. ".repeat(20));
    let recipe = Recipe::default();
    let job = InterruptedJob::new(&source, &recipe);

    for (other_recipe, expected_message) in [
        (
            Recipe::new(Quant::Nf3, Calibration::Own),
            "quantized.lowbit-partial: this directory holds the progress of another job (the format was nvfp4 and is \
             now nf3); repeat that job to resume it, or delete the directory",
        ),
        (Recipe::new(Quant::Nvfp4, Calibration::None), "(the calibration was self and is now none)"),
        (Recipe::new(Quant::Nvfp4, Calibration::File(source.join("text.txt").into())), "self and is now a file with"),
        (Recipe { effort: Effort::High, ..recipe.clone() }, "(the effort was normal and is now high)"),
        (Recipe { dialect: Some(Dialect::ModelOpt), ..recipe.clone() }, "(the dialect was none and is now modelopt)"),
        (
            Recipe::with_budget(None, Some(Budget::Bits(4.5)), Calibration::Own),
            "(the budget was none and is now 4.5 bits per weight, the format was nvfp4 and is now hybrid)",
        ),
    ] {
        job.assert_rejects_job(&source, &other_recipe, expected_message);
    }

    let edited_weights = scale_tensors(copy_with_short_context(FIXTURE), "0.self_attn.q_proj", 2.0);
    job.assert_rejects_job(&edited_weights, &recipe, "(the hash of model.safetensors was ");
    let edited_config = copy_with_short_context(FIXTURE).with_config(json!({"rms_norm_eps": 0.001}));
    job.assert_rejects_job(&edited_config, &recipe, "(the hash of config.json was ");

    let splat_model = lowbit::splat::Model::open_directory(get_fixture_path("splat/model").as_ref(), None).unwrap();
    assert!(lowbit::splat::quantize_model(&splat_model, job.get_output_directory().as_ref()).is_err());
    assert!(job.run_to_completion(&source, &recipe));
}

#[test]
fn job_resumes_from_a_moved_source_with_other_file_times() {
    let recipe = Recipe { dialect: Some(Dialect::ModelOpt), ..Recipe::default() };
    let job = InterruptedJob::new(&copy_with_short_context(FIXTURE), &recipe);
    let job_text = fs::read_to_string(job.get_staging_path("job")).unwrap();
    assert!(!job_text.contains(env!("CARGO_PKG_VERSION")), "{job_text}");

    let moved_source = copy_with_short_context(FIXTURE).with_file("unrelated.json", "{}");
    backdate_weights_file(&moved_source);
    assert!(job.run_to_completion(&moved_source, &Recipe { weights_only: true, ..recipe }));
}

#[test]
fn interrupted_job_without_calibration_is_replaced() {
    let source = copy_with_short_context(FIXTURE);
    let job = InterruptedJob::new(&source, &Recipe::new(Quant::Nvfp4, Calibration::None));
    assert!(!job.run_to_completion(&source, &Recipe::new(Quant::Nf3, Calibration::None)));
}

#[test]
fn job_of_the_first_release_resumes_unless_it_differs() {
    let source = copy_with_short_context(FIXTURE);
    let recipe = Recipe::default();
    let job = InterruptedJob::new(&source, &recipe);

    fs::write(job.get_staging_path("job"), "lowbit of the future").unwrap();
    job.assert_rejects_job(&source, &recipe, "a version of lowbit with another method");

    fs::write(job.get_staging_path("job"), compute_metadata_fingerprint(&source, &recipe).as_text()).unwrap();
    job.assert_rejects_job(&source, &Recipe::new(Quant::Nf3, Calibration::Own), "the recipe was Recipe { quant: Nvfp4");
    assert!(job.run_to_completion(&source, &recipe));
}

#[test]
fn job_of_the_first_release_is_not_resumed_with_tensor_scales_that_would_be_ignored() {
    let source = copy_with_short_context("qwen3-moe-bf16");
    let recipe = Recipe { dialect: Some(Dialect::CompressedTensors), ..Recipe::default() };
    let job = InterruptedJob::new(&source, &recipe);
    fs::write(job.get_staging_path("job"), compute_metadata_fingerprint(&source, &recipe).as_text()).unwrap();
    job.assert_rejects_job(&source, &recipe, "a version of lowbit with another method");
}

/// A model that was loaded as calibrated NF3.
struct CachedLoad {
    model: Model,
    stages: BTreeSet<Stage>,
}

fn load_through_cache(source: &TestDirectory, cache_directory: &TestDirectory) -> CachedLoad {
    let mut model = None;
    let stages = record_stages(|callback| {
        let options = LoadOptions {
            calibration: Some(Calibration::Own),
            cache_directory: Some(cache_directory.path().into()),
            progress: Some(callback),
            ..make_load_options(Some(Quant::Nf3), FAST)
        };
        model = Some(Model::load(source.path(), &options).unwrap());
    });
    CachedLoad { model: model.unwrap(), stages }
}

#[test]
fn cache_follows_the_contents_of_the_source_and_hashes_it_once() {
    let cache_directory = TestDirectory::empty();
    let source = copy_with_short_context(FIXTURE);
    let first = load_through_cache(&source, &cache_directory);
    assert!(first.stages.contains(&Stage::Quantizing));

    backdate_weights_file(&source);
    let moved_source = copy_with_short_context(FIXTURE);
    for source in [&source, &moved_source] {
        for expected_stages in [BTreeSet::from([Stage::Hashing]), BTreeSet::new()] {
            let CachedLoad { model, stages } = load_through_cache(source, &cache_directory);
            assert_eq!(stages, expected_stages);
            assert_eq!(model.path(), first.model.path());
        }
    }

    let edited = load_through_cache(&scale_tensors(source, "0.self_attn.q_proj", 2.0), &cache_directory);
    assert!(edited.stages.contains(&Stage::Quantizing));
    assert!(edited.model.path() != first.model.path() && first.model.path().exists());
}

#[test]
fn cache_entry_of_the_first_release_is_resumed_and_used() {
    let cache_directory = TestDirectory::empty();
    let source = copy_with_short_context(FIXTURE);
    let recipe = Recipe::new(Quant::Nf3, Calibration::Own);
    let fingerprint = compute_metadata_fingerprint(&source, &recipe);
    let entry_path = cache_directory.join(&format!("nf3-{}", fingerprint.compute_key()));
    cancel_during_stage(&source, &entry_path, &recipe, Stage::Quantizing);
    fs::write(format!("{entry_path}.lowbit-partial/job"), fingerprint.as_text()).unwrap();
    assert!(load_through_cache(&source, &cache_directory).stages.contains(&Stage::Resuming));

    // The text files come from the source, so an entry may lack them.
    fs::remove_file(format!("{entry_path}/tokenizer.json")).unwrap();
    let CachedLoad { model, stages } = load_through_cache(&source, &cache_directory);
    assert!(stages.is_empty(), "{stages:?}");
    assert_eq!(model.path(), Path::new(&entry_path));
    model.tokenizer().unwrap();
}
