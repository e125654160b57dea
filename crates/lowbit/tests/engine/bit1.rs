//! Tests BIT1 through the Rust API, against the outputs of the reference C program that defines the format.

use std::fs;

use lowbit::bit1::{LOGIT_UNITS_PER_NAT, Model};
use lowbit::{CpuOptions, FinishReason, GenerateOptions, Isa, Result, SamplingParams};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::support::{FAST, assert_error_contains, log_softmax};

const MODEL_NAMES: [&str; 4] = ["whole-words", "odd-sizes", "dirty-padding", "ties"];

/// The index of each 32-bit field in a file's header.
mod header {
    pub const MAGIC: usize = 0;
    pub const VERSION: usize = 1;
    pub const VOCAB_SIZE: usize = 2;
    pub const HIDDEN_SIZE: usize = 3;
    pub const LAYER_COUNT: usize = 4;
    pub const HEAD_COUNT: usize = 5;
    pub const INTERMEDIATE_SIZE: usize = 6;
    pub const MAX_SEQUENCE_LENGTH: usize = 7;
    pub const LOGIT_SCALE_HIGH_HALF: usize = 9;
    pub const FIELD_COUNT: usize = 10;
}

/// A prompt, and the reference program's greedy continuation up to the maximum sequence length.
pub struct ReferenceCase {
    pub prompt: Vec<u8>,
    pub expected: Vec<u8>,
}

pub fn get_model_path(name: &str) -> String {
    get_fixture_path(&format!("bit1/{name}.bin"))
}

pub fn read_reference_cases(name: &str) -> Vec<ReferenceCase> {
    let lines = fs::read_to_string(get_fixture_path(&format!("bit1/{name}.jsonl"))).unwrap();
    let cases = Vec::from_iter(lines.lines().map(|line| {
        let (prompt, expected) = serde_json::from_str(line).unwrap();
        ReferenceCase { prompt, expected }
    }));
    assert_eq!(cases.len(), 8);
    cases
}

fn load_model(name: &str) -> Model {
    Model::load(get_model_path(name), &FAST).unwrap()
}

/// Writes `bytes` to a temporary file, and loads that file.
fn load_model_file(bytes: &[u8]) -> Result<Model> {
    let directory = TestDirectory::empty();
    fs::write(directory.join("model.bin"), bytes).unwrap();
    Model::load(directory.join("model.bin"), &FAST)
}

/// Loads the fixture `name` after replacing header fields. Each override is a field index and its new value.
fn load_with_header_overrides(name: &str, overrides: &[(usize, u32)]) -> Result<Model> {
    let mut bytes = fs::read(get_model_path(name)).unwrap();
    for &(index, value) in overrides {
        bytes.as_chunks_mut().0[index] = value.to_le_bytes();
    }
    load_model_file(&bytes)
}

fn make_greedy_options(max_tokens: usize) -> GenerateOptions {
    GenerateOptions { max_tokens: Some(max_tokens), ..GenerateOptions::default() }
}

fn generate_bytes(model: &Model, prompt: &[u8], options: &GenerateOptions) -> Result<Vec<u8>> {
    Ok(model.generate(prompt, options)?.collect::<Result<Vec<_>>>()?.concat())
}

fn generate_random_text(length: usize, vocab_size: u8) -> Vec<u8> {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    (0..length).map(|_| rng.random_range(0..vocab_size)).collect()
}

fn compute_log_probabilities(logits: &[i64]) -> Vec<f64> {
    log_softmax(&Vec::from_iter(logits.iter().map(|&logit| logit as f32 / LOGIT_UNITS_PER_NAT as f32)))
}

#[test]
fn greedy_output_matches_reference_on_every_instruction_set() {
    for name in MODEL_NAMES {
        for isa in Isa::list_available() {
            let model = Model::load(get_model_path(name), &CpuOptions { isa: Some(isa), ..FAST }).unwrap();
            for ReferenceCase { prompt, expected } in read_reference_cases(name) {
                let options = match model.max_context_length() {
                    Some(_) => GenerateOptions::default(),
                    None => make_greedy_options(expected.len()),
                };
                assert_eq!(generate_bytes(&model, &prompt, &options).unwrap(), expected, "{name}, {isa}");
            }
        }
    }
}

#[test]
fn output_is_invariant_to_batching_and_prefill_chunking() {
    for (name, thread_count) in MODEL_NAMES.into_iter().zip([1, 2, 3, 9]) {
        let model = Model::load(get_model_path(name), &CpuOptions { threads: Some(thread_count), ..FAST }).unwrap();
        let mut cases = read_reference_cases(name);
        cases.retain(|case| case.prompt.len() > 1 && case.expected.len() >= 9);
        let (prefixes, suffixes): (Vec<_>, Vec<_>) =
            cases.iter().map(|case| case.prompt.split_at(case.prompt.len() / 2)).unzip();

        let mut batch = model.batch(&prefixes, &SamplingParams::default()).unwrap();
        assert_error_contains(batch.prefill(&suffixes[1..]), "texts");
        batch.prefill(&suffixes).unwrap();

        for range in [0..4, 4..9] {
            let expected = Vec::from_iter(cases.iter().map(|case| &case.expected[range.clone()]));
            assert_eq!(batch.generate(range.len()).unwrap(), expected, "{name}");
        }
    }
}

#[test]
fn model_with_positive_slopes_exceeds_max_sequence_length() {
    let model = load_with_header_overrides("whole-words", &[(header::MAX_SEQUENCE_LENGTH, 5)]).unwrap();
    for ReferenceCase { prompt, expected } in read_reference_cases("whole-words") {
        assert_eq!(generate_bytes(&model, &prompt, &make_greedy_options(expected.len())).unwrap(), expected);
    }
    assert_eq!(generate_bytes(&model, b"longer than five", &GenerateOptions::default()).unwrap().len(), 5);
}

#[test]
fn model_with_zero_slope_enforces_max_sequence_length() {
    let model = load_model("ties");
    assert_error_contains(
        generate_bytes(&model, &[1], &make_greedy_options(80)),
        "80 new bytes exceeds the model's maximum sequence length of 80",
    );
    assert_error_contains(generate_bytes(&model, &[1], &make_greedy_options(usize::MAX)), "slopes are all positive");
    assert_error_contains(generate_bytes(&model, &[1; 80], &GenerateOptions::default()), "80 bytes plus 1 new");

    let mut batch = model.batch(&[&[1; 70]], &SamplingParams::default()).unwrap();
    assert_error_contains(batch.generate(11), "70 bytes plus 11 new");
}

#[test]
fn stop_string_matches_across_chunk_boundaries() {
    let model = load_model("whole-words");
    let sampling = SamplingParams { temperature: 9.0, seed: Some(1), ..SamplingParams::default() };
    let options = GenerateOptions { sampling, ..make_greedy_options(300) };
    let full_output = generate_bytes(&model, b"a", &options).unwrap();

    for offset in [0, 124, 126, 128, 296] {
        let stop = vec!["no match".into(), String::from_utf8(full_output[offset..offset + 4].to_vec()).unwrap()];
        let mut generation = model.generate(b"a", &GenerateOptions { stop, ..options.clone() }).unwrap();
        assert_eq!(Vec::from_iter(generation.by_ref().flat_map(Result::unwrap)), full_output[..offset]);
        assert_eq!(generation.finish_reason(), Some(FinishReason::Stop));
    }

    // The output ends with a prefix of the second stop string. Those buffered bytes must still be returned.
    let partial_match = format!("{}no match", str::from_utf8(&full_output[296..]).unwrap());
    let options = GenerateOptions { stop: vec!["no match".into(), partial_match], ..options };
    assert_eq!(generate_bytes(&model, b"a", &options).unwrap(), full_output);
}

#[test]
fn sample_frequencies_match_softmax_of_logits() {
    const SAMPLE_COUNT: usize = 4000;

    let model = load_model("whole-words");
    let sampling = SamplingParams { temperature: 1.0, seed: Some(5), ..SamplingParams::default() };
    let samples = model.batch(&[&b"a"[..]; SAMPLE_COUNT], &sampling).unwrap().generate(1).unwrap().concat();
    for (byte, log_probability) in compute_log_probabilities(&model.logits(b"a").unwrap()).into_iter().enumerate() {
        let actual_count = samples.iter().filter(|&&sample| usize::from(sample) == byte).count() as f64;
        let expected_count = SAMPLE_COUNT as f64 * log_probability.exp();
        assert!(
            (actual_count - expected_count).abs() < 4.0 * expected_count.sqrt() + 2.0,
            "byte {byte} was sampled {actual_count} times; expected {expected_count}"
        );
    }

    // Sequence 3 of the batch has the seed 5 + 3.
    let options = GenerateOptions { sampling: SamplingParams { seed: Some(8), ..sampling }, ..make_greedy_options(1) };
    assert_eq!(generate_bytes(&model, b"a", &options).unwrap(), samples[3..4]);
}

#[test]
fn bits_per_byte_is_mean_cross_entropy_after_first_byte() {
    for (name, length) in [("whole-words", 17_000), ("odd-sizes", 601), ("odd-sizes", 650)] {
        let model = load_model(name);
        let text = generate_random_text(length, 100);
        let chunks = text[..length - 1].chunks(model.max_context_length().unwrap_or(length));
        let logits = Vec::from_iter(chunks.flat_map(|chunk| model.logits(chunk).unwrap()));

        let predictions = logits.chunks(model.shape().vocab_size).zip(&text[1..]);
        let total_nats: f64 =
            predictions.map(|(logits, &target)| -compute_log_probabilities(logits)[usize::from(target)]).sum();
        let expected = total_nats / 2f64.ln() / (length - 1) as f64;
        let actual = model.bits_per_byte(&text).unwrap();
        assert!((actual - expected).abs() < 1e-9, "{name}: {actual} bits per byte; expected {expected}");
    }
}

#[test]
fn file_of_wrong_length_is_rejected() {
    let bytes = fs::read(get_model_path("ties")).unwrap();
    for length in 0..bytes.len() {
        assert_error_contains(load_model_file(&bytes[..length]), "the file is truncated");
    }
    assert_error_contains(load_model_file(&[&bytes[..], &[0]].concat()), "its header specifies");
}

#[test]
fn invalid_header_error_names_the_field() {
    let max_dimensions = [
        (header::VOCAB_SIZE, u32::MAX),
        (header::HIDDEN_SIZE, 1 << 28),
        (header::LAYER_COUNT, 4096),
        (header::HEAD_COUNT, 1 << 28),
        (header::INTERMEDIATE_SIZE, 1 << 28),
    ];
    for (overrides, expected_message) in [
        (&[(header::MAGIC, 7)][..], "not a BIT1 file"),
        (&[(header::VERSION, 2)], "version 2 is unsupported"),
        (&[(header::VOCAB_SIZE, 0)], "the vocabulary size is zero"),
        (&[(header::HIDDEN_SIZE, 0)], "the hidden size is zero"),
        (&[(header::HEAD_COUNT, 0)], "the head count is zero"),
        (&[(header::HEAD_COUNT, 5)], "the hidden size 12 is not a multiple of the head count 5"),
        (&[(header::MAX_SEQUENCE_LENGTH, 0)], "the maximum sequence length is zero"),
        (&[(header::LAYER_COUNT, u32::MAX)], "the limit is 4096"),
        (&[(header::INTERMEDIATE_SIZE, u32::MAX)], "the intermediate size is 4294967295"),
        (&[(header::HIDDEN_SIZE, 1 << 20)], "the head dimension is 262144"),
        (&max_dimensions, "truncated"),
        (&[(header::LOGIT_SCALE_HIGH_HALF, 1 << 30)], "overflow 64 bits"),
    ] {
        assert_error_contains(load_with_header_overrides("ties", overrides), expected_message);
    }
}

#[test]
fn kv_cache_is_not_preallocated_to_max_sequence_length() {
    let ReferenceCase { prompt, expected } = &read_reference_cases("ties")[0];
    let model = load_with_header_overrides("ties", &[(header::MAX_SEQUENCE_LENGTH, u32::MAX)]).unwrap();
    assert_eq!(&generate_bytes(&model, prompt, &make_greedy_options(expected.len())).unwrap(), expected);
}

#[test]
fn extreme_weights_thresholds_and_slopes_give_same_logits_on_every_instruction_set() {
    const VOCAB_SIZE: u8 = 16;

    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let directory = TestDirectory::empty();
    let text = generate_random_text(80, VOCAB_SIZE);
    for _ in 0..30 {
        let mut bytes = fs::read(get_model_path("ties")).unwrap();
        let (fields, _) = bytes.as_chunks_mut();
        // The header and the trailing 64-bit biases are validated on load, so they are left unchanged.
        let mutable_fields = header::FIELD_COUNT..fields.len() - 2 * usize::from(VOCAB_SIZE);
        for _ in 0..60 {
            let value = [i32::MIN, i32::MAX, rng.random()][rng.random_range(0..3)];
            fields[rng.random_range(mutable_fields.clone())] = value.to_le_bytes();
        }
        fs::write(directory.join("model.bin"), bytes).unwrap();

        let logits_by_isa = Vec::from_iter(Isa::list_available().map(|isa| {
            let model = Model::load(directory.join("model.bin"), &CpuOptions { isa: Some(isa), ..FAST }).unwrap();
            model.logits(&text).unwrap()
        }));
        assert!(logits_by_isa.iter().all(|logits| *logits == logits_by_isa[0]));
    }
}

#[test]
fn invalid_input_error_names_the_problem() {
    let model = load_model("odd-sizes");
    let options = make_greedy_options(1);
    assert_error_contains(generate_bytes(&model, b"", &options), "the prompt is empty");
    assert_error_contains(
        generate_bytes(&model, b"abcd", &options),
        "byte 100 (0x64) at offset 3, outside the model's vocabulary",
    );
    assert_error_contains(
        generate_bytes(
            &model,
            b"a",
            &GenerateOptions {
                sampling: SamplingParams { presence_penalty: 1.0, ..SamplingParams::default() },
                ..options
            },
        ),
        "does not support presence_penalty",
    );
    assert_error_contains(model.bits_per_byte(b"a\xFF"), "the text has the byte 255");
    assert_error_contains(model.bits_per_byte(b"a"), "needs at least two");
    assert_error_contains(lowbit::open_model_files(&get_model_path("ties"), None), "this is a BIT1 model");
}
