//! B1FO: a 1-bit diffusion denoiser that expands a query vector into several search directions in a single step.

mod export;
mod network;
mod output;
mod settings;
mod shape;
mod weights;

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use lowbit_compute::{BinaryOps, CpuOptions, Crew, ScratchPool};
use lowbit_formats::{Error, Result};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::vectors::{Vectors, is_zero, normalize};
pub use export::{HEAD_COUNT_HINT, export_checkpoint};
use network::{Activations, Network};
pub use output::ModelOutput;
pub use settings::ModelSettings;
pub use shape::{Preconditioning, Shape, TensorSpec};
pub use weights::{Weights, is_model_file};

/// The number of queries in one forward pass on one CPU core. Their activations fit in its cache.
const BATCH_QUERIES_PER_CORE: usize = 4;

/// A loaded B1FO model. A query's directions are independent of the batch and of the thread count.
pub struct Model {
    shape: Shape,
    thread_pool: Arc<rayon::ThreadPool>,
    /// The maximum number of queries in one forward pass.
    max_batch_size: usize,
    network: Box<dyn NetworkRunner>,
    settings: ModelSettings,
    /// `[direction_count, embedding_size]`: the noise sampled from the seed, which all queries share.
    noise: Vec<f32>,
    /// `[direction_count, hidden_size]`: the cached [`Network::encode_noise`] of `noise`.
    noise_states: Vec<f32>,
}

/// A [`Network`] with the device type erased.
trait NetworkRunner: Send + Sync {
    fn encode_noise(&self, noise: &[f32]) -> Result<Vec<f32>>;
    fn forward(&self, queries: &[f32], noise_states: &[f32]) -> Result<Vec<f32>>;
}

struct DeviceNetwork<D: BinaryOps> {
    network: Network<D>,
    crew: Crew<D>,
    scratch_pool: ScratchPool<Activations<D>>,
}

impl<D: BinaryOps> NetworkRunner for DeviceNetwork<D> {
    fn encode_noise(&self, noise: &[f32]) -> Result<Vec<f32>> {
        self.scratch_pool.with_scratch(|activations| self.network.encode_noise(self.crew.device(), noise, activations))
    }

    fn forward(&self, queries: &[f32], noise_states: &[f32]) -> Result<Vec<f32>> {
        let device = self.crew.device();
        self.scratch_pool.with_scratch(|activations| self.network.forward(device, queries, noise_states, activations))
    }
}

impl Model {
    /// Loads a B1FO file on the CPU, with the [`ModelSettings`] of its sidecar file. Fails if the model requires
    /// that file and it is missing.
    pub fn load(path: impl AsRef<Path>, options: &CpuOptions) -> Result<Self> {
        Self::load_on(path, Crew::new(options)?)
    }

    /// Loads a B1FO file, as [`Self::load`] does, on the device of `crew`.
    pub fn load_on<D: BinaryOps + 'static>(path: impl AsRef<Path>, crew: Crew<D>) -> Result<Self> {
        let weights = Weights::read(path.as_ref())?;
        let settings = ModelSettings::read_sidecar(path.as_ref(), &weights)?;
        Self::new(&weights, settings, crew)
    }

    /// Loads `weights` on the device of `crew`. The noise seed is 0.
    pub fn new<D: BinaryOps + 'static>(weights: &Weights, settings: ModelSettings, crew: Crew<D>) -> Result<Self> {
        let shape = weights.shape();
        let embedding_size = shape.embedding_size;
        if let Some(mean) = &settings.mean
            && (mean.len() != embedding_size || !mean.iter().all(|value| value.is_finite()))
        {
            let message = format!("the mean in the model's settings must be {embedding_size} finite numbers");
            return Err(Error::Input(message));
        }

        let max_values_per_query = shape.direction_count * embedding_size.max(3 * shape.hidden_size);
        let max_batch_size = crew.compute_batch_size(BATCH_QUERIES_PER_CORE, max_values_per_query);
        let thread_pool = crew.pool().clone();
        let network = thread_pool.install(|| Network::load(crew.device(), weights))?;
        let network = Box::new(DeviceNetwork { network, crew, scratch_pool: ScratchPool::default() });
        Self { shape, thread_pool, max_batch_size, network, settings, noise: Vec::new(), noise_states: Vec::new() }
            .with_seed(0)
    }

    /// Samples the noise that [`Self::run`] uses from `seed`.
    pub fn with_seed(self, seed: u64) -> Result<Self> {
        let samples = ChaCha8Rng::seed_from_u64(seed).sample_iter(rand_distr::StandardNormal);
        let noise: Vec<f32> = samples.take(self.shape.direction_count * self.shape.embedding_size).collect();
        let noise_states = self.network.encode_noise(&noise)?;
        Ok(Self { noise, noise_states, ..self })
    }

    /// The dimensions of the model.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Returns [`Shape::direction_count`] consecutive unit vectors for each of `queries`.
    pub fn run(&self, queries: &Vectors) -> Result<Vectors> {
        self.generate_directions(queries, None)
    }

    /// Like [`Self::run`], but with explicit standard normal `noise` that has the shape of the result.
    pub fn run_with_noise(&self, queries: &Vectors, noise: &Vectors) -> Result<Vectors> {
        noise.check_dimension(self.shape.embedding_size, "the model")?;
        let expected_count = queries.count() * self.shape.direction_count;
        if noise.count() != expected_count {
            let message = format!("the noise has {} vectors, but the queries need {expected_count}", noise.count());
            return Err(Error::Input(message));
        }
        self.generate_directions(queries, Some(noise.values()))
    }

    /// Splits `queries` into batches and runs them in parallel. Without `noise`, the seed's noise is used.
    fn generate_directions(&self, queries: &Vectors, noise: Option<&[f32]>) -> Result<Vectors> {
        let Shape { embedding_size, direction_count, .. } = self.shape;
        queries.check_dimension(embedding_size, "the model")?;
        let queries = if self.settings.adds_query { &queries.clone().into_normalized() } else { queries };

        let batch_size = queries.count().div_ceil(self.thread_pool.current_num_threads()).clamp(1, self.max_batch_size);
        let input_stride = batch_size * embedding_size;
        let output_stride = input_stride * direction_count;
        let mut directions = vec![0.0; queries.values().len() * direction_count];
        if queries.count() == 1 {
            // The latency of waking a pool thread is significant for a single query, so it runs on the caller's thread.
            self.run_batch(queries.values(), noise, &mut directions)?;
        } else {
            let batches = directions.par_chunks_mut(output_stride).zip(queries.values().par_chunks(input_stride));
            self.thread_pool.install(|| {
                batches.enumerate().try_for_each(|(batch_index, (output, queries))| {
                    let noise = noise.map(|noise| &noise[batch_index * output_stride..][..output.len()]);
                    self.run_batch(queries, noise, output)
                })
            })?;
        }
        Vectors::new(directions, embedding_size)
    }

    /// Runs one forward pass, and writes `[query_count * direction_count, embedding_size]` unit vectors to `directions`.
    fn run_batch(&self, queries: &[f32], noise: Option<&[f32]>, directions: &mut [f32]) -> Result<()> {
        let Shape { embedding_size, direction_count, .. } = self.shape;
        let noise_states = match noise {
            Some(noise) => self.network.encode_noise(noise)?.into(),
            None => Cow::from(&self.noise_states),
        };
        let centered_queries = self.settings.mean.as_ref().map_or(Cow::from(queries), |mean| {
            queries.iter().zip(mean.iter().cycle()).map(|(value, mean)| value - mean).collect()
        });
        let outputs = self.network.forward(&centered_queries, &noise_states)?;

        let Preconditioning { skip_scale, output_scale, .. } = self.shape.compute_preconditioning();
        let query_scale = f32::from(self.settings.adds_query);
        let noise_rows = noise.unwrap_or(&self.noise).chunks(embedding_size).cycle();
        let rows = directions.chunks_mut(embedding_size).zip(outputs.chunks(embedding_size)).zip(noise_rows);
        for (row_index, ((direction, output_row), noise_row)) in rows.enumerate() {
            let query_row = &queries[row_index / direction_count * embedding_size..];
            // An offset from an empty query has no meaning, so its directions stay zero.
            if self.settings.adds_query && is_zero(&query_row[..embedding_size]) {
                continue;
            }
            for (value, ((output, noise), query)) in
                direction.iter_mut().zip(output_row.iter().zip(noise_row).zip(query_row))
            {
                *value = output_scale * output + skip_scale * Shape::SIGMA * noise + query_scale * query;
            }
            if !normalize(direction).is_finite() {
                return Err(Error::Runtime("the model's arithmetic overflowed".into()));
            }
        }
        Ok(())
    }
}
