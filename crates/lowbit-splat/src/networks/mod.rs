//! The networks, written against [`VisionOps`](lowbit_compute::VisionOps). Every dimension is read from the tensors'
//! shapes.
//!
//! A network that runs only once loads each layer, runs it and drops it, which bounds peak memory.

pub mod affine;
pub mod decoders;
pub mod denoiser;
pub mod dino;
pub mod embeddings;
pub mod host;
pub mod layers;
pub mod loader;
pub mod matte;
pub mod transformer;
pub mod vae;
