//! Computes the final hidden state of every token, which the multi-token prediction head reads.

use lowbit_compute::{Columns, Device, Product, RmsNorm};
use lowbit_formats::Result;

use super::activations::Activations;
use super::batch::BatchEntry;
use super::layer::OutputRows;
use super::layer_ops::LayerOps;
use super::model::Decoder;
use super::pass_state::PassState;

impl<D: Device> Decoder<D> {
    /// Runs all layers like [`LayerOps::run_layers`], and also returns the hidden states of all `row_count` rows.
    ///
    /// The layers from the last token mixer normally run only `logit_rows`, with the decode kernels. Unless that is the
    /// whole batch, they first run all rows separately, so that the logits keep their bits. Both runs write the same
    /// keys, values and recurrent states.
    pub(super) fn run_layers_with_hidden_states(
        &self,
        ops: &mut LayerOps<D>,
        state: &mut PassState<D>,
        row_count: usize,
        logit_rows: &OutputRows,
        activations: &mut Activations<D>,
    ) -> Result<Vec<f32>> {
        let Self { layers, cache_plan, expert_cache, .. } = self;
        let norm = self.lm_head.norm.as_ref().expect("a model with an MTP head has a final norm");
        if ops.prefill_row_count == 0 && logit_rows.indices.len() == row_count {
            ops.run_layers(layers, &cache_plan.slots, state, Some(logit_rows), expert_cache, activations)?;
            return self.download_hidden_states(norm, row_count, activations);
        }

        let last_mixer_index = layers.iter().rposition(|layer| layer.token_mixer.is_some()).unwrap_or(0);
        let (first_layers, last_layers) = layers.split_at(last_mixer_index);
        let (first_slots, last_slots) = cache_plan.slots.split_at(cache_plan.slots.len() - 1);
        ops.run_layers(first_layers, first_slots, state, None, expert_cache, activations)?;

        let copy_rows = |input: &D::Buffer, output: &mut D::Buffer| {
            self.device.apply_product(&Product::new(Columns::new(input, 0..self.spec.hidden_size)), output);
        };
        copy_rows(&activations.residual, &mut activations.saved_residual);
        ops.run_layers(last_layers, last_slots, state, None, expert_cache, activations)?;
        let hidden_states = self.download_hidden_states(norm, row_count, activations)?;

        copy_rows(&activations.saved_residual, &mut activations.residual);
        ops.run_layers(last_layers, last_slots, state, Some(logit_rows), expert_cache, activations)?;
        Ok(hidden_states)
    }

    /// Returns `norm` of the `row_count` rows of the residual stream.
    pub(super) fn download_hidden_states(
        &self,
        norm: &RmsNorm<D>,
        row_count: usize,
        activations: &mut Activations<D>,
    ) -> Result<Vec<f32>> {
        let Activations { residual, post_norm_input, .. } = activations;
        let mut hidden_states = Vec::new();
        if row_count > 0 {
            self.device.apply_rms_norm(norm, self.spec.hidden_size, residual, post_norm_input);
            self.device.download(post_norm_input, 0..row_count, &mut hidden_states)?;
        }
        Ok(hidden_states)
    }
}

/// Appends to each sequence that needs them its rows of `hidden_states`, which are `[tokens, hidden_size]`.
pub fn append_hidden_states<D: Device>(batch: &mut [BatchEntry<D>], mut hidden_states: &[f32], hidden_size: usize) {
    for BatchEntry { sequence, token_ids, .. } in batch {
        let (own_states, later_states) = hidden_states.split_at(token_ids.len() * hidden_size);
        hidden_states = later_states;
        if sequence.needs_hidden_states {
            sequence.hidden_states.extend_from_slice(own_states);
        }
    }
}
