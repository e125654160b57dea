//! Writes results to standard output, and notes and progress to standard error.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use lowbit_formats::InFile;

use crate::{Progress, ProgressCallback, Result, Stage};

/// The interval between progress lines when standard error is not a terminal.
const PROGRESS_LINE_INTERVAL: Duration = Duration::from_secs(20);
/// The number of positions of a progress bar.
const PROGRESS_BAR_LENGTH: u64 = 1000;
/// The remaining time is estimated once the completed fraction has grown by this much.
const MIN_FRACTION_FOR_ESTIMATE: f32 = 0.01;
const BYTES_PER_MB: u64 = 1_000_000;
/// Smaller downloads are not displayed.
const MIN_DISPLAYED_DOWNLOAD_BYTES: u64 = 10 * BYTES_PER_MB;

/// Writes `text` to standard output and flushes it. Returns false if the reader has closed the pipe, as `head` does.
pub fn write_stdout(text: impl AsRef<[u8]>) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).in_file("standard output"),
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if the write fails.
pub fn print_note(text: impl Display) {
    // The error cannot be reported, because logs also go to standard error.
    _ = writeln!(io::stderr(), "{text}");
}

/// Displays progress reports on standard error: as a progress bar on a terminal, and otherwise as periodic lines.
pub struct ProgressDisplay {
    /// Precedes the stage in every message.
    prefix: String,
    /// Printed once, when a quantization job starts.
    quantization_note: Option<&'static str>,
    /// Whether each new stage prints a line when standard error is not a terminal.
    prints_every_stage: bool,
    active_bar: Option<ActiveBar>,
    previous_progress: Option<Progress>,
    last_line_time: Instant,
}

/// The bar of one run of [`Progress::done`] from 0 to 1. Dropping it clears it from the terminal.
struct ActiveBar {
    bar: ProgressBar,
    start_time: Instant,
    /// Above 0 if the operation was resumed.
    initial_fraction: f32,
}

impl ProgressDisplay {
    pub fn new() -> Self {
        Self {
            prefix: String::new(),
            quantization_note: None,
            prints_every_stage: false,
            active_bar: None,
            previous_progress: None,
            last_line_time: Instant::now(),
        }
    }

    /// Starts every message with `label`.
    pub fn with_label(self, label: impl Display) -> Self {
        Self { prefix: format!("{label}: "), ..self }
    }

    /// Prints a line at the start of every stage when standard error is not a terminal.
    pub fn with_stage_lines(self) -> Self {
        Self { prints_every_stage: true, ..self }
    }

    /// Prints `note` when a quantization job starts.
    pub fn with_quantization_note(self, note: &'static str) -> Self {
        Self { quantization_note: Some(note), ..self }
    }

    pub fn into_callback(mut self) -> ProgressCallback {
        ProgressCallback::new(move |progress| self.show_progress(&progress))
    }

    /// Displays one report. It never cancels the operation, since Ctrl-C terminates the process instead.
    pub fn show_progress(&mut self, progress: &Progress) -> ControlFlow<()> {
        if matches!(progress.stage, Stage::Resuming | Stage::Validating)
            && let Some(note) = self.quantization_note.take()
        {
            print_note(note);
        }

        match progress.stage {
            Stage::Waiting => {
                let previous_progress = self.previous_progress.replace(progress.clone());
                if previous_progress.is_none_or(|previous| previous.stage != Stage::Waiting) {
                    print_note(progress.stage);
                }
            }
            Stage::Resuming => print_note(progress.stage),
            Stage::Downloading if progress.total_count < MIN_DISPLAYED_DOWNLOAD_BYTES => {}
            _ if progress.done >= 1.0 => self.active_bar = None,
            _ => self.update_bar(progress),
        }
        ControlFlow::Continue(())
    }

    fn update_bar(&mut self, progress: &Progress) {
        let previous_progress = self.previous_progress.replace(progress.clone());
        // The fraction decreases if a download restarts, or if the previous stage ended without a final report.
        if previous_progress.as_ref().is_some_and(|previous| progress.done < previous.done) {
            self.active_bar = None;
        }
        let is_new_stage = previous_progress.is_none_or(|previous| previous.stage != progress.stage);
        let is_new_download = progress.stage == Stage::Downloading && self.active_bar.is_none();
        let is_line_due = is_new_download
            || (is_new_stage && self.prints_every_stage)
            || self.last_line_time.elapsed() > PROGRESS_LINE_INTERVAL;

        let active_bar = self.active_bar.get_or_insert_with(|| ActiveBar::new(progress.done));
        let message = self.prefix.clone() + &format_progress(progress, active_bar.estimate_time_left(progress.done));

        if !active_bar.bar.is_hidden() {
            active_bar.bar.set_message(message);
            active_bar.bar.set_position((PROGRESS_BAR_LENGTH as f32 * progress.done) as u64);
        } else if is_line_due {
            print_note(message);
            self.last_line_time = Instant::now();
        }
    }
}

impl ActiveBar {
    fn new(initial_fraction: f32) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar}").expect("the template is valid");
        let bar = ProgressBar::new(PROGRESS_BAR_LENGTH).with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar, start_time: Instant::now(), initial_fraction }
    }

    /// Extrapolates from this run's own progress. indicatif's estimate would count resumed work as instantaneous.
    fn estimate_time_left(&self, completed_fraction: f32) -> Option<Duration> {
        let measured_fraction = completed_fraction - self.initial_fraction;
        (measured_fraction > MIN_FRACTION_FOR_ESTIMATE)
            .then(|| self.start_time.elapsed().mul_f32((1.0 - completed_fraction) / measured_fraction))
    }
}

/// Formats a message such as `downloading model.safetensors (724 MB): 25%, 2 minutes left`.
fn format_progress(progress: &Progress, time_left: Option<Duration>) -> String {
    let mut message = progress.stage.to_string();
    if let Some(file_name) = &progress.file_name {
        message += &format!(" {file_name} ({} MB)", progress.total_count / BYTES_PER_MB);
    }
    message += &format!(": {:.0}%", (100.0 * progress.done).floor());
    if let Some(time_left) = time_left {
        message += &format!(", {} left", HumanDuration(time_left));
    }
    message
}

/// Returns a new [`ProgressDisplay`] in the form that options and loading functions take.
pub fn create_progress_callback() -> Option<ProgressCallback> {
    Some(ProgressDisplay::new().into_callback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_includes_the_file_and_the_time_left() {
        let download = Progress::from_counts(Stage::Downloading, 5 * BYTES_PER_MB, 20 * BYTES_PER_MB);
        assert_eq!(format_progress(&download.with_file_name("a.gguf"), None), "downloading a.gguf (20 MB): 25%");

        let quantization = Progress::from_counts(Stage::Quantizing, 1, 2);
        assert_eq!(format_progress(&quantization, Some(Duration::from_mins(3))), "quantizing: 50%, 3 minutes left");
    }
}
