//! Lists the tensors of a decoder layer.

use lowbit_formats::Result;

use super::TensorList;
use crate::spec::{FeedForward, HyperConnectionSite, LayerSpec, TensorRole as Role, TokenMixer};

impl TensorList<'_> {
    pub(super) fn add_layer(&mut self, layer: &LayerSpec) -> Result<()> {
        if let Some(ngram_embedding) = &layer.ngram_embedding {
            self.add_ngram_embedding(ngram_embedding)?;
        }
        match layer.get_token_mixer() {
            Some(TokenMixer::Gqa(gqa)) => self.add_gqa(gqa)?,
            Some(TokenMixer::Mla(mla)) => self.add_mla(mla)?,
            Some(TokenMixer::Recurrent(recurrent)) => self.add_recurrent(recurrent)?,
            None => {}
        }
        match layer.get_feed_forward() {
            Some(FeedForward::Dense(mlp)) => self.add_mlp(mlp, Role::Mlp)?,
            Some(FeedForward::Moe(moe)) => self.add_moe(moe)?,
            None => {}
        }

        let mixer = layer.token_mixer.as_ref();
        let feed_forward = layer.feed_forward.as_ref();
        let norms = [
            (Role::MixerPreNorm, mixer.and_then(|sublayer| sublayer.pre_norm)),
            (Role::FeedForwardPreNorm, feed_forward.and_then(|sublayer| sublayer.pre_norm)),
            (Role::MixerPostNorm, mixer.and_then(|sublayer| sublayer.post_norm)),
            (Role::FeedForwardPostNorm, feed_forward.and_then(|sublayer| sublayer.post_norm)),
        ];
        let hidden_size = self.files.config.hidden_size;
        norms.into_iter().try_for_each(|(role, norm)| self.add_norm(role, norm, hidden_size))?;

        self.add_hyper_connection(HyperConnectionSite::TokenMixer)?;
        self.add_hyper_connection(HyperConnectionSite::FeedForward)?;
        if let Some(per_layer_embedding) = self.files.config.per_layer_embedding {
            self.add_per_layer_output(&per_layer_embedding)?;
        }
        if self.files.config.has_layer_output_scales {
            self.add_vector(Role::LayerOutputScale, 1)?;
        }
        Ok(())
    }
}
