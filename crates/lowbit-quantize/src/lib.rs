//! Post-training quantization of language models, and evaluation of its accuracy.
//!
//! A [`QuantizationJob`] runs these steps:
//!
//! 1. `dataset` reads or generates the calibration text.
//! 2. For the hybrid format, `sensitivity` estimates each matrix's effect on the KL divergence, and `bit_allocation`
//!    assigns its format.
//! 3. `calibration` accumulates Hessians one sublayer at a time, and `gptq` quantizes each matrix. Without calibration,
//!    the weights are quantized with round-to-nearest (RTN).
//! 4. `export` optionally converts the result to another engine's [`Dialect`].
//! 5. `evaluation` measures the KL divergence from the source model.

#![forbid(unsafe_code)]

mod bit_allocation;
mod calibration;
mod dataset;
mod dialect;
mod evaluation;
mod export;
mod gptq;
mod job;
mod metadata_files;
mod model_card;
mod recipe;
mod report;
mod runner;
mod sensitivity;
mod statistics;
mod tensors;
mod weights_writer;

pub use dialect::Dialect;
pub use evaluation::{EvalChunks, EvalMetrics, ReferenceMetrics};
pub use job::{ContentFingerprint, MetadataFingerprint, QuantizationJob};
pub use recipe::{Budget, Calibration, Effort, Recipe};
pub use report::{Report, TensorNote};
