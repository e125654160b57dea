//! Trains a BIT1 byte-level language model on a text.

mod batch_norm_sign;
mod contexts;
mod layer;
mod network;
mod ops;
mod options;

use std::f64::consts::LN_2;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use lowbit_bit1::Model;
use lowbit_formats::{Error, Result};
use lowbit_storage::{FileKind, OutputFile, OutputLock, OutputPolicy};
use lowbit_text::SamplingParams;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{JobDescription, TrainingCheckpoint};
pub use crate::schedule::TrainingBudget;
use crate::schedule::{Clock, Schedule, TrainingLoop};
use network::Network;
use options::BYTE_VOCAB_SIZE;
pub use options::{ModelSize, TrainOptions};

const ASCII_VOCAB_SIZE: usize = 128;
const MIN_TEXT_BYTES: usize = 100;
/// The validation set is the last `1 / VALIDATION_DIVISOR` of the text, up to [`MAX_VALIDATION_BYTES`].
const VALIDATION_DIVISOR: usize = 10;
const MAX_VALIDATION_BYTES: usize = 1 << 18;
/// Sequences in a batch. Each starts at a random offset of the training text.
const BATCH_SIZE: usize = 16;
/// Bytes in a sequence: 128 inputs and one more for the last label.
const SEQUENCE_BYTES: usize = 129;
/// The sample in each status report continues this many bytes from the end of the training text.
const SAMPLE_PROMPT_BYTES: usize = MIN_TEXT_BYTES / 2;
const SAMPLE_BYTES: usize = 200;
const SAMPLE_TEMPERATURE: f32 = 0.8;
const MODEL_FILE_KIND: FileKind =
    FileKind { description: "a BIT1 model", matches_prefix: |prefix| prefix.starts_with(&lowbit_bit1::MAGIC) };

/// The state of training at a checkpoint. Losses are in bits per byte.
#[derive(Clone, Debug)]
pub struct TrainingStatus {
    /// Optimizer steps taken, including those of resumed runs.
    pub step_count: u64,
    /// Training time, including that of resumed runs.
    pub elapsed: Duration,
    /// The fraction of the budget that is used, from 0 to 1.
    pub progress: f64,
    /// Moving average of the training loss. It is `None` if this run has taken no step.
    pub training_loss: Option<f64>,
    /// The validation loss of the latest model, computed by the integer inference engine.
    pub validation_loss: f64,
    /// The validation loss of the saved model, which is the lowest among the candidates so far.
    pub best_validation_loss: f64,
    /// Text sampled from the latest model.
    pub sample: Vec<u8>,
}

/// Returns the path of the training checkpoint for the model at `model_path`.
pub fn get_checkpoint_path(model_path: &Path) -> PathBuf {
    model_path.with_added_extension("train")
}

/// Trains a model on `text` and saves the one with the lowest validation loss at `output_path`. The validation set is
/// the last tenth of `text`, up to 256 KiB.
///
/// `on_checkpoint` is called after each checkpoint, and stops training by returning `Break`. After any interruption, a
/// call with the same arguments resumes, and one with a larger budget continues training. Another seed, or fewer steps
/// than were already taken, is an error. A file at `output_path` that has no [checkpoint](get_checkpoint_path) is never
/// overwritten. An output that another trainer is writing is an error.
pub fn train(
    text: &[u8],
    output_path: &Path,
    options: &TrainOptions,
    on_checkpoint: impl FnMut(&TrainingStatus) -> ControlFlow<()>,
) -> Result<TrainingStatus> {
    let _lock = OutputLock::acquire(output_path)?;
    Trainer::open(text, output_path, options, Instant::now)?.run_to_completion(&options.cpu, on_checkpoint)
}

#[derive(Clone, Serialize, Deserialize)]
struct Bit1Job {
    #[serde(rename = "sizes")]
    model_size: ModelSize,
    /// CRC-32 of the whole text.
    #[serde(rename = "text")]
    text_checksum: u32,
}

impl JobDescription for Bit1Job {
    const METADATA_KEY: &str = "lowbit-bit1-training-1";

    fn describe_mismatch(&self, requested: &Self) -> Option<String> {
        if self.text_checksum != requested.text_checksum {
            return Some("was trained on another text".into());
        }
        let ModelSize { hidden_size, layer_count, intermediate_size } = self.model_size;
        (self.model_size != requested.model_size).then(|| {
            format!("has hidden size {hidden_size}, {layer_count} layers and intermediate size {intermediate_size}")
        })
    }
}

struct Trainer<'a> {
    training_text: &'a [u8],
    validation_text: &'a [u8],
    output_file: OutputFile,
    options: &'a TrainOptions,
    checkpoint: TrainingCheckpoint<Bit1Job>,
    network: Network,
    schedule: Schedule,
    best_validation_loss: f64,
}

impl<'a> Trainer<'a> {
    fn open(text: &'a [u8], output_path: &'a Path, options: &'a TrainOptions, clock: Clock) -> Result<Self> {
        options.validate()?;
        if text.len() < MIN_TEXT_BYTES {
            let message = format!("the text has {} bytes, and training needs at least {MIN_TEXT_BYTES}", text.len());
            return Err(Error::Input(message));
        }
        let validation_bytes = text.len().div_ceil(VALIDATION_DIVISOR).min(MAX_VALIDATION_BYTES);
        let (training_text, validation_text) = text.split_at(text.len() - validation_bytes);

        let shape = options.model_size.to_shape(if text.is_ascii() { ASCII_VOCAB_SIZE } else { BYTE_VOCAB_SIZE });
        let mut network = Network::new(shape, &mut ChaCha8Rng::seed_from_u64(options.seed));
        let job = Bit1Job { model_size: options.model_size, text_checksum: crc32fast::hash(text) };
        let checkpoint = TrainingCheckpoint { path: get_checkpoint_path(output_path), job, seed: options.seed };
        let progress = checkpoint.restore_or_create(output_path, options.budget, network.collect_state_tensors())?;
        let output_file = OutputPolicy::default().plan_side_file(output_path, MODEL_FILE_KIND)?;

        let best_validation_loss = if output_path.exists() {
            Model::load(output_path, &options.cpu)?.bits_per_byte(validation_text)?
        } else {
            f64::INFINITY
        };
        let mut schedule = Schedule::new(options.budget, options.seed, progress, clock);
        // Between two evaluations, training reads at least as many bytes as one evaluation does.
        schedule.min_candidate_interval = validation_bytes.div_ceil(BATCH_SIZE * SEQUENCE_BYTES) as u64;
        Ok(Self {
            training_text,
            validation_text,
            output_file,
            options,
            checkpoint,
            network,
            schedule,
            best_validation_loss,
        })
    }
}

impl TrainingLoop for Trainer<'_> {
    type Status = TrainingStatus;

    fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    fn run_step(&mut self) {
        let text = self.training_text;
        let length = SEQUENCE_BYTES.min(text.len());
        self.schedule.run_step(|step, rng| {
            let sequences = (0..BATCH_SIZE).map(|_| &text[rng.random_range(0..=text.len() - length)..][..length]);
            self.network.train_batch(&Vec::from_iter(sequences), step)
        });
    }

    fn save_checkpoint(&mut self) -> Result<TrainingStatus> {
        let model_bytes = self.network.export_weights().to_bytes();
        let model = Model::from_bytes(&model_bytes, &self.options.cpu)?;
        let validation_loss = model.bits_per_byte(self.validation_text)?;
        if self.schedule.is_model_candidate() && validation_loss < self.best_validation_loss {
            self.output_file.write(|mut file| file.write_all(&model_bytes))?;
            self.best_validation_loss = validation_loss;
        }

        let progress = self.schedule.progress;
        if self.schedule.has_trained() {
            self.checkpoint.save_state(progress, self.network.collect_state_tensors())?;
        }

        let sampling = SamplingParams {
            temperature: SAMPLE_TEMPERATURE,
            seed: Some(progress.step_count),
            ..SamplingParams::default()
        };
        let prompt = &self.training_text[self.training_text.len() - SAMPLE_PROMPT_BYTES..];
        Ok(TrainingStatus {
            step_count: progress.step_count,
            elapsed: progress.elapsed,
            progress: self.schedule.get_completed_fraction(),
            training_loss: self.schedule.average_loss.map(|nats| nats / LN_2),
            validation_loss,
            best_validation_loss: self.best_validation_loss,
            sample: model.batch(&[prompt], &sampling)?.generate(SAMPLE_BYTES)?.concat(),
        })
    }
}

#[cfg(test)]
mod tests;
