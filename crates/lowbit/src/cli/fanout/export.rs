//! `lowbit fanout export`

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use crate::Result;
use crate::cli::Report;
use crate::cli::arguments::{ReplacementArguments, append_flag_to_hint};
use crate::fanout::{HEAD_COUNT_HINT, export_checkpoint};

#[derive(Args)]
pub struct ExportCommand {
    /// A training checkpoint with float or packed tensors named backbone.*
    #[arg(value_name = "STATE.safetensors")]
    checkpoint: PathBuf,
    /// The B1FO file to write
    #[arg(short, long, value_name = "OUT.bin")]
    output: PathBuf,
    #[command(flatten)]
    replacement: ReplacementArguments,
    /// The number of attention heads [default: `heads` in the checkpoint's metadata]
    #[arg(long = "heads", value_name = "N")]
    head_count: Option<usize>,
}

impl ExportCommand {
    pub fn run(self) -> Result<Report> {
        let policy = self.replacement.build_output_policy();
        let file_bytes = export_checkpoint(&self.checkpoint, self.head_count, &self.output, policy)
            .map_err(|error| append_flag_to_hint(error, HEAD_COUNT_HINT, "--heads N"))?;
        Ok(Report {
            text: format!("{}: {file_bytes} bytes\n", self.output.display()),
            json: json!({ "output": self.output.to_string_lossy(), "bytes": file_bytes }),
        })
    }
}
