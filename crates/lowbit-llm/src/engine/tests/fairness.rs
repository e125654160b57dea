//! No submission can delay another by more than a few steps, or hold unbounded memory.

use std::sync::atomic::Ordering::Relaxed;

use lowbit_compute::PAGE_TOKENS;

use super::*;

fn count_new_tokens(receivers: &[EventReceiver]) -> usize {
    receivers.iter().map(|receiver| read_output(receiver).token_ids.len()).sum()
}

fn read_token_ids(receivers: &[EventReceiver]) -> Vec<Vec<u32>> {
    receivers.iter().map(|receiver| read_output(receiver).token_ids).collect()
}

#[test]
fn request_after_128_choices_runs_in_the_next_step() {
    let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
    let _choices = engine.submit(&make_prompt_ids(3, 10), 400, with_sample_count(128));
    engine.run_steps(3);
    assert_eq!(engine.engine.stats().running_count.load(Relaxed), 16);

    let receiver = engine.submit(&make_prompt_ids(4, 10), 1, with_sample_count(1)).remove(0);
    assert_eq!(engine.run_until_finished(&receiver), 1);
}

#[test]
fn submissions_get_equal_shares_of_the_batch_unless_they_need_less() {
    let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
    let submissions = [(3, 100), (4, 50), (5, 2)].map(|(first_id, sample_count)| {
        let receivers = engine.submit(&make_prompt_ids(first_id, 4), 400, with_sample_count(sample_count));
        engine.run_steps(2);
        receivers
    });
    submissions.iter().flatten().for_each(|receiver| drop(read_output(receiver)));

    let preemption_count = engine.engine.stats().preemption_count.load(Relaxed);
    engine.run_steps(10);
    assert_eq!(submissions.map(|receivers| count_new_tokens(&receivers)), [70, 70, 20]);
    assert_eq!(engine.engine.stats().preemption_count.load(Relaxed), preemption_count);
}

#[test]
fn preempted_choices_resume_without_recomputation_and_with_the_same_tokens() {
    const MAX_TOKENS: usize = 40;
    let generate_choices = |has_competitor: bool| {
        let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
        let choices = engine.submit(&make_prompt_ids(3, 10), MAX_TOKENS, with_sample_count(16));
        engine.run_steps(30);
        let _competitor = has_competitor.then(|| engine.submit(&make_prompt_ids(4, 8), 1, with_sample_count(8)));
        let step_count = engine.run_until_idle();
        assert_eq!(engine.engine.stats().preemption_count.load(Relaxed), if has_competitor { 8 } else { 0 });
        assert_eq!(step_count, MAX_TOKENS - 30 + usize::from(has_competitor));
        read_token_ids(&choices)
    };
    assert_eq!(generate_choices(true), generate_choices(false));
}

#[test]
fn submissions_take_turns_in_a_batch_of_one() {
    const MAX_TOKENS: usize = 5;
    let options = EngineOptions { max_running_requests: 1, ..EngineOptions::default() };
    let mut engine = SteppedEngine::with_options(FULL_ATTENTION_FIXTURE, |_| options);
    let _choices = engine.submit(&make_prompt_ids(3, 10), MAX_TOKENS, with_sample_count(128));
    let receiver = engine.submit(&make_prompt_ids(4, 10), 1, with_sample_count(1)).remove(0);
    assert_eq!(engine.run_until_finished(&receiver), MAX_TOKENS + 1);
}

#[test]
fn choices_that_fill_the_kv_cache_yield_memory_to_another_request() {
    const PAGE_COUNT: usize = 6;
    let mut engine = SteppedEngine::with_options(FULL_ATTENTION_FIXTURE, |decoder| {
        let page_bytes = PAGE_TOKENS * decoder.spec().compute_kv_bytes_per_token(decoder.device());
        EngineOptions { cache_bytes: Some(PAGE_COUNT * page_bytes), ..EngineOptions::default() }
    });
    let _choices = engine.submit(&make_prompt_ids(3, 10), 40, with_sample_count(128));
    engine.run_steps(3);
    assert_eq!(engine.engine.stats().running_count.load(Relaxed), PAGE_COUNT);

    let receiver = engine.submit(&make_prompt_ids(4, 10), 1, with_sample_count(1)).remove(0);
    assert_eq!(engine.run_until_finished(&receiver), 1);
}

#[test]
fn many_choices_do_not_evict_another_submission_from_the_prefix_cache() {
    let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
    let prompt_ids = make_prompt_ids(4, 100);
    assert_eq!(engine.count_cached_tokens(&prompt_ids, with_sample_count(1)), 0);

    let _choices = engine.submit(&make_prompt_ids(3, 10), 4, with_sample_count(128));
    engine.run_until_idle();
    assert_eq!(engine.count_cached_tokens(&prompt_ids, with_sample_count(1)), 99);
}

#[test]
fn stream_gets_a_token_in_each_step_of_a_long_prefill_whose_chunks_shrink() {
    let mut engine = SteppedEngine::new(SLIDING_WINDOW_FIXTURE);
    let stream = engine.submit(&make_prompt_ids(3, 10), 400, with_sample_count(1));
    engine.run_steps(1);

    // With a hidden size of 32, the next seven spans of 128 positions take 2, 4, 6, 8, 8, 8 and 8 steps, less where a
    // chunk crosses into the next span.
    let long_receiver = engine.submit(&make_prompt_ids(4, 7 * 128), 1, with_sample_count(1)).remove(0);
    let step_count = engine.run_until_finished(&long_receiver);
    assert!((42..=44).contains(&step_count), "{step_count} steps");
    assert_eq!(count_new_tokens(&stream), 1 + step_count);
}

#[test]
fn prompt_is_scored_in_chunks_of_at_most_64_rows_of_logits() {
    let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
    let options = SubmissionOptions { prompt_logprobs: Some(1), ..SubmissionOptions::default() };
    let receiver = engine.submit(&make_prompt_ids(3, 200), 0, options).remove(0);

    let row_counts = [(); 4].map(|()| {
        engine.run_steps(1);
        read_output(&receiver).prompt_logprob_count
    });
    assert_eq!(row_counts, [64, 64, 64, 7]);
    assert_eq!(engine.run_until_idle(), 0);
}

#[test]
fn unread_submission_leaves_the_batch_and_later_resumes_with_the_same_tokens() {
    const MAX_UNREAD_EVENTS: usize = 8;
    const SAMPLE_COUNT: usize = 20;
    const MAX_TOKENS: usize = 30;
    let prompt_ids = make_prompt_ids(3, 10);
    let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
    let options = SubmissionOptions { max_unread_events: Some(MAX_UNREAD_EVENTS), ..with_sample_count(SAMPLE_COUNT) };
    let choices = engine.submit(&prompt_ids, MAX_TOKENS, options);

    assert_eq!(engine.run_until_idle(), MAX_UNREAD_EVENTS);
    assert_eq!(choices.iter().map(EventReceiver::len).sum::<usize>(), 16 * MAX_UNREAD_EVENTS);
    let other_choices = engine.submit(&make_prompt_ids(4, 4), 2, with_sample_count(16));
    assert_eq!(engine.run_until_idle(), 2);
    assert_eq!(count_new_tokens(&other_choices), 16 * 2);

    let mut actual = read_token_ids(&choices);
    while engine.run_until_idle() > 0 {
        actual.iter_mut().zip(read_token_ids(&choices)).for_each(|(token_ids, new_ids)| token_ids.extend(new_ids));
    }
    let unpaused_choices = engine.submit(&prompt_ids, MAX_TOKENS, with_sample_count(SAMPLE_COUNT));
    engine.run_until_idle();
    assert_eq!(actual, read_token_ids(&unpaused_choices));
}
