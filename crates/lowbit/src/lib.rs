//! Runs Hugging Face language models, quantized to 4 or 3 bits, close to the hardware roofline.
//!
//! ```no_run
//! use lowbit::{GenerateOptions, LoadOptions, Message, Model, Quant};
//!
//! let options = LoadOptions { quant: Some(Quant::Nvfp4), ..LoadOptions::default() };
//! let model = Model::load("HuggingFaceTB/SmolLM2-360M-Instruct", &options)?;
//! let mut session = model.session();
//! for text in session.answer(&[Message::user("Why is the sky blue?")], &GenerateOptions::default())? {
//!     print!("{}", text?);
//! }
//! # Ok::<(), lowbit::Error>(())
//! ```
//!
//! A [`Model`] is immutable, and threads can share it. A [`Session`] holds one conversation's KV cache. An [`Engine`]
//! runs many requests with continuous batching. For token-level work, [`Model::decoder`] returns the [`Decoder`].
//!
//! [`Model::load`] uses the CPU, and `Model::<Gpu>::load_on` uses a GPU.

mod backend;
mod bench;
pub mod bit1;
mod chat_generation;
#[doc(hidden)]
pub mod cli;
pub mod fanout;
mod load_options;
mod model;
mod model_cache;
mod preflight;
mod quantization;
mod session;
pub mod splat;

pub use backend::{Backend, DeviceDescription};
pub use bench::{BenchOptions, BenchmarkResult, Throughput};
pub use chat_generation::ChatGeneration;
pub use load_options::LoadOptions;
pub use lowbit_compute::{Cpu, CpuOptions, Crew, Device, Isa, KvCacheLayout, PeakThroughput};
pub use lowbit_formats::{Error, Format, Progress, ProgressCallback, Result, Stage};
#[cfg(feature = "gpu")]
pub use lowbit_gpu::{Adapter, Gpu, GpuIsa, GpuOptions};
pub use lowbit_llm::{
    BatchEntry, CacheScope, Decoder, Engine, EngineOptions, EngineStats, Event, EventReceiver, ExpertCacheStats,
    FeedForward, GeneratedToken, Generation, GqaSpec, KvCachePrecision, LayerSpec, Logprobs, MlaSpec, MlpSpec,
    ModelFiles, ModelSpec, MoeSpec, NormSpec, Phase, Quant, Sequence, Sublayer, SubmissionOptions, TensorKind,
    TensorTotals, TokenMixer, Usage, WeightSummary,
};
pub use lowbit_quantize::{
    Budget, Calibration, Dialect, Effort, EvalChunks, EvalMetrics, Recipe, ReferenceMetrics, Report, TensorNote,
};
#[cfg(feature = "server")]
pub use lowbit_server as server;
pub use lowbit_storage::{FORCE_HINT, FileKind, OutputFile, OutputPolicy};
pub use lowbit_text::{
    ChatEvent, ChatFinish, ChatParser, ChatRequest, ChatTemplate, FinishReason, FunctionDefinition, GenerateOptions,
    GenerateOverrides, Grammar, Message, OpenAiMessage, PreparedChat, Prompt, ReasoningEffort, ResponseSchema,
    SamplingParams, Tokenizer, ToolCall, ToolChoice, ToolConfig,
};
pub use model::{Model, open_model_files};
pub use quantization::{quantize, quantize_on};
pub use session::Session;
