//! Resume checkpoints: the state of a long computation, saved atomically to one file so that a later run continues it.
//!
//! [`ResumeCheckpoint`] implements saving, loading, removal and error reporting for the quantizer, the splat pipeline
//! and the trainers. Its file has one of two layouts, and both are stored formats:
//!
//! - The raw layout (`save_state` and `load_state`) is for a checkpoint in a [`StagingDirectory`], which records
//!   the job's fingerprint. Its buffers can be gigabytes of hidden states, so they are streamed without a copy.
//! - The safetensors layout (`save_tensors` and `load_tensors`) is for a checkpoint among the user's files. It contains
//!   its own [`Fingerprint`], and other tools can read it, as the export of a fan-out checkpoint does.
//!
//! [`StagingDirectory`]: crate::StagingDirectory

mod file;
mod raw_layout;
mod safetensors_layout;
mod stable_hasher;

pub use file::ResumeCheckpoint;
pub use raw_layout::SavedState;
pub use safetensors_layout::{Fingerprint, LoadOutcome, SavedTensors};
pub use stable_hasher::StableHasher;
