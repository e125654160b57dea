//! BIT1: a byte-level language model whose weights and activations are single bits.
//!
//! A [`Model`] is immutable, so threads can share it. It continues one prompt as a [`Generation`], or many prompts as a
//! [`Batch`]. Greedy decoding uses only integer arithmetic.

#![forbid(unsafe_code)]

mod batch;
mod file;
mod forward;
mod generation;
mod layer;
mod linear;
mod model;
mod sampling;
mod score;
mod shape;
mod weights;

pub use batch::Batch;
pub use file::is_model_file;
pub use generation::Generation;
pub use linear::{Linear, pack_rows};
pub use model::Model;
pub use sampling::LOGIT_UNITS_PER_NAT;
pub use shape::Shape;
pub use weights::{LayerWeights, MAGIC, Weights};
