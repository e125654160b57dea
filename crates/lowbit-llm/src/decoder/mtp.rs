//! Loads and runs the multi-token prediction (MTP) head, which shares the decoder's embeddings, blocks and LM head.

use std::sync::{Mutex, PoisonError};

use lowbit_compute::{Device, RmsNorm};
use lowbit_formats::Result;

use super::activations::Activations;
use super::batch::{BatchEntry, Phase};
use super::forward::{PassInputs, download_logits};
use super::layer::LayerWeights;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::matrix_loader::ExpertSource;
use super::model::Decoder;
use super::pass_state::{PassMetadata, PassState};
use super::rope_tables::RopeSet;
use super::step::run_step_in_passes;
use crate::spec::{MtpTensor, TensorId, TensorRole as Role};
use crate::state::{CachePlan, Sequence};

/// A step with more rows than this uses the prefill kernels. The head's logits need not be batch-invariant.
const MAX_DECODE_ROWS: usize = 8;

pub struct MtpHead<D: Device> {
    embedding_norm: RmsNorm<D>,
    hidden_norm: RmsNorm<D>,
    projection: D::Matrix,
    layer: LayerWeights<D>,
    final_norm: RmsNorm<D>,
    ropes: RopeSet,
    metadata: Mutex<PassMetadata<D>>,
    pub cache_plan: CachePlan,
    pub empty_sequence: Sequence<D>,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads the head whose layer is the last of the loader's spec, and appends any routed experts to `expert_sources`.
    pub fn load_mtp_head(&self, expert_sources: &mut Vec<ExpertSource>) -> Result<MtpHead<D>> {
        let device = self.matrix_loader.device;
        let layer_index = self.spec.count_layers() - 1;
        let make_id = |tensor| TensorId::in_layer(layer_index, Role::Mtp(tensor));
        let load_norm = |tensor| self.load_norm(make_id(tensor), self.spec.final_norm, self.spec.hidden_size);
        let mixer = self.get_layer(layer_index).get_token_mixer().map(|mixer| (layer_index, mixer));
        let cache_plan = CachePlan::new(device, mixer, self.spec.has_int8_kv_cache);

        let mut ropes = RopeSet::default();
        Ok(MtpHead {
            embedding_norm: load_norm(MtpTensor::EmbeddingNorm)?,
            hidden_norm: load_norm(MtpTensor::HiddenNorm)?,
            projection: self.load_projections(&[make_id(MtpTensor::Projection)], false)?,
            layer: self.load_layer(layer_index, &mut ropes, expert_sources)?,
            final_norm: load_norm(MtpTensor::FinalNorm)?,
            ropes,
            metadata: Mutex::default(),
            empty_sequence: Sequence::from_plan(device, &cache_plan)?,
            cache_plan,
        })
    }
}

impl<D: Device> Decoder<D> {
    /// Returns whether the model has loaded a multi-token prediction head, with which it drafts tokens.
    pub fn has_mtp_head(&self) -> bool {
        self.mtp_head.is_some()
    }

    /// Appends rows to `sequence`, the head's own state. Each row has one `[hidden_size]` row of `hidden_states`, and the
    /// token of `next_ids` that follows it. The last `logit_row_count` rows get logits and hidden states.
    ///
    /// # Panics
    ///
    /// Panics if the model has no MTP head.
    pub(crate) fn run_mtp_head(
        &self,
        sequence: &mut Sequence<D>,
        next_ids: &[u32],
        mut hidden_states: &[f32],
        logit_row_count: usize,
    ) -> Result<()> {
        let head = self.mtp_head.as_ref().expect("the model has an MTP head");
        let mut activations = self.activations.lock().unwrap_or_else(PoisonError::into_inner);
        let phase = if next_ids.len() > MAX_DECODE_ROWS { Phase::Prefill } else { Phase::Decode };
        sequence.bind_to_model(&head.empty_sequence);

        let batch = &mut [BatchEntry { sequence, token_ids: next_ids, phase, logit_row_count }];
        run_step_in_passes(self.device(), batch, self.budget.max_pass_tokens, |pass| {
            let (pass_states, later_states) = hidden_states.split_at(pass[0].token_ids.len() * self.spec.hidden_size);
            hidden_states = later_states;
            self.run_mtp_pass(head, pass, pass_states, &mut activations)
        })
    }

    /// Runs one forward pass of the head on `batch`, which has one entry.
    fn run_mtp_pass(
        &self,
        head: &MtpHead<D>,
        batch: &mut [BatchEntry<D>],
        hidden_states: &[f32],
        activations: &mut Activations<D>,
    ) -> Result<()> {
        let device = self.device();
        let hidden_size = self.spec.hidden_size;
        let PassInputs { token_ids, positions, logit_rows, prefill_row_count } = PassInputs::from_batch(batch);
        let mut ops = LayerOps { device, prefill_row_count };
        head.ropes.upload_tables(device, &positions, &mut activations.rope_tables);

        // Project `[rows, 2 * hidden_size]` to the residual stream. The other buffers are still unused.
        ops.embed_tokens(&self.embedding, &token_ids, activations)?;
        let Activations { residual, mixer_input, mixer_output, post_norm_input, .. } = activations;
        device.apply_rms_norm(&head.embedding_norm, hidden_size, residual, mixer_output);
        device.upload(hidden_states, hidden_size, residual);
        device.apply_rms_norm(&head.hidden_norm, hidden_size, residual, post_norm_input);
        device.concat_columns(mixer_output, post_norm_input, mixer_input);
        device.apply_linear(&ops.build_linear(None, &head.projection), mixer_input, residual);

        let mut metadata = head.metadata.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = PassState::begin(device, &head.cache_plan, batch, &mut metadata);
        let layers = std::slice::from_ref(&head.layer);
        ops.run_layers(layers, &head.cache_plan.slots, &mut state, Some(&logit_rows), &self.expert_cache, activations)?;
        ops.project_logits(&self.lm_head, Some(&head.final_norm), activations);

        let output_states = self.download_hidden_states(&head.final_norm, logit_rows.indices.len(), activations)?;
        batch[0].sequence.hidden_states.extend(output_states);
        download_logits(device, batch, activations)
    }
}
