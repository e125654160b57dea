//! Quantizes one sublayer. Each group of matrices that share an input is calibrated on the activations that the
//! already quantized groups produce.

use lowbit_compute::Device;
use lowbit_formats::{Format, Result};
use lowbit_llm::{ActivationSource, SharedInputGroup, SublayerId, Tensor};

use super::activations::{Activations, assign_tokens};
use super::collect::{ErrorTarget, StatisticsCollector};
use super::hessian::HessianStatistics;
use crate::dialect::Dialect;
use crate::gptq::{Damping, ErrorCorrection, HessianFactorization, quantize_gptq};
use crate::runner::ChunkRunner;
use crate::tensors::{InputAbsmaxMap, find_tensor_mut, select_tensor_scale};

/// The smallest [`Damping::diagonal_fraction`].
const MIN_DIAGONAL_DAMPING: f32 = 0.001;
const GPTQ_BASE_DAMPING: f32 = 0.01;
const CORRECTION_BASE_DAMPING: f32 = 0.1;
// Each slope is the damping that is added per unit of `HessianStatistics::columns_per_token`.
const GPTQ_DAMPING_SLOPE: f32 = 0.4;
const INPUT_CORRECTION_DAMPING_SLOPE: f32 = 3.0;
const OUTPUT_CORRECTION_DAMPING_SLOPE: f32 = 4.0;

/// Whether the weights also compensate for the quantization error accumulated before them.
///
/// On SmolLM2-135M in NVFP4, error correction lowers the KL divergence by 10%.
#[derive(Clone, Copy)]
pub enum CorrectionMode {
    Disabled,
    Enabled,
}

pub struct QuantizedSublayer {
    /// The tensors that the sublayer reads. Only those that it owns have been quantized.
    pub tensors: Vec<Tensor>,
    /// A matrix that received no nonzero input is absent, and was quantized with round-to-nearest (RTN).
    pub input_absmax: InputAbsmaxMap,
}

/// Quantizes the `float_tensors` of `sublayer` to their target formats, with tensor scales that suit `dialect`.
pub fn quantize_sublayer<D: Device>(
    runner: &ChunkRunner<D>,
    sublayer: SublayerId,
    float_tensors: &[Tensor],
    activations: &Activations,
    correction_mode: CorrectionMode,
    dialect: Option<Dialect>,
) -> Result<QuantizedSublayer> {
    let assignments = assign_tokens(runner, sublayer, float_tensors, &activations.quantized_input)?;
    let is_moe = assignments.len() > 1;
    let mut quantized = QuantizedSublayer { tensors: float_tensors.to_vec(), input_absmax: InputAbsmaxMap::new() };
    for assignment in &assignments {
        let expert_activations =
            is_moe.then(|| activations.select_component(runner, assignment, float_tensors)).transpose()?;
        let activations = expert_activations.as_ref().unwrap_or(activations);

        let mut tensors = assignment.component.select_tensors(runner.config, float_tensors);
        let residual_multiplier = assignment.component.find_residual_multiplier(runner.config);
        for group in assignment.component.group_by_input(&tensors) {
            let error_target = match (correction_mode, group.source, residual_multiplier) {
                (CorrectionMode::Disabled, _, _) => None,
                (CorrectionMode::Enabled, ActivationSource::OutputProjection, Some(residual_multiplier)) => {
                    Some(ErrorTarget::ResidualStream { residual_multiplier })
                }
                (CorrectionMode::Enabled, _, _) => Some(ErrorTarget::Inputs),
            };
            let collector = StatisticsCollector { runner, activations, assignment, source: group.source, error_target };
            quantize_group(&group, &collector, dialect, &mut tensors, &mut quantized.input_absmax)?;
        }

        for tensor in &tensors {
            *find_tensor_mut(&mut quantized.tensors, &tensor.name) = tensor.clone();
        }
    }
    Ok(quantized)
}

/// Replaces the matrices of `group` in `tensors` with their quantized weights, and adds them to `input_absmax`.
fn quantize_group<D: Device>(
    group: &SharedInputGroup,
    collector: &StatisticsCollector<D>,
    dialect: Option<Dialect>,
    tensors: &mut [Tensor],
    input_absmax: &mut InputAbsmaxMap,
) -> Result<()> {
    let should_quantize = |tensor: &Tensor| group.matrix_names.contains(&tensor.name) && !tensor.info.format.is_float();
    let Some(first_matrix) = tensors.iter().find(|tensor| should_quantize(tensor)) else {
        return Ok(());
    };

    let mut correction = ErrorCorrection::None;
    let hessian = match collector.collect_statistics(tensors)? {
        None => HessianFactorization::identity(first_matrix.info.column_count),
        Some(mut statistics) => {
            let matrices = tensors.iter().filter(|tensor| should_quantize(tensor));
            input_absmax.extend(matrices.map(|matrix| (matrix.name.clone(), statistics.input_absmax)));
            if let Some(error_target) = collector.error_target {
                correction = fit_error_correction(&mut statistics, error_target)?;
            }
            statistics.factorize_hessian(compute_gptq_damping(statistics.columns_per_token))?
        }
    };

    let matrices = tensors.iter().filter(|tensor| should_quantize(tensor));
    let tensor_scale = select_tensor_scale(collector.runner.config, dialect, matrices)?;
    for matrix in tensors.iter_mut().filter(|tensor| should_quantize(tensor)) {
        matrix.info.tensor_scale = if matrix.info.format == Format::Nvfp4 { tensor_scale } else { 1.0 };
        matrix.stored = matrix.stored.with_weights(quantize_gptq(&matrix.stored, matrix.info, &hessian, &correction)?);
    }
    Ok(())
}

/// A small calibration sample has spurious correlations, so damping grows with `columns_per_token`.
fn compute_gptq_damping(columns_per_token: f32) -> Damping {
    let fraction = GPTQ_BASE_DAMPING + GPTQ_DAMPING_SLOPE * columns_per_token;
    Damping { diagonal_fraction: fraction + MIN_DIAGONAL_DAMPING, median_fraction: fraction }
}

/// Fits the accumulated error by ridge regression, consuming the cross-correlation in `statistics`.
///
/// That error comes from all earlier layers and is mostly noise, so the damping is far heavier than GPTQ's. On
/// SmolLM2-135M in NVFP4, the separate damping lowers the KL divergence by 25%.
fn fit_error_correction(statistics: &mut HessianStatistics, error_target: ErrorTarget) -> Result<ErrorCorrection> {
    let Some(cross_correlation) = statistics.cross_correlation.take() else {
        return Ok(ErrorCorrection::None);
    };
    let solve_regression = |damping_slope: f32| {
        let median_fraction = CORRECTION_BASE_DAMPING + statistics.columns_per_token * damping_slope;
        let hessian =
            statistics.factorize_hessian(Damping { diagonal_fraction: MIN_DIAGONAL_DAMPING, median_fraction })?;
        Ok(hessian.solve_least_squares(cross_correlation))
    };
    match error_target {
        ErrorTarget::Inputs => solve_regression(INPUT_CORRECTION_DAMPING_SLOPE).map(ErrorCorrection::Inputs),
        ErrorTarget::ResidualStream { .. } => {
            solve_regression(OUTPUT_CORRECTION_DAMPING_SLOPE).map(ErrorCorrection::Outputs)
        }
    }
}
