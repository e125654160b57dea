//! Text generation: prefill, speculative decoding, sampling and detokenization.

mod draft_model;
mod drafting;
mod iterator;
mod kv_cache;
mod latency;
mod mtp;
mod mtp_cache;
#[cfg(test)]
mod mtp_tests;
mod ngram;
mod output;
mod prefill_budget;
mod prompt_scorer;
mod request;
mod snapshots;
mod speculative;
mod step_plan;

pub use iterator::Generation;
pub use kv_cache::RequestKvCache;
pub use latency::SpeculationCosts;
pub use output::{GeneratedToken, Logprobs, Usage};
pub(crate) use request::{RequestLimits, RequestState};
pub(crate) use speculative::ScheduledRequest;
pub use speculative::SpeculativeDecoder;
