//! Tests of BIT1 training. They use a frozen clock, so checkpoints depend only on the step count.

use std::fs;

use lowbit_bit1::LOGIT_UNITS_PER_NAT;
use lowbit_compute::CpuOptions;
use tempfile::tempdir;

use super::*;
use crate::schedule::get_frozen_time;

const SMALL_MODEL: ModelSize = ModelSize { hidden_size: 64, layer_count: 2, intermediate_size: 32 };

/// Generates lines of digits in which each digit is the sum of the previous two, modulo 5. One byte of context gives
/// almost no information. Each line starts from two random digits.
fn generate_fibonacci_text(line_count: usize) -> Vec<u8> {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut text = Vec::new();
    for _ in 0..line_count {
        let mut digits = Vec::from_iter((0..2).map(|_| rng.random_range(0..5u8)));
        for index in 2..60 {
            digits.push((digits[index - 2] + digits[index - 1]) % 5);
        }
        text.extend(digits.iter().map(|digit| b'0' + digit));
        text.push(b'\n');
    }
    text
}

fn create_options(model_size: ModelSize, step_count: u64) -> TrainOptions {
    TrainOptions { model_size, budget: TrainingBudget::Steps(step_count), ..TrainOptions::default() }
}

fn open_trainer<'a>(text: &'a [u8], output_path: &'a Path, options: &'a TrainOptions) -> Trainer<'a> {
    Trainer::open(text, output_path, options, get_frozen_time).unwrap()
}

fn train_to_completion(text: &[u8], output_path: &Path, options: &TrainOptions) -> Result<TrainingStatus> {
    let mut trainer = Trainer::open(text, output_path, options, get_frozen_time)?;
    trainer.run_to_completion(&options.cpu, |_| ControlFlow::Continue(()))
}

#[track_caller]
fn assert_error_contains(result: Result<TrainingStatus>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn inference_logits_match_training_forward_pass() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    // Narrow heads often tie, or select a token other than the previous one.
    for (hidden_size, layer_count, intermediate_size) in
        [(2, 1, 1), (6, 4, 70), (20, 3, 64), (130, 2, 33), (256, 3, 128)]
    {
        let alphabet = if hidden_size == 20 { "aab é\n" } else { "aab c\n" }.as_bytes();
        let text = Vec::from_iter((0..3000).map(|_| alphabet[rng.random_range(0..alphabet.len())]));
        let options = create_options(ModelSize { hidden_size, layer_count, intermediate_size }, 20);
        let directory = tempdir().unwrap();
        let output_path = directory.path().join("model.bin");
        let mut trainer = open_trainer(&text, &output_path, &options);
        (0..6).for_each(|_| trainer.run_step());
        trainer.save_checkpoint().unwrap();

        let weights = trainer.network.export_weights();
        let (scores, contexts) = trainer.network.forward(&[&text], None);
        let score_rows = Vec::from_iter(scores.values().chunks(scores.column_count()));
        let terms = contexts.token_rows.iter().flat_map(|&row| score_rows[row as usize].iter().zip(&weights.biases));
        let expected = Vec::from_iter(terms.map(|(&score, bias)| score as i64 * weights.logit_scale + bias));

        let actual = Model::load(&output_path, &options.cpu).unwrap().logits(&text).unwrap();
        assert!(weights.logit_scale > LOGIT_UNITS_PER_NAT / 100);
        assert!(actual == expected, "{:?}", options.model_size);
    }
}

#[test]
fn training_learns_two_byte_dependency() {
    let text = generate_fibonacci_text(200);
    let directory = tempdir().unwrap();
    let output_path = directory.path().join("model.bin");
    let status = train_to_completion(&text, &output_path, &create_options(SMALL_MODEL, 400)).unwrap();

    // With one byte of context, the loss would be log2(5) = 2.3 bits per digit.
    assert!(status.best_validation_loss < 0.8, "{status:?}");
    assert!(status.training_loss.unwrap() < 1.2, "{status:?}");
    let model = Model::load(&output_path, &CpuOptions::default()).unwrap();
    assert_eq!(model.bits_per_byte(&text[text.len() * 9 / 10..]).unwrap(), status.best_validation_loss);
    assert_eq!(model.max_context_length(), None);
}

#[test]
fn weights_are_invariant_to_resuming_and_thread_count() {
    let text = generate_fibonacci_text(20);
    let options = create_options(SMALL_MODEL, 8);
    let directory = tempdir().unwrap();
    let uninterrupted_path = directory.path().join("uninterrupted.bin");
    let resumed_path = directory.path().join("resumed.bin");

    train_to_completion(&text, &uninterrupted_path, &options).unwrap();
    for (step_count, thread_count) in (1..=8).zip([1, 3].into_iter().cycle()) {
        let options = TrainOptions { cpu: CpuOptions { threads: Some(thread_count), ..options.cpu }, ..options };
        let mut trainer = open_trainer(&text, &resumed_path, &options);
        let status = trainer.run_to_completion(&options.cpu, |_| ControlFlow::Break(())).unwrap();
        assert_eq!(status.step_count, step_count);
    }

    let mut uninterrupted = open_trainer(&text, &uninterrupted_path, &options).network;
    let mut resumed = open_trainer(&text, &resumed_path, &options).network;
    assert!(uninterrupted.collect_state_tensors() == resumed.collect_state_tensors());
    assert!(fs::read(&uninterrupted_path).unwrap() == fs::read(&resumed_path).unwrap());
    assert_eq!(train_to_completion(&text, &resumed_path, &options).unwrap().training_loss, None);
}

#[test]
fn worse_model_does_not_replace_saved_model() {
    let text = generate_fibonacci_text(20);
    let options = create_options(SMALL_MODEL, 30);
    let directory = tempdir().unwrap();
    let output_path = directory.path().join("model.bin");
    let best_loss = train_to_completion(&text, &output_path, &options).unwrap().best_validation_loss;
    let model_bytes = fs::read(&output_path).unwrap();

    // The first tensor is the embedding table.
    let mut trainer = open_trainer(&text, &output_path, &options);
    trainer.network.collect_state_tensors()[0].values.iter_mut().for_each(|value| *value = -*value);
    let status = trainer.save_checkpoint().unwrap();

    assert!(status.validation_loss > best_loss);
    assert_eq!(status.best_validation_loss, best_loss);
    assert!(fs::read(&output_path).unwrap() == model_bytes);
}

#[test]
fn timed_checkpoint_does_not_replace_saved_model() {
    let text = generate_fibonacci_text(20);
    // The candidates are the first step and every 100th.
    let options = create_options(SMALL_MODEL, 3000);
    let directory = tempdir().unwrap();
    let output_path = directory.path().join("model.bin");
    let mut trainer = open_trainer(&text, &output_path, &options);
    trainer.run_step();
    trainer.save_checkpoint().unwrap();
    let model_bytes = fs::read(&output_path).unwrap();

    (0..40).for_each(|_| trainer.run_step());
    let status = trainer.save_checkpoint().unwrap();
    assert!(status.validation_loss < status.best_validation_loss, "{status:?}");
    assert!(fs::read(&output_path).unwrap() == model_bytes);
}

#[test]
fn mismatched_corrupt_or_missing_checkpoint_preserves_model() {
    let text = generate_fibonacci_text(2);
    let options = create_options(SMALL_MODEL, 1);
    let directory = tempdir().unwrap();
    let output_path = directory.path().join("model.bin");
    let checkpoint_path = get_checkpoint_path(&output_path);
    train_to_completion(&text, &output_path, &options).unwrap();
    let model_bytes = fs::read(&output_path).unwrap();

    let other_text = generate_fibonacci_text(3);
    assert_error_contains(train_to_completion(&other_text, &output_path, &options), "trained on another text");
    assert_error_contains(
        train_to_completion(&text, &output_path, &TrainOptions::default()),
        "has hidden size 64, 2 layers and intermediate size 32",
    );

    let bytes = fs::read(&checkpoint_path).unwrap();
    let bytes_with_nan = [&bytes[..bytes.len() - 4], &f32::NAN.to_le_bytes()].concat();
    for corrupt_bytes in [&bytes[..0], &bytes[..50], &bytes[..bytes.len() - 1], &bytes_with_nan] {
        fs::write(&checkpoint_path, corrupt_bytes).unwrap();
        assert_error_contains(train_to_completion(&text, &output_path, &options), "is corrupt");
    }

    fs::remove_file(&checkpoint_path).unwrap();
    assert_error_contains(train_to_completion(&text, &output_path, &options), "it exists, and there is no");
    assert!(fs::read(&output_path).unwrap() == model_bytes);
    assert!(!checkpoint_path.exists());
}

#[test]
fn invalid_options_are_rejected_before_any_write() {
    let text = generate_fibonacci_text(2);
    let options = create_options(SMALL_MODEL, 1);
    let directory = tempdir().unwrap();
    let output_path = directory.path().join("model.bin");

    assert_error_contains(train_to_completion(b"", &output_path, &options), "the text has 0 bytes");
    assert_error_contains(train_to_completion(&text, &output_path, &create_options(SMALL_MODEL, 0)), "above zero");
    assert_error_contains(train_to_completion(&text, &output_path.join("inner.bin"), &options), "inner.bin");
    for (model_size, expected) in [
        (ModelSize { hidden_size: 0, ..SMALL_MODEL }, "the width must be from 1 to 4096, not 0"),
        (ModelSize { hidden_size: 63, ..SMALL_MODEL }, "must be even"),
        (ModelSize { layer_count: usize::MAX, ..SMALL_MODEL }, "the number of layers must be"),
        (ModelSize { hidden_size: 4096, layer_count: 16, intermediate_size: 4096 }, "the limit is 134217728"),
    ] {
        assert_error_contains(train_to_completion(&text, &output_path, &create_options(model_size, 1)), expected);
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

/// The fixture guards backward compatibility of the checkpoint format. Never regenerate it.
#[test]
fn version_1_checkpoint_resumes() {
    let fixture_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/lowbit-v1-training");
    let text = fs::read(fixture_directory.join("text.txt")).unwrap();
    let directory = tempdir().unwrap();
    let output_path = directory.path().join("model.bin");
    fs::copy(fixture_directory.join("model.bin.train"), get_checkpoint_path(&output_path)).unwrap();
    let model_size = ModelSize { hidden_size: 8, layer_count: 1, intermediate_size: 4 };
    let train_until = |step_count| train_to_completion(&text, &output_path, &create_options(model_size, step_count));

    assert_eq!(train_until(50).unwrap().training_loss, None);
    assert!(fs::read(&output_path).unwrap() == fs::read(fixture_directory.join("model.bin")).unwrap());
    assert_eq!(train_until(52).unwrap().step_count, 52);
}
