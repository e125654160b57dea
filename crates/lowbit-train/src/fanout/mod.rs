//! Trains a B1FO model on a corpus, and writes the directory that [`Search`](lowbit_fanout::Search) opens.

mod attention;
mod data;
mod evaluation;
mod example;
mod loss;
mod network;
mod ops;
mod options;
mod queries;
mod sets;
mod status;

use std::collections::HashMap;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Instant;

use lowbit_compute::Crew;
use lowbit_fanout::{Model, ModelOutput, ModelPaths, ModelSettings, SearchConfig, Shape, Weights, dot_product};
use lowbit_formats::{Error, InFile, Result};
use lowbit_storage::{FileKind, OutputFile, OutputLock, OutputPolicy};
use rand::SeedableRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use crate::autograd::Tensor;
use crate::checkpoint::{JobDescription, TrainingCheckpoint};
pub use crate::schedule::TrainingBudget;
use crate::schedule::{Clock, Schedule, TrainingLoop};
use data::{TrainingData, prepare_training_data};
use evaluation::RetrievalEvaluator;
pub use evaluation::{MethodComparison, RetrievalMetrics};
use loss::CoverageLoss;
use network::Network;
use ops::center_group_gradients;
pub use options::{Documents, TrainOptions};
pub use queries::QuerySource;
pub use status::{TrainingEvent, TrainingStatus};

const BATCH_SIZE: usize = 64;
/// The validation set is `1 / VALIDATION_DIVISOR` of the queries, up to [`MAX_VALIDATION_QUERY_COUNT`].
const VALIDATION_DIVISOR: usize = 5;
const MAX_VALIDATION_QUERY_COUNT: usize = 2000;
/// The split does not use the user's seed, so that runs with different seeds are compared on the same validation set.
const VALIDATION_SPLIT_SEED: u64 = 0;
/// A time budget also ends after this many epochs, or after [`MIN_STEP_COUNT`] steps if that is later.
const MAX_EPOCH_COUNT: usize = 30;
const MIN_STEP_COUNT: usize = 300;
/// Lower bound on the total variance of the document vectors, for a corpus whose vectors are all equal.
const MIN_CORPUS_VARIANCE: f32 = 1e-6;
const SEARCH_CONFIG_KIND: FileKind = FileKind {
    description: "a search config",
    matches_prefix: |prefix| serde_json::from_slice::<SearchConfig>(prefix).is_ok(),
};

/// Indexes `documents` in `output_directory`, trains a model, and saves the one with the best validation metrics. The
/// validation set is a fifth of the queries, up to 2,000.
///
/// `on_event` stops training by returning `Break` for [`TrainingEvent::CheckpointSaved`]. After any interruption, a call
/// with the same arguments resumes, and reuses the index if it was completed. A call with a larger budget continues
/// training. Another seed, or fewer steps than were already taken, is an error, and so is a directory that
/// another trainer is writing.
pub fn train(
    documents: Documents,
    output_directory: &Path,
    options: &TrainOptions,
    mut on_event: impl FnMut(TrainingEvent) -> ControlFlow<()>,
) -> Result<TrainingStatus> {
    let mut trainer = Trainer::open(documents, output_directory, options, Instant::now, |event| _ = on_event(event))?;
    trainer.run_to_completion(&options.cpu, |status| on_event(TrainingEvent::CheckpointSaved(status)))
}

#[derive(Clone, Serialize, Deserialize)]
struct FanoutJob {
    shape: Shape,
    #[serde(rename = "corpus")]
    corpus_checksum: u32,
    #[serde(rename = "sets")]
    queries_checksum: Option<u32>,
    /// Stored under its own metadata key, where the exporter reads it.
    #[serde(skip)]
    settings: ModelSettings,
}

impl JobDescription for FanoutJob {
    const METADATA_KEY: &str = "lowbit-fanout-training-1";

    fn describe_mismatch(&self, requested: &Self) -> Option<String> {
        if self.corpus_checksum != requested.corpus_checksum || self.queries_checksum != requested.queries_checksum {
            return Some("was trained on another corpus or other queries".into());
        }
        let Shape { hidden_size, layer_count, .. } = self.shape;
        (self.shape != requested.shape).then(|| format!("has a hidden size of {hidden_size} and {layer_count} layers"))
    }

    fn get_extra_metadata(&self) -> HashMap<String, String> {
        HashMap::from([
            (Weights::HEAD_COUNT_KEY.into(), self.shape.head_count.to_string()),
            (ModelSettings::METADATA_KEY.into(), serde_json::json!(self.settings).to_string()),
        ])
    }
}

struct Trainer<'a> {
    data: TrainingData,
    evaluator: RetrievalEvaluator,
    model_output: ModelOutput,
    search_config_file: OutputFile,
    options: &'a TrainOptions,
    checkpoint: TrainingCheckpoint<FanoutJob>,
    network: Network,
    schedule: Schedule,
    /// The metrics of the baselines and of the saved model.
    comparison: MethodComparison,
    _lock: OutputLock,
}

impl<'a> Trainer<'a> {
    fn open(
        documents: Documents,
        output_directory: &Path,
        options: &'a TrainOptions,
        clock: Clock,
        mut on_event: impl FnMut(TrainingEvent),
    ) -> Result<Self> {
        documents.validate()?;
        options.validate()?;
        let paths = ModelPaths::new(output_directory);
        // The lock file is inside the directory, whose parent need not be writable.
        std::fs::create_dir_all(output_directory).in_file(output_directory)?;
        let lock = OutputLock::acquire(&paths.model)?;

        for path in [&paths.model, &paths.search_config] {
            if path.exists() && !paths.index.exists() {
                return Err(Error::file(path, "it exists, and its directory has no index; choose another output"));
            }
        }
        let policy = OutputPolicy::default().with_inputs(&options.sets);
        let search_config_file = policy.plan_side_file(&paths.search_config, SEARCH_CONFIG_KIND)?;
        let model_output = ModelOutput::new(policy.plan_side_file(&paths.model, Weights::FILE_KIND)?, policy)?;

        let mut data = prepare_training_data(documents, &paths.index, options, &mut on_event)?;
        let job = FanoutJob {
            shape: options.build_shape(data.index.dimension())?,
            corpus_checksum: data.index.origin().corpus_checksum,
            queries_checksum: data.queries_checksum,
            settings: ModelSettings { adds_query: true, mean: Some(data.index.mean().into()) },
        };
        let mut network = Network::new(job.shape, &mut ChaCha8Rng::seed_from_u64(options.seed));
        let checkpoint = TrainingCheckpoint { path: paths.checkpoint.clone(), job, seed: options.seed };
        let progress = checkpoint.restore_or_create(&paths.model, options.budget, network.collect_state_tensors())?;

        data.examples.shuffle(&mut ChaCha8Rng::seed_from_u64(VALIDATION_SPLIT_SEED));
        let validation_query_count = (data.examples.len() / VALIDATION_DIVISOR).min(MAX_VALIDATION_QUERY_COUNT);
        let evaluator = RetrievalEvaluator::new(data.examples.drain(..validation_query_count).collect())?;
        let mut comparison = evaluator.evaluate_baselines(&data.index)?;
        if paths.model.exists() {
            comparison.fanout = evaluator.evaluate_model(&data.index, &Model::load(&paths.model, &options.cpu)?)?;
        }

        let mut schedule = Schedule::new(options.budget, options.seed, progress, clock);
        schedule.max_step_count = (MAX_EPOCH_COUNT * data.examples.len() / BATCH_SIZE).max(MIN_STEP_COUNT) as u64;
        // Between two evaluations, training reads at least as many queries as one evaluation does.
        schedule.min_candidate_interval = validation_query_count.div_ceil(BATCH_SIZE) as u64;
        Ok(Self {
            data,
            evaluator,
            model_output,
            search_config_file,
            options,
            checkpoint,
            network,
            schedule,
            comparison,
            _lock: lock,
        })
    }
}

impl TrainingLoop for Trainer<'_> {
    type Status = TrainingStatus;

    fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    fn run_step(&mut self) {
        let TrainingData { index, corpus_vectors, examples, .. } = &self.data;
        let shape = self.network.shape;
        let mean = index.mean();
        // Unit vectors have a total variance of `1 - |mean|²`, so this gives each centered component unit variance.
        let scale = (shape.embedding_size as f32 / (1.0 - dot_product(mean, mean)).max(MIN_CORPUS_VARIANCE)).sqrt();

        self.schedule.run_step(|step, rng| {
            let batch = Vec::from_iter(examples.sample(rng, BATCH_SIZE));
            let components = batch.iter().flat_map(|example| example.query.iter().zip(mean));
            let queries = components.map(|(value, mean)| (value - mean) * scale).collect();

            let outputs = self.network.forward(&Tensor::new(queries, shape.embedding_size));
            let outputs = center_group_gradients(&outputs, shape.direction_count);
            let loss = CoverageLoss { shape, index, corpus_vectors }.forward(&outputs, &batch);
            self.network.update_parameters(&loss, step);
            loss.values()[0]
        });
    }

    fn save_checkpoint(&mut self) -> Result<TrainingStatus> {
        let weights = self.network.export_weights()?;
        let model = Model::new(&weights, self.checkpoint.job.settings.clone(), Crew::new(&self.options.cpu)?)?;
        let latest_metrics = self.evaluator.evaluate_model(&self.data.index, &model)?;
        if self.schedule.is_model_candidate() && latest_metrics >= self.comparison.fanout {
            self.model_output.write(&weights, Some(&self.checkpoint.job.settings))?;
            self.comparison.fanout = latest_metrics;
        }
        let search_config = self.comparison.select_search_config();
        self.search_config_file.write(|mut file| file.write_all(&serde_json::to_vec(&search_config)?))?;

        let progress = self.schedule.progress;
        if self.schedule.has_trained() {
            self.checkpoint.save_state(progress, self.network.collect_state_tensors())?;
        }
        Ok(TrainingStatus {
            step_count: progress.step_count,
            elapsed: progress.elapsed,
            progress: self.schedule.get_completed_fraction(),
            training_loss: self.schedule.average_loss,
            latest_metrics,
            comparison: self.comparison,
            query_source: self.data.query_source,
            validation_query_count: self.evaluator.query_count(),
        })
    }
}

#[cfg(test)]
mod gradient_tests;
#[cfg(test)]
mod tests;
