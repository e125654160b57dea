//! Compares a quantized model with its source one sublayer at a time, so that neither is ever fully in memory.

use std::ops::Range;

use lowbit_compute::Device;
use lowbit_formats::{Error, ProgressCallback, Result, Stage};
use lowbit_llm::{HiddenStates, SublayerId, SublayerRunner, Tensor};

use crate::evaluation::{MetricAccumulator, ReferenceMetrics, get_first_scored_position};
use crate::runner::ChunkRunner;

/// A model whose sublayers are loaded on demand, in the formats that `tensors` specify.
pub struct StreamedModel<'a, D> {
    pub runner: ChunkRunner<'a, D>,
    pub tensors: &'a [Tensor],
}

impl<'a, D: Device> StreamedModel<'a, D> {
    fn load_sublayer(&self, sublayer: SublayerId) -> Result<SublayerRunner<'a, D>> {
        let ChunkRunner { device, config, .. } = self.runner;
        SublayerRunner::load(device, config, sublayer, &sublayer.select_tensors(config, self.tensors))
    }

    fn run_layer(&self, layer_index: usize, hidden_states: &mut HiddenStates) -> Result<()> {
        for sublayer in SublayerId::list_for_layer(self.runner.config, layer_index) {
            let output = self.runner.run_chunks(&mut self.load_sublayer(sublayer)?, hidden_states)?;
            hidden_states.apply_output(self.runner.config, sublayer, output);
        }
        Ok(())
    }

    /// Runs `lm_head` on the rows `tokens` of the final `hidden_states`.
    fn compute_logits(
        &self,
        lm_head: &mut SublayerRunner<D>,
        hidden_states: &HiddenStates,
        tokens: Range<usize>,
    ) -> Result<Vec<f32>> {
        self.runner.run_chunks(lm_head, &hidden_states.select_tokens(tokens))
    }
}

/// Returns the divergence of `quantized` from `reference` on `chunks`.
pub fn compare_models<D: Device>(
    quantized: &StreamedModel<D>,
    reference: &StreamedModel<D>,
    chunks: &[Vec<u32>],
    progress: &ProgressCallback,
) -> Result<ReferenceMetrics> {
    let layer_count = quantized.runner.config.count_layers();
    let token_ids = chunks.concat();
    let mut quantized_states = quantized.runner.embed_tokens(quantized.tensors, &token_ids)?;
    let mut reference_states = reference.runner.embed_tokens(reference.tensors, &token_ids)?;
    for layer_index in 0..layer_count {
        progress.report_progress(Stage::Evaluating, layer_index, layer_count)?;
        quantized.run_layer(layer_index, &mut quantized_states)?;
        reference.run_layer(layer_index, &mut reference_states)?;
    }

    let mut quantized_head = quantized.load_sublayer(SublayerId::LmHead)?;
    let mut reference_head = reference.load_sublayer(SublayerId::LmHead)?;
    let mut accumulator = MetricAccumulator::default();
    for (chunk_index, chunk) in chunks.iter().enumerate() {
        let chunk_start = chunk_index * chunk.len();
        let scored_tokens = chunk_start + get_first_scored_position(chunk)..chunk_start + chunk.len();
        let logits = quantized.compute_logits(&mut quantized_head, &quantized_states, scored_tokens.clone())?;
        let reference_logits = reference.compute_logits(&mut reference_head, &reference_states, scored_tokens)?;
        accumulator.add_chunk(chunk, &logits, Some(&reference_logits));
    }
    progress.report_progress(Stage::Evaluating, layer_count, layer_count)?;

    let metrics = accumulator.compute_metrics().reference_metrics.filter(|metrics| metrics.kl_divergence.is_finite());
    metrics.ok_or_else(|| Error::Runtime("the model's activations overflowed, and its logits are not finite".into()))
}
