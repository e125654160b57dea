//! The sizes and options of a dense MLP.

use lowbit_compute::MlpActivation;

use super::layer::NormSpec;
use super::tensor_table::MlpProjection;

/// An MLP: `down(activation(gate(x), up(x)))`, or `down(activation(up(x)))` if it is ungated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlpSpec {
    /// The output size of the gate and up projections.
    pub intermediate_size: usize,
    /// The activation, which also determines whether there is a gate projection.
    pub activation: MlpActivation,
    /// Whether all projections have biases.
    pub has_bias: bool,
    /// The norm on the input of the down projection, if there is one.
    pub sub_norm: Option<NormSpec>,
}

impl MlpSpec {
    /// Creates an MLP without biases or a sub-norm.
    pub fn new(intermediate_size: usize, activation: MlpActivation) -> Self {
        Self { intermediate_size, activation, has_bias: false, sub_norm: None }
    }

    /// Returns the MLP's projections in checkpoint order.
    pub fn get_projections(&self) -> &'static [MlpProjection] {
        if self.activation.is_gated() { &MlpProjection::ALL } else { &[MlpProjection::Up, MlpProjection::Down] }
    }
}
