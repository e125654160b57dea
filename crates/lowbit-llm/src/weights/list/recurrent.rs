//! Lists the tensors of recurrent token mixers.

use lowbit_formats::Result;

use super::{MatrixShape, TensorList};
use crate::spec::{RecurrentSpec, RecurrentTensor, TensorRole as Role};
use crate::weights::TensorKind;

impl TensorList<'_> {
    pub(super) fn add_recurrent(&mut self, spec: &RecurrentSpec) -> Result<()> {
        let hidden_size = self.files.config.hidden_size;
        let has_bias = spec.has_projection_bias();
        for (tensor, row_count) in spec.list_input_projections() {
            let shape = MatrixShape::new(row_count, hidden_size);
            match tensor {
                // These have one row for each head, and an error in them compounds over the tokens, so they are left
                // unquantized, like a router.
                RecurrentTensor::Beta | RecurrentTensor::TimeStep => {
                    self.add_matrix(Role::Recurrent(tensor), TensorKind::Router, shape)?;
                }
                _ => self.add_projection(Role::Recurrent(tensor), shape, has_bias)?,
            }
        }
        let output_shape = MatrixShape::new(hidden_size, spec.compute_output_size());
        let output_id = self.make_id(Role::Recurrent(RecurrentTensor::Output));
        let output = self.match_value_head_order(spec, output_id, self.find_matrix(output_id, output_shape)?)?;
        self.push_tensor(output_id, TensorKind::Projection, output, self.quant)?;
        if has_bias {
            self.add_vector_by_id(output_id.to_bias(), hidden_size)?;
        }

        let convolution = spec.get_convolution();
        let channel_count = convolution.shape.channel_count;
        self.add_array(Role::Recurrent(RecurrentTensor::Convolution), &[channel_count, 1, convolution.shape.width])?;
        if convolution.has_bias {
            self.add_vector(Role::Recurrent(RecurrentTensor::ConvolutionBias), channel_count)?;
        }
        if let Some(shape) = spec.get_scan_shape() {
            self.add_vector(Role::Recurrent(RecurrentTensor::LogDecayRates), shape.value_head_count)?;
            self.add_vector(Role::Recurrent(RecurrentTensor::TimeStepBias), shape.value_head_count)?;
        }

        let norm_role = Role::Recurrent(RecurrentTensor::Norm);
        match spec {
            RecurrentSpec::GatedDelta(delta) => self.add_norm(norm_role, Some(delta.norm), delta.shape.value_head_dim),
            RecurrentSpec::Mamba2(mamba) => {
                self.add_vector(Role::Recurrent(RecurrentTensor::SkipWeights), mamba.shape.value_head_count)?;
                self.add_norm(norm_role, Some(mamba.norm), mamba.shape.compute_value_size())
            }
            RecurrentSpec::ShortConv(_) => Ok(()),
        }
    }
}
