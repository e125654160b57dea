//! Trainable parameters and their Adam optimizer state.
//!
//! Adam is used for the latent weights too: with Muon, BIT1's validation loss was 0.07 bits per byte higher.

use fearless_simd::{Level, dispatch};
use rand::RngExt;
use rayon::prelude::*;

use crate::autograd::{Gradients, Tensor};

/// Values in one parallel task of an optimizer step.
const VALUES_PER_TASK: usize = 1 << 13;
/// Latent weights are initialized uniformly within this magnitude.
const MAX_INITIAL_LATENT: f32 = 0.3;
const BINARY_LEARNING_RATE: f32 = 0.05;
const FLOAT_LEARNING_RATE: f32 = 0.02;
/// Decay of Adam's first moment. It is lower than usual, because a sign flip invalidates older gradients.
const BETA_1: f32 = 0.7;
/// Decay of Adam's second moment.
const BETA_2: f32 = 0.99;
/// Added to the gradient, so that the first moment does not become subnormal (which is slow) under zero gradients.
const FIRST_MOMENT_EPSILON: f32 = 1e-30;
/// Added to the squared gradient, for the same reason.
const SECOND_MOMENT_EPSILON: f32 = 1e-20;

/// A trainable row-major matrix.
pub struct Parameter {
    /// For a binary parameter these are latent weights in `[-1, 1]`, whose signs are the bits.
    pub values: Vec<f32>,
    /// Exponential moving average of the gradient.
    pub first_moment: Vec<f32>,
    /// Exponential moving average of the squared gradient.
    pub second_moment: Vec<f32>,
    is_binary: bool,
    learning_rate: f32,
    column_count: usize,
    /// This parameter's leaf in the current step's graph.
    leaf: Option<Tensor>,
}

/// The schedule's inputs to one optimizer step.
#[derive(Clone, Copy)]
pub struct OptimizerStep {
    /// The one-based step number.
    pub number: u64,
    /// Multiplies every parameter's learning rate.
    pub learning_rate_scale: f32,
}

impl Parameter {
    /// Creates a binary parameter with random latent weights.
    pub fn new_binary(row_count: usize, column_count: usize, rng: &mut impl RngExt) -> Self {
        let values = (0..row_count * column_count).map(|_| rng.random_range(-MAX_INITIAL_LATENT..MAX_INITIAL_LATENT));
        Self {
            is_binary: true,
            learning_rate: BINARY_LEARNING_RATE,
            ..Self::from_floats(values.collect(), column_count)
        }
    }

    /// Creates a float parameter that is one row of zeros.
    pub fn new_zeroed(column_count: usize) -> Self {
        Self::from_floats(vec![0.0; column_count], column_count)
    }

    pub fn from_floats(values: Vec<f32>, column_count: usize) -> Self {
        Self {
            first_moment: vec![0.0; values.len()],
            second_moment: vec![0.0; values.len()],
            values,
            is_binary: false,
            learning_rate: FLOAT_LEARNING_RATE,
            column_count,
            leaf: None,
        }
    }

    pub fn with_learning_rate(self, learning_rate: f32) -> Self {
        Self { learning_rate, ..self }
    }

    pub fn row_count(&self) -> usize {
        self.values.len() / self.column_count
    }

    pub fn column_count(&self) -> usize {
        self.column_count
    }

    /// Returns whether the binarized weight is +1.
    pub fn get_bit(&self, row_index: usize, column_index: usize) -> bool {
        self.values[row_index * self.column_count + column_index] >= 0.0
    }

    /// Creates this parameter's leaf for the current step's graph. Call it once per step. Binary weights become ±1.
    pub fn create_leaf(&mut self) -> Tensor {
        let binarize = |&value: &f32| if value >= 0.0 { 1.0 } else { -1.0 };
        let values = if self.is_binary { self.values.iter().map(binarize).collect() } else { self.values.clone() };
        self.leaf.insert(Tensor::new(values, self.column_count)).clone()
    }

    /// Takes one Adam step, unless the loss does not depend on this parameter. A latent weight receives the gradient of
    /// its sign (the straight-through estimator).
    pub fn apply_gradient(&mut self, gradients: &mut Gradients, step: OptimizerStep) {
        let Some(gradient) = self.leaf.take().and_then(|leaf| gradients.take(&leaf)) else { return };
        let max_magnitude = if self.is_binary { 1.0 } else { f32::MAX };
        let first_correction = 1.0 - BETA_1.powf(step.number as f32);
        let second_correction = 1.0 - BETA_2.powf(step.number as f32);
        let step_size = self.learning_rate * step.learning_rate_scale * second_correction.sqrt() / first_correction;

        let tasks = (
            self.values.par_chunks_mut(VALUES_PER_TASK),
            self.first_moment.par_chunks_mut(VALUES_PER_TASK),
            self.second_moment.par_chunks_mut(VALUES_PER_TASK),
            gradient.par_chunks(VALUES_PER_TASK),
        );
        tasks.into_par_iter().for_each(|(values, first_moment, second_moment, gradient)| {
            dispatch!(Level::new(), _ => {
                apply_adam(values, first_moment, second_moment, gradient, step_size, max_magnitude)
            });
        });
    }
}

#[inline(always)]
fn apply_adam(
    values: &mut [f32],
    first_moment: &mut [f32],
    second_moment: &mut [f32],
    gradient: &[f32],
    step_size: f32,
    max_magnitude: f32,
) {
    for (((value, first), second), gradient) in values.iter_mut().zip(first_moment).zip(second_moment).zip(gradient) {
        *first += (1.0 - BETA_1) * (gradient + FIRST_MOMENT_EPSILON - *first);
        *second += (1.0 - BETA_2) * (gradient * gradient + SECOND_MOMENT_EPSILON - *second);
        *value = (*value - step_size * *first / second.sqrt()).clamp(-max_magnitude, max_magnitude);
    }
}
