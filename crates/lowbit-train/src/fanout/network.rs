//! The B1FO network for training.
//!
//! Some tensors of the model file are frozen at their initial values. With a single denoising step, the time embedding
//! and the noise add nothing that the position embedding cannot learn, so their weights stay zero. The affine parameters
//! of each LayerNorm are redundant with the adjacent layers, so they stay the identity.

use std::collections::BTreeMap;

use lowbit_fanout::{Shape, TensorSpec, Weights};
use lowbit_formats::Result;
use rand::RngExt;

use super::attention::apply_attention;
use super::ops::{add_to_groups, apply_layer_norm, apply_linear, apply_sign};
use crate::autograd::Tensor;
use crate::checkpoint::StateTensor;
use crate::parameter::{OptimizerStep, Parameter};

const BINARY_LEARNING_RATE: f32 = 0.005;
const FIRST_MOMENT_PREFIX: &str = "adam.mean.";
const SECOND_MOMENT_PREFIX: &str = "adam.square.";

/// The hyperparameters of one float tensor.
struct FloatTensorConfig {
    /// Uniform noise within this magnitude is added to the initial value.
    init_range: f32,
    learning_rate: f32,
}

impl FloatTensorConfig {
    fn new(name: &str, fan_in: usize) -> Self {
        // Uniform weights within this range preserve the variance of the input (LeCun initialization).
        let lecun_range = (3.0 / fan_in as f32).sqrt();
        match name {
            // Unit variance.
            "position" => Self { init_range: 3f32.sqrt(), learning_rate: 0.02 },
            "query_projection.weight" => Self { init_range: lecun_range, learning_rate: 0.005 * lecun_range },
            // Small weights make the initial directions close to their query.
            "output_projection.weight" => Self { init_range: 0.1 * lecun_range, learning_rate: 0.003 * lecun_range },
            // With a zero bias, the signs of the projection are invariant to the scale of the query.
            "query_projection.bias" => Self { init_range: 0.0, learning_rate: 0.0 },
            _ => Self { init_range: 0.0, learning_rate: 0.01 },
        }
    }
}

fn initialize_parameter(spec: &TensorSpec, rng: &mut impl RngExt) -> Parameter {
    let column_count = spec.shape[spec.shape.len() - 1];
    if spec.is_binary {
        let row_count = spec.element_count() / column_count;
        return Parameter::new_binary(row_count, column_count, rng).with_learning_rate(BINARY_LEARNING_RATE);
    }

    let FloatTensorConfig { init_range, learning_rate } = FloatTensorConfig::new(&spec.name, column_count);
    let is_norm_weight = spec.name.contains("norm") && spec.name.ends_with("weight");
    let initial_value = f32::from(is_norm_weight);
    let values = (0..spec.element_count()).map(|_| initial_value + init_range * rng.random_range(-1.0..1.0));
    Parameter::from_floats(values.collect(), column_count).with_learning_rate(learning_rate)
}

pub struct Network {
    pub shape: Shape,
    parameters: BTreeMap<String, Parameter>,
}

impl Network {
    pub fn new(shape: Shape, rng: &mut impl RngExt) -> Self {
        let specs = shape.list_tensors();
        Self {
            shape,
            parameters: specs.iter().map(|spec| (spec.name.clone(), initialize_parameter(spec, rng))).collect(),
        }
    }

    fn create_leaf(&mut self, name: &str) -> Tensor {
        self.parameters.get_mut(name).expect("the name is one of Shape::list_tensors").create_leaf()
    }

    fn apply_module(&mut self, module: &str, input: &Tensor, scale: f32) -> Tensor {
        let weights = self.create_leaf(&format!("{module}.weight"));
        let bias = self.create_leaf(&format!("{module}.bias"));
        apply_linear(input, &weights, &bias, scale)
    }

    /// Maps `[query_count, embedding_size]` queries, centered and scaled to about unit variance, to
    /// `[query_count * direction_count, embedding_size]` outputs.
    pub fn forward(&mut self, queries: &Tensor) -> Tensor {
        let Shape { head_count, direction_count, layer_count, .. } = self.shape;
        let query_signs = apply_sign(&self.apply_module("query_projection", queries, 1.0));

        // Until the first cross-attention, all queries share one `[direction_count, hidden_size]` hidden state.
        let mut hidden_states = self.create_leaf("position");
        for layer_index in 0..layer_count {
            let mut apply_binary_linear = |module: &str, signs: &Tensor| {
                let scale = (signs.column_count() as f32).sqrt().recip();
                self.apply_module(&format!("layers.{layer_index}.{module}.linear"), signs, scale)
            };

            let input = apply_sign(&apply_layer_norm(&hidden_states));
            let query = apply_binary_linear("self_attn.q_proj", &input);
            let key = apply_binary_linear("self_attn.k_proj", &input);
            let value = apply_binary_linear("self_attn.v_proj", &input);
            let attention = apply_attention(&query, &key, &value, direction_count, head_count);
            hidden_states = &hidden_states + &apply_binary_linear("self_attn.out_proj", &apply_sign(&attention));

            // Cross-attention has one key, so its output is the value for every token.
            let cross_value = apply_binary_linear("cross_attn.v_proj", &query_signs);
            let cross_output = apply_binary_linear("cross_attn.out_proj", &apply_sign(&cross_value));
            hidden_states = add_to_groups(&hidden_states, &cross_output, direction_count);

            let intermediate = apply_binary_linear("mlp.fc1", &apply_sign(&apply_layer_norm(&hidden_states)));
            hidden_states = &hidden_states + &apply_binary_linear("mlp.fc2", &apply_sign(&intermediate));
        }
        self.apply_module("output_projection", &apply_layer_norm(&hidden_states), 1.0)
    }

    /// Backpropagates `loss` and takes one optimizer step.
    pub fn update_parameters(&mut self, loss: &Tensor, step: OptimizerStep) {
        let mut gradients = loss.backpropagate();
        for parameter in self.parameters.values_mut() {
            parameter.apply_gradient(&mut gradients, step);
        }
    }

    pub fn export_weights(&self) -> Result<Weights> {
        Weights::from_floats(self.shape, |spec| &self.parameters[&spec.name].values)
    }

    /// Returns the checkpoint tensors. The parameters have the names that [`Weights::from_checkpoint`] reads.
    pub fn collect_state_tensors(&mut self) -> Vec<StateTensor<'_>> {
        let shapes = BTreeMap::from_iter(self.shape.list_tensors().into_iter().map(|spec| (spec.name, spec.shape)));
        let mut tensors = Vec::new();
        for (name, parameter) in &mut self.parameters {
            for (prefix, values) in [
                (Weights::TENSOR_PREFIX, &mut parameter.values),
                (FIRST_MOMENT_PREFIX, &mut parameter.first_moment),
                (SECOND_MOMENT_PREFIX, &mut parameter.second_moment),
            ] {
                tensors.push(StateTensor { name: format!("{prefix}{name}"), shape: shapes[name].clone(), values });
            }
        }
        tensors
    }
}
