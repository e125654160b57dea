//! The `lowbit` command. Results go to standard output; progress and errors go to standard error.

mod arguments;
mod bench;
#[cfg(feature = "train")]
mod bit1;
mod device;
mod eval;
mod fanout;
mod inspect;
mod logging;
mod logits;
mod npy;
mod quantize;
mod run;
#[cfg(feature = "server")]
mod serve;
mod splat;
mod terminal;
#[cfg(feature = "train")]
mod training;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

pub use logging::initialize_logging;

/// Runs language models quantized to 4 or 3 bits, close to the hardware roofline.
#[derive(Parser)]
#[command(name = "lowbit", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or chat if none is given
    Run(run::RunCommand),
    /// Serve the HTTP APIs of OpenAI, Anthropic and ollama, and a chat page
    #[cfg(feature = "server")]
    Serve(serve::ServeCommand),
    /// Write a quantized copy of a float model
    Quantize(quantize::QuantizeCommand),
    /// Measure perplexity and KL divergence from a reference model, or bits per byte
    Eval(eval::EvalCommand),
    /// Measure throughput and compare it with the roofline
    Bench(bench::BenchCommand),
    /// Write the logits of a token sequence to a NumPy file
    Logits(logits::LogitsCommand),
    /// Show a model's formats and sizes, and the kernels that would run it; with no model, list the devices
    Inspect(inspect::InspectCommand),
    /// Train a BIT1 model, which uses no floating point
    #[cfg(feature = "train")]
    #[command(subcommand)]
    Bit1(bit1::Bit1Command),
    /// Search for results that cover a broad query's meanings
    #[command(subcommand)]
    Fanout(fanout::FanoutCommand),
    /// Reconstruct 3D Gaussian splats from a photo
    Splat(splat::SplatCommand),
}

/// Runs a command line, which starts with the program name, and returns the exit status. A usage error exits the process.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Cli { command, json } = Cli::parse_from(arguments);
    initialize_logging();
    let report = match command {
        Command::Run(command) => command.run(json),
        #[cfg(feature = "server")]
        Command::Serve(command) => command.run(),
        Command::Quantize(command) => command.run(),
        Command::Eval(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Logits(command) => command.run(),
        Command::Inspect(command) => command.run(),
        #[cfg(feature = "train")]
        Command::Bit1(bit1::Bit1Command::Train(command)) => command.run(),
        Command::Fanout(command) => command.run(),
        Command::Splat(command) => command.run(),
    };
    match report
        .and_then(|report| terminal::write_stdout(if json { format!("{}\n", report.json) } else { report.text }))
    {
        Ok(_) => 0,
        Err(error) => {
            let error = arguments::append_flag_to_hint(error, crate::FORCE_HINT, "--force");
            terminal::print_note(format_args!("error: {error}"));
            1
        }
    }
}

/// A command's result, as human-readable text and as JSON.
struct Report {
    text: String,
    json: serde_json::Value,
}

impl Report {
    /// Copies the fields of `object` into the JSON result.
    fn extend_json(&mut self, object: &serde_json::Value) {
        object.as_object().into_iter().flatten().for_each(|(key, value)| self.json[key] = value.clone());
    }
}
