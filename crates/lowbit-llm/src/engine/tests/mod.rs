//! Tests that run the scheduler one step at a time, so that they depend on no timing.

mod cache_scopes;
mod fairness;
mod grammars;

use std::path::Path;
use std::sync::Arc;

use lowbit_compute::{Cpu, CpuOptions};
use lowbit_text::{GenerateOptions, Prompt, SamplingParams, Tokenizer};

use super::scheduler::Scheduler;
use super::{Engine, EngineOptions, Event, EventReceiver, SubmissionOptions};
use crate::{Decoder, DecoderOptions, ModelFiles, SpeculativeDecoder, Usage};

const FULL_ATTENTION_FIXTURE: &str = "llama-bf16";
const SLIDING_WINDOW_FIXTURE: &str = "qwen3-yarn-long";
const LARGE_CACHE_BYTES: usize = 1 << 30;
/// No test needs this many steps.
const MAX_STEP_COUNT: usize = 10_000;

struct SteppedEngine {
    engine: Engine,
    scheduler: Scheduler<Cpu>,
}

/// The events of one request so far.
#[derive(Default)]
struct Output {
    prompt_logprob_count: usize,
    token_ids: Vec<u32>,
    /// It is set once the request has finished.
    usage: Option<Usage>,
}

impl SteppedEngine {
    fn new(fixture_name: &str) -> Self {
        Self::with_options(fixture_name, |_| EngineOptions::default())
    }

    fn with_options(fixture_name: &str, build_options: impl FnOnce(&Decoder<Cpu>) -> EngineOptions) -> Self {
        let fixtures_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
        let device = Cpu::new(CpuOptions { threads: Some(1), isa: None, precise: false }).unwrap();
        let files = ModelFiles::open(&fixtures_directory.join(fixture_name)).unwrap();
        let decoder = Decoder::load(Arc::new(device), &files, DecoderOptions::default()).unwrap();
        let tokenizer = Tokenizer::open(&fixtures_directory.join("tokenizer")).unwrap();

        let mut options = build_options(&decoder);
        options.cache_bytes.get_or_insert(LARGE_CACHE_BYTES);
        let decoder = Arc::new(SpeculativeDecoder::new(decoder, None));
        let (engine, scheduler) = Engine::create_with_scheduler(decoder, &tokenizer, options).unwrap();
        Self { engine, scheduler }
    }

    /// Submits a request for exactly `max_tokens` seeded samples, which generates one token per step.
    fn submit(
        &self,
        prompt_ids: &[u32],
        max_tokens: usize,
        submission_options: SubmissionOptions,
    ) -> Vec<EventReceiver> {
        let options = GenerateOptions {
            sampling: SamplingParams { temperature: 1.0, seed: Some(1), ..SamplingParams::default() },
            max_tokens: Some(max_tokens),
            ignore_eos: true,
            no_speculation: true,
            ..GenerateOptions::default()
        };
        self.engine.submit_with_options(&[Prompt::Chat(prompt_ids.into())], &options, submission_options).unwrap()
    }

    fn run_steps(&mut self, step_count: usize) {
        assert!((0..step_count).all(|_| self.scheduler.try_step()), "expected {step_count} steps");
    }

    /// Runs steps until no request can run, and returns their number.
    fn run_until_idle(&mut self) -> usize {
        (0..MAX_STEP_COUNT).find(|_| !self.scheduler.try_step()).expect("the scheduler never became idle")
    }

    /// Runs steps until the request of `receiver` finishes, and returns their number.
    fn run_until_finished(&mut self, receiver: &EventReceiver) -> usize {
        let has_finished = |_: &usize| self.scheduler.try_step() && receiver.is_disconnected();
        (1..MAX_STEP_COUNT).find(has_finished).expect("the request never finished")
    }

    /// Runs a request of one token, and returns how many tokens of its prompt were cached.
    fn count_cached_tokens(&mut self, prompt_ids: &[u32], submission_options: SubmissionOptions) -> usize {
        let receiver = self.submit(prompt_ids, 1, submission_options).remove(0);
        self.run_until_finished(&receiver);
        read_output(&receiver).usage.unwrap().cached_token_count
    }
}

fn with_sample_count(sample_count: usize) -> SubmissionOptions {
    SubmissionOptions { sample_count, ..SubmissionOptions::default() }
}

/// Returns a prompt of token IDs below 32. Different values of `first_id`, from 3 to 31, have no common prefix.
fn make_prompt_ids(first_id: u32, length: usize) -> Vec<u32> {
    (0..length as u32).map(|index| 3 + (first_id - 3 + index * index) % 29).collect()
}

/// Removes the events that `receiver` has now.
fn read_output(receiver: &EventReceiver) -> Output {
    let mut output = Output::default();
    for event in receiver.try_iter() {
        match event.unwrap() {
            Event::PromptLogprobs(_) => output.prompt_logprob_count += 1,
            Event::Token(token) => output.token_ids.push(token.id),
            Event::Finished(_, usage) => output.usage = Some(usage),
        }
    }
    output
}
