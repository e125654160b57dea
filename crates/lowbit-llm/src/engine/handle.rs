//! The engine's public interface: starts the scheduler thread, and validates and queues requests.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lowbit_compute::Device;
use lowbit_formats::{Error, Result};
use lowbit_text::{GRAMMAR_STACK_BYTES, GenerateOptions, Prompt, SamplingParams, Tokenizer};

use super::events::EventReceiver;
use super::health::{DeviceMonitor, DeviceStatus};
use super::prefix_cache::PrefixCache;
use super::request::Request;
use super::scheduler::{Command, Scheduler};
use super::stats::EngineStats;
use super::submission::{Submission, SubmissionOptions};
use crate::generation::{RequestLimits, RequestState, SpeculativeDecoder};

/// The capacity limits of an [`Engine`].
#[derive(Clone, Copy, Debug)]
pub struct EngineOptions {
    /// The memory budget for all KV caches. The default is half of the unreserved part of the model's memory budget,
    /// or else half of the free memory.
    pub cache_bytes: Option<usize>,
    /// The maximum number of requests in a step.
    pub max_running_requests: usize,
    /// The maximum number of queued requests. Beyond it, [`Engine::submit`] returns [`Error::Busy`].
    pub max_waiting_requests: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { cache_bytes: None, max_running_requests: 16, max_waiting_requests: 256 }
    }
}

/// Runs requests with continuous batching and prefix caching on a background thread. The requests of one call are a
/// submission, and submissions get equal shares of the batch, however many requests each has.
///
/// A request generates the same tokens as it would unbatched, unless its prompt reuses the cache of generated text,
/// which was computed with the decode kernels. The thread exits once the engine is dropped and all requests finish.
pub struct Engine {
    command_sender: flume::Sender<Command>,
    next_submission_id: AtomicU64,
    device_status: DeviceStatus,
    tokenizer: Tokenizer,
    limits: RequestLimits,
    max_waiting_requests: usize,
    stats: Arc<EngineStats>,
}

impl Engine {
    /// Starts the scheduler thread.
    pub fn start<D: Device + 'static>(
        decoder: Arc<SpeculativeDecoder<D>>,
        tokenizer: &Tokenizer,
        options: EngineOptions,
    ) -> Result<Self> {
        let (engine, scheduler) = Self::create_with_scheduler(decoder, tokenizer, options)?;
        std::thread::Builder::new()
            .name("lowbit-engine".into())
            .stack_size(GRAMMAR_STACK_BYTES)
            .spawn(move || scheduler.run())
            .map_err(|error| Error::Runtime(format!("cannot start the scheduler thread: {error}")))?;
        Ok(engine)
    }

    /// Creates an engine, and the scheduler that the caller must run for it.
    pub(super) fn create_with_scheduler<D: Device>(
        decoder: Arc<SpeculativeDecoder<D>>,
        tokenizer: &Tokenizer,
        options: EngineOptions,
    ) -> Result<(Self, Scheduler<D>)> {
        let EngineOptions { cache_bytes, max_running_requests, max_waiting_requests } = options;
        if max_running_requests == 0 || max_waiting_requests == 0 {
            return Err(Error::Input("the limits on running and waiting requests must be at least 1".into()));
        }
        let prefix_cache = PrefixCache::new(decoder.clone(), cache_bytes)?;
        let limits = RequestLimits {
            vocab_size: decoder.target.spec().vocab_size,
            max_context_length: prefix_cache.compute_max_context_length(),
        };

        let (command_sender, command_receiver) = flume::unbounded();
        let stats = Arc::<EngineStats>::default();
        let device_status = DeviceStatus::default();
        let device_monitor = DeviceMonitor::new(decoder.target.device(), device_status.clone());
        let scheduler = Scheduler::new(
            command_receiver,
            decoder,
            prefix_cache,
            device_monitor,
            max_running_requests,
            stats.clone(),
        );
        let engine = Self {
            command_sender,
            next_submission_id: AtomicU64::new(0),
            device_status,
            tokenizer: tokenizer.clone(),
            limits,
            max_waiting_requests,
            stats,
        };
        Ok((engine, scheduler))
    }

    /// Queues a request. An invalid request is reported here, not through the receiver.
    pub fn submit(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<EventReceiver> {
        Ok(self.submit_all(std::slice::from_ref(prompt), options, 1)?.remove(0))
    }

    /// Queues `sample_count` requests for each prompt in order, or none if there is an error. If `options` has a seed,
    /// sample `i` of each prompt uses that seed plus `i`.
    pub fn submit_all(
        &self,
        prompts: &[Prompt],
        options: &GenerateOptions,
        sample_count: usize,
    ) -> Result<Vec<EventReceiver>> {
        self.submit_with_options(prompts, options, SubmissionOptions { sample_count, ..SubmissionOptions::default() })
    }

    /// Like [`Engine::submit_all`], with a cache scope, prompt log-probabilities or backpressure.
    pub fn submit_with_options(
        &self,
        prompts: &[Prompt],
        options: &GenerateOptions,
        submission_options: SubmissionOptions,
    ) -> Result<Vec<EventReceiver>> {
        let SubmissionOptions { sample_count, cache_scope, prompt_logprobs, max_unread_events } = submission_options;
        self.device_status.check_failure()?;
        if max_unread_events == Some(0) {
            return Err(Error::Input("max_unread_events must be at least 1".into()));
        }
        let request_count = prompts.len().saturating_mul(sample_count);
        let capacity = self.max_waiting_requests;
        if request_count > capacity {
            return Err(Error::Input(format!("{request_count} requests exceed the queue's capacity of {capacity}")));
        }

        let grammar = options.compile_grammar(&self.tokenizer)?;
        let mut states = Vec::with_capacity(request_count);
        for prompt in prompts {
            for sample_index in 0..sample_count {
                let seed = options.sampling.seed.map(|seed| seed.wrapping_add(sample_index as u64));
                let sampling = SamplingParams { seed, ..options.sampling.clone() };
                states.push(RequestState::new(
                    &self.tokenizer,
                    self.limits,
                    prompt,
                    options,
                    &sampling,
                    grammar.as_ref(),
                )?);
            }
        }

        if let Some(top_count) = prompt_logprobs {
            states.iter_mut().try_for_each(|state| state.enable_prompt_logprobs(top_count))?;
        }

        let submission = Submission {
            id: self.next_submission_id.fetch_add(1, Relaxed),
            cache_scope,
            max_unread_events: max_unread_events.unwrap_or(usize::MAX),
        };
        self.enqueue_requests(states, submission)
    }

    fn enqueue_requests(&self, states: Vec<RequestState>, submission: Submission) -> Result<Vec<EventReceiver>> {
        let reserve_slots = |queue_length: usize| {
            queue_length.checked_add(states.len()).filter(|&sum| sum <= self.max_waiting_requests)
        };
        self.stats
            .waiting_count
            .try_update(Relaxed, Relaxed, reserve_slots)
            .map_err(|queue_length| Error::Busy { queue_length })?;

        let create_request = |state| {
            let (event_sender, event_receiver) = flume::unbounded();
            (Request { state, submission, event_sender, is_deferred: false }, event_receiver)
        };
        let (requests, event_receivers) = states.into_iter().map(create_request).unzip();
        self.send_command(Command::Submit(requests))?;
        Ok(event_receivers)
    }

    fn send_command(&self, command: Command) -> Result<()> {
        self.command_sender.send(command).map_err(|_| Self::make_stopped_error())
    }

    /// Returns the error for a receiver that disconnects before [`Event::Finished`](crate::Event::Finished).
    pub fn make_stopped_error() -> Error {
        Error::Runtime("the engine has stopped".into())
    }

    /// Returns an error if the scheduler thread has stopped or the device has failed. It never blocks.
    ///
    /// Each call also makes an idle engine probe its device, so that the next call reports a failure between requests.
    pub fn check_health(&self) -> Result<()> {
        self.device_status.check_failure()?;
        self.send_command(Command::ProbeDevice)
    }

    /// Returns the maximum number of prompt and output tokens in a request: the smaller of the model's context length
    /// and the capacity of the KV cache budget.
    pub fn max_context_length(&self) -> usize {
        self.limits.max_context_length
    }

    /// Returns the model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Returns the gauges and counters for monitoring.
    pub fn stats(&self) -> &EngineStats {
        &self.stats
    }
}
