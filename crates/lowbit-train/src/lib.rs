//! CPU training of binary neural networks, whose weights and activations are single bits.
//!
//! The forward pass is binarized from the first step, so it computes exactly the model that is saved. Only the backward
//! pass is smooth: it uses surrogate gradients for the sign function.

#![forbid(unsafe_code)]

mod autograd;
pub mod bit1;
mod checkpoint;
pub mod fanout;
mod kernels;
mod parameter;
mod schedule;

pub use schedule::TrainingBudget;
