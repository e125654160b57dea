//! Prints a response as it is generated: the text to standard output, and the reasoning, dimmed, to standard error.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use lowbit_formats::InFile;

use crate::cli::terminal;
use crate::{ChatEvent, FinishReason, Message, Result};

/// Set by Ctrl-C during a chat, where it cancels the current response instead of exiting.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub struct Response {
    pub message: Message,
    /// When the first token arrived. That token includes prefill, so decode is timed from here.
    pub decode_start: Instant,
}

/// Accumulates the events of each token, and prints them if `is_printed`.
pub fn read_response(tokens: impl Iterator<Item = Result<Vec<ChatEvent>>>, is_printed: bool) -> Result<Response> {
    let mut message = Message::assistant("");
    let mut decode_start = None;
    let mut printer = Printer::default();

    'tokens: for events in tokens {
        decode_start.get_or_insert_with(Instant::now);
        for event in events? {
            message.apply_event(&event);
            if is_printed && !printer.print_event(&event)? {
                break 'tokens;
            }
        }
        if INTERRUPTED.swap(false, Ordering::Relaxed) {
            break;
        }
    }

    if is_printed {
        printer.end_reasoning()?;
        terminal::write_stdout("\n")?;
    }
    Ok(Response { message, decode_start: decode_start.unwrap_or_else(Instant::now) })
}

pub fn print_truncation_note(reason: Option<FinishReason>) {
    if reason == Some(FinishReason::ContextFull) {
        terminal::print_note("note: the answer was truncated because the model's context is full");
    }
}

#[derive(Default)]
struct Printer {
    is_in_reasoning: bool,
}

impl Printer {
    /// Returns false if the reader of standard output has closed it.
    fn print_event(&mut self, event: &ChatEvent) -> Result<bool> {
        match event {
            ChatEvent::Reasoning(text) => {
                self.is_in_reasoning = true;
                write_dimmed(text)?;
            }
            ChatEvent::Text(text) => return self.end_reasoning().and_then(|()| terminal::write_stdout(text)),
            ChatEvent::ToolCallStart { .. } | ChatEvent::ToolCallArguments { .. } | ChatEvent::Finish(_) => {}
        }
        Ok(true)
    }

    fn end_reasoning(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_in_reasoning) { write_dimmed("\n\n") } else { Ok(()) }
    }
}

/// The style applies only if standard error is a terminal.
fn write_dimmed(text: &str) -> Result<()> {
    match write!(io::stderr(), "{}", console::style(text).for_stderr().dim()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.in_file("standard error"),
    }
}
