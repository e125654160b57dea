//! The random inputs of a run, which are generated from a seed or read from a file.

use std::path::Path;

use lowbit_formats::Result;
use lowbit_formats::checkpoint::{SafetensorsFile, TensorRef};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

pub enum NoiseSource {
    Seeded(Box<ChaCha8Rng>),
    File(SafetensorsFile),
}

#[derive(Clone, Copy)]
pub enum Distribution {
    StandardNormal,
    /// Uniform from 0 to 1.
    Uniform,
}

impl NoiseSource {
    /// Opens the file at `path`, or seeds a generator if there is none.
    pub fn new(seed: u64, path: Option<&Path>) -> Result<Self> {
        match path {
            Some(path) => SafetensorsFile::open(path).map(Self::File),
            None => Ok(Self::Seeded(ChaCha8Rng::seed_from_u64(seed).into())),
        }
    }

    /// Returns the number of anchors that a noise file has values for.
    pub fn get_anchor_count(&self) -> Result<Option<usize>> {
        let Self::File(file) = self else { return Ok(None) };
        Ok(Some(get_noise_tensor(file, "jitter")?.shape().iter().product::<usize>() / 3))
    }

    /// Samples a tensor of `shape`, or reads the tensor `name` from the file and checks that `distribution` could have
    /// produced it.
    pub fn sample_tensor(&mut self, name: &str, shape: &[usize], distribution: Distribution) -> Result<Vec<f32>> {
        match self {
            Self::Seeded(rng) => {
                let values = (0..shape.iter().product()).map(|_| match distribution {
                    Distribution::StandardNormal => rng.sample::<f32, _>(StandardNormal),
                    Distribution::Uniform => rng.random::<f32>(),
                });
                Ok(values.collect())
            }
            Self::File(file) => {
                let tensor = get_noise_tensor(file, name)?.require_shape(shape)?;
                let values = tensor.read_floats()?;
                match distribution {
                    Distribution::StandardNormal if !values.iter().all(|value| value.is_finite()) => {
                        Err(tensor.make_error("has a value that is not finite"))
                    }
                    Distribution::Uniform if !values.iter().all(|value| (0.0..=1.0).contains(value)) => {
                        Err(tensor.make_error("has a value outside the range 0 to 1"))
                    }
                    _ => Ok(values),
                }
            }
        }
    }
}

/// Looks up the tensor `name`, or else `in.name`.
fn get_noise_tensor<'a>(file: &'a SafetensorsFile, name: &str) -> Result<TensorRef<'a>> {
    file.find_tensor(name).map_or_else(|| file.get_tensor(&format!("in.{name}")), Ok)
}
