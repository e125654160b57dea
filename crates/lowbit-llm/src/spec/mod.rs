//! The architecture of a model as data: its sizes and options for each layer, and the names of its tensors.

mod feed_forward;
mod gqa;
mod hyper_connection;
mod layer;
mod mla;
mod mlp;
mod model;
mod moe;
mod mtp;
mod ngram_embedding;
mod per_layer_embedding;
mod recurrent;
mod rope;
mod tensor_layout;
mod tensor_table;
mod token_mixer;

pub use feed_forward::FeedForward;
pub use gqa::{BlockIndexerSpec, GqaSpec};
pub use hyper_connection::{HyperConnectionSite, HyperConnectionSpec, HyperConnectionTensor};
pub use layer::{LayerSpec, NormSpec, Sublayer};
pub use mla::{IndexerSpec, MlaSpec};
pub use mlp::MlpSpec;
pub use model::ModelSpec;
pub use moe::{LatentExpertsSpec, MoeSpec};
pub use mtp::{MtpPrefixes, MtpSpec, MtpTensor};
pub use ngram_embedding::{NgramEmbeddingSpec, NgramHash, NgramTensor};
pub use per_layer_embedding::{PerLayerEmbeddingSpec, PerLayerTensor};
pub use recurrent::{ConvolutionSpec, GatedDeltaSpec, Mamba2Spec, RecurrentSpec, RecurrentTensor, ShortConvSpec};
pub use rope::{Rope, RopeSource};
pub use tensor_layout::{Alias, FusedRows, Fusion, GgufTransform, Stacking, StorageLayout};
pub use tensor_table::{
    MlpProjection, TensorId, TensorName, TensorRole, TensorTable, parse_layer_index, replace_layer_prefix,
};
pub use token_mixer::TokenMixer;
