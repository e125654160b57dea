//! The options of a run, and their validation.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use lowbit_formats::{Error, Result};

use crate::noise::NoiseSource;

/// The maximum number of Gaussians in an object.
pub const MAX_GAUSSIAN_COUNT: usize = 1 << 20;
/// The maximum number of sampling steps.
pub const MAX_STEP_COUNT: usize = 1000;
/// The number of Gaussians per anchor in the published models.
const MIN_GAUSSIAN_COUNT: usize = 32;
const MARGIN_RANGE: RangeInclusive<f64> = 0.5..=4.0;

/// The options of [`Model::generate`](crate::Model::generate).
#[derive(Clone, Debug)]
pub struct Options {
    /// The number of sampling steps. The default is 5 for Idol Turbo, 50 for Idol and 20 for TripoSplat.
    pub step_count: Option<usize>,
    /// The number of Gaussians, which is rounded to a multiple of the 32 per anchor. The default is the number that the
    /// file at `noise_path` implies, or else 262,144.
    pub gaussian_count: Option<usize>,
    /// The side of the square crop, divided by the longer side of the subject's bounding box. The default is 1.2, and
    /// Idol's authors recommend 1.7 for photographs.
    pub margin: f64,
    /// The seed of the random inputs.
    pub seed: u64,
    /// A safetensors file that supplies the random inputs instead of `seed`. It has the tensors `vae_noise`,
    /// `latent_noise`, `camera_noise`, `uniforms` and `jitter`, each with an optional `in.` prefix.
    pub noise_path: Option<PathBuf>,
    /// A checkpoint that is written after each step, and from which an interrupted run resumes. The caller deletes it
    /// after saving the result.
    pub resume_path: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self { step_count: None, gaussian_count: None, margin: 1.2, seed: 42, noise_path: None, resume_path: None }
    }
}

impl Options {
    /// Rejects values that are invalid for every model. [`Model::generate`](crate::Model::generate) calls this first.
    pub fn validate(&self) -> Result<()> {
        check_range("step count", self.step_count, 1..=MAX_STEP_COUNT)?;
        check_range("Gaussian count", self.gaussian_count, MIN_GAUSSIAN_COUNT..=MAX_GAUSSIAN_COUNT)?;
        NoiseSource::new(self.seed, self.noise_path.as_deref())?;
        check_range("margin", Some(self.margin), MARGIN_RANGE)
    }
}

/// Returns an error that names the option `name` if `value` is outside `range`.
pub(crate) fn check_range<T: PartialOrd + std::fmt::Display>(
    name: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(Error::Input(format!("the {name} must be from {} to {}, not {value}", range.start(), range.end())))
        }
        _ => Ok(()),
    }
}
