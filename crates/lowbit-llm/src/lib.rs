//! Language-model inference: model families, the decoder, KV cache state, speculative decoding and the scheduler.
//!
//! A file in `families` maps a model's `config.json` to a [`ModelSpec`] and names its tensors. [`ModelFiles`] finds
//! those tensors in a checkpoint, and [`Decoder`] loads them and runs forward passes over batches of [`Sequence`]s.
//! [`Generation`] generates text for one request, and [`Engine`] for many with continuous batching.

#![forbid(unsafe_code)]

mod config;
mod decoder;
mod engine;
mod families;
mod generation;
mod gguf;
mod spec;
mod state;
mod sublayer;
mod weights;

pub use decoder::{BatchEntry, Decoder, DecoderOptions, ExpertCacheStats, Phase, SublayerRunner, compute_mean_square};
pub use engine::{CacheScope, Engine, EngineOptions, EngineStats, Event, EventReceiver, SubmissionOptions};
pub use generation::{
    GeneratedToken, Generation, Logprobs, RequestKvCache, SpeculationCosts, SpeculativeDecoder, Usage,
};
pub use spec::{
    BlockIndexerSpec, ConvolutionSpec, FeedForward, GatedDeltaSpec, GgufTransform, GqaSpec, HyperConnectionSite,
    HyperConnectionSpec, HyperConnectionTensor, IndexerSpec, LatentExpertsSpec, LayerSpec, Mamba2Spec, MlaSpec,
    MlpProjection, MlpSpec, ModelSpec, MoeSpec, MtpTensor, NgramEmbeddingSpec, NgramHash, NgramTensor, NormSpec,
    PerLayerEmbeddingSpec, PerLayerTensor, RecurrentSpec, RecurrentTensor, Rope, ShortConvSpec, Sublayer, TensorId,
    TensorRole, TensorTable, TokenMixer,
};
pub use state::{KvCachePrecision, Sequence};
pub use sublayer::{ActivationSource, HiddenStates, SharedInputGroup, SublayerId};
pub use weights::{
    Adapter, ExportedTensor, GgufDescription, ModelFiles, Quant, SettingTensor, Tensor, TensorKind, TensorTotals,
    WeightSummary,
};
