//! A fork-join thread pool for parallel jobs that last microseconds.
//!
//! Workers spin between jobs and park after a timeout. The tasks of a job are partitioned evenly among the threads.
//! Each thread runs its own partition in order, which keeps its memory accesses sequential, and then steals tasks from
//! the back of the other partitions. A job never waits for a worker that has not joined it, so a parked or descheduled
//! worker adds no latency.
//!
//! The `pool-model` package compiles this file against `loom` by substituting the `super::sync` module.

#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use crossbeam_utils::CachePadded;

use super::disjoint::DisjointSlice;
use super::sync::thread::{self, JoinHandle};
use super::sync::{Arc, AtomicBool, AtomicU64, Mutex, SPIN_TIMEOUT, SPINS_PER_YIELD, UnsafeCell, spin_loop};

// `JobSlot::state` is `epoch * EPOCH_INCREMENT + OPEN_FLAG + active worker count`.
const OPEN_FLAG: u64 = 1 << 16;
const EPOCH_INCREMENT: u64 = OPEN_FLAG << 1;

// Increments of an element of `SharedState::claim_counts`.
const FRONT_CLAIM: u64 = 1;
const BACK_CLAIM: u64 = 1 << 32;

#[derive(Clone, Copy)]
struct Job<'a> {
    /// Called with the thread index and the task index.
    run_task: &'a (dyn Fn(usize, usize) + Sync),
    task_count: usize,
}

struct JobSlot {
    state: AtomicU64,
    job: UnsafeCell<Option<Job<'static>>>,
}

// SAFETY: `job` is written only while the slot is closed and has no active worker, and read only by active workers.
unsafe impl Sync for JobSlot {}

struct SharedState {
    slot: CachePadded<JobSlot>,
    /// Per partition: the tasks claimed from its front (low 32 bits) and stolen from its back (high 32 bits).
    claim_counts: Vec<CachePadded<AtomicU64>>,
    /// The first panic of the current job.
    panic_payload: CachePadded<Mutex<Option<Box<dyn Any + Send>>>>,
    is_shutting_down: AtomicBool,
}

pub struct ThreadPool {
    shared: Arc<SharedState>,
    workers: Vec<JoinHandle<()>>,
}

impl ThreadPool {
    /// Spawns `thread_count - 1` workers. The thread that submits a job takes part in it as thread 0.
    pub fn new(thread_count: usize) -> std::io::Result<Self> {
        assert!((1..OPEN_FLAG).contains(&(thread_count as u64)));
        let shared = Arc::new(SharedState {
            slot: CachePadded::new(JobSlot { state: AtomicU64::new(0), job: UnsafeCell::new(None) }),
            claim_counts: (0..thread_count).map(|_| CachePadded::default()).collect(),
            panic_payload: CachePadded::default(),
            is_shutting_down: AtomicBool::new(false),
        });

        let mut pool = Self { shared, workers: Vec::new() };
        for thread_index in 1..thread_count {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("lowbit-{thread_index}"));
            pool.workers.push(builder.spawn(move || shared.run_worker(thread_index))?);
        }
        Ok(pool)
    }

    pub fn thread_count(&self) -> usize {
        self.shared.claim_counts.len()
    }

    /// Calls `run_task` once for each index in `0..task_count`, with the executing thread's element of `scratch`.
    pub fn run_tasks<T: Send>(
        &mut self,
        scratch: &mut [T],
        task_count: usize,
        run_task: impl Fn(&mut T, usize) + Sync,
    ) {
        let scratch = DisjointSlice::new(scratch);
        let run_task = move |thread_index, task_index| {
            // SAFETY: each thread has a unique index and runs one task at a time.
            let scratch = unsafe { scratch.get_mut(thread_index, 1) };
            run_task(&mut scratch[0], task_index);
        };
        // Calling through `dyn Fn` even on one thread keeps the task body from being compiled twice.
        self.run_job(Job { run_task: &run_task, task_count });
    }

    /// [`ThreadPool::run_tasks`] with one task for each element of `items`.
    pub fn for_each<T: Send, I: Send>(
        &mut self,
        scratch: &mut [T],
        items: &mut [I],
        run_task: impl Fn(&mut T, &mut I) + Sync,
    ) {
        let task_count = items.len();
        let items = DisjointSlice::new(items);
        self.run_tasks(scratch, task_count, |scratch, task_index| {
            // SAFETY: each task index is claimed exactly once.
            let item = unsafe { items.get_mut(task_index, 1) };
            run_task(scratch, &mut item[0]);
        });
    }

    #[inline(never)]
    fn run_job(&mut self, job: Job) {
        if job.task_count <= 1 || self.workers.is_empty() {
            return (0..job.task_count).for_each(|task_index| (job.run_task)(0, task_index));
        }
        assert!(job.task_count <= i32::MAX as usize);
        let shared = &*self.shared;
        shared.claim_counts.iter().for_each(|claim_count| claim_count.store(0, Relaxed));

        // SAFETY: the slot is closed with no active worker, and `&mut self` excludes other submitters. `job` is not
        // used past its real lifetime, because this function neither returns nor unwinds until that holds again.
        shared.slot.job.with_mut(|slot| unsafe { *slot = Some(std::mem::transmute::<Job, Job<'static>>(job)) });
        shared.slot.state.fetch_add(EPOCH_INCREMENT + OPEN_FLAG, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());

        shared.claim_and_run_tasks(0, job);
        shared.slot.state.fetch_sub(OPEN_FLAG, Relaxed);
        while !spin_until(|| shared.slot.state.load(Acquire).is_multiple_of(OPEN_FLAG)) {}

        let panic_payload = shared.panic_payload.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = panic_payload {
            resume_unwind(payload);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.is_shutting_down.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            if worker.join().is_err() {
                tracing::error!("a thread pool worker panicked outside a task");
            }
        }
    }
}

impl SharedState {
    /// The main loop of a worker thread.
    fn run_worker(&self, thread_index: usize) {
        let mut last_epoch = 0;
        loop {
            let mut idle_since = None;
            while !spin_until(|| self.try_join_job(&mut last_epoch)) {
                if self.is_shutting_down.load(Relaxed) {
                    return;
                }
                if idle_since.get_or_insert_with(Instant::now).elapsed() >= SPIN_TIMEOUT {
                    thread::park();
                    idle_since = None;
                }
            }

            // SAFETY: this worker is counted as active, so the job is alive and nothing writes the slot.
            if let Some(job) = self.slot.job.with(|slot| unsafe { *slot }) {
                self.claim_and_run_tasks(thread_index, job);
            }
            self.slot.state.fetch_sub(1, Release);
        }
    }

    /// Registers the calling worker as active if the slot is open with an epoch other than `last_epoch`.
    fn try_join_job(&self, last_epoch: &mut u64) -> bool {
        let mut state = self.slot.state.load(Relaxed);
        while state & OPEN_FLAG != 0 && state / EPOCH_INCREMENT != *last_epoch {
            match self.slot.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed) {
                Ok(_) => {
                    *last_epoch = state / EPOCH_INCREMENT;
                    return true;
                }
                Err(current_state) => state = current_state,
            }
        }
        false
    }

    /// Runs tasks of `job` until all are claimed. A panic is stored in `panic_payload` instead of unwinding.
    fn claim_and_run_tasks(&self, thread_index: usize, job: Job) {
        let thread_count = self.claim_counts.len();
        let result = catch_unwind(AssertUnwindSafe(|| {
            for partition in (thread_index..thread_count).chain(0..thread_index) {
                let start = partition * job.task_count / thread_count;
                let end = (partition + 1) * job.task_count / thread_count;
                let is_own_partition = partition == thread_index;
                let increment = if is_own_partition { FRONT_CLAIM } else { BACK_CLAIM };
                loop {
                    let claims = self.claim_counts[partition].fetch_add(increment, Relaxed);
                    let front_count = (claims % BACK_CLAIM) as usize;
                    let back_count = (claims / BACK_CLAIM) as usize;
                    if start + front_count + back_count >= end {
                        break;
                    }
                    let task_index = if is_own_partition { start + front_count } else { end - 1 - back_count };
                    (job.run_task)(thread_index, task_index);
                }
            }
        }));
        if let Err(payload) = result {
            self.panic_payload.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
        }
    }
}

/// Polls `condition` up to [`SPINS_PER_YIELD`] times. If it stays false, yields the thread and returns `false`.
fn spin_until(mut condition: impl FnMut() -> bool) -> bool {
    for _ in 0..SPINS_PER_YIELD {
        if condition() {
            return true;
        }
        spin_loop();
    }
    thread::yield_now();
    false
}
