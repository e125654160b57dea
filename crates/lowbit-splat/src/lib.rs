//! Reconstructs 3D Gaussian splats from one photograph, with Idol, Idol Turbo or TripoSplat.
//!
//! A [`Model`] holds only its open files. A run loads each layer when it is needed, and keeps at most one stage in
//! memory.

#![forbid(unsafe_code)]

mod component;
mod config;
mod fingerprint;
mod license;
mod model;
mod networks;
mod noise;
mod options;
mod photo;
mod pipeline;
mod progress;
mod quantize;
mod resume;
mod sampler;
mod splats;
#[cfg(test)]
mod tests;
mod variant;
mod workload;

pub use license::License;
pub use model::Model;
pub use options::{MAX_GAUSSIAN_COUNT, MAX_STEP_COUNT, Options};
pub use photo::{MAX_ASPECT_RATIO, MAX_PIXEL_COUNT, Photo};
pub use resume::RESUME_FILE_KIND;
pub use splats::{Camera, FileFormat, Gaussian, PREVIEW_FILE_KIND, Splats};
pub use variant::Variant;
pub use workload::Workload;
