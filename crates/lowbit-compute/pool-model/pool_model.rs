//! A `loom` model check of the CPU thread pool, for data races, lost wakeups and tasks that are skipped or repeated.
//!
//! The pool's source file is compiled here against `loom`'s primitives, so the library needs no `cfg(loom)`. Run:
//!
//! ```sh
//! cargo test --locked --manifest-path crates/lowbit-compute/pool-model/Cargo.toml --target-dir target/pool-model
//! ```

#[path = "../src/cpu/disjoint.rs"]
#[expect(dead_code)]
mod disjoint;
#[path = "../src/cpu/pool.rs"]
mod pool;

/// Replaces `src/cpu/sync.rs`.
mod sync {
    use std::time::Duration;

    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicU64};
    pub use loom::sync::{Arc, Mutex};
    pub use loom::thread;

    /// Workers park after one failed poll. This exercises every wakeup and keeps the model independent of the clock.
    pub const SPIN_TIMEOUT: Duration = Duration::ZERO;
    pub const SPINS_PER_YIELD: u32 = 1;

    /// Does nothing, because the pool yields after every poll in this model.
    pub fn spin_loop() {}
}

use loom::cell::UnsafeCell;
use pool::ThreadPool;

/// A non-atomic counter. `loom` fails the test if two accesses are not ordered by a happens-before relation.
#[derive(Default)]
struct RaceCheckedCounter(UnsafeCell<usize>);

#[allow(unsafe_code)]
impl RaceCheckedCounter {
    fn increment(&mut self) {
        // SAFETY: `self` is borrowed mutably.
        self.0.with_mut(|count| unsafe { *count += 1 });
    }

    fn get(&self) -> usize {
        // SAFETY: writes require a mutable borrow.
        self.0.with(|count| unsafe { *count })
    }
}

fn create_counters(len: usize) -> Vec<RaceCheckedCounter> {
    (0..len).map(|_| RaceCheckedCounter::default()).collect()
}

/// Runs `job_count` jobs of `task_count` tasks, then drops the pool, in every interleaving with at most
/// `max_preemptions` preemptions.
fn check_model(thread_count: usize, job_count: usize, task_count: usize, max_preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(max_preemptions);
    model.check(move || {
        let mut pool = ThreadPool::new(thread_count).unwrap();
        let mut calls_per_thread = create_counters(pool.thread_count());
        let mut calls_per_task = create_counters(task_count);
        for completed_job_count in 1..=job_count {
            pool.for_each(&mut calls_per_thread, &mut calls_per_task, |thread_calls, task_calls| {
                thread_calls.increment();
                task_calls.increment();
            });
            assert!(calls_per_task.iter().all(|calls| calls.get() == completed_job_count));
            let call_count: usize = calls_per_thread.iter().map(RaceCheckedCounter::get).sum();
            assert_eq!(call_count, completed_job_count * task_count);
        }
    });
}

#[test]
fn consecutive_jobs_on_two_threads_are_race_free() {
    check_model(2, 2, 3, 3);
}

#[test]
fn work_stealing_on_three_threads_is_race_free() {
    check_model(3, 1, 3, 2);
}
