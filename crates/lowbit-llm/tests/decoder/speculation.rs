//! Speculative decoding. Costs are fixed, so that draft token counts do not depend on measured latencies.

use lowbit_compute::Cpu;
use lowbit_llm::{Decoder, DecoderOptions, Quant, RequestKvCache, SpeculationCosts, SpeculativeDecoder, Usage};
use lowbit_text::{GenerateOptions, SamplingParams};
use serde_json::json;

use crate::support::{FAST, Fixture, generate_token_ids, generate_unbatched, make_options};

const COSTS: SpeculationCosts = SpeculationCosts { verify_row: 0.1, draft_step: 0.0 };
const OUTPUT_LENGTH: usize = 200;

/// Generates at several temperatures, asserts that speculation changes no output, and returns each request's usage.
pub fn generate_and_compare(target: &Fixture, draft: Option<Decoder<Cpu>>) -> Vec<Usage> {
    let decoder = SpeculativeDecoder::new(target.load_decoder(FAST), draft).with_fixed_costs(COSTS);
    let vocab_size = decoder.target.spec().vocab_size as u32;
    let usages = (0..).zip([0.0, 0.0, 0.3, 1.0]).map(|(prompt_seed, temperature)| {
        let prompt_ids = generate_token_ids(prompt_seed, 30);
        let options = GenerateOptions {
            sampling: SamplingParams { temperature, seed: Some(5), ..SamplingParams::default() },
            // The bias makes the output repetitive, so that n-grams match.
            logit_bias: [50, 60].map(|token_id| (token_id % vocab_size, 6.0)).into(),
            ..make_options(OUTPUT_LENGTH)
        };
        let non_speculative_options = GenerateOptions { no_speculation: true, ..options.clone() };
        let expected =
            generate_unbatched(&decoder, &mut RequestKvCache::default(), &prompt_ids, &non_speculative_options);
        assert_eq!(expected.usage.draft_token_count, 0);

        let actual = generate_unbatched(&decoder, &mut RequestKvCache::default(), &prompt_ids, &options);
        actual.assert_same_output(&expected);
        actual.usage
    });
    usages.collect()
}

#[track_caller]
pub fn assert_accepts_and_rejects_tokens(usages: &[Usage]) {
    let accepted_count: usize = usages.iter().map(|usage| usage.accepted_token_count).sum();
    let draft_count: usize = usages.iter().map(|usage| usage.draft_token_count).sum();
    assert!(accepted_count > 50 && draft_count > accepted_count, "{usages:?}");
}

#[test]
fn ngram_speculation_matches_non_speculative_decoding() {
    for name in ["qwen3-modelopt-nvfp4", "mistral-window", "gemma3"] {
        assert_accepts_and_rejects_tokens(&generate_and_compare(&Fixture::with_long_context(name), None));
    }
}

#[test]
fn draft_model_speculation_matches_non_speculative_decoding() {
    for name in ["qwen3-bf16", "mistral-window", "gemma3"] {
        let fixture = Fixture::with_long_context(name);
        let options = DecoderOptions { quant: Some(Quant::Int8), ..DecoderOptions::default() };
        let with_draft = generate_and_compare(&fixture, Some(fixture.load_with_options(FAST, options).unwrap()));
        assert_accepts_and_rejects_tokens(&with_draft);
        assert_ne!(with_draft, generate_and_compare(&fixture, None), "{name}");
    }
}

#[test]
fn fixed_costs_make_draft_counts_deterministic() {
    let fixture = Fixture::with_long_context("gemma3");
    let generate = || generate_and_compare(&fixture, Some(fixture.load_decoder(FAST)));
    assert_eq!(generate(), generate());
}

#[test]
fn request_continues_beyond_the_context_length_of_the_draft_model() {
    let draft = Fixture::new("gemma3", json!({ "max_position_embeddings": 40 })).load_decoder(FAST);
    assert_accepts_and_rejects_tokens(&generate_and_compare(&Fixture::with_long_context("gemma3"), Some(draft)));
}

#[test]
fn request_continues_with_ngrams_after_the_draft_model_fails() {
    let target = Fixture::with_long_context("gemma3");
    // The logit bias makes token 50 frequent, and the draft model fails once it reads that token.
    let draft = Fixture::new("gemma3", json!({ "tie_word_embeddings": false }));
    draft.make_embedding_overflow(50);
    let usages = generate_and_compare(&target, Some(draft.load_decoder(FAST)));
    assert_accepts_and_rejects_tokens(&usages);
}
