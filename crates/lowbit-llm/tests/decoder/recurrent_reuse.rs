//! Prefix caching, preemption and speculative decoding for models with recurrent layers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lowbit_compute::{Cpu, PAGE_TOKENS};
use lowbit_llm::{DecoderOptions, Quant, RequestKvCache, SpeculativeDecoder};
use lowbit_text::{GenerateOptions, Prompt, ResponseSpec};

use crate::recurrent_state::{ATTENTION_FREE_FIXTURE, DELTA_FIXTURE, MAMBA_FIXTURE};
use crate::speculation::{assert_accepts_and_rejects_tokens, generate_and_compare};
use crate::support::{
    Completion, FAST, Fixture, compute_page_bytes, generate_token_ids, generate_unbatched, make_options, start_engine,
    submit_request, wait_for_completion,
};

/// Convolutions together with sliding windows.
const WINDOW_FIXTURE: &str = "lfm3";
const LARGE_CACHE_BYTES: usize = 1 << 30;

fn list_fixtures() -> [Fixture; 4] {
    [DELTA_FIXTURE, MAMBA_FIXTURE, WINDOW_FIXTURE, ATTENTION_FREE_FIXTURE].map(Fixture::with_long_context)
}

fn load_decoder(fixture: &Fixture) -> Arc<SpeculativeDecoder<Cpu>> {
    Arc::new(SpeculativeDecoder::new(fixture.load_decoder(FAST), None))
}

fn generate_cold(decoder: &SpeculativeDecoder<Cpu>, prompt_ids: &[u32], options: &GenerateOptions) -> Completion {
    let options = GenerateOptions { no_speculation: true, ..options.clone() };
    generate_unbatched(decoder, &mut RequestKvCache::default(), prompt_ids, &options)
}

/// Runs a conversation through `generate`, and checks each turn's cache hit.
fn assert_turns_reuse_the_state(
    decoder: &SpeculativeDecoder<Cpu>,
    mut generate: impl FnMut(&[u32], &GenerateOptions) -> Completion,
) {
    const OUTPUT_LENGTH: usize = 70;
    let make_chat_options = |rewritten_token_count| GenerateOptions {
        response: Some(Arc::new(ResponseSpec { rewritten_token_count, ..ResponseSpec::default() })),
        ..make_options(OUTPUT_LENGTH)
    };
    let first_prompt = generate_token_ids(0, 200);
    assert_eq!(generate(&first_prompt, &make_chat_options(5)).usage.cached_token_count, 0);

    // The template drops the end of the prompt and rewrites the response, as it does when it removes reasoning.
    let second_prompt = [&first_prompt[..195], &[40; 100]].concat();
    let mut response = generate(&second_prompt, &make_chat_options(5));
    assert_eq!(response.usage.cached_token_count, 195);
    response.assert_same_output(&generate_cold(decoder, &second_prompt, &make_options(OUTPUT_LENGTH)));

    // In a loop of tool calls, the template keeps each response until the next user message.
    let turn_start = second_prompt.len() - 5;
    let mut prompt = second_prompt;
    for _ in 0..3 {
        let cached_count = prompt.len() + OUTPUT_LENGTH - 1;
        prompt = [&prompt[..], &response.token_ids, &[41; 20]].concat();
        response = generate(&prompt, &make_chat_options(prompt.len() - turn_start));
        assert_eq!(response.usage.cached_token_count, cached_count);
    }
    let regenerated = generate(&prompt, &make_chat_options(prompt.len() - turn_start));
    assert_eq!(regenerated.usage.cached_token_count, prompt.len() - 1);
    regenerated.assert_same_output(&response);

    let last_prompt = [&prompt[..turn_start], &[42; 30]].concat();
    assert_eq!(generate(&last_prompt, &make_chat_options(5)).usage.cached_token_count, turn_start);
}

#[test]
fn later_turns_of_a_hybrid_compute_only_new_tokens() {
    for fixture in list_fixtures() {
        let decoder = load_decoder(&fixture);
        let mut cache = RequestKvCache::default();
        assert_turns_reuse_the_state(&decoder, |prompt_ids, options| {
            generate_unbatched(&decoder, &mut cache, prompt_ids, options)
        });

        let engine = start_engine(&decoder, LARGE_CACHE_BYTES);
        assert_turns_reuse_the_state(&decoder, |prompt_ids, options| {
            wait_for_completion(&submit_request(&engine, prompt_ids, options))
        });
    }
}

#[test]
fn questions_about_one_document_resume_at_the_stride_and_then_at_the_branch() {
    let decoder = load_decoder(&Fixture::with_long_context(DELTA_FIXTURE));
    let document_ids = generate_token_ids(0, 700);
    let options = make_options(5);
    let engine = start_engine(&decoder, LARGE_CACHE_BYTES);
    for (token_id, expected_cached_count) in [(40, 0), (41, 512), (42, 700)] {
        let prompt_ids = [&document_ids[..], &[token_id; 100]].concat();
        let completion = wait_for_completion(&submit_request(&engine, &prompt_ids, &options));
        assert_eq!(completion.usage.cached_token_count, expected_cached_count);
        completion.assert_same_output(&generate_cold(&decoder, &prompt_ids, &options));
    }
}

#[test]
fn concurrent_requests_compute_a_shared_recurrent_state_once() {
    let decoder = load_decoder(&Fixture::with_long_context(DELTA_FIXTURE));
    let shared_ids = generate_token_ids(0, 601);
    let prompts = [40, 41, 42].map(|token_id| Prompt::Chat([&shared_ids[..], &[token_id; 500]].concat()));
    let engine = start_engine(&decoder, LARGE_CACHE_BYTES);
    let receivers = engine.submit_all(&prompts, &make_options(2), 1).unwrap();
    let cached_counts = receivers.iter().map(|receiver| wait_for_completion(receiver).usage.cached_token_count);
    assert_eq!(Vec::from_iter(cached_counts), [0, 601, 601]);
}

#[test]
fn preempted_requests_of_a_hybrid_match_unbatched_generation() {
    let prompts = Vec::from_iter((0..8).map(|seed| Prompt::Chat(generate_token_ids(seed, 10 + 9 * seed as usize))));
    for name in [DELTA_FIXTURE, MAMBA_FIXTURE] {
        let decoder = load_decoder(&Fixture::with_long_context(name));
        let state_bytes = decoder.target.spec().compute_recurrent_state_bytes(decoder.target.device());
        let page_bytes = compute_page_bytes(&decoder.target);
        let budget_bytes = 20 * state_bytes + 14 * page_bytes;
        // Each request's pages grow by more than the three states that admission may leave unused for it.
        let options = make_options((PAGE_TOKENS * (3 * state_bytes).div_ceil(page_bytes)).max(300));
        let engine = start_engine(&decoder, budget_bytes);

        let receivers = engine.submit_all(&prompts, &options, 1).unwrap();
        for (receiver, prompt) in receivers.iter().zip(&prompts) {
            wait_for_completion(receiver).assert_same_output(&generate_cold(&decoder, prompt.token_ids(), &options));
        }
        assert!(engine.stats().preemption_count.load(Relaxed) > 0, "{name}");
        assert!(engine.stats().cache_bytes.load(Relaxed) <= budget_bytes, "{name}");
    }
}

#[test]
fn speculation_with_a_hybrid_as_target_and_draft_matches_plain_decoding() {
    for fixture in list_fixtures() {
        let options = DecoderOptions { quant: Some(Quant::Int8), ..DecoderOptions::default() };
        let draft = fixture.load_with_options(FAST, options).unwrap();
        assert_accepts_and_rejects_tokens(&generate_and_compare(&fixture, Some(draft)));
    }
}

#[test]
fn ngram_speculation_in_a_hybrid_or_an_moe_matches_plain_decoding() {
    for name in [MAMBA_FIXTURE, "qwen3-moe-bf16"] {
        assert_accepts_and_rejects_tokens(&generate_and_compare(&Fixture::with_long_context(name), None));
    }
}
