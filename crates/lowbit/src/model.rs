//! Opens a language model by name, and loads it on a device.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use lowbit_compute::Cpu;
use lowbit_formats::{Error, Format, ProgressCallback, Result, WeightSource};
use lowbit_llm::{
    Adapter, Decoder, DecoderOptions, Engine, EngineOptions, ModelFiles, Phase, Quant, Sequence, SpeculativeDecoder,
};
use lowbit_storage::hub::{self, RemoteModel};
use lowbit_text::{ChatTemplate, SamplingParams, Tokenizer};

use crate::preflight::check_remote_model;
use crate::{Backend, LoadOptions, Session, quantization};

/// A loaded language model.
pub struct Model<D: Backend = Cpu> {
    /// The requested model. It supplies the tokenizer, the templates and the sampling defaults even if the weights are
    /// cached, since an earlier release may have copied fewer of those files.
    files: ModelFiles,
    /// The calibrated copy that the weights were loaded from, if any.
    cached_directory: Option<PathBuf>,
    pub(crate) decoder: Arc<SpeculativeDecoder<D>>,
    /// The tokenizer and the template are loaded on first use, since computing logits needs neither.
    tokenizer: OnceLock<Tokenizer>,
    template: OnceLock<Option<ChatTemplate>>,
}

/// Opens a model's files without reading its weights, after downloading them if necessary.
///
/// `model` is a directory, a file in a model directory, a GGUF file, or a Hugging Face repository: `owner/name`, with
/// an optional `:TYPE` that selects a GGUF file and an optional `@revision`. If it is a PEFT adapter, the result is
/// its base model with the adapter merged.
pub fn open_model_files(model: &str, progress: Option<ProgressCallback>) -> Result<ModelFiles> {
    resolve_model_files(model, &LoadOptions { progress, skip_tokenizer_check: true, ..LoadOptions::default() })
}

/// Like [`open_model_files`], with the adapter, the progress callback and the tokenizer check of `options`.
pub(crate) fn resolve_model_files(model: &str, options: &LoadOptions) -> Result<ModelFiles> {
    if lowbit_bit1::is_model_file(model) {
        let message = "this is a BIT1 model, which only run, eval, bench and inspect accept (in Rust, lowbit::bit1)";
        return Err(Error::file(model, message));
    }
    if lowbit_fanout::is_model_file(model) {
        let message = "this is a B1FO model, which only fanout run, bench and inspect accept (in Rust, lowbit::fanout)";
        return Err(Error::file(model, message));
    }

    // An unsupported adapter is reported before the model is downloaded.
    let open_adapter = |name| Adapter::open(&hub::resolve_adapter(name, options.progress.clone())?);
    let adapter = options.lora.as_deref().map(open_adapter).transpose()?;
    let path = resolve_model_path(model, options)?;
    let files = if hub::is_adapter(&path) { open_adapted_model(&path, options)? } else { ModelFiles::open(&path)? };
    match adapter {
        Some(adapter) => files.with_adapter(&adapter),
        None => Ok(files),
    }
}

fn resolve_model_path(model: &str, options: &LoadOptions) -> Result<PathBuf> {
    let validate = |remote_model: RemoteModel| check_remote_model(model, remote_model, !options.skip_tokenizer_check);
    hub::resolve_model(model, options.progress.clone(), &validate)
}

/// Opens the base model that the adapter in `adapter_directory` names, and merges the adapter into it.
fn open_adapted_model(adapter_directory: &Path, options: &LoadOptions) -> Result<ModelFiles> {
    const HINT: &str = "name the base model, and pass this directory as its adapter";
    let adapter = Adapter::open(adapter_directory)?;
    let Some(base_model) = &adapter.base_model else {
        return Err(Error::file(adapter_directory, format!("the adapter has no base_model_name_or_path; {HINT}")));
    };
    let path = resolve_model_path(base_model, options).map_err(|error| match error {
        Error::File { .. } => Error::File {
            path: adapter_directory.into(),
            message: format!("the adapter's base model cannot be opened: {error}; {HINT}"),
            source: Some(error.into()),
        },
        _ => error,
    })?;
    ModelFiles::open(&path)?.with_adapter(&adapter)
}

impl Model {
    /// Loads a model on the CPU. [`open_model_files`] describes the forms of `model`.
    pub fn load(model: &str, options: &LoadOptions) -> Result<Self> {
        Self::load_on(model, options)
    }
}

impl<D: Backend> Model<D> {
    /// Loads a model on a device of type `D`, which also runs any calibration. CPU threads read the files.
    pub fn load_on(model: &str, options: &LoadOptions) -> Result<Self> {
        let device = Arc::new(D::open(options)?);
        let loader_pool = options.cpu.build_rayon_pool()?;
        let files = resolve_model_files(model, options)?;
        let cached_files = quantization::open_calibrated_copy::<D>(model, &files, options)?;

        let decoder_options = DecoderOptions {
            quant: options.quant.filter(|_| cached_files.is_none()),
            quantizes_activations: options.nvfp4_activations,
            memory_budget: options.memory_budget,
            kv_cache: options.kv_cache,
            skips_mtp_head: options.draft.is_some(),
        };
        let decoder = loader_pool.install(|| -> Result<_> {
            let load_draft = |name| load_draft_model(&device, name, &files, options);
            let draft = options.draft.as_deref().map(load_draft).transpose()?;
            let target = Decoder::load(device, cached_files.as_ref().unwrap_or(&files), decoder_options)?;
            Ok(Arc::new(SpeculativeDecoder::new(target, draft)))
        })?;
        let cached_directory = cached_files.map(|cached_files| cached_files.path);
        Ok(Self { files, cached_directory, decoder, tokenizer: OnceLock::new(), template: OnceLock::new() })
    }

    /// Starts a scheduler thread that runs requests with continuous batching and prefix caching.
    pub fn engine(&self, options: EngineOptions) -> Result<Engine> {
        Engine::start(self.decoder.clone(), self.tokenizer()?, options)
    }

    /// Starts a session with an empty KV cache.
    pub fn session(&self) -> Session<'_, D> {
        Session::new(self)
    }

    /// Computes the logits of every token of one sequence, `[token_count, vocab_size]`. It needs no tokenizer.
    pub fn compute_logits(&self, token_ids: &[u32], phase: Phase) -> Result<Vec<f32>> {
        let mut sequence = Sequence::default();
        if phase == Phase::Prefill {
            self.decoder().run_sequence(&mut sequence, token_ids, phase, token_ids.len())?;
            return Ok(sequence.logits().to_vec());
        }

        let max_context_length = self.decoder().spec().max_context_length;
        if token_ids.len() > max_context_length {
            return Err(Error::ContextExceeded { token_count: token_ids.len(), max_context_length });
        }
        let mut logits = Vec::new();
        for &token_id in token_ids {
            self.decoder().run_sequence(&mut sequence, &[token_id], phase, 1)?;
            logits.extend(sequence.logits());
        }
        Ok(logits)
    }

    /// Returns the model's tokenizer.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        get_or_try_init(&self.tokenizer, || self.files.load_tokenizer())
    }

    /// Returns the model's chat template, or an error for a base model that has none.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        let message = "the model has no chat template, so it can only continue raw text";
        self.find_chat_template()?.ok_or_else(|| Error::file(&self.files.path, message))
    }

    /// Returns the model's chat template, or `None` for a base model that has none.
    pub fn find_chat_template(&self) -> Result<Option<&ChatTemplate>> {
        get_or_try_init(&self.template, || self.files.load_chat_template()).map(Option::as_ref)
    }

    /// Reads the sampling parameters that the model's publisher recommends.
    pub fn load_sampling_defaults(&self) -> Result<SamplingParams> {
        self.files.load_sampling_defaults()
    }

    /// Returns the decoder, which gives token-level access and the model's dimensions.
    pub fn decoder(&self) -> &Decoder<D> {
        &self.decoder.target
    }

    /// Returns whether the weights are a cached, calibrated copy of the requested model.
    pub fn is_cached(&self) -> bool {
        self.cached_directory.is_some()
    }

    /// Returns the directory or GGUF file that the weights were loaded from.
    pub fn path(&self) -> &Path {
        self.cached_directory.as_deref().unwrap_or(&self.files.path)
    }
}

fn load_draft_model<D: Backend>(
    device: &Arc<D>,
    name: &str,
    target_files: &ModelFiles,
    options: &LoadOptions,
) -> Result<Decoder<D>> {
    let files = resolve_model_files(name, &LoadOptions { lora: None, ..options.clone() })?;
    if !files.load_tokenizer()?.has_compatible_vocabulary(&target_files.load_tokenizer()?) {
        return Err(Error::file(&files.path, "a draft model needs the same tokenizer as the target model"));
    }
    // Packed integers are read as floats, but load in a smaller format than Int8.
    let is_float = files
        .list_tensors(None, false)?
        .iter()
        .all(|tensor| tensor.stored.info().format.is_float() && !matches!(tensor.info.format, Format::BlockQuant(_)));
    let decoder_options =
        DecoderOptions { quant: is_float.then_some(Quant::Int8), skips_mtp_head: true, ..DecoderOptions::default() };
    Decoder::load(device.clone(), &files, decoder_options)
}

/// Equivalent to `OnceLock::get_or_try_init`, which is unstable.
fn get_or_try_init<T>(cell: &OnceLock<T>, initialize: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => initialize().map(|value| cell.get_or_init(|| value)),
    }
}
