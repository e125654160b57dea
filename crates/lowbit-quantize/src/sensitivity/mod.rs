//! Estimates each matrix's sensitivity, the KL divergence that quantizing it would add, for bit allocation.
//!
//! Each matrix is quantized alone on the *fit* tokens, and the error that it adds to the residual stream is measured on
//! the *validation* tokens. In a few layers that error is also propagated through the rest of the float model as a
//! *probe*, which gives the KL divergence per unit of error. The other layers interpolate that rate between the nearest
//! probes of the same kind of matrix.

mod kl_estimate;
mod measurement;
mod rates;
mod state;

use lowbit_compute::Device;
use lowbit_formats::{Format, ProgressCallback, Result, Stage};
use lowbit_llm::{HiddenStates, SublayerId, SublayerRunner, Tensor, TensorKind, TensorRole};
use lowbit_storage::resume::{ResumeCheckpoint, SavedState};

use crate::calibration::{Activations, CorrectionMode, quantize_sublayer};
use crate::runner::ChunkRunner;
use kl_estimate::ReferenceDistributions;
use measurement::{ErrorMeasurement, SublayerErrors, compute_relative_mse, subtract_elementwise};
use rates::{ProbeRate, convert_errors_to_kl};
pub use state::Sensitivities;
use state::{MatrixError, MatrixGroup, SensitivityState};

/// The lowest-precision format, whose error is well above that of the kernels' activation quantization.
const MEASURED_FORMAT: Format = Format::Nf3;
const PROBED_LAYER_COUNT: usize = 6;
const FIT_CHUNK_COUNT: usize = 16;
const VALIDATION_CHUNK_COUNT: usize = 8;
/// The number of validation chunks that each probe covers.
const PROBE_CHUNK_COUNT: usize = 4;
const MAX_MATRIX_KINDS_PER_LAYER: usize = 12;
/// The maximum size of all hidden states together, in full-length chunks. Only the first half of each chunk is used.
pub const MAX_STORED_CHUNK_COUNT: usize =
    (FIT_CHUNK_COUNT + VALIDATION_CHUNK_COUNT + PROBE_CHUNK_COUNT * MAX_MATRIX_KINDS_PER_LAYER * PROBED_LAYER_COUNT)
        / 2;
/// A probe's error is scaled to this relative MSE, which is above the kernels' noise and still in the linear regime.
const PROBE_RELATIVE_MSE: f32 = 0.01;

/// Estimates the sensitivity of each quantizable matrix in `tensors`, on the first halves of the calibration `chunks`.
pub fn estimate_sensitivity<D: Device>(
    runner: &ChunkRunner<D>,
    tensors: &[Tensor],
    chunks: &[Vec<u32>],
    checkpoint: &mut ResumeCheckpoint,
    progress: &ProgressCallback,
) -> Result<Sensitivities> {
    let SavedState::<SensitivityState> { state, buffers } = checkpoint.load_state()?;
    if let Some(sensitivities) = state.sensitivities {
        return Ok(sensitivities);
    }

    let mut tensors = tensors.to_vec();
    for tensor in tensors.iter_mut().filter(|tensor| tensor.kind.is_quantizable()) {
        tensor.info.format = MEASURED_FORMAT;
    }

    let runner = &ChunkRunner { chunk_length: runner.chunk_length.div_ceil(2), ..*runner };
    let half_chunks = chunks.iter().map(|chunk| &chunk[..runner.chunk_length]);
    let fit_ids = Vec::from_iter(half_chunks.clone().take(FIT_CHUNK_COUNT)).concat();
    // The validation chunks are spread over the second half of the text.
    let stride = chunks.len().div_ceil(2 * VALIDATION_CHUNK_COUNT);
    let validation_ids = Vec::from_iter(half_chunks.rev().step_by(stride).take(VALIDATION_CHUNK_COUNT)).concat();
    let probe_ids = &validation_ids[..validation_ids.len().min(PROBE_CHUNK_COUNT * runner.chunk_length)];

    let mut buffers = buffers.into_iter();
    let completed_layer_count = state.completed_layer_count;
    let mut restore_states =
        |token_ids: &[u32]| HiddenStates::from_buffers(runner.config, completed_layer_count, token_ids, &mut buffers);
    let mut estimator = SensitivityEstimator {
        runner,
        tensors: &tensors,
        state,
        probe_token_count: probe_ids.len(),
        fit_states: restore_states(&fit_ids).unwrap_or_default(),
        validation_states: restore_states(&validation_ids).unwrap_or_default(),
        probe_states: std::iter::from_fn(|| restore_states(probe_ids)).collect(),
    };
    if estimator.fit_states.residual.is_empty() {
        estimator.measure_embedding(&fit_ids, &validation_ids)?;
    }

    let layer_count = runner.config.count_layers();
    for layer_index in estimator.state.completed_layer_count..layer_count {
        progress.report_progress(Stage::EstimatingSensitivity, layer_index, layer_count)?;
        for sublayer in SublayerId::list_for_layer(runner.config, layer_index) {
            estimator.measure_sublayer(layer_index, sublayer)?;
        }
        estimator.state.completed_layer_count = layer_index + 1;
        if checkpoint.is_save_due() {
            checkpoint.save_state(&estimator.state, &estimator.list_buffers())?;
        }
    }

    let sensitivities = estimator.compute_sensitivities()?;
    let final_state = SensitivityState { sensitivities: Some(sensitivities.clone()), ..SensitivityState::default() };
    checkpoint.save_state(&final_state, &[])?;
    progress.report_progress(Stage::EstimatingSensitivity, layer_count, layer_count)?;
    Ok(sensitivities)
}

/// The KL divergence per unit of error changes slowly except in the last layers, where probes are also cheapest.
fn select_probed_layers(layer_count: usize) -> [usize; PROBED_LAYER_COUNT] {
    [
        0,
        layer_count / 4,
        layer_count * 5 / 8,
        layer_count.saturating_sub(4),
        layer_count.saturating_sub(2),
        layer_count - 1,
    ]
}

/// The float model's hidden states at the current sublayer, and the measurements so far.
struct SensitivityEstimator<'a, D> {
    runner: &'a ChunkRunner<'a, D>,
    /// The model's tensors, with [`MEASURED_FORMAT`] as the target format of every quantizable one.
    tensors: &'a [Tensor],
    state: SensitivityState,
    /// The number of tokens in each of `probe_states`.
    probe_token_count: usize,
    fit_states: HiddenStates,
    validation_states: HiddenStates,
    /// For each of `state.probes`, the perturbed hidden states of the first validation chunks.
    probe_states: Vec<HiddenStates>,
}

impl<D: Device> SensitivityEstimator<'_, D> {
    /// Returns the hidden states in the order in which the resume checkpoint stores them.
    fn list_buffers(&self) -> Vec<&[f32]> {
        let states = [&self.fit_states, &self.validation_states].into_iter().chain(&self.probe_states);
        states.flat_map(HiddenStates::iter_buffers).collect()
    }

    /// Embeds the fit and validation tokens, and measures the error of quantizing the embeddings.
    fn measure_embedding(&mut self, fit_ids: &[u32], validation_ids: &[u32]) -> Result<()> {
        let runner = self.runner;
        self.fit_states = runner.embed_tokens(self.tensors, fit_ids)?;
        self.validation_states = runner.embed_tokens(self.tensors, validation_ids)?;

        let quantized_states = runner.config.embed_tokens(self.tensors, validation_ids)?;
        let error = subtract_elementwise(quantized_states.residual, &self.validation_states.residual);
        let matrix_name = Tensor::find_embedding(self.tensors).name.clone();
        let group = MatrixGroup::new(0, &matrix_name);
        let relative_mse = compute_relative_mse(&error, &self.validation_states);
        self.state.errors.push(MatrixError { matrix_name, group: group.clone(), relative_mse });
        self.add_probe(group, &error);
        Ok(())
    }

    /// Advances all hidden states through `sublayer`, and measures the error of quantizing each of its matrices.
    fn measure_sublayer(&mut self, layer_index: usize, sublayer: SublayerId) -> Result<()> {
        let runner = self.runner;
        let float_tensors = sublayer.select_tensors(runner.config, self.tensors);
        let fit_input = self.fit_states.clone();
        let validation_input = self.validation_states.clone();

        let mut loaded_sublayer = runner.load_sublayer(sublayer, &float_tensors)?;
        for hidden_states in
            [&mut self.fit_states, &mut self.validation_states].into_iter().chain(&mut self.probe_states)
        {
            let output = runner.run_chunks(&mut loaded_sublayer, hidden_states)?;
            hidden_states.apply_output(runner.config, sublayer, output);
        }
        drop(loaded_sublayer);

        let activations = Activations::without_error(&fit_input, &self.fit_states.residual);
        let quantized =
            quantize_sublayer(runner, sublayer, &float_tensors, &activations, CorrectionMode::Disabled, None)?;
        let measurement = ErrorMeasurement {
            runner,
            layer_index,
            sublayer,
            float_tensors: &float_tensors,
            quantized_tensors: &quantized.tensors,
            input: &validation_input,
            float_output: &self.validation_states,
        };
        let SublayerErrors { matrix_errors, group_errors } = measurement.measure_errors()?;
        self.state.errors.extend(matrix_errors);
        for (group, error) in group_errors {
            if self.needs_probe(&group) {
                self.add_probe(group, &error);
            }
        }
        Ok(())
    }

    /// Returns whether `group` is in a probed layer, or is the first of a kind that no probed layer has.
    fn needs_probe(&self, group: &MatrixGroup) -> bool {
        let probed_layers = select_probed_layers(self.runner.config.count_layers());
        let is_probed_matrix_of_same_kind = |tensor: &Tensor| {
            let layer_index = tensor.id.layer_index.filter(|layer_index| probed_layers.contains(layer_index));
            layer_index.is_some_and(|layer_index| MatrixGroup::new(layer_index, &tensor.name).kind == group.kind)
        };
        probed_layers.contains(&group.layer_index)
            || !(self.state.probes.iter().any(|probe| probe.kind == group.kind)
                || self.tensors.iter().any(is_probed_matrix_of_same_kind))
    }

    /// Starts a probe: the validation states plus `error` scaled to [`PROBE_RELATIVE_MSE`]. A zero error is skipped.
    fn add_probe(&mut self, group: MatrixGroup, error: &[f32]) {
        let mut states = self.validation_states.select_tokens(0..self.probe_token_count);
        let scale = (PROBE_RELATIVE_MSE / compute_relative_mse(error, &states)).sqrt();
        if scale.is_finite() {
            states.residual.iter_mut().zip(error).for_each(|(value, error)| *value += scale * error);
            self.probe_states.push(states);
            self.state.probes.push(group);
        }
    }

    /// Runs the final hidden states through the LM head, and converts each matrix's error into a KL divergence.
    fn compute_sensitivities(&self) -> Result<Sensitivities> {
        let runner = self.runner;
        let head_tensors = SublayerId::LmHead.select_tensors(runner.config, self.tensors);
        let activations = Activations::without_error(&self.fit_states, &self.fit_states.residual);
        let quantized =
            quantize_sublayer(runner, SublayerId::LmHead, &head_tensors, &activations, CorrectionMode::Disabled, None)?;
        let mut float_head = runner.load_sublayer(SublayerId::LmHead, &head_tensors)?;
        let mut quantized_head = runner.load_sublayer(SublayerId::LmHead, &quantized.tensors)?;

        let chunk_weight = runner.chunk_length as f32 / self.probe_token_count as f32;
        let mut head_kl = 0.0;
        let mut probe_kls = vec![0.0; self.probe_states.len()];
        for start in (0..self.probe_token_count).step_by(runner.chunk_length) {
            let compute_logits = |head: &mut SublayerRunner<D>, hidden_states: &HiddenStates| {
                runner.run_chunks(head, &hidden_states.select_tokens(start..start + runner.chunk_length))
            };
            let reference = ReferenceDistributions::new(
                &compute_logits(&mut float_head, &self.validation_states)?,
                runner.config.vocab_size,
            );
            head_kl += chunk_weight
                * reference.estimate_mean_kl(&compute_logits(&mut quantized_head, &self.validation_states)?);
            for (kl, hidden_states) in probe_kls.iter_mut().zip(&self.probe_states) {
                *kl += chunk_weight * reference.estimate_mean_kl(&compute_logits(&mut float_head, hidden_states)?);
            }
        }

        let probes = self.state.probes.iter().zip(probe_kls);
        let rates = Vec::from_iter(probes.map(|(group, kl)| ProbeRate { group, kl_per_mse: kl / PROBE_RELATIVE_MSE }));
        let mut sensitivities = convert_errors_to_kl(&self.state.errors, &rates);
        // A tied LM head already has an entry, for its error as the embeddings.
        for head in head_tensors.iter().filter(|tensor| tensor.kind == TensorKind::LmHead) {
            *sensitivities.entry(head.name.clone()).or_default() += head_kl;
        }
        // The error in shared keys and values was measured in one layer, but enters every layer that reads them.
        for tensor in self.tensors.iter().filter(|tensor| matches!(tensor.id.role, TensorRole::Key | TensorRole::Value))
        {
            if let Some((layer_index, kl)) = tensor.id.layer_index.zip(sensitivities.get_mut(&tensor.name)) {
                *kl *= (1 + runner.config.count_kv_readers(layer_index)) as f32;
            }
        }
        Ok(sensitivities)
    }
}
