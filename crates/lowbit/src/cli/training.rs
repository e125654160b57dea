//! Helpers that `lowbit bit1 train` and `lowbit fanout train` share.

use std::time::Duration;

/// Parses the value of `--minutes`.
pub fn parse_minutes(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|minutes: f64| Duration::try_from_secs_f64(60.0 * minutes).ok());
    duration.ok_or("expected a number of minutes, such as 30 or 0.5")
}

/// Formats the start of a progress line, such as ` 50%  2:30 step 1200`.
pub fn format_progress_prefix(completed_fraction: f64, elapsed: Duration, step_count: u64) -> String {
    let percent = (100.0 * completed_fraction) as u32;
    format!("{percent:3}% {:2}:{:02} step {step_count}", elapsed.as_secs() / 60, elapsed.as_secs() % 60)
}

/// Formats the note for a run whose checkpoint had already used the whole budget.
pub fn format_already_complete_note(elapsed: Duration, step_count: u64) -> String {
    format!(
        "training was already complete after {step_count} steps and {:.1} minutes, so the model is unchanged; to train \
         further, pass --steps with a larger count\n",
        elapsed.as_secs_f64() / 60.0
    )
}

/// Configures glibc's malloc to retain freed memory. The setting is process-wide, so the library does not change it.
///
/// Each training step frees the memory that the next one allocates. If malloc returned it to the kernel, every step
/// would page-fault it in again.
pub fn configure_training_process() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[expect(unsafe_code)]
    for (parameter, bytes) in
        [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, i32::MAX), (libc::M_TOP_PAD, 128 << 20)]
    {
        // SAFETY: `mallopt` takes no pointers, and the process has not started any other thread yet.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}
