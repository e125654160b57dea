//! Checks sampled tokens against a grammar, without letting one sequence's grammar delay the others.
//!
//! A token is sampled without a mask and then checked, which takes microseconds. Only after a rejection is a mask
//! computed and the token sampled again. So an output that is valid without the grammar is the same with it.
//!
//! Masks are computed on a worker thread that belongs to the grammar. So are the checks, while they are slow.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use lowbit_formats::{Error, Result};

use super::parser_factory::STEP_LEXER_FUEL;
use super::state::{GrammarState, TokenMask};

/// The stack size for a thread that compiles or runs a grammar.
///
/// llguidance recurses on a grammar's rules. Only the pages that it touches are committed.
pub const GRAMMAR_STACK_BYTES: usize = 256 << 20;

/// After a check that takes longer than this, the grammar's next check runs on its worker thread.
const MAX_INLINE_CHECK_TIME: Duration = Duration::from_micros(500);

/// The result of checking a token.
pub enum Verdict {
    /// The grammar allows the token with this ID, and has advanced past it.
    Accepted(u32),
    /// The grammar does not allow the token. Sample another one under this mask.
    Rejected(TokenMask),
}

/// A [`Grammar`](crate::Grammar) that is compiled for one vocabulary. Its matchers share its memory.
pub struct CompiledGrammar {
    initial_state: GrammarState,
    shared: Arc<SharedState>,
}

impl CompiledGrammar {
    pub(super) fn new(initial_state: GrammarState) -> Self {
        Self { initial_state, shared: Arc::default() }
    }

    /// Returns a matcher for one more sequence.
    pub fn create_matcher(&self) -> GrammarMatcher {
        let state = Arc::new(Mutex::new(self.initial_state.clone()));
        GrammarMatcher { state, shared: self.shared.clone(), pending_verdict: None }
    }
}

#[derive(Default)]
struct SharedState {
    /// Locked while any matcher uses the lexer, so that the caller's thread can avoid blocking on it.
    lexer_usage: Arc<Mutex<LexerUsage>>,
    /// The worker thread starts with its first job, and exits once this is dropped.
    job_sender: OnceLock<Sender<Job>>,
}

#[derive(Default)]
struct LexerUsage {
    last_check_time: Duration,
    /// The fuel that the lexer had consumed when its fuel was last reset.
    fuel_at_reset: u64,
}

impl LexerUsage {
    fn is_low_on_fuel(&self, state: &GrammarState) -> Result<bool> {
        Ok(state.count_consumed_fuel()? - self.fuel_at_reset > STEP_LEXER_FUEL / 2)
    }

    fn check_token(&mut self, state: &mut GrammarState, id: u32) -> Result<bool> {
        let start_time = Instant::now();
        let is_allowed = state.try_advance(id);
        self.last_check_time = start_time.elapsed();
        is_allowed
    }
}

struct Job {
    state: Arc<Mutex<GrammarState>>,
    id: u32,
    verdict_sender: Sender<Result<Verdict>>,
}

/// Tracks one sequence's position in a grammar.
pub struct GrammarMatcher {
    state: Arc<Mutex<GrammarState>>,
    shared: Arc<SharedState>,
    pending_verdict: Option<PendingVerdict>,
}

enum PendingVerdict {
    Ready(Verdict),
    Queued(Receiver<Result<Verdict>>),
}

impl GrammarMatcher {
    /// Starts to check the token `id`, without blocking. The previous token's verdict must have been received.
    pub fn submit_token(&mut self, id: u32) -> Result<()> {
        if self.try_accept_inline(id)? {
            self.pending_verdict = Some(PendingVerdict::Ready(Verdict::Accepted(id)));
            return Ok(());
        }
        let (verdict_sender, verdict_receiver) = mpsc::channel();
        let job = Job { state: self.state.clone(), id, verdict_sender };
        self.shared.start_worker()?.send(job).map_err(|_| make_worker_error())?;
        self.pending_verdict = Some(PendingVerdict::Queued(verdict_receiver));
        Ok(())
    }

    /// Returns the verdict on the submitted token, or `None` if there is none by `deadline`.
    pub fn receive_verdict(&mut self, deadline: Instant) -> Result<Option<Verdict>> {
        let verdict = match self.pending_verdict.take() {
            None => return Ok(None),
            Some(PendingVerdict::Ready(verdict)) => verdict,
            Some(PendingVerdict::Queued(receiver)) => {
                match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                    Ok(verdict) => verdict?,
                    Err(RecvTimeoutError::Disconnected) => return Err(make_worker_error()),
                    Err(RecvTimeoutError::Timeout) => {
                        self.pending_verdict = Some(PendingVerdict::Queued(receiver));
                        return Ok(None);
                    }
                }
            }
        };
        Ok(Some(verdict))
    }

    /// Checks `id` on this thread if that is expected to be fast, and returns whether it was accepted.
    fn try_accept_inline(&self, id: u32) -> Result<bool> {
        let Ok(mut usage) = self.shared.lexer_usage.try_lock() else { return Ok(false) };
        let mut state = self.state.lock().map_err(|_| make_worker_error())?;
        if usage.last_check_time > MAX_INLINE_CHECK_TIME || usage.is_low_on_fuel(&state)? {
            return Ok(false);
        }
        usage.check_token(&mut state, id)
    }
}

impl SharedState {
    /// Returns the worker's queue, and starts its thread if this is the first job.
    fn start_worker(&self) -> Result<&Sender<Job>> {
        if let Some(sender) = self.job_sender.get() {
            return Ok(sender);
        }
        let (job_sender, job_receiver) = mpsc::channel::<Job>();
        let lexer_usage = self.lexer_usage.clone();
        let run_jobs = move || {
            for job in job_receiver {
                // The receiver is gone if the sequence has been cancelled.
                _ = job.verdict_sender.send(compute_verdict(&job, &lexer_usage));
            }
        };
        let builder = std::thread::Builder::new().name("lowbit-grammar".into()).stack_size(GRAMMAR_STACK_BYTES);
        builder.spawn(run_jobs).map_err(|error| Error::Runtime(format!("cannot start a grammar's thread: {error}")))?;
        Ok(self.job_sender.get_or_init(|| job_sender))
    }
}

fn compute_verdict(job: &Job, lexer_usage: &Mutex<LexerUsage>) -> Result<Verdict> {
    let mut usage = lexer_usage.lock().map_err(|_| make_worker_error())?;
    let mut state = job.state.lock().map_err(|_| make_worker_error())?;
    if usage.is_low_on_fuel(&state)? {
        usage.fuel_at_reset = state.count_consumed_fuel()?;
        state.reset_fuel()?;
    }
    if usage.check_token(&mut state, job.id)? {
        return Ok(Verdict::Accepted(job.id));
    }

    let mask = state.compute_mask()?;
    if mask.is_allowed(job.id) {
        return Err(Error::Runtime(format!("the grammar rejects token {}, which its mask allows", job.id)));
    }
    Ok(Verdict::Rejected(mask))
}

fn make_worker_error() -> Error {
    Error::Runtime("the grammar's thread has panicked".into())
}
