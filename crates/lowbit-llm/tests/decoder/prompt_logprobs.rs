//! The log-probabilities of prompt tokens.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lowbit_llm::{Engine, SpeculativeDecoder, SubmissionOptions};
use lowbit_text::Prompt;
use serde_json::json;

use crate::support::{
    Completion, FAST, Fixture, PRECISE, TOLERANCE, assert_error_contains, compute_page_bytes, generate_token_ids,
    make_options, read_reference, start_engine, submit_request, wait_for_completion,
};

const LARGE_CACHE_BYTES: usize = 1 << 30;
const TOP_COUNT: usize = 3;

fn with_prompt_logprobs(top_count: usize) -> SubmissionOptions {
    SubmissionOptions { prompt_logprobs: Some(top_count), ..SubmissionOptions::default() }
}

fn score_prompts(engine: &Engine, prompts: &[Vec<u32>], max_tokens: usize) -> Vec<Completion> {
    let prompts = Vec::from_iter(prompts.iter().cloned().map(Prompt::Chat));
    let receivers = engine.submit_with_options(&prompts, &make_options(max_tokens), with_prompt_logprobs(TOP_COUNT));
    receivers.unwrap().iter().map(wait_for_completion).collect()
}

fn list_prompt_logprob_bits(completion: &Completion) -> Vec<u32> {
    completion.prompt_logprobs.iter().map(|logprobs| logprobs.sampled.to_bits()).collect()
}

#[test]
fn prompt_logprobs_match_transformers_even_if_the_prompt_is_cached() {
    for name in ["llama-bf16", "qwen3-yarn-long"] {
        let reference = read_reference(name);
        let decoder = SpeculativeDecoder::new(Fixture::new(name, json!({})).load_decoder(PRECISE), None);
        let vocab_size = decoder.target.spec().vocab_size;
        let engine = start_engine(&Arc::new(decoder), LARGE_CACHE_BYTES);
        let unscored = wait_for_completion(&submit_request(&engine, &reference.token_ids, &make_options(2)));

        for max_tokens in [0, 2] {
            let completion = score_prompts(&engine, std::slice::from_ref(&reference.token_ids), max_tokens).remove(0);
            assert_eq!(completion.token_ids, unscored.token_ids[..max_tokens]);
            assert_eq!(completion.logprob_bits, unscored.logprob_bits[..max_tokens]);
            assert_eq!(completion.prompt_logprobs.len(), reference.token_ids.len() - 1);

            let rows = reference.logits.chunks(vocab_size).zip(&reference.token_ids[1..]);
            for (logprobs, (logits, &id)) in completion.prompt_logprobs.iter().zip(rows) {
                let log_sum_exp = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
                assert_eq!(logprobs.top.len(), TOP_COUNT);
                for &(id, logprob) in logprobs.top.iter().chain([&(id, logprobs.sampled)]) {
                    assert!((logits[id as usize] - log_sum_exp - logprob).abs() < 2.0 * TOLERANCE, "{name}");
                }
                let count_above =
                    |offset: f32| logits.iter().filter(|&&logit| logit > logits[id as usize] + offset).count();
                assert!((count_above(2.0 * TOLERANCE) + 1..=count_above(-2.0 * TOLERANCE)).contains(&logprobs.rank));
            }
        }
    }
}

#[test]
fn prompt_logprobs_do_not_depend_on_batching_or_preemption() {
    const SMALL_PAGE_COUNT: usize = 8;
    let decoder = Arc::new(SpeculativeDecoder::new(Fixture::with_long_context("llama-bf16").load_decoder(FAST), None));
    let prompts = Vec::from_iter((0..8).map(|index| generate_token_ids(index % 2, 1 + 16 * index as usize)));
    let large_engine = start_engine(&decoder, LARGE_CACHE_BYTES);
    let small_engine = start_engine(&decoder, SMALL_PAGE_COUNT * compute_page_bytes(&decoder.target));

    for (prompt_ids, actual) in prompts.iter().zip(score_prompts(&small_engine, &prompts, 100)) {
        let expected = score_prompts(&large_engine, std::slice::from_ref(prompt_ids), 100).remove(0);
        assert_eq!(actual.prompt_logprobs.len(), prompt_ids.len() - 1);
        assert_eq!(list_prompt_logprob_bits(&actual), list_prompt_logprob_bits(&expected));
        actual.assert_same_output(&expected);
    }
    assert!(small_engine.stats().preemption_count.load(Relaxed) > 0);
}

#[test]
fn prompt_may_fill_the_context_only_if_no_token_is_generated() {
    const CONTEXT_LENGTH: usize = 128;
    let fixture = Fixture::new("llama-bf16", json!({ "max_position_embeddings": CONTEXT_LENGTH }));
    let engine = start_engine(&Arc::new(SpeculativeDecoder::new(fixture.load_decoder(FAST), None)), LARGE_CACHE_BYTES);
    let prompt_ids = generate_token_ids(0, CONTEXT_LENGTH);

    let completions = score_prompts(&engine, &[prompt_ids.clone(), vec![8]], 0);
    assert_eq!(completions[0].prompt_logprobs.len(), CONTEXT_LENGTH - 1);
    assert!(completions[1].prompt_logprobs.is_empty());

    let prompts = [Prompt::Chat(prompt_ids)];
    assert_error_contains(
        engine.submit_with_options(&prompts, &make_options(1), with_prompt_logprobs(0)),
        "context length",
    );
    assert_error_contains(
        engine.submit_with_options(&prompts, &make_options(0), with_prompt_logprobs(21)),
        "prompt_logprobs must be at most 20",
    );
}
