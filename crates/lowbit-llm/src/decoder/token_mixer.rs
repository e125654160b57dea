//! Loads and runs the token mixer of a layer, whichever kind it is.

use lowbit_compute::{Device, RmsNorm};
use lowbit_formats::Result;

use super::activations::Activations;
use super::gqa::GqaWeights;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::mla::MlaWeights;
use super::output_projection::OutputProjection;
use super::pass_state::MixerState;
use super::recurrent::RecurrentWeights;
use super::rope_tables::RopeSet;
use crate::spec::{TensorRole as Role, TokenMixer};

pub struct TokenMixerBlock<D: Device> {
    pub pre_norm: Option<RmsNorm<D>>,
    pub weights: TokenMixerWeights<D>,
    pub output: OutputProjection<D>,
}

pub enum TokenMixerWeights<D: Device> {
    Gqa(GqaWeights<D>),
    Mla(MlaWeights<D>),
    Recurrent(RecurrentWeights<D>),
}

impl<D: Device> TokenMixerBlock<D> {
    /// Returns whether the mixer updates the state of a sequence, instead of only reading that of an earlier layer.
    pub fn writes_state(&self) -> bool {
        !matches!(&self.weights, TokenMixerWeights::Gqa(gqa) if gqa.spec.kv_source_layer.is_some())
    }
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads a layer's token mixer, if it has one, and adds any RoPE to `ropes`.
    pub fn load_token_mixer(&self, layer_index: usize, ropes: &mut RopeSet) -> Result<Option<TokenMixerBlock<D>>> {
        let Some(sublayer) = &self.get_layer(layer_index).token_mixer else { return Ok(None) };
        let pre_norm = self.load_residual_norm(layer_index, Role::MixerPreNorm, sublayer.pre_norm)?;
        let (weights, output) = match &sublayer.body {
            TokenMixer::Gqa(gqa) => (
                TokenMixerWeights::Gqa(self.load_gqa(layer_index, gqa, ropes)?),
                self.load_gqa_output(layer_index, gqa)?,
            ),
            TokenMixer::Mla(mla) => (
                TokenMixerWeights::Mla(self.load_mla(layer_index, mla, ropes)?),
                self.load_mla_output(layer_index, mla)?,
            ),
            TokenMixer::Recurrent(recurrent) => (
                TokenMixerWeights::Recurrent(self.load_recurrent(layer_index, recurrent)?),
                self.load_recurrent_output(layer_index, recurrent)?,
            ),
        };
        let output = OutputProjection {
            post_norm: self.load_residual_norm(layer_index, Role::MixerPostNorm, sublayer.post_norm)?,
            residual_multiplier: sublayer.residual_multiplier,
            ..output
        };
        Ok(Some(TokenMixerBlock { pre_norm, weights, output }))
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Projects the residual stream to the inputs of the token mixer.
    pub fn project_mixer_inputs(&self, block: &TokenMixerBlock<D>, activations: &mut Activations<D>) {
        let pre_norm = block.pre_norm.as_ref();
        match &block.weights {
            TokenMixerWeights::Gqa(gqa) => self.project_gqa_inputs(gqa, pre_norm, activations),
            TokenMixerWeights::Mla(mla) => self.project_mla_inputs(mla, pre_norm, activations),
            TokenMixerWeights::Recurrent(recurrent) => self.project_recurrent_inputs(recurrent, pre_norm, activations),
        }
    }

    /// Updates the layer's state with the result of [`Self::project_mixer_inputs`], mixes the tokens, and updates the
    /// residual stream, which has only the output rows of `state`.
    pub fn apply_token_mixer(
        &self,
        block: &TokenMixerBlock<D>,
        state: MixerState<D>,
        activations: &mut Activations<D>,
    ) {
        match (&block.weights, state) {
            (TokenMixerWeights::Gqa(gqa), MixerState::Attention { slot, step }) => {
                self.apply_gqa(gqa, slot, step, activations);
            }
            (TokenMixerWeights::Mla(mla), MixerState::Attention { slot, step }) => {
                self.apply_mla(mla, slot, step, activations);
            }
            (TokenMixerWeights::Recurrent(recurrent), MixerState::Recurrent { layer_index, step, output_rows }) => {
                self.apply_recurrent(recurrent, layer_index, step, activations);
                if let Some(rows) = output_rows {
                    self.device.retain_rows(rows, &mut activations.mixer_output);
                }
            }
            _ => unreachable!("a layer's weights and state come from the same spec"),
        }
        let Activations { residual, mixer_output, post_norm_input, .. } = activations;
        self.add_to_residual(&block.output, mixer_output, post_norm_input, residual);
    }
}
