//! Measures the error that an 8-bit KV cache would add to a model's attention.
//!
//! Outlier channels and large attention scores depend on the activations, and a worst-case bound from the weights
//! alone would have to assume an input along their largest singular vector. So the model runs a short prompt, and each
//! layer's attention is computed from the same queries, keys and values with both kinds of cache.

use lowbit_compute::Device;
use lowbit_formats::Result;

use super::activations::Activations;
use super::layer_ops::LayerOps;
use super::model::Decoder;
use super::pass_state::{IsolatedState, MixerState, PassState};
use super::token_mixer::TokenMixerBlock;
use crate::state::{KvCachePrecision, Sequence, StateSlot};

/// The length of the prompt. Its prefill takes about as long as a few decode steps.
const PROBE_TOKEN_COUNT: usize = 32;
/// The prompt's IDs are spread evenly below this. BPE vocabularies list frequent tokens first.
const MAX_PROBE_TOKEN_ID: usize = 8192;
/// The largest acceptable RMS error in what any layer's attention adds to the residual stream, relative to its RMS.
const MAX_RELATIVE_ERROR: f32 = 0.05;

impl<D: Device> Decoder<D> {
    /// Switches the KV cache to 8 bits if the error of every layer is acceptable. No sequence may exist yet.
    pub(super) fn select_kv_cache_by_measurement(&mut self) -> Result<()> {
        let relative_error = self.measure_8bit_kv_error()?;
        let is_acceptable = relative_error <= MAX_RELATIVE_ERROR;
        tracing::debug!(relative_error, is_acceptable, "measured the error of an 8-bit KV cache");
        if !is_acceptable {
            return Ok(());
        }

        self.spec = self.spec.clone().with_kv_cache(KvCachePrecision::Bits8);
        self.cache_plan = self.spec.plan_kv_cache(self.device());
        self.empty_sequence = Sequence::from_plan(self.device(), &self.cache_plan)?;
        Ok(())
    }

    /// Returns the largest relative error of any layer, or the first that is unacceptable, which may be NaN.
    fn measure_8bit_kv_error(&self) -> Result<f32> {
        let device = self.device();
        let mut int8_state = IsolatedState::new(device, self.spec.iter_indexed_mixers(), true)?;
        let mut reference_state = IsolatedState::new(device, self.spec.iter_indexed_mixers(), false)?;
        int8_state.run_pass(device, PROBE_TOKEN_COUNT, |state, slots| {
            reference_state.run_pass(device, PROBE_TOKEN_COUNT, |reference_state, reference_slots| {
                self.compare_layers(state, reference_state, slots.iter().zip(reference_slots))
            })
        })
    }

    /// Runs the prompt through all layers. `slots` has each token mixer's slots in `int8_state` and `reference_state`.
    fn compare_layers<'a>(
        &self,
        int8_state: &mut PassState<D>,
        reference_state: &mut PassState<D>,
        mut slots: impl Iterator<Item = (&'a StateSlot, &'a StateSlot)>,
    ) -> Result<f32> {
        let device = self.device();
        let id_count = self.spec.vocab_size.min(MAX_PROBE_TOKEN_ID);
        let positions = Vec::from_iter(0..PROBE_TOKEN_COUNT);
        let token_ids =
            Vec::from_iter(positions.iter().map(|position| (position * id_count / PROBE_TOKEN_COUNT) as u32));

        let mut activations = Activations::default();
        self.expert_cache.set_capacity(self.budget.compute_expert_capacity(0)?);
        self.ropes.upload_tables(device, &positions, &mut activations.rope_tables);
        let ops = LayerOps { device, prefill_row_count: PROBE_TOKEN_COUNT };
        ops.embed_tokens(&self.embedding, &token_ids, &mut activations)?;

        let mut max_error = 0.0;
        for layer in &self.layers {
            if let Some(block) = &layer.token_mixer {
                let (&int8_slot, &reference_slot) = slots.next().expect("each token mixer has a slot");
                ops.project_mixer_inputs(block, &mut activations);
                let mut residual = Vec::new();
                device.download(&activations.residual, 0..PROBE_TOKEN_COUNT, &mut residual)?;

                let expected = self.compute_residual_update(
                    block,
                    reference_state.get_mixer_state(reference_slot),
                    &mut activations,
                )?;
                if let StateSlot::Attention(_) = int8_slot {
                    let actual =
                        self.compute_residual_update(block, int8_state.get_mixer_state(int8_slot), &mut activations)?;
                    let error = compute_relative_error(&actual, &expected);
                    if error.is_nan() || error > MAX_RELATIVE_ERROR {
                        return Ok(error);
                    }
                    max_error = error.max(max_error);
                }

                // The following layers continue from the output of the 16-bit attention.
                residual.iter_mut().zip(expected).for_each(|(value, update)| *value += update);
                device.upload(&residual, self.spec.hidden_size, &mut activations.residual);
            }
            if let Some(block) = &layer.feed_forward {
                ops.apply_feed_forward(block, &self.expert_cache, &mut activations)?;
            }
            ops.apply_layer_output(&layer.output, &mut activations);
        }
        Ok(max_error)
    }

    /// Runs one token mixer and its output projection, and returns what they would add to the residual stream. The
    /// projection is included because it may weight small value channels heavily.
    fn compute_residual_update(
        &self,
        block: &TokenMixerBlock<D>,
        state: MixerState<D>,
        activations: &mut Activations<D>,
    ) -> Result<Vec<f32>> {
        let device = self.device();
        let hidden_size = self.spec.hidden_size;
        device.upload(&vec![0.0; PROBE_TOKEN_COUNT * hidden_size], hidden_size, &mut activations.residual);
        LayerOps { device, prefill_row_count: PROBE_TOKEN_COUNT }.apply_token_mixer(block, state, activations);

        let mut update = Vec::new();
        device.download(&activations.residual, 0..PROBE_TOKEN_COUNT, &mut update)?;
        Ok(update)
    }
}

fn compute_relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let squared_error: f32 = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
    let squared_norm: f32 = expected.iter().map(|expected| expected.powi(2)).sum();
    (squared_error / squared_norm.max(f32::MIN_POSITIVE)).sqrt()
}
