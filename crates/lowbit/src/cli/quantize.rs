//! `lowbit quantize`

use std::path::PathBuf;

use crate::{Budget, Calibration, LoadOptions, Recipe, Result, TensorNote, splat};
use clap::{Args, ValueEnum};
use serde_json::json;

use crate::cli::arguments::{Packing, calibration, refuse_for, size};
use crate::cli::device::{DeviceArguments, Kind, on_device};
use crate::cli::{Report, terminal};

#[derive(Args)]
pub struct Quantize {
    /// A Hugging Face name (owner/name), a folder, or a file in one
    model: String,
    /// The folder to write, which must be new or empty; after a stop, the same command resumes
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The format of the decoder's matrices [default: nvfp4; hybrid with a budget; int8 for a splat model]
    #[arg(long, ignore_case = true)]
    format: Option<Packing>,
    /// A hybrid's budget: the most bits a weight in the decoder
    #[arg(long, value_name = "B", conflicts_with = "size")]
    bits: Option<f64>,
    /// A hybrid's budget: the largest folder, such as 600MB
    #[arg(long, value_parser = size)]
    size: Option<usize>,
    /// The model's own text (self), a file of plain text or JSON Lines, or none for plain rounding
    #[arg(long, value_name = "self|FILE|none", default_value = "self", value_parser = calibration)]
    calibrate: Calibration,
    /// How long to work
    #[arg(long, default_value = "normal", ignore_case = true)]
    effort: Effort,
    /// Write NVFP4 for another engine
    #[arg(long, ignore_case = true)]
    dialect: Option<Dialect>,
    /// Leave out the dialect's activation scales, so that engines do not round activations
    #[arg(long, requires = "dialect")]
    weights_only: bool,
    #[command(flatten)]
    device: DeviceArguments,
}

#[derive(Clone, Copy, ValueEnum)]
enum Effort {
    /// 32 windows of text
    Normal,
    /// 96 windows; the model writes those that a file is too short for
    High,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dialect {
    Modelopt,
    CompressedTensors,
    Gguf,
}

impl Quantize {
    pub fn run(self) -> Result<Report> {
        if splat::Model::is_splat_model(&self.model) {
            return self.pack_splat();
        }
        let (progress, reporter) = (Some(terminal::download_progress()), terminal::packing_progress(false));
        let (recipe, options) = (self.recipe(), LoadOptions { progress, reporter, ..self.device.options()? });
        let report =
            on_device!(self.device, |D| crate::quantize_on::<D>(&self.model, &self.output, &recipe, &options))?;
        let notes = |notes: &[TensorNote]| {
            Vec::from_iter(notes.iter().map(|note| json!({ "tensor": note.tensor, "reason": note.reason })))
        };
        Ok(Report {
            text: format!("{}: {}\n{report}", report.path.display(), recipe.quant),
            json: json!({
                "output": report.path.to_string_lossy(), "format": recipe.quant.to_string(),
                "bits_per_weight": report.summary.bits_per_weight(), "bytes": report.summary.sum_all().byte_count,
                "file_bytes": report.file_bytes, "kl": report.reference_metrics.kl_divergence, "top1": report.reference_metrics.top1_agreement,
                "calibration_tokens": report.calibration_tokens, "held_out_tokens": report.held_out_tokens,
                "unconverted": notes(&report.unconverted), "uncalibrated": notes(&report.uncalibrated),
            }),
        })
    }

    fn pack_splat(&self) -> Result<Report> {
        let options = [
            ("--bits", self.bits.is_some()),
            ("--size", self.size.is_some()),
            ("--calibrate FILE", matches!(self.calibrate, Calibration::File(_))),
            ("--effort high", matches!(self.effort, Effort::High)),
            ("--dialect", self.dialect.is_some()),
            ("--device gpu", self.device.kind != Kind::Cpu),
        ];
        refuse_for("splat", &options)?;
        let model = crate::cli::splat::open_model(&self.model, None, self.format)?;
        let packed =
            self.device.options()?.cpu.build_rayon_pool()?.install(|| splat::quantize_model(&model, &self.output))?;
        let mut report = crate::cli::splat::describe_model(&packed);
        report.json["output"] = self.output.to_string_lossy().into();
        Ok(report)
    }

    fn recipe(&self) -> Recipe {
        let budget = self.bits.map(Budget::Bits).or(self.size.map(|bytes| Budget::Bytes(bytes as u64)));
        Recipe {
            effort: match self.effort {
                Effort::Normal => crate::Effort::Normal,
                Effort::High => crate::Effort::High,
            },
            dialect: self.dialect.map(|dialect| match dialect {
                Dialect::Modelopt => crate::Dialect::ModelOpt,
                Dialect::CompressedTensors => crate::Dialect::CompressedTensors,
                Dialect::Gguf => crate::Dialect::Gguf,
            }),
            weights_only: self.weights_only,
            ..Recipe::with_budget(self.format.map(Packing::quant), budget, self.calibrate.clone())
        }
    }
}
