//! The kinds of feed-forward network.

use super::layer::Sublayer;
use super::mlp::MlpSpec;
use super::moe::MoeSpec;

/// The kind of feed-forward network in a layer.
#[derive(Clone, Debug, PartialEq)]
pub enum FeedForward {
    /// One MLP.
    Dense(MlpSpec),
    /// A mixture of experts.
    Moe(MoeSpec),
}

impl FeedForward {
    /// Returns the MLP that every token runs: the dense MLP or the shared expert.
    pub fn get_dense_mlp(&self) -> Option<&MlpSpec> {
        match self {
            Self::Dense(mlp) => Some(mlp),
            Self::Moe(moe) => moe.shared_expert.as_ref(),
        }
    }

    /// Returns the mixture of experts, or `None` for a dense layer.
    pub fn get_moe(&self) -> Option<&MoeSpec> {
        match self {
            Self::Dense(_) => None,
            Self::Moe(moe) => Some(moe),
        }
    }
}

impl Sublayer<FeedForward> {
    /// Returns the scale on the shared and the routed experts as they are summed. With a post-norm, the residual
    /// multiplier applies after that instead.
    pub(crate) fn get_branch_multiplier(&self) -> f32 {
        if self.post_norm.is_some() { 1.0 } else { self.residual_multiplier }
    }
}
