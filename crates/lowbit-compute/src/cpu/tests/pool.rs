//! Tests of the thread pool on real threads. The `pool-model` package checks its memory ordering.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::cpu::pool::ThreadPool;
use crate::cpu::sync::SPIN_TIMEOUT;

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn each_task_runs_exactly_once() {
    for thread_count in [1, 2, 3, 9] {
        let mut pool = ThreadPool::new(thread_count).unwrap();
        for task_count in (0..40).cycle().take(2000) {
            let mut calls_per_thread = vec![0; thread_count];
            let mut calls_per_task = vec![0; task_count];
            pool.for_each(&mut calls_per_thread, &mut calls_per_task, |thread_calls, task_calls| {
                *thread_calls += 1;
                *task_calls += 1;
            });
            assert_eq!(calls_per_thread.iter().sum::<usize>(), task_count);
            assert_eq!(calls_per_task, vec![1; task_count]);
        }
    }
}

#[test]
fn new_job_unparks_workers() {
    const THREAD_COUNT: usize = 3;
    let mut pool = ThreadPool::new(THREAD_COUNT).unwrap();
    std::thread::sleep(10 * SPIN_TIMEOUT);

    // A barrier with a timeout: no task returns until every thread is running one.
    let arrival_count = Mutex::new(0);
    let arrival = Condvar::new();
    let mut calls_per_thread = [0; THREAD_COUNT];
    pool.run_tasks(&mut calls_per_thread, THREAD_COUNT, |thread_calls, _| {
        let mut count = arrival_count.lock().unwrap();
        *count += 1;
        arrival.notify_all();
        let (_count, wait) = arrival.wait_timeout_while(count, TEST_TIMEOUT, |count| *count < THREAD_COUNT).unwrap();
        assert!(!wait.timed_out(), "a parked worker did not join the job");
        *thread_calls += 1;
    });
    assert_eq!(calls_per_thread, [1; THREAD_COUNT]);
}

#[test]
fn task_panic_propagates_and_pool_stays_usable() {
    let mut pool = ThreadPool::new(2).unwrap();
    let run_panicking_job = || pool.run_tasks(&mut [(); 2], 8, |(), task_index| assert_ne!(task_index, 6));
    assert!(catch_unwind(AssertUnwindSafe(run_panicking_job)).is_err());

    let mut calls_per_thread = [0; 2];
    pool.run_tasks(&mut calls_per_thread, 8, |thread_calls, _| *thread_calls += 1);
    assert_eq!(calls_per_thread.iter().sum::<usize>(), 8);
}
