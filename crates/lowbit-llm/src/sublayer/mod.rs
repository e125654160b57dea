//! Identifies the sublayers that can be run in isolation, their tensors and their inputs. Calibration uses all three.

mod hidden_states;
mod tensors;

use crate::spec::{FeedForward, ModelSpec, MoeSpec, Sublayer};
pub use hidden_states::HiddenStates;
pub use tensors::{ActivationSource, SharedInputGroup};

/// A part of the model that reads the residual stream, with any hyper-connection. All but the LM head also update it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SublayerId {
    /// The n-gram embeddings of the layer with this index.
    NgramEmbedding(usize),
    /// The token mixer of the layer with this index.
    TokenMixer(usize),
    /// The whole feed-forward network of the layer with this index, including any experts.
    FeedForward(usize),
    /// Only the dense MLP or the shared expert of the layer with this index. It omits the post-norm of an MoE.
    DenseMlp(usize),
    /// One routed expert with a routing weight of 1, and without any post-norm. The fields are the layer index and the
    /// expert index.
    Expert(usize, usize),
    /// The per-layer embeddings and the output scale of the layer with this index.
    LayerOutput(usize),
    /// The final norm and the LM head.
    LmHead,
}

impl SublayerId {
    /// Lists the sublayers of a layer of `spec` in execution order.
    pub fn list_for_layer(spec: &ModelSpec, layer_index: usize) -> Vec<Self> {
        let layer = &spec.layers[layer_index];
        let has_layer_output = spec.per_layer_embedding.is_some() || spec.has_layer_output_scales;
        let sublayers = [
            layer.ngram_embedding.is_some().then_some(Self::NgramEmbedding(layer_index)),
            layer.token_mixer.is_some().then_some(Self::TokenMixer(layer_index)),
            layer.feed_forward.is_some().then_some(Self::FeedForward(layer_index)),
            has_layer_output.then_some(Self::LayerOutput(layer_index)),
        ];
        sublayers.into_iter().flatten().collect()
    }

    /// Lists the sublayers of all layers of `spec` in execution order.
    pub fn list_for_model(spec: &ModelSpec) -> Vec<Self> {
        (0..spec.count_layers()).flat_map(|layer_index| Self::list_for_layer(spec, layer_index)).collect()
    }

    /// Lists the MLPs of a feed-forward network: any dense MLP, then the routed experts. Any other sublayer is its own
    /// only component.
    pub fn list_components(self, spec: &ModelSpec) -> Vec<Self> {
        let Self::FeedForward(layer_index) = self else { return vec![self] };
        let Some(feed_forward) = spec.layers[layer_index].get_feed_forward() else { return Vec::new() };
        let dense_mlp = feed_forward.get_dense_mlp().map(|_| Self::DenseMlp(layer_index));
        let expert_count = feed_forward.get_moe().map_or(0, |moe| moe.expert_count);
        let experts = (0..expert_count).map(|expert_index| Self::Expert(layer_index, expert_index));
        dense_mlp.into_iter().chain(experts).collect()
    }

    /// Returns the constant by which the result of this component's output projection is scaled as it is added to the
    /// residual stream. It is `None` if a norm, a hyper-connection or another projection lies between the two.
    pub fn find_residual_multiplier(self, spec: &ModelSpec) -> Option<f32> {
        if spec.hyper_connection.is_some() {
            return None;
        }
        match self {
            Self::TokenMixer(layer_index) => {
                let sublayer = spec.layers[layer_index].token_mixer.as_ref()?;
                sublayer.post_norm.is_none().then_some(sublayer.residual_multiplier)
            }
            Self::FeedForward(layer_index) | Self::DenseMlp(layer_index) | Self::Expert(layer_index, _) => {
                let sublayer = spec.layers[layer_index].feed_forward.as_ref()?;
                let is_latent = sublayer.body.get_moe().is_some_and(|moe| moe.latent.is_some());
                let is_projected = is_latent && self != Self::DenseMlp(layer_index);
                (!has_post_norm(sublayer) && !is_projected).then_some(sublayer.residual_multiplier)
            }
            Self::NgramEmbedding(_) | Self::LayerOutput(_) | Self::LmHead => None,
        }
    }

    /// Returns whether this is an MoE that normalizes the sum of its components, whose updates then do not add up.
    pub fn is_normalized_moe(self, spec: &ModelSpec) -> bool {
        let Self::FeedForward(layer_index) = self else { return false };
        let sublayer = spec.layers[layer_index].feed_forward.as_ref();
        sublayer.is_some_and(|sublayer| sublayer.body.get_moe().is_some() && has_post_norm(sublayer))
    }

    /// Returns the layer whose KV cache this sublayer reads instead of its own, if there is one.
    pub fn find_kv_source_layer(self, spec: &ModelSpec) -> Option<usize> {
        let Self::TokenMixer(layer_index) = self else { return None };
        spec.layers[layer_index].get_token_mixer()?.get_kv_source_layer()
    }
}

/// Returns whether a norm follows `sublayer` or its branches.
fn has_post_norm(sublayer: &Sublayer<FeedForward>) -> bool {
    sublayer.post_norm.is_some() || matches!(sublayer.body, FeedForward::Moe(MoeSpec { branch_norm: Some(_), .. }))
}

impl ModelSpec {
    /// Returns the number of other layers that read the KV cache of layer `layer_index`.
    pub fn count_kv_readers(&self, layer_index: usize) -> usize {
        self.iter_token_mixers().filter(|mixer| mixer.get_kv_source_layer() == Some(layer_index)).count()
    }
}
