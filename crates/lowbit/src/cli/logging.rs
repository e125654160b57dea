//! Prints `tracing` events to standard error, filtered by `RUST_LOG`.

use std::env::{self, VarError};
use std::io;
use std::sync::Once;

use lowbit_formats::SourceError;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::cli::terminal;

const FILTER_VARIABLE: &str = "RUST_LOG";

/// Installs the global subscriber, unless one is already installed. By default it prints lowbit's warnings and errors.
///
/// `RUST_LOG` is a comma-separated list of levels or `target=level` pairs, such as `lowbit_llm=debug`.
pub fn initialize_logging() {
    // The Python package calls this function at import, and again when it runs a command.
    static INITIALIZATION: Once = Once::new();
    INITIALIZATION.call_once(install_subscriber);
}

fn install_subscriber() {
    let filter = read_filter().unwrap_or_else(|error| {
        let directives = env::var_os(FILTER_VARIABLE).unwrap_or_default();
        terminal::print_note(format_args!("note: ignoring {FILTER_VARIABLE}={}: {error}", directives.display()));
        None
    });
    let filter = filter.unwrap_or_else(|| Targets::new().with_target("lowbit", LevelFilter::WARN));

    let formatter = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    if let Err(error) = tracing_subscriber::registry().with(formatter).with(filter).try_init() {
        tracing::debug!(%error, "keeping the subscriber that the application installed");
    }
}

/// Parses `RUST_LOG`. Returns `None` if it is unset or empty.
fn read_filter() -> Result<Option<Targets>, SourceError> {
    match env::var(FILTER_VARIABLE) {
        Ok(directives) if !directives.is_empty() => Ok(Some(directives.parse()?)),
        Ok(_) | Err(VarError::NotPresent) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
