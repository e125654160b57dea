//! SmolLM2-135M-Instruct against transformers. It downloads 270 MB, so it runs only with `--ignored`.

use lowbit::{GenerateOptions, LoadOptions, Message, Model, Phase, Result};
use lowbit_formats::files::read_json;
use serde::Deserialize;

use crate::fixtures::get_fixture_path;
use crate::support::log_softmax;

/// The contents of the file that `scripts/make_real_weights_fixture.py` writes.
#[derive(Deserialize)]
struct Reference {
    model: String,
    question: String,
    answer_token_count: usize,
    /// The greedy answer to `question`.
    answer: String,
    /// The prompt and the answer.
    token_ids: Vec<u32>,
    /// The log-probability of `token_ids[i + 1]` at each position `i`.
    next_token_logprobs: Vec<f64>,
}

/// A log-probability is a difference of logits, each of which may be off by the fixtures' tolerance of 2e-4.
const LOGPROB_TOLERANCE: f64 = 4e-4;

#[test]
#[ignore = "downloads a model from the Hugging Face hub"]
fn smollm2_matches_transformers() {
    let reference: Reference = read_json(get_fixture_path("smollm2-135m-reference.json").as_ref()).unwrap();
    let model = Model::load(&reference.model, &LoadOptions::default().with_precise(true)).unwrap();

    let logits = model.compute_logits(&reference.token_ids, Phase::Prefill).unwrap();
    let rows = logits.chunks(model.decoder().spec().vocab_size);
    assert_eq!(rows.len(), reference.next_token_logprobs.len() + 1);
    for (position, (row, expected)) in rows.zip(&reference.next_token_logprobs).enumerate() {
        let actual = log_softmax(row)[reference.token_ids[position + 1] as usize];
        assert!((actual - expected).abs() < LOGPROB_TOLERANCE, "position {position}: {actual}, expected {expected}");
    }

    let options = GenerateOptions { max_tokens: Some(reference.answer_token_count), ..GenerateOptions::default() };
    let mut session = model.session();
    let generation = session.answer(&[Message::user(reference.question)], &options).unwrap();
    assert_eq!(generation.collect::<Result<String>>().unwrap(), reference.answer);
}
