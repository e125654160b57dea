//! Tests of [`Device::apply_attention`].

use super::gqa_case::AttentionInputs;
pub use super::gqa_case::Case;
use super::gqa_reference::Reference;
use super::*;

/// Returns each of `cases`, once with the default cache, and once with the int8 cache if the backend has one.
fn add_int8_cases(cases: impl IntoIterator<Item = Case>) -> impl Iterator<Item = Case> {
    cases.into_iter().flat_map(|case| [Some(case), SUPPORTS_INT8_KV_CACHE.then(|| case.with_int8_cache())]).flatten()
}

fn list_basic_cases() -> impl Iterator<Item = Case> {
    add_int8_cases([
        Case::new(1, 1, 1, 2),
        Case { has_qk_norm: true, ..Case::new(70, 6, 2, 64) },
        Case::new(530, 2, 1, 12),
        Case { sliding_window: Some(33), has_qk_norm: true, ..Case::new(300, 2, 2, 80) },
        Case { sliding_window: Some(300), ..Case::new(600, 3, 1, 32) },
        Case::new(40, 2, 1, 56),
        Case { sliding_window: Some(1), ..Case::new(20, 14, 2, 128) },
        Case { rotary_dim: 0, has_qk_norm: true, ..Case::new(70, 6, 2, 64) },
    ])
}

fn list_option_cases() -> impl Iterator<Item = Case> {
    let base = Case::new(45, 4, 2, 24);
    let normalized = Case { has_qk_norm: true, ..base };
    let all_heads = Case { qk_norm_scope: QkNormScope::AllHeads, ..normalized };
    add_int8_cases([
        Case { rotary_dim: 6, ..base },
        Case { rotary_dim: 10, rope_style: RopeStyle::Interleaved, ..normalized },
        Case { query_scaling: Some(QueryScaling { beta: 0.3, interval: 11 }), rotary_dim: 12, ..base },
        Case { has_sinks: true, sliding_window: Some(5), ..base },
        Case { has_sinks: true, output_gate: Some(OutputGate::PerHead), ..Case::new(260, 2, 1, 32) },
        Case { output_gate: Some(OutputGate::PerChannel), ..base },
        Case { output_gate: Some(OutputGate::Interleaved), ..all_heads },
        Case { kv_source: KvSource::KeysAsValues, has_value_norm: true, ..normalized },
        Case { kv_source: KvSource::Shared, sliding_window: Some(20), ..normalized },
        all_heads,
    ])
}

fn list_wide_head_cases() -> impl Iterator<Item = Case> {
    add_int8_cases([
        Case::new(67, 1, 1, 152),
        Case { rotary_dim: 64, output_gate: Some(OutputGate::Interleaved), ..Case::new(67, 2, 2, 256) },
        Case { has_qk_norm: true, has_value_norm: true, ..Case::new(67, 2, 1, 512) },
    ])
}

fn list_block_sparse_cases() -> impl Iterator<Item = Case> {
    let gated = Case { output_gate: Some(OutputGate::Interleaved), rotary_dim: 8, ..Case::new(90, 4, 2, 24) };
    add_int8_cases([
        gated.with_indexer(4, 5),
        Case { rotary_dim: 0, ..Case::new(70, 2, 1, 144) }.with_indexer(2, 20),
        // The selection is longer than a KV split of the CPU.
        Case::new(310, 1, 1, 16).with_indexer(8, 33),
    ])
}

fn assert_case_matches_reference(case: Case, inputs: &AttentionInputs) {
    let reference = Reference::new(case, inputs);
    let expected_rows = Vec::from_iter((0..case.token_count).map(|token| reference.compute_output(token)));
    assert!(expected_rows.iter().flatten().count() * 10 >= case.token_count * 9, "{case:?} has too many near ties");

    for device in create_all_devices(2) {
        let tolerance = match (device.is_precise(), case.cache.allows_int8) {
            (true, _) => 1e-5,
            (false, false) => 4e-3,
            // Half an int8 step of a value is 8e-3, and the keys' quantization errors add to that.
            (false, true) => 3e-2,
        };
        for is_prefill in [true, false] {
            let output = case.run_attention(&device, inputs, case.token_count, is_prefill);
            assert_eq!(output.len(), case.token_count * case.get_output_size());
            for (token, (actual, expected)) in output.chunks(case.get_output_size()).zip(&expected_rows).enumerate() {
                if let Some(expected) = expected {
                    assert_near(actual, expected, tolerance, (device.isa(), &case, is_prefill, token));
                }
            }
        }
    }
}

fn assert_cases_match_reference(cases: impl Iterator<Item = Case>) {
    cases.for_each(|case| assert_case_matches_reference(case, &case.generate_inputs(&mut create_seeded_rng())));
}

fn assert_cases_are_invariant(cases: impl Iterator<Item = Case>) {
    for case in cases {
        let inputs = case.generate_inputs(&mut create_seeded_rng());
        for (single_threaded, multithreaded) in create_devices(false, 1).zip(create_devices(false, 3)) {
            for (chunk_size, is_prefill) in [(1, false), (37, false), (37, true)] {
                let expected = case.run_attention(&single_threaded, &inputs, case.token_count, is_prefill);
                let actual = case.run_attention(&multithreaded, &inputs, chunk_size, is_prefill);
                let isa = multithreaded.isa();
                assert!(
                    to_bit_patterns(&actual) == to_bit_patterns(&expected),
                    "{isa} {case:?}, chunk size {chunk_size}"
                );
            }
        }
    }
}

#[test]
fn attention_matches_reference() {
    assert_cases_match_reference(list_basic_cases());
}

#[test]
fn attention_is_invariant_to_chunking_and_thread_count() {
    assert_cases_are_invariant(list_basic_cases());
}

#[test]
fn attention_options_match_reference() {
    assert_cases_match_reference(list_option_cases());
}

#[test]
fn attention_options_are_invariant_to_chunking_and_thread_count() {
    assert_cases_are_invariant(list_option_cases());
}

#[test]
fn wide_attention_heads_match_reference() {
    assert_cases_match_reference(list_wide_head_cases());
}

#[test]
fn wide_attention_heads_are_invariant_to_chunking_and_thread_count() {
    assert_cases_are_invariant(list_wide_head_cases());
}

#[test]
fn block_sparse_attention_matches_reference() {
    assert_cases_match_reference(list_block_sparse_cases());
}

#[test]
fn block_sparse_attention_is_invariant_to_chunking_and_thread_count() {
    assert_cases_are_invariant(list_block_sparse_cases());
}

#[test]
fn block_sparse_attention_resolves_ties_to_earlier_blocks() {
    let case = Case::new(80, 2, 1, 16).with_indexer(4, 3);
    let mut inputs = case.generate_inputs(&mut create_seeded_rng());
    inputs.indexer_query_norm_weight.fill(0.0);
    assert_case_matches_reference(case, &inputs);
}

#[test]
fn attention_of_trailing_tokens_equals_that_of_all_tokens() {
    const OUTPUT_COUNT: usize = 3;
    let cases = list_option_cases().chain(list_block_sparse_cases()).filter(|case| !case.cache.allows_int8);
    for case in cases {
        let inputs = case.generate_inputs(&mut create_seeded_rng());
        let trailing_case = Case { max_output_count: OUTPUT_COUNT, ..case };
        for device in create_devices(false, 2) {
            let all_rows = case.run_attention(&device, &inputs, case.token_count, false);
            let expected = &all_rows[all_rows.len() - OUTPUT_COUNT * case.get_output_size()..];
            let actual = trailing_case.run_attention(&device, &inputs, case.token_count, false);
            assert!(to_bit_patterns(&actual) == to_bit_patterns(expected), "{} {case:?}", device.isa());
        }
    }
}
