//! The structure of one decoder layer.

use super::feed_forward::FeedForward;
use super::ngram_embedding::NgramEmbeddingSpec;
use super::token_mixer::TokenMixer;

/// One decoder layer: a token mixer followed by a feed-forward network. Either may be absent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LayerSpec {
    /// The embeddings that are added to the residual streams first. They require hyper-connections.
    pub ngram_embedding: Option<NgramEmbeddingSpec>,
    /// The sublayer that mixes information across positions.
    pub token_mixer: Option<Sublayer<TokenMixer>>,
    /// The sublayer that transforms each position independently.
    pub feed_forward: Option<Sublayer<FeedForward>>,
}

/// A residual block: `residual += residual_multiplier * post_norm(body(pre_norm(residual)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Sublayer<T> {
    /// The norm on the input of `body`, if there is one.
    pub pre_norm: Option<NormSpec>,
    /// The operation between the norms.
    pub body: T,
    /// The norm on the output of `body`, if there is one.
    pub post_norm: Option<NormSpec>,
    /// The scale on the output before it is added to the residual stream.
    pub residual_multiplier: f32,
}

/// The options of an RMSNorm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormSpec {
    /// The constant that is added to the mean square.
    pub epsilon: f32,
    /// Whether the checkpoint has a weight for each channel. Otherwise every channel is scaled by 1.
    pub has_weight: bool,
    /// Whether each channel is scaled by `1 + weight` instead of `weight`.
    pub has_unit_offset: bool,
}

impl LayerSpec {
    /// Returns the body of the token mixer, if the layer has one.
    pub fn get_token_mixer(&self) -> Option<&TokenMixer> {
        self.token_mixer.as_ref().map(|sublayer| &sublayer.body)
    }

    /// Returns the body of the feed-forward network, if the layer has one.
    pub fn get_feed_forward(&self) -> Option<&FeedForward> {
        self.feed_forward.as_ref().map(|sublayer| &sublayer.body)
    }

    /// Returns whether a norm follows either sublayer.
    pub(crate) fn has_post_norm(&self) -> bool {
        self.token_mixer.as_ref().is_some_and(|sublayer| sublayer.post_norm.is_some())
            || self.feed_forward.as_ref().is_some_and(|sublayer| sublayer.post_norm.is_some())
    }
}

impl NormSpec {
    /// Returns the same norm without a weight.
    pub(crate) fn to_unweighted(self) -> Self {
        Self { has_weight: false, has_unit_offset: false, ..self }
    }
}
