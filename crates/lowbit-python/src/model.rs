//! `lowbit.Model`: a language model.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use lowbit::{
    Calibration, ChatParser, Cpu, Engine, EngineOptions, GenerateOptions, GenerateOverrides, Gpu, LoadOptions, Message,
    OpenAiMessage, Phase, Prompt, SamplingParams,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::Deserialize;

use crate::chat::ChatSettings;
use crate::convert::{
    DeviceKind, FloatArray, build_load_options, deserialize_value, parse_quant, to_model_name, to_numpy,
};
use crate::error::to_python_error;
use crate::stream::Stream;
use crate::worker::run_interruptible;

enum LoadedModel {
    Cpu(Box<lowbit::Model<Cpu>>),
    Gpu(Box<lowbit::Model<Gpu>>),
}

/// Evaluates `$body` with `$model` bound to the model in a [`LoadedModel`], whatever its device type.
macro_rules! with_model {
    ($loaded:expr, |$model:ident| $body:expr) => {
        match &*$loaded {
            LoadedModel::Cpu($model) => $body,
            LoadedModel::Gpu($model) => $body,
        }
    };
}

/// A language model, loaded by Hugging Face name or by path. Threads can share it, and their requests are batched.
#[pyclass(frozen, module = "lowbit")]
pub struct Model {
    loaded: Arc<LoadedModel>,
    sampling_defaults: SamplingParams,
    /// Started on first use, since computing logits needs no tokenizer.
    engine: OnceLock<Engine>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a prompt must be a string, token IDs, or messages with a role and content")]
enum PromptInput {
    Text(String),
    TokenIds(Vec<u32>),
    Messages(Vec<OpenAiMessage>),
}

/// A prompt that is ready to be submitted. Only a list of messages has a parser.
struct PreparedPrompt {
    prompt: Prompt,
    options: GenerateOptions,
    parser: Option<ChatParser>,
}

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (
        model, *, lora=None, quant=None, calibrate=None, draft=None, device="cpu", threads=None, precise=false,
        kv_cache="auto"
    ))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        py: Python,
        model: PathBuf,
        lora: Option<PathBuf>,
        quant: Option<&str>,
        calibrate: Option<PathBuf>,
        draft: Option<PathBuf>,
        device: &str,
        threads: Option<usize>,
        precise: bool,
        kv_cache: &str,
    ) -> PyResult<Self> {
        if calibrate.is_some() && quant.is_none() {
            return Err(PyValueError::new_err("calibrate requires quant"));
        }
        let options = LoadOptions {
            lora: lora.map(to_model_name).transpose()?,
            quant: quant.map(parse_quant).transpose()?,
            calibration: calibrate.map(Calibration::from_argument),
            draft: draft.map(to_model_name).transpose()?,
            kv_cache: kv_cache.parse().map_err(to_python_error)?,
            ..build_load_options(threads, precise)
        };
        let name = to_model_name(model)?;
        let device = DeviceKind::from_name(device)?;

        run_interruptible(py, move |token| {
            let options = LoadOptions { progress: Some(token.into_progress_callback()), ..options };
            let loaded = Arc::new(match device {
                DeviceKind::Cpu => LoadedModel::Cpu(lowbit::Model::load_on(&name, &options)?.into()),
                DeviceKind::Gpu => LoadedModel::Gpu(lowbit::Model::load_on(&name, &options)?.into()),
            });
            let sampling_defaults = with_model!(loaded, |model| model.load_sampling_defaults())?;
            Ok(Self { loaded, sampling_defaults, engine: OnceLock::new() })
        })
    }

    /// Continues a string or a list of token IDs, without a chat template.
    #[pyo3(signature = (text, **settings))]
    fn generate(&self, text: &Bound<PyAny>, settings: Option<&Bound<PyDict>>) -> PyResult<String> {
        self.stream(text, settings)?.collect_text(text.py())
    }

    /// Answers a list of messages, and returns the answer's content. A string is treated as a single user message.
    #[pyo3(signature = (messages, **settings))]
    fn chat(&self, messages: &Bound<PyAny>, settings: Option<&Bound<PyDict>>) -> PyResult<String> {
        self.stream_chat(messages, settings)?.collect_text(messages.py())
    }

    /// Like `chat`, but returns the whole message, with its reasoning and its tool calls.
    #[pyo3(signature = (messages, **settings))]
    fn respond<'py>(
        &self,
        messages: &Bound<'py, PyAny>,
        settings: Option<&Bound<PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut stream = self.stream_chat(messages, settings)?;
        stream.collect_text(messages.py())?;
        stream.message(messages.py())
    }

    /// Continues a string or answers a list of messages, chunk by chunk. Dropping the stream cancels the request.
    #[pyo3(signature = (prompt, **settings))]
    fn stream(&self, prompt: &Bound<PyAny>, settings: Option<&Bound<PyDict>>) -> PyResult<Stream> {
        let py = prompt.py();
        let PreparedPrompt { prompt, options, parser } = self.prepare_prompt(prompt, &parse_settings(settings)?)?;
        let receiver = py.detach(|| self.get_or_start_engine()?.submit(&prompt, &options)).map_err(to_python_error)?;
        Ok(Stream::new(receiver, parser))
    }

    /// Runs several prompts as one batch, which is several times faster than running them sequentially.
    #[pyo3(signature = (prompts, **settings))]
    fn batch(&self, py: Python, prompts: Vec<Bound<PyAny>>, settings: Option<&Bound<PyDict>>) -> PyResult<Vec<String>> {
        let settings = parse_settings(settings)?;
        let prepared = prompts
            .iter()
            .map(|prompt| py.check_signals().and_then(|()| self.prepare_prompt(prompt, &settings)))
            .collect::<PyResult<Vec<_>>>()?;

        // Prompts that have equal options share one compiled grammar.
        let mut receivers = Vec::new();
        for group in prepared.chunk_by(|left, right| left.options == right.options) {
            let prompts = Vec::from_iter(group.iter().map(|prepared| prepared.prompt.clone()));
            let submitted = py.detach(|| self.get_or_start_engine()?.submit_all(&prompts, &group[0].options, 1));
            receivers.extend(submitted.map_err(to_python_error)?);
        }
        receivers.into_iter().map(|receiver| Stream::new(receiver, None).collect_text(py)).collect()
    }

    /// Returns the prompt token IDs of a string or a list of messages.
    #[pyo3(signature = (prompt, **settings))]
    fn encode(&self, prompt: &Bound<PyAny>, settings: Option<&Bound<PyDict>>) -> PyResult<Vec<u32>> {
        Ok(self.prepare_prompt(prompt, &parse_settings(settings)?)?.prompt.token_ids().into())
    }

    /// Returns the text of a list of token IDs.
    fn decode(&self, ids: Vec<u32>) -> PyResult<String> {
        let tokenizer = with_model!(self.loaded, |model| model.tokenizer());
        tokenizer.and_then(|tokenizer| tokenizer.decode(&ids)).map_err(to_python_error)
    }

    /// Returns the logits of every token, as an array of shape `[token_count, vocab_size]`.
    fn logits<'py>(&self, py: Python<'py>, ids: Vec<u32>) -> PyResult<FloatArray<'py>> {
        let loaded = self.loaded.clone();
        let shape = [ids.len(), with_model!(loaded, |model| model.decoder().spec().vocab_size)];
        let logits =
            run_interruptible(py, move |_| with_model!(loaded, |model| model.compute_logits(&ids, Phase::Prefill)))?;
        to_numpy(py, logits, &shape)
    }
}

impl Model {
    fn get_or_start_engine(&self) -> lowbit::Result<&Engine> {
        if let Some(engine) = self.engine.get() {
            return Ok(engine);
        }
        let options = EngineOptions { max_waiting_requests: usize::MAX, ..EngineOptions::default() };
        let engine = with_model!(self.loaded, |model| model.engine(options))?;
        Ok(self.engine.get_or_init(|| engine))
    }

    fn stream_chat(&self, messages: &Bound<PyAny>, settings: Option<&Bound<PyDict>>) -> PyResult<Stream> {
        match messages.extract::<String>() {
            Ok(text) => self.stream(&pythonize::pythonize(messages.py(), &vec![Message::user(text)])?, settings),
            Err(_) => self.stream(messages, settings),
        }
    }

    fn prepare_prompt(&self, prompt: &Bound<PyAny>, settings: &ChatSettings) -> PyResult<PreparedPrompt> {
        let input = deserialize_value(prompt)?;
        if !matches!(input, PromptInput::Messages(_)) && !settings.is_empty() {
            return Err(PyValueError::new_err("tools, reasoning and template settings need a list of messages"));
        }

        let prepared = prompt.py().detach(|| {
            let options = GenerateOverrides::from_json(settings.generation_settings.clone())?
                .apply_to_defaults(&self.sampling_defaults);
            let tokenizer = with_model!(self.loaded, |model| model.tokenizer())?;
            let token_ids = match input {
                PromptInput::Text(text) => tokenizer.encode(&text)?,
                PromptInput::TokenIds(token_ids) => token_ids,
                PromptInput::Messages(messages) => {
                    let template = with_model!(self.loaded, |model| model.chat_template())?;
                    let chat = settings.build_request(messages)?.prepare(template, tokenizer, options)?;
                    return Ok(PreparedPrompt {
                        prompt: chat.prompt,
                        options: chat.options,
                        parser: Some(chat.parser),
                    });
                }
            };
            Ok(PreparedPrompt { prompt: Prompt::Text(token_ids), options, parser: None })
        });
        prepared.map_err(to_python_error)
    }
}

fn parse_settings(settings: Option<&Bound<PyDict>>) -> PyResult<ChatSettings> {
    Ok(settings.map(|settings| deserialize_value(settings)).transpose()?.unwrap_or_default())
}
