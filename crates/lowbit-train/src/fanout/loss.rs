//! The coverage loss: the negative log-probability that each intent of a query is retrieved by one of its directions.
//!
//! Each direction defines a softmax over its cosines with the candidates, the documents that the index currently
//! retrieves for any of the query's directions. The directions have equal weight, as in a search, so they diverge only
//! where no single direction can retrieve every intent. There is no explicit diversity term, because on WordNet one
//! covers 2 to 9% fewer senses.

use lowbit_fanout::{Index, Shape, Vectors, dot_product, normalize};
use rayon::prelude::*;

use super::example::Example;
use crate::autograd::Tensor;
use crate::kernels::{add_scaled, apply_softmax, multiply_matrices, view_matrix};

/// Multiplies each cosine in the softmax.
const INVERSE_TEMPERATURE: f32 = 15.0;
/// Added to each intent's probability. It bounds the gradient of unreachable intents, which would otherwise move the
/// directions away from the reachable ones.
const PROBABILITY_FLOOR: f32 = 0.05;
const CANDIDATES_PER_DIRECTION: usize = 32;

pub struct CoverageLoss<'a> {
    pub shape: Shape,
    pub index: &'a Index,
    pub corpus_vectors: &'a Vectors,
}

impl CoverageLoss<'_> {
    /// Returns the mean loss in nats per intent. `outputs` is the network's
    /// `[example_count * direction_count, embedding_size]`.
    pub fn forward(&self, outputs: &Tensor, examples: &[&Example]) -> Tensor {
        let intent_count = examples.iter().map(|example| example.intent_count()).sum::<usize>() as f32;
        let (losses, gradients): (Vec<f32>, Vec<_>) = outputs
            .values()
            .par_chunks(outputs.values().len() / examples.len())
            .zip(examples)
            .map(|(outputs, example)| self.compute_loss_and_gradient(outputs, example))
            .unzip();

        let loss = losses.iter().sum::<f32>() / intent_count;
        Tensor::from_operation(vec![loss], 1, [outputs], move |loss_gradient| {
            let mut output_gradient = gradients.concat();
            output_gradient.iter_mut().for_each(|value| *value *= loss_gradient[0] / intent_count);
            [output_gradient]
        })
    }

    /// Returns one example's loss, summed over its intents, and the gradient with respect to `outputs`.
    fn compute_loss_and_gradient(&self, outputs: &[f32], example: &Example) -> (f32, Vec<f32>) {
        let Shape { embedding_size, direction_count, .. } = self.shape;
        let output_scale = self.shape.compute_preconditioning().output_scale;
        let mut directions = example.query.repeat(direction_count);
        add_scaled(&mut directions, outputs, output_scale);
        let norms = Vec::from_iter(directions.chunks_mut(embedding_size).map(normalize));

        // The representatives give every intent at least one candidate.
        let mut candidates = self.index.find_candidates(&directions, CANDIDATES_PER_DIRECTION);
        candidates.extend(&example.representatives);
        candidates.sort_unstable();
        candidates.dedup();
        let candidate_count = candidates.len();
        let candidate_intents = Vec::from_iter(candidates.iter().map(|&document| example.find_intent(document)));
        let candidate_vectors = self.corpus_vectors.select_rows(candidates.iter().map(|&document| document as usize));
        let candidate_matrix = view_matrix(candidate_vectors.values(), embedding_size);

        // `[direction_count, candidate_count]`
        let direction_matrix = view_matrix(&directions, embedding_size);
        let mut probabilities = multiply_matrices(direction_matrix, candidate_matrix.transpose(), INVERSE_TEMPERATURE);
        let mut intent_probabilities = vec![PROBABILITY_FLOOR; example.intent_count()];
        for row in probabilities.chunks_mut(candidate_count) {
            apply_softmax(row, 1.0);
            for (probability, &intent) in row.iter().zip(&candidate_intents) {
                if let Some(intent) = intent {
                    intent_probabilities[intent] += probability / direction_count as f32;
                }
            }
        }
        let loss = -intent_probabilities.iter().map(|probability| probability.ln()).sum::<f32>();

        // Backpropagate through the softmax, in place.
        let probability_gradients =
            Vec::from_iter(candidate_intents.iter().map(|intent| {
                intent.map_or(0.0, |intent| -1.0 / (direction_count as f32 * intent_probabilities[intent]))
            }));
        let mut logit_gradients = probabilities;
        for row in logit_gradients.chunks_mut(candidate_count) {
            let mean_gradient = dot_product(row, &probability_gradients);
            row.iter_mut().zip(&probability_gradients).for_each(|(value, gradient)| *value *= gradient - mean_gradient);
        }

        // Backpropagate through the cosines and the normalization.
        let mut output_gradient =
            multiply_matrices(view_matrix(&logit_gradients, candidate_count), candidate_matrix, INVERSE_TEMPERATURE);
        let rows = output_gradient.chunks_mut(embedding_size).zip(directions.chunks(embedding_size));
        for ((gradient, direction), norm) in rows.zip(norms) {
            add_scaled(gradient, direction, -dot_product(gradient, direction));
            gradient.iter_mut().for_each(|value| *value *= output_scale / norm);
        }
        (loss, output_gradient)
    }
}
