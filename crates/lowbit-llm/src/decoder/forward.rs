//! The forward pass over one batch.

use std::sync::PoisonError;

use lowbit_compute::Device;
use lowbit_formats::Result;

use super::activations::Activations;
use super::batch::{BatchEntry, Phase};
use super::hidden_states::append_hidden_states;
use super::layer::OutputRows;
use super::layer_ops::LayerOps;
use super::model::Decoder;
use super::ngram_embedding::TokenSpan;
use super::pass_state::PassState;

/// The rows of a batch.
pub struct PassInputs {
    pub token_ids: Vec<u32>,
    /// The position of each row in its sequence.
    pub positions: Vec<usize>,
    pub logit_rows: OutputRows,
    pub prefill_row_count: usize,
}

impl<D: Device> Decoder<D> {
    /// Runs the model on `batch`, and appends the logits and any hidden states to each sequence.
    ///
    /// The entries must be validated, have their memory reserved, and be sorted with prefill before decode.
    pub(super) fn run_forward_pass(&self, batch: &mut [BatchEntry<D>], activations: &mut Activations<D>) -> Result<()> {
        let device = self.device();
        let PassInputs { token_ids, positions, logit_rows, prefill_row_count } = PassInputs::from_batch(batch);
        let needs_hidden_states = batch.iter().any(|entry| entry.sequence.needs_hidden_states);

        // Upload the inputs. The residual stream is `[tokens, hidden_size]`.
        self.ropes.upload_tables(device, &positions, &mut activations.rope_tables);
        let mut ops = LayerOps { device, prefill_row_count };
        ops.embed_tokens(&self.embedding, &token_ids, activations)?;
        for block in self.layers.iter().flat_map(|layer| &layer.ngram_embedding) {
            let spans = batch
                .iter()
                .map(|entry| TokenSpan { previous_ids: &entry.sequence.token_ids, token_ids: entry.token_ids });
            ops.upload_ngram_rows(block, spans, activations)?;
        }

        let mut metadata = self.pass_metadata.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = PassState::begin(device, &self.cache_plan, batch, &mut metadata);
        if needs_hidden_states {
            let hidden_states =
                self.run_layers_with_hidden_states(&mut ops, &mut state, token_ids.len(), &logit_rows, activations)?;
            append_hidden_states(batch, &hidden_states, self.spec.hidden_size);
        } else {
            let slots = &self.cache_plan.slots;
            ops.run_layers(&self.layers, slots, &mut state, Some(&logit_rows), &self.expert_cache, activations)?;
        }
        ops.compute_logits(&self.lm_head, activations);
        download_logits(device, batch, activations)
    }
}

impl PassInputs {
    pub fn from_batch<D: Device>(batch: &[BatchEntry<D>]) -> Self {
        let mut inputs = Self {
            token_ids: Vec::new(),
            positions: Vec::new(),
            logit_rows: OutputRows { indices: Vec::new(), counts: Vec::new() },
            prefill_row_count: 0,
        };
        for &BatchEntry { ref sequence, token_ids, phase, logit_row_count } in batch {
            inputs.token_ids.extend_from_slice(token_ids);
            inputs.positions.extend((sequence.token_ids.len()..).take(token_ids.len()));
            let end_row = inputs.token_ids.len();
            inputs.logit_rows.indices.extend(end_row - logit_row_count..end_row);
            inputs.logit_rows.counts.push(logit_row_count);
            if phase == Phase::Prefill {
                inputs.prefill_row_count = end_row;
            }
        }
        inputs
    }
}

/// Appends to each sequence its rows of the logits, which are `[logit_rows, vocab_size]`.
pub fn download_logits<D: Device>(device: &D, batch: &mut [BatchEntry<D>], activations: &Activations<D>) -> Result<()> {
    let top_k_logits = match batch.iter().filter_map(|entry| entry.sequence.logits_top_k).max() {
        Some(top_k) => device.select_top_k_logits(&activations.logits, top_k)?,
        None => None,
    };
    let mut first_row = 0;
    for BatchEntry { sequence, logit_row_count, .. } in batch {
        let rows = first_row..first_row + *logit_row_count;
        first_row = rows.end;
        match top_k_logits.as_ref().filter(|_| sequence.logits_top_k.is_some()) {
            Some(top_k_logits) => sequence.top_k_logits.extend_from_slice(&top_k_logits[rows]),
            None => device.download(&activations.logits, rows, &mut sequence.logits)?,
        }
    }
    Ok(())
}
