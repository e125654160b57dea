//! `lowbit logits`: writes the logits of a token sequence to a NumPy file.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use crate::cli::arguments::{ModelArguments, ReplacementArguments};
use crate::cli::device::on_device;
use crate::cli::{Report, npy};
use crate::{Backend, LoadOptions, Phase, Result};

#[derive(Args)]
pub struct LogitsCommand {
    /// Token IDs, such as 1,2,3
    #[arg(long, required = true, value_delimiter = ',', value_parser = |id: &str| id.trim().parse::<u32>())]
    ids: Vec<u32>,
    /// The output file for float32 logits of shape [token_count, vocab_size]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    #[command(flatten)]
    replacement: ReplacementArguments,
    /// Run the tokens one at a time through the decode kernels, instead of as a prefill
    #[arg(long)]
    stepwise: bool,
    #[command(flatten)]
    model: ModelArguments,
}

impl LogitsCommand {
    pub fn run(self) -> Result<Report> {
        on_device!(self.model.device, |D| self.run_on_device::<D>())
    }

    fn run_on_device<D: Backend>(&self) -> Result<Report> {
        let options = LoadOptions { skip_tokenizer_check: true, ..self.model.build_load_options()? };
        let policy = self.model.protect_inputs(self.replacement.build_output_policy());
        policy.plan_file(&self.output, npy::FILE_KIND)?;

        let model = self.model.load_with::<D>(&options)?;
        // The weights may come from a cache, whose path is known only now.
        let output = policy.with_model(model.path()).plan_file(&self.output, npy::FILE_KIND)?;
        let phase = if self.stepwise { Phase::Decode } else { Phase::Prefill };
        let logits = model.compute_logits(&self.ids, phase)?;

        let token_count = self.ids.len();
        let vocab_size = logits.len() / token_count;
        npy::write_array(&output, &[token_count, vocab_size], &logits)?;
        Ok(Report {
            text: format!("{}: {token_count} x {vocab_size} logits\n", self.output.display()),
            json: json!({ "output": self.output.to_string_lossy(), "tokens": token_count, "vocabulary": vocab_size }),
        })
    }
}
