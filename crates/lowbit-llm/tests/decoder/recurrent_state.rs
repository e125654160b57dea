//! Recurrent states in a sequence: snapshots, clones, rejected drafts, failed steps and the memory budget.

use std::fs;

use lowbit_compute::{Cpu, PAGE_TOKENS};
use lowbit_formats::Error;
use lowbit_llm::{BatchEntry, Decoder, DecoderOptions, ModelFiles, Phase, Sequence, TokenMixer};
use serde_json::json;

use crate::support::{
    FAST, Fixture, assert_error_contains, compute_logits, compute_page_bytes, generate_token_ids, get_fixture_path,
};

/// Qwen3.5, Qwen3-Next, Qwen4, Nemotron, Granite 4, LFM2 and LFM3.
const MIN_HYBRID_COUNT: usize = 7;
pub const DELTA_FIXTURE: &str = "qwen3-5-mtp";
pub const MAMBA_FIXTURE: &str = "granite4-hybrid";
pub const ATTENTION_FREE_FIXTURE: &str = "granite4-mamba";

/// Loads every fixture that has recurrent layers.
fn load_hybrids() -> Vec<(String, Decoder<Cpu>)> {
    let is_hybrid = |name: &String| {
        let path = get_fixture_path(name);
        ["config.json", "model.safetensors", "expected.safetensors"].iter().all(|file| path.join(file).exists())
            && ModelFiles::open(&path).unwrap().config.iter_token_mixers().any(TokenMixer::is_recurrent)
    };
    let names =
        fs::read_dir(get_fixture_path("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let load_decoder = |name: String| (name.clone(), Fixture::with_long_context(&name).load_decoder(FAST));
    let hybrids = Vec::from_iter(names.filter(is_hybrid).map(load_decoder));
    assert!(hybrids.len() >= MIN_HYBRID_COUNT);
    hybrids
}

fn prefill_sequence(decoder: &Decoder<Cpu>, token_ids: &[u32]) -> Sequence<Cpu> {
    let mut sequence = Sequence::default();
    decoder.run_sequence(&mut sequence, token_ids, Phase::Prefill, 0).unwrap();
    sequence
}

/// Asserts that `sequence` continues with the same logits as one that has only ever prefilled `expected_ids`.
#[track_caller]
fn assert_continues_like_prefill(
    decoder: &Decoder<Cpu>,
    sequence: &mut Sequence<Cpu>,
    expected_ids: &[u32],
    case: &str,
) {
    assert_eq!(sequence.token_ids(), expected_ids, "{case}");
    let suffix_ids = generate_token_ids(1, 20);
    let expected = compute_logits(decoder, &mut prefill_sequence(decoder, expected_ids), &suffix_ids, Phase::Prefill);
    assert!(compute_logits(decoder, sequence, &suffix_ids, Phase::Prefill) == expected, "{case}");
}

#[test]
fn clones_restore_exactly_to_snapshots_and_leave_the_original_unchanged() {
    let token_ids = generate_token_ids(0, 300);
    for (name, decoder) in load_hybrids() {
        let mut original = Sequence::default();
        [37, 128, 201].into_iter().for_each(|position| original.add_snapshot(position));
        decoder.run_sequence(&mut original, &token_ids, Phase::Prefill, 0).unwrap();

        for (requested, expected) in [(36, 0), (37, 37), (127, 37), (128, 128), (299, 201), (300, 300)] {
            let mut sequence = original.clone();
            assert_eq!(sequence.restore(requested), expected, "{name}");
            assert_continues_like_prefill(
                &decoder,
                &mut sequence,
                &token_ids[..expected],
                &format!("{name} at {expected}"),
            );
        }
        assert_continues_like_prefill(&decoder, &mut original, &token_ids, &name);
    }
}

#[test]
fn logits_are_the_same_bits_after_any_number_of_rejected_drafts() {
    const DRAFT_COUNT: usize = 7;
    // The drafts cross a page boundary.
    let prompt_ids = generate_token_ids(0, 60);
    let step_ids = generate_token_ids(1, 1 + DRAFT_COUNT);
    let next_ids = generate_token_ids(2, 3);
    for (name, decoder) in load_hybrids() {
        let prompt = prefill_sequence(&decoder, &prompt_ids);
        let mut expected = prompt.clone();
        for (accepted_count, &token_id) in step_ids.iter().enumerate() {
            let expected_logits = compute_logits(&decoder, &mut expected, &[token_id], Phase::Decode);
            let mut actual = prompt.clone();
            actual.begin_speculation(prompt_ids.len() + 1);
            let verified_logits = compute_logits(&decoder, &mut actual, &step_ids, Phase::Decode);
            assert!(
                verified_logits.chunks(expected_logits.len()).nth(accepted_count) == Some(&expected_logits),
                "{name}"
            );

            let position = expected.token_ids().len();
            assert_eq!(actual.restore(position), position, "{name}");
            assert!(
                compute_logits(&decoder, &mut actual, &next_ids, Phase::Decode)
                    == compute_logits(&decoder, &mut expected.clone(), &next_ids, Phase::Decode),
                "{name}, {accepted_count} accepted"
            );
        }
    }
}

#[test]
fn logits_are_the_same_bits_in_a_batch_with_snapshots_and_drafts() {
    // The third entry takes two forward passes.
    let entries = [(70, 5, Phase::Decode), (0, 90, Phase::Prefill), (33, 530, Phase::Prefill), (64, 1, Phase::Decode)];
    let token_ids = generate_token_ids(0, 600);
    for (name, decoder) in load_hybrids() {
        let initial = entries.map(|(cached_count, ..)| prefill_sequence(&decoder, &token_ids[..cached_count]));
        let mut batched = initial.clone();
        batched[0].begin_speculation(71);
        batched[1].add_snapshot(45);
        batched[2].add_snapshot(500);
        let mut batch = Vec::from_iter(batched.iter_mut().zip(entries).map(|(sequence, (_, token_count, phase))| {
            BatchEntry { sequence, token_ids: &token_ids[..token_count], phase, logit_row_count: token_count.min(5) }
        }));
        decoder.step(&mut batch).unwrap();

        for (entry, mut sequence) in batch.iter().zip(initial) {
            decoder.run_sequence(&mut sequence, entry.token_ids, entry.phase, entry.logit_row_count).unwrap();
            assert!(entry.sequence.logits() == sequence.logits(), "{name}, {} tokens", entry.token_ids.len());
        }
    }
}

#[test]
fn failed_step_with_several_passes_restores_the_recurrent_state() {
    const OVERFLOW_TOKEN_ID: u32 = 7;
    let overrides = json!({ "max_position_embeddings": 1 << 20, "tie_word_embeddings": false });
    let fixture = Fixture::new(MAMBA_FIXTURE, overrides);
    fixture.make_embedding_overflow(OVERFLOW_TOKEN_ID);
    let decoder = fixture.load_decoder(FAST);
    let prefix_ids = generate_token_ids(0, 100);
    let mut sequence = prefill_sequence(&decoder, &prefix_ids);
    sequence.add_snapshot(150);

    let failing_ids = [generate_token_ids(2, 1200), vec![OVERFLOW_TOKEN_ID]].concat();
    assert_error_contains(decoder.run_sequence(&mut sequence, &failing_ids, Phase::Prefill, 1), "not finite");
    assert_continues_like_prefill(&decoder, &mut sequence, &prefix_ids, MAMBA_FIXTURE);
    assert_eq!(sequence.find_restore_position(119), 0);
}

#[test]
fn memory_is_the_attention_pages_plus_one_state_for_each_resumable_position() {
    let decoder = Fixture::with_long_context(DELTA_FIXTURE).load_decoder(FAST);
    let state_bytes = decoder.spec().compute_recurrent_state_bytes(decoder.device());
    let count_states = |sequence: &Sequence<Cpu>| {
        let page_bytes = sequence.token_ids().len().div_ceil(PAGE_TOKENS) * compute_page_bytes(&decoder);
        (sequence.compute_kv_bytes() - page_bytes) as f32 / state_bytes as f32
    };
    let mut sequence = prefill_sequence(&decoder, &generate_token_ids(0, 1100));
    assert_eq!(count_states(&sequence), 1.0);

    (1..=6).for_each(|index| sequence.add_snapshot(1100 + 10 * index));
    decoder.run_sequence(&mut sequence, &generate_token_ids(1, 70), Phase::Prefill, 0).unwrap();
    assert_eq!(count_states(&sequence), 5.0);
    let restorable = (1100..=1170).filter(|&position| sequence.find_restore_position(position) == position);
    assert_eq!(Vec::from_iter(restorable), [1110, 1140, 1150, 1160, 1170]);

    // Only the last eight positions of a longer speculation are kept.
    sequence.begin_speculation(1171);
    decoder.run_sequence(&mut sequence, &generate_token_ids(2, 20), Phase::Decode, 0).unwrap();
    assert_eq!(count_states(&sequence), 12.0);
    sequence.restore(1185);
    assert_eq!(count_states(&sequence), 5.0);
}

#[test]
fn model_without_attention_has_constant_memory_and_resumes_from_snapshots() {
    let decoder = Fixture::with_long_context(ATTENTION_FREE_FIXTURE).load_decoder(FAST);
    let state_bytes = decoder.spec().compute_recurrent_state_bytes(decoder.device());
    let token_ids = generate_token_ids(0, 3000);
    let mut sequence = Sequence::default();
    sequence.add_snapshot(99);
    decoder.run_sequence(&mut sequence, &token_ids, Phase::Prefill, 1).unwrap();
    assert_eq!(compute_page_bytes(&decoder), 0);
    assert_eq!(sequence.compute_kv_bytes(), 2 * state_bytes);

    assert_eq!(sequence.restore(2999), 99);
    assert_continues_like_prefill(&decoder, &mut sequence, &token_ids[..99], "no attention");
}

#[test]
fn memory_budget_counts_the_states_of_each_sequence() {
    const BUDGET_BYTES: usize = 1_000_000;
    let options = DecoderOptions { memory_budget: Some(BUDGET_BYTES), ..DecoderOptions::default() };
    let decoder = Fixture::with_long_context(ATTENTION_FREE_FIXTURE).load_with_options(FAST, options).unwrap();
    let run_batch = |sequence_count: usize| {
        let mut sequences = vec![Sequence::default(); sequence_count];
        let create_entry =
            |sequence| BatchEntry { sequence, token_ids: &[9], phase: Phase::Decode, logit_row_count: 0 };
        decoder.step(&mut Vec::from_iter(sequences.iter_mut().map(create_entry)))
    };
    run_batch(2).unwrap();
    let state_bytes = decoder.spec().compute_recurrent_state_bytes(decoder.device());
    assert!(matches!(run_batch(BUDGET_BYTES / state_bytes), Err(Error::OutOfMemory(_))));
}
