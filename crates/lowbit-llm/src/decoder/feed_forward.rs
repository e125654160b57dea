//! Loads and runs the feed-forward network of a layer, whichever kind it is.

use lowbit_compute::{Device, RmsNorm};
use lowbit_formats::Result;

use super::activations::Activations;
use super::expert_cache::ExpertCache;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::matrix_loader::ExpertSource;
use super::mlp::{Mlp, MlpBuffers};
use super::moe::{ExpertBuffers, RoutedExperts};
use crate::spec::TensorRole as Role;

pub struct FeedForwardBlock<D: Device> {
    pub pre_norm: Option<RmsNorm<D>>,
    pub moe: Option<RoutedExperts<D>>,
    /// The dense MLP, or the shared expert of an MoE.
    pub mlp: Option<Mlp<D>>,
    /// `None` for a dense MLP, whose down projection applies any post-norm.
    moe_post_norm: Option<MoePostNorm<D>>,
}

/// The norm on the sum of the routed experts and the shared expert.
struct MoePostNorm<D: Device> {
    norm: RmsNorm<D>,
    hidden_size: usize,
    residual_multiplier: f32,
}

/// The activations of a feed-forward network.
#[derive(Default)]
pub struct FeedForwardBuffers<B> {
    pub mlp: MlpBuffers<B>,
    pub experts: ExpertBuffers<B>,
    /// The input of a [`MoePostNorm`]: `[tokens, hidden_size]`.
    moe_sum: B,
}

impl<D: Device> FeedForwardBlock<D> {
    /// Creates a block without the post-norm of an MoE.
    pub fn new(pre_norm: Option<RmsNorm<D>>, moe: Option<RoutedExperts<D>>, mlp: Option<Mlp<D>>) -> Self {
        Self { pre_norm, moe, mlp, moe_post_norm: None }
    }
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads a layer's feed-forward network, if it has one, and appends any routed experts to `expert_sources`.
    pub fn load_feed_forward(
        &self,
        layer_index: usize,
        expert_sources: &mut Vec<ExpertSource>,
    ) -> Result<Option<FeedForwardBlock<D>>> {
        let Some(sublayer) = &self.get_layer(layer_index).feed_forward else { return Ok(None) };
        let moe = sublayer.body.get_moe();
        let moe_post_norm =
            self.load_residual_norm(layer_index, Role::FeedForwardPostNorm, moe.and(sublayer.post_norm))?;
        Ok(Some(FeedForwardBlock {
            pre_norm: self.load_feed_forward_norm(layer_index)?,
            moe: moe.map(|moe| self.load_routed_experts(layer_index, sublayer, moe, expert_sources)).transpose()?,
            mlp: self.load_dense_mlp(layer_index)?,
            moe_post_norm: moe_post_norm.map(|norm| MoePostNorm {
                norm,
                hidden_size: self.spec.hidden_size,
                residual_multiplier: sublayer.residual_multiplier,
            }),
        }))
    }

    /// Loads the pre-norm of a layer's feed-forward network, if there is one.
    pub fn load_feed_forward_norm(&self, layer_index: usize) -> Result<Option<RmsNorm<D>>> {
        let norm = self.get_layer(layer_index).feed_forward.as_ref().and_then(|sublayer| sublayer.pre_norm);
        self.load_residual_norm(layer_index, Role::FeedForwardPreNorm, norm)
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Runs a feed-forward network, and updates the residual stream.
    pub fn apply_feed_forward(
        &self,
        block: &FeedForwardBlock<D>,
        expert_cache: &ExpertCache<D>,
        activations: &mut Activations<D>,
    ) -> Result<()> {
        let Activations { residual, post_norm_input, feed_forward: buffers, .. } = activations;
        let pre_norm = block.pre_norm.as_ref();

        // A shared expert must read the residual stream before the routed experts update it.
        if let Some(mlp) = &block.mlp {
            self.project_mlp_up(mlp, pre_norm, residual, &mut buffers.mlp);
        }

        // Both branches add directly to the residual stream, unless their sum must be normalized first.
        let (input, output) = match &block.moe_post_norm {
            None => (None, &mut *residual),
            Some(post_norm) => {
                self.fill_zeros_like(residual, post_norm.hidden_size, &mut buffers.moe_sum);
                (Some(&*residual), &mut buffers.moe_sum)
            }
        };
        if let Some(moe) = &block.moe {
            self.add_routed_experts(moe, pre_norm, expert_cache, input, &mut buffers.experts, output)?;
        }
        if let Some(mlp) = &block.mlp {
            self.add_to_residual(&mlp.down, &buffers.mlp.intermediate, post_norm_input, output);
        }
        if let Some(MoePostNorm { norm, residual_multiplier, .. }) = &block.moe_post_norm {
            self.device.add_rms_norm(norm, &buffers.moe_sum, *residual_multiplier, residual);
        }
        Ok(())
    }
}
