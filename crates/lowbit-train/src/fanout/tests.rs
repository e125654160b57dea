//! Tests of fan-out training. They use a frozen clock, so checkpoints depend only on the step count.

use std::fs;

use lowbit_compute::CpuOptions;
use lowbit_fanout::{Corpus, Method, Vectors, normalize, read_documents};
use rand::RngExt;
use serde_json::json;
use tempfile::tempdir;

use super::*;
use crate::kernels::add_scaled;
use crate::schedule::get_frozen_time;

const QUERY_COUNT: usize = 100;
const DOCUMENTS_PER_QUERY: usize = 15;
const DIMENSION: usize = 40;

struct Dataset {
    vectors: Vectors,
    /// The queries and their results, as JSON Lines.
    sets: String,
}

/// Each query has 2 relevant documents and 13 irrelevant ones that are nearer to it. The relevant documents lie on
/// opposite sides of the query along axis 0, so each needs its own direction.
fn generate_dataset() -> Dataset {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut values = Vec::new();
    let mut sets = String::new();
    for query_index in 0..QUERY_COUNT {
        let mut query = vec![0.0];
        query.extend((1..DIMENSION).map(|_| rng.random_range(-1f32..1.0)));
        normalize(&mut query);
        for document in 0..DOCUMENTS_PER_QUERY {
            let get_offset = |axis| if document < 2 && axis == 0 { document as f32 - 0.5 } else { 0.0 };
            values.extend((0..DIMENSION).map(|axis| query[axis] + get_offset(axis) + rng.random_range(-0.05..0.05)));
        }

        let first_document = DOCUMENTS_PER_QUERY * query_index;
        sets += &format!("{}\n", json!({ "query": query, "results": [first_document, first_document + 1] }));
    }
    Dataset { vectors: Vectors::new(values, DIMENSION).unwrap(), sets }
}

fn create_documents() -> Documents {
    Documents::Vectors { corpus: Corpus::default(), vectors: generate_dataset().vectors }
}

/// Writes the dataset's queries to `directory`, and returns options that train on them.
fn create_options(directory: &Path, step_count: u64) -> TrainOptions {
    let sets_path = directory.join("sets.jsonl");
    fs::write(&sets_path, generate_dataset().sets).unwrap();
    TrainOptions {
        sets: Some(sets_path),
        hidden_size: 64,
        layer_count: 2,
        budget: TrainingBudget::Steps(step_count),
        ..TrainOptions::default()
    }
}

fn open_trainer<'a>(directory: &Path, options: &'a TrainOptions) -> Trainer<'a> {
    Trainer::open(create_documents(), directory, options, get_frozen_time, |_| ()).unwrap()
}

fn train_to_completion(documents: Documents, directory: &Path, options: &TrainOptions) -> Result<TrainingStatus> {
    let mut trainer = Trainer::open(documents, directory, options, get_frozen_time, |_| ())?;
    trainer.run_to_completion(&options.cpu, |_| ControlFlow::Continue(()))
}

#[test]
fn loss_gradient_matches_finite_difference() {
    const STEP_SIZE: f32 = 0.02;
    let directory = tempdir().unwrap();
    let options = create_options(directory.path(), 1);
    let Trainer { data, checkpoint: TrainingCheckpoint { job, .. }, .. } = open_trainer(directory.path(), &options);
    let coverage_loss = CoverageLoss { shape: job.shape, index: &data.index, corpus_vectors: &data.corpus_vectors };
    let batch = [&data.examples[0], &data.examples[1]];

    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let value_count = batch.len() * job.shape.direction_count * DIMENSION;
    let outputs = Tensor::new((0..value_count).map(|_| rng.random_range(-1.0..1.0)).collect(), DIMENSION);
    let gradient = coverage_loss.forward(&outputs, &batch).backpropagate().take(&outputs).unwrap();

    let compute_perturbed_loss = |step_size: f32| {
        let mut values = outputs.values().to_vec();
        add_scaled(&mut values, &gradient, step_size);
        coverage_loss.forward(&Tensor::new(values, DIMENSION), &batch).values()[0]
    };
    let actual_change = compute_perturbed_loss(STEP_SIZE) - compute_perturbed_loss(-STEP_SIZE);
    let ratio = actual_change / (2.0 * STEP_SIZE * dot_product(&gradient, &gradient));
    assert!((ratio - 1.0).abs() < 0.02, "{ratio}");
}

#[test]
fn trained_model_beats_nearest_neighbors_and_matches_inference() {
    let directory = tempdir().unwrap();
    let options = create_options(directory.path(), 120);
    let comparison = train_to_completion(create_documents(), directory.path(), &options).unwrap().comparison;
    assert!(comparison.fanout.intent_coverage > 1.8, "{comparison:?}");
    assert_eq!(comparison.nearest.intent_coverage, 0.0);

    let mut trainer = open_trainer(directory.path(), &options);
    let queries = generate_dataset().vectors.select_rows(0..40).into_normalized();
    let outputs = trainer.network.forward(&Tensor::new(queries.values().to_vec(), DIMENSION));

    let weights = Weights::from_checkpoint(&trainer.checkpoint.path, None).unwrap();
    let crew = Crew::new(&CpuOptions { precise: true, ..options.cpu }).unwrap();
    let model = Model::new(&weights, ModelSettings { adds_query: true, mean: None }, crew).unwrap();
    let directions = model.run(&queries).unwrap();

    let shape = weights.shape();
    for (row_index, output) in outputs.values().chunks(DIMENSION).enumerate() {
        let mut expected = queries.row(row_index / shape.direction_count).to_vec();
        add_scaled(&mut expected, output, shape.compute_preconditioning().output_scale);
        normalize(&mut expected);
        assert!(dot_product(&expected, directions.row(row_index)) > 0.9999, "row {row_index}");
    }
}

#[test]
fn weights_are_invariant_to_resuming_and_thread_count() {
    let uninterrupted_directory = tempdir().unwrap();
    let resumed_directory = tempdir().unwrap();
    let options = create_options(uninterrupted_directory.path(), 3);

    train_to_completion(create_documents(), uninterrupted_directory.path(), &options).unwrap();
    for (step_count, thread_count) in (1..).zip([1, 3, 2]) {
        let cpu = CpuOptions { threads: Some(thread_count), ..options.cpu };
        let options = TrainOptions { cpu, ..options.clone() };
        let mut trainer = open_trainer(resumed_directory.path(), &options);
        assert_eq!(trainer.run_to_completion(&cpu, |_| ControlFlow::Break(())).unwrap().step_count, step_count);
    }

    let mut uninterrupted = open_trainer(uninterrupted_directory.path(), &options).network;
    let mut resumed = open_trainer(resumed_directory.path(), &options).network;
    assert!(uninterrupted.collect_state_tensors() == resumed.collect_state_tensors());
    let read_model = |directory: &Path| fs::read(ModelPaths::new(directory).model).unwrap();
    assert!(read_model(uninterrupted_directory.path()) == read_model(resumed_directory.path()));
}

#[test]
fn timed_checkpoint_does_not_replace_saved_model() {
    let directory = tempdir().unwrap();
    // The candidates are the first step and every 100th.
    let options = create_options(directory.path(), 3000);
    let mut trainer = open_trainer(directory.path(), &options);
    trainer.run_step();
    let first_metrics = trainer.save_checkpoint().unwrap().comparison.fanout;
    let model_bytes = fs::read(ModelPaths::new(directory.path()).model).unwrap();

    (0..10).for_each(|_| trainer.run_step());
    let status = trainer.save_checkpoint().unwrap();
    assert!(status.latest_metrics >= first_metrics, "{status:?}");
    assert!(fs::read(ModelPaths::new(directory.path()).model).unwrap() == model_bytes);
}

#[test]
fn tie_selects_simpler_method() {
    let select_method = |fanout_coverage: f64, mmr_coverage: f64| {
        let create_metrics = |intent_coverage| RetrievalMetrics { intent_coverage, precision: 0.5 };
        let comparison = MethodComparison {
            fanout: create_metrics(fanout_coverage),
            nearest: create_metrics(1.0),
            mmr: create_metrics(mmr_coverage),
            mmr_relevance: 0.5,
        };
        comparison.select_search_config().method
    };
    assert_eq!(select_method(1.0, 1.0), Method::Nearest);
    assert_eq!(select_method(2.0, 2.0), Method::Mmr);
    assert_eq!(select_method(3.0, 2.0), Method::Fanout);
}

#[test]
fn invalid_jobs_are_rejected_without_modifying_files() {
    let directory = tempdir().unwrap();
    let options = create_options(directory.path(), 1);
    let sets_path = options.sets.as_ref().unwrap();
    let Dataset { vectors, sets } = generate_dataset();
    let assert_error_contains = |documents, options: &TrainOptions, expected: &str| {
        let message = train_to_completion(documents, directory.path(), options).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    };

    let corpus = Corpus { texts: vec!["a".into()], file_names: Vec::new() };
    assert_error_contains(Documents::Vectors { corpus, vectors }, &options, "1500 vectors for 1 documents");
    assert_error_contains(create_documents(), &TrainOptions { hidden_size: 50, ..options.clone() }, "a multiple of 32");
    for (contents, expected) in [
        (sets.lines().next().unwrap().to_owned(), "it has 1 queries"),
        (sets.replace("[0,1]", "[1500]"), "line 1: the result 1500 is neither"),
        (sets.replace("[15,16]", "[]"), "line 2: \"results\" must be a list"),
        (sets.replace("[0.0,", "["), "\"query\" must be 40 numbers"),
    ] {
        fs::write(sets_path, contents).unwrap();
        assert_error_contains(create_documents(), &options, expected);
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);

    let options_without_sets = TrainOptions { sets: None, ..options.clone() };
    let model_path = ModelPaths::new(directory.path()).model;
    fs::write(&model_path, "unrelated").unwrap();
    assert_error_contains(create_documents(), &options_without_sets, "it exists");
    assert_eq!(fs::read(&model_path).unwrap(), b"unrelated");

    fs::remove_file(&model_path).unwrap();
    let status = train_to_completion(create_documents(), directory.path(), &options_without_sets).unwrap();
    assert_eq!(status.query_source, QuerySource::Documents);
    fs::write(sets_path, sets).unwrap();
    assert_error_contains(create_documents(), &options, "other queries");
}

/// The fixture guards backward compatibility of the stored formats. Never regenerate it.
#[test]
fn version_1_directory_resumes() {
    let fixture_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/lowbit-v1-fanout");
    let directory = tempdir().unwrap();
    for entry in fs::read_dir(fixture_directory.join("trained")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), directory.path().join(entry.file_name())).unwrap();
    }

    // The fixture's vectors are the 20 letters of each text, centered on `m`.
    let corpus = read_documents(&fixture_directory.join("corpus.txt"), None).unwrap();
    let letters = corpus.texts.iter().flat_map(|text| text.bytes());
    let vectors = Vectors::new(letters.map(|letter| f32::from(letter) - f32::from(b'm')).collect(), 20).unwrap();
    let options =
        TrainOptions { hidden_size: 32, layer_count: 1, budget: TrainingBudget::Steps(5), ..TrainOptions::default() };

    let status = train_to_completion(Documents::Vectors { corpus, vectors }, directory.path(), &options).unwrap();
    assert_eq!(status.step_count, 5);
    assert_eq!(status.training_loss, None);
}
