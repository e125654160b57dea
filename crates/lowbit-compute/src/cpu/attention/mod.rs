//! Attention kernels: causal over a paged KV cache, and bidirectional over long or short sequences.

mod block_indexer;
pub mod causal;
pub mod index_cache;
mod inputs;
pub mod kv_layout;
mod kv_write;
pub mod quantize;
mod query_block;
pub mod softmax;
pub mod tile;
pub mod tiled;
#[cfg(target_arch = "x86_64")]
pub mod tiled_amx;
pub mod top_k;
pub mod varlen;

use crate::PAGE_TOKENS;

/// Keys are processed in splits that start at multiples of this position. The boundaries do not depend on the queries,
/// so results are batch-invariant.
const KV_SPLIT_TOKENS: usize = 4 * PAGE_TOKENS;

/// With fewer query tasks per thread than this, attention is also parallelized across KV splits.
pub const MIN_TASKS_PER_THREAD: usize = 4;
