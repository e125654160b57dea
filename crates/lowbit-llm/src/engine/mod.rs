//! Continuous batching: a scheduler thread that runs the requests of any number of callers together.

mod events;
mod handle;
mod health;
mod prefix_cache;
mod queue;
mod request;
mod scheduler;
mod stats;
mod submission;
#[cfg(test)]
mod tests;

pub use events::{Event, EventReceiver};
pub use handle::{Engine, EngineOptions};
pub use stats::EngineStats;
pub use submission::{CacheScope, SubmissionOptions};
