//! The `lowbit bit1 train` command.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use lowbit_formats::files::read_text;
use serde_json::json;

use crate::bit1::{self, ModelSize, TrainOptions, TrainingBudget, TrainingStatus};
use crate::cli::device::create_count_parser;
use crate::cli::training::{
    configure_training_process, format_already_complete_note, format_progress_prefix, parse_minutes,
};
use crate::cli::{Report, terminal};
use crate::{CpuOptions, Result};

/// The number of characters of the sample text that a progress line shows.
const PROGRESS_SAMPLE_LENGTH: usize = 50;

#[derive(Subcommand)]
pub enum Bit1Command {
    /// Train a model on a text, and keep the one with the lowest validation loss on the text's last tenth
    Train(TrainCommand),
}

#[derive(Args)]
pub struct TrainCommand {
    /// The training data, a text file
    #[arg(value_name = "TEXT")]
    text_path: PathBuf,
    /// The model file to write; after an interruption, the same command resumes from FILE.train
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    output_path: PathBuf,
    /// The total training time, including earlier runs that this one resumes
    #[arg(long = "minutes", value_name = "M", default_value = "30", value_parser = parse_minutes)]
    duration: Duration,
    /// Train for N steps instead of a fixed time, which makes the result reproducible
    #[arg(long = "steps", value_name = "N", conflicts_with = "duration")]
    step_count: Option<u64>,
    /// The hidden size, in bits
    #[arg(long = "width", value_name = "N", default_value_t = ModelSize::default().hidden_size)]
    hidden_size: usize,
    /// The number of layers; the model predicts from the last N + 1 bytes
    #[arg(long = "layers", value_name = "N", default_value_t = ModelSize::default().layer_count)]
    layer_count: usize,
    /// The intermediate size of the MLP, in bits
    #[arg(long = "feed-forward", value_name = "N", default_value_t = ModelSize::default().intermediate_size)]
    intermediate_size: usize,
    /// The seed of weight initialization and batch sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The number of threads [default: the physical cores available to this process]
    #[arg(long = "threads", value_name = "N", value_parser = create_count_parser())]
    thread_count: Option<usize>,
}

impl TrainCommand {
    pub fn run(self) -> Result<Report> {
        configure_training_process();
        let Self { hidden_size, layer_count, intermediate_size, output_path, .. } = self;
        let options = TrainOptions {
            model_size: ModelSize { hidden_size, layer_count, intermediate_size },
            budget: self.step_count.map_or(TrainingBudget::Time(self.duration), TrainingBudget::Steps),
            seed: self.seed,
            cpu: CpuOptions { threads: self.thread_count, ..CpuOptions::default() },
        };

        let text = read_text(&self.text_path)?;
        let status = bit1::train(text.as_bytes(), &output_path, &options, |status| {
            terminal::print_note(format_progress_line(status));
            ControlFlow::Continue(())
        })?;

        let model = bit1::Model::load(&output_path, &options.cpu)?;
        let weight_count = model.shape().weight_count();
        let file_bytes = model.file_bytes();
        let sample = String::from_utf8_lossy(&status.sample);
        let printable_sample: String =
            sample.chars().filter(|&character| character == '\n' || !character.is_control()).collect();
        let outcome = match status.training_loss {
            Some(_) => "wrote".into(),
            None => format_already_complete_note(status.elapsed, status.step_count) + "kept",
        };
        Ok(Report {
            text: format!(
                "{printable_sample}\n\n\
                 {outcome} {}: {:.3} bits per byte on the validation text, {weight_count} weights in {file_bytes} bytes\n\
                 the checkpoint {} is needed only to continue training\n",
                output_path.display(),
                status.best_validation_loss,
                bit1::get_checkpoint_path(&output_path).display(),
            ),
            json: json!({
                "output": output_path.to_string_lossy(),
                "bits_per_byte": status.best_validation_loss,
                "last_bits_per_byte": status.validation_loss,
                "steps": status.step_count,
                "seconds": status.elapsed.as_secs_f64(),
                "weights": weight_count,
                "bytes": file_bytes,
                "sample": sample,
            }),
        })
    }
}

fn format_progress_line(status: &TrainingStatus) -> String {
    let TrainingStatus { validation_loss, best_validation_loss, .. } = status;
    let prefix = format_progress_prefix(status.progress, status.elapsed, status.step_count);
    let training_loss = status.training_loss.map_or(String::new(), |loss| format!("training {loss:.3}, "));
    let sample: String = String::from_utf8_lossy(&status.sample).chars().take(PROGRESS_SAMPLE_LENGTH).collect();
    format!(
        "{prefix}, bits per byte: {training_loss}validation {validation_loss:.3}, best {best_validation_loss:.3} \
         {sample:?}"
    )
}
