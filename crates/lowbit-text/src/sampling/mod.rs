//! Samples the next token from logits, with the semantics of transformers' logits processors.

mod entropy;
mod params;
mod penalty;
mod processor;
mod request_sampler;
mod sampler;
mod stopping;

pub(crate) use params::PENALTY_RANGE;
pub use params::SamplingParams;
pub use request_sampler::RequestSampler;
pub use sampler::Sampler;
pub use stopping::StoppingCriteria;
