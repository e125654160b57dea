//! One BIT1 layer for training. Its activations are `f32` values that are all integers, so it matches inference exactly.
//!
//! The attention pattern is not learned. There are two heads, each with a linear distance penalty (an ALiBi slope):
//!
//! - The current-token head has a slope so steep that each token attends to itself.
//! - The previous-token head has fixed random keys, and queries that are the negated keys. A token's own key then has
//!   the lowest score and all other keys score about the same, so the slope selects the nearest one: the previous token.
//!
//! Each layer therefore extends the receptive field by one byte.

use lowbit_bit1::{LayerWeights, Linear, Shape};
use rand::RngExt;

use super::batch_norm_sign::{BatchNormSign, BatchStatisticsWeights};
use super::contexts::Contexts;
use super::ops::{apply_majority, apply_matmul, gather_rows, multiply_elementwise};
use crate::autograd::Tensor;
use crate::parameter::Parameter;

pub const HEAD_COUNT: usize = 2;

pub struct Layer {
    key: BinaryLinear,
    current_value: BinaryLinear,
    previous_value: BinaryLinear,
    /// The current-token head's part of the output projection, `[head_dim, hidden_size]`.
    current_output: Parameter,
    /// The previous-token head's part of the output projection, `[head_dim, hidden_size]`.
    previous_output: Parameter,
    output_activation: BatchNormSign,
    gate: BinaryLinear,
    up: BinaryLinear,
    down: BinaryLinear,
}

/// Mutable references to the training state. The order is part of the checkpoint format.
#[derive(Default)]
pub struct TrainableState<'a> {
    pub parameters: Vec<&'a mut Parameter>,
    pub running_statistics: Vec<&'a mut Vec<f32>>,
}

impl<'a> TrainableState<'a> {
    fn add_activation(&mut self, activation: &'a mut BatchNormSign) {
        self.parameters.push(&mut activation.offsets);
        self.running_statistics.push(&mut activation.running_means);
        self.running_statistics.push(&mut activation.running_mean_squares);
    }
}

struct BinaryLinear {
    /// `[input_size, output_size]`
    weights: Parameter,
    activation: BatchNormSign,
}

impl BinaryLinear {
    fn new(input_size: usize, output_size: usize, rng: &mut impl RngExt) -> Self {
        Self {
            weights: Parameter::new_binary(input_size, output_size, rng),
            activation: BatchNormSign::new(output_size),
        }
    }

    fn forward(&mut self, input: &Tensor, batch_weights: Option<BatchStatisticsWeights>) -> Tensor {
        self.activation.forward(&apply_matmul(input, &self.weights.create_leaf()), batch_weights)
    }

    fn export_weights(&self) -> Linear {
        export_linear(self.weights.row_count(), |input, output| self.weights.get_bit(input, output), &self.activation)
    }
}

/// Builds an inference layer from `get_bit(input_index, output_index)` and the thresholds of `activation`.
fn export_linear(input_size: usize, get_bit: impl Fn(usize, usize) -> bool, activation: &BatchNormSign) -> Linear {
    let thresholds = activation.compute_thresholds().into_iter().map(|threshold| threshold.ceil() as i32);
    Linear::new(input_size, |output, input| get_bit(input, output), thresholds.collect())
}

impl Layer {
    pub fn new(shape: &Shape, rng: &mut impl RngExt) -> Self {
        let hidden_size = shape.hidden_size;
        let intermediate_size = shape.intermediate_size;
        let head_dim = hidden_size / HEAD_COUNT;
        Self {
            key: BinaryLinear::new(hidden_size, head_dim, rng),
            current_value: BinaryLinear::new(hidden_size, head_dim, rng),
            previous_value: BinaryLinear::new(hidden_size, head_dim, rng),
            current_output: Parameter::new_binary(head_dim, hidden_size, rng),
            previous_output: Parameter::new_binary(head_dim, hidden_size, rng),
            output_activation: BatchNormSign::new(hidden_size),
            gate: BinaryLinear::new(hidden_size, intermediate_size, rng),
            up: BinaryLinear::new(hidden_size, intermediate_size, rng),
            down: BinaryLinear::new(intermediate_size, hidden_size, rng),
        }
    }

    fn head_dim(&self) -> usize {
        self.key.weights.column_count()
    }

    /// The slope of the previous-token head. It gives the previous token the same expected margin over the current
    /// token as over the token two positions back.
    fn slope(&self) -> usize {
        self.head_dim().div_ceil(2)
    }

    /// Returns the layer's output and its contexts. `hidden_states` has one row for each of `contexts`. With `momentum`
    /// (training mode) the batch updates the running statistics.
    pub fn forward(
        &mut self,
        hidden_states: &Tensor,
        contexts: &Contexts,
        sequence_length: usize,
        momentum: Option<f32>,
    ) -> (Tensor, Contexts) {
        let batch_weights =
            momentum.map(|momentum| BatchStatisticsWeights { row_weights: &contexts.row_weights, momentum });

        let gate = self.gate.forward(hidden_states, batch_weights);
        let up = self.up.forward(hidden_states, batch_weights);
        let feed_forward = self.down.forward(&multiply_elementwise(&gate, &up), batch_weights);

        let head_dim = self.head_dim();
        let slope = self.slope();
        let keys = self.key.forward(hidden_states, batch_weights);
        let packed_keys = Vec::from_iter(keys.values().chunks(head_dim).map(pack_signs));
        let (output_contexts, parents) =
            contexts.split_by_attention(sequence_length, |rows| select_key_row(&packed_keys, rows, head_dim, slope));

        // The output projection runs before the gather, where there are fewer rows.
        let run_head = |value: &mut BinaryLinear, output: &mut Parameter, row_indices: &[u32]| {
            gather_rows(&apply_matmul(&value.forward(hidden_states, batch_weights), &output.create_leaf()), row_indices)
        };
        let current_head = run_head(&mut self.current_value, &mut self.current_output, &parents.query_rows);
        let previous_head = run_head(&mut self.previous_value, &mut self.previous_output, &parents.key_rows);
        let output_weights =
            momentum.map(|momentum| BatchStatisticsWeights { row_weights: &output_contexts.row_weights, momentum });
        let attention = self.output_activation.forward(&(&current_head + &previous_head), output_weights);

        (apply_majority(&attention, hidden_states, &feed_forward, &parents.query_rows), output_contexts)
    }

    pub fn export_weights(&self) -> LayerWeights {
        let head_dim = self.head_dim();
        let key = self.key.export_weights();
        let get_output_bit = |input_index: usize, output_index: usize| {
            let head = if input_index < head_dim { &self.current_output } else { &self.previous_output };
            head.get_bit(input_index % head_dim, output_index)
        };
        // Scores differ by at most `2 * head_dim`, so with a larger slope no earlier token can be selected.
        let current_slope = 2 * head_dim as i32 + 1;
        LayerWeights {
            slopes: vec![current_slope, self.slope() as i32],
            query: key.negate_outputs().concat_rows(&key.negate_outputs()),
            key: key.concat_rows(&key),
            value: self.current_value.export_weights().concat_rows(&self.previous_value.export_weights()),
            output: export_linear(HEAD_COUNT * head_dim, get_output_bit, &self.output_activation),
            gate: self.gate.export_weights(),
            up: self.up.export_weights(),
            down: self.down.export_weights(),
        }
    }

    /// Appends this layer's parameters and running statistics to `state`.
    pub fn collect_state<'a>(&'a mut self, state: &mut TrainableState<'a>) {
        let Self {
            key,
            current_value,
            previous_value,
            current_output,
            previous_output,
            output_activation,
            gate,
            up,
            down,
        } = self;
        state.parameters.extend([current_output, previous_output]);
        state.add_activation(output_activation);
        for linear in [key, current_value, previous_value, gate, up, down] {
            state.parameters.push(&mut linear.weights);
            state.add_activation(&mut linear.activation);
        }
    }
}

fn pack_signs(signs: &[f32]) -> Vec<u64> {
    let pack_word = |signs: &[f32]| signs.iter().fold(0, |word, &sign| word << 1 | u64::from(sign > 0.0));
    signs.chunks(u64::BITS as usize).map(pack_word).collect()
}

/// Returns the row that the previous-token head selects for the last token of `sequence_rows`.
///
/// Ties go to the oldest token, as in inference. A token more than `2 * head_dim / slope` positions back cannot have the
/// highest score, so it is skipped.
fn select_key_row(packed_keys: &[Vec<u64>], sequence_rows: &[u32], head_dim: usize, slope: usize) -> u32 {
    let current_key = &packed_keys[sequence_rows[sequence_rows.len() - 1] as usize];
    let compute_hamming_distance = |row: u32| {
        let words = current_key.iter().zip(&packed_keys[row as usize]);
        words.map(|(left, right)| i64::from((left ^ right).count_ones())).sum::<i64>()
    };

    // The query is the negated key, so the score increases with the Hamming distance between the keys.
    let candidates = sequence_rows.iter().rev().take(2 * head_dim / slope + 1).zip(0..);
    let (&row, _) = candidates
        .max_by_key(|&(&row, offset)| 2 * compute_hamming_distance(row) - slope as i64 * offset)
        .expect("the current token is always a candidate");
    row
}
