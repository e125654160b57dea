//! Sliding-window layers free their old KV cache pages, and resume from snapshots.

use lowbit_compute::{Cpu, PAGE_TOKENS};
use lowbit_formats::Error;
use lowbit_llm::{Decoder, DecoderOptions, Phase, Sequence};
use serde_json::json;

use crate::support::{
    FAST, Fixture, PRECISE, assert_error_contains, compute_logits, compute_page_bytes, generate_token_ids,
};

/// Returns the logits of `suffix_ids` after `prefix_ids`, from one forward pass, during which no page is freed.
fn compute_reference_logits(decoder: &Decoder<Cpu>, prefix_ids: &[u32], suffix_ids: &[u32]) -> Vec<f32> {
    let mut sequence = Sequence::default();
    decoder.run_sequence(&mut sequence, &[prefix_ids, suffix_ids].concat(), Phase::Prefill, suffix_ids.len()).unwrap();
    sequence.logits().to_vec()
}

#[test]
fn kv_memory_is_constant_from_4000_to_100000_tokens() {
    let overrides = json!({ "max_position_embeddings": 1 << 20, "sliding_window": 64 });
    let decoder = Fixture::new("mistral-window", overrides).load_decoder(FAST);
    let mut sequence = Sequence::default();
    let mut kv_bytes = Vec::new();
    for new_token_count in [4000, 96_000] {
        decoder.run_sequence(&mut sequence, &generate_token_ids(0, new_token_count), Phase::Prefill, 1).unwrap();
        kv_bytes.push(sequence.compute_kv_bytes());
    }
    // The window and the 64 tokens that can be rolled back touch three pages.
    assert_eq!(kv_bytes, [3 * compute_page_bytes(&decoder); 2]);
}

#[test]
fn only_full_attention_layers_grow() {
    let decoder = Fixture::with_long_context("gemma3").load_decoder(FAST);
    let mut sequence = Sequence::default();
    decoder.run_sequence(&mut sequence, &generate_token_ids(0, 20 * PAGE_TOKENS), Phase::Prefill, 0).unwrap();
    // The one full-attention layer has 20 pages, and each of the two sliding-window layers has 2.
    assert_eq!(sequence.compute_kv_bytes(), (20 + 2 * 2) * compute_page_bytes(&decoder) / 3);
}

#[test]
fn freeing_pages_does_not_change_logits() {
    let token_ids = generate_token_ids(0, 500);
    for window in [1, 8, 64, 65, 130] {
        for cpu in [FAST, PRECISE] {
            let overrides = json!({ "max_position_embeddings": 512, "sliding_window": window });
            let decoder = Fixture::new("gemma3", overrides).load_decoder(cpu);
            let expected = compute_reference_logits(&decoder, &[], &token_ids);
            for chunk_size in [1, 67] {
                let mut sequence = Sequence::default();
                let chunks = token_ids.chunks(chunk_size);
                let actual = chunks.flat_map(|ids| compute_logits(&decoder, &mut sequence, ids, Phase::Prefill));
                assert!(actual.eq(expected.iter().copied()), "window {window}, chunks of {chunk_size}, {cpu:?}");
            }
        }
    }
}

#[test]
fn restore_reaches_snapshots_and_recent_positions() {
    const LENGTH: usize = 480;
    const SNAPSHOT_POSITION: usize = 200;
    let decoder = Fixture::with_long_context("gemma3").load_decoder(FAST);
    let token_ids = generate_token_ids(0, LENGTH);
    let suffix_ids = generate_token_ids(1, 20);
    let mut original = Sequence::default();
    original.add_snapshot(SNAPSHOT_POSITION);
    decoder.run_sequence(&mut original, &token_ids, Phase::Prefill, 0).unwrap();

    for end in [SNAPSHOT_POSITION, LENGTH] {
        assert!((end - 64..=end).all(|position| original.find_restore_position(position) == position));
    }
    // The snapshot retains the page that it ends in. The pages before its window and after that page are freed.
    assert_eq!(original.find_restore_position(100), 0);
    assert_eq!(original.find_restore_position(330), SNAPSHOT_POSITION.next_multiple_of(PAGE_TOKENS));

    for requested_position in (0..=LENGTH).step_by(20) {
        let mut sequence = original.clone();
        let position = sequence.restore(requested_position);
        assert!(position <= requested_position);
        assert_eq!(sequence.token_ids(), &token_ids[..position]);
        let actual = compute_logits(&decoder, &mut sequence, &suffix_ids, Phase::Prefill);
        assert!(
            actual == compute_reference_logits(&decoder, &token_ids[..position], &suffix_ids),
            "{requested_position}"
        );
    }
    let actual = compute_logits(&decoder, &mut original, &suffix_ids, Phase::Prefill);
    assert!(actual == compute_reference_logits(&decoder, &token_ids, &suffix_ids));
}

#[test]
fn sequence_keeps_its_earliest_and_two_latest_snapshots() {
    let decoder = Fixture::with_long_context("mistral-window").load_decoder(FAST);
    let mut sequence = Sequence::default();
    for seed in 0..6 {
        decoder.run_sequence(&mut sequence, &generate_token_ids(seed, 500), Phase::Prefill, 0).unwrap();
        sequence.add_snapshot(sequence.token_ids().len());
    }
    // The next step frees the pages of the snapshot that was evicted last.
    decoder.run_sequence(&mut sequence, &[9], Phase::Decode, 0).unwrap();

    let restorable = (500..=3000).step_by(500).filter(|&position| sequence.find_restore_position(position) == position);
    assert_eq!(Vec::from_iter(restorable), [500, 2500, 3000]);
}

#[test]
fn failed_step_with_several_passes_restores_the_sequence() {
    const OVERFLOW_TOKEN_ID: u32 = 7;
    let overrides = json!({ "max_position_embeddings": 1 << 20, "tie_word_embeddings": false });
    let fixture = Fixture::new("gemma3", overrides);
    fixture.make_embedding_overflow(OVERFLOW_TOKEN_ID);
    let decoder = fixture.load_decoder(FAST);
    let prefix_ids = generate_token_ids(0, 300);
    let suffix_ids = generate_token_ids(1, 20);
    let mut sequence = Sequence::default();
    decoder.run_sequence(&mut sequence, &prefix_ids, Phase::Prefill, 0).unwrap();

    let failing_ids = [generate_token_ids(2, 2000), vec![OVERFLOW_TOKEN_ID]].concat();
    assert_error_contains(decoder.run_sequence(&mut sequence, &failing_ids, Phase::Prefill, 1), "not finite");
    assert_eq!(sequence.token_ids(), prefix_ids);
    let actual = compute_logits(&decoder, &mut sequence, &suffix_ids, Phase::Prefill);
    assert!(actual == compute_reference_logits(&decoder, &prefix_ids, &suffix_ids));
}

#[test]
fn memory_budget_counts_only_the_pages_that_a_window_retains() {
    let token_ids = generate_token_ids(0, 20_000);
    let options = DecoderOptions { memory_budget: Some(2_000_000), ..DecoderOptions::default() };
    let run_with_window = |window: usize| {
        let overrides = json!({ "max_position_embeddings": 1 << 20, "sliding_window": window });
        let decoder = Fixture::new("mistral-window", overrides).load_with_options(FAST, options).unwrap();
        decoder.run_sequence(&mut Sequence::default(), &token_ids, Phase::Prefill, 1)
    };
    run_with_window(64).unwrap();
    assert!(matches!(run_with_window(token_ids.len()), Err(Error::OutOfMemory(_))));
}
