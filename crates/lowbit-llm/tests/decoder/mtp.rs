//! Drafting with multi-token prediction (MTP) heads. Their logits are tested in `src/generation/mtp_tests.rs`.

use std::sync::Arc;

use lowbit_compute::Cpu;
use lowbit_llm::{DecoderOptions, RequestKvCache, SpeculationCosts, SpeculativeDecoder};
use lowbit_text::{GenerateOptions, Prompt, SamplingParams};

use crate::support::{
    FAST, Fixture, generate_token_ids, generate_unbatched, make_options, start_engine, wait_for_completion,
};

const FIXTURES: [&str; 5] = ["qwen3-5-mtp", "qwen3-next-mtp", "nemotron-h-mtp", "deepseek-v3-mtp", "glm-moe-dsa-mtp"];
const LOW_COSTS: SpeculationCosts = SpeculationCosts { verify_row: 0.05, draft_step: 0.0 };

fn load_decoder(name: &str, skips_mtp_head: bool, costs: SpeculationCosts) -> SpeculativeDecoder<Cpu> {
    let options = DecoderOptions { skips_mtp_head, ..DecoderOptions::default() };
    let target = Fixture::with_long_context(name).load_with_options(FAST, options).unwrap();
    assert_eq!(target.has_mtp_head(), !skips_mtp_head, "{name}");
    SpeculativeDecoder::new(target, None).with_fixed_costs(costs)
}

/// Returns options whose output is predictable from the last token, but too random for long n-gram matches.
fn make_sampling_options(token_count: usize) -> GenerateOptions {
    let sampling = SamplingParams { temperature: 0.25, seed: Some(3), ..SamplingParams::default() };
    GenerateOptions { sampling, ..make_options(token_count) }
}

#[test]
fn mtp_drafts_save_steps_and_match_a_model_without_the_head() {
    // The prompt takes two steps.
    let prompt_ids = generate_token_ids(0, 530);
    let options = make_sampling_options(100);
    for name in FIXTURES {
        let [actual, expected] = [false, true].map(|skips_mtp_head| {
            let decoder = load_decoder(name, skips_mtp_head, LOW_COSTS);
            generate_unbatched(&decoder, &mut RequestKvCache::default(), &prompt_ids, &options)
        });
        actual.assert_same_output(&expected);
        let usages = [actual.usage, expected.usage];
        assert!(actual.usage.accepted_token_count > expected.usage.accepted_token_count + 5, "{name}: {usages:?}");
        assert!(actual.usage.draft_token_count > actual.usage.accepted_token_count, "{name}: {usages:?}");
    }
}

#[test]
fn mtp_head_does_not_run_if_a_draft_step_costs_more_than_it_saves() {
    let costs = SpeculationCosts { draft_step: 1.0, ..LOW_COSTS };
    let [actual, expected] = [false, true].map(|skips_mtp_head| {
        let decoder = load_decoder(FIXTURES[0], skips_mtp_head, costs);
        let mut cache = RequestKvCache::default();
        generate_unbatched(&decoder, &mut cache, &generate_token_ids(0, 20), &make_sampling_options(150))
    });
    actual.assert_same_output(&expected);
    assert_eq!(actual.usage, expected.usage);
}

#[test]
fn mtp_head_keeps_drafting_after_restores_and_requests_without_speculation() {
    for name in ["qwen3-5-mtp", "deepseek-v3-mtp"] {
        let decoders = [false, true].map(|skips_mtp_head| load_decoder(name, skips_mtp_head, LOW_COSTS));
        let mut caches = [RequestKvCache::default(), RequestKvCache::default()];
        let mut token_ids = Vec::new();
        // Each turn keeps this many of the previous turn's prompt and output tokens.
        let turns = [(0, false), (130, false), (170, false), (230, true), (usize::MAX, false), (1, false)];
        for (seed, (kept_count, no_speculation)) in (0..).zip(turns) {
            token_ids.truncate(kept_count);
            token_ids.extend(generate_token_ids(seed, 70));
            let options = GenerateOptions { no_speculation, ..make_sampling_options(60) };
            let [actual, expected] =
                [0, 1].map(|index| generate_unbatched(&decoders[index], &mut caches[index], &token_ids, &options));

            actual.assert_same_output(&expected);
            assert_eq!(actual.usage.cached_token_count, expected.usage.cached_token_count, "{name}, turn {seed}");
            let has_more_drafts = actual.usage.draft_token_count > expected.usage.draft_token_count;
            assert_eq!(has_more_drafts, !no_speculation, "{name}, turn {seed}");
            token_ids.extend(actual.token_ids);
        }
    }
}

#[test]
fn batched_requests_with_mtp_match_unbatched_generation_without_it() {
    // The short prompts are decoded while the long one is prefilled, and it then runs alone.
    let prompts = [20, 30, 1200].map(|length| Prompt::Chat(generate_token_ids(length, length as usize)));
    let options = make_sampling_options(80);
    for name in ["qwen3-5-mtp", "glm-moe-dsa-mtp"] {
        let engine = start_engine(&Arc::new(load_decoder(name, false, LOW_COSTS)), 1 << 30);
        let reference = load_decoder(name, true, LOW_COSTS);
        for (receiver, prompt) in engine.submit_all(&prompts, &options, 1).unwrap().iter().zip(&prompts) {
            let expected = generate_unbatched(&reference, &mut RequestKvCache::default(), prompt.token_ids(), &options);
            wait_for_completion(receiver).assert_same_output(&expected);
        }
    }
}

#[test]
fn budget_that_is_too_small_for_the_head_loads_the_model_without_it() {
    let fixture = Fixture::with_long_context(FIXTURES[0]);
    let load = |memory_budget, skips_mtp_head| {
        let options =
            DecoderOptions { memory_budget: Some(memory_budget), skips_mtp_head, ..DecoderOptions::default() };
        fixture.load_with_options(FAST, options)
    };
    let min_budget = (10_000..).step_by(10_000).take(1000).find(|&budget| load(budget, true).is_ok()).unwrap();
    assert!(!load(min_budget, false).unwrap().has_mtp_head());
    assert!(load(1 << 30, false).unwrap().has_mtp_head());
}
