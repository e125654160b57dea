//! Collects the Hessian statistics of one group of matrices, and determines each token's weight in them.

use std::ops::Range;

use lowbit_compute::Device;
use lowbit_formats::Result;
use lowbit_llm::{ActivationSource, SublayerId, SublayerRunner, Tensor, compute_mean_square};

use super::activations::{Activations, TokenAssignment};
use super::hessian::{HessianAccumulator, HessianStatistics};
use super::sink_tokens::SinkTokenWeighting;
use crate::runner::ChunkRunner;
use crate::statistics::compute_median;

/// Tokens per Hessian update, before rounding up to whole chunks.
const BATCH_TOKEN_COUNT: usize = 1024;
/// Each token's input RMS is clipped to this multiple of the median, so that outliers do not dominate the Hessian.
const RMS_CLIP_RATIO: f32 = 2.0;
/// The lower bound on a hidden state's RMS, which is used as a divisor.
const MIN_HIDDEN_RMS: f32 = 1e-6;
/// The fraction of an ordinary token's error that is corrected, since correcting all of it overfits. Outlier tokens
/// all have similar errors, and are corrected in full.
const CORRECTED_ERROR_FRACTION: f32 = 0.5;

/// Where the accumulated quantization error is measured.
#[derive(Clone, Copy)]
pub enum ErrorTarget {
    /// In the matrices' inputs.
    Inputs,
    /// In the residual stream, to which the matrix's output is added after scaling by `residual_multiplier`.
    ResidualStream { residual_multiplier: f32 },
}

/// Runs one component of a sublayer on its calibration tokens, and accumulates the statistics of `source`.
pub struct StatisticsCollector<'a, D> {
    pub runner: &'a ChunkRunner<'a, D>,
    /// The hidden states of the tokens in `assignment`.
    pub activations: &'a Activations<'a>,
    pub assignment: &'a TokenAssignment,
    pub source: ActivationSource,
    /// If set, the cross-correlation of this error with the inputs is accumulated too.
    pub error_target: Option<ErrorTarget>,
}

/// The weighting of one batch. Each vector has one element per token.
struct TokenWeights {
    /// The multiplier on the token's input and error rows.
    multipliers: Vec<f32>,
    /// The RMS of the weighted input row, excluding the extra weight for attention sinks.
    weighted_rms: Vec<f32>,
    outlier_mask: Vec<bool>,
}

impl<D: Device> StatisticsCollector<'_, D> {
    /// Runs the component with the current weights in `tensors`. Returns `None` if every input was zero.
    pub fn collect_statistics(&self, tensors: &[Tensor]) -> Result<Option<HessianStatistics>> {
        let mut component = self.runner.load_sublayer(self.assignment.component, tensors)?;
        let mut accumulator = HessianAccumulator::new(self.runner.device);
        let token_count = self.assignment.token_indices.len();
        let batch_size = BATCH_TOKEN_COUNT.next_multiple_of(self.runner.chunk_length);

        let mut inputs = Vec::new();
        let mut errors = Vec::new();
        for batch_start in (0..token_count).step_by(batch_size) {
            let batch = batch_start..token_count.min(batch_start + batch_size);
            self.run_batch(&mut component, &batch, &mut inputs, &mut errors)?;
            let weights = self.compute_token_weights(&batch, &inputs);

            let error_width = (errors.len() / batch.len()).max(1);
            for (token_errors, is_outlier) in errors.chunks_mut(error_width).zip(weights.outlier_mask) {
                if !is_outlier {
                    token_errors.iter_mut().for_each(|error| *error *= CORRECTED_ERROR_FRACTION);
                }
            }
            accumulator.add_batch(&inputs, &errors, &weights.multipliers, &weights.weighted_rms)?;
        }
        accumulator.into_statistics()
    }

    /// Overwrites `inputs` with the matrices' inputs for the tokens in `batch`, and `errors` with the target values
    /// minus the quantized model's. `errors` is left empty if there is no `error_target`.
    fn run_batch(
        &self,
        component: &mut SublayerRunner<D>,
        batch: &Range<usize>,
        inputs: &mut Vec<f32>,
        errors: &mut Vec<f32>,
    ) -> Result<()> {
        inputs.clear();
        errors.clear();
        let quantized_chunks = self.activations.quantized_input.iter_chunks(batch.clone(), self.runner.chunk_length);
        let float_chunks = self.activations.float_input.iter_chunks(batch.clone(), self.runner.chunk_length);
        for (quantized_chunk, float_chunk) in quantized_chunks.zip(float_chunks) {
            component.compute_inputs(self.source, &quantized_chunk, inputs)?;
            match self.error_target {
                None => {}
                Some(ErrorTarget::Inputs) => component.compute_inputs(self.source, &float_chunk, errors)?,
                Some(ErrorTarget::ResidualStream { .. }) => component.read_output(errors)?,
            }
        }

        // So far `errors` holds one operand of the subtraction: the float inputs, or the quantized model's outputs.
        match self.error_target {
            None => {}
            Some(ErrorTarget::Inputs) => {
                errors.iter_mut().zip(&*inputs).for_each(|(float, quantized)| *float -= quantized);
            }
            Some(ErrorTarget::ResidualStream { residual_multiplier }) => {
                let scale = residual_multiplier.recip();
                let targets = self.slice_rows(&self.activations.target_output, batch);
                errors.iter_mut().zip(targets).for_each(|(output, target)| *output = (target - *output) * scale);
            }
        }
        Ok(())
    }

    fn compute_token_weights(&self, batch: &Range<usize>, inputs: &[f32]) -> TokenWeights {
        let input_state_rms = self.compute_row_rms(&self.activations.float_input.residual, batch);
        let output_state_rms = self.compute_row_rms(&self.activations.target_output, batch);
        let is_output_projection = self.source == ActivationSource::OutputProjection;

        let mut multipliers = self.assignment.routing_weights[batch.clone()].to_vec();
        if is_output_projection {
            // Later layers normalize the residual stream, so an error added to it matters in proportion to 1 / RMS.
            multipliers.iter_mut().zip(&output_state_rms).for_each(|(multiplier, rms)| *multiplier /= rms);
        }

        let input_rows = inputs.chunks(inputs.len() / batch.len());
        let mut weighted_rms = Vec::from_iter(
            input_rows.zip(&multipliers).map(|(row, multiplier)| compute_mean_square(row).sqrt() * multiplier),
        );
        let max_rms = RMS_CLIP_RATIO * compute_median(weighted_rms.iter().copied().filter(|&rms| rms > 0.0));
        for (multiplier, rms) in multipliers.iter_mut().zip(&mut weighted_rms) {
            if *rms > max_rms {
                *multiplier = *multiplier * max_rms / *rms;
                *rms = max_rms;
            }
        }

        let has_attention = |layer_index: usize| {
            self.runner.config.layers[layer_index].get_token_mixer().is_some_and(|mixer| !mixer.is_recurrent())
        };
        let sink_weighting = match self.assignment.component {
            SublayerId::LmHead => SinkTokenWeighting::UNIFORM,
            SublayerId::TokenMixer(layer_index) if !is_output_projection && has_attention(layer_index) => {
                SinkTokenWeighting::ATTENTION_INPUTS
            }
            _ => SinkTokenWeighting::RESIDUAL_UPDATES,
        };
        let outlier_mask = sink_weighting.detect_outliers(&input_state_rms, &output_state_rms);
        let chunk_length = self.runner.chunk_length;
        let positions = self.assignment.token_indices[batch.clone()].iter().map(|index| index % chunk_length);
        let sink_multipliers = sink_weighting.compute_multipliers(positions, &outlier_mask);
        multipliers
            .iter_mut()
            .zip(sink_multipliers)
            .for_each(|(multiplier, sink_multiplier)| *multiplier *= sink_multiplier);

        TokenWeights { multipliers, weighted_rms, outlier_mask }
    }

    fn compute_row_rms(&self, hidden_states: &[f32], batch: &Range<usize>) -> Vec<f32> {
        let rows = self.slice_rows(hidden_states, batch).chunks(self.runner.config.compute_residual_size());
        rows.map(|row| compute_mean_square(row).sqrt().max(MIN_HIDDEN_RMS)).collect()
    }

    fn slice_rows<'b>(&self, hidden_states: &'b [f32], batch: &Range<usize>) -> &'b [f32] {
        let residual_size = self.runner.config.compute_residual_size();
        &hidden_states[batch.start * residual_size..batch.end * residual_size]
    }
}
