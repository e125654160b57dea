//! The state of a sequence: its tokens, a paged KV cache for each group of attention layers, and recurrent states.
//!
//! Full-attention layers keep every page, so they can resume from any position. Sliding-window layers free pages that
//! leave the window, so they can resume only near the end of the sequence or near a snapshot. Recurrent layers can
//! resume only exactly there. A caller therefore never truncates a sequence to an arbitrary position:
//! [`Sequence::restore`] reports the position that it reached.

mod accounting;
mod cache_group;
mod page_table;
mod plan;
mod precision;
mod recurrent;
mod recurrent_pool;
mod sequence;
mod snapshots;

pub(crate) use accounting::Allocation;
pub use cache_group::ROLLBACK_TOKENS;
pub use plan::{CachePlan, CacheSlot, StateSlot};
pub use precision::KvCachePrecision;
pub use sequence::Sequence;
pub use snapshots::MAX_SPECULATIVE_STATES;
