//! Routed experts are loaded on first use, and evicted to stay within a memory budget.

use std::sync::mpsc;
use std::time::Duration;

use lowbit::{CpuOptions, Error, ExpertCacheStats, LoadOptions, Model, Phase, Result, Sequence, TensorKind};
use rayon::prelude::*;
use serde_json::json;

use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::support::{
    FAST, HYBRID_FIXTURE, PHASES, assert_error_contains, assert_same_bits, generate_token_ids, load_model,
    make_load_options,
};

const MIXED_FIXTURE: &str = "qwen3-moe-modelopt-mixed";
/// The size of an NVFP4 expert in either fixture.
const EXPERT_BYTES: usize = 3 * (64 * 128 * 9 / 16 + 4);
/// The resolution of [`find_min_budget`].
const BUDGET_STEP_BYTES: usize = 8192;

fn load_with_budget(path: &str, budget_bytes: usize, thread_count: usize) -> Result<Model> {
    let cpu = CpuOptions { threads: Some(thread_count), ..FAST };
    Model::load(path, &LoadOptions { memory_budget: Some(budget_bytes), ..make_load_options(None, cpu) })
}

/// Returns the smallest budget under which the model at `path` can prefill `token_count` tokens.
fn find_min_budget(path: &str, token_count: usize) -> usize {
    let token_ids = generate_token_ids(0, token_count);
    let is_sufficient = |&budget_bytes: &usize| {
        let model = load_with_budget(path, budget_bytes, 1);
        model.and_then(|model| compute_last_logits(&model, &token_ids, Phase::Prefill)).is_ok()
    };
    (0..1 << 22).step_by(BUDGET_STEP_BYTES).find(is_sufficient).unwrap()
}

fn compute_last_logits(model: &Model, token_ids: &[u32], phase: Phase) -> Result<Vec<f32>> {
    let mut sequence = Sequence::default();
    model.decoder().run_sequence(&mut sequence, token_ids, phase, 1)?;
    Ok(sequence.logits().to_vec())
}

/// Prefills all but 8 of `token_count` tokens and decodes the rest. Returns the logits of each step, and asserts after
/// each that resident experts take at most `max_resident_bytes`.
fn run_prefill_and_decode(model: &Model, token_count: usize, max_resident_bytes: usize) -> Vec<f32> {
    let token_ids = generate_token_ids(1, token_count);
    let (prompt_ids, output_ids) = token_ids.split_at(token_count - 8);
    let decode_steps = output_ids.chunks(1).map(|step_ids| (step_ids, Phase::Decode));

    let mut sequence = Sequence::default();
    let mut logits = Vec::new();
    for (step_ids, phase) in [(prompt_ids, Phase::Prefill)].into_iter().chain(decode_steps) {
        model.decoder().run_sequence(&mut sequence, step_ids, phase, 1).unwrap();
        logits.extend(sequence.logits());
        let stats = model.decoder().get_expert_cache_stats();
        assert!(stats.resident_bytes <= max_resident_bytes, "{stats:?}");
    }
    logits
}

#[test]
fn expert_is_loaded_when_first_selected() {
    let model = load_model(&get_fixture_path(MIXED_FIXTURE), FAST);
    assert_eq!(model.decoder().get_expert_cache_stats(), ExpertCacheStats::default());

    // A token selects two experts in each of two layers.
    let byte_count = 4 * EXPERT_BYTES;
    for run_count in 1..3 {
        compute_last_logits(&model, &[9], Phase::Decode).unwrap();
        let expected = ExpertCacheStats {
            resident_bytes: byte_count,
            loaded_bytes: byte_count,
            used_bytes: run_count * byte_count,
        };
        assert_eq!(model.decoder().get_expert_cache_stats(), expected);
    }
}

#[test]
fn budget_bounds_resident_experts_without_changing_logits() {
    for (name, token_count) in [(MIXED_FIXTURE, 60), (HYBRID_FIXTURE, 60), (HYBRID_FIXTURE, 270)] {
        let directory = TestDirectory::from_fixture(name).with_config(json!({ "index_topk": token_count - 10 }));
        let min_budget = find_min_budget(directory.path(), token_count);
        let expected = run_prefill_and_decode(&load_model(directory.path(), FAST), token_count, usize::MAX);

        // The first budget holds one expert, and the second holds several.
        for (extra_bytes, thread_count) in [(0, 1), (4 * EXPERT_BYTES, 2)] {
            let model = load_with_budget(directory.path(), min_budget + extra_bytes, thread_count).unwrap();
            let actual = run_prefill_and_decode(&model, token_count, EXPERT_BYTES + BUDGET_STEP_BYTES + extra_bytes);
            assert_same_bits(&actual, &expected, format!("{name}, {token_count} tokens, {extra_bytes} extra bytes"));

            let total_expert_bytes = model.decoder().summary().sum_by_kind(TensorKind::Expert).byte_count;
            assert!(model.decoder().get_expert_cache_stats().loaded_bytes > total_expert_bytes);
        }
    }
}

#[test]
fn larger_budget_accepts_whatever_a_smaller_one_does() {
    // The KV cache is as large as the experts, and the range includes budgets that fit all experts without the cache.
    const TOKEN_COUNT: usize = 270;
    let path = get_fixture_path(HYBRID_FIXTURE);
    let min_budget = find_min_budget(&path, TOKEN_COUNT);
    for budget_bytes in (min_budget..min_budget + 600_000).step_by(100_000) {
        let model = load_with_budget(&path, budget_bytes, 1).unwrap();
        compute_last_logits(&model, &generate_token_ids(0, TOKEN_COUNT), Phase::Prefill).unwrap();
    }
}

#[test]
fn insufficient_budget_reports_the_required_memory() {
    for name in [MIXED_FIXTURE, "llama-bf16"] {
        let result = load_with_budget(&get_fixture_path(name), 100_000, 1);
        assert!(matches!(result, Err(Error::OutOfMemory(_))));
        assert_error_contains(result, "the memory budget is 0.1 MB, but the model needs at least");
    }

    let path = get_fixture_path(MIXED_FIXTURE);
    let token_ids = generate_token_ids(0, 64);
    let model = load_with_budget(&path, find_min_budget(&path, token_ids.len()), 1).unwrap();
    let mut sequence = Sequence::default();
    model.decoder().run_sequence(&mut sequence, &token_ids, Phase::Prefill, 1).unwrap();
    let result = model.decoder().run_sequence(&mut sequence, &[1], Phase::Decode, 1);
    assert_error_contains(result, "MB of KV cache and logits");
    assert_eq!(sequence.token_ids(), token_ids);
}

#[test]
fn corrupt_expert_fails_the_step_and_leaves_the_sequence_unchanged() {
    const FP8_NAN: u8 = 0x7F;
    let scale_name = "model.layers.1.mlp.experts.5.down_proj.weight_scale";
    let directory = TestDirectory::from_fixture(MIXED_FIXTURE)
        .edit_tensors(|tensors| tensors.get_mut(scale_name).unwrap().bytes[300] = FP8_NAN);
    let intact_model = load_model(&get_fixture_path(MIXED_FIXTURE), FAST);
    let corrupt_model = load_model(directory.path(), FAST);

    let mut actual = Sequence::default();
    let mut expected = Sequence::default();
    let mut error_count = 0;
    for (token_ids, phase) in generate_token_ids(0, 90).chunks(3).zip(PHASES.into_iter().cycle()) {
        let result = corrupt_model.decoder().run_sequence(&mut actual, token_ids, phase, 3);
        if result.is_ok() {
            intact_model.decoder().run_sequence(&mut expected, token_ids, phase, 3).unwrap();
            assert_same_bits(actual.logits(), expected.logits(), format!("after {error_count} errors"));
        } else {
            assert_error_contains(result, &format!("tensor {scale_name} contains a block scale that is NaN"));
            error_count += 1;
        }
        assert_eq!(actual.token_ids(), expected.token_ids());
    }
    assert!((3..28).contains(&error_count), "{error_count}");
}

#[test]
fn loading_experts_from_rayon_tasks_does_not_deadlock() {
    const TASK_COUNT: u32 = 4;
    let model = load_model(&get_fixture_path(HYBRID_FIXTURE), FAST);
    let (sender, receiver) = mpsc::channel();
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().spawn(move || {
        let run_task = |seed| compute_last_logits(&model, &generate_token_ids(seed, 4), Phase::Prefill);
        sender.send((0..TASK_COUNT).into_par_iter().map(run_task).collect::<Result<Vec<_>>>()).unwrap();
    });
    let results = receiver.recv_timeout(Duration::from_secs(30)).expect("the tasks deadlocked").unwrap();
    assert_eq!(results.len(), TASK_COUNT as usize);
}
