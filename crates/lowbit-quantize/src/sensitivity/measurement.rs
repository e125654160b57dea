//! Measures the error that quantizing each matrix of one sublayer adds to the residual stream.

use std::collections::BTreeMap;

use lowbit_compute::Device;
use lowbit_formats::Result;
use lowbit_llm::{HiddenStates, SublayerId, Tensor, TensorKind, compute_mean_square};

use super::state::{MatrixError, MatrixGroup};
use crate::calibration::assign_tokens;
use crate::runner::ChunkRunner;
use crate::tensors::find_tensor_mut;

/// The lower bound on a hidden state's mean square, which is used as a divisor.
const MIN_MEAN_SQUARE: f32 = 1e-12;

/// A sublayer before and after quantization, and the tokens on which the two are compared.
pub struct ErrorMeasurement<'a, D> {
    pub runner: &'a ChunkRunner<'a, D>,
    pub layer_index: usize,
    pub sublayer: SublayerId,
    pub float_tensors: &'a [Tensor],
    /// The same tensors in the same order, with the sublayer's own matrices quantized.
    pub quantized_tensors: &'a [Tensor],
    pub input: &'a HiddenStates,
    pub float_output: &'a HiddenStates,
}

#[derive(Default)]
pub struct SublayerErrors {
    pub matrix_errors: Vec<MatrixError>,
    /// The summed error of each group of matrices: `[tokens, residual_size]`.
    pub group_errors: BTreeMap<MatrixGroup, Vec<f32>>,
}

impl<D: Device> ErrorMeasurement<'_, D> {
    /// Substitutes each quantized matrix in turn, in the component that reads it.
    pub fn measure_errors(&self) -> Result<SublayerErrors> {
        let runner = self.runner;
        let residual_size = runner.config.compute_residual_size();
        let mut errors = SublayerErrors::default();
        for assignment in assign_tokens(runner, self.sublayer, self.float_tensors, self.input)? {
            let component = assignment.component;
            let component_tensors = component.select_tensors(runner.config, self.float_tensors);
            let input = assignment.select_tokens(self.input);
            let float_output = runner.run_sublayer(component, &component_tensors, &input)?;
            let sublayer_output = assignment.select_tokens(self.float_output);
            let token_fraction = input.count_tokens() as f32 / self.input.count_tokens() as f32;

            for matrix in self.list_quantized_matrices(component)? {
                let matrix_name = matrix.name.clone();
                let mut tensors = component_tensors.clone();
                *find_tensor_mut(&mut tensors, &matrix_name) = matrix;
                let mut error = subtract_elementwise(runner.run_sublayer(component, &tensors, &input)?, &float_output);

                let group = MatrixGroup::new(self.layer_index, &matrix_name);
                let group_error =
                    errors.group_errors.entry(group.clone()).or_insert_with(|| vec![0.0; self.input.residual.len()]);
                let tokens = assignment.token_indices.iter().zip(&assignment.routing_weights);
                for (row, (token_index, routing_weight)) in error.chunks_mut(residual_size).zip(tokens) {
                    for (value, sum) in row.iter_mut().zip(&mut group_error[token_index * residual_size..]) {
                        *value *= routing_weight;
                        *sum += *value;
                    }
                }

                let relative_mse = token_fraction * compute_relative_mse(&error, &sublayer_output);
                errors.matrix_errors.push(MatrixError { matrix_name, group, relative_mse });
            }
        }

        if self.sublayer.is_normalized_moe(runner.config) {
            self.rescale_to_whole_sublayer(&mut errors)?;
        }
        Ok(errors)
    }

    /// Lists the quantized matrices of `component`, and its lookup tables as they are after round-to-nearest.
    fn list_quantized_matrices(&self, component: SublayerId) -> Result<Vec<Tensor>> {
        let mut matrices = component.select_tensors(self.runner.config, self.quantized_tensors);
        let is_table = |tensor: &Tensor| tensor.kind == TensorKind::LookupTable;
        matrices.retain(|tensor| is_table(tensor) || (tensor.kind.is_layer_matrix() && component.owns_tensor(tensor)));
        for table in matrices.iter_mut().filter(|tensor| is_table(tensor)) {
            table.stored = table.stored.with_weights(table.open()?);
        }
        Ok(matrices)
    }

    /// Measures each group's error in the whole sublayer, and divides it among the group's matrices in proportion to
    /// their errors in isolation. A component lacks the norms on the sum of all components, which scale the error.
    fn rescale_to_whole_sublayer(&self, errors: &mut SublayerErrors) -> Result<()> {
        for (group, error) in &mut errors.group_errors {
            let is_in_group = |tensor: &Tensor| MatrixGroup::new(self.layer_index, &tensor.name) == *group;
            let pairs = self.float_tensors.iter().zip(self.quantized_tensors);
            let tensors = pairs.map(|(float, quantized)| if is_in_group(float) { quantized } else { float });
            let output = self.runner.run_sublayer(self.sublayer, &Vec::from_iter(tensors.cloned()), self.input)?;
            *error = subtract_elementwise(output, &self.float_output.residual);

            let members = Vec::from_iter(errors.matrix_errors.iter_mut().filter(|member| member.group == *group));
            let isolated_mse: f32 = members.iter().map(|member| member.relative_mse).sum();
            let scale = compute_relative_mse(error, self.float_output) / isolated_mse;
            if scale.is_finite() {
                members.into_iter().for_each(|member| member.relative_mse *= scale);
            }
        }
        Ok(())
    }
}

/// Returns the mean over the tokens of `states` of the mean square of `error` divided by that of the residual stream.
pub fn compute_relative_mse(error: &[f32], states: &HiddenStates) -> f32 {
    let Some(row_size) = states.residual.len().checked_div(states.count_tokens()) else { return 0.0 };
    let rows = error.chunks(row_size).zip(states.residual.chunks(row_size));
    let ratios =
        rows.map(|(error, state)| compute_mean_square(error) / compute_mean_square(state).max(MIN_MEAN_SQUARE));
    ratios.sum::<f32>() / states.count_tokens() as f32
}

pub fn subtract_elementwise(mut values: Vec<f32>, reference: &[f32]) -> Vec<f32> {
    values.iter_mut().zip(reference).for_each(|(value, reference)| *value -= reference);
    values
}
