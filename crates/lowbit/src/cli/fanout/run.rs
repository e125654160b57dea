//! `lowbit fanout run`

use std::path::PathBuf;

use clap::Args;

use super::common::write_vectors;
use crate::cli::arguments::ReplacementArguments;
use crate::cli::device::{BackendArguments, on_device};
use crate::cli::{Report, npy};
use crate::fanout::{Model, ModelPaths, ModelSettings};
use crate::{Backend, Result};

#[derive(Args)]
pub struct RunCommand {
    /// A B1FO file, or the output directory of `lowbit fanout train`
    model: PathBuf,
    /// The query vectors, with shape [queries, dimension]
    #[arg(long, value_name = "IN.npy")]
    queries: PathBuf,
    /// The output file of float32 directions, with shape [queries, directions, dimension]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    #[command(flatten)]
    replacement: ReplacementArguments,
    /// Random seed for the noise, which all queries share
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Standard normal noise with the shape of the output, to use instead of a seed
    #[arg(long, value_name = "FILE.npy", conflicts_with = "seed")]
    noise: Option<PathBuf>,
    #[command(flatten)]
    backend: BackendArguments,
}

impl RunCommand {
    pub fn run(self) -> Result<Report> {
        let mut policy = self.replacement.build_output_policy();
        let mut model_path = self.model;
        if model_path.is_dir() {
            policy = policy.with_model(&model_path);
            model_path = ModelPaths::new(&model_path).model;
        }
        let input_paths = [&model_path, &ModelSettings::get_path(&model_path), &self.queries];
        let output =
            policy.with_inputs(input_paths).with_inputs(&self.noise).plan_file(&self.output, npy::FILE_KIND)?;

        let options = self.backend.build_load_options()?;
        let model = on_device!(self.backend.device, |D| Model::load_on(model_path, D::open_crew(&options)?))?;
        let model = model.with_seed(self.seed)?;

        let queries = npy::read_vectors(&self.queries)?;
        let output_shape = [queries.count(), model.shape().direction_count, model.shape().embedding_size];
        let directions = match &self.noise {
            Some(noise_path) => model.run_with_noise(&queries, &npy::read_with_shape(noise_path, &output_shape)?)?,
            None => model.run(&queries)?,
        };
        write_vectors(&output, &output_shape, &directions)
    }
}
