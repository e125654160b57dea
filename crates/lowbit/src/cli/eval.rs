//! `lowbit eval`: measures a model's perplexity on a text, and its KL divergence from a reference model.

use std::path::PathBuf;

use clap::Args;
use lowbit_formats::InFile;
use lowbit_formats::files::read_text;
use serde_json::json;

use crate::cli::arguments::{ModelArguments, reject_flags};
use crate::cli::device::{create_count_parser, on_device};
use crate::cli::{Report, terminal};
use crate::{
    Backend, Error, EvalChunks, EvalMetrics, KvCachePrecision, LoadOptions, Model, Phase, ReferenceMetrics, Result,
    bit1,
};

#[derive(Args)]
pub struct EvalCommand {
    /// The text file to evaluate on
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The reference model for KL divergence; it runs in precise mode, in its stored format
    #[arg(long, value_name = "MODEL")]
    reference: Option<String>,
    /// The number of 512-token chunks to evaluate [default: 16, or all of them if the text is shorter]
    #[arg(long = "windows", value_name = "N", value_parser = create_count_parser())]
    chunk_count: Option<usize>,
    /// Use the decode kernels instead of the prefill kernels
    #[arg(long)]
    stepwise: bool,
    #[command(flatten)]
    model: ModelArguments,
}

impl EvalCommand {
    pub fn run(self) -> Result<Report> {
        let text = read_text(&self.text)?;
        let options = self.model.build_load_options()?;
        match self.model.load_bit1()? {
            Some(model) => self.evaluate_bit1(&model, &text),
            None => on_device!(self.model.device, |D| self.evaluate_llm::<D>(&text, options)),
        }
    }

    fn evaluate_bit1(&self, model: &bit1::Model, text: &str) -> Result<Report> {
        let unsupported_flags = [
            ("--reference", self.reference.is_some()),
            ("--windows", self.chunk_count.is_some()),
            ("--stepwise", self.stepwise),
        ];
        reject_flags("BIT1", &unsupported_flags)?;

        let byte_count = text.len();
        let bits_per_byte = model.bits_per_byte(text.as_bytes()).in_file(&self.text)?;
        Ok(Report {
            text: format!("bytes          {byte_count}\nbits_per_byte  {bits_per_byte:.4}\n"),
            json: json!({ "bytes": byte_count, "bits_per_byte": bits_per_byte }),
        })
    }

    fn evaluate_llm<D: Backend>(&self, text: &str, options: LoadOptions) -> Result<Report> {
        let model = self.model.load_with::<D>(&options)?;
        let chunks = EvalChunks::new(model.tokenizer()?, text, self.chunk_count).in_file(&self.text)?;

        let reference_options = LoadOptions {
            lora: None,
            quant: None,
            nvfp4_activations: false,
            kv_cache: KvCachePrecision::Auto,
            ..options.with_precise(true)
        };
        let reference = self.reference.as_ref().map(|name| Model::load_on(name, &reference_options)).transpose()?;
        // The text is long enough for the model's tokenizer, so an error here also means that the tokenizers differ.
        if let Some(reference) = &reference
            && !EvalChunks::new(reference.tokenizer()?, text, self.chunk_count)
                .is_ok_and(|reference_chunks| reference_chunks == chunks)
        {
            return Err(Error::file(reference.path(), "the reference's tokenizer differs from the model's"));
        }

        let phase = if self.stepwise { Phase::Decode } else { Phase::Prefill };
        let reference_decoder = reference.as_ref().map(Model::decoder);
        let mut display = terminal::ProgressDisplay::new();
        let on_progress = move |progress| display.show_progress(&progress);
        let metrics = chunks.evaluate_model(model.decoder(), phase, reference_decoder, on_progress)?;
        Ok(format_metrics(metrics, model.decoder().summary().bits_per_weight()))
    }
}

fn format_metrics(metrics: EvalMetrics, bits_per_weight: f64) -> Report {
    let EvalMetrics { chunk_count, perplexity, reference_metrics } = metrics;
    let mut report = Report {
        text: format!(
            "windows          {chunk_count}\nperplexity       {perplexity:.4}\nbits_per_weight  {bits_per_weight:.3}\n"
        ),
        json: json!({ "windows": chunk_count, "perplexity": perplexity, "bits_per_weight": bits_per_weight }),
    };
    if let Some(ReferenceMetrics { kl_divergence, top1_agreement }) = reference_metrics {
        report.text += &format!("kl               {kl_divergence:.5}\ntop1             {top1_agreement:.4}\n");
        report.json["kl"] = kl_divergence.into();
        report.json["top1"] = top1_agreement.into();
    }
    report
}
