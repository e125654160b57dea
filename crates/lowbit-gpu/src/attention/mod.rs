//! Attention kernels.
//!
//! Causal attention has three stages: normalize and rotate the heads while writing the KV cache, attend to each KV
//! split, and merge the splits.

pub mod bidirectional;
mod bidirectional_f32;
mod bidirectional_mma;
mod block_indexer;
pub mod gqa;
mod head_copy;
pub mod indexer;
pub mod kv_layout;
mod merge;
pub mod metadata;
pub mod mla;
mod norm_rope;
mod output_gate;
mod paged_f32;
mod paged_mma;
mod params;
mod qkv;

use crate::buffer::{Buffer, ScratchBuffer};
use indexer::Selection;
use metadata::AttentionBatch;

/// Scratch memory for attention.
#[derive(Default)]
pub struct AttentionWorkspace {
    /// The metadata of a bidirectional attention. That of causal attention belongs to its step.
    bidirectional_batch: AttentionBatch,
    queries: Buffer,
    /// The partial results of KV splits. An indexer also keeps its scores here, before attention runs.
    partials: ScratchBuffer,
    /// The selection of a block indexer, which no other layer reuses.
    block_selection: Selection,
    /// The keys and values of a bidirectional attention, in the paged layout.
    packed_kv: ScratchBuffer,
}
