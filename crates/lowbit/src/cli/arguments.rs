//! The arguments that several commands share.

use std::convert::Infallible;

use clap::{Args, ValueEnum};

use crate::cli::device::{DeviceArguments, DeviceKind};
use crate::cli::terminal;
use crate::{
    Backend, Calibration, CpuOptions, Error, KvCachePrecision, LoadOptions, Model, OutputPolicy, Quant, Result, bit1,
    splat,
};

/// Explains the delay when loading a model starts a quantization job.
const CALIBRATION_NOTE: &str = "calibrating, which takes minutes; the result is cached (--calibrate none skips this)";

/// A format that a float model can be quantized to.
#[derive(Clone, Copy, ValueEnum)]
pub enum QuantFormat {
    /// 4.5 bits per weight
    Nvfp4,
    /// 3.25 bits per weight
    Nf3,
    /// 8.5 bits per weight
    Int8,
    /// Mixed formats, chosen by measured sensitivity; without a budget, NF3 for three quarters of the experts
    Hybrid,
}

impl QuantFormat {
    pub fn to_quant(self) -> Quant {
        match self {
            Self::Nvfp4 => Quant::Nvfp4,
            Self::Nf3 => Quant::Nf3,
            Self::Int8 => Quant::Int8,
            Self::Hybrid => Quant::Hybrid,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum ActivationFormat {
    Nvfp4,
}

/// Speculative decoding speeds up generation and never changes its output.
#[derive(Args)]
pub struct SpeculationArguments {
    /// A draft model for speculative decoding: a much smaller model with the same tokenizer
    #[arg(long, value_name = "MODEL", help_heading = "Speculation")]
    pub draft: Option<String>,
    /// Disable speculative decoding, which by default drafts tokens from n-grams in the context and with the
    /// model's multi-token prediction head
    #[arg(long, conflicts_with = "draft", help_heading = "Speculation")]
    pub no_speculation: bool,
}

/// Which existing file an output may replace.
#[derive(Args)]
pub struct ReplacementArguments {
    /// Replace an existing output file even if it is of another kind; an input is never replaced
    #[arg(long)]
    force: bool,
}

impl ReplacementArguments {
    pub fn build_output_policy(&self) -> OutputPolicy {
        OutputPolicy::default().with_force(self.force)
    }
}

/// A model, and how to load it.
#[derive(Args)]
pub struct ModelArguments {
    /// A Hugging Face repository (owner/name, or owner/name:TYPE for GGUF), a directory, or a GGUF or BIT1 file
    pub model: String,
    /// Merge a PEFT LoRA adapter, given as a repository or a directory, into the model while loading it
    #[arg(long, value_name = "ADAPTER", help_heading = "Model")]
    lora: Option<String>,
    /// Quantize a float model while loading it
    #[arg(long, value_name = "FORMAT", ignore_case = true, help_heading = "Model")]
    quant: Option<QuantFormat>,
    /// Calibrate --quant once, on text that the model generates (self) or on a file, and cache the result; none is
    /// round-to-nearest [default: self for nf3 and hybrid, otherwise none]
    #[arg(long, value_name = "self|FILE|none", requires = "quant", help_heading = "Model")]
    #[arg(value_parser = parse_calibration)]
    calibrate: Option<Calibration>,
    /// Use float32 activations and exactly dequantized weights
    #[arg(long, help_heading = "Model")]
    precise: bool,
    /// The precision of the KV cache; auto uses 8 bits if their error, measured while loading, is small [default: auto]
    #[arg(long, value_name = "auto|8bit|16bit", conflicts_with = "precise", help_heading = "Model")]
    kv_cache: Option<KvCachePrecision>,
    /// Also quantize activations with the checkpoint's input_scale, as Blackwell GPUs do; this is slow
    #[arg(long, value_name = "FORMAT", ignore_case = true, help_heading = "Model")]
    activations: Option<ActivationFormat>,
    /// The memory budget, such as 12GB; experts are evicted to stay within it [default: the free memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_count, help_heading = "Model")]
    memory: Option<usize>,
    #[command(flatten)]
    pub device: DeviceArguments,
}

impl ModelArguments {
    pub fn build_load_options(&self) -> Result<LoadOptions> {
        Ok(LoadOptions {
            lora: self.lora.clone(),
            quant: self.quant.map(QuantFormat::to_quant),
            calibration: self.calibrate.clone(),
            nvfp4_activations: self.activations.is_some(),
            memory_budget: self.memory,
            kv_cache: self.kv_cache.unwrap_or_default(),
            progress: Some(terminal::ProgressDisplay::new().with_quantization_note(CALIBRATION_NOTE).into_callback()),
            ..self.device.build_load_options()?.with_precise(self.precise)
        })
    }

    /// Adds the files that loading the model reads to the inputs of `policy`.
    pub fn protect_inputs(&self, policy: OutputPolicy) -> OutputPolicy {
        let policy = self.lora.iter().fold(policy.with_model(&self.model), OutputPolicy::with_model);
        match &self.calibrate {
            Some(Calibration::File(path)) => policy.with_inputs([path]),
            _ => policy,
        }
    }

    /// Builds the options for a kind of model that cannot be quantized. `model_kind` names it in errors.
    pub fn build_unquantized_options(&self, model_kind: &str) -> Result<LoadOptions> {
        reject_flags(model_kind, &[("--quant", self.quant.is_some())])?;
        self.reject_decoder_flags(model_kind)?;
        self.build_load_options()
    }

    /// Builds the options for a kind of model that cannot be quantized and runs only on the CPU.
    pub fn build_cpu_only_options(&self, model_kind: &str) -> Result<CpuOptions> {
        reject_flags(model_kind, &[("--device gpu", self.device.kind() != DeviceKind::Cpu)])?;
        Ok(self.build_unquantized_options(model_kind)?.cpu)
    }

    fn reject_decoder_flags(&self, model_kind: &str) -> Result<()> {
        reject_flags(
            model_kind,
            &[
                ("--lora", self.lora.is_some()),
                ("--activations", self.activations.is_some()),
                ("--memory", self.memory.is_some()),
                ("--kv-cache", self.kv_cache.is_some()),
            ],
        )
    }

    /// Loads the model if it is a BIT1 file.
    pub fn load_bit1(&self) -> Result<Option<bit1::Model>> {
        if !bit1::is_model_file(&self.model) {
            return Ok(None);
        }
        bit1::Model::load(&self.model, &self.build_cpu_only_options("BIT1")?).map(Some)
    }

    /// Opens the model if it is a splat model.
    pub fn open_splat(&self) -> Result<Option<splat::Model>> {
        if !splat::Model::is_splat_model(&self.model) {
            return Ok(None);
        }
        reject_flags("splat", &[("--calibrate", self.calibrate.is_some())])?;
        self.reject_decoder_flags("splat")?;
        crate::cli::splat::open_model(&self.model, None, self.quant).map(Some)
    }

    /// Loads the language model with `options`, and reports when a cached calibration is used.
    pub fn load_with<D: Backend>(&self, options: &LoadOptions) -> Result<Model<D>> {
        let model = Model::load_on(&self.model, options)?;
        if model.is_cached() {
            terminal::print_note(format_args!("using the calibrated model in {}", model.path().display()));
        }
        Ok(model)
    }
}

/// Rejects flags that do not apply to `model_kind`. Each entry of `flags` is a name and whether the flag was given.
pub fn reject_flags(model_kind: &str, flags: &[(&str, bool)]) -> Result<()> {
    match flags.iter().find(|(_, is_given)| *is_given) {
        Some((name, _)) => Err(Error::Input(format!("{name} does not apply to a {model_kind} model"))),
        None => Ok(()),
    }
}

/// If the library's `error` ends with `hint`, appends the `flag` that follows the hint's advice.
pub fn append_flag_to_hint(mut error: Error, hint: &str, flag: &str) -> Error {
    if let Error::File { message, .. } = &mut error
        && message.ends_with(hint)
    {
        *message += &format!(" with {flag}");
    }
    error
}

pub fn parse_calibration(text: &str) -> Result<Calibration, Infallible> {
    Ok(Calibration::from_argument(text.into()))
}

pub fn parse_byte_count(text: &str) -> Result<usize, String> {
    let byte_count = parse_size::parse_size(text).ok().and_then(|byte_count| byte_count.try_into().ok());
    byte_count.ok_or_else(|| "expected a number and a unit, such as 600MB, 1.5GB or 8GiB".into())
}
