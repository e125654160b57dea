//! What a request observes does not depend on the prompts of other cache scopes.

use super::*;
use crate::CacheScope;

fn with_scope(label: &str) -> SubmissionOptions {
    SubmissionOptions { cache_scope: CacheScope::new(label), ..SubmissionOptions::default() }
}

#[test]
fn finished_and_running_requests_are_reused_only_in_their_scope() {
    let prompt_ids = make_prompt_ids(3, 200);
    for max_tokens in [1, 100] {
        let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
        let _receivers = engine.submit(&prompt_ids, max_tokens, with_scope("a"));
        engine.run_steps(1);

        assert_eq!(engine.count_cached_tokens(&prompt_ids, with_scope("b")), 0);
        assert_eq!(engine.count_cached_tokens(&prompt_ids, SubmissionOptions::default()), 0);
        assert_eq!(engine.count_cached_tokens(&prompt_ids, with_scope("a")), 199);
    }
}

#[test]
fn request_does_not_wait_for_the_prefill_of_another_scope() {
    let count_steps = |first_id: u32| {
        let mut engine = SteppedEngine::new(SLIDING_WINDOW_FIXTURE);
        let _receivers = engine.submit(&make_prompt_ids(3, 1000), 1, with_scope("a"));
        let receiver = engine.submit(&make_prompt_ids(first_id, 100), 1, with_scope("b")).remove(0);
        engine.run_until_finished(&receiver)
    };
    assert_eq!([3, 4].map(count_steps), [1, 1]);
}

#[test]
fn entry_is_not_replaced_by_a_longer_one_of_another_scope() {
    let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
    let prompt_ids = make_prompt_ids(3, 200);
    assert_eq!(engine.count_cached_tokens(&prompt_ids[..50], with_scope("a")), 0);
    assert_eq!(engine.count_cached_tokens(&prompt_ids, with_scope("b")), 0);
    assert_eq!(engine.count_cached_tokens(&prompt_ids, with_scope("a")), 50);
}

/// A snapshot where a prompt diverges from a cached one would make the position of the divergence observable.
#[test]
fn snapshot_positions_do_not_depend_on_another_scope() {
    const COMMON_LENGTH: usize = 400;
    let common_ids = make_prompt_ids(3, COMMON_LENGTH);
    let extend_prompt = |first_id: u32| [&common_ids[..], &make_prompt_ids(first_id, 500)].concat();
    let count_cached_tokens = |first_scope: &str| {
        let mut engine = SteppedEngine::new(SLIDING_WINDOW_FIXTURE);
        engine.count_cached_tokens(&extend_prompt(4), with_scope(first_scope));
        engine.count_cached_tokens(&extend_prompt(5), with_scope("b"));
        engine.count_cached_tokens(&extend_prompt(6), with_scope("b"))
    };
    assert_eq!(["a", "b"].map(count_cached_tokens), [0, COMMON_LENGTH]);
}
