//! The training loop: its budget, its learning-rate schedule and its checkpoint interval.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use lowbit_compute::CpuOptions;
use lowbit_formats::{Error, Result};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use crate::parameter::OptimizerStep;

const WARMUP_STEP_COUNT: f32 = 30.0;
/// Target number of checkpoints, each with a status report, over the whole budget.
const REPORT_COUNT: u64 = 30;
/// The most steps between two candidates for the best model, under a step budget.
const MAX_CANDIDATE_INTERVAL: u64 = 1000;
/// A checkpoint is also due after this long without one.
const MAX_REPORT_INTERVAL: Duration = Duration::from_secs(120);
/// Minimum ratio of training time to checkpoint time, so that timed checkpoints take at most 10% of a run.
const MIN_TRAINING_TO_CHECKPOINT_RATIO: u32 = 9;
/// Weight of the latest batch in the moving average of the training loss.
const LOSS_AVERAGE_MOMENTUM: f64 = 0.02;

/// Returns the current time. Tests inject a clock of their own.
pub type Clock = fn() -> Instant;

/// The total amount of training, including resumed runs. The learning rate decays linearly to zero over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrainingBudget {
    /// Wall-clock time.
    Time(Duration),
    /// A number of optimizer steps. On one machine the saved model is then reproducible, for any thread count
    /// and any interruptions.
    Steps(u64),
}

impl TrainingBudget {
    pub(crate) fn validate(self) -> Result<()> {
        match self {
            Self::Time(Duration::ZERO) | Self::Steps(0) => {
                Err(Error::Input("the training time or step count must be above zero".into()))
            }
            _ => Ok(()),
        }
    }
}

/// The steps and time used so far, over all runs. It is stored in checkpoints.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TrainingProgress {
    #[serde(rename = "steps")]
    pub step_count: u64,
    #[serde(rename = "time")]
    pub elapsed: Duration,
}

/// The timing of the last checkpoint, or of the start of the run.
struct PreviousCheckpoint {
    end_time: Instant,
    duration: Duration,
    completed_fraction: f64,
}

pub struct Schedule {
    budget: TrainingBudget,
    /// A time budget also ends after this many steps.
    pub max_step_count: u64,
    /// The fewest steps between two candidates for the best model, which bounds the cost of evaluating them.
    pub min_candidate_interval: u64,
    seed: u64,
    pub progress: TrainingProgress,
    clock: Clock,
    /// When `progress.elapsed` was last updated.
    last_update: Instant,
    /// Moving average of the training loss. It is `None` until this run has taken a step.
    pub average_loss: Option<f64>,
}

impl Schedule {
    pub fn new(budget: TrainingBudget, seed: u64, progress: TrainingProgress, clock: Clock) -> Self {
        Self {
            budget,
            max_step_count: u64::MAX,
            min_candidate_interval: 1,
            seed,
            progress,
            clock,
            last_update: clock(),
            average_loss: None,
        }
    }

    /// Whether the current weights may become the saved model.
    ///
    /// Under a step budget that depends only on the step count, so the checkpoints that the clock adds cannot change
    /// the result. The first step is included so that a model exists at every checkpoint.
    pub fn is_model_candidate(&self) -> bool {
        let TrainingBudget::Steps(total_count) = self.budget else { return true };
        let step_count = self.progress.step_count;
        let interval = total_count.div_ceil(REPORT_COUNT).min(MAX_CANDIDATE_INTERVAL).max(self.min_candidate_interval);
        step_count == 1 || step_count == total_count || step_count.is_multiple_of(interval)
    }

    /// Whether this run has taken a step, as opposed to finding its budget already used.
    pub fn has_trained(&self) -> bool {
        self.average_loss.is_some()
    }

    fn is_complete(&self) -> bool {
        self.get_completed_fraction() >= 1.0
    }

    /// Whether a checkpoint is due after the current step.
    fn is_checkpoint_due(&self, previous: &PreviousCheckpoint) -> bool {
        let interval = (self.clock)() - previous.end_time;
        let is_overhead_low = interval >= MIN_TRAINING_TO_CHECKPOINT_RATIO * previous.duration;
        let is_scheduled = match self.budget {
            TrainingBudget::Steps(_) => self.is_model_candidate(),
            TrainingBudget::Time(_) => {
                let target_fraction = previous.completed_fraction + 1.0 / REPORT_COUNT as f64;
                is_overhead_low && self.get_completed_fraction() >= target_fraction
            }
        };
        is_scheduled || is_overhead_low && interval > MAX_REPORT_INTERVAL
    }

    /// Returns the fraction of the budget that is used, from 0 to 1.
    pub fn get_completed_fraction(&self) -> f64 {
        let get_step_fraction = |total: u64| self.progress.step_count as f64 / total as f64;
        let fraction = match self.budget {
            TrainingBudget::Time(total) => {
                self.progress.elapsed.div_duration_f64(total).max(get_step_fraction(self.max_step_count))
            }
            TrainingBudget::Steps(total) => get_step_fraction(total),
        };
        fraction.min(1.0)
    }

    /// Runs the next step. `train_batch` samples a batch, updates the parameters and returns the loss.
    ///
    /// Each step has its own random stream, so a resumed run samples the same batches as an uninterrupted one.
    pub fn run_step(&mut self, train_batch: impl FnOnce(OptimizerStep, &mut ChaCha8Rng) -> f32) {
        let number = self.progress.step_count + 1;
        let mut rng = ChaCha8Rng::seed_from_u64(self.seed);
        rng.set_stream(number);
        let warmup_scale = (number as f32 / WARMUP_STEP_COUNT).min(1.0);
        let learning_rate_scale = warmup_scale * (1.0 - self.get_completed_fraction() as f32);

        let loss = f64::from(train_batch(OptimizerStep { number, learning_rate_scale }, &mut rng));
        let update_average = |average: f64| average + LOSS_AVERAGE_MOMENTUM * (loss - average);
        self.average_loss = Some(self.average_loss.map_or(loss, update_average));

        let now = (self.clock)();
        let elapsed = self.progress.elapsed.saturating_add(now - self.last_update);
        self.progress = TrainingProgress { step_count: number, elapsed };
        self.last_update = now;
    }
}

/// The model-specific parts of the training loop.
pub trait TrainingLoop: Send {
    /// The report that each checkpoint produces.
    type Status;

    fn schedule(&self) -> &Schedule;

    fn run_step(&mut self);

    /// Evaluates the model on the validation set, saves it if it is the best [candidate](Schedule::is_model_candidate)
    /// so far, and writes a checkpoint.
    fn save_checkpoint(&mut self) -> Result<Self::Status>;

    /// Trains until the budget is used, or until `on_checkpoint` returns `Break`.
    fn run_to_completion(
        &mut self,
        cpu_options: &CpuOptions,
        mut on_checkpoint: impl FnMut(&Self::Status) -> ControlFlow<()>,
    ) -> Result<Self::Status> {
        let thread_pool = cpu_options.build_rayon_pool()?;
        let clock = self.schedule().clock;
        let mut checkpoint_duration = Duration::ZERO;
        loop {
            let previous = PreviousCheckpoint {
                end_time: clock(),
                duration: checkpoint_duration,
                completed_fraction: self.schedule().get_completed_fraction(),
            };
            thread_pool.install(|| {
                while !self.schedule().is_complete() {
                    self.run_step();
                    if self.schedule().is_checkpoint_due(&previous) {
                        break;
                    }
                }
            });

            let checkpoint_start = clock();
            let status = self.save_checkpoint()?;
            checkpoint_duration = clock() - checkpoint_start;
            if on_checkpoint(&status).is_break() || self.schedule().is_complete() {
                return Ok(status);
            }
        }
    }
}

/// A [`Clock`] that never advances.
#[cfg(test)]
pub fn get_frozen_time() -> Instant {
    static TIME: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    *TIME
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    /// A loop without a model. It records the step count at each checkpoint.
    struct RecordingLoop {
        schedule: Schedule,
        checkpoint_steps: Vec<u64>,
        candidate_steps: Vec<u64>,
    }

    impl TrainingLoop for RecordingLoop {
        type Status = ();

        fn schedule(&self) -> &Schedule {
            &self.schedule
        }

        fn run_step(&mut self) {
            self.schedule.run_step(|_, _| 0.0);
        }

        fn save_checkpoint(&mut self) -> Result<()> {
            self.checkpoint_steps.push(self.schedule.progress.step_count);
            if self.schedule.is_model_candidate() {
                self.candidate_steps.push(self.schedule.progress.step_count);
            }
            Ok(())
        }
    }

    /// A [`Clock`] that advances by ten seconds at each call.
    fn get_fast_time() -> Instant {
        static CALL_COUNT: AtomicU32 = AtomicU32::new(0);
        get_frozen_time() + CALL_COUNT.fetch_add(1, Relaxed) * Duration::from_secs(10)
    }

    fn record_run(total_count: u64, resumed_count: u64, min_candidate_interval: u64, clock: Clock) -> RecordingLoop {
        let progress = TrainingProgress { step_count: resumed_count, elapsed: Duration::ZERO };
        let schedule = Schedule {
            min_candidate_interval,
            ..Schedule::new(TrainingBudget::Steps(total_count), 0, progress, clock)
        };
        let mut run = RecordingLoop { schedule, checkpoint_steps: Vec::new(), candidate_steps: Vec::new() };
        run.run_to_completion(&CpuOptions::default(), |()| ControlFlow::Continue(())).unwrap();
        run
    }

    #[test]
    fn candidates_do_not_depend_on_the_clock_or_on_resuming() {
        let expected = [1, 40, 80, 100];
        assert_eq!(record_run(100, 0, 40, get_frozen_time).checkpoint_steps, expected);

        let timed_run = record_run(100, 0, 40, get_fast_time);
        assert_eq!(timed_run.candidate_steps, expected);
        assert!(timed_run.checkpoint_steps.len() > 2 * expected.len(), "{:?}", timed_run.checkpoint_steps);

        assert_eq!(record_run(100, 33, 40, get_fast_time).candidate_steps, expected[1..]);
    }

    #[test]
    fn candidate_interval_follows_the_budget_up_to_a_limit() {
        assert_eq!(record_run(600, 0, 1, get_frozen_time).candidate_steps[..3], [1, 20, 40]);
        assert_eq!(record_run(60_000, 0, 1, get_frozen_time).candidate_steps[..3], [1, 1000, 2000]);
    }
}
