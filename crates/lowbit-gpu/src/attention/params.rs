//! The parameters that both paged attention kernels take.

use cubecl::prelude::*;

use super::merge::{AttentionOutput, AttentionOutputArgs};
use super::metadata::{AttentionMetadata, AttentionMetadataArgs};
use crate::launch::kernel_params;

/// A key count that no sequence reaches. It must not exceed 2^31, because the causal mask of the tensor-core kernel
/// relies on a negative distance wrapping around to at least the window size.
pub const UNLIMITED_KEYS: usize = 1 << 31;

kernel_params! {
    pub struct AttentionParams / AttentionArgs {
        metadata: AttentionMetadata / AttentionMetadataArgs,
        /// `[tokens, heads, head_dim]`
        queries: Box<[f32]>,
        kv_cache: Box<[u32]>,
        /// The maximum number of keys that a query attends to, or [`UNLIMITED_KEYS`].
        sliding_window: usize,
        /// The softmax scale times log2(e), since the kernels exponentiate in base 2.
        scale_log2: f32,
        output: AttentionOutput / AttentionOutputArgs,
    }
}
