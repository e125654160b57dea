//! The BIT1 network for training.
//!
//! It is binarized from the first step and trained on the text alone. Annealing from soft activations, or distilling
//! from an n-gram model, lowers the validation loss by at most 0.015 bits per byte, which does not justify either.

use lowbit_bit1::{LOGIT_UNITS_PER_NAT, Shape, Weights, pack_rows};
use rand::RngExt;

use super::contexts::Contexts;
use super::layer::{Layer, TrainableState};
use super::ops::{apply_matmul, apply_scaled_exp, compute_cross_entropy};
use crate::autograd::Tensor;
use crate::checkpoint::StateTensor;
use crate::parameter::{OptimizerStep, Parameter};

/// Probability mass that is spread uniformly over the vocabulary, so that an unseen byte keeps a finite loss.
const LABEL_SMOOTHING: f32 = 1e-4;
/// The weight of each batch in the running statistics. The first batch initializes them.
const BATCH_NORM_MOMENTUM: f32 = 0.5;

pub struct Network {
    shape: Shape,
    /// `[vocab_size, hidden_size]`
    embeddings: Parameter,
    layers: Vec<Layer>,
    /// `[hidden_size, vocab_size]`
    lm_head: Parameter,
    /// The logit scale is `exp(log_scale) / sqrt(hidden_size)`.
    log_scale: Parameter,
    logit_biases: Parameter,
}

impl Network {
    pub fn new(shape: Shape, rng: &mut impl RngExt) -> Self {
        Self {
            shape,
            embeddings: Parameter::new_binary(shape.vocab_size, shape.hidden_size, rng),
            layers: (0..shape.layer_count).map(|_| Layer::new(&shape, rng)).collect(),
            lm_head: Parameter::new_binary(shape.hidden_size, shape.vocab_size, rng),
            log_scale: Parameter::new_zeroed(1),
            logit_biases: Parameter::new_zeroed(shape.vocab_size),
        }
    }

    /// Returns the unscaled logits, `[context_count, vocab_size]`, and the contexts that map tokens to their rows. All
    /// `sequences` have the same length. With `momentum` (training mode) the batch updates the running statistics.
    pub fn forward(&mut self, sequences: &[&[u8]], momentum: Option<f32>) -> (Tensor, Contexts) {
        let token_ids = sequences.iter().flat_map(|bytes| bytes.iter().map(|&byte| byte.into())).collect();
        let mut hidden_states = self.embeddings.create_leaf();
        let mut contexts = Contexts::new(token_ids, self.shape.vocab_size);
        for layer in &mut self.layers {
            (hidden_states, contexts) = layer.forward(&hidden_states, &contexts, sequences[0].len(), momentum);
        }
        (apply_matmul(&hidden_states, &self.lm_head.create_leaf()), contexts)
    }

    /// Takes one optimizer step on next-byte prediction. Returns the loss before the update, in nats per byte.
    pub fn train_batch(&mut self, sequences: &[&[u8]], step: OptimizerStep) -> f32 {
        let inputs = Vec::from_iter(sequences.iter().map(|bytes| &bytes[..bytes.len() - 1]));
        let momentum = if step.number == 1 { 1.0 } else { BATCH_NORM_MOMENTUM };
        let (scores, Contexts { token_rows, row_weights }) = self.forward(&inputs, Some(momentum));

        let vocab_size = self.shape.vocab_size;
        let smooth_row = |weight: &f32| std::iter::repeat_n(weight * LABEL_SMOOTHING / vocab_size as f32, vocab_size);
        let mut targets = Vec::from_iter(row_weights.iter().flat_map(smooth_row));
        for (&row, &label) in token_rows.iter().zip(sequences.iter().flat_map(|bytes| &bytes[1..])) {
            targets[row as usize * vocab_size + usize::from(label)] +=
                (1.0 - LABEL_SMOOTHING) / token_rows.len() as f32;
        }

        let scale = apply_scaled_exp(&self.log_scale.create_leaf(), self.get_base_logit_scale());
        let loss = compute_cross_entropy(&scores, &scale, &self.logit_biases.create_leaf(), &targets);
        let mut gradients = loss.backpropagate();
        for parameter in self.collect_state().parameters {
            parameter.apply_gradient(&mut gradients, step);
        }
        loss.values()[0]
    }

    fn get_base_logit_scale(&self) -> f32 {
        (self.shape.hidden_size as f32).sqrt().recip()
    }

    pub fn export_weights(&self) -> Weights {
        let vocab_size = self.shape.vocab_size;
        let hidden_size = self.shape.hidden_size;
        let to_fixed_point = |nats: f32| (nats * LOGIT_UNITS_PER_NAT as f32).round() as i64;
        Weights {
            shape: self.shape,
            embeddings: pack_rows(vocab_size, hidden_size, |token, channel| self.embeddings.get_bit(token, channel)),
            layers: self.layers.iter().map(Layer::export_weights).collect(),
            lm_head: pack_rows(vocab_size, hidden_size, |token, channel| self.lm_head.get_bit(channel, token)),
            logit_scale: to_fixed_point(self.log_scale.values[0].exp() * self.get_base_logit_scale()),
            biases: self.logit_biases.values.iter().copied().map(to_fixed_point).collect(),
        }
    }

    fn collect_state(&mut self) -> TrainableState<'_> {
        let mut state = TrainableState::default();
        state.parameters.extend([&mut self.embeddings, &mut self.lm_head, &mut self.log_scale, &mut self.logit_biases]);
        for layer in &mut self.layers {
            layer.collect_state(&mut state);
        }
        state
    }

    /// Returns the checkpoint tensors, named by index: each parameter with its two moments, then the running statistics.
    pub fn collect_state_tensors(&mut self) -> Vec<StateTensor<'_>> {
        let TrainableState { parameters, running_statistics } = self.collect_state();
        parameters
            .into_iter()
            .flat_map(|parameter| [&mut parameter.values, &mut parameter.first_moment, &mut parameter.second_moment])
            .chain(running_statistics)
            .enumerate()
            .map(|(index, values)| StateTensor { name: index.to_string(), shape: vec![values.len()], values })
            .collect()
    }
}
