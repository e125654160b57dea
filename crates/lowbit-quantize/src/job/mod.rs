//! A complete quantization job: validation, calibration, bit allocation, quantization, evaluation and publication.

mod compare;
mod content_fingerprint;
mod metadata_fingerprint;
mod resume;
mod rtn;

use std::path::{Path, PathBuf};

use lowbit_compute::Device;
use lowbit_formats::checkpoint::WEIGHTS_FILE;
use lowbit_formats::checkpoint::dialect::{BitMap, build_quantization_config};
use lowbit_formats::files::{CONFIG_FILE, LICENSE_FILES, read_json};
use lowbit_formats::{Error, Format, ProgressCallback, Result, Stage, WeightSource};
use lowbit_llm::{HiddenStates, ModelFiles, Quant, Tensor, TensorKind, WeightSummary};
use lowbit_storage::{StagingDirectory, check_output_directory};
use serde_json::Value;

use crate::bit_allocation::{BitAllocator, allocate_expert_formats, build_hybrid_bit_map};
use crate::calibration::quantize_model_gptq;
use crate::dataset::Dataset;
use crate::metadata_files::{list_copied_files, write_metadata_files};
use crate::model_card::write_model_card;
use crate::recipe::{Budget, Recipe};
use crate::report::{Report, TensorNote};
use crate::runner::ChunkRunner;
use crate::sensitivity::{MAX_STORED_CHUNK_COUNT, estimate_sensitivity};
use crate::tensors::{InputAbsmaxMap, compute_weight_absmax, is_embedding_or_lm_head, is_quantized_layer_matrix};
use crate::weights_writer::{WeightsWriter, compute_max_header_bytes};
use compare::{StreamedModel, compare_models};
pub use content_fingerprint::ContentFingerprint;
pub use metadata_fingerprint::MetadataFingerprint;
use resume::resume_or_start_job;

/// Part of both fingerprints. It must be incremented whenever the same recipe starts to produce different weights.
const METHOD_VERSION: u32 = 3;
/// Space that is reserved for the model card and for the additions to the config.
const RESERVED_METADATA_BYTES: usize = 16_000;

// Names within the staging directory. They are a stored format, on which resuming depends.
const QUANTIZED_SUBDIRECTORY: &str = "packed";
const EXPORTED_SUBDIRECTORY: &str = "converted";
const GENERATION_CHECKPOINT: &str = "text";
const SENSITIVITY_CHECKPOINT: &str = "survey";
const QUANTIZATION_CHECKPOINT: &str = "rounding";
/// Replaces `QUANTIZATION_CHECKPOINT` for a weights file with a multi-token prediction head. Earlier releases omitted
/// the head, so the tensors that they wrote are at other offsets.
const MTP_QUANTIZATION_CHECKPOINT: &str = "quantization-mtp";

/// A request to quantize one model.
pub struct QuantizationJob<'a, D> {
    /// The float model.
    pub source: &'a ModelFiles,
    /// The source's name on the Hugging Face Hub, for the model card.
    pub repo_id: Option<&'a str>,
    /// The quantization settings.
    pub recipe: &'a Recipe,
    /// Opens the device that runs the model. The argument selects precise mode.
    pub open_device: &'a (dyn Fn(bool) -> Result<D> + Sync),
    /// Receives progress, and can cancel the job.
    pub progress: &'a ProgressCallback,
}

/// A finished model that is still in the staging directory.
struct StagedModel {
    directory: PathBuf,
    report: Report,
}

impl<D: Device> QuantizationJob<'_, D> {
    /// Quantizes the model on the current rayon pool, and atomically creates `output_directory` with the result.
    ///
    /// If the job is cancelled or its process is killed, a staging directory remains next to `output_directory`, and
    /// running the same job again resumes from it. If that directory holds another job's calibration, this fails.
    pub fn run(&self, output_directory: &Path) -> Result<Report> {
        self.recipe.validate_settings()?;
        check_output_directory(output_directory)?;
        let tensors = self.assign_initial_formats()?;
        let dataset = Dataset::load(self.source, self.recipe)?;
        let overhead_bytes = self.compute_max_overhead_bytes(&tensors)?;
        let allocator =
            self.recipe.budget.map(|budget| BitAllocator::new(budget, &tensors, overhead_bytes)).transpose()?;

        let staging = StagingDirectory::open(output_directory)?;
        resume_or_start_job(&staging, self.source, self.recipe, &tensors, self.progress)?;
        match self.build_staged_model(&staging, tensors, dataset, allocator) {
            Ok(StagedModel { directory, report }) => {
                let relative_path = report.path.strip_prefix(&directory).unwrap_or(Path::new(""));
                // Collecting the components removes the trailing separator that joining an empty path adds.
                let path = output_directory.join(relative_path).components().collect();
                staging.publish_subdirectory(&directory)?;
                Ok(Report { path, ..report })
            }
            Err(error) => {
                staging.remove_unless_resumable();
                Err(match error {
                    Error::Cancelled(message) => {
                        Error::Cancelled(format!("{message}; run the same job again to resume"))
                    }
                    error => error,
                })
            }
        }
    }

    /// Returns the source's tensors with their target formats before bit allocation.
    fn assign_initial_formats(&self) -> Result<Vec<Tensor>> {
        let Self { source, recipe, .. } = *self;
        if source.is_gguf() {
            return Err(Error::file(&source.path, "a GGUF file cannot be quantized; use the safetensors model"));
        }
        if let Some(tensor) = source.list_tensors(None, true)?.iter().find(|tensor| !tensor.info.format.is_float()) {
            let message =
                format!("is already {}; quantize the float model to {} instead", tensor.info.format, recipe.quant);
            return Err(tensor.stored.make_error(message));
        }
        if recipe.quant == Quant::Hybrid && recipe.budget.is_none() && source.config.find_moe().is_none() {
            let message =
                "for a model without experts, the hybrid format requires a budget in bits per weight or bytes";
            return Err(Error::file(&source.path, message));
        }

        let initial_quant = if recipe.budget.is_some() { Quant::Nvfp4 } else { recipe.quant };
        let mut tensors = source.list_tensors(Some(initial_quant), true)?;
        if let Some(dialect) = recipe.dialect {
            dialect.check_model(source)?;
            for tensor in tensors.iter_mut().filter(|tensor| tensor.info.format == Format::Nvfp4) {
                if dialect.find_width_violation(tensor.info.column_count).is_some() {
                    tensor.info = tensor.stored.info();
                }
            }
        }
        Ok(tensors)
    }

    /// Returns the tensors of the source's multi-token prediction head with their target formats. Calibration does not
    /// run the head, so it is quantized with RTN. An export or a budget in bytes omits it.
    fn list_mtp_tensors(&self) -> Vec<Tensor> {
        let Self { source, recipe, .. } = *self;
        if recipe.dialect.is_some() || matches!(recipe.budget, Some(Budget::Bytes(_))) {
            return Vec::new();
        }
        source.list_mtp_tensors(Some(if recipe.quant == Quant::Hybrid { Quant::Nvfp4 } else { recipe.quant }), true)
    }

    /// Returns an upper bound on the size of everything in the output directory other than tensor data.
    fn compute_max_overhead_bytes(&self, tensors: &[Tensor]) -> Result<usize> {
        // Most of these files are optional, and a missing one takes no space.
        let other_files = LICENSE_FILES.into_iter().chain([CONFIG_FILE]).map(|name| self.source.path.join(name));
        let paths = list_copied_files(self.source)?.into_values().chain(other_files);
        let copied_files = paths.flat_map(|path| path.metadata());
        let copied_bytes: usize = copied_files.map(|metadata| metadata.len() as usize).sum();
        Ok(copied_bytes + compute_max_header_bytes(tensors) + RESERVED_METADATA_BYTES)
    }

    /// Runs every stage, continuing from any checkpoints in `staging`.
    fn build_staged_model(
        &self,
        staging: &StagingDirectory,
        mut tensors: Vec<Tensor>,
        mut dataset: Dataset,
        allocator: Option<BitAllocator>,
    ) -> Result<StagedModel> {
        let Self { source, recipe, progress, .. } = *self;
        staging.check_disk_space(self.estimate_disk_bytes(&tensors, &dataset, allocator.as_ref())? as u64)?;

        for (index, tensor) in tensors.iter().enumerate() {
            // Reading a tensor fails if any weight is not finite.
            compute_weight_absmax(tensor)?;
            progress.report_progress(Stage::Validating, index + 1, tensors.len())?;
        }

        let mut checkpoint = staging.open_checkpoint(GENERATION_CHECKPOINT)?;
        dataset.generate_pending_chunks((self.open_device)(false)?, source, &mut checkpoint, progress)?;

        let device = (self.open_device)(false)?;
        let runner = ChunkRunner { device: &device, config: &source.config, chunk_length: dataset.chunk_length };
        if recipe.needs_sensitivity() {
            let mut checkpoint = staging.open_checkpoint(SENSITIVITY_CHECKPOINT)?;
            let sensitivities =
                estimate_sensitivity(&runner, &tensors, &dataset.calibration_chunks, &mut checkpoint, progress)?;
            match allocator {
                Some(allocator) => allocator.allocate_formats(&mut tensors, &sensitivities),
                None => allocate_expert_formats(&source.config, &mut tensors, &sensitivities),
            }
        }

        let mut directory = staging.ensure_subdirectory(QUANTIZED_SUBDIRECTORY)?;
        let input_absmax = self.write_quantized_weights(&runner, &tensors, &dataset, &directory, staging)?;
        let config = read_json(&source.path.join(CONFIG_FILE))?;
        write_metadata_files(source, config, &tensors, self.build_quantization_config(&tensors), &directory)?;
        let uncalibrated = self.list_uncalibrated_matrices(&tensors, &input_absmax);

        let mut model_path = directory.clone();
        if let Some(dialect) = recipe.dialect {
            let quantized = ModelFiles::open(&directory)?;
            let has_input_scales = recipe.is_calibrated() && !recipe.weights_only;
            let input_absmax = has_input_scales.then(|| fill_missing_absmax(&tensors, input_absmax));
            directory = staging.create_empty_subdirectory(EXPORTED_SUBDIRECTORY)?;
            model_path = dialect.export_model(source, &quantized, input_absmax.as_ref(), &directory)?;
        }

        let report = self.build_report(&runner, model_path, &dataset, uncalibrated)?;
        write_model_card(&source.path, self.repo_id, recipe, &report, &directory)?;
        Ok(StagedModel { directory, report })
    }

    /// Returns the peak disk usage: the output, its copy in another dialect, and two copies of the largest checkpoint.
    fn estimate_disk_bytes(
        &self,
        tensors: &[Tensor],
        dataset: &Dataset,
        allocator: Option<&BitAllocator>,
    ) -> Result<usize> {
        let quantized_bytes = match allocator {
            Some(allocator) => allocator.compute_max_bytes(tensors),
            None => WeightSummary::from_tensors(tensors).sum_all().byte_count,
        };
        let mtp_bytes = WeightSummary::from_tensors(&self.list_mtp_tensors()).sum_all().byte_count;
        let embeddings = tensors.iter().filter(|tensor| is_embedding_or_lm_head(tensor));
        let float_embedding_bytes: usize = embeddings.map(|tensor| tensor.stored.info().byte_count()).sum();
        let exported_bytes = if self.recipe.dialect.is_some() { quantized_bytes + float_embedding_bytes } else { 0 };

        // Calibration saves the hidden states of both the float and the quantized model.
        let mut checkpoint_token_count = 2 * dataset.count_calibration_tokens();
        if self.recipe.needs_sensitivity() {
            checkpoint_token_count = checkpoint_token_count.max(MAX_STORED_CHUNK_COUNT * dataset.chunk_length);
        }
        let checkpoint_bytes =
            checkpoint_token_count * HiddenStates::count_values_per_token(&self.source.config) * size_of::<f32>();

        Ok(quantized_bytes
            + mtp_bytes
            + exported_bytes
            + 2 * checkpoint_bytes
            + 2 * self.compute_max_overhead_bytes(tensors)?)
    }

    /// Writes the weights file in `directory`, with GPTQ or RTN. The returned map is empty for RTN.
    fn write_quantized_weights(
        &self,
        runner: &ChunkRunner<D>,
        tensors: &[Tensor],
        dataset: &Dataset,
        directory: &Path,
        staging: &StagingDirectory,
    ) -> Result<InputAbsmaxMap> {
        let mtp_tensors = self.list_mtp_tensors();
        let checkpoint_name =
            if mtp_tensors.is_empty() { QUANTIZATION_CHECKPOINT } else { MTP_QUANTIZATION_CHECKPOINT };
        let mut checkpoint = staging.open_checkpoint(checkpoint_name)?;
        // The checkpoint records which tensors have been written, so it is invalid without the weights file.
        if !directory.join(WEIGHTS_FILE).exists() {
            checkpoint.remove_file()?;
        }

        let writer = WeightsWriter::open(directory, &[tensors, &mtp_tensors].concat())?;
        let input_absmax = if self.recipe.is_calibrated() {
            let token_ids = dataset.calibration_chunks.concat();
            quantize_model_gptq(
                runner,
                tensors,
                self.recipe.dialect,
                &token_ids,
                &writer,
                &mut checkpoint,
                self.progress,
            )?
        } else {
            let mut tensors = tensors.to_vec();
            if let Some(dialect) = self.recipe.dialect {
                rtn::share_tensor_scales(runner.config, dialect, &mut tensors)?;
            }
            rtn::quantize_model_rtn(&tensors, &writer, &mut checkpoint, self.progress)?;
            InputAbsmaxMap::new()
        };
        writer.write_tensors(&mtp_tensors)?;
        writer.sync_to_disk()?;
        Ok(input_absmax)
    }

    /// Returns the `quantization_config` of lowbit's own checkpoint layout.
    fn build_quantization_config(&self, tensors: &[Tensor]) -> Value {
        let Self { source, recipe, .. } = *self;
        let has_bit_map = recipe.quant == Quant::Hybrid && recipe.budget.is_none();
        let bit_map = if has_bit_map { build_hybrid_bit_map(&source.config, tensors) } else { BitMap::new() };

        let mut config = build_quantization_config(recipe.quant.format(), &bit_map);
        if recipe.budget.is_some()
            && let Some(entries) = config.as_object_mut()
        {
            entries.insert("quant_algo".into(), "MIXED_PRECISION".into());
            entries.shift_remove("group_size");
        }
        config
    }

    fn list_uncalibrated_matrices(&self, tensors: &[Tensor], input_absmax: &InputAbsmaxMap) -> Vec<TensorNote> {
        if !self.recipe.is_calibrated() {
            return Vec::new();
        }
        let reason = "no calibration token reached it, so it is quantized with round-to-nearest (RTN)";
        tensors
            .iter()
            .filter(|tensor| is_quantized_layer_matrix(tensor) && !input_absmax.contains_key(&tensor.name))
            .map(|tensor| TensorNote { tensor: tensor.name.clone(), reason })
            .collect()
    }

    /// Loads the model from the files written at `model_path`, and evaluates it against the source in precise mode.
    fn build_report(
        &self,
        runner: &ChunkRunner<D>,
        model_path: PathBuf,
        dataset: &Dataset,
        uncalibrated: Vec<TensorNote>,
    ) -> Result<Report> {
        let files = ModelFiles::open(&model_path)?;
        let precise_device = (self.open_device)(true)?;
        let tensors = files.list_tensors(None, false)?;
        let source_tensors = self.source.list_tensors(None, true)?;
        let quantized = StreamedModel { runner: ChunkRunner { config: &files.config, ..*runner }, tensors: &tensors };
        let reference =
            StreamedModel { runner: ChunkRunner { device: &precise_device, ..*runner }, tensors: &source_tensors };
        let reference_metrics = compare_models(&quantized, &reference, &dataset.held_out_chunks, self.progress)?;

        let float_tensors = tensors.iter().filter(|tensor| tensor.info.format.is_float());
        Ok(Report {
            path: model_path,
            summary: WeightSummary::from_tensors(&tensors),
            file_bytes: files.checkpoint.file_bytes(),
            calibration_token_count: dataset.count_calibration_tokens(),
            held_out_token_count: dataset.held_out_chunks.len() * dataset.chunk_length,
            reference_metrics,
            unconverted: float_tensors.map(|tensor| self.describe_unquantized_tensor(tensor)).collect(),
            uncalibrated,
        })
    }

    fn describe_unquantized_tensor(&self, tensor: &Tensor) -> TensorNote {
        let reason = match tensor.kind {
            TensorKind::Vector => "norms and biases are small, and are kept in floating point",
            TensorKind::Router => "routers, indexers and gates are small, and are sensitive to quantization",
            TensorKind::Embedding | TensorKind::LookupTable | TensorKind::LmHead => {
                "other engines require it in floating point"
            }
            TensorKind::Projection | TensorKind::Expert => {
                let violation =
                    self.recipe.dialect.and_then(|dialect| dialect.find_width_violation(tensor.info.column_count));
                violation.unwrap_or_default()
            }
        };
        TensorNote { tensor: tensor.name.clone(), reason }
    }
}

/// Assigns each matrix that no calibration token reached the largest input absmax of any expert, and at least 1.
fn fill_missing_absmax(tensors: &[Tensor], mut input_absmax: InputAbsmaxMap) -> InputAbsmaxMap {
    let experts = tensors.iter().filter(|tensor| tensor.kind == TensorKind::Expert);
    let fallback = experts.flat_map(|expert| input_absmax.get(&expert.name)).copied().fold(1.0, f32::max);
    for matrix in tensors.iter().filter(|tensor| is_quantized_layer_matrix(tensor)) {
        input_absmax.entry(matrix.name.clone()).or_insert(fallback);
    }
    input_absmax
}
