//! The scheduler thread: admits and preempts requests, runs steps, and sends events.
//!
//! The batch is divided among submissions by max-min fairness: a queued request of one submission replaces a running
//! request of another that has at least two more in the batch.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lowbit_compute::{Device, PAGE_TOKENS};

use super::events::Event;
use super::health::DeviceMonitor;
use super::prefix_cache::{ActiveRequest, PrefixCache};
use super::queue::WaitingQueue;
use super::request::Request;
use super::stats::EngineStats;
use crate::generation::{RequestKvCache, ScheduledRequest, SpeculativeDecoder};

/// While any request is decoding, the prefill budget of a step is the device's maximum batch divided by this. That
/// bounds the latency between tokens.
const CHUNKED_PREFILL_DIVISOR: usize = 8;
/// How often the scheduler checks for progress while every request is waiting for its caller to read events.
const PAUSED_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub enum Command {
    /// Queues the requests of one submission.
    Submit(Vec<Request>),
    ProbeDevice,
}

struct RunningRequest<D: Device> {
    request: Request,
    cache: RequestKvCache<D>,
}

pub struct Scheduler<D: Device> {
    command_receiver: flume::Receiver<Command>,
    decoder: Arc<SpeculativeDecoder<D>>,
    prefix_cache: PrefixCache<D>,
    device_monitor: DeviceMonitor<D>,
    max_running_requests: usize,
    stats: Arc<EngineStats>,
    /// The requests in the batch, in order of admission.
    running: Vec<RunningRequest<D>>,
    waiting: WaitingQueue,
}

impl<D: Device> Scheduler<D> {
    pub fn new(
        command_receiver: flume::Receiver<Command>,
        decoder: Arc<SpeculativeDecoder<D>>,
        prefix_cache: PrefixCache<D>,
        device_monitor: DeviceMonitor<D>,
        max_running_requests: usize,
        stats: Arc<EngineStats>,
    ) -> Self {
        Self {
            command_receiver,
            decoder,
            prefix_cache,
            device_monitor,
            max_running_requests,
            stats,
            running: Vec::new(),
            waiting: WaitingQueue::default(),
        }
    }

    /// Runs until `command_receiver` is disconnected and all requests have finished.
    pub fn run(mut self) {
        loop {
            if self.running.is_empty() && self.waiting.is_empty() {
                match self.command_receiver.recv() {
                    Ok(command) => self.handle_command(command),
                    Err(flume::RecvError::Disconnected) => return,
                }
            }
            if !self.try_step() && !self.waiting.is_empty() {
                std::thread::sleep(PAUSED_POLL_INTERVAL);
            }
        }
    }

    /// Handles new commands, forms the batch and runs one step. Returns `false` if no request could run.
    pub fn try_step(&mut self) -> bool {
        while let Ok(command) = self.command_receiver.try_recv() {
            self.handle_command(command);
        }
        self.remove_cancelled_waiting_requests();
        self.preempt_requests();
        self.admit_requests();
        if self.running.is_empty() {
            return false;
        }

        self.run_step();
        self.remove_finished_requests();
        true
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Submit(requests) => self.waiting.push_submission(requests),
            Command::ProbeDevice if self.running.is_empty() => {
                self.device_monitor.probe_device(self.decoder.target.device());
            }
            // The next step reports any failure.
            Command::ProbeDevice => {}
        }
    }

    fn remove_cancelled_waiting_requests(&mut self) {
        let cancelled_count = self.waiting.remove_cancelled_requests();
        self.stats.waiting_count.fetch_sub(cancelled_count, Relaxed);
        self.stats.cancelled_count.fetch_add(cancelled_count, Relaxed);
    }

    /// Preempts the requests whose caller is behind in reading events, and then others until the rest fit in the
    /// KV cache budget.
    fn preempt_requests(&mut self) {
        while let Some(index) = self.running.iter().position(|running| running.request.should_pause()) {
            self.preempt_request(index);
        }
        while !self.prefix_cache.evict_to_fit(&list_active_requests(&self.running))
            && let Some(index) = self.select_preemption_victim(1)
        {
            self.preempt_request(index);
        }
    }

    /// Returns the index of the newest request of the submission with the most running requests, if that submission
    /// has at least `min_running_count`.
    fn select_preemption_victim(&self, min_running_count: usize) -> Option<usize> {
        let count_siblings = |index: usize| count_running(&self.running, self.running[index].request.submission.id);
        let victim_index = (0..self.running.len()).max_by_key(|&index| count_siblings(index));
        victim_index.filter(|&index| count_siblings(index) >= min_running_count)
    }

    /// Requeues the running request at `index`. It resumes from the prefix cache, and recomputes what has been evicted.
    fn preempt_request(&mut self, index: usize) {
        let RunningRequest { request, cache } = self.running.remove(index);
        tracing::debug!(token_count = request.state.token_ids.len(), "preempted a request");
        self.prefix_cache.insert(&cache, request.submission);
        self.waiting.push_preempted(request);
        self.stats.waiting_count.fetch_add(1, Relaxed);
        self.stats.preemption_count.fetch_add(1, Relaxed);
    }

    /// Moves waiting requests into the batch, while they fit or are entitled to replace a running request.
    fn admit_requests(&mut self) {
        self.waiting.begin_admission_round();
        while let Some(candidate) = self.waiting.select_candidate(|id| count_running(&self.running, id)) {
            // With a difference of one, the two submissions would replace each other indefinitely.
            let submission_id = self.waiting.get_request_mut(candidate).submission.id;
            let victim_index = self.select_preemption_victim(count_running(&self.running, submission_id) + 2);
            let has_free_slot = self.running.len() < self.max_running_requests;
            if !has_free_slot && victim_index.is_none() {
                break;
            }

            let request = self.waiting.get_request_mut(candidate);
            let cache = self.prefix_cache.restore_longest_prefix(request, &list_active_requests(&self.running));
            request.is_deferred = defer_for_shared_prefix(&mut self.running, request, cache.count_cached_tokens());
            if request.is_deferred {
                self.waiting.skip_request(candidate);
                continue;
            }

            let mut requests = list_active_requests(&self.running);
            requests.push(ActiveRequest { request, cache: &cache });
            if has_free_slot && self.prefix_cache.evict_to_fit(&requests) {
                self.running.push(RunningRequest { request: self.waiting.take_request(candidate), cache });
                self.stats.waiting_count.fetch_sub(1, Relaxed);
            } else if let Some(index) = victim_index {
                self.preempt_request(index);
            } else {
                break;
            }
        }
        self.stats.running_count.store(self.running.len(), Relaxed);
    }

    /// Advances the running requests, and sends their outputs.
    fn run_step(&mut self) {
        let unfinished = self.running.iter_mut().filter(|running| !running.request.state.is_finished());
        let mut batch = Vec::from_iter(unfinished.map(|RunningRequest { request, cache }| ScheduledRequest {
            state: &mut request.state,
            cache,
            submission_id: request.submission.id,
        }));
        let is_any_decoding = batch.iter().any(|ScheduledRequest { state, cache, .. }| {
            state.usage.generated_token_count > 0 && cache.count_cached_tokens() + 1 == state.token_ids.len()
        });
        let prefill_budget = D::MAX_BATCH_TOKENS / if is_any_decoding { CHUNKED_PREFILL_DIVISOR } else { 1 };

        if !batch.is_empty()
            && let Err(error) = self.decoder.run_step(&mut batch, prefill_budget)
        {
            // Running each request separately isolates the ones that cause the error.
            tracing::warn!(%error, request_count = batch.len(), "a step failed; retrying each request separately");
            for request in &mut batch {
                if let Err(error) = self.decoder.run_step(std::slice::from_mut(request), prefill_budget) {
                    tracing::error!(%error, "a request failed");
                    self.device_monitor.inspect_step_error(self.decoder.target.device(), &error);
                    request.state.finish_with_error(error);
                }
            }
        }
        self.stats.step_count.fetch_add(1, Relaxed);
        self.running.iter_mut().for_each(|running| running.request.send_outputs());
    }

    /// Removes finished and cancelled requests from the batch, and moves their KV caches to the prefix cache.
    fn remove_finished_requests(&mut self) {
        let should_remove =
            |running: &mut RunningRequest<D>| running.request.state.is_finished() || running.request.is_cancelled();
        let removed_requests = Vec::from_iter(self.running.extract_if(.., should_remove));
        if removed_requests.is_empty() {
            return;
        }
        for RunningRequest { request, cache } in &removed_requests {
            self.prefix_cache.insert(cache, request.submission);
        }

        // The statistics are updated first, so that a caller that receives `Finished` sees them.
        let stats = &self.stats;
        let cache_bytes = self.prefix_cache.compute_used_bytes(self.running.iter().map(|running| &running.cache));
        stats.running_count.store(self.running.len(), Relaxed);
        stats.cache_bytes.store(cache_bytes, Relaxed);
        for RunningRequest { request, .. } in removed_requests {
            let usage = request.state.usage;
            stats.cancelled_count.fetch_add(usize::from(!request.state.is_finished()), Relaxed);
            stats.add_usage(usage);
            if let Some(finish_reason) = request.state.finish_reason {
                request.send_event(Ok(Event::Finished(finish_reason, usage)));
            }
        }
    }
}

fn count_running<D: Device>(running: &[RunningRequest<D>], submission_id: u64) -> usize {
    running.iter().filter(|running| running.request.submission.id == submission_id).count()
}

fn list_active_requests<D: Device>(running: &[RunningRequest<D>]) -> Vec<ActiveRequest<'_, D>> {
    running.iter().map(|RunningRequest { request, cache }| ActiveRequest { request, cache }).collect()
}

/// Returns whether `waiting` should stay queued because a running request in its cache scope is about to compute at
/// least one more page of their common prefix than the `cached_token_count` tokens that are available now. A
/// request that is already deferred also waits for the last partial page.
///
/// If so, that request snapshots the end of the common prefix, so that its sliding-window pages and recurrent state
/// can be shared.
fn defer_for_shared_prefix<D: Device>(
    running: &mut [RunningRequest<D>],
    waiting: &Request,
    cached_token_count: usize,
) -> bool {
    let min_gain = if waiting.is_deferred { 1 } else { PAGE_TOKENS };
    let cache_scope = waiting.submission.cache_scope;
    let in_scope = running.iter_mut().filter(|running| running.request.submission.cache_scope == cache_scope);
    for RunningRequest { request, cache } in in_scope {
        let token_pairs = request.state.token_ids.iter().zip(waiting.state.get_cacheable_token_ids());
        let common_count = token_pairs.take_while(|(running_id, waiting_id)| running_id == waiting_id).count();
        if common_count >= cached_token_count + min_gain && cache.count_cached_tokens() < common_count {
            cache.add_snapshot(common_count);
            return true;
        }
    }
    false
}
