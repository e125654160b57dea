//! The options for loading a model.

use std::path::PathBuf;

use lowbit_compute::CpuOptions;
use lowbit_formats::ProgressCallback;
use lowbit_llm::{KvCachePrecision, Quant};
use lowbit_quantize::{Calibration, Recipe};

/// How to load a model.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// A PEFT LoRA adapter, as a directory or a Hugging Face repository, to merge into the weights while they load.
    pub lora: Option<String>,
    /// The format to quantize a float model to while it loads.
    pub quant: Option<Quant>,
    /// The calibration text for `quant`. Calibration runs once, and its result is stored in `cache_directory`.
    ///
    /// By default NF3 and hybrids calibrate on text that the model generates, and other formats use round-to-nearest.
    pub calibration: Option<Calibration>,
    /// Where calibrated models are stored. The default is `LOWBIT_CACHE`, or `lowbit` in the user's cache directory.
    pub cache_directory: Option<PathBuf>,
    /// Whether to quantize each NVFP4 matrix's activations with its `input_scale`, as Blackwell GPUs do. It is slow.
    pub nvfp4_activations: bool,
    /// The budget in bytes for weights, activations and a step's KV caches. Routed experts are evicted to stay within
    /// it. The default is the device's free memory.
    pub memory_budget: Option<usize>,
    /// The precision of the KV cache. By default it is 8 bits only if their measured error is small.
    pub kv_cache: KvCachePrecision,
    /// A much smaller model with the same tokenizer, for speculative decoding. It never changes the output. A float
    /// draft model is quantized to 8 bits.
    pub draft: Option<String>,
    /// Whether to download a Hub model that has no usable tokenizer, for a caller that passes only token IDs.
    pub skip_tokenizer_check: bool,
    /// The CPU's thread count, instruction set and precision.
    pub cpu: CpuOptions,
    /// The GPU's index, instruction set and precision, for a model that is loaded on one.
    #[cfg(feature = "gpu")]
    pub gpu: crate::GpuOptions,
    /// Receives the progress of downloads and of quantization, and can cancel either.
    pub progress: Option<ProgressCallback>,
}

impl LoadOptions {
    /// Sets precise mode for every kind of device.
    pub fn with_precise(mut self, precise: bool) -> Self {
        self.cpu.precise = precise;
        #[cfg(feature = "gpu")]
        {
            self.gpu.precise = precise;
        }
        self
    }

    /// Returns the recipe for quantizing at load time, or `None` if the model is loaded as stored.
    pub(crate) fn build_recipe(&self) -> Option<Recipe> {
        let quant = self.quant?;
        let needs_calibration = matches!(quant, Quant::Nf3 | Quant::Hybrid);
        let default_calibration = if needs_calibration { Calibration::Own } else { Calibration::None };
        Some(Recipe::new(quant, self.calibration.clone().unwrap_or(default_calibration)))
    }
}
