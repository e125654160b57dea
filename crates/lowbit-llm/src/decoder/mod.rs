//! The decoder: immutable weights on a device, and a step that advances a batch of sequences.

mod activations;
mod batch;
mod budget;
mod expert_cache;
mod feed_forward;
mod forward;
mod gqa;
mod kv_probe;
mod layer;
mod layer_loader;
mod layer_ops;
mod load;
mod matrix_loader;
mod mla;
mod mlp;
mod model;
mod moe;
mod output_projection;
mod rms_norm;
mod rope_tables;
mod step;
mod sublayer_inputs;
mod sublayer_runner;
mod token_mixer;

pub(crate) use batch::validate_token_ids;
pub use batch::{BatchEntry, Phase};
pub(crate) use budget::to_megabytes;
pub use expert_cache::ExpertCacheStats;
pub use load::DecoderOptions;
pub use model::Decoder;
pub use rms_norm::compute_mean_square;
pub use sublayer_runner::SublayerRunner;
