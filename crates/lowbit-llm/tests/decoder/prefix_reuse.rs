//! Multi-turn chat, prefix caching and preemption for models with sliding windows.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lowbit_compute::Cpu;
use lowbit_llm::{RequestKvCache, SpeculativeDecoder};
use lowbit_text::Prompt;
use serde_json::json;

use crate::support::{
    Completion, FAST, Fixture, compute_page_bytes, generate_token_ids, generate_unbatched, make_options, start_engine,
    submit_request, wait_for_completion,
};

const LARGE_CACHE_BYTES: usize = 1 << 30;

fn load_decoder(name: &str) -> Arc<SpeculativeDecoder<Cpu>> {
    Arc::new(SpeculativeDecoder::new(Fixture::with_long_context(name).load_decoder(FAST), None))
}

/// Runs a conversation through `generate`, which takes a prompt and an output length, and checks each turn's cache hit.
fn assert_turns_reuse_the_cache(
    decoder: &SpeculativeDecoder<Cpu>,
    mut generate: impl FnMut(&[u32], usize) -> Completion,
) {
    const OUTPUT_LENGTH: usize = 300;
    let first_prompt = generate_token_ids(0, 700);
    let first = generate(&first_prompt, OUTPUT_LENGTH);

    // The template drops the end of the prompt and rewrites the response, as it does when it removes reasoning.
    let second_prompt = [&first_prompt[..695], &[40; 200]].concat();
    let second = generate(&second_prompt, OUTPUT_LENGTH);
    assert_eq!(first.usage.cached_token_count, 0);
    assert_eq!(second.usage.cached_token_count, 695);
    let options = make_options(OUTPUT_LENGTH);
    second.assert_same_output(&generate_unbatched(decoder, &mut RequestKvCache::default(), &second_prompt, &options));

    // The template keeps the response. Its last token was sampled but never run.
    let third_prompt = [&second_prompt[..], &second.token_ids, &[41; 20]].concat();
    assert_eq!(
        generate(&third_prompt, OUTPUT_LENGTH).usage.cached_token_count,
        second_prompt.len() + OUTPUT_LENGTH - 1
    );
    // The user regenerates the response.
    assert_eq!(generate(&third_prompt, 1).usage.cached_token_count, third_prompt.len() - 1);
}

#[test]
fn later_turns_of_a_session_compute_only_new_tokens() {
    for name in ["mistral-window", "gemma3"] {
        let decoder = load_decoder(name);
        let mut cache = RequestKvCache::default();
        assert_turns_reuse_the_cache(&decoder, |prompt_ids, output_length| {
            generate_unbatched(&decoder, &mut cache, prompt_ids, &make_options(output_length))
        });
    }
}

#[test]
fn later_turns_in_an_engine_compute_only_new_tokens() {
    for name in ["mistral-window", "gemma3"] {
        let decoder = load_decoder(name);
        let engine = start_engine(&decoder, LARGE_CACHE_BYTES);
        assert_turns_reuse_the_cache(&decoder, |prompt_ids, output_length| {
            wait_for_completion(&submit_request(&engine, prompt_ids, &make_options(output_length)))
        });
    }
}

#[test]
fn engine_memory_is_constant_from_4000_to_100000_tokens() {
    let decoder = load_decoder("mistral-window");
    // Without freeing, this budget would hold about 2,000 tokens.
    let budget_bytes = 32 * compute_page_bytes(&decoder.target);
    let cache_bytes = [4000, 100_000].map(|prompt_length| {
        let engine = start_engine(&decoder, budget_bytes);
        wait_for_completion(&submit_request(&engine, &generate_token_ids(0, prompt_length), &make_options(10)));
        engine.stats().cache_bytes.load(Relaxed)
    });
    assert_eq!(cache_bytes, [2 * compute_page_bytes(&decoder.target); 2]);
}

#[test]
fn shared_system_prompt_is_snapshotted_where_requests_diverge() {
    let decoder = load_decoder("gemma3");
    let system_prompt = generate_token_ids(0, 600);
    let prompts = [40, 41, 42].map(|token_id| [&system_prompt[..], &[token_id; 400]].concat());
    let options = make_options(5);

    // In sequential requests, the second one finds the end of the system prompt, and recomputes it once.
    let engine = start_engine(&decoder, LARGE_CACHE_BYTES);
    let sequential =
        prompts.each_ref().map(|prompt_ids| wait_for_completion(&submit_request(&engine, prompt_ids, &options)));
    assert_eq!(sequential.each_ref().map(|completion| completion.usage.cached_token_count), [0, 0, 600]);

    for (completion, prompt_ids) in sequential.iter().zip(&prompts) {
        completion.assert_same_output(&generate_unbatched(
            &decoder,
            &mut RequestKvCache::default(),
            prompt_ids,
            &options,
        ));
    }
}

#[test]
fn concurrent_requests_compute_a_shared_prefix_once() {
    let decoder = load_decoder("mistral-window");
    // The prefix takes about 200 steps, so the later requests arrive while it is being computed.
    let shared_ids = generate_token_ids(0, 100_000);
    let prompts = [40, 41, 42].map(|token_id| Prompt::Chat([&shared_ids[..], &[token_id; 2000]].concat()));
    let engine = start_engine(&decoder, LARGE_CACHE_BYTES);
    let receivers = engine.submit_all(&prompts, &make_options(2), 1).unwrap();
    let cached_counts = receivers.iter().map(|receiver| wait_for_completion(receiver).usage.cached_token_count);
    assert_eq!(Vec::from_iter(cached_counts), [0, 100_000, 100_000]);
}

#[test]
fn admitted_long_prompts_do_not_preempt_each_other() {
    let overrides = json!({ "max_position_embeddings": 1 << 20, "sliding_window": 512 });
    let decoder = Arc::new(SpeculativeDecoder::new(Fixture::new("mistral-window", overrides).load_decoder(FAST), None));
    // A request holds at most 28 pages: 10 for its window, 10 for its snapshot and 8 for one forward pass.
    let engine = start_engine(&decoder, 2 * 28 * compute_page_bytes(&decoder.target));
    let prompts = [Prompt::Chat(generate_token_ids(0, 12_000)), Prompt::Chat(generate_token_ids(1, 5000))];

    for receiver in engine.submit_all(&prompts, &make_options(2), 1).unwrap() {
        wait_for_completion(&receiver);
    }
    assert_eq!(engine.stats().preemption_count.load(Relaxed), 0);
}

#[test]
fn preempted_requests_match_unbatched_generation() {
    let decoder = load_decoder("gemma3");
    let prompts = Vec::from_iter((0..12).map(|seed| Prompt::Chat(generate_token_ids(seed, 10 + 9 * seed as usize))));
    let options = make_options(400);
    let budget_bytes = 12 * compute_page_bytes(&decoder.target);
    let engine = start_engine(&decoder, budget_bytes);

    let receivers = engine.submit_all(&prompts, &options, 1).unwrap();
    for (receiver, prompt) in receivers.iter().zip(&prompts) {
        let expected = generate_unbatched(&decoder, &mut RequestKvCache::default(), prompt.token_ids(), &options);
        wait_for_completion(receiver).assert_same_output(&expected);
    }
    assert!(engine.stats().preemption_count.load(Relaxed) > 0);
    assert!(engine.stats().cache_bytes.load(Relaxed) <= budget_bytes);
}
