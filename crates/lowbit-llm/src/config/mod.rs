//! Shared parsers with which a model family reads `config.json` as transformers does.
//!
//! A setting that would change the arithmetic is either applied or rejected by name.

mod decoder_config;
mod dual_chunk;
mod family;
mod gguf_architecture;
mod gqa;
mod layer_types;
mod mla;
mod moe;
mod ngram_embedding;
mod recurrent;
mod rope;
mod rope_keys;
mod wrapper;

pub use decoder_config::{DecoderConfig, Defaults, FULL_ATTENTION, SLIDING_ATTENTION, read_sliding_window};
pub use family::Family;
pub use gguf_architecture::{GgufArchitecture, GgufExport, GgufFeature};
pub use layer_types::{LINEAR_ATTENTION, MLP_LAYER, MOE_LAYER, SHORT_CONV};
pub use mla::read_mla;
pub use moe::{SigmoidRoutingDefaults, read_moe, read_sigmoid_moe};
pub use ngram_embedding::{NGRAM_HEAD_SIZES_KEY, NGRAM_MULTIPLIERS_KEY, NGRAM_ROW_COUNT_KEY};
pub use recurrent::{GATED_DELTA_KEYS, GATED_DELTA_LAYER_TYPES, Mamba2Keys, ScanKeys, SizeKey};
pub use rope::{LONGROPE_TYPE, ORIGINAL_CONTEXT_KEY, PROPORTIONAL_TYPE, read_rope_type};
pub use rope_keys::{read_rope_parameters, replace_rope_parameters, split_rope_by_layer_type};
pub use wrapper::Wrapper;
